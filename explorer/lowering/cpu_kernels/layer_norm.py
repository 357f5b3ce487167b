"""Layer norm in one kernel: each row is read from memory once, and then from the cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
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

        def total(own: Memory, centre: Vector | None, add: Callable[..., Vector]) -> Vector:
            """Adds up the row's differences from the centre, and broadcasts the sum."""
            sums = [code.vector(0)]
            for _, value, mask in each_vector(own, sums):
                if centre:
                    value = code.select(mask, value - centre, 0) if mask else value - centre
                sums[0] = add(sums[0], value)
            return code.broadcast(sums[0].sum())

        with code.share_of("row", rows, 16 * self.tile.vectors) as row:
            own = x.span(row * columns, columns)
            rough = total(own, None, lambda sum, value: sum.plus_product(value, 1 / columns))
            # This removes the rounding error of that mean, which a row's spread may be far below.
            mean = rough + total(own, rough, lambda sum, value: sum + value) / columns
            variance = total(own, mean, lambda sum, value: sum.plus_product(value, value)) / columns
            scale = code.vector(1) / (variance + self.epsilon).apply("math.sqrt")
            for lane, value, _ in each_vector(own, []):
                stored.store(lane, (value - mean) * scale)
            self.finish(stored, result, extras, (row, 1), (0, columns), is_ragged)
