"""Factories, casts, and ops that only move elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from explorer.lowering.dtypes import widened
from explorer.lowering.expansion import CannotLower, native, result_types, target_of, torch_shape
from explorer.lowering.primitives import BITCAST, RESHAPE, SIZE_AS_TENSOR
from explorer.lowering.rules.indexing import scatter_rows
from explorer.lowering.rules.registry import Tensor, aten, positions, rule, take_along
from explorer.recording import torch_private
from explorer.recording.geometry import SYMBOLIC_NUMBERS, Geometry
from explorer.target import Fault

_ROUND_TRIPS = {torch.bfloat16: Fault.BF16_ROUND_TRIP, torch.float16: Fault.F16_ROUND_TRIP}


def _filled(value: Any) -> Tensor:
    (type,) = result_types()
    return torch.scalar_tensor(value, dtype=type.dtype).expand(torch_shape(type))


@rule(aten.scalar_tensor.default)
def _scalar(value: Any, *, dtype: torch.dtype) -> Tensor:
    if isinstance(value, SYMBOLIC_NUMBERS):
        return native(SIZE_AS_TENSOR, value, shape=(), dtype=torch.int64).to(dtype)
    with torch_private.plain_eager():
        value = torch.scalar_tensor(value, dtype=dtype).item()
    wide = widened(dtype) if dtype != torch.bool else dtype
    return torch.scalar_tensor(value, dtype=wide).to(dtype)


@rule(aten.empty.memory_format, aten.empty_strided.default, aten.empty_like.default)
@rule(aten.new_empty.default, aten.new_empty_strided.default, aten.empty_permuted.default)
@rule(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten.zero.default)
@rule(aten._efficientzerotensor.default)
def _zeros(*args: Any, **kwargs: Any) -> Tensor:
    return _filled(0)


@rule(aten.ones.default, aten.ones_like.default, aten.new_ones.default)
def _ones(*args: Any, **kwargs: Any) -> Tensor:
    return _filled(1)


@rule(aten.full.default, aten.full_like.default, aten.new_full.default, aten.fill.Scalar)
def _full(*args: Any, **kwargs: Any) -> Tensor:
    return _filled(args[-1])


@rule(aten.arange.default, aten.arange.start, aten.arange.start_step)
def _arange(*bounds: Any, dtype: torch.dtype | None = None) -> Tensor:
    if dtype is None:  # only the call below has none
        return NotImplemented
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if not dtype.is_floating_point:
        start, step = (int(n) if isinstance(n, float) else n for n in (start, step))
    shape = torch_shape(result_types()[0])
    steps = native(aten.arange.start_step, 0, shape[0], 1, shape=shape, dtype=torch.int64)
    if isinstance(start, float) or isinstance(step, float):
        steps = steps.to(torch.float64 if dtype == torch.float64 else torch.float32)
    scaled = steps if step == 1 else steps * step
    return scaled if isinstance(start, int) and start == 0 else scaled + start


@rule(*torch_private.overloads("aten", "linspace"))
def _linspace(start: Any, end: Any, count: int, *, dtype: torch.dtype) -> Tensor:
    """Computes each half from its own end, as eager does, so both ends are exact."""
    if not dtype.is_floating_point:
        raise CannotLower("eager has its own way to round it to integers")
    start, end = (torch.as_tensor(n, dtype=dtype).to(widened(dtype)) for n in (start, end))
    steps, step = torch.arange(count), (end - start) / max(count - 1, 1)
    return torch.where(
        steps < max(count // 2, 1), start + step * steps, end - step * (count - 1 - steps)
    )


@rule(*torch_private.overloads("aten", "logspace"))
def _logspace(
    start: Any, end: Any, count: int, base: float = 10.0, *, dtype: torch.dtype
) -> Tensor:
    return torch.pow(base, _linspace(start, end, count, dtype=dtype))


@rule(aten.stack.default)
def _stack(tensors: list[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


@rule(aten._to_copy.default)
def _cast(x: Tensor, *, dtype: torch.dtype | None = None, memory_format: Any = None) -> Tensor:
    if dtype is None or dtype == x.dtype:
        return x
    if dtype == torch.bool:
        return x.to(widened(x.dtype)) != 0
    if x.is_floating_point() and dtype in (torch.uint8, torch.int8, torch.int16):
        x = _cast(x, dtype=torch.int32)  # then it wraps around, as in eager
    if {x.dtype, dtype} & {torch.float16, torch.bfloat16} and torch.float32 not in (x.dtype, dtype):
        x = _cast(x, dtype=torch.float32)
    if _ROUND_TRIPS.get(dtype) in target_of(x).faults:
        x = _rounded(x, torch.finfo(dtype))
    return native(aten.to.dtype, x, dtype, False, False, None, dtype=dtype)


def _rounded(x: Tensor, narrow: torch.finfo) -> Tensor:
    """Rounds to a narrow float type, staying in f32. A cast there and back would be folded."""
    dropped = 23 + round(math.log2(narrow.eps))
    bits = x.view(torch.int32)
    bits = (bits + ((bits >> dropped) & 1) + (2 ** (dropped - 1) - 1)) & -(2**dropped)
    nearest = bits.view(torch.float32)
    if narrow.dtype == "float16":
        nearest = torch.where(x.abs() < narrow.tiny, (x * 2.0**24).round() * 2.0**-24, nearest)
        nearest = torch.where(nearest.abs() > narrow.max, nearest * math.inf, nearest)
    return torch.where(x.isnan(), x, nearest)


@rule(
    aten.clone.default, aten.alias.default, aten.lift_fresh_copy.default, aten._lazy_clone.default
)
def _same(x: Tensor, **layout: Any) -> Tensor:
    return x


@rule(aten.copy.default, aten.fill.Tensor)
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(target.dtype).expand(target.shape)


@rule(aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default)
@rule(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _reshape(x: Tensor, *how: Any) -> Tensor:
    (type,) = result_types()
    if Geometry.of(x).shape == type.shape:
        return x
    if type.is_static:
        return native(aten.view.default, x, type.shape, shape=type.shape)
    shape = torch_shape(type)
    return native(RESHAPE, x, *(n for n in shape if not isinstance(n, int)), shape=shape)


@rule(aten.view.dtype)
def _bitcast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.itemsize != x.dtype.itemsize or torch.bool in (dtype, x.dtype):
        raise CannotLower("it reinterprets memory at another width")
    return native(BITCAST, x, dtype=dtype)


@rule(aten.expand.default)
def _expand(x: Tensor, size: Any, implicit: bool = False) -> Tensor:
    shape = torch_shape(result_types()[0])
    kept = Geometry.of(x).shape[::-1]
    wanted = result_types()[0].shape[::-1]
    sizes = [-1 if d < len(kept) and kept[d] == wanted[d] else n for d, n in enumerate(shape[::-1])]
    return native(aten.broadcast_to.default, x, sizes[::-1], shape=shape)


@rule(aten.t.default)
def _t(x: Tensor) -> Tensor:
    return x.transpose(0, 1)


@rule(aten.slice.Tensor)
def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    if not result_types()[0].is_static or not isinstance(x.shape[dim], int):
        return NotImplemented
    start, end, _ = slice(start, end, step).indices(x.shape[dim])
    return aten.slice(x, dim % x.dim(), start, end, step)


@rule(aten.select_scatter.default)
def _select_scatter(x: Tensor, source: Tensor, dim: int, index: Any) -> Tensor:
    index = index + x.shape[dim] if index < 0 else index
    return aten.slice_scatter(x, source.unsqueeze(dim), dim, index, index + 1)


@rule(aten.slice_scatter.default)
def _slice_scatter(
    x: Tensor, source: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    if source.numel() == 0:
        return x
    if all(isinstance(n, int | None) for n in (x.shape[dim], start, end)):
        start, end, _ = slice(start, end, step).indices(x.shape[dim])
    source = source.to(x.dtype)
    if step == 1:
        return aten.slice_scatter(x, source, dim % x.dim(), start, end, 1)
    offsets = torch.arange(x.shape[dim]) - (start or 0) % x.shape[dim]
    indices = offsets.div(step, rounding_mode="trunc")
    inside = (offsets >= 0) & (indices * step == offsets) & (indices < source.shape[dim])
    spread = take_along(source, dim, indices.clamp(0, source.shape[dim] - 1))
    return torch.where(inside.view([-1] + [1] * (x.dim() - 1 - dim % x.dim())), spread, x)


@rule(aten.cat.default)
def _cat(tensors: list[Tensor], dim: int = 0) -> Tensor:
    dtype = result_types()[0].dtype
    kept = [x.to(dtype) for x in tensors if 0 not in Geometry.of(x).shape]
    return kept[0] if len(kept) == 1 else torch.cat(kept, dim % kept[0].dim())


@rule(aten.flip.default)
def _flip(x: Tensor, dims: list[int]) -> Tensor:
    for dim in dims if x.dim() else ():
        x = take_along(x, dim, x.shape[dim] - 1 - torch.arange(x.shape[dim]))
    return x


@rule(aten.roll.default)
def _roll(x: Tensor, shifts: list[Any], dims: Sequence[int] = ()) -> Tensor:
    """Rolls by a gather. PyTorch's decomposition slices, which would guard on a dynamic size."""
    if result_types()[0].is_static and all(isinstance(shift, int) for shift in shifts):
        return NotImplemented
    if not dims:
        x, dims = x.reshape(-1), [0]
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        x = take_along(x, dim, (torch.arange(size) - shift) % size)
    return x


