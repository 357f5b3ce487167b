"""Rows times a large matrix that is read as it lies, as when a model makes one token.

The time is then that of reading the matrix, so a packed copy would cost memory and gain nothing.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from explorer.graph import TensorType
from explorer.lowering.cpu_kernels.code import Code, Memory, Size, least, steps_over
from explorer.lowering.cpu_kernels.epilogue import FusibleKernel

_MOST_STREAMS = 8  # rows of a transposed matrix that are read side by side


@dataclass(frozen=True, kw_only=True)
class RowProduct(FusibleKernel):
    """Takes x, [..., depth], and the matrix."""

    is_transposed: bool  # the matrix lies as [columns, depth], as a Linear's weight does
    accumulators: int

    name = "explorer.row_product"

    def __call__(self, *tensors: Any) -> Any:
        x, matrix, *extras = tensors
        return self.in_eager(x @ (matrix.mT if self.is_transposed else matrix).float(), extras)

    def flops(self, result: TensorType, *operands: TensorType) -> tuple[Any, Any]:
        products = 2 * result.numel * operands[0].shape[-1]
        return products + self.epilogue_flops(result), products

    def write(self, code: Code, result: Memory, *operands: Any) -> None:
        (x, matrix, *extras), tile, width = operands, self.tile, self.tile.places
        rows, depth = math.prod(x.shape[:-1]), x.shape[-1]
        stored = code.stack("tile", tile.rows * width)
        work = 8 * depth * tile.vectors  # waiting for memory counts too
        with (
            code.share_of("panel", steps_over(self.columns, width), work) as panel,
            code.loop("first", rows, step=tile.rows) as first,
        ):
            column = panel * width
            own = [x.span(least(first + r, rows - 1) * depth, depth) for r in range(tile.rows)]
            sum_up = self._dot_products if self.is_transposed else self._scaled_rows
            sum_up(code, own, matrix, column, stored)
            spans = (first, least(rows - first, tile.rows)), (column, self.columns - column)
            self.finish(stored, result, extras, *spans, is_ragged=self.columns % width != 0)

    def _dot_products(
        self, code: Code, rows: list[Memory], matrix: Any, column: Size, stored: Memory
    ) -> None:
        """Each accumulator has the partial sums of one element."""
        depth, width = matrix.shape[1], self.tile.places
        streams = 1 << min(_MOST_STREAMS, width, self.accumulators // len(rows)).bit_length() - 1
        with code.loop("stream", width, step=streams) as stream:
            starts = [least(column + stream + s, self.columns - 1) * depth for s in range(streams)]
            sums = [code.vector(0)] * (len(rows) * streams)

            def add(k: Size, mask: str | None = None) -> None:
                factors = [row.load(k, mask) for row in rows]
                for s, start in enumerate(starts):
                    loaded = matrix.load(start + k, mask)
                    # Rows that are short end before the processor's own prefetcher sees them.
                    matrix.prefetch(least(start + streams * depth, (self.columns - 1) * depth) + k)
                    for r, factor in enumerate(factors):
                        sums[r * streams + s] = sums[r * streams + s].plus_product(factor, loaded)

            with code.loop("k", depth - depth % code.lanes, sums, code.lanes) as k:
                add(k)
            if rest := depth % code.lanes:
                add(depth - rest, code.first_lanes(rest))
            for n, value in enumerate(sums):
                stored.store(stream + (n // streams * width + n % streams), value.sum())

    def _scaled_rows(
        self, code: Code, rows: list[Memory], matrix: Any, column: Size, stored: Memory
    ) -> None:
        """Each accumulator has a vector of columns."""
        tile, is_ragged = self.tile, self.columns % self.tile.places != 0
        columns = [column + lane for lane in range(0, tile.places, tile.lanes)]
        masks = [code.first_lanes(self.columns - x) if is_ragged else None for x in columns]
        sums = [code.vector(0)] * (tile.rows * tile.vectors)
        with code.loop("k", matrix.shape[0], sums) as k:
            factors = [row.broadcast(k) for row in rows]
            for v, mask in enumerate(masks):
                loaded = matrix.load(k * self.columns + columns[v], mask)
                for r, factor in enumerate(factors):
                    n = r * tile.vectors + v
                    sums[n] = sums[n].plus_product(factor, loaded)
        for n, value in enumerate(sums):
            stored.store(n * tile.lanes, value)
