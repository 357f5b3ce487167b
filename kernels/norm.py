"""Norms, softmax and reductions along the last axis.

A workgroup takes a row, and each of its threads W elements at a time. The row is read from memory
once, and after that from the cache.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch.nn import functional

import explorer
from explorer import language as kl
from explorer.kernels.epilogue import Output, Step, in_eager
from explorer.kernels.parallel import all_reduce, grid_for, parallel_for, workgroup


def own_columns(row: kl.Tensor, W: int) -> Any:
    return range(kl.thread_id(0) * W, len(row), kl.thread_count(0) * W)


def row_sum(row: kl.Tensor, W: int, term: Callable[..., Any], fill: Any = 0.0) -> Any:
    """Returns the sum of `term` of each element. The term of `fill` must be 0."""
    sums = kl.zeros(W)
    for column in own_columns(row, W):
        sums += term(kl.load(row, column, W, fill))
    return all_reduce(operator.add, kl.sum(sums, 0, keepdim=True))[0]


def row_max(row: kl.Tensor, W: int) -> Any:
    peaks = kl.full(W, -math.inf)
    for column in own_columns(row, W):
        peaks = kl.maximum(peaks, kl.load(row, column, W, -math.inf))
    return all_reduce(kl.maximum, kl.max(peaks, 0, keepdim=True))[0]


def moments(row: kl.Tensor, W: int, epsilon: float, centred: bool = True) -> tuple[Any, Any]:
    """Returns the mean, which is 0 unless `centred`, and one over the deviation from it."""
    mean, columns = 0.0, len(row)
    if centred:
        rough = row_sum(row, W, lambda v: v * (1 / columns))
        # This removes that mean's rounding error, which may be far above the row's spread.
        mean = rough + row_sum(row, W, lambda v: v - rough, rough) / columns
    variance = row_sum(row, W, lambda v: (v - mean) * (v - mean), mean) / columns
    return mean, kl.rsqrt(variance + epsilon)


def _rows(x: kl.Tensor, W: int) -> kl.Tensor:
    kl.assume_aligned(x, W, x.shape[-1])
    return x.view(-1, x.shape[-1])


def _grid(x: Any, *others: Any, threads: tuple[int, int], workgroups: int) -> Any:
    return grid_for(math.prod(x.shape[:-1]), threads, workgroups)


def _norm_reference(x: Any, extras: Any, *, epsilon: float, centred: bool, epilogue: Any) -> Any:
    if centred:
        return in_eager(functional.layer_norm(x, x.shape[-1:], eps=epsilon), extras, epilogue)
    return in_eager(x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt(), extras, epilogue)


@explorer.kernel(reference=_norm_reference, grid=_grid, workgroup=workgroup)
def norm(
    x: kl.Tensor, extras: Sequence[kl.Tensor], out: kl.Tensor,
    W: int = 16, threads: tuple[int, int] = (1, 1), workgroups: int = 32,
    epsilon: float = 1e-5, centred: bool = True, epilogue: Sequence[Step] = (),
) -> None:  # fmt: skip
    """Layer norm, or RMSNorm if it is not `centred`. The epilogue applies the weight and bias."""
    rows, columns = _rows(x, W), x.shape[-1]
    output = Output(out.view(-1, 1, columns), extras, epilogue)
    for number in parallel_for(len(rows)):
        row = rows[number]
        mean, scale = moments(row, W, epsilon, centred)
        for column in own_columns(row, W):
            output.store_row(number, column, (kl.load(row, column, W) - mean) * scale)


def _statistics_reference(x: Any, *, epsilon: float) -> Any:
    return x.mean(-1), (x.var(-1, correction=0) + epsilon).rsqrt()


@explorer.kernel(reference=_statistics_reference, grid=_grid, workgroup=workgroup)
def statistics(
    x: kl.Tensor, means: kl.Tensor, scales: kl.Tensor, W: int = 16,
    threads: tuple[int, int] = (1, 1), workgroups: int = 32, epsilon: float = 1e-5,
) -> None:  # fmt: skip
    """Gives what the gradient of a layer norm needs."""
    rows = _rows(x, W)
    for number in parallel_for(len(rows)):
        mean, scale = moments(rows[number], W, epsilon)
        if kl.thread_id(0) == 0:
            means.view(-1)[number], scales.view(-1)[number] = mean, scale


def _gradient_reference(
    gradient: Any, x: Any, means: Any, scales: Any, weight: Any, extras: Any, *, epilogue: Any
) -> Any:
    seeds, normal = gradient if weight is None else gradient * weight, (x - means) * scales
    offset, slope = (each.mean(-1, keepdim=True) for each in (seeds, seeds * normal))
    return in_eager((seeds - offset - normal * slope) * scales, extras, epilogue)


@explorer.kernel(reference=_gradient_reference, grid=_grid, workgroup=workgroup)
def norm_gradient(
    gradient: kl.Tensor, x: kl.Tensor, means: kl.Tensor, scales: kl.Tensor,
    weight: kl.Tensor | None, extras: Sequence[kl.Tensor], out: kl.Tensor, W: int = 16,
    threads: tuple[int, int] = (1, 1), workgroups: int = 32, epilogue: Sequence[Step] = (),
) -> None:  # fmt: skip
    """Gives the gradient of a layer norm's input. The epilogue adds that of a residual."""
    rows, gradients, columns = _rows(x, W), _rows(gradient, W), x.shape[-1]
    output = Output(out.view(-1, 1, columns), extras, epilogue)
    for number in parallel_for(len(rows)):
        row, mean, scale = rows[number], means.view(-1)[number], scales.view(-1)[number]

        def terms(column: Any) -> tuple[Any, Any]:
            seeds = kl.load(gradients, (number, column), W)
            seeds = seeds if weight is None else seeds * kl.load(weight, column, W)
            return seeds, (kl.load(row, column, W, mean) - mean) * scale

        sums = kl.zeros(2, W)
        for column in own_columns(row, W):
            seeds, normal = terms(column)
            sums += kl.stack([seeds, seeds * normal])
        offset, slope = all_reduce(operator.add, kl.sum(sums, 1)) / columns
        for column in own_columns(row, W):
            seeds, normal = terms(column)
            output.store_row(number, column, (seeds - offset - normal * slope) * scale)


