"""Shapes, constants, views, gathers, scatters and sequences."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.nn import functional

from explorer.recording import torch_private
from explorer.recording.geometry import plain_number
from explorer.recording.onnx import sizes, values
from explorer.recording.onnx.nodes import OnnxNode
from explorer.recording.onnx.ops.registry import (
    Number,
    Numbers,
    Operand,
    Tensor,
    Value,
    along,
    axis_of,
    converts,
)
from explorer.recording.onnx.sizes import Size, assume, is_at_most, is_one, reshaped
from explorer.recording.onnx.tensors import dtype_of, from_proto

aten: Any = torch.ops.aten
_ENDLESS = 2**31 - 1  # exporters write this or more for "up to the end"
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


@converts("Identity", "OptionalGetElement")
def _identity(x: Value = None) -> Value:
    return x


@converts("Shape")
def _shape(x: Value, start: int = 0, end: int | None = None) -> Value:
    shape = tuple(x.shape)[start:end]
    return values.known(shape, [len(shape)], torch.int64)


@converts("Size")
def _size(x: Value) -> Value:
    return values.known([math.prod(x.shape)], [], torch.int64)


@converts("Constant")
def _constant(
    value: Any = None, sparse_value: Any = None, value_int: Any = None, value_ints: Any = None,
    value_float: Any = None, value_floats: Any = None,
) -> Tensor:  # fmt: skip
    if value or sparse_value:
        return from_proto(value or sparse_value)
    if value_int is not None or value_ints is not None:
        return torch.tensor(value_ints if value_int is None else value_int, dtype=torch.int64)
    return torch.tensor(value_floats if value_float is None else value_float, dtype=torch.float32)


@converts("ConstantOfShape")
def _filled(shape: Numbers, value: Any = None) -> Tensor:
    with torch_private.plain_eager():
        fill = from_proto(value) if value else torch.zeros((), dtype=torch.float32)
        number, dtype = fill.item(), fill.dtype
    return torch.full(shape, number, dtype=dtype)


@converts("Range")
def _range(start: Value, limit: Value, delta: Value, stash_type: int = 1) -> Tensor:
    (first,), (end,), (step,) = map(values.numbers_in, (start, limit, delta))
    if not isinstance(step, int | float):
        raise values.RunTimeValue
    if all(isinstance(x, int | torch.SymInt) or x.is_integer() for x in (first, end, step)):
        first, end, step = (int(x) if isinstance(x, float) else x for x in (first, end, step))
        span = end - first if step > 0 else first - end
        count = span if abs(step) == 1 else (span + abs(step) - 1) // abs(step)
        if not isinstance(count, int):
            assume(count >= 0, "its range is empty")
        steps = torch.arange(max(count, 0) if isinstance(count, int) else count)
    elif isinstance(end, float) and isinstance(first, float):
        steps = torch.arange(max(math.ceil((end - first) / step), 0), dtype=torch.float64)
    else:
        raise values.RunTimeValue
    steps = steps if step == 1 else steps * step
    return (steps if plain_number(first) == 0 else steps + first).to(start.dtype)


@converts("EyeLike")
def _eye(x: Value, dtype: int = 0, k: int = 0) -> Tensor:
    rows, columns = (torch.arange(size) for size in x.shape)
    return (rows[:, None] + k == columns).to(dtype_of(dtype) if dtype else x.dtype)


@converts("Reshape")
def _reshape(x: Tensor, shape: Numbers, allowzero: int = 0) -> Tensor:
    given = list(map(plain_number, shape))
    shape = [x.shape[n] if given[n] == 0 and not allowzero else y for n, y in enumerate(shape)]
    total = math.prod(x.shape)
    if -1 in given:
        rest = math.prod(size for n, size in enumerate(shape) if n != given.index(-1))
        shape[given.index(-1)] = _quotient(total, rest)
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise ValueError(f"{given} is not a shape")
    if not sizes.are_same([total], [math.prod(shape)]):
        assume(total == math.prod(shape), f"{list(x.shape)} does not fit the shape {given}")
    return reshaped(x, shape)


def _quotient(total: Size, part: Size) -> Size:
    """Cancels common factors, so that (batch * length * 384) / (batch * 384) is `length`."""
    if isinstance(total, int) and isinstance(part, int):
        return total // part
    ratio = sympy.factor(plain_number(total)) / sympy.factor(plain_number(part))
    top, bottom = values.numbers_in(values.known(sympy.fraction(ratio), [2], torch.int64))
    return top if is_one(bottom) else top // bottom


@converts("Flatten")
def _flatten(x: Tensor, axis: int = 1) -> Tensor:
    return sizes.flattened(x, axis)


@converts("Squeeze")
def _squeeze(x: Tensor, axes: Numbers = None) -> Tensor:
    if not axes:  # the rank depends on which sizes are 1, so a dynamic size may not be
        for size in x.shape:
            assume(isinstance(size, int) or size > 1, "a size is 1")
        return reshaped(x, [size for size in x.shape if not is_one(size)])
    dropped = {axis_of(axis, x.dim()) for axis in axes}
    for axis in dropped:
        sizes.common_size(x.shape[axis], 1)
    return reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@converts("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Numbers) -> Tensor:
    shape = list(x.shape)
    for axis in sorted(axis_of(axis, x.dim() + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return reshaped(x, shape)


@converts("Transpose")
def _transpose(x: Tensor, perm: Sequence[int] = ()) -> Tensor:
    return x.permute(perm or list(reversed(range(x.dim()))))


@converts("Expand")
def _expand(x: Tensor, shape: Numbers) -> Tensor:
    old = [*[1] * (len(shape) - x.dim()), *x.shape]
    asked = [*[1] * (x.dim() - len(shape)), *shape]
    pairs = list(zip(old, asked, strict=True))
    new = [b if is_one(a) else a if is_one(b) else sizes.common_size(a, b) for a, b in pairs]
    x = reshaped(x, [a if is_one(a) else b for a, b in zip(old, new, strict=True)])
    return x if sizes.are_same(x.shape, new) else x.expand(new)


@converts("Tile")
def _tile(x: Tensor, repeats: Numbers) -> Tensor:
    return x.repeat(repeats)


@converts("Concat")
def _concat(*tensors: Tensor, axis: int) -> Tensor:
    axis = axis_of(axis, tensors[0].dim())
    parts = [x for x in tensors if plain_number(x.shape[axis]) != 0] or list(tensors[:1])
    for other in set(range(parts[0].dim())) - {axis}:
        size = functools.reduce(sizes.common_size, (x.shape[other] for x in parts))
        parts = [sizes.with_size(x, other, size) for x in parts]
    return torch.cat(parts, axis) if parts[1:] else parts[0]


@converts("Split")
def _split(
    x: Tensor, split: Numbers = None, *, axis: int = 0, num_outputs: int = 0, node: OnnxNode
) -> Any:
    total, count = x.shape[axis], len(node.outputs)
    if not split:
        each = _quotient(total, count)
        each = each if sizes.are_same([each * count], [total]) else (total + count - 1) // count
        split = [*[each] * (count - 1), total - each * (count - 1)]
    sizes.common_size(total, sum(split))
    return tuple(x.split_with_sizes(split, axis))


@converts("Slice")
def _slice(
    x: Tensor, starts: Numbers, ends: Numbers, axes: Numbers = None, steps: Numbers = None
) -> Tensor:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        size = x.shape[axis]
        if step < 0:  # position n is position -1 - n of the flipped tensor
            if isinstance(start, int) and isinstance(size, int):
                start = max(start, -size)
            x, start, end, step = x.flip(axis), -1 - start, -1 - end, -step
        if isinstance(start, int) and isinstance(end, int):  # an empty example would be a guard
            margins = sum(x for x in (start, -end) if 0 < x < _ENDLESS - 1)
            sizes.prefer(size >= margins + 2 * step)
        start, end = _clamped(start, size), _clamped(end, size)
        if not (step == 1 and sizes.are_same([start, end], [0, size])):
            x = aten.slice.Tensor(x, axis, start, end, step)
    return x


def _clamped(bound: Size, size: Size) -> Size:
    """Returns a slice's bound as a position from 0 to `size`."""
    if isinstance(bound, int) and abs(bound) >= _ENDLESS - 1:
        return size if bound > 0 else 0
    if isinstance(bound, int) and isinstance(size, int):
        return slice(bound, None).indices(size)[0]
    is_from_end = bool(bound < 0)
    distance = -bound if is_from_end else bound
    if isinstance(distance, int) and distance <= 1:
        assume(distance <= size, "it slices an empty tensor")
    elif not is_at_most(distance, size):
        distance = torch.sym_min(distance, size)
    return size - distance if is_from_end else distance


