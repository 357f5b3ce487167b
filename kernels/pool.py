"""Pooling and depthwise convolution, in which each channel of the result reads only its own.

A thread computes a strip of MR adjacent pixels, for NR channels. The strip's windows overlap, so a
pixel is loaded once for all of them.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from torch.nn import functional

import explorer
from explorer import language as kl
from explorer.kernels.epilogue import Output, Step, in_eager
from explorer.kernels.parallel import grid_for, thread_for, workgroup
from explorer.kernels.window import Window, image_of

THREE_BY_THREE = Window((3, 3), (1, 1), (1, 1), (1, 1))
WIDEST_UNROLLED = 11  # taps along the last axis


def _reference(
    x: Any, weights: Any, extras: Any, *, window: Window, takes_maximum: bool, epilogue: Any
) -> Any:
    if takes_maximum:
        y = functional.max_pool2d(x.movedim(-1, 1), *window).movedim(1, -1)
    else:
        weights = x.new_ones(*window.size, x.shape[-1]) if weights is None else weights
        y = window.convolve(x, weights.movedim(-1, 0).unsqueeze(1), x.shape[-1])
    return in_eager(y, extras, epilogue)


def _tasks(x: kl.Tensor, window: Window, MR: int, NR: int) -> list[Any]:
    """Returns the numbers of lines in the result, of strips in a line, and of channel tiles."""
    *lines, width = window.counts(x.shape[1:-1])
    return [len(x) * math.prod(lines), kl.ceil_div(width, MR), kl.ceil_div(x.shape[-1], NR)]


def _grid(x: Any, *others: Any, **p: Any) -> Any:
    tasks = math.prod(_tasks(x, p["window"], p["MR"], p["NR"]))
    return grid_for(kl.ceil_div(tasks, p["threads"][0]), p["threads"], p["workgroups"])


@explorer.kernel(reference=_reference, grid=_grid, workgroup=workgroup)
def channelwise(
    x: kl.Tensor, weights: kl.Tensor | None, extras: Sequence[kl.Tensor], out: kl.Tensor,
    MR: int = 4, NR: int = 16, threads: tuple[int, int] = (1, 1), workgroups: int = 32,
    window: Window = THREE_BY_THREE, takes_maximum: bool = False, epilogue: Sequence[Step] = (),
) -> None:  # fmt: skip
    """Takes x of [batch, ..., channels]. With weights of [..., channels] it is a depthwise
    convolution, and with None it takes each window's sum or maximum."""
    channels, neutral = x.shape[-1], -math.inf if takes_maximum else 0.0
    image = image_of(x, window, neutral)
    output = Output(out.view(-1, 1, channels), extras, epilogue)
    lines, strips, tiles = _tasks(x, window, MR, NR)
    width, stride, dilation = window.size[-1], window.stride[-1], window.dilation[-1]
    unrolled = width if width <= WIDEST_UNROLLED else 1
    readers: dict[int, Any] = {}  # of the pixel at each offset: a result pixel and its tap
    for r, j in itertools.product(range(MR), range(unrolled)):
        readers.setdefault(r * stride + j * dilation, []).append((r, j))
    for each in (x,) if weights is None else (x, weights):
        kl.assume_aligned(each, NR, channels)
    for task in thread_for(lines * strips * tiles):
        channel, strip = task % tiles * NR, task // tiles % strips
        start = task // (tiles * strips) * image.counts[-1]
        corner, sums = image.corner(start + strip * MR), kl.full((MR, NR), neutral)
        for tap in range(0, window.taps, unrolled):
            line, totals = image.line(corner, tap // width), list(sums)
            left = 0 if unrolled == width else tap % width * dilation
            if weights is not None:
                factors = kl.load(weights.view(-1, channels), (tap, channel), (unrolled, NR))
            for offset in sorted(readers):
                values = image.pixel(line, left + offset).load(channel, NR, ragged=True)
                for r, j in readers[offset]:
                    if takes_maximum:
                        totals[r] = kl.maximum(totals[r], values)
                    else:
                        totals[r] += values if weights is None else values * factors[j]
            sums = kl.stack(totals)
        output.store(start + strip * MR, start + image.counts[-1], channel, sums)
