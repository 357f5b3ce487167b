"""Gives convolutions to the GEMM, Winograd and channelwise kernels, whose channels are last."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from explorer.graph import Dim, Op, Value, is_symbolic, leaves
from explorer.kernels import pool, winograd
from explorer.kernels.window import Window
from explorer.language import ceil_div
from explorer.lowering.library import gemms, tiles
from explorer.lowering.library.call import Chooser
from explorer.lowering.passes.rewriter import arguments, aten, permutation, typical
from explorer.lowering.rules import chunks
from explorer.recording import torch_private
from explorer.recording.shapes.schemas import per_axis

LARGE_CONVOLUTION = 2**21  # multiply-adds
WIDEST_PIXEL = 8192  # channels of padding that fit the stack
# With fewer, Winograd's transforms or its larger filters cost more than the multiplications saved.
WINOGRAD_CHANNELS = 48  # the harmonic mean of the input's and the result's
WINOGRAD_PATCHES, LIVE_WINOGRAD_PATCHES = 36, 48
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Convolution(NamedTuple):
    x: Value
    weight: Value
    window: Window
    groups: int
    shape: tuple[Dim, ...]  # of the result, with its channels last

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.type.shape[:2] == (self.groups, 1)


def uses_our_kernels(new: Chooser) -> bool:
    """A graph has all its convolutions in our kernels or none, so that it keeps one layout."""
    return new.largest_convolution >= LARGE_CONVOLUTION or new.has_convolution_kernel


def _as_convolution(new: Chooser, op: Op) -> Convolution | None:
    if op.target is not aten.convolution.default or not op.args[1].type.is_static:
        return None
    if not uses_our_kernels(new):
        return None
    (x, weight), given, result = op.args[:2], arguments(op), op.results[0].type
    filters, channels, *size = weight.type.shape
    options = [per_axis(given[name], len(size)) for name in ("stride", "padding", "dilation")]
    if given["transposed"] or any(map(is_symbolic, leaves((x.type.shape[1], options)))):
        return None
    if x.type.dtype not in _FLOATS or x.type.shape[1] > WIDEST_PIXEL:
        return None
    if channels * math.prod(size) > chunks.MAX_UNSPLIT_K:
        return None
    window = Window(tuple(size), *map(tuple, options))
    shape = result.shape[0], *result.shape[2:], filters
    return Convolution(x, weight, window, given["groups"], shape)


def _in_f32(
    new: Chooser, op: Op, found: Convolution, convolve: Callable[..., Value | None]
) -> Value | None:
    """The bias stays an op, for `fuse-epilogues`."""
    x, channels = new.channels_last(found.x), found.weight.type.shape[1]
    stays = convolve is _packed and gemms.has_dot_products(new, x, found.weight, channels)
    x = x if stays else new.cast(x, torch.float32)
    if (y := (_depthwise if found.is_depthwise else convolve)(new, x, found)) is None:
        return None
    if (bias := op.args[2]) is not None:
        y = new.pointwise(aten.add.Tensor, y, new.cast(bias, torch.float32))
    return new.channels_first(new.cast(y, op.results[0].type.dtype))


def with_packed_weights(new: Chooser, op: Op) -> Value | None:
    found = _as_convolution(new, op)
    return _in_f32(new, op, found, _packed) if found and new.is_constant(found.weight) else None


def with_live_weights(new: Chooser, op: Op) -> Value | None:
    found = _as_convolution(new, op)
    return found and _in_f32(new, op, found, _packed if new.target.gpu else _tiled)


def by_winograd(new: Chooser, op: Op) -> Value | None:
    found = _as_convolution(new, op)
    if not found or found.x.type.dtype != torch.float32:
        return None
    if not (is_constant := new.is_constant(found.weight)) and new.target.gpu:
        return None
    if found.groups > 1 or found.window != Window((3, 3), (1, 1), found.window.padding, (1, 1)):
        return None
    filters, channels, *_ = found.weight.type.shape
    if 2 * filters * channels < WINOGRAD_CHANNELS * (filters + channels):
        return None
    fewest = WINOGRAD_PATCHES if is_constant else LIVE_WINOGRAD_PATCHES
    return _in_f32(new, op, found, _winograd) if typical(_patches(found)) >= fewest else None


def _packed(new: Chooser, x: Value, found: Convolution) -> Value:
    (filters, channels, *_), groups = found.weight.type.shape, found.groups
    weights = new.reshape(found.weight, groups, filters // groups, channels, found.window.taps)
    return gemms.packed(new, x, new.permute(weights, 0, 3, 2, 1), found.shape, found.window, groups)


def _tiled(new: Chooser, x: Value, found: Convolution) -> Value:
    window, groups, shape = found.window, found.groups, found.shape
    mirrored = _mirrored(new, found.weight) if groups == 1 else None
    weight, channels = mirrored or found.weight, found.weight.type.shape[1]
    y = gemms.tiled(new, x, weight, shape, channels, window, groups, mirrored=bool(mirrored))
    return y or _packed(new, x, found)


def _mirrored(new: Chooser, weight: Value) -> Value | None:
    """Returns the weights that were flipped and transposed to give these, as for a gradient."""
    axes, swap = tuple(range(2, len(weight.type.shape))), new.maker(weight)
    flip = new.maker(swap.args[0]) if swap and permutation(swap) == (1, 0, *axes) else None
    is_flip = flip and flip.target is aten.flip.default and tuple(flip.args[1]) == axes
    return flip.args[0] if flip and is_flip else None


def _depthwise(new: Chooser, x: Value, found: Convolution) -> Value:
    weights = new.reshape(new.cast(found.weight, torch.float32), found.groups, found.window.taps)
    weights = new.reshape(new.permute(weights, 1, 0), *found.window.size, found.groups)
    return channelwise(new, "depthwise_convolution", x, weights, found.shape, found.window)


def channelwise(
    new: Chooser,
    label: str,
    x: Value,
    weights: Value | None,
    shape: tuple[Any, ...],
    window: Window,
) -> Value:
    taps = window.size[-1] if window.size[-1] <= pool.WIDEST_UNROLLED else 1
    pixels, channels = tiles.strip_tile(typical(shape[-2]), shape[-1], taps, new.target)
    tasks = math.prod(shape[:-2]) * ceil_div(shape[-2], pixels) * ceil_div(shape[-1], channels)
    reads = math.prod(shape) * window.taps
    flops = (2 * reads,) * 2 if weights else (reads, 0)
    return new.call(
        label, pool.channelwise, (x, weights, ()), shape, flops,
        MR=pixels, NR=channels, window=window, takes_maximum=label == "max_pool",
        **tiles.launch(new.target, tasks, 4 * window.taps * pixels),
    )  # fmt: skip


def _patches(found: Convolution) -> Dim:
    batch, *image, _ = found.shape
    halve = torch_private.size_functions()["FloorDiv"]  # the form that the printer knows
    return batch * math.prod(halve(n + 1, 2) if is_symbolic(n) else (n + 1) // 2 for n in image)


def _times_constant_filters(new: Chooser, x: Value, weight: Value) -> Value:
    """The filters are transformed by plain ops, which `fold-constants` moves to load time."""
    (filters, channels, *_), weights = weight.type.shape, new.permute(weight, 2, 3, 1, 0)
    for axis in (0, 1):
        a, b, c = (new.narrow(weights, axis, n, 1) for n in range(3))
        ends = new.pointwise(aten.add.Tensor, a, c)
        both = (new.pointwise(op, ends, b) for op in (aten.add.Tensor, aten.sub.Tensor))
        weights = new.cat([a, *(new.pointwise(aten.mul.Tensor, y, 0.5) for y in both), c], axis)
    weights = new.reshape(weights, 16, 1, channels, filters)
    return gemms.packed(new, x, weights, (*x.type.shape[:2], filters))


def _times_live_filters(new: Chooser, x: Value, weight: Value) -> Value:
    (filters, channels, *_), mirrored = weight.type.shape, _mirrored(new, weight)

    def pack(width: int) -> Value:
        panels, lanes = ceil_div(filters, width), tiles.vector_width(new.target)
        tasks = panels * ceil_div(channels, winograd.CHANNELS)
        return new.call(
            "winograd_filter", winograd.filter_transform, (mirrored or weight,),
            (16, panels, channels, width), (35 * filters * channels, 0), NR=width, lanes=lanes,
            mirrored=bool(mirrored), **tiles.launch(new.target, tasks, 200 * width),
        )  # fmt: skip

    unpacked = weight.type._replace(shape=(16, 1, channels, filters))
    return gemms.packed_by(new, x, pack, unpacked, (*x.type.shape[:2], filters))


def _winograd(new: Chooser, x: Value, found: Convolution) -> Value:
    (filters, channels, *_), patches = found.weight.type.shape, _patches(found)
    width = tiles.vector_width(new.target)

    def options(count: int, width: int) -> dict[str, Any]:
        launch = tiles.launch(new.target, patches * ceil_div(count, width), 256)
        return {"NR": width, "padding": found.window.padding, **launch}

    transformed = new.call(
        "winograd_input", winograd.input_transform, (x,), (16, patches, channels),
        (32 * patches * channels, 0), **options(channels, width),
    )  # fmt: skip
    multiply = _times_constant_filters if new.is_constant(found.weight) else _times_live_filters
    products = multiply(new, transformed, found.weight)
    maker = new.maker(products)
    assert maker
    packed = maker.args[1]
    return new.call(
        "winograd_output", winograd.output_transform, (x, products, packed, ()), found.shape,
        (24 * patches * filters, 0), **options(filters, math.gcd(width, packed.type.shape[3])),
    )  # fmt: skip