@converts("Pad")
def _pad(
    x: Tensor, pads: Numbers, value: Operand = 0, axes: Numbers = None, mode: str = "constant"
) -> Tensor:
    axes = [axis_of(axis, x.dim()) for axis in axes or range(x.dim())]
    margins = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    margins = {axis: pair for axis, pair in margins.items() if not sizes.are_same(pair, (0, 0))}
    if not margins:
        return x
    if mode == "constant":
        flat = [
            n
            for axis in range(x.dim() - 1, min(margins) - 1, -1)
            for n in margins.get(axis, (0, 0))
        ]
        if not torch.is_tensor(value):
            return _padded(x, flat, value)
        inside = _padded(torch.ones_like(x, dtype=torch.bool), flat, False)
        return torch.where(inside, _padded(x, flat, 0), value.reshape(()))
    for axis, (before, after) in margins.items():
        if before < 0 or after < 0:  # cropping comes first
            x = aten.slice.Tensor(x, axis, max(-before, 0), x.shape[axis] - max(-after, 0))
            before, after = max(before, 0), max(after, 0)
        size = sizes.number(x.shape[axis])
        at = torch.arange(before + x.shape[axis] + after) - before
        if mode == "reflect":
            at = size - 1 - (at % (2 * size - 2).clamp_min(1) - (size - 1)).abs()
        else:
            at = {"edge": at.clamp_min(0).minimum(size - 1), "wrap": at % size}[mode]
        x = x.index_select(axis, at)
    return x


