"""Keeps a loop over the rows of a tensor from copying the whole tensor in each iteration.

Its backward pass reads each row between two writes, and adds up tensors that are zero but for one
row. Once those reads and sums are gone, the writes are consecutive, and share one copy.
"""

from __future__ import annotations

from typing import NamedTuple

from explorer.graph import Graph, Op, Value
from explorer.lowering.passes.pipeline import GraphPass
from explorer.lowering.passes.rewriter import Rewriter, aten
from explorer.target import Target


class _Overwritten(NamedTuple):
    """A tensor that equals `base` but for some rows. A base of None stands for zeros."""

    base: Value | None
    dim: int
    written: dict[int, Value]


def _forward_rows(graph: Graph, target: Target) -> Graph:
    new = Rewriter(graph)
    latest: dict[Value, _Overwritten] = {}  # only the last value of each run of writes

    def rewrite(op: Op) -> Value | None:
        if op.target is aten.add.Tensor and not op.kwargs and len(op.operands) == 2:
            return added(op, *op.operands) or added(op, *op.operands[::-1])
        if not (place := _row_of(op)):
            return None
        (dim, index), x, (result,) = place, op.args[0], op.results
        rows = latest.get(x)
        if op.target is aten.select_backward.default:
            latest[result] = _Overwritten(None, dim, {index: x})
        elif op.target is aten.select_scatter.default:
            latest[result] = latest.pop(x) if rows and rows.dim == dim else _Overwritten(x, dim, {})
            latest[result].written[index] = op.args[1]
        elif rows and rows.dim == dim and index in rows.written:
            return rows.written[index]
        elif rows and rows.dim == dim and rows.base:
            return new.emit(op.target, rows.base, dim, index, shape=result.type.shape)
        return None

    def added(op: Op, x: Value, y: Value) -> Value | None:
        many, one = latest.get(x), latest.get(y)
        if not (many and one and x.type == y.type) or many.base or one.base:
            return None
        (index, row), *more = one.written.items()
        if more or many.dim != one.dim or index in many.written:
            return None
        latest[op.results[0]] = latest.pop(x)
        many.written[index] = row
        return new.pointwise(aten.select_scatter.default, x, row, one.dim, index)

    return new.run(rewrite)


def _row_of(op: Op) -> tuple[int, int] | None:
    """Returns the dimension and the index of the row that the op reads or writes, if static."""
    if op.target not in (
        aten.select.int,
        aten.select_scatter.default,
        aten.select_backward.default,
    ):
        return None
    shape = (op.args[0] if op.target is aten.select.int else op.results[0]).type.shape
    dim, index = op.args[-2:]
    is_plain = len({x.type.dtype for x in (*op.operands, *op.results)}) == 1
    is_fixed = type(index) is int and type(shape[dim]) is int
    return (dim % len(shape), index % shape[dim]) if is_plain and is_fixed else None


PASSES = [GraphPass("forward-rows", _forward_rows)]
