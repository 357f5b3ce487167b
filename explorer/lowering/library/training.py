"""Gives a CNN's training step to the CPU's kernels, so that its channels stay last both ways."""

from __future__ import annotations

import math
from typing import Any

from explorer.graph import Op, Value, is_symbolic, leaves
from explorer.kernels import batch_norm, convolution_gradient
from explorer.kernels.pool import WIDEST_UNROLLED
from explorer.kernels.window import Window
from explorer.language import ceil_div
from explorer.lowering.library import convolutions, tiles
from explorer.lowering.library.call import Chooser
from explorer.lowering.passes.rewriter import Results, arguments, aten, typical
from explorer.recording.shapes.schemas import per_axis

_PIXELS_IN_PANEL, _WEIGHTS_IN_BLOCK = 128, 240
_TASKS, _FEWEST_PIXELS = 16, 1024  # that are worth a partial sum


def weight_gradient(new: Chooser, op: Op) -> Results | None:
    """Replaces the gradients of the weight and the bias. That of the input is a convolution."""
    if op.target is not aten.convolution_backward.default or 1 in op.absent:
        return None
    (gradient, x, weight), given = op.args[:3], arguments(op)
    (filters, channels, *size), groups = weight.type.shape, given["groups"]
    stride, padding, dilation = (
        tuple(per_axis(given[name], len(size))) for name in ("stride", "padding", "dilation")
    )
    fixed = weight.type.shape, x.type.shape[1], stride, padding, dilation, groups
    if given["transposed"] or any(map(is_symbolic, leaves(fixed))):
        return None
    if not new.is_f32_on_cpu(*op.operands):
        return None
    is_depthwise = (filters, channels) == (groups, 1) and size[-1] <= WIDEST_UNROLLED
    if not (groups == 1 or is_depthwise) or not convolutions.uses_our_kernels(new):
        return None
    x, gradient = new.channels_last(x), new.channels_last(gradient)
    if any(padding):
        padded = (n + 2 * p for n, p in zip(x.type.shape, (0, *padding, 0), strict=True))
        amounts = (0, 0, *(p for p in reversed(padding) for _ in range(2)))
        x = new.emit(aten.constant_pad_nd.default, x, amounts, shape=padded)
    window = Window(tuple(size), stride, (0,) * len(size), dilation)
    for_weight = (_dense if groups == 1 else _depthwise)(new, x, gradient, window)
    rows = new.reshape(gradient, math.prod(gradient.type.shape[:-1]), filters)
    return None, for_weight, _sum_of_rows(new, rows)


def _sum_of_rows(new: Chooser, x: Value) -> Value:
    return new.emit(aten.sum.dim_IntList, x, (0,), shape=x.type.shape[1:])


