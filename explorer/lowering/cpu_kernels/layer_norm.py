"""Layer norm in one kernel: each row is read from memory once, and twice more from the cache."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.nn import functional

from explorer.graph import TensorType
from explorer.lowering.cpu_kernels.code import Code, Memory, Size, Vector
from explorer.lowering.cpu_kernels.epilogue import FusibleKernel


@dataclass(frozen=True, kw_only=True)
class LayerNorm(FusibleKernel):
    """With no weight and no bias, which its epilogue applies. Its tile is one whole row."""

    epsilon: float

    name = "explorer.layer_norm"

    def __call__(self, *tensors: Any) -> Any:
        x, *extras = tensors
        return self.in_eager(functional.layer_norm(x, [self.columns], eps=self.epsilon), extras)

    def flops(self, result: TensorType, *operands: TensorType) -> tuple[Any, Any]:
        return 5 * result.numel + self.epilogue_flops(result), 0

    def write(self, code: Code, result: Memory, *operands: Memory) -> None:
        (x, *extras), columns = operands, self.columns
        stored, is_ragged = code.stack("row", self.tile.places), columns % code.lanes != 0
        rows = math.prod(x.shape[:-1])

        def each_vector(own: Memory, sums: list[Vector]) -> Iterator[tuple[Size, Vector, Any]]:
            with code.loop("lane", columns, sums, code.lanes) as lane:
                mask = code.first_lanes(columns - lane) if is_ragged else None
                yield lane, own.load(lane, mask), mask

        with code.share_of("row", rows, 16 * self.tile.vectors) as row:
            own, sums = x.span(row * columns, columns), [code.vector(0)]
            for _, value, _ in each_vector(own, sums):
                sums[0] += value
            mean, sums = code.broadcast(sums[0].sum()) / columns, [code.vector(0)]
            for _, value, mask in each_vector(own, sums):
                centred = code.select(mask, value - mean, 0) if mask else value - mean
                sums[0] = sums[0].plus_product(centred, centred)
            variance = code.broadcast(sums[0].sum()) / columns
            scale = code.vector(1) / (variance + self.epsilon).apply("math.sqrt")
            for lane, value, _ in each_vector(own, []):
                stored.store(lane, (value - mean) * scale)
            self.finish(stored, result, extras, (row, 1), (0, columns), is_ragged)