@explorer.kernel(reference=lambda x: x.softmax(-1), grid=_grid, workgroup=workgroup)
def softmax(
    x: kl.Tensor, out: kl.Tensor, W: int = 16, threads: tuple[int, int] = (1, 1),
    workgroups: int = 32,
) -> None:  # fmt: skip
    rows, results = _rows(x, W), _rows(out, W)
    for number in parallel_for(len(rows)):
        row = rows[number]
        peak = row_max(row, W)
        scale = 1 / row_sum(row, W, lambda v: kl.exp(v - peak), -math.inf)
        for column in own_columns(row, W):
            kl.store(results, (number, column), kl.exp(kl.load(row, column, W) - peak) * scale)


def _reduce_reference(x: Any, *, how: str) -> Any:
    return getattr(x, how)(-1)


@explorer.kernel(reference=_reduce_reference, grid=_grid, workgroup=workgroup)
def reduce_rows(
    x: kl.Tensor, out: kl.Tensor, W: int = 16, threads: tuple[int, int] = (1, 1),
    workgroups: int = 32, how: str = "sum",
) -> None:  # fmt: skip
    """`how` is "sum", "mean" or "amax"."""
    rows = _rows(x, W)
    for number in parallel_for(len(rows)):
        total = (
            row_max(rows[number], W) if how == "amax" else row_sum(rows[number], W, operator.pos)
        )
        if kl.thread_id(0) == 0:
            out.view(-1)[number] = total / x.shape[-1] if how == "mean" else total