def _dense(new: Chooser, x: Value, gradient: Value, window: Window) -> Value:
    registers, (*image, filters) = new.target.registers, gradient.type.shape
    assert registers
    weights, pixels, lanes = x.type.shape[-1] * window.taps, math.prod(image), registers.lanes
    tile, blocks = tiles.cpu_tile(weights, filters, registers), ceil_div(weights, _WEIGHTS_IN_BLOCK)
    block = ceil_div(weights, blocks * lanes) * lanes
    tasks = blocks * ceil_div(filters, tile.columns)
    parts = max(min(_TASKS // tasks, typical(pixels) // _FEWEST_PIXELS), 1)
    work = (pixels + lanes) * block * ceil_div(tile.columns, lanes)
    sums = new.call(
        "weight_gradient", convolution_gradient.weight_gradient, (x, gradient),
        (parts, filters, weights), (2 * pixels * filters * weights,) * 2, MR=tile.rows,
        NR=tile.columns, KC=_PIXELS_IN_PANEL, block=block, lanes=lanes, parts=parts, window=window,
        **tiles.launch(new.target, tasks * parts, typical(work) // parts),
    )  # fmt: skip
    return sums if parts == 1 else _sum_of_rows(new, sums)


def _depthwise(new: Chooser, x: Value, gradient: Value, window: Window) -> Value:
    flops = 2 * gradient.type.numel * window.taps
    sums = new.call(
        "depthwise_gradient", convolution_gradient.depthwise_gradient, (x, gradient),
        (window.taps, x.type.shape[-1]), (flops, flops), window=window,
        **_by_channels(new, gradient, window.taps // window.size[-1]),
    )  # fmt: skip
    return new.permute(sums, 1, 0)


def _by_channels(new: Chooser, x: Value, tasks_each: int = 1) -> dict[str, Any]:
    """Returns the parameters of a kernel whose tasks each sum a vector of channels over pixels."""
    width, (*image, channels) = tiles.vector_width(new.target), x.type.shape
    tasks = ceil_div(channels, width) * tasks_each
    return {"NR": width, **tiles.launch(new.target, tasks, 16 * math.prod(image))}


def _is_in_a_cnn(new: Chooser, op: Op) -> bool:
    shape = op.args[0].type.shape
    is_image = len(shape) > 2 and not is_symbolic(shape[1])
    return is_image and new.has_convolution_kernel and new.is_f32_on_cpu(*op.operands)


def _rows_of(new: Chooser, x: Value) -> list[Value]:
    count, length = x.type.shape
    return [new.reshape(new.narrow(x, 0, n, 1), length) for n in range(count)]


def batch_norm_forward(new: Chooser, op: Op) -> Results | None:
    if op.target is not aten._native_batch_norm_legit_functional.default:
        return None
    x, weight, bias, old_mean, old_variance, is_training, momentum, epsilon = op.args
    if not (is_training and _is_in_a_cnn(new, op)) or is_symbolic(momentum) or is_symbolic(epsilon):
        return None
    x = new.channels_last(x)
    sums = new.call(
        "batch_statistics", batch_norm.statistics, (x,), (3, x.type.shape[-1]),
        (6 * x.type.numel, 0), epsilon=epsilon, **_by_channels(new, x),
    )  # fmt: skip
    mean, scale, variance = _rows_of(new, sums)
    y = new.pointwise(aten.mul.Tensor, new.pointwise(aten.sub.Tensor, x, mean), scale)
    y = y if weight is None else new.pointwise(aten.mul.Tensor, y, weight)
    y = y if bias is None else new.pointwise(aten.add.Tensor, y, bias)

    def running(old: Value, now: Value) -> Value:
        kept = new.pointwise(aten.mul.Tensor, old, 1 - momentum)
        return new.pointwise(aten.add.Tensor, kept, new.pointwise(aten.mul.Tensor, now, momentum))

    averages = running(old_mean, mean), running(old_variance, variance)
    return new.channels_first(y), mean, scale, *averages


def batch_norm_backward(new: Chooser, op: Op) -> Results | None:
    if op.target is not aten.native_batch_norm_backward.default:
        return None
    gradient, x, weight, _, _, mean, scale, is_training, *_ = op.args
    if not (is_training and _is_in_a_cnn(new, op)):
        return None
    gradient, x = new.channels_last(gradient), new.channels_last(x)
    sums = new.call(
        "batch_norm_gradient", batch_norm.gradient_sums, (gradient, x, mean, scale),
        (4, x.type.shape[-1]), (4 * x.type.numel, 0), **_by_channels(new, x),
    )  # fmt: skip
    for_bias, for_weight, offset, slope = _rows_of(new, sums)
    normal = new.pointwise(aten.mul.Tensor, new.pointwise(aten.sub.Tensor, x, mean), scale)
    y = new.pointwise(aten.sub.Tensor, gradient, offset)
    y = new.pointwise(aten.sub.Tensor, y, new.pointwise(aten.mul.Tensor, normal, slope))
    y = new.pointwise(aten.mul.Tensor, y, scale)
    y = y if weight is None else new.pointwise(aten.mul.Tensor, y, weight)
    return new.channels_first(y), for_weight, for_bias
