"""Cuts a layered graph into columns or rows, as a typesetter breaks a paragraph into lines."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from explorer.drawing.layout.edge_routing import ARROW, route_gap
from explorer.drawing.layout.layered import BESIDE, PAD, TRACK, LayeredGraph, RankSlot, title_length

GUTTER = 12.0  # on each side of the lines that lead from one strip to the next


@dataclass(frozen=True)
class Wrap:
    strips: tuple[range, ...]  # of ranks
    breadth: float
    length: float
    penalty: float  # grows with the edges and the clusters that are cut


class RankMetrics:
    """The room that any run of a layered graph's ranks would take."""

    def __init__(self, layered: LayeredGraph) -> None:
        self.layered = layered
        self.gaps = [route_gap(layered, rank) for rank in range(len(layered.rows))]
        self.lengths = [max(map(self._length, row)) for row in layered.rows]
        steps = (length + x.length for length, x in zip(self.lengths, self.gaps, strict=True))
        self.starts = [0.0, *itertools.accumulate(steps)]
        self.lines = [len(x.sources) for x in self.gaps]
        self.lows, self.highs = [], []
        for rank, row in enumerate(layered.rows):
            reaches = [self.reach(slot, 0) for slot in row]
            reaches += [(x, x) for x in self.gaps[rank - 1].arrivals.values()]
            self.lows.append(min(low for low, _ in reaches))
            self.highs.append(max(high for _, high in reaches))
        self._penalties = [self._penalty(rank) for rank in range(len(layered.rows))]

    def _length(self, slot: RankSlot) -> float:
        stubs = (
            self.layered.oriented(x.width, x.height)[1] for x in (slot.stub_in, slot.stub_out) if x
        )
        return max([slot.length, *stubs])

    def reach(self, slot: RankSlot, level: int) -> tuple[float, float]:
        """Returns a slot's minimum and maximum x, with the frames around it from `level` in."""
        layered, frames = self.layered, slot.clusters[level:]
        high = slot.x + slot.right + PAD * len(frames)
        around = sum(layered.last_ranks[cluster] > slot.rank for cluster in frames)
        if slot.shape and (around or not level):
            high = max(high, slot.x + BESIDE + layered.shape_room(slot)[0] + PAD * around)
        return slot.x - slot.left - (PAD + layered.title_side) * len(frames), high

    def _penalty(self, rank: int) -> float:
        """Returns the penalty for a cut after this rank."""
        layered = self.layered
        if rank == len(layered.rows) - 1:
            return 0
        cut = [x for x, last in layered.last_ranks.items() if layered.slots[x].rank <= rank < last]
        for cluster in cut:
            start = layered.slots[cluster].rank
            length = self.starts[rank] + self.lengths[rank] - self.starts[start]
            is_empty = not any(x.node for row in layered.rows[start : rank + 1] for x in row)
            if is_empty or (not layered.is_down and length < title_length(cluster)):
                return math.inf
        is_alone = rank in (0, len(layered.rows) - 2)
        return 1 + 7 * max(0, self.lines[rank] - 1) ** 1.5 + 12 * len(cut) + 6 * is_alone

    def lead(self, first: int) -> float:
        """Returns the room above a strip's first rank, for the lines that arrive."""
        return ARROW + 6 + TRACK * max(0, self.lines[first - 1] - 1) if first else 0

    def end(self, strip: range) -> float:
        """Returns where the strip's last rank ends, with its shape labels and frames."""
        last = strip[-1]
        body = self.starts[last] + self.lengths[last] - self.starts[strip[0]]
        return self.lead(strip[0]) + body + self.gaps[last].head

    def tail(self, last: int) -> float:
        return 0 if last == len(self.lines) - 1 else 6 + TRACK * max(1, self.lines[last])

    def gutter(self, last: int) -> float:
        return 2 * GUTTER + TRACK * max(0, self.lines[last] - 1) if self.tail(last) else 0

    def wrap(self, longest: float, width_weight: float = 1) -> Wrap | None:
        """Returns the best cuts into strips of at most this length, by dynamic programming."""
        best: list[tuple[float, Wrap] | None] = [(0, Wrap((), 0, 0, 0))]
        for last, penalty in enumerate(self._penalties):
            found, low, high = None, math.inf, -math.inf
            for first in range(last, -1, -1) if penalty < math.inf else ():
                strip = range(first, last + 1)
                length = self.end(strip) + self.tail(last)
                if length - self.lead(first) > longest:
                    break
                low, high = min(low, self.lows[first]), max(high, self.highs[first])
                if length > longest or not (before := best[first]):
                    continue
                breadth = high - low + self.gutter(last)
                slack = 1 - length / longest if longest < math.inf else 0
                cost = before[0] + penalty + width_weight * breadth / 100 + 2 * slack**2
                if not found or cost < found[0]:
                    so_far = before[1]
                    sizes = so_far.breadth + breadth, max(so_far.length, length)
                    found = cost, Wrap((*so_far.strips, strip), *sizes, so_far.penalty + penalty)
            best.append(found)
        return best[-1][1] if best[-1] else None

    def whole(self) -> Wrap:
        strip = range(len(self.lengths))
        return Wrap((strip,), max(self.highs) - min(self.lows), self.end(strip), 0)
