"""Gives every part of a wrapped layered graph its place on the page."""

from __future__ import annotations

import itertools

from explorer.drawing import font_metrics
from explorer.drawing.diagram.model import Box, Cluster, Edge, Node
from explorer.drawing.layout import node_text
from explorer.drawing.layout.edge_routing import ARROW
from explorer.drawing.layout.layered import BESIDE, PAD, STUB, TRACK, Link, RankSlot
from explorer.drawing.layout.node_text import Line
from explorer.drawing.layout.scene import ClusterBox, PlacedText, Point, Scene, Stub
from explorer.drawing.layout.wrapping import GUTTER, RankMetrics, Wrap


class Placer:
    def __init__(self, metrics: RankMetrics, wrap: Wrap) -> None:
        self.metrics, self.layered, self.strips = metrics, metrics.layered, wrap.strips
        self.shifts: list[float] = []  # for each rank, from the layered graph's x to the page's
        self.tops: list[float] = []
        self.gutters: dict[int, float] = {}  # the x of the gutter after each strip, by last rank
        self.ends: dict[int, float] = {}
        x = 0.0
        for strip in wrap.strips:
            low, high = min(metrics.lows[r] for r in strip), max(metrics.highs[r] for r in strip)
            self.shifts += [x - low] * len(strip)
            start = metrics.lead(strip[0]) - metrics.starts[strip[0]]
            self.tops += [start + metrics.starts[rank] for rank in strip]
            self.gutters[strip[-1]] = x + high - low + GUTTER
            self.ends[strip[-1]] = metrics.end(strip)
            x += high - low + metrics.gutter(strip[-1])
        self.scene = Scene(*self.layered.oriented(x, wrap.length), self.layered.is_down)

    def place(self) -> Scene:
        for node in self.layered.diagram.nodes:
            self._node(node, self.layered.slots[node])
        for slot in (slot for row in self.layered.rows for slot in row if slot.shape):
            self._shape(slot)
        for cluster in self.layered.diagram.clusters:
            self._cluster(cluster, self.layered.slots[cluster])
        by_ends: dict[tuple[Node, Node], list[Edge]] = {}
        for edge in self.layered.paths:
            by_ends.setdefault((edge.source, edge.target), []).append(edge)
        for edge, path in self.layered.paths.items():
            points = [(self._x(path[0]), self._middle(path[0]) + path[0].length / 2)]
            for link in itertools.pairwise(path):
                points += self._bends(link)
            points += self._ending((path[-2], path[-1]))
            parallel_edges = by_ends[edge.source, edge.target]
            points = moved_aside(
                points, TRACK * (parallel_edges.index(edge) - (len(parallel_edges) - 1) / 2)
            )
            self.scene.routes[edge] = [self.layered.oriented(*point) for point in points]
        return self.scene

    def _x(self, slot: RankSlot) -> float:
        return slot.x + self.shifts[slot.rank]

    def _middle(self, slot: RankSlot) -> float:
        return self.tops[slot.rank] + self.metrics.lengths[slot.rank] / 2

    def _bottom(self, rank: int) -> float:
        return self.tops[rank] + self.metrics.lengths[rank]

    def _box(self, x: float, y: float, breadth: float, length: float) -> Box:
        return Box(*self.layered.oriented(x, y), *self.layered.oriented(breadth, length))

    def _node(self, node: Node, slot: RankSlot) -> None:
        x, y, oriented = self._x(slot), self._middle(slot), self.layered.oriented
        half = slot.breadth / 2
        self.scene.boxes[node] = self._box(x - half, y - slot.length / 2, slot.breadth, slot.length)
        for block, side in ((slot.stub_in, -1), (slot.stub_out, 1)):
            if block:
                breadth, length = oriented(block.width, block.height)
                near, far = x + side * half, x + side * (half + STUB)
                box = self._box(far - breadth if side < 0 else far, y - length / 2, breadth, length)
                start, end = sorted((near, far))
                self.scene.stubs.append(
                    Stub(node, side > 0, block, box, (oriented(start, y), oriented(end, y)))
                )

    def _shape(self, slot: RankSlot) -> None:
        x = self._x(slot) + slot.spread
        along = self._bottom(slot.rank) + self.metrics.gaps[slot.rank].closing
        corner = (x + BESIDE, along + 2) if self.scene.is_down else (along + 4, x + 2)
        self.scene.shapes.append(
            PlacedText((Line(slot.shape, is_muted=not slot.is_label),), *corner)
        )

    def _cluster(self, cluster: Cluster, title: RankSlot) -> None:
        layered, level = self.layered, len(title.clusters) - 1
        last = layered.last_ranks[cluster]
        self.scene.depths[cluster], frames = level, []
        for strip in self.strips:
            ranks = range(max(strip[0], title.rank), min(strip[-1], last) + 1)
            slots = [x for rank in ranks for x in layered.rows[rank] if cluster in x.clusters]
            if not slots:
                continue
            reaches = [self._reach(slot, cluster, level) for slot in slots]
            low, high = min(low for low, _ in reaches), max(high for _, high in reaches)
            is_continued, goes_on = ranks[0] > title.rank, ranks[-1] < last
            top = self.tops[ranks[0]] - (ARROW - 2 if is_continued else 0)
            closed = max(
                sum(layered.last_ranks[x] == last for x in slot.clusters[level:]) for slot in slots
            )
            bottom = self.ends[strip[-1]] + 6 if goes_on else self._bottom(last) + PAD * closed
            box = self._box(low + self.shifts[ranks[0]], top, high - low, bottom - top)
            frames.append(ClusterBox(box, is_continued, goes_on))
        self.scene.frames[cluster] = frames
        self.scene.titles[cluster] = self._title(cluster, title, frames[0].box)

    def _reach(self, slot: RankSlot, cluster: Cluster, level: int) -> tuple[float, float]:
        if level == 0 and self.layered.last_ranks[cluster] == slot.rank:  # its shape is outside
            margin = PAD * len(slot.clusters)
            return self.metrics.reach(slot, 0)[0], slot.x + slot.right + margin
        return self.metrics.reach(slot, level)

    def _title(self, cluster: Cluster, slot: RankSlot, frame: Box) -> list[PlacedText]:
        label, detail = node_text.title_blocks(cluster, not self.scene.is_down)
        left, right = frame.x + PAD, frame.right - PAD
        if self.scene.is_down:
            for other in self.layered.rows[slot.rank]:
                if other.x < slot.x:
                    left = max(left, self._x(other) + BESIDE)
                elif other.x > slot.x:
                    right = min(right, self._x(other) - BESIDE)
        is_together = left + label.width + PAD + detail.width + BESIDE <= self._x(slot)
        after = left + label.width + PAD if is_together or not self.scene.is_down else None
        y = frame.y + (4 if self.scene.is_down else (PAD + font_metrics.LINE) / 2 - 9)
        return [
            PlacedText(label.lines, left, y),
            PlacedText(detail.lines, after or right - detail.width, y),
        ]

    def _bends(self, link: Link) -> list[Point]:
        source, target = link
        gap = self.metrics.gaps[source.rank]
        start, end = self._x(source), gap.arrivals[link] + self.shifts[target.rank]
        if source.rank in self.gutters:
            # The lines nest like brackets, so that none crosses another on the way round.
            sources = gap.sources
            ring = TRACK * (len(sources) - 1 - sources.index(source))
            below = self.ends[source.rank] + 6 + TRACK + ring
            beside = self.gutters[source.rank] + ring
            return [(start, below), (beside, below), (beside, ring), (end, ring)]
        if start == end:
            return []
        y = self._bottom(source.rank) + gap.tracks[source]
        return [(start, y), (end, y)]

    def _ending(self, link: Link) -> list[Point]:
        source, target = link
        gap = self.metrics.gaps[source.rank]
        x, y = gap.arrivals[link] + self.shifts[target.rank], self._middle(target)
        if link not in gap.sideways:
            return [(x, y - target.length / 2)]
        side = 1 if x > self._x(target) else -1
        return [(x, y), (self._x(target) + side * target.breadth / 2, y)]


def moved_aside(route: list[Point], distance: float) -> list[Point]:
    """Returns a parallel copy of the route, for each of several tensors between two nodes."""
    if not distance:
        return route
    route = [point for point, _ in itertools.groupby(route)]
    steps = [(_sign(b[0] - a[0]), _sign(b[1] - a[1])) for a, b in itertools.pairwise(route)]
    moved = []
    for (x, y), before, after in zip(route, steps[:1] + steps, steps + steps[-1:], strict=True):
        moved.append(
            (x + distance * (before[1] or after[1]), y - distance * (before[0] or after[0]))
        )
    return moved


def _sign(number: float) -> int:
    return (number > 0) - (number < 0)
