"""The window that a convolution or a pooling slides over an input whose channels are last."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from explorer.lowering.cpu_kernels.code import Code, Memory, Size, Vector, steps_over

aten: Any = torch.ops.aten


@dataclass(frozen=True)
class Window:
    """Each field has a number for each spatial dimension. A matrix product has none."""

    size: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    def counts(self, image: Sequence[Any]) -> list[Any]:
        """How many places it takes along each dimension."""
        axes = zip(image, self.size, self.stride, self.padding, self.dilation, strict=True)
        return [(n + (2 * p - d * (k - 1) - 1)) // s + 1 for n, k, s, p, d in axes]

    def convolve(self, x: Any, weight: Any, groups: int) -> Any:
        options = self.stride, self.padding, self.dilation, False, [0] * len(self.size), groups
        return aten.convolution(x.movedim(-1, 1), weight, None, *options).movedim(1, -1)


class Slider:
    """Finds the pixels under the window. Those in the padding are read from a row of `fill`, so
    the input needs no padded copy and the loop over channels has no branch."""

    def __init__(self, window: Window, x: Memory, length: int, fill: float) -> None:
        """So many channels are read from each pixel."""
        self._window, self._x, self._length = window, x, length
        self._code: Code = x.code
        self._image = x.shape[len(x.shape) - 1 - len(window.size) : -1]
        self._counts = window.counts(self._image)
        self.rows = math.prod((*x.shape[: len(x.shape) - 1 - len(window.size)], *self._counts))
        if any(window.padding):
            lanes = self._code.lanes
            border = self._code.stack("padding", steps_over(length, lanes) * lanes)
            with self._code.loop("lane", length, step=lanes) as lane:
                border.store(lane, self._code.vector(fill))
            self._border = border.span(0, length)

    @contextlib.contextmanager
    def taps(
        self, rows: Sequence[Size], channel: Size, carried: list[Vector]
    ) -> Iterator[tuple[Size, list[Memory]]]:
        """Loops over the taps. Gives each one's number, and its pixel for each of the `rows`."""
        window, code = self._window, self._code
        if {*window.size, *window.stride} <= {1} and not any(window.padding):
            yield 0, [self._pixel(row, channel, None) for row in rows]
            return
        pixels, corners = map(list, zip(*map(self._corner, rows), strict=True))
        inside: list[str | None] = [None] * len(rows)
        tap: Size = 0
        with contextlib.ExitStack() as loops:
            for axis, size in enumerate(window.size):
                step = loops.enter_context(code.loop("tap", size, carried))
                tap, extent = tap * size + step, self._image[axis]
                for r, corner in enumerate(corners):
                    place = corner[axis] + step * window.dilation[axis]
                    pixels[r] = pixels[r] * extent + place
                    if window.padding[axis]:
                        inside[r] = code.is_within(place, extent, inside[r])
            yield tap, [self._pixel(x, channel, y) for x, y in zip(pixels, inside, strict=True)]

    def _corner(self, row: Size) -> tuple[Size, list[Size]]:
        """The image of one row of the result, and where its window begins."""
        places: list[Size] = []
        axes = zip(self._counts, self._window.stride, self._window.padding, strict=True)
        for count, stride, padding in reversed(list(axes)):
            places.insert(0, row % count * stride - padding)
            row //= count
        return row, places

    def _pixel(self, number: Size, channel: Size, is_inside: str | None) -> Memory:
        own = self._x.span(number * self._x.shape[-1] + channel, self._length)
        return own.otherwise(is_inside, self._border) if is_inside else own
