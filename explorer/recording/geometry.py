"""A tensor's layout in its storage: shape, strides, offset and dtype."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from explorer.graph import Dim, TensorType, map_leaves
from explorer.recording import torch_private

SYMBOLIC_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def plain_number(number: Any) -> Any:
    """Converts a torch SymInt or the like to a sympy expression, or to a number if constant."""
    if not isinstance(number, SYMBOLIC_NUMBERS):
        return number
    expression = torch_private.expression_of(number)
    if expression.free_symbols:
        return expression
    return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(number)](expression)


class Geometry(NamedTuple):
    """Two tensors of one storage and one geometry hold the same values, however they were made."""

    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    offset: Dim
    dtype: torch.dtype
    conjugated: bool = False
    negated: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Geometry:
        shape, strides, offset = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        if torch.SymInt in map(type, (*shape, *strides, offset)):
            shape, strides, offset = map_leaves(plain_number, (shape, strides, offset))
        fields = shape, strides, offset, tensor.dtype, tensor.is_conj(), tensor.is_neg()
        return tuple.__new__(cls, fields)  # quicker than the generated constructor

    @classmethod
    def contiguous(cls, type: TensorType) -> Geometry:
        return cls(type.shape, _contiguous_strides(type.shape), 0, type.dtype)

    @classmethod
    def in_order(cls, type: TensorType, order: Sequence[int] | None) -> Geometry:
        """Returns a dense geometry with this dim order, outermost first. None means contiguous."""
        if order is None:
            return cls.contiguous(type)
        strides = dict(zip(order, _contiguous_strides([type.shape[d] for d in order]), strict=True))
        return cls(type.shape, tuple(strides[d] for d in sorted(order)), 0, type.dtype)

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    @property
    def span(self) -> Dim:
        """The number of elements that a storage needs to hold this tensor."""
        if 0 in self.shape:
            return self.offset
        reach = zip(self.shape, self.strides, strict=True)
        return self.offset + 1 + sum((size - 1) * stride for size, stride in reach)

    @property
    def overlaps_itself(self) -> bool:
        if 0 not in self.strides or 0 in self.shape:
            return False
        pairs = zip(self.shape, self.strides, strict=True)
        return any(size != 1 and stride == 0 for size, stride in pairs)

    def memory_order(self) -> list[int] | None:
        """Returns the dim order, outermost first, or None unless the tensor fills its storage."""
        order = [d for d, size in enumerate(self.shape) if size == 1]
        remaining = [d for d in range(len(self.shape)) if d not in order]
        stride = 1
        while remaining:
            inner = next((d for d in remaining if self.strides[d] == stride), None)
            if inner is None:
                return None
            remaining.remove(inner)
            order.insert(0, inner)
            stride *= self.shape[inner]
        return order if self.offset == 0 else None

    def permuted_order(self) -> tuple[int, ...] | None:
        """Returns the dim order, outermost first, or None for a contiguous or expanded order. The
        tensor need not be dense, but its sizes must be static."""
        strides = list(self.significant_strides)
        if strides == sorted(strides, reverse=True) or 0 in (*strides, *self.shape):
            return None
        return self._dims_by_stride()

    def _dims_by_stride(self) -> tuple[int, ...]:
        dims = range(len(self.shape))
        return tuple(sorted(dims, key=lambda d: (-self.strides[d], self.shape[d] == 1)))

    def with_shape(self, shape: Sequence[Dim]) -> Geometry:
        """Returns this layout at another shape, keeping dim order, gaps and broadcast axes."""
        strides: list[Dim] = [0] * len(shape)
        packed, stride = 1, 1  # the next stride if there is no gap, at the old and the new sizes
        for d in reversed(self._dims_by_stride()):
            if self.strides[d] or self.shape[d] == 1:
                if self.shape[d] != 1:
                    stride *= 1 if self.strides[d] == packed else 2
                    packed = self.strides[d] * self.shape[d]
                strides[d], stride = stride, stride * shape[d]
        return self._replace(shape=tuple(shape), strides=tuple(strides), offset=0)

    @property
    def significant_strides(self) -> tuple[Dim, ...]:
        """The strides without those of size-1 dimensions, which never affect an address."""
        return tuple(s for size, s in zip(self.shape, self.strides, strict=True) if size != 1)

    def map(self, convert: Callable[[Dim], Any]) -> Geometry:
        return self._replace(
            shape=tuple(map(convert, self.shape)),
            strides=tuple(map(convert, self.strides)),
            offset=convert(self.offset),
        )


def _contiguous_strides(shape: Sequence[Dim]) -> tuple[Dim, ...]:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size if size != 0 else 1
    return tuple(reversed(strides))
