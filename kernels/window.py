"""The window that a convolution or a pooling slides over an image whose channels are last."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from explorer import language as kl
from explorer.kernels.parallel import is_gpu


class Window(NamedTuple):
    """Each field has a number for each spatial axis. A matmul's window has none."""

    size: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def is_pointwise(self) -> bool:
        return max((1, *self.size, *self.stride)) == 1 and not any(self.padding)

    def counts(self, image: Sequence[Any]) -> list[Any]:
        """Returns the result's size along each spatial axis."""
        axes = zip(image, *self, strict=True)
        return [(n + (2 * p - d * (k - 1) - 1)) // s + 1 for n, k, s, p, d in axes]

    def positions(self, shape: Sequence[Any]) -> Any:
        """Returns the number of result pixels for an input of this shape."""
        batch = len(shape) - 1 - len(self.size)
        return math.prod((*shape[:batch], *self.counts(shape[batch:-1])))

    def convolve(self, x: Any, weight: Any, groups: int) -> Any:
        """Convolves in PyTorch. The weight has PyTorch's layout."""
        options = self.stride, self.padding, self.dilation, False, [0] * len(self.size), groups
        return torch.convolution(x.movedim(-1, 1), weight, None, *options).movedim(1, -1)


class Pixel(NamedTuple):
    channels: kl.Tensor
    is_inside: Any = True
    fill: float = 0.0

    def load(self, channel: Any, count: int, ragged: bool = False) -> Any:
        values = kl.load(self.channels, channel, count, ragged=ragged)
        return values if self.is_inside is True else kl.where(self.is_inside, values, self.fill)


class Line(NamedTuple):
    """The pixels along an image's last axis that one line of the window covers."""

    start: Any  # the number of the line's first pixel
    left: Any  # where the window begins, along the line
    is_inside: Any


class Image(NamedTuple):
    """An input under a window. A pixel in the padding is read as `fill`, with no padded copy."""

    pixels: kl.Tensor  # [pixels, channels]
    shape: Sequence[Any]  # the spatial sizes
    counts: Sequence[Any]  # the result's spatial sizes
    window: Window
    fill: float
    border: kl.Tensor | None  # a pixel of padding

    def corner(self, position: Any) -> list[Any]:
        """Returns the image of a result pixel, and where its window begins along each axis."""
        starts: list[Any] = []
        for axis in range(len(self.shape))[::-1]:
            own, position = position % self.counts[axis], position // self.counts[axis]
            starts = [own * self.window.stride[axis] - self.window.padding[axis], *starts]
        return [position, *starts]

    def line(self, corner: Sequence[Any], number: Any) -> Line:
        """Returns one of the lines of the window that begins at a corner."""
        start, is_inside, size = corner[0], True, self.window.size
        for axis, extent in enumerate(self.shape[:-1]):
            tap = number // math.prod(size[axis + 1 : -1]) % size[axis]
            at = corner[1 + axis] + tap * self.window.dilation[axis]
            start, is_inside = start * extent + at, is_inside & (at >= 0) & (at < extent)
        return Line(start * self.shape[-1], corner[-1], is_inside)

    def pixel(self, line: Line, offset: Any) -> Pixel:
        """Returns the pixel that is so far along a line from the window's left edge."""
        at = line.left + offset
        is_inside = line.is_inside & (at >= 0) & (at < self.shape[-1])
        own = self.pixels[kl.where(is_inside, line.start + at, 0)]
        if self.border is None:
            return Pixel(own, is_inside, self.fill)
        # A CPU picks a pointer once, so that its loop over the channels has no test.
        return Pixel(kl.where(is_inside, own, self.border))


def image_of(x: kl.Tensor, window: Window, fill: float = 0.0) -> Image:
    """Takes x of [batch, ..., channels]."""
    pixels = x.view(math.prod(x.shape[:-1]), x.shape[-1])
    return Image(pixels, x.shape[1:-1], window.counts(x.shape[1:-1]), window, fill, None)


def gemm_rows(x: kl.Tensor, window: Window) -> Image:
    """Returns the image for a GEMM, which loops over each pixel's channels."""
    if window.is_pointwise:
        return rows_of(x.view(-1, x.shape[-1]))
    if is_gpu() or not any(window.padding):
        return image_of(x, window)
    border = kl.local(x.shape[-1], x.dtype)
    for channel in range(0, x.shape[-1], 16):
        kl.store(border, channel, kl.zeros(16))
    return Image(*image_of(x, window)[:-1], border)


def rows_of(matrix: kl.Tensor) -> Image:
    """Returns a matrix as images of one pixel, so that a convolution's code multiplies it."""
    return Image(matrix, (1,), (1,), Window((1,), (1,), (0,), (1,)), 0.0, None)
