"""Attention with an online softmax: only one block of the scores exists at a time.

Each lane is one query. So keys and values are read as they lie, a softmax needs no sum across
lanes, and both products are the same loop. After each block of keys, what was summed so far is
scaled down to that block's peak.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from explorer.graph import TensorType
from explorer.lowering.cpu_kernels.code import Code, Memory, Size, Vector, least, steps_over
from explorer.lowering.cpu_kernels.kernel import CpuKernel, RegisterTile

aten: Any = torch.ops.aten

KEYS_IN_BLOCK = 96


class Strided(NamedTuple):
    """A query, a key or a value, [batch, heads, length, width], as a view of its operand."""

    memory: Memory
    shape: tuple[Any, ...]
    strides: tuple[Size, ...]
    offset: Size

    def rows(self, image: Size, head: Size) -> Callable[[Size], Size]:
        """Where each position of one head starts."""
        start = image * self.strides[0] + head * self.strides[1] + self.offset
        return lambda position: position * self.strides[2] + start


@dataclass(frozen=True)
class FusedAttention(CpuKernel):
    """Takes three tensors; the shape, strides and offset of query, key and value in them; and a
    mask to add, [batch, heads, keys, queries], or None. Gives [batch, queries, heads, width]."""

    scale: float
    is_causal: bool
    tile: RegisterTile

    name = "explorer.fused_attention"

    @property
    def lanes(self) -> int:
        return self.tile.lanes

    def __call__(self, *args: Any) -> Any:
        tensors, layouts, mask = args
        given = (x.as_strided(*layout) for x, layout in zip(tensors, layouts, strict=True))
        options = {"attn_mask": None if mask is None else mask.mT, "scale": self.scale}
        attend = aten._scaled_dot_product_flash_attention_for_cpu
        return attend(*given, 0, self.is_causal, **options)[0].transpose(1, 2)

    def flops(self, result: TensorType, *args: Any) -> tuple[Any, Any]:
        """As PyTorch counts them: a causal kernel skips nearly half."""
        *_, keys, depth = args[1][1][0]
        scores = math.prod(result.shape[:3]) * keys
        products = 2 * scores * (depth + result.shape[-1])
        return products + 5 * scores, products

    def write(self, code: Code, result: Memory, *args: Any) -> None:
        tensors, layouts, mask = args
        query, key, value = (Strided(x, *y) for x, y in zip(tensors, layouts, strict=True))
        _AttentionWriter(self, result, query, key, value, mask).write()


class _AttentionWriter:
    """Each array on the stack has rows of one tile of queries."""

    def __init__(
        self, kernel: FusedAttention, result: Any, query: Strided, key: Strided, value: Strided,
        mask: Memory | None,
    ) -> None:  # fmt: skip
        code: Code = result.code
        self.kernel, self.code, self.tile = kernel, code, kernel.tile
        self.result, self.query, self.key, self.value, self.mask = result, query, key, value, mask
        self.queries, self.keys = query.shape[2], key.shape[2]
        self.depth, self.width, self.places = query.shape[3], result.shape[3], self.tile.places
        self.lanes = range(0, self.places, code.lanes)
        self.held = code.stack("queries", self.depth * self.places)
        self.scores = code.stack("scores", (KEYS_IN_BLOCK + self.tile.rows) * self.places)
        self.sums = code.stack("sums", (self.width + self.tile.rows) * self.places)

    def write(self) -> None:
        code, kernel, places = self.code, self.kernel, self.places
        images, _, heads, _ = self.result.shape
        tiles = steps_over(self.queries, places)
        keys = self.keys if isinstance(self.keys, int) else KEYS_IN_BLOCK
        work = (keys * self.tile.vectors + places) * (self.depth + self.width)
        with code.share_of("task", images * heads * tiles, work) as task:
            self.image, self.head = task // (tiles * heads), task // tiles % heads
            self.first = task % tiles * places
            self.count = least(self.queries - self.first, places)
            shared = self.head // (heads // self.key.shape[1])
            key_at, value_at = (x.rows(self.image, shared) for x in (self.key, self.value))
            self._begin()
            seen = least(self.first + places, self.keys) if kernel.is_causal else self.keys
            state = [code.vector(x) for x in (-math.inf, 0) for _ in self.lanes]
            with code.loop("block", seen, state, KEYS_IN_BLOCK) as start:
                count = least(seen - start, KEYS_IN_BLOCK)
                self._score(key_at, start, count)
                self._add_values(value_at, start, count, self._softmax(start, count, state))
            self._store(state[len(self.lanes) :])

    def _begin(self) -> None:
        code, places = self.code, self.places
        for memory, rows in ((self.held, self.depth), (self.sums, self.width + self.tile.rows)):
            with code.loop("lane", rows * places, step=code.lanes) as lane:
                memory.store(lane, code.vector(0))
        query_at = self.query.rows(self.image, self.head)
        with code.loop("query", self.count) as q, code.loop("d", self.depth) as d:
            self.held.store(d * places + q, self.query.memory.scalar(query_at(self.first + q) + d))

    def _accumulate(
        self, sums: list[Vector], depth: Size, factor: Callable[[int, Size], Vector], rows: Memory
    ) -> None:
        with self.code.loop("k", depth, sums) as k:
            loaded = [rows.load(k * self.places + lane) for lane in self.lanes]
            for r in range(self.tile.rows):
                own = factor(r, k)
                for n, vector in enumerate(loaded, r * len(loaded)):
                    sums[n] = sums[n].plus_product(own, vector)

    def _score(self, key_at: Callable[[Size], Size], start: Size, count: Size) -> None:
        tile = self.tile
        with self.code.loop("key", count, step=tile.rows) as j:
            keys = [key_at(start + least(j + r, count - 1)) for r in range(tile.rows)]
            sums = [self.code.vector(0)] * (tile.rows * tile.vectors)
            self._accumulate(
                sums, self.depth, lambda r, d: self.key.memory.broadcast(keys[r] + d), self.held
            )
            for n, value in enumerate(sums):
                self.scores.store(j * self.places + n * tile.lanes, value)

    def _softmax(self, start: Size, count: Size, state: list[Vector]) -> list[Vector]:
        """Turns the scores into powers, and brings the peaks and totals in `state` up to date.
        Gives the factors by which the earlier powers shrink."""
        code, vectors = self.code, len(self.lanes)
        peaks = state[:vectors]
        with code.loop("key", count, peaks) as j:
            for v, lane in enumerate(self.lanes):
                score = self.scores.load(j * self.places + lane) * self.kernel.scale
                score = self._masked(score, start + j, self.first + lane)
                self.scores.store(j * self.places + lane, score)
                peaks[v] = peaks[v].at_least(score)
        shifts = [x.unless("oeq", -math.inf, 0) for x in peaks]  # of a row that is all masked
        shrink = [(x - y).apply("math.exp") for x, y in zip(state, shifts, strict=False)]
        totals = [x * y for x, y in zip(state[vectors:], shrink, strict=True)]
        with code.loop("key", count, totals) as j:
            for v, lane in enumerate(self.lanes):
                power = (self.scores.load(j * self.places + lane) - shifts[v]).apply("math.exp")
                self.scores.store(j * self.places + lane, power)
                totals[v] += power
        state[:] = *peaks, *totals
        return shrink

    def _masked(self, score: Vector, key: Size, query: Size) -> Vector:
        code = self.code
        if self.mask:
            at: Size = 0
            for size, place in zip(
                self.mask.shape, (self.image, self.head, key, query), strict=True
            ):
                at = at if size == 1 else at * size + place
            if self.mask.shape[3] == 1:
                score += self.mask.broadcast(at)
            else:
                score += self.mask.load(at, code.first_lanes(self.queries - query))
        if self.kernel.is_causal:
            score = code.select(code.first_lanes(key - query), -math.inf, score)
        return score

    def _add_values(
        self, value_at: Callable[[Size], Size], start: Size, count: Size, shrink: Sequence[Vector]
    ) -> None:
        tile = self.tile
        with self.code.loop("d", self.width, step=tile.rows) as d:
            is_even = self.width % tile.rows == 0
            own = [d + r if is_even else least(d + r, self.width - 1) for r in range(tile.rows)]
            places = [d * self.places + n * tile.lanes for n in range(tile.rows * tile.vectors)]
            sums = [self.sums.load(at) * shrink[n % tile.vectors] for n, at in enumerate(places)]

            def factor(r: int, j: Size) -> Vector:
                return self.value.memory.broadcast(value_at(start + j) + own[r])

            self._accumulate(sums, count, factor, self.scores)
            for at, value in zip(places, sums, strict=True):
                self.sums.store(at, value)

    def _store(self, totals: Sequence[Vector]) -> None:
        code, places = self.code, self.places
        scales = [code.vector(1) / total.unless("oeq", 0, 1) for total in totals]
        with code.loop("d", self.width) as d:
            for lane, scale in zip(self.lanes, scales, strict=True):
                self.sums.store(d * places + lane, self.sums.load(d * places + lane) * scale)
        heads = self.result.shape[2]
        with code.loop("query", self.count) as q, code.loop("d", self.width) as d:
            row = (self.image * self.queries + self.first + q) * heads + self.head
            self.result.store(row * self.width + d, self.sums.scalar(d * places + q))
