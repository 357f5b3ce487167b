"""Lays a feature pyramid out as a grid: a line for each resolution, with like layers aligned."""

import collections
import itertools
from collections.abc import Iterator

from explorer.drawing import font_metrics
from explorer.drawing.diagram.model import Box, Diagram, Edge, Node
from explorer.drawing.diagram.topologies import Pyramid
from explorer.drawing.layout import node_text
from explorer.drawing.layout.grid_frames import edge_label, frame_room, framed_arrangements
from explorer.drawing.layout.layered import BESIDE, PAD
from explorer.drawing.layout.node_text import Line
from explorer.drawing.layout.scene import Arrangement, Point, Scene

_GAP = 20.0
_WRAPPED_STEM = 0.5  # the penalty


def pyramids(diagram: Diagram, pyramid: Pyramid, is_flipped: bool) -> Iterator[Arrangement]:
    """Yields the levels as rows, as in the FPN paper, and as columns, which suit a slide."""
    for in_rows, wraps_stem in ((True, False), (False, False), (False, True)):
        scene = _Grid(diagram, pyramid, in_rows, wraps_stem).scene()
        yield from framed_arrangements(scene, diagram, is_flipped, _WRAPPED_STEM * wraps_stem)


class _Grid:
    """Here x runs across the levels and y along them, whichever way the page has them."""

    def __init__(self, diagram: Diagram, pyramid: Pyramid, in_rows: bool, wraps_stem: bool) -> None:
        self._diagram, self._pyramid, self._in_rows = diagram, pyramid, in_rows
        self._wraps_stem = wraps_stem
        blocks = {node: node_text.node_block(node) for node in diagram.nodes}
        self._sizes = {node: self._oriented(x.width, x.height) for node, x in blocks.items()}
        self._cells, stem = dict(pyramid.cells), pyramid.stem
        last = max(depth for _, depth in self._cells.values())
        for place, node in enumerate(stem, -len(stem)):
            self._cells[node] = (place, 0) if in_rows else (0, -1 if wraps_stem else place)
        self._depths = {node: depth for node, (_, depth) in self._cells.items()}
        self._depths |= {x: self._depths[target] for x, (_, target) in pyramid.resamplers.items()}
        self._depths |= {pyramid.head: last + 1} if pyramid.head else {}
        self._depths |= dict.fromkeys(pyramid.outputs, last + 2)
        self._texts = self._edge_texts()
        self._boxes: dict[Node, Box] = {}

    def _oriented(self, x: float, y: float) -> Point:
        return (y, x) if self._in_rows else (x, y)

    def _edge_texts(self) -> dict[Edge, Line]:
        """Returns the edges' labels. A shape is written where it changes, on a vertical edge."""
        edges, depths = self._diagram.edges, self._depths
        texts: dict[Edge, Line] = {}
        for edge in edges:
            source, target = edge.source, edge.target
            is_vertical = (depths[source] == depths[target]) == self._in_rows
            is_new = edge.shape not in (x.shape for x in edges if x.target is source)
            is_said = any(x.source is source for x in texts) or source is self._pyramid.head
            is_resampled = not self._pyramid.resamplers.keys().isdisjoint((source, target))
            is_in_the_stem = self._wraps_stem and source in self._pyramid.stem
            if edge.look.label:
                texts[edge] = Line(edge.look.label)
            elif (
                is_vertical
                and is_new
                and edge.shape
                and not (is_said or is_resampled or is_in_the_stem)
            ):
                texts[edge] = Line(edge.shape, is_muted=True)
        return texts

    def scene(self) -> Scene:
        pyramid, xs, ys = self._pyramid, self._across(), self._along()
        for node, (line, depth) in self._cells.items():
            self._put(node, xs[line], ys[depth])
        if self._wraps_stem:
            self._in_a_row(pyramid.stem, self._boxes[next(iter(pyramid.cells))].x, ys[-1])
        for node, (source, target) in pyramid.resamplers.items():
            near, far = self._boxes[target], self._boxes[source]
            is_level = self._depths[source] == self._depths[target]
            self._put(
                node, (near.right + (far.x if is_level else far.centre[0])) / 2, near.centre[1]
            )
        if head := pyramid.head:
            fed = [self._boxes[x.source].centre[0] for x in self._diagram.edges if x.target is head]
            middle, (width, length) = (min(fed) + max(fed)) / 2, self._sizes[head]
            self._sizes[head] = max(width, max(fed) - min(fed) + 2 * _GAP), length
            self._put(head, middle, ys[self._depths[head]])
            width = sum(self._sizes[x][0] + _GAP for x in pyramid.outputs) - _GAP
            self._in_a_row(pyramid.outputs, middle - width / 2, ys[self._depths[head] + 1])
        scene = Scene(0, 0, True)
        for node, box in self._boxes.items():
            scene.boxes[node] = Box(*self._oriented(*box[:2]), *self._oriented(*box[2:]))
        for edge in self._diagram.edges:
            scene.routes[edge] = [self._oriented(*point) for point in self._route(edge)]
        for edge, text in self._texts.items():
            scene.shapes.append(
                edge_label(scene.routes[edge], text, PAD * self._leaves_frame(edge))
            )
        return scene

    def _leaves_frame(self, edge: Edge) -> bool:
        return bool(set(edge.source.clusters) - set(edge.target.clusters))

    def _put(self, node: Node, x: float, y: float) -> None:
        width, length = self._sizes[node]
        self._boxes[node] = Box(x - width / 2, y - length / 2, width, length)

    def _in_a_row(self, nodes: list[Node], left: float, y: float) -> None:
        for node in nodes:
            self._put(node, left + self._sizes[node][0] / 2, y)
            left = self._boxes[node].right + _GAP

    def _across(self) -> dict[int, float]:
        """Returns the middle of each line, with the lines as close as nodes and labels allow."""
        wrapped = self._pyramid.stem if self._wraps_stem else []
        placed = {node: cell for node, cell in self._cells.items() if node not in wrapped}
        lines = sorted({line for line, _ in placed.values()})
        halves = {cell: self._sizes[node][0] / 2 for node, cell in placed.items()}
        rooms = frame_room([[x for x in placed if placed[x][0] == n] for n in lines])
        middles = {lines[0]: 0.0}
        for (a, b), (first, second) in zip(
            itertools.pairwise(lines), itertools.pairwise(rooms), strict=True
        ):
            between: dict[int, float] = collections.defaultdict(lambda: _GAP)
            for node, (_, target) in self._pyramid.resamplers.items():
                if placed[target][0] == a:
                    between[placed[target][1]] = self._sizes[node][0] + 2 * _GAP - 6
            needs = [halves.get((a, y), 0) + halves.get((b, y), 0) + between[y] for _, y in halves]
            for edge, text in self._texts.items():
                if edge.source in placed and placed[edge.source][0] == a and not self._in_rows:
                    needs.append(text.width + 2 * BESIDE + 2)
            middles[b] = middles[a] + max(needs) + (first[1] + second[0]) * self._in_rows
        return middles

    def _along(self) -> dict[int, float]:
        depths = range(min(self._depths.values()), max(self._depths.values()) + 1)
        rows = [[node for node, own in self._depths.items() if own == depth] for depth in depths]
        middles, end = {}, 0.0
        for depth, row, room in zip(depths, rows, frame_room(rows), strict=True):
            before, after = (min(x, PAD) for x in room) if self._in_rows else room
            length = max((self._sizes[node][1] for node in row), default=0)
            middles[depth] = end + before + length / 2
            gap = _GAP
            for edge, text in self._texts.items() if self._in_rows else ():
                if edge.source in row and self._depths[edge.target] > depth:
                    gap = max(gap, text.width + 2 * _GAP)
                elif edge.source in row:  # it stands beside the line between two levels
                    gap = max(gap, text.width + 2 * BESIDE - length / 2)
            gap += font_metrics.LINE / 2 * (self._wraps_stem and depth < 0)
            end += before + length + after + gap
        return middles

    def _route(self, edge: Edge) -> list[Point]:
        source, target = self._boxes[edge.source], self._boxes[edge.target]
        (x, y), (to_x, to_y) = source.centre, target.centre
        start, end = (source.right, target.x) if x < to_x else (source.x, target.right)
        if abs(y - to_y) < 1:
            return [(start, y), (end, y)]
        if edge.target is self._pyramid.head or abs(x - to_x) < 1:
            return [(x, source.bottom), (x, target.y)]
        if edge.source is self._pyramid.head and source.x < to_x < source.right:
            return [(to_x, source.bottom), (to_x, target.y)]
        if edge.target in self._pyramid.resamplers or any(
            x.target is edge.target and x.source is not edge.source for x in self._diagram.edges
        ):
            return [(x, source.bottom), (x, to_y), (end, to_y)]
        turn = (
            min(self._boxes[x].y for x, n in self._depths.items() if n == self._depths[edge.target])
            - 14
        )
        return [(x, source.bottom), (x, turn), (to_x, turn), (to_x, target.y)]