def _padded(x: torch.Tensor, pads: Sequence[Size], value: Any) -> torch.Tensor:
    """Pads with a constant. A negative pad crops, even what the other end adds."""
    grown, cropped = [torch.sym_max(n, 0) for n in pads], [torch.sym_min(n, 0) for n in pads]
    if not all(isinstance(n, int) for n in pads) or 0 in (max(grown), min(cropped)):
        return functional.pad(x, pads, value=value)
    return functional.pad(functional.pad(x, grown, value=value), cropped)


@converts("Trilu")
def _triangle(x: Tensor, k: Operand = 0, upper: int = 1) -> Tensor:
    if not torch.is_tensor(k):
        return x.triu(k) if upper else x.tril(k)
    offsets = torch.arange(x.shape[-1]) - torch.arange(x.shape[-2])[:, None] - k.reshape(())
    return x.masked_fill(offsets < 0 if upper else offsets > 0, 0)


@converts("DepthToSpace")
def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)


@converts("SpaceToDepth")
def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    y = functional.pixel_unshuffle(x, blocksize)
    return y.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else y


def _from_start(index: torch.Tensor, size: Size) -> torch.Tensor:
    """ONNX counts a negative index from the end. One that is still out of range raises."""
    return torch.where(index < 0, index + size, index).long()


@converts("Gather")
def _gather(data: Value, indices: Value, axis: int = 0) -> Tensor:
    x, axis = values.as_tensor(data), axis_of(axis, len(data.shape))
    if isinstance(indices, values.Constant | values.Symbolic) and indices.shape == ():
        return x.select(axis, values.numbers_in(indices)[0])
    index = values.as_tensor(indices)
    if isinstance(data, values.Constant) and data.is_weight and (x.dim(), axis) == (2, 0):
        return functional.embedding(_from_start(index, x.shape[0]), x)
    if axis == 0 or plain_number(x.numel()) == 0:  # asks nothing of a dynamic size
        picked = x.index_select(axis, _from_start(index, x.shape[axis]).reshape(-1))
        return reshaped(picked, [*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]])
    return aten.index.Tensor(x, [*[None] * axis, index.long()])


@converts("GatherElements")
def _gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    for other in set(range(x.dim())) - {axis_of(axis, x.dim())}:
        assume(indices.shape[other] <= x.shape[other], "its indices have too large a shape")
    return x.gather(axis, _from_start(indices, x.shape[axis]))


