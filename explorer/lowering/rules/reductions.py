"""Reductions, scans and sorting, in terms of sum, amax, amin and prod over listed dimensions."""

from __future__ import annotations

import math
from typing import Any

import torch

from explorer.lowering.expansion import CannotLower, has_f64, native, result_types, target_of
from explorer.lowering.primitives import REDUCE, SCAN
from explorer.lowering.rules.chunks import in_chunks
from explorer.lowering.rules.registry import Tensor, aten, fence, positions, rule, take_along

_MAX_ONE_PASS_SUM, _STAGE = 8192, 512  # elements; a longer sum is done in chunks of `_STAGE`
_PRODUCT_IN_ORDER = 32  # eager multiplies fewer factors one after another
_MAX_DYNAMIC_SCAN = 2**31
_MAX_SORT_LENGTH = 2048  # ranking by comparison takes the square of the length


def _dims(x: Tensor, dim: Any) -> list[int]:
    chosen = [dim] if isinstance(dim, int) else dim or range(x.dim())
    return sorted(d % x.dim() for d in chosen) if x.dim() else []


def _reduce(how: str, x: Tensor, dim: Any) -> Tensor:
    """Reduces and drops the dimensions. `expand` restores them if the op has `keepdim`."""
    dims = [d for d in _dims(x, dim) if not (isinstance(x.shape[d], int) and x.shape[d] == 1)]
    count = math.prod(x.shape[d] for d in dims)
    if how == "sum" and x.dtype == torch.float32:
        if not isinstance(count, int):
            return _reduce_dynamic(how, x, dims)
        if count > _MAX_ONE_PASS_SUM:
            return _tree_sum(x, dims)
    return _in_one_pass(how, x, dims)


def _in_one_pass(how: str, x: Tensor, dims: list[int]) -> Tensor:
    shape = [size for d, size in enumerate(x.shape) if d not in dims]
    return native(REDUCE, x, how, dims, shape=shape) if dims else x


def _tree_sum(x: Tensor, dims: list[int]) -> Tensor:
    """Sums in a tree, as eager does. A single f32 accumulator drifts, and saturates at 2**24."""
    last, size = dims[-1], x.shape[dims[-1]]
    if size <= _MAX_ONE_PASS_SUM:
        return _reduce("sum", _reduce("sum", x, last), dims[:-1])
    if size % _STAGE:
        x = aten.constant_pad_nd(x, [0, 0] * (x.dim() - 1 - last) + [0, -size % _STAGE])
    return _reduce("sum", _reduce("sum", x.unflatten(last, (-1, _STAGE)), last + 1), dims)


def _reduce_dynamic(how: str, x: Tensor, dims: list[int]) -> Tensor:
    """Reduces a dynamic length. An f64 accumulator is preferred, since it adds no kernels."""
    if has_f64(x):
        return _in_one_pass(how, x.double(), dims).to(x.dtype)
    x = _flattened(x, dims)
    for _ in range(2):
        x = in_chunks(x, x.dim() - 1, _STAGE, fill=int(how == "prod"))
        x = _in_one_pass(how, x, [x.dim() - 1])
    return _in_one_pass(how, x, [x.dim() - 1])


def _flattened(x: Tensor, dims: list[int]) -> Tensor:
    """Merges the dimensions into one, at the end."""
    return x.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))


def _count(x: Tensor, dim: Any) -> Any:
    return math.prod(x.shape[d] for d in _dims(x, dim))


