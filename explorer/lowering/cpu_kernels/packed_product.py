"""A matrix product or a convolution, on weights that were packed into panels of a tile's width.

    result[row, column] = sum over tap and channel of pixel(row, tap)[channel]
                                                      * weights[panel, tap, channel, lane]

A tile of rows by columns stays in registers for the whole sum, and a panel in the cache for a whole
block of rows.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from explorer.graph import TensorType
from explorer.lowering.cpu_kernels.code import Code, Memory, least, steps_over
from explorer.lowering.cpu_kernels.epilogue import FusibleKernel
from explorer.lowering.cpu_kernels.window import Slider, Window

_CACHE_LINE = 64


@dataclass(frozen=True, kw_only=True)
class PackedProduct(FusibleKernel):
    """Takes x, [..., channels], and weights, [groups, panels, depth, tile.places]."""

    window: Window
    block: int  # tiles of rows that go through every panel before the next ones do

    @property
    def name(self) -> str:  # type: ignore[override]
        return "explorer.packed_convolution" if self.window.size else "explorer.packed_matmul"

    def __call__(self, *tensors: Any) -> Any:
        x, packed, *extras = tensors
        groups = packed.shape[0]
        weight = packed.float().mT.flatten(1, 2)[:, : self.columns // groups].flatten(0, 1)
        if not self.window.size:
            return self.in_eager(x @ weight.mT, extras)
        filters = weight.unflatten(1, (*self.window.size, -1)).movedim(-1, 1)
        return self.in_eager(self.window.convolve(x, filters, groups), extras)

    def flops(self, result: TensorType, *operands: TensorType) -> tuple[Any, Any]:
        products = 2 * result.numel * operands[1].shape[2]
        return products + self.epilogue_flops(result), products

    def write(self, code: Code, result: Memory, *operands: Any) -> None:
        (x, weights, *extras), tile = operands, self.tile
        groups, in_group, depth, width = weights.shape
        channels, columns, panels = x.shape[-1] // groups, self.columns // groups, groups * in_group
        slider, stored = Slider(self.window, x, channels, 0), code.stack("tile", tile.rows * width)
        row_tiles = steps_over(slider.rows, tile.rows)
        blocks = steps_over(row_tiles, self.block)
        block = steps_over(row_tiles, blocks)
        cells = list(itertools.product(range(tile.rows), range(0, width, tile.lanes)))
        with code.share_of("task", blocks * panels * block, depth * len(cells)) as task:
            turn, panel = task % block, task // block % panels
            first = (task // (block * panels) * block + turn) * tile.rows
            group, column = panel // in_group, panel % in_group * width
            rows = [least(first + r, slider.rows - 1) for r in range(tile.rows)]
            # Each of a panel's first turns fetches a part of the next, so no turn waits for memory.
            line = _CACHE_LINE * 8 // int(weights.element.lstrip("bfi"))
            ahead = (panel + 1) % panels * width + least(turn * line, max(width - line, 0))
            sums = [code.vector(0)] * len(cells)
            with (
                slider.taps(rows, group * channels if groups > 1 else 0, sums) as (tap, pixels),
                code.loop("channel", channels, sums) as channel,
            ):
                k = tap * channels + channel
                if panels > 1:
                    weights.prefetch(ahead * depth + k * min(line, width))
                at = (panel * depth + k) * width
                loaded = {lane: weights.load(at + lane) for lane in range(0, width, tile.lanes)}
                for r, pixel in enumerate(pixels):
                    factor = pixel.broadcast(channel)
                    for n in range(r * tile.vectors, (r + 1) * tile.vectors):
                        sums[n] = sums[n].plus_product(factor, loaded[cells[n][1]])
            for (r, lane), value in zip(cells, sums, strict=True):
                stored.store(r * width + lane, value)
            spans = (
                (first, least(slider.rows - first, tile.rows)),
                (group * columns + column, columns - column),
            )
            self.finish(stored, result, extras, *spans, is_ragged=columns % width != 0)
