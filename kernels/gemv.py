"""A few rows times a large matrix, as when a model generates one token.

The time is that of reading the matrix, so it is read once and in its own layout, and narrow weights
are widened in registers. On a GPU, adjacent threads read adjacent elements.
"""

import operator
from collections.abc import Sequence
from typing import Any

import explorer
from explorer import language as kl
from explorer.kernels.epilogue import Output, Step, in_eager
from explorer.kernels.parallel import all_reduce, grid_for, parallel_for, workgroup


def dot_products(rows: Sequence[kl.Tensor], matrix: kl.Tensor, column: Any, NR: int, K: int) -> Any:
    """Takes a matrix of [columns, depth]. Each accumulator has K partial sums of one element."""
    columns, depth = matrix.shape
    streams = [min(column + n, columns - 1) for n in range(NR)]
    step, whole = K * kl.thread_count(0), depth - depth % K

    def added(sums: Any, k: Any, ragged: bool) -> Any:
        for stream in streams:  # a short row ends before the hardware's prefetcher has seen it
            kl.prefetch(matrix, (min(stream + NR, columns - 1), k))
        weights = kl.stack([kl.load(matrix, (n, k), K, ragged=ragged) for n in streams])
        return (
            sums + kl.stack([kl.load(row, k, K, ragged=ragged) for row in rows])[:, None] * weights
        )

    sums = kl.zeros(len(rows), NR, K)
    for k in range(kl.thread_id(0) * K, whole, step):
        sums = added(sums, k, False)
    if whole < depth:
        sums = added(sums, whole + kl.thread_id(0) * K, True)
    totals = [kl.stack([kl.sum(partial) for partial in row]) for row in sums]
    return kl.stack([all_reduce(operator.add, row, 0) for row in totals])


def scaled_rows(rows: Sequence[kl.Tensor], matrix: kl.Tensor, column: Any, NR: int) -> Any:
    """Takes a matrix of [depth, columns]. Each accumulator has a vector of columns."""
    sums = kl.zeros(len(rows), NR)
    for k in range(kl.thread_id(1), len(matrix), kl.thread_count(1)):
        sums += kl.stack([kl.load(row, k, 1) for row in rows]) * kl.load(matrix, (k, column), NR)
    return kl.stack([all_reduce(operator.add, row, 1) for row in sums])


def _reference(x: Any, matrix: Any, extras: Any, *, transposed: bool, epilogue: Any) -> Any:
    return in_eager(x @ (matrix.mT if transposed else matrix).float(), extras, epilogue)


def _grid(x: Any, matrix: Any, extras: Any, **p: Any) -> Any:
    axis = int(p["transposed"])
    panels = kl.ceil_div(matrix.shape[1 - axis], p["NR"] * p["threads"][axis])
    return grid_for(panels, p["threads"], p["workgroups"])


@explorer.kernel(reference=_reference, grid=_grid, workgroup=workgroup)
def gemv(
    x: kl.Tensor, matrix: kl.Tensor, extras: Sequence[kl.Tensor], out: kl.Tensor,
    MR: int = 1, NR: int = 8, K: int = 16, threads: tuple[int, int] = (1, 1), workgroups: int = 32,
    transposed: bool = True, epilogue: Sequence[Step] = (),
) -> None:  # fmt: skip
    """Takes x of [..., depth], and a matrix that is `transposed` if it is laid out as a Linear's
    weight. A thread computes MR rows by NR columns. The threads along the other axis of the
    workgroup share the depth."""
    axis = int(transposed)  # of the threads that have different columns
    columns, rows = matrix.shape[1 - axis], x.view(-1, x.shape[-1])
    output = Output(out.view(-1, 1, columns), extras, epilogue)
    kl.assume_aligned(matrix, K if transposed else NR, matrix.shape[1])
    kl.assume_aligned(x, K if transposed else 1, x.shape[-1])
    for panel in parallel_for(kl.ceil_div(columns, NR * threads[axis])):
        column = (panel * threads[axis] + kl.thread_id(axis)) * NR
        for first in range(0, len(rows), MR):
            own = [rows[min(first + r, len(rows) - 1)] for r in range(MR)]
            if transposed:
                sums = dot_products(own, matrix, column, NR, K)
            else:
                sums = scaled_rows(own, matrix, column, NR)
            if kl.thread_id(1 - axis) == 0:
                output.store(first, len(rows), column, sums)
