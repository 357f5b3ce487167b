"""Matmul and convolution as one GEMM, whose rows are the result's pixels.

    out[row, column] = sum over tap and channel of pixel(row, tap)[channel]
                                                   * weights[tap, channel, column]

A tile of MR rows by NR columns stays in a thread's registers for the whole sum. The weights are
read from a panel: NR columns for each thread, contiguous in the order of the sum.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import explorer
from explorer import language as kl
from explorer.kernels.epilogue import Output, Step, in_eager
from explorer.kernels.parallel import copy_transposed, grid_for, parallel_for, workgroup
from explorer.kernels.window import Image, Window, gemm_rows, rows_of
from explorer.language.frontend.functions import add_dot_products

MATMUL = Window()
CACHE_LINE = 64  # bytes


def microkernel(
    sums: Any, image: Image, rows: Sequence[Any], first: Any, channels: Any,
    weights_at: Callable[..., Any], KU: int = 1, by_dots: bool = False,
) -> Any:  # fmt: skip
    """Adds to a tile the products of so many channels, from the first, over the whole window.

    `weights_at(tap, channel)` loads KU rows of the panel.
    """
    corners, width = [image.corner(row) for row in rows], image.window.size[-1]
    for i in range(image.window.taps // width):
        lines = [image.line(corner, i) for corner in corners]
        for j in range(width):
            pixels = [image.pixel(line, j * image.window.dilation[-1]) for line in lines]
            for channel in range(0, channels, KU):
                weights, updated = weights_at(i * width + j, channel), []
                for row, pixel in zip(sums, pixels, strict=True):
                    factors = pixel.load(first + channel, KU)
                    if by_dots:
                        row = add_dot_products(row, factors, weights.reshape(-1))
                    else:
                        for factor, vector in zip(factors, weights, strict=True):
                            row += factor * vector
                    updated.append(row)
                sums = kl.stack(updated)
    return sums


def pack(matrix: torch.Tensor, width: int) -> torch.Tensor:
    """Returns a matrix of [depth, columns] in the form that `packed_gemm` takes."""
    padded = torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % width))
    return padded.unflatten(1, (-1, width)).transpose(0, 1)[None].contiguous()


def _product(x: Any, matrices: Any, window: Window, groups: int) -> Any:
    """Takes matrices of [batch * groups, depth, columns], whose depth is [taps, channels]."""
    if not window.size:
        y = x.reshape(len(matrices), -1, x.shape[-1]) @ matrices.float()
        return y.reshape(*x.shape[:-1], -1)
    filters = matrices.float().mT.flatten(0, 1).unflatten(1, (*window.size, -1))
    return window.convolve(x, filters.movedim(-1, 1), groups)


def _packed_reference(
    x: Any, packed: Any, extras: Any, *, columns: int | None, window: Window, groups: int,
    KU: int, by_dots: bool, epilogue: Sequence[Step],
) -> Any:  # fmt: skip
    if by_dots:
        packed = packed.reshape(*packed.shape[:2], -1, packed.shape[3], KU).mT.flatten(2, 3)
    matrices = packed.transpose(1, 2).flatten(2)[..., :columns]
    if not x.is_floating_point():
        return x.int() @ matrices[0].int()
    return in_eager(_product(x.float(), matrices, window, groups), extras, epilogue)


def _row_blocks(rows: Any, height: int, block: int) -> tuple[Any, Any]:
    """Returns the number of blocks, and that of tiles in each, which is `block` at most."""
    tiles = kl.ceil_div(rows, height)
    blocks = kl.ceil_div(tiles, block)
    return blocks, kl.ceil_div(tiles, blocks)


def _packed_grid(x: Any, packed: Any, extras: Any, **p: Any) -> Any:
    rows = p["window"].positions(x.shape) * p["groups"] // len(packed)
    blocks, block = _row_blocks(rows, p["MR"] * p["threads"][1], p["block"])
    return grid_for(len(packed) * packed.shape[1] * blocks * block, p["threads"], p["workgroups"])


@explorer.kernel(reference=_packed_reference, grid=_packed_grid, workgroup=workgroup)
def packed_gemm(
    x: kl.Tensor, packed: kl.Tensor, extras: Sequence[kl.Tensor], out: kl.Tensor,
    MR: int = 6, KU: int = 1, block: int = 16, threads: tuple[int, int] = (1, 1),
    workgroups: int = 32, columns: int | None = None, window: Window = MATMUL, groups: int = 1,
    by_dots: bool = False, epilogue: Sequence[Step] = (),
) -> None:  # fmt: skip
    """Takes x of [..., channels], and weights that were packed beforehand, as [batch * groups,
    panels, depth, threads[0] * NR]. `columns` counts those of one group, without the padding.

    A block of row tiles goes through every panel before the next block does, so that both the
    block and a panel stay in the cache. KU is how far the loop over channels is unrolled.

    `by_dots` multiplies bf16 or int8 with the processor's dot-product instructions. The weights of
    KU channels then lie side by side for each column.
    """
    sets, panels, depth, width = packed.shape
    image = gemm_rows(x, window)
    NR, channels = width // threads[0], x.shape[-1] // groups
    output = Output(out.view(-1, groups, columns or panels * width), extras, epilogue)
    rows = len(output.tensor) * groups // sets  # of each matrix in the batch
    blocks, block = _row_blocks(rows, MR * threads[1], block)
    kl.assume_aligned(x, KU)
    kl.assume_aligned(packed, NR)
    for task in parallel_for(sets * blocks * panels * block):
        tile, panel = task % block, task // block % panels
        row_block, own = task // (block * panels) % blocks, task // (block * panels * blocks) % sets
        first = ((row_block * block + tile) * threads[1] + kl.thread_id(1)) * MR
        start, group, lane = own // groups * rows, own % groups, kl.thread_id(0) * NR
        # Each of a panel's first tiles prefetches a part of the next, so none waits for memory.
        line = min(CACHE_LINE // packed.dtype.itemsize, width)
        ahead = (panel + 1) % panels * depth * width + min(tile * line, width - line) * depth

        def weights_at(tap: Any, channel: Any) -> Any:
            k = tap * channels + channel
            if panels > 1:
                kl.prefetch(packed[own].view(-1), ahead + k * line)
            return kl.load(packed, (own, panel, k, lane), (KU, NR), ragged=False)

        own_rows = [start + min(first + r, rows - 1) for r in range(MR)]
        sums = microkernel(
            kl.zeros(MR, NR, dtype=out.dtype), image, own_rows, group * channels, channels,
            weights_at, KU, by_dots,
        )  # fmt: skip
        output.store(start + first, start + rows, panel * width + lane, sums, group)


def _tiled_reference(
    x: Any, weights: Any, extras: Any, *, transposed: tuple[bool, bool], window: Window,
    groups: int, mirrored: bool, epilogue: Sequence[Step],
) -> Any:  # fmt: skip
    if window.size:
        weights = weights.flip(list(range(2, x.dim()))).transpose(0, 1) if mirrored else weights
        return in_eager(window.convolve(x, weights.float(), groups), extras, epilogue)
    a, b = (each.mT if flag else each for each, flag in zip((x, weights), transposed, strict=True))
    return in_eager(a @ b.float(), extras, epilogue)


@explorer.kernel(reference=_tiled_reference, grid=lambda *inputs, workgroups: workgroups)
def tiled_gemm(
    x: kl.Tensor, weights: kl.Tensor, extras: Sequence[kl.Tensor], out: kl.Tensor,
    MR: int = 6, NR: int = 16, KC: int = 256, lanes: int = 8, block: int = 64,
    workgroups: int = 32, transposed: tuple[bool, bool] = (False, False),
    window: Window = MATMUL, groups: int = 1, mirrored: bool = False,
    epilogue: Sequence[Step] = (),
) -> None:  # fmt: skip
    """For a CPU, and weights that change from call to call. It takes two matrices or two batches
    of them, each of which may be `transposed`; or an image, and filters in PyTorch's layout.
    Those are `mirrored` for the gradient of an input: flipped, with channels and filters swapped.

    A task copies KC channels of a panel to the stack, runs a block of row tiles through them, and
    goes on to the next KC. The sums wait in the result meanwhile.
    """
    taps, is_transposed = window.taps, transposed[1] or (bool(window.size) and not mirrored)
    if window.size:
        matrices = weights.view(groups, len(weights) // groups, -1)
        convolved = gemm_rows(x, window)
    else:
        matrices = weights.view(-1, *weights.shape[-2:])
    sets, columns = len(matrices), matrices.shape[1 if is_transposed else 2]
    channels = matrices.shape[2 if is_transposed else 1] // taps
    if mirrored:
        channels, columns = weights.shape[:2]
    output = Output(out.view(-1, groups, columns), extras, epilogue)
    rows, panels = len(output.tensor) * groups // sets, kl.ceil_div(columns, NR)
    blocks, block = _row_blocks(rows, MR, block)
    side = math.gcd(NR, lanes)  # of the squares that are transposed in registers
    panel = kl.local((kl.ceil_div(KC * taps, lanes) * lanes + lanes, NR))

    def weights_at(tap: Any, channel: Any) -> Any:
        row = channel * taps + (taps - 1 - tap if mirrored else tap)
        return kl.load(panel, (row, 0), (1, NR), ragged=False)

    for task in parallel_for(sets * blocks * panels):
        column, top = task % panels * NR, task // panels % blocks * block * MR
        own = task // (panels * blocks)
        start, group = own // groups * rows, own % groups
        if window.size:
            image = convolved
        else:
            matrix = x.view(sets, *x.shape[-2:])[own]
            image = rows_of(matrix.T if transposed[0] else matrix)
        for channel in range(0, channels, KC):
            count = min(channels - channel, KC)
            if is_transposed:
                at = column, channel * taps
                copy_transposed(panel, matrices[own], at, (NR, count * taps), side)
            elif taps > 1:
                for k in range(count):
                    filters = weights.view(channels, columns, taps)[channel + k]
                    copy_transposed(panel[k * taps :], filters, (column, 0), (NR, taps), side)
            else:
                for k in range(count):
                    kl.store(panel, (k, 0), kl.load(matrices, (own, channel + k, column), NR))
            for first in range(top, min(top + block * MR, rows), MR):
                own_rows = [min(first + r, rows - 1) for r in range(MR)]
                places = [(start + row, group, column) for row in own_rows]
                sums = kl.zeros(MR, NR)
                sums = microkernel(
                    sums, image, own_rows, group * channels + channel, count, weights_at
                )
                if channel > 0:
                    sums += kl.stack([kl.load(output.tensor, at, NR) for at in places])
                if channel + KC >= channels:
                    output.store(start + first, start + rows, column, sums, group)
                else:
                    for place, values in zip(places, sums, strict=True):
                        kl.store(output.tensor, place, values)
