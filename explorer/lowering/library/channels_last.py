"""Keeps one layout from layer to layer.

Our convolutions have their channels last, and a transposition on each side. This moves the one
after a convolution down the graph, until it meets the one before the next and both go.
"""

from __future__ import annotations

from dataclasses import replace

from explorer.graph import Graph, Op, Value
from explorer.lowering.library import concatenation, pooling
from explorer.lowering.library.call import Chooser
from explorer.lowering.passes.rewriter import Results, Rewriter, arguments, aten, permutation
from explorer.recording.shapes import schemas
from explorer.target import Target

_ALSO_POINTWISE = (aten.hardswish.default, aten.hardsigmoid.default, aten._to_copy.default)


def channels_last(graph: Graph, target: Target) -> Graph:
    new = Chooser(graph, target)

    def is_last(value: Value) -> bool:
        """Whether it is the transposition of a value whose channels are last."""
        maker, rank = new.maker(value), len(value.type.shape)
        return bool(maker and rank > 2 and permutation(maker) == (0, rank - 1, *range(1, rank - 1)))

    def rewrite(op: Op) -> Value | Results | None:
        rank = len(op.results[0].type.shape)
        if not any(is_last(x) and len(x.type.shape) == rank for x in op.operands):
            return None
        if order := permutation(op):
            return new.permute(op.args[0], *order)
        if schemas.is_pointwise(op.target) or op.target in _ALSO_POINTWISE:
            y = _pointwise(new, op)
        elif op.target is aten.cat.default and len({x.type.dtype for x in op.operands}) == 1:
            dim = [0, rank - 1, *range(1, rank - 1)][arguments(op)["dim"]]
            parts = tuple(new.channels_last(x) for x in op.operands)
            y = (dim == rank - 1 and concatenation.along_rows(new, parts)) or new.cat(parts, dim)
        else:
            pooled = pooling.with_channels_last(new, op)
            return pooled and tuple(map(new.channels_first, pooled))
        return y and new.channels_first(y)

    return new.run(rewrite) if new.has_convolution_kernel else graph


def _pointwise(new: Rewriter, op: Op) -> Value | None:
    if len(op.results) > 1 or op.kwargs.get("memory_format"):
        return None
    batch, channels, *image = op.results[0].type.shape

    def moved(x: Value) -> Value:
        ones = [1] * (2 + len(image) - len(x.type.shape))
        return new.channels_last(new.reshape(x, *ones, *x.type.shape)) if x.type.shape else x

    twin = op.with_operands(moved)
    type = op.results[0].type._replace(shape=(batch, *image, channels))
    return new.add(replace(twin, results=(Value(type),)))
