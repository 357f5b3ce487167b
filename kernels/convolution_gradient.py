"""The gradient of a convolution's weights, on a CPU.

    out[filter, channel, tap] = sum over the result's pixels of gradient[pixel, filter]
                                                                * x[pixel's window at tap, channel]

Both kernels take x, with its padding added, and the result's gradient, with their channels last.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

import explorer
from explorer import language as kl
from explorer.kernels.parallel import copy_transposed, parallel_for
from explorer.kernels.pool import THREE_BY_THREE
from explorer.kernels.window import Window, image_of

UNPADDED = THREE_BY_THREE._replace(padding=(0, 0))


def pixel_number(image: Any, place: Sequence[Any], shape: Sequence[Any]) -> Any:
    return functools.reduce(lambda n, d: n * shape[d] + place[d], range(len(shape)), image)


def tap_offset(tap: Any, window: Window, shape: Sequence[Any]) -> Any:
    """Returns how many pixels after a window's corner one of its taps is."""
    axes = zip(range(len(shape)), window.size, window.dilation, strict=True)
    return pixel_number(
        0, [tap // math.prod(window.size[d + 1 :]) % n * step for d, n, step in axes], shape
    )


def _in_eager(x: Any, gradient: Any, window: Window, groups: int) -> Any:
    shape = gradient.shape[-1], x.shape[-1] // groups, *window.size
    options = window.stride, window.padding, window.dilation, False, [0] * len(window.size), groups
    tensors = gradient.movedim(-1, 1), x.movedim(-1, 1), x.new_zeros(shape)
    mask = [False, True, False]
    return torch.ops.aten.convolution_backward(*tensors, None, *options, mask)[1].flatten(1)


def _reference(x: Any, gradient: Any, *, window: Window, parts: int) -> Any:
    pixels = math.prod(gradient.shape[:-1])
    owners = (torch.arange(pixels) // kl.ceil_div(pixels, parts)).view(*gradient.shape[:-1], 1)
    shares = (torch.where(owners == part, gradient, 0) for part in range(parts))
    return torch.stack([_in_eager(x, share, window, 1) for share in shares])


@explorer.kernel(reference=_reference, grid=lambda *inputs, workgroups: workgroups)
def weight_gradient(
    x: kl.Tensor, gradient: kl.Tensor, out: kl.Tensor,
    MR: int = 6, NR: int = 16, KC: int = 128, block: int = 240, lanes: int = 8, parts: int = 1,
    workgroups: int = 32, window: Window = UNPADDED,
) -> None:  # fmt: skip
    """Gives [parts, filters, channels * taps]: a sum for each of so many runs of pixels.

    A task has NR filters, and a `block` of their weights, which is a multiple of `lanes`. It goes
    through KC pixels at a time, and MR of the weights stay in registers meanwhile.
    """
    image, (_, filters, weights) = image_of(x, window), out.shape
    rows, channels = gradient.view(-1, filters), x.shape[-1]
    panels, blocks = kl.ceil_div(filters, NR), kl.ceil_div(weights, block)
    panel, corners = kl.local((KC, NR)), kl.local(KC, torch.int64)
    sums, share = kl.local((block + MR, NR)), kl.ceil_div(len(rows), parts)
    for task in parallel_for(parts * panels * blocks):
        part, column = task // (panels * blocks), task // blocks % panels * NR
        top, end = task % blocks * block, min((part + 1) * share, len(rows))
        for r in range(len(sums)):
            sums[r] = 0.0
        for start in range(part * share, end, KC):
            count = min(end - start, KC)
            for k in range(count):
                number, *place = image.corner(start + k)
                corners[k] = pixel_number(number, place, image.shape) * channels
                panel[k] = kl.load(rows, (start + k, column), NR)
            for first in range(0, min(weights - top, block), MR):
                own = [min(top + first + r, weights - 1) for r in range(MR)]
                offsets = [
                    tap_offset(n % window.taps, window, image.shape) * channels + n // window.taps
                    for n in own
                ]
                tile = kl.zeros(MR, NR)
                for k in range(count):
                    factors = [
                        kl.load(x.view(-1), corners[k] + n, 1, ragged=False) for n in offsets
                    ]
                    tile += kl.stack(factors) * kl.load(panel, (k, 0), NR)
                kl.store(sums, (first, 0), kl.load(sums, (first, 0), (MR, NR)) + tile)
        size = min(weights - top, block), NR
        copy_transposed(out[part, column:, top:], sums, (0, 0), size, math.gcd(NR, lanes))


def _depthwise_reference(x: Any, gradient: Any, *, window: Window) -> Any:
    return _in_eager(x, gradient, window, x.shape[-1]).T


@explorer.kernel(reference=_depthwise_reference, grid=lambda *inputs, workgroups: workgroups)
def depthwise_gradient(
    x: kl.Tensor, gradient: kl.Tensor, out: kl.Tensor,
    NR: int = 16, workgroups: int = 32, window: Window = UNPADDED,
) -> None:  # fmt: skip
    """Gives [taps, channels]. A task has NR channels of one line of the window."""
    image, channels, width = image_of(x, window), x.shape[-1], window.size[-1]
    lines, height = gradient.view(-1, image.counts[-1], channels), window.taps // width
    for task in parallel_for(kl.ceil_div(channels, NR) * height):
        channel, tap = task // height * NR, task % height * width
        sums = kl.zeros(width, NR)
        for line in range(len(lines)):
            number, *place = image.corner(line * image.counts[-1])
            left = pixel_number(number, place, image.shape) + tap_offset(tap, window, image.shape)
            tile = kl.zeros(width, NR)
            for n in range(image.counts[-1]):
                taps = [
                    left + n * window.stride[-1] + j * window.dilation[-1] for j in range(width)
                ]
                pixels = [kl.load(image.pixels[at], channel, NR) for at in taps]
                tile += kl.stack(pixels) * kl.load(lines, (line, n, channel), NR)
            sums += tile
        kl.store(out, (tap, channel), sums)