@rule(aten.repeat.default)
def _repeat(x: Tensor, counts: list[Any]) -> Tensor:
    shape = [1] * (len(counts) - x.dim()) + list(x.shape)
    spaced = x.reshape([n for size in shape for n in (1, size)])
    spread = spaced.expand([n for pair in zip(counts, shape, strict=True) for n in pair])
    return spread.reshape(torch_shape(result_types()[0]))


@rule(aten.constant_pad_nd.default)
def _pad(x: Tensor, pad: list[Any], value: Any = 0) -> Tensor:
    for i, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        if before < 0 or after < 0:
            x = aten.slice(x, -1 - i, max(-before, 0), x.shape[-1 - i] + min(after, 0))
    grow = [0 if n < 0 else n for n in pad]
    value = float(value) if x.is_floating_point() else int(value)
    if x.numel() == 0:
        return _filled(value)
    if all(isinstance(n, int) and n == 0 for n in grow):
        return x
    shape = torch_shape(result_types()[0])
    return native(aten.constant_pad_nd.default, x, grow, value, shape=shape)


def _strided_offsets(size: Any, stride: Any, offset: Any) -> Tensor:
    steps = (positions(n, d, len(size)) * stride[d] for d, n in enumerate(size))
    return functools.reduce(torch.add, steps, torch.scalar_tensor(offset or 0, dtype=torch.int64))


