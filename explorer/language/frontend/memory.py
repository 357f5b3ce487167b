"""Tensors as a kernel sees them, and the loads and stores that reach their elements."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from explorer.errors import OutOfRangeError
from explorer.graph.types import dtype_label
from explorer.language import ir
from explorer.language.frontend import functions, tiles
from explorer.language.frontend.builder import Refusal, builder
from explorer.language.frontend.tiles import Tile, elementwise, select, value_of
from explorer.language.ir import INT, Access, KernelBuffer, KernelValue


@dataclass(frozen=True, eq=False)
class Tensor:
    """An argument of a kernel, an array in shared or local memory, or a strided view of one."""

    buffer: KernelBuffer
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any = 0
    # From `where`: a condition, this view's start, and the view that is read if it is false.
    choice: tuple[Any, Any, Tensor] | None = None

    hint_as_operand = ". Index it, as in x[i, j], or read a tile with kl.load"

    @classmethod
    def of(cls, buffer: KernelBuffer) -> Tensor:
        shape = tuple(map(tiles.wrap, buffer.shape))
        return cls(buffer, shape, _contiguous_strides(shape))

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> Any:
        return math.prod(self.shape)

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def item(self) -> Any:
        return self.view(())[()]

    @property
    def T(self) -> Tensor:
        return self.permute(*reversed(range(self.ndim)))

    def permute(self, *axes: int) -> Tensor:
        if sorted(range(self.ndim)[axis] for axis in axes) != list(range(self.ndim)):
            raise Refusal(f"{axes} is no permutation of {self.ndim} axes")
        shape, strides = (tuple(x[axis] for axis in axes) for x in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def view(self, *shape: Any) -> Tensor:
        """Returns a contiguous tensor in another shape. One size may be -1."""
        sizes = list(shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape)
        for axis, size in enumerate(sizes):
            if not isinstance(size, Tile) and size == -1:
                sizes[axis] = self.numel() // math.prod([*sizes[:axis], *sizes[axis + 1 :]])
        holds = math.prod(sizes) == self.numel()
        pairs = zip(self.shape, self.strides, _contiguous_strides(self.shape), strict=True)
        for size, stride, expected in pairs:
            holds &= (size == 1) | (stride == expected)
        message = "view needs a contiguous tensor, and a shape with as many elements as it has"
        return self._restrided(sizes, _contiguous_strides(sizes), self.offset, holds, message)

    reshape = view

    def as_strided(self, shape: Sequence[Any], strides: Sequence[Any], offset: Any = 0) -> Tensor:
        """Returns any view of the tensor's memory. The offset counts from this view's start."""
        offset, holds = self.offset + offset, self.choice is None
        last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        for each in (offset, *strides):
            holds &= each >= 0
        holds &= last < Tensor.of(self.buffer).numel()
        return self._restrided(shape, strides, offset, holds, "the view is not inside the tensor")

    def _restrided(
        self, shape: Sequence[Any], strides: Sequence[Any], offset: Any, holds: Any, message: str
    ) -> Tensor:
        if builder().is_checked:
            for size in shape:
                holds &= size >= 0
            if holds is False:
                raise Refusal(message)
            tiles.check(holds, OutOfRangeError, message)
            # The call will raise, and until then each access goes to the buffer's first element.
            strides, offset = [select(holds, x, 0) for x in strides], select(holds, offset, 0)
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def __getitem__(self, index: Any) -> Any:
        """Returns an element, or a view if there are slices or fewer indices than axes."""
        view = self.indexed(index if isinstance(index, tuple) else (index,))
        return view if view.shape else load(view, (), ())

    def __setitem__(self, index: Any, value: Any) -> None:
        view = self.indexed(index if isinstance(index, tuple) else (index,))
        if any(isinstance(size, Tile) for size in view.shape):
            raise Refusal(
                "the size of this slice is known only when the kernel runs. Write a tile with "
                "kl.store, which leaves out what is beyond the edge"
            )
        shape = tiles.checked_shape(view.shape)
        if isinstance(value, Tensor):
            value = load(value, (0,) * value.ndim, value.shape)
        store(view, (0,) * view.ndim, tiles.broadcast(value, shape))

    def __len__(self) -> int:
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[n] for n in range(len(self)))

    def _as_value(self, *_: Any) -> Any:
        return tiles.dtype_of(self)

    __bool__ = __eq__ = __ne__ = __lt__ = __gt__ = __le__ = __ge__ = __neg__ = _as_value
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __pow__ = _as_value
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _as_value

    def indexed(self, indices: Sequence[Any]) -> Tensor:
        """Returns the view that ints and slices select."""
        for position, index in enumerate(indices):
            if index is ...:
                whole = [slice(None)] * (self.ndim - len(indices) + 1)
                return self.indexed([*indices[:position], *whole, *indices[position + 1 :]])
        if len(indices) > self.ndim:
            raise Refusal(f"{self.buffer.name} has {self.ndim} axes, and {len(indices)} indices")
        shape, strides, offset = [], [], self.offset
        for axis, (index, size, stride) in enumerate(
            zip(indices, self.shape, self.strides, strict=False)
        ):
            if isinstance(index, slice):
                index, length, step = _sliced(index, size)
                shape.append(length)
                strides.append(stride * step)
                index = select(length > 0, index, 0)
            else:
                index = self._in_bounds(index, axis)
            offset = offset + index * stride
        rest = slice(len(indices), None)
        shape, strides = [*shape, *self.shape[rest]], [*strides, *self.strides[rest]]
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def _in_bounds(self, index: Any, axis: int) -> Any:
        """Returns an index that is safe to use. A negative one counts from the end."""
        size = self.shape[axis]
        _require_int(index)
        if not builder().is_checked:
            return index + size if tiles.bounds_of(index)[1] < 0 else index
        is_inside = (index >= -size) & (index < size)
        message = (
            f"index {{0}} is out of bounds for axis {axis} of {self.buffer.name}, with size {{1}}"
        )
        tiles.check(is_inside, OutOfRangeError, message, index, size)
        safe = select(is_inside, select(index < 0, index + size, index), 0)
        return tiles.assume(safe, 0, max(tiles.bounds_of(size)[1] - 1, 0))


def _require_int(index: Any) -> None:
    if isinstance(index, tuple | list | Tensor | None) or tiles.shape_of(index):
        raise Refusal("an index is one int. To read or write a tile, use kl.load or kl.store")
    if tiles.dtype_of(index) != INT:
        kind = "bool" if tiles.dtype_of(index) == ir.BOOL else "float"
        raise Refusal(f"an index is an int, and this is a {kind}. Use // to divide, or int()")


def _sliced(cut: slice, size: Any) -> tuple[Any, Any, int]:
    """Returns the start, the length and the step of a slice, which is clipped as in Python."""
    step = 1 if cut.step is None else operator.index(cut.step)
    if step < 1:
        raise Refusal("the step of a slice must be positive, as in PyTorch")

    def clipped(end: Any, default: Any) -> Any:
        if end is None:
            return default
        _require_int(end)
        return elementwise("min", elementwise("max", select(end < 0, end + size, end), 0), size)

    start, stop = clipped(cut.start, 0), clipped(cut.stop, size)
    return start, functions.ceil_div(elementwise("max", stop - start, 0), step), step


def _contiguous_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _allocate(space: Literal["shared", "local"], shape: Any, dtype: Any) -> Tensor:
    dtype = dtype or builder().default_float
    sizes = list(map(operator.index, shape if isinstance(shape, tuple | list) else [shape]))
    functions.widened(dtype)
    if min(sizes, default=1) < 1:
        raise Refusal(f"{space} memory needs positive sizes, not {tuple(sizes)}")
    buffer = KernelBuffer(space, space, dtype, tuple(map(value_of, sizes)))
    builder().buffers.append(buffer)
    return Tensor.of(buffer)


def shared(shape: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Returns an uninitialized array that the threads of a workgroup share."""
    return _allocate("shared", shape, dtype)


