"""A depthwise convolution or a pooling: each channel of the result reads only its own."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

from torch.nn import functional

from explorer.graph import TensorType
from explorer.lowering.cpu_kernels.code import Code, Memory, least, steps_over
from explorer.lowering.cpu_kernels.epilogue import FusibleKernel
from explorer.lowering.cpu_kernels.window import Slider, Window


@dataclass(frozen=True, kw_only=True)
class Channelwise(FusibleKernel):
    """Takes x, [batch, ..., channels]. A convolution also takes weights, [..., channels]."""

    window: Window
    kind: Literal["depthwise_convolution", "max_pool", "sum_pool"]

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"explorer.{self.kind}"

    def __call__(self, *tensors: Any) -> Any:
        (x, *extras), window = tensors, self.window
        if self.kind == "max_pool":
            options = window.size, window.stride, window.padding, window.dilation
            y = functional.max_pool2d(x.movedim(-1, 1), *options).movedim(1, -1)
            return self.in_eager(y, extras)
        is_sum = self.kind == "sum_pool"
        weights = x.new_ones(*window.size, self.columns) if is_sum else extras.pop(0)
        filters = weights.movedim(-1, 0).unsqueeze(1)
        return self.in_eager(window.convolve(x, filters, self.columns), extras)

    def flops(self, result: TensorType, *operands: TensorType) -> tuple[Any, Any]:
        reads, is_product = result.numel * self.window.taps, self.kind == "depthwise_convolution"
        return reads * (1 + is_product) + self.epilogue_flops(result), 2 * reads * int(is_product)

    def write(self, code: Code, result: Memory, *operands: Memory) -> None:
        (x, *extras), tile, width = operands, self.tile, self.tile.places
        weights = extras.pop(0) if self.kind == "depthwise_convolution" else None
        neutral = -math.inf if self.kind == "max_pool" else 0
        slider = Slider(self.window, x, width, neutral)
        stored, is_ragged = code.stack("tile", tile.rows * width), self.columns % width != 0
        lanes = range(0, width, tile.lanes)
        work = 4 * self.window.taps * tile.rows * steps_over(self.columns, tile.lanes)
        with (
            code.share_of("task", steps_over(slider.rows, tile.rows), work) as task,
            code.loop("column", self.columns, step=width) as column,
        ):
            first, left = task * tile.rows, self.columns - column
            rows = [least(first + r, slider.rows - 1) for r in range(tile.rows)]
            masks = [code.first_lanes(left - lane) if is_ragged else None for lane in lanes]
            sums = [code.vector(neutral)] * (tile.rows * tile.vectors)
            with slider.taps(rows, column, sums) as (tap, pixels):
                for v, (lane, mask) in enumerate(zip(lanes, masks, strict=True)):
                    factor = weights and weights.load(tap * self.columns + column + lane, mask)
                    for r, pixel in enumerate(pixels):
                        n, value = r * tile.vectors + v, pixel.load(lane, mask)
                        if factor:
                            sums[n] = sums[n].plus_product(value, factor)
                        elif self.kind == "max_pool":
                            sums[n] = value.at_least(sums[n]).unless_nan(sums[n])
                        else:
                            sums[n] += value
            for n, value in enumerate(sums):
                stored.store(n * tile.lanes, value)
            spans = (first, least(slider.rows - first, tile.rows)), (column, left)
            self.finish(stored, result, extras, *spans, is_ragged)