@rule(aten.as_strided.default)
def _as_strided(flat: Tensor, size: Any, stride: Any, offset: Any = None) -> Tensor:
    return aten._unsafe_index(flat, [_strided_offsets(size, stride, offset).reshape(-1)]).reshape(
        size
    )


@rule(aten.as_strided_scatter.default)
def _as_strided_scatter(
    flat: Tensor, x: Tensor, size: Any, stride: Any, offset: Any = None
) -> Tensor:
    return scatter_rows(
        flat, [_strided_offsets(size, stride, offset).reshape(-1)], x.reshape(-1), "replace"
    )


@rule(aten.unfold.default)
def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if x.dim() == 0:
        return x.view(1)
    dim %= x.dim()
    count = (x.shape[dim] - size) // step + 1
    return take_along(x, dim, _strided_offsets((count, size), (step, 1), 0)).movedim(dim + 1, -1)


@rule(aten.diagonal.default)
def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    steps = torch.arange(torch_shape(result_types()[0])[-1])
    indices = [None] * (x.dim() - 2) + [steps + max(-offset, 0), steps + max(offset, 0)]
    return aten._unsafe_index(x.movedim((dim1, dim2), (-2, -1)), indices)


@rule(aten.diagonal_scatter.default)
def _diagonal_scatter(
    x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    if source.numel() == 0:
        return x
    moved = x.movedim((dim1, dim2), (-2, -1))
    rows, columns = positions(moved.shape[-2], 0, 2), positions(moved.shape[-1], 1, 2)
    indices = (rows - max(-offset, 0)).clamp(0, source.shape[-1] - 1)
    merged = torch.where(columns - rows == offset, take_along(source, -1, indices), moved)
    return merged.movedim((-2, -1), (dim1, dim2))


@rule(aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
def _unsafe_split(x: Tensor, sizes: Any, dim: int = 0) -> Tensor:
    return x.split(sizes, dim)


@rule(aten.replication_pad1d_backward.default, aten.replication_pad2d_backward.default)
@rule(aten.replication_pad3d_backward.default)
def _replication_pad_backward(gradient: Tensor, x: Tensor, padding: Any) -> Tensor:
    """Adds the gradient of the padding to the first and the last element of each axis."""
    gradient = gradient.to(widened(x.dtype))
    if min(padding) < 0:  # what was cropped gets none
        gradient = aten.constant_pad_nd(gradient, [max(-n, 0) for n in padding])
    for axis in range(len(padding) // 2):
        dim, (before, after) = -1 - axis, (max(n, 0) for n in padding[2 * axis : 2 * axis + 2])
        size, whole = x.shape[dim], gradient
        gradient, indices = whole.narrow(dim, before, size), positions(size, dim, x.dim())
        for start, count, edge in ((0, before, 0), (before + size, after, size - 1)):
            if count:
                copies = whole.narrow(dim, start, count).sum(dim, keepdim=True)
                gradient = gradient + torch.where(indices == edge, copies, 0)
    return gradient.to(x.dtype)