def local(shape: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Returns an uninitialized array that belongs to this thread."""
    return _allocate("local", shape, dtype)


def _access(tensor: Any, at: Any, shape: tuple[int, ...], value: KernelValue, ragged: bool) -> Any:
    """Returns the operands and the attributes of a load or a store."""
    if not isinstance(tensor, Tensor):
        raise Refusal(f"a load or a store needs a tensor first, not a {type(tensor).__name__}")
    at = tuple(at) if isinstance(at, tuple | list) else (at,)
    if len(at) != tensor.ndim or len(shape) > tensor.ndim:
        raise Refusal(
            f"{tensor.buffer.name} has {tensor.ndim} axes here, so it needs a position with as "
            f"many indices and a tile with no more axes. These have {len(at)} and {len(shape)}"
        )
    leading = tensor.ndim - len(shape)
    view, lows, highs = tensor.indexed(at[:leading]), [], []
    address = view.offset
    for start, extent, size, stride in zip(
        at[leading:], shape, view.shape, view.strides, strict=True
    ):
        _require_int(start)
        is_masked = ragged or builder().is_checked
        if not ragged:
            message = f"the tile from {{0}} is not inside {view.buffer.name}, with size {{1}}"
            tiles.check(
                (start >= 0) & (start <= size - extent), OutOfRangeError, message, start, size
            )
        lows.append(_clamp(-start, extent) if is_masked else 0)
        highs.append(_clamp(size - start, extent) if is_masked else extent)
        address = address + start * stride
    choice: Sequence[Any] = ()
    attributes = {"buffer": view.buffer}
    if view.choice:
        condition, own_start, other = view.choice
        choice, attributes["otherwise"] = (condition, own_start, other.offset), other.buffer
    groups = ([value_of(x) for x in group] for group in (view.strides, lows, highs, choice))
    return Access(value, value_of(address), *groups).operands, attributes


def _clamp(count: Any, extent: int) -> Any:
    return elementwise("max", elementwise("min", count, extent), 0)


def load(tensor: Tensor, at: Any, shape: Any, fill: Any = 0, *, ragged: bool = True) -> Any:
    """Reads the tile that starts at a position. Elements beyond an edge are `fill`.

    The tile spans the last axes, and the others are indexed. `ragged=False` promises that the
    tile is inside the tensor.
    """
    shape, dtype = tiles.checked_shape(shape), functions.widened(getattr(tensor, "dtype", INT))
    is_too_wide = tiles.dtype_of(fill).is_floating_point and not dtype.is_floating_point
    if tiles.shape_of(fill) or is_too_wide:
        raise Refusal(f"the fill must be a scalar that fits {dtype_label(tensor.dtype)}")
    fill = tiles.truth(fill) if dtype == ir.BOOL else fill
    operands, attributes = _access(tensor, at, shape, value_of(fill, dtype), ragged)
    bounds = functions.bounds_of_dtype(tensor.dtype)
    bounds = tiles.intervals.hull(bounds, operands[0].bounds) if dtype == INT else bounds
    return tiles.define("load", operands, KernelValue(dtype, shape, bounds), **attributes)


def store(tensor: Tensor, at: Any, tile: Any, *, ragged: bool = True) -> None:
    """Writes a tile at a position, converted to the tensor's dtype. Elements beyond an edge are
    left out."""
    if isinstance(tensor, Tensor) and (tensor.buffer.space == "input" or tensor.choice):
        raise Refusal(
            f"{tensor.buffer.name} is an input, which a kernel can only read. Its results are the "
            "parameters after the inputs, one for each tensor that the reference returns"
        )
    dtype = getattr(tensor, "dtype", INT)
    is_wrapped = functions.widened(dtype) == INT and not tiles.dtype_of(tile).is_floating_point
    wide = functions.widened(dtype)  # the store itself rounds or wraps
    value = value_of(functions.cast(tile, wide if is_wrapped or wide != INT else dtype), wide)
    operands, attributes = _access(tensor, at, value.shape, value, ragged)
    builder().emit("store", operands, **attributes)


def assume_aligned(tensor: Tensor, *counts: Any) -> None:
    """Promises that each row of each tile of this argument starts and ends at a multiple of the
    counts' greatest common divisor. A GPU then moves several elements with one instruction.

    It does nothing if a count is dynamic, or in a checked kernel, where a false promise must be
    harmless.
    """
    is_known = not any(isinstance(count, Tile) for count in counts)
    if is_known and not builder().is_checked and tensor.buffer.space in ("input", "result"):
        tensor.buffer.alignment = math.gcd(*counts)


def prefetch(tensor: Tensor, at: Any) -> None:
    """Asks a CPU to start loading this element's cache line. It need not be inside the tensor."""
    pairs = zip(at if isinstance(at, tuple | list) else [at], tensor.strides, strict=True)
    address = sum((index * stride for index, stride in pairs), tensor.offset)
    builder().emit("prefetch", [value_of(address, INT)], buffer=tensor.buffer)


def where(condition: Any, a: Any, b: Any) -> Any:
    """Returns `a` where the condition holds and `b` elsewhere. Both are always computed.

    With a scalar condition they may be two views of one shape, and the result can then be read.
    """
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return select(condition, a, b)
    if not isinstance(condition, Tile):
        return a if condition else b
    pairs = zip((*a.shape, *a.strides), (*b.shape, *b.strides), strict=False)
    is_alike = a.ndim == b.ndim and all(x is y or (x == y) is True for x, y in pairs)
    if condition.shape or a.choice or b.choice or a.dtype != b.dtype or not is_alike:
        raise Refusal(
            "kl.where can choose between two tensors only by a scalar, and if their dtypes, "
            "shapes and strides are the same"
        )
    return replace(a, offset=0, choice=(tiles.truth(condition), a.offset, b))