@converts("GatherND")
def _gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    batch = [along(torch.arange(indices.shape[n]), n, indices.dim() - 1) for n in range(batch_dims)]
    return aten.index.Tensor(x, [*batch, *indices.long().unbind(-1)])


@converts("Scatter", "ScatterElements")
def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    indices = _from_start(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    if reduction not in _REDUCTIONS:
        raise NotImplementedError(f"its reduction is {reduction}")
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@converts("ScatterND")
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    parts, depth = indices.long().unbind(-1), indices.shape[-1]
    if reduction in ("none", "add"):
        for axis, size in enumerate([*indices.shape[:-1], *x.shape[depth:]]):
            updates = sizes.with_size(updates, axis, size)
        return x.index_put(parts, updates, reduction == "add")
    rows = sizes.flattened(x, depth)
    chosen = torch.arange(rows.shape[0]).view(x.shape[:depth])[parts].reshape(-1, 1)
    updates = reshaped(updates, [chosen.shape[0], rows.shape[1]])
    return reshaped(
        _scatter_elements(rows, chosen.expand_as(updates), updates, 0, reduction), x.shape
    )


@converts("OneHot")
def _one_hot(indices: Tensor, depth: Number, off_and_on: Tensor, axis: int = -1) -> Tensor:
    depth = int(depth) if isinstance(depth, float) else depth
    classes = along(torch.arange(depth), axis, indices.dim() + 1)
    is_hot = _from_start(indices.long(), depth).unsqueeze(axis) == classes
    return torch.where(is_hot, off_and_on[1], off_and_on[0])


@converts("ReverseSequence")
def _reverse_sequence(
    x: Tensor, lengths: Tensor, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    return reversed_within(x, along(lengths, batch_axis, x.dim()), time_axis)


def reversed_within(x: torch.Tensor, lengths: torch.Tensor, axis: int) -> torch.Tensor:
    """Reverses the first `lengths` elements along an axis, and leaves the padding after them."""
    steps = along(torch.arange(x.shape[axis]), axis, x.dim())
    return x.gather(axis, torch.where(steps < lengths, lengths - 1 - steps, steps).expand(x.shape))


@converts("NonZero")
def _nonzero(x: Value) -> Tensor:
    if not isinstance(x, values.Constant) or x.is_weight:
        raise values.RunTimeValue
    with torch_private.plain_eager():
        return torch.atleast_1d(x.tensor).nonzero().t().contiguous()


# A sequence is a Python list, so its length is known while recording. An empty optional is None.


@converts("SequenceConstruct", "SequenceEmpty")
def _sequence(*items: Value, dtype: int = 0) -> Value:
    return list(items)


@converts("SequenceAt")
def _item(sequence: Value, position: Number) -> Value:
    return sequence[position]


@converts("SequenceInsert")
def _inserted(sequence: Value, item: Value, position: Number = None) -> Value:
    position = len(sequence) if position is None else position
    return [*sequence[:position], item, *sequence[position:]]


@converts("SequenceErase")
def _erased(sequence: Value, position: Number = -1) -> Value:
    return [x for n, x in enumerate(sequence) if n != axis_of(position, len(sequence))]


@converts("SequenceLength")
def _length(sequence: Value) -> Value:
    return values.known([len(sequence)], [], torch.int64)


@converts("ConcatFromSequence")
def _joined(sequence: Value, *, axis: int, new_axis: int = 0) -> Tensor:
    tensors = map(values.as_tensor, sequence)
    return _concat(*(x.unsqueeze(axis) if new_axis else x for x in tensors), axis=axis)


@converts("SplitToSequence")
def _split_to_sequence(x: Tensor, split: Value = None, axis: int = 0, keepdims: int = 1) -> Value:
    lengths = [1] if split is None else values.numbers_in(split)
    if split is not None and split.shape:
        return list(x.split_with_sizes(lengths, axis))
    if not isinstance(x.shape[axis], int):
        raise values.RunTimeValue
    return list(x.unbind(axis) if split is None and not keepdims else x.split(lengths[0], axis))


@converts("Optional")
def _optional(x: Value = None, type: Any = None) -> Value:
    return x


@converts("OptionalHasElement")
def _has_element(x: Value = None) -> Value:
    return values.known([x is not None], [], torch.bool)
