"""Gives the pooling of an image whose channels are last, and its gradient, to our kernels."""

from __future__ import annotations

import math

import torch

from explorer.graph import Op, TensorType, Value, is_symbolic, leaves
from explorer.kernels import pool_gradient
from explorer.kernels.window import Window
from explorer.language import ceil_div
from explorer.lowering.library import tiles
from explorer.lowering.library.call import Chooser
from explorer.lowering.library.convolutions import WIDEST_PIXEL, channelwise
from explorer.lowering.passes.rewriter import arguments, aten
from explorer.recording.shapes.schemas import per_axis

_GRADIENT = aten.max_pool2d_with_indices_backward.default
_POOLS = (aten.max_pool2d_with_indices.default, aten.max_pool2d.default, aten.avg_pool2d.default)


def with_channels_last(new: Chooser, op: Op) -> tuple[Value, ...] | None:
    """Returns the op's results with their channels last, or None if no kernel suits it."""
    if op.target not in (*_POOLS, _GRADIENT):
        return None
    given = arguments(op)
    x, size = given["self"], given["kernel_size"]
    pooled = given["grad_output"] if op.target is _GRADIENT else op.results[0]
    if len(x.type.shape) != 4 or x.type.dtype != torch.float32 or is_symbolic(x.type.shape[1]):
        return None
    options = size, given["stride"] or size, given["padding"], given.get("dilation", 1)
    if x.type.shape[1] > WIDEST_PIXEL or any(map(is_symbolic, leaves(options))):
        return None
    window = Window(*(tuple(per_axis(each, 2)) for each in options))
    if op.target is _GRADIENT:
        return _gradient(new, pooled, given["indices"], window, x.type.shape[2:])
    batch, channels, *image = pooled.type.shape
    if given["ceil_mode"] and window.counts(x.type.shape[2:]) != image:
        return None
    x, shape = new.channels_last(x), (batch, *image, channels)
    if not new.gives_only_first(op):
        return _with_places(new, x, window, shape)
    if op.target is not aten.avg_pool2d.default:
        return (channelwise(new, "max_pool", x, None, shape, window),)
    if any(window.padding) and not given["count_include_pad"]:
        return None
    sums = channelwise(new, "sum_pool", x, None, shape, window)
    return (new.pointwise(aten.div.Tensor, sums, given["divisor_override"] or window.taps),)


def _with_places(
    new: Chooser, x: Value, window: Window, shape: tuple[int, ...]
) -> tuple[Value, ...] | None:
    if not new.target.registers:
        return None
    types = [TensorType(shape, dtype) for dtype in (torch.float32, torch.int64)]
    return new.call_for(
        "argmax_pool", pool_gradient.argmax_pool, (x,), types, (math.prod(shape) * window.taps, 0),
        window=window, **_by_pixels(new, shape, window.taps),
    )  # fmt: skip


def _gradient(
    new: Chooser, gradient: Value, places: Value, window: Window, size: tuple[int, ...]
) -> tuple[Value] | None:
    if not new.target.registers or any(map(is_symbolic, size)):
        return None
    batch, channels, *_ = gradient.type.shape
    args, shape = (*map(new.channels_last, (gradient, places)), ()), (batch, *size, channels)
    result = new.call(
        "max_pool_gradient", pool_gradient.max_pool_gradient, args, shape, (gradient.type.numel, 0),
        window=window, size=size, **_by_pixels(new, shape, 2),
    )  # fmt: skip
    return (result,)


def _by_pixels(new: Chooser, shape: tuple[int, ...], reads: int) -> dict[str, int]:
    width = tiles.vector_width(new.target)
    work = 8 * reads * ceil_div(shape[-1], width)
    return {"NR": width, **tiles.launch(new.target, math.prod(shape[:-1]), work)}
