"""Keeps one layout from layer to layer.

Our convolutions have their channels last, and a transposition on each side. This moves the one
after a convolution down the graph, until it meets the one before the next and both go.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from explorer.graph import Graph, Op, Value, is_symbolic, leaves
from explorer.kernels.concatenate import concatenate
from explorer.kernels.window import Window
from explorer.lowering.library import tiles
from explorer.lowering.library.call import Chooser
from explorer.lowering.library.convolutions import WIDEST_PIXEL, channelwise
from explorer.lowering.passes.rewriter import Rewriter, arguments, aten, permutation
from explorer.recording.shapes import schemas
from explorer.recording.shapes.schemas import per_axis
from explorer.target import Target

_POOLS = (aten.max_pool2d_with_indices.default, aten.max_pool2d.default, aten.avg_pool2d.default)
_MOST_PARTS = 5  # which leaves bindings for an epilogue
_ALSO_POINTWISE = (aten.hardswish.default, aten.hardsigmoid.default, aten._to_copy.default)


def channels_last(graph: Graph, target: Target) -> Graph:
    new = Chooser(graph, target)

    def is_last(value: Value) -> bool:
        """Whether it is the transposition of a value whose channels are last."""
        maker, rank = new.maker(value), len(value.type.shape)
        return bool(maker and rank > 2 and permutation(maker) == (0, rank - 1, *range(1, rank - 1)))

    def rewrite(op: Op) -> Value | None:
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
            y = (dim == rank - 1 and _joined(new, parts)) or new.cat(parts, dim)
        else:
            y = _pool(new, op) if op.target in _POOLS else None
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


def _joined(new: Chooser, parts: tuple[Value, ...]) -> Value | None:
    """IREE joins only along the first axis, so it would transpose each part there and back."""
    (*image, _), widths = parts[0].type.shape, [x.type.shape[-1] for x in parts]
    if any(map(is_symbolic, widths)) or parts[0].type.dtype != torch.float32:
        return None
    width = math.gcd(*widths, tiles.vector_width(new.target))
    if width < min(4, tiles.vector_width(new.target)):
        return None

    def join(parts: tuple[Value, ...]) -> Value:
        shape = *image, sum(x.type.shape[-1] for x in parts)
        launch = tiles.launch(new.target, math.prod(image), 4 * shape[-1] // width, (8, 8))
        return new.call("concatenate", concatenate, (parts, ()), shape, (0, 0), W=width, **launch)

    while len(parts) > _MOST_PARTS:  # joins that begin alike, as a dense block's do, share these
        parts = join(parts[:_MOST_PARTS]), *parts[_MOST_PARTS:]
    return join(parts)


def _pool(new: Chooser, op: Op) -> Value | None:
    given, (x,), result = arguments(op), op.operands, op.results[0].type
    if len(x.type.shape) != 4 or x.type.dtype != torch.float32 or is_symbolic(x.type.shape[1]):
        return None
    if x.type.shape[1] > WIDEST_PIXEL:
        return None
    size = given["kernel_size"]
    options = size, given["stride"] or size, given["padding"], given.get("dilation", 1)
    window = Window(*(tuple(per_axis(each, 2)) for each in options))
    if any(map(is_symbolic, leaves(options))) or not new.gives_only_first(op):
        return None
    if given["ceil_mode"] and window.counts(x.type.shape[2:]) != list(result.shape[2:]):
        return None
    is_mean = op.target is aten.avg_pool2d.default
    if is_mean and any(window.padding) and not given["count_include_pad"]:
        return None
    batch, channels, *image = result.shape
    label = "sum_pool" if is_mean else "max_pool"
    y = channelwise(new, label, new.channels_last(x), None, (batch, *image, channels), window)
    return (
        new.pointwise(aten.div.Tensor, y, given["divisor_override"] or window.taps)
        if is_mean
        else y
    )
