"""Cuts a ribbon into columns or rows, as a typesetter breaks a paragraph into lines."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from explorer.drawing.layout.edge_routing import ARROW, TRACK, channel
from explorer.drawing.layout.layered import BESIDE, PAD, Ribbon, Slot, title_length

GUTTER = 12.0  # on each side of the lines that lead from one strip to the next


@dataclass(frozen=True)
class Wrap:
    strips: tuple[range, ...]  # of ranks
    breadth: float
    length: float
    blemish: float  # grows with the edges and the clusters that are cut


class Measures:
    """The room that any run of a ribbon's ranks would take."""

    def __init__(self, ribbon: Ribbon) -> None:
        self.ribbon = ribbon
        self.channels = [channel(ribbon, rank) for rank in range(len(ribbon.rows))]
        self.lengths = [max(map(self._length, row)) for row in ribbon.rows]
        steps = (length + x.length for length, x in zip(self.lengths, self.channels, strict=True))
        self.starts = [0.0, *itertools.accumulate(steps)]
        self.lines = [len(x.sources) for x in self.channels]
        self.lows, self.highs = [], []
        for rank, row in enumerate(ribbon.rows):
            reaches = [self.reach(slot, 0) for slot in row]
            reaches += [(x, x) for x in self.channels[rank - 1].arrivals.values()]
            self.lows.append(min(low for low, _ in reaches))
            self.highs.append(max(high for _, high in reaches))
        self._blemishes = [self._blemish(rank) for rank in range(len(ribbon.rows))]

    def _length(self, slot: Slot) -> float:
        stubs = (
            self.ribbon.turned(x.width, x.height)[1] for x in (slot.stub_in, slot.stub_out) if x
        )
        return max([slot.length, *stubs])

    def reach(self, slot: Slot, level: int) -> tuple[float, float]:
        """The least and the greatest x of a slot, with the frames around it from `level` in."""
        ribbon, frames = self.ribbon, slot.clusters[level:]
        high = slot.x + slot.right + PAD * len(frames)
        around = sum(ribbon.last_ranks[cluster] > slot.rank for cluster in frames)
        if slot.shape and (around or not level):
            high = max(high, slot.x + BESIDE + ribbon.shape_room(slot)[0] + PAD * around)
        return slot.x - slot.left - (PAD + ribbon.title_side) * len(frames), high

    def _blemish(self, rank: int) -> float:
        """Of a cut after this rank."""
        ribbon = self.ribbon
        if rank == len(ribbon.rows) - 1:
            return 0
        cut = [x for x, last in ribbon.last_ranks.items() if ribbon.slots[x].rank <= rank < last]
        for cluster in cut:
            start = ribbon.slots[cluster].rank
            length = self.starts[rank] + self.lengths[rank] - self.starts[start]
            is_empty = not any(x.node for row in ribbon.rows[start : rank + 1] for x in row)
            if is_empty or (not ribbon.is_down and length < title_length(cluster)):
                return math.inf
        is_alone = rank in (0, len(ribbon.rows) - 2)
        return 1 + 2.5 * (max(0, self.lines[rank] - 1) ** 1.5 + len(cut)) + 6 * is_alone

    def lead(self, first: int) -> float:
        """The room above a strip's first rank, for the lines that arrive."""
        return ARROW + 6 + TRACK * max(0, self.lines[first - 1] - 1) if first else 0

    def end(self, strip: range) -> float:
        """Where the strip's last rank ends, with its shapes and frames."""
        last = strip[-1]
        body = self.starts[last] + self.lengths[last] - self.starts[strip[0]]
        return self.lead(strip[0]) + body + self.channels[last].head

    def tail(self, last: int) -> float:
        return 0 if last == len(self.lines) - 1 else 6 + TRACK * max(1, self.lines[last])

    def gutter(self, last: int) -> float:
        return 2 * GUTTER + TRACK * max(0, self.lines[last] - 1) if self.tail(last) else 0

    def wrap(self, longest: float, thrift: float = 1) -> Wrap | None:
        """The best cuts for strips of at most that length. `thrift` favours a narrow result."""
        best: list[tuple[float, Wrap] | None] = [(0, Wrap((), 0, 0, 0))]
        for last, blemish in enumerate(self._blemishes):
            found, low, high = None, math.inf, -math.inf
            for first in range(last, -1, -1) if blemish < math.inf else ():
                strip = range(first, last + 1)
                length = self.end(strip) + self.tail(last)
                if length - self.lead(first) > longest:
                    break
                low, high = min(low, self.lows[first]), max(high, self.highs[first])
                if length > longest or not (before := best[first]):
                    continue
                breadth = high - low + self.gutter(last)
                slack = 1 - length / longest if longest < math.inf else 0
                cost = before[0] + blemish + thrift * breadth / 100 + 2 * slack**2
                if not found or cost < found[0]:
                    so_far = before[1]
                    sizes = so_far.breadth + breadth, max(so_far.length, length)
                    found = cost, Wrap((*so_far.strips, strip), *sizes, so_far.blemish + blemish)
            best.append(found)
        return best[-1][1] if best[-1] else None

    def whole(self) -> Wrap:
        strip = range(len(self.lengths))
        return Wrap((strip,), max(self.highs) - min(self.lows), self.end(strip), 0)
