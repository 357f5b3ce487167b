"""Finds the small tensor behind one that `expand` has made large, for a kernel that broadcasts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from explorer.graph import Op, Value
from explorer.lowering.passes.rewriter import RESHAPES, Rewriter, arguments, aten, permutation
from explorer.recording.shapes import schemas

_MAX_DISTANCE = 24  # ops between the `expand` and the value
_FILLS = (aten.masked_fill.Scalar, aten.masked_fill.Tensor)
_ALSO_ELEMENTWISE = (
    *(aten._to_copy.default, *_FILLS),
    *(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default),
)


def unexpanded(new: Rewriter, value: Value) -> Value:
    """Returns a value of the same rank that broadcasts to this one, with size 1 wherever it only
    repeats. Elementwise ops and views after the `expand` are done again on the small tensor."""

    @functools.cache
    def shrunk(x: Value, distance: int) -> Value:
        op = new.maker(x) if distance < _MAX_DISTANCE else None
        return (op and _shrunk_result(new, op, lambda y: shrunk(y, distance + 1))) or x

    return shrunk(value, 0)


def _shrunk_result(new: Rewriter, op: Op, shrunk: Callable[[Value], Value]) -> Value | None:
    shape = op.results[0].type.shape
    if op.target is aten.expand.default:
        return new.with_rank(shrunk(op.args[0]), len(shape))
    if len(op.results) == 1 and (schemas.is_pointwise(op.target) or op.target in _ALSO_ELEMENTWISE):
        return _on_operands(new, op, shrunk)
    is_view = op.target in (*RESHAPES, aten.slice.Tensor, aten.select.int) or permutation(op)
    if not is_view or (small := shrunk(op.args[0])).type == op.args[0].type:
        return None
    if order := permutation(op):
        return new.permute(small, *order)
    if op.target in RESHAPES:
        return _reshaped(new, op, small)
    dim = arguments(op)["dim"] % len(sizes := list(small.type.shape))
    is_repeated = sizes[dim] == 1
    sizes[dim : dim + 1] = [1 if is_repeated else shape[dim]] if len(shape) == len(sizes) else []
    if is_repeated:
        return new.reshape(small, *sizes)
    return new.emit(op.target, small, *op.args[1:], shape=sizes, **op.kwargs)


def _on_operands(new: Rewriter, op: Op, shrunk: Callable[[Value], Value]) -> Value | None:
    if all(shrunk(x).type == x.type for x in op.operands):
        return None
    type = op.results[0].type
    twin = op.with_operands(shrunk)
    shapes = [(1,) * (len(type.shape) - len(x.type.shape)) + x.type.shape for x in twin.operands]
    shape = tuple(n if any(x[d] != 1 for x in shapes) else 1 for d, n in enumerate(type.shape))
    if op.target in _FILLS:  # which broadcast their mask, but not their first operand
        first = new.with_rank(twin.args[0], len(shape))
        twin = replace(
            twin, args=(new.emit(aten.expand.default, first, shape, shape=shape), *twin.args[1:])
        )
    return new.add(replace(twin, results=(Value(type._replace(shape=shape)),)))


def _reshaped(new: Rewriter, op: Op, small: Value) -> Value | None:
    """Follows a reshape that only adds and removes dimensions of size 1."""
    old, shape = op.args[0].type.shape, op.results[0].type.shape
    if [n for n in old if n != 1] != [n for n in shape if n != 1]:
        return None
    sizes = iter(own for own, n in zip(small.type.shape, old, strict=True) if n != 1)
    return new.reshape(small, *(1 if n == 1 else next(sizes) for n in shape))
