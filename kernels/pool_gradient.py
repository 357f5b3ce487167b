"""Max pooling for training, on a CPU: each maximum with its place, and the gradient.

The tensors are [batch, height, width, channels]. A place counts the pixels of one image.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch.nn import functional

import explorer
from explorer import language as kl
from explorer.kernels.epilogue import Output, Step, in_eager
from explorer.kernels.parallel import parallel_for
from explorer.kernels.pool import THREE_BY_THREE
from explorer.kernels.window import Window, image_of


def _pool_reference(x: Any, *, window: Window) -> Any:
    results = functional.max_pool2d_with_indices(x.movedim(-1, 1), *window)
    return tuple(y.movedim(1, -1) for y in results)


@explorer.kernel(reference=_pool_reference, grid=lambda x, workgroups: workgroups)
def argmax_pool(
    x: kl.Tensor, out: kl.Tensor, places: kl.Tensor, NR: int = 16, workgroups: int = 32,
    window: Window = THREE_BY_THREE,
) -> None:  # fmt: skip
    """As in eager, a place is that of the first maximum, or of the last NaN."""
    _, height, width, channels = x.shape
    for pixel in parallel_for(window.positions(x.shape)):
        image, top, left = image_of(x, window).corner(pixel)
        for channel in range(0, channels, NR):
            peak, place = kl.full(NR, -math.inf), kl.full(NR, -1)
            for tap in range(window.taps):
                i = top + tap // window.size[1] * window.dilation[0]
                j = left + tap % window.size[1] * window.dilation[1]
                if (i >= 0) & (i < height) & (j >= 0) & (j < width):
                    values = kl.load(x, (image, i, j, channel), NR)
                    wins = (values > peak) | kl.isnan(values) | (place < 0)
                    peak, place = kl.where(wins, values, peak), kl.where(wins, i * width + j, place)
            kl.store(out.view(-1, channels), (pixel, channel), peak)
            kl.store(places.view(-1, channels), (pixel, channel), place)


def covering(window: Window, axis: int, at: Any, count: Any) -> Any:
    """Returns the range of the `count` windows along an axis that reach a position."""
    size, stride, padding, dilation = [each[axis] for each in window]
    first = kl.ceil_div(max(at + padding - (size - 1) * dilation, 0), stride)
    return range(first, min((at + padding) // stride + 1, count))


def _gradient_reference(
    gradient: Any, places: Any, extras: Any, *, size: tuple[int, int], epilogue: Any
) -> Any:
    zeros = gradient.new_zeros(len(gradient), math.prod(size), gradient.shape[-1])
    kept = gradient.masked_fill(places < 0, 0).flatten(1, 2)
    sums = zeros.scatter_add(1, places.clamp(min=0).flatten(1, 2), kept)
    return in_eager(sums.unflatten(1, size), extras, epilogue)


@explorer.kernel(reference=_gradient_reference, grid=lambda *inputs, workgroups: workgroups)
def max_pool_gradient(
    gradient: kl.Tensor, places: kl.Tensor, extras: Sequence[kl.Tensor], out: kl.Tensor,
    NR: int = 16, workgroups: int = 32, window: Window = THREE_BY_THREE,
    size: tuple[int, int] = (1, 1), epilogue: Sequence[Step] = (),
) -> None:  # fmt: skip
    """Each pixel of an input of this `size` gathers from the windows that chose it."""
    _, rows, columns, channels = gradient.shape
    output = Output(out.view(-1, 1, channels), extras, epilogue)
    for pixel in parallel_for(len(output.tensor)):
        image, own = pixel // math.prod(size), pixel % math.prod(size)
        for channel in range(0, channels, NR):
            sums = kl.zeros(NR)
            for i in covering(window, 0, own // size[1], rows):
                for j in covering(window, 1, own % size[1], columns):
                    at = image, i, j, channel
                    sums += kl.where(kl.load(places, at, NR) == own, kl.load(gradient, at, NR), 0.0)
            output.store_row(pixel, channel, sums)