@rule(aten.sum.default, aten.sum.dim_IntList)
def _sum(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _reduce("sum", x.to(result_types()[0].dtype), dim)


@rule(aten.prod.default, aten.prod.dim_int)
def _prod(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """Keeps eager's order, which decides whether a product overflows before it meets a zero."""
    x, count = x.to(result_types()[0].dtype), _count(x, dim)
    if not x.is_floating_point() or x.dim() == 0:
        return _reduce("prod", x, dim)
    if isinstance(count, int) and count < _PRODUCT_IN_ORDER:
        return _scan_in_order("prod", _flattened(x, _dims(x, dim)), -1)[..., -1]
    return _reduce_dynamic("prod", x, _dims(x, dim))


@rule(aten.amax.default, aten.max.default)
def _amax(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _reduce("amax", x, dim)


@rule(aten.amin.default, aten.min.default)
def _amin(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _reduce("amin", x, dim)


@rule(aten.any.default, aten.any.dim, aten.any.dims)
def _any(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return x.bool() if dim == [] else _reduce("amax", x.bool().int(), dim) != 0


@rule(aten.all.default, aten.all.dim, aten.all.dims)
def _all(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return x.bool() if dim == [] else _reduce("amin", x.bool().int(), dim) != 0


@rule(aten.mean.default, aten.mean.dim)
def _mean(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _reduce("sum", x, dim) / _count(x, dim)


def _corrected_mean(x: Tensor, dims: list[int]) -> Tensor:
    """Computes the mean in two passes, so that equal values are exactly their own mean. A norm
    would divide the first pass's rounding error by a deviation that may be far smaller."""
    rough = (x / _count(x, dims)).sum(dims, keepdim=True)  # a plain sum could overflow
    return torch.where(rough.isinf(), rough, rough + (x - rough).mean(dims, keepdim=True))


@rule(aten.var_mean.correction)
def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = 1, keepdim: bool = False) -> Tensor:
    mean = _corrected_mean(x, _dims(x, dim))
    freedom = (torch.scalar_tensor(_count(x, dim), dtype=x.dtype) - correction).clamp_min(0)
    return _reduce("sum", (x - mean).square(), dim) / freedom, mean


@rule(aten.var.correction)
def _var(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _var_mean(x, *args, **kwargs)[0]


def _same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan()) if a.is_floating_point() else a == b


def _first_index(x: Tensor, value: Tensor, dim: int) -> Tensor:
    size = x.shape[dim]
    return torch.where(_same(x, value), positions(size, dim, x.dim()), size).amin(dim, keepdim=True)


def _min_or_max(reduce: Any) -> Any:
    def values_and_indices(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        if dim is None or x.dim() == 0:
            x, dim = x.reshape(-1), 0
        value = reduce(x, dim, keepdim=True)
        return value, _first_index(x, value, dim)

    return values_and_indices


rule(aten.max.dim)(_min_or_max(torch.amax))
rule(aten.min.dim)(_min_or_max(torch.amin))
rule(aten.argmax.default)(lambda *args: _min_or_max(torch.amax)(*args)[1])
rule(aten.argmin.default)(lambda *args: _min_or_max(torch.amin)(*args)[1])


# Scans


def _scan(combine: Any, x: Tensor, dim: int) -> Tensor:
    """Hillis and Steele's scan: log n elementwise steps, which suit a GPU as well as a CPU."""
    if x.dim() == 0:
        return x
    size = x.shape[dim]
    steps = torch.arange(size)
    longest = size if isinstance(size, int) else _MAX_DYNAMIC_SCAN
    for bit in range((longest - 1).bit_length()):
        earlier = take_along(x, dim, (steps - (1 << bit)).clamp_min(0))
        x = fence(torch.where(positions(size, dim, x.dim()) >= 1 << bit, combine(earlier, x), x))
    return x


def _scan_in_order(how: str, x: Tensor, dim: int) -> Tensor:
    if x.dim() == 0:
        return x
    moved = x.movedim(dim, -1)
    rows = fence(moved.reshape(math.prod(moved.shape[:-1]), moved.shape[-1]))
    scanned = fence(native(SCAN, rows, how))
    return scanned.view(moved.shape).movedim(-1, dim)


def _scans_in_parallel(x: Tensor, dim: int) -> bool:
    """Whether to use the parallel scan. On a GPU, the sequential one has one thread for a row."""
    return bool(target_of(x).gpu) and (x.dim() == 0 or isinstance(x.shape[dim], int))


def _in_accumulator_dtype(x: Tensor) -> Tensor:
    x = x.to(result_types()[0].dtype)
    return x.double() if x.is_floating_point() and has_f64(x) else x


@rule(aten.cumsum.default)
def _cumsum(x: Tensor, dim: int) -> Tensor:
    x = _in_accumulator_dtype(x)
    if x.dtype == torch.float32 or _scans_in_parallel(x, dim):
        return _scan(torch.add, x, dim)
    return _scan_in_order("sum", x, dim)


@rule(aten.cumprod.default)
def _cumprod(x: Tensor, dim: int) -> Tensor:
    """Scans sequentially. In another order, factors after a zero could overflow and give NaN."""
    x = _in_accumulator_dtype(x)
    if x.dtype == torch.float32:
        raise CannotLower("eager multiplies in f64, which the device lacks")
    return _scan_in_order("prod", x, dim)


@rule(aten.logcumsumexp.default, aten._logcumsumexp.default)
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _scan(torch.logaddexp, x, dim)


def _cumulative_extreme(how: str, x: Tensor, dim: int) -> Tensor:
    if _scans_in_parallel(x, dim):
        return _scan(torch.maximum if how == "amax" else torch.minimum, x, dim)
    return _scan_in_order(how, x, dim)


def _running(how: str) -> Any:
    def values_and_indices(x: Tensor, dim: int) -> Tensor:
        x = torch.atleast_1d(x)
        values = _cumulative_extreme(how, x, dim)
        indices = torch.where(_same(x, values), positions(x.shape[dim], dim, x.dim()), 0)
        return values, _cumulative_extreme("amax", indices, dim)

    return values_and_indices


rule(aten.cummax.default)(_running("amax"))
rule(aten.cummin.default)(_running("amin"))


# Sorting


def _sorted(x: Tensor, dim: int, descending: bool, first: int = 0, count: Any = None) -> Tensor:
    """Returns `count` values and indices of a stable sort from rank `first`, with NaN largest. Each
    element's rank is the number of elements that sort before it."""
    x = torch.atleast_1d(x).movedim(dim, -1)
    size = x.shape[-1]
    if size > _MAX_SORT_LENGTH:
        raise CannotLower(f"it sorts more than {_MAX_SORT_LENGTH} elements")
    own, other = x.unsqueeze(-1), x.unsqueeze(-2)
    low, high = (own, other) if descending else (other, own)
    before = (low < high) | (high.isnan() & ~low.isnan()) if x.is_floating_point() else low < high
    steps = torch.arange(size)
    ranks = fence((before | (_same(own, other) & (steps < steps.view(-1, 1)))).sum(-1))
    wanted = torch.arange(size if count is None else count).view(-1, 1) + first
    indices = torch.where(ranks.unsqueeze(-2) == wanted, steps, 0).sum(-1)
    return x.gather(-1, indices).movedim(-1, dim), indices.movedim(-1, dim)


@rule(aten.sort.default, aten.sort.stable)
def _sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Tensor:
    return _sorted(x, dim, descending)


def _require_ties_to_be_rare(x: Tensor) -> None:
    """Leaves integers to the host. Of tied elements we take the first, and eager may not."""
    if not x.is_floating_point():
        raise CannotLower("eager has its own way to choose among equal integers")


@rule(aten.topk.default)
def _topk(x: Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Tensor:
    if not sorted:
        raise CannotLower("the order that eager gives with sorted=False is its own")
    _require_ties_to_be_rare(x)
    return _sorted(x, dim, largest, 0, k)


@rule(aten.kthvalue.default)
def _kthvalue(x: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> Tensor:
    _require_ties_to_be_rare(x)
    return _sorted(x, dim, False, k - 1, 1)


def _median(x: Tensor, dim: int | None, skips_nan: bool) -> Tensor:
    if dim is None or x.dim() == 0:
        x, dim = x.reshape(-1), 0
    values, indices = _sorted(x, dim, False)
    numbers = (~x.isnan()).sum(dim, keepdim=True)
    middle = ((numbers - 1) // 2).clamp_min(0)
    if not skips_nan:
        middle = torch.where(numbers < x.shape[dim], numbers, middle)
    return values.gather(dim, middle), indices.gather(dim, middle)


rule(aten.median.default)(lambda x: _median(x, None, False)[0])
rule(aten.nanmedian.default)(lambda x: _median(x, None, True)[0])
rule(aten.median.dim)(lambda x, dim, keepdim=False: _median(x, dim, False))
rule(aten.nanmedian.dim)(lambda x, dim, keepdim=False: _median(x, dim, True))


@rule(aten.histc.default)
def _histogram(x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Tensor:
    if low == high:
        raise CannotLower("its range depends on the data")
    x = x.reshape(-1, 1)
    chosen = ((x - low) * bins / (high - low)).long().clamp_max(bins - 1)
    return ((chosen == torch.arange(bins)) & (x >= low) & (x <= high)).sum(0)
