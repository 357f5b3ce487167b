"""Describes a value as a strided view of an earlier one, so that a kernel reads it with no copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from explorer.graph import Dim, Op, Value
from explorer.lowering.passes.rewriter import RESHAPES, Rewriter, arguments, aten, permutation
from explorer.recording.geometry import Geometry

_CUTS = (aten.slice.Tensor, aten.select.int, aten.split.Tensor, aten.split_with_sizes.default)
_VIEWS = (*RESHAPES, *_CUTS, aten.expand.default)


def where_it_lies(new: Rewriter, value: Value) -> tuple[Value, Geometry]:
    """Returns the earliest value of which this is a view with a contiguous last dimension, and the
    view's geometry."""
    chain: list[tuple[Op, Value]] = []
    base, found = value, (value, Geometry.contiguous(value.type))
    while (op := new.maker(base)) and (op.target in _VIEWS or permutation(op)):
        chain.insert(0, (op, base))
        base = op.args[0]
        view: Geometry | None = Geometry.contiguous(base.type)
        for step in chain:
            view = view and _after(view, *step)
        if view and view.strides[-1] == 1:
            found = base, view
    return found


def in_place(new: Rewriter, values: Sequence[Value]) -> tuple[tuple[Value, ...], tuple[Any, ...]]:
    """Returns a kernel's `tensors` and `layouts`, with which it reads the values where they lie."""
    bases, views = zip(*(where_it_lies(new, x) for x in values), strict=True)
    return bases, tuple((x.shape, x.strides, x.offset) for x in views)


def _after(view: Geometry, op: Op, result: Value) -> Geometry | None:
    shape, strides = result.type.shape, list(view.strides)
    if order := permutation(op):
        return view._replace(shape=shape, strides=tuple(strides[d] for d in order))
    if op.target in RESHAPES:
        reshaped = _reshaped(view, shape)
        return None if reshaped is None else view._replace(shape=shape, strides=reshaped)
    if op.target is aten.expand.default:
        kept = [0 if n == 1 else stride for n, stride in zip(view.shape, strides, strict=True)]
        return view._replace(shape=shape, strides=(*[0] * (len(shape) - len(kept)), *kept))
    given = arguments(op)
    earlier = sum(x.type.shape[given["dim"]] for x in op.results[: op.results.index(result)])
    start = given.get("start") or given.get("index") or earlier
    if type(start) is not int or start < 0 or given.get("step", 1) != 1:
        return None
    offset = view.offset + start * strides[given["dim"]]
    if op.target is aten.select.int:
        del strides[given["dim"]]
    return view._replace(shape=shape, strides=tuple(strides), offset=offset)


def _reshaped(view: Geometry, shape: Sequence[Dim]) -> tuple[Dim, ...] | None:
    """Returns the view's strides in another shape, or None if the reshape needs a copy."""
    runs: list[tuple[Dim, Dim]] = []  # the length and the stride of each, from the innermost
    for size, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
        if runs and runs[-1][0] * runs[-1][1] == stride:
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif size != 1:
            runs.append((size, stride))
    strides, taken = [], 1
    for size in reversed(shape):
        strides.append(taken * runs[0][1] if runs else 1)
        taken *= size
        if runs and taken == runs[0][0]:
            runs, taken = runs[1:], 1
    return None if runs or taken != 1 else tuple(reversed(strides))
