"""Winograd's F(2×2, 3×3) convolution, which takes 16 multiplications in the place of 36.

    input_transform:   each 4×4 patch d becomes Bᵀ d B, as [16, patches, channels]
    packed_gemm:       16 matmuls with the filters G g Gᵀ, which are transformed at load, or
                       by filter_transform in each call
    output_transform:  each 4×4 of products m becomes 2×2 pixels, Aᵀ m A

Larger patches would save more, but they mix a pixel into results whose windows do not cover it.
This one does not, so an outlier's rounding error stays where a direct convolution has it. An
infinity can still meet its own negative, so a patch whose results are not finite is summed again
directly.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import explorer
from explorer import language as kl
from explorer.kernels.epilogue import Output, Step, in_eager, indexable
from explorer.kernels.gemm import pack
from explorer.kernels.parallel import copy_transposed, grid_for, parallel_for, thread_for, workgroup
from explorer.kernels.window import Image, Window

CHANNELS = 16  # that a task of `filter_transform` has


def both_ways(transform: Callable[..., Any], square: Sequence[Sequence[Any]]) -> list[Any]:
    """Applies a 1-d transform to the rows of a square, and then to its columns."""
    rows = [transform(*row) for row in square]
    return list(zip(*[transform(*column) for column in zip(*rows, strict=True)], strict=True))


def of_input(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, ...]:
    return a - c, b + c, c - b, b - d


def of_output(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, ...]:
    return a + b + c, b - c - d


def of_filter(a: Any, b: Any, c: Any) -> tuple[Any, ...]:
    return a, (a + c + b) * 0.5, (a + c - b) * 0.5, c


def original_filter(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, ...]:
    """Inverts `of_filter`."""
    return a, b - c, d


def result_sizes(x: Any, padding: Sequence[int]) -> list[Any]:
    return [n + 2 * p - 2 for n, p in zip(x.shape[1:3], padding, strict=True)]


def patches_of(x: kl.Tensor, padding: tuple[int, ...]) -> Image:
    counts = [kl.ceil_div(n, 2) for n in result_sizes(x, padding)]
    window = Window((4, 4), (2, 2), padding, (1, 1))
    return Image(x.view(-1, x.shape[-1]), x.shape[1:3], counts, window, 0.0, None)


def _grid(x: Any, *others: Any, **p: Any) -> Any:
    patches = len(x) * math.prod(patches_of(x, p["padding"]).counts)
    tasks = patches * kl.ceil_div((x, *others)[len(others) > 0].shape[-1], p["NR"])
    return grid_for(kl.ceil_div(tasks, p["threads"][0]), p["threads"], p["workgroups"])


def _input_reference(x: Any, *, padding: tuple[int, ...]) -> Any:
    rows, columns = ((n + 1) // 2 for n in result_sizes(x, padding))
    x = torch.nn.functional.pad(x, (0, 0, padding[1], padding[1] + 1, padding[0], padding[0] + 1))
    square = [[x[:, i::2, j::2][:, :rows, :columns] for j in range(4)] for i in range(4)]
    return torch.stack([each.flatten(0, 2) for row in both_ways(of_input, square) for each in row])


@explorer.kernel(reference=_input_reference, grid=_grid, workgroup=workgroup)
def input_transform(
    x: kl.Tensor, out: kl.Tensor, NR: int = 16, threads: tuple[int, int] = (1, 1),
    workgroups: int = 32, padding: tuple[int, ...] = (1, 1),
) -> None:  # fmt: skip
    """Takes x of [batch, height, width, channels]. A thread has NR channels of one patch."""
    image, tiles = patches_of(x, padding), kl.ceil_div(x.shape[-1], NR)
    for each in (x, out):
        kl.assume_aligned(each, NR, x.shape[-1])
    for task in thread_for(out.shape[1] * tiles):
        patch, channel = task // tiles, task % tiles * NR
        corner = image.corner(patch)
        lines = [image.line(corner, i) for i in range(4)]
        square = [[image.pixel(x, j).load(channel, NR, True) for j in range(4)] for x in lines]
        for n, values in enumerate([each for row in both_ways(of_input, square) for each in row]):
            kl.store(out, (n, patch, channel), values)


def _filter_reference(weights: Any, *, NR: int, mirrored: bool) -> Any:
    weights = weights.flip(2, 3) if mirrored else weights.transpose(0, 1)
    square = both_ways(of_filter, [row.unbind(2) for row in weights.unbind(2)])
    return torch.cat([pack(each, NR) for row in square for each in row])


@explorer.kernel(reference=_filter_reference, grid=lambda weights, workgroups: workgroups)
def filter_transform(
    weights: kl.Tensor, out: kl.Tensor, NR: int = 16, lanes: int = 8, workgroups: int = 32,
    mirrored: bool = False,
) -> None:  # fmt: skip
    """For a CPU, and live weights in PyTorch's layout, which may be `mirrored` as for `tiled_gemm`.
    It gives them packed, in panels of NR columns."""
    (_, panels, channels, _), side = out.shape, math.gcd(NR, lanes)
    taps, blocks = kl.local((9 * CHANNELS + lanes, NR)), kl.ceil_div(channels, CHANNELS)
    for task in parallel_for(panels * blocks):
        panel, first = task // blocks, task % blocks * CHANNELS
        count = min(channels - first, CHANNELS)
        if mirrored:
            for k in range(count):
                filters = weights.view(channels, -1, 9)[first + k]
                copy_transposed(taps[9 * k :], filters, (panel * NR, 0), (NR, 9), side)
        else:
            filters = weights.view(-1, 9 * channels)
            copy_transposed(taps, filters, (panel * NR, 9 * first), (NR, 9 * count), side)
        for k in range(count):
            for column in range(0, NR, side):
                own = list(kl.load(taps, (9 * k, column), (9, side)))[:: -1 if mirrored else 1]
                square = both_ways(of_filter, [own[:3], own[3:6], own[6:]])
                for n, values in enumerate([each for row in square for each in row]):
                    kl.store(out, (n, panel, first + k, column), values)


def _output_reference(
    x: Any, products: Any, packed: Any, extras: Any, *, padding: tuple[int, ...], epilogue: Any
) -> Any:
    """It convolves directly, which leaves the products unused."""
    filters = packed.transpose(1, 2).flatten(2)[..., : products.shape[-1]].unflatten(0, (4, 4))
    rows = both_ways(original_filter, [row.unbind() for row in filters.unbind()])
    weight = torch.stack([torch.stack(row, -1) for row in rows], -2).transpose(0, 1)
    return in_eager(
        Window((3, 3), (1, 1), padding, (1, 1)).convolve(x, weight, 1), extras, epilogue
    )


def directly(image: Image, packed: kl.Tensor, patch: Any, column: Any, NR: int) -> Any:
    """Returns the 2×2 results of a patch as the plain sums over their windows. It is seldom run,
    so it is written to be short."""
    pixels, corner, width = kl.zeros(4, NR), image.corner(patch), packed.shape[3]
    panel = packed.view(4, 4, *packed.shape[1:])[:, :, column // width]
    for number in range(4 * 9):
        pixel, i, j = number // 9, number // 3 % 3, number % 3
        source = image.pixel(image.line(corner, pixel // 2 + i), pixel % 2 + j)
        for channel in range(image.pixels.shape[1]):
            # As in `original_filter`: the middle tap is a difference, along each axis.
            rows = [
                [kl.load(panel, (y, x, channel, column % width), NR) for x in (j + j // 2, 2)]
                for y in (i + i // 2, 2)
            ]
            own, other = [kl.where(j == 1, a - b, a) for a, b in rows]
            term = kl.where(i == 1, own - other, own) * source.load(channel, 1)
            pixels = kl.stack([kl.where(pixel == n, x + term, x) for n, x in enumerate(pixels)])
    return pixels


@explorer.kernel(reference=_output_reference, grid=_grid, workgroup=workgroup)
def output_transform(
    x: kl.Tensor, products: kl.Tensor, packed: kl.Tensor, extras: Sequence[kl.Tensor],
    out: kl.Tensor, NR: int = 16, threads: tuple[int, int] = (1, 1), workgroups: int = 32,
    padding: tuple[int, ...] = (1, 1), epilogue: Sequence[Step] = (),
) -> None:  # fmt: skip
    """Takes the convolution's input, the result of the matmuls, and their packed filters, whose
    panels must have a multiple of NR columns."""
    image, (height, width) = patches_of(x, padding), result_sizes(x, padding)
    _, patches, columns = products.shape
    output, tiles = Output(out.view(-1, 1, columns), extras, epilogue), kl.ceil_div(columns, NR)
    kl.assume_aligned(products, NR, columns)
    kl.assume_aligned(packed, NR)
    for task in thread_for(patches * tiles):
        patch, column = task // tiles, task % tiles * NR
        loaded = [kl.load(products, (n, patch, column), NR) for n in range(16)]
        upper, lower = both_ways(of_output, [loaded[n : n + 4] for n in (0, 4, 8, 12)])
        pixels = kl.stack([*upper, *lower])
        if not abs(kl.sum(pixels)) < math.inf:
            pixels = directly(image, packed, patch, column, NR)
        (number, top, left), rows = image.corner(patch), indexable(pixels)
        for n in range(4):
            i, j = top + padding[0] + n // 2, left + padding[1] + n % 2
            if (i < height) & (j < width):
                output.store_row((number * height + i) * width + j, column, rows(n))
