"""Functionalization: turns views and in-place writes into pure ops, as they are recorded."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from explorer.errors import ExplorerError
from explorer.graph import TensorType
from explorer.recording.geometry import Geometry
from explorer.recording.ops.pending import Label, Pending
from explorer.recording.shapes.schemas import bind

aten: Any = torch.ops.aten


class StorageOwner(Protocol):
    """What a storage needs of its recorder."""

    epoch: int  # views that were replayed in an earlier epoch are replayed again

    def record(self, op: Any, args: tuple[Any, ...], type: TensorType) -> Pending: ...
    def emit(self, op: Any, *args: Any, **kwargs: Any) -> Pending: ...
    def changed(self, storage: Storage) -> None: ...


@dataclass(frozen=True)
class ViewMeta:
    """The view op that made a geometry from its parent. With no parent, it is `as_strided`."""

    parent: Geometry | None
    op: Any = None
    args: tuple[Any, ...] = ()


class Storage:
    """What all the views of one tensor share: its current value, and how each view was made.

    A read replays the views from the root. A write inverts them, and replaces the root's value.
    """

    __slots__ = (
        *("recorder", "root", "value", "history", "label", "is_slice_of_larger"),
        *("_views", "_reads", "_epoch", "__weakref__"),
    )

    def __init__(self, recorder: StorageOwner, root: Geometry, value: Pending) -> None:
        self.recorder = recorder
        self.root = root
        self.value = value
        self.history: list[Pending] = []  # earlier values, back to the last one that was computed
        self.label = Label()
        self.is_slice_of_larger = False  # the real storage has elements that this one lacks
        self._views: dict[Geometry, ViewMeta] = {}
        self._reads: dict[Geometry, Pending] = {}
        self._epoch = recorder.epoch

    def add_view(self, geometry: Geometry, view: ViewMeta) -> None:
        if geometry != self.root:
            self._views.setdefault(geometry, view)

    def geometry_of(self, tensor: torch.Tensor) -> Geometry:
        """Returns the tensor's geometry. That is the root's until a view is taken, and quicker."""
        return Geometry.of(tensor) if self._views else self.root

    def read(self, geometry: Geometry) -> Pending:
        if geometry == self.root:
            return self.value
        if self._epoch != self.recorder.epoch:  # each step replays its own views
            self._reads.clear()
            self._epoch = self.recorder.epoch
        if (value := self._reads.get(geometry)) is None:
            value = self._reads[geometry] = self._replay(geometry)
        return value

    def is_replaced_by(self, tensor: torch.Tensor, type: TensorType) -> bool:
        """Whether writing a value of this type to the tensor needs no op."""
        root = self.root
        is_whole = type == self.value.type and self.geometry_of(tensor) == root
        return is_whole and 0 not in root.shape and 0 not in root.strides

    def write(self, geometry: Geometry, value: Pending) -> None:
        if not self._is_invertible(geometry):
            flat = self.scattered(self.flat(), geometry, value)
            return self.replace(self.strided(flat, self.root))
        while geometry != self.root:
            view = self._views[geometry]
            assert view.parent is not None
            geometry, value = view.parent, self._invert(view, value)
        self.replace(value)

    def replace(self, value: Pending) -> None:
        self.history.append(self.value)
        self.value = value
        self._reads.clear()
        self.recorder.changed(self)

    def flat(self) -> Pending:
        """Returns the storage's elements as a 1-D value, in memory order."""
        emit, order = self.recorder.emit, self.root.memory_order()
        if order is None:
            blank = emit(aten.zeros.default, (self.root.span,), dtype=self.root.dtype)
            return self.scattered(blank, self.root, self.value)
        value = self.value
        if order != sorted(order):
            value = emit(aten.permute.default, value, tuple(order))
        return self._reshaped(value, (value.type.numel,))

    def strided(self, flat: Pending, geometry: Geometry) -> Pending:
        layout = self._layout(geometry)
        return self.recorder.record(aten.as_strided.default, (flat, *layout), geometry.type)

    def scattered(self, flat: Pending, geometry: Geometry, value: Pending) -> Pending:
        args = (flat, value, *self._layout(geometry))
        return self.recorder.record(aten.as_strided_scatter.default, args, flat.type)

    def _layout(self, geometry: Geometry) -> tuple[Any, ...]:
        if geometry[3:] != self.root[3:]:
            raise ExplorerError(
                "A strided view of a tensor that was reinterpreted as another dtype cannot be "
                "recorded. Call .clone() on the reinterpreted tensor first."
            )
        return geometry.shape, geometry.strides, geometry.offset

    def _replay(self, geometry: Geometry) -> Pending:
        view = self._views[geometry]
        if view.parent is None:
            return self.strided(self.flat(), geometry)
        return self.recorder.record(view.op, (self.read(view.parent), *view.args), geometry.type)

    def _is_invertible(self, geometry: Geometry) -> bool:
        """Whether a write can be undone view by view. `expand` and `unfold` alias elements."""
        while geometry != self.root:
            view = self._views[geometry]
            if view.parent is None or view.op not in _INVERTIBLE:
                return False
            geometry = view.parent
        return not self.root.overlaps_itself

    def _invert(self, view: ViewMeta, value: Pending) -> Pending:
        assert view.parent is not None
        op, args, type = view.op, view.args, view.parent.type
        if op in _RESHAPES:
            return self._reshaped(value, type.shape)
        if op in _SCATTERS:
            arguments = tuple(bind(op, (None, *args), {}).values())[1:]
            parent = self.read(view.parent)
            return self.recorder.record(_SCATTERS[op], (parent, value, *arguments), type)
        if op is aten.permute.default:
            order = [dim % len(type.shape) for dim in args[0]]
            args = (tuple(order.index(dim) for dim in range(len(order))),)
        elif op is aten.view.dtype:
            args = (type.dtype,)
        return self.recorder.record(_INVERSES[op], (value, *args), type)

    def _reshaped(self, value: Pending, shape: tuple[Any, ...]) -> Pending:
        if value.type.shape == shape:
            return value
        type = TensorType(shape, value.type.dtype)
        return self.recorder.record(aten.view.default, (value, shape), type)


class LiveStorages:
    """An ordered weak set that runs no Python code when a member dies.

    Python drops what a weak reference's callback raises, and that may be the user's interrupt.
    """

    def __init__(self) -> None:
        self._members: dict[weakref.ref[Storage], None] = {}

    def add(self, storage: Storage) -> None:
        self._members[weakref.ref(storage, self._members.pop)] = None

    def remove(self, storage: Storage) -> None:
        del self._members[weakref.ref(storage)]

    def __iter__(self) -> Iterator[Storage]:
        return iter([storage for member in list(self._members) if (storage := member())])


SQUEEZES = {aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims}
_RESHAPES = {aten.view.default, aten.unsqueeze.default, *SQUEEZES}
_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
}
_INVERSES = {
    aten.view_as_real.default: aten.view_as_complex.default,
    aten.view_as_complex.default: aten.view_as_real.default,
    **{op: op for op in (aten.t.default, aten.transpose.int, aten.permute.default)},
    **{op: op for op in (aten.view.dtype, aten._conj.default, aten._neg_view.default)},
}
_INVERTIBLE = _RESHAPES | _SCATTERS.keys() | _INVERSES.keys()
