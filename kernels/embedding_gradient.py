"""The gradient of an embedding's table, on a CPU."""

from typing import Any

import torch

import explorer
from explorer import language as kl
from explorer.kernels.parallel import parallel_for


def _reference(gradient: Any, ids: Any, *, rows: int, padding: int) -> Any:
    return torch.ops.aten.embedding_dense_backward(gradient, ids, rows, padding, False)


@explorer.kernel(reference=_reference, grid=lambda *inputs, workgroups: workgroups)
def embedding_gradient(
    gradient: kl.Tensor, ids: kl.Tensor, out: kl.Tensor, W: int = 16, workgroups: int = 32,
    rows: int = 1, padding: int = -1,
) -> None:  # fmt: skip
    """A workgroup owns a run of the table's rows and looks at every id, so no two add to one row,
    and the order of each sum is fixed."""
    width, run = out.shape[1], kl.ceil_div(rows, workgroups)
    for task in parallel_for(workgroups):
        first, end = task * run, min((task + 1) * run, rows)
        for row in range(first, end):
            for column in range(0, width, W):
                kl.store(out, (row, column), kl.zeros(W))
        for n in range(ids.numel()):
            row = ids.view(-1)[n]
            if (row >= first) & (row < end) & (row != padding):
                for column in range(0, width, W):
                    term = kl.load(gradient.view(-1, width), (n, column), W)
                    kl.store(out, (row, column), kl.load(out, (row, column), W) + term)
