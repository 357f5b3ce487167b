"""Lays an encoder and a decoder out as a U: down the left, up the right, with skips across."""

import itertools
from collections.abc import Iterator

from explorer.drawing import font_metrics
from explorer.drawing.diagram.model import Box, Diagram, Edge, Node
from explorer.drawing.diagram.topologies import Pair, U
from explorer.drawing.layout import node_text
from explorer.drawing.layout.grid_frames import edge_label, frame_room, framed_arrangements
from explorer.drawing.layout.layered import PAD
from explorer.drawing.layout.node_text import Line
from explorer.drawing.layout.placing import moved_aside
from explorer.drawing.layout.scene import Arrangement, PlacedText, Point, Scene

_GAP = 18.0  # between rows
_BESIDE = 18.0  # between neighbours in a row
_MIN_SKIP_WIDTH = 60.0
_APART = 6.0  # between lines that enter one side of a node
_STAIR = 22.0  # from where a stair turns to the decoder
_NARROW = 3.0  # the penalty
_RAIL = 20.0  # from a rail to the nodes that it feeds


def u_shapes(diagram: Diagram, u: U, is_flipped: bool) -> Iterator[Arrangement]:
    """Yields U layouts from the tallest to the widest. Stairs and rails allow only the tallest."""
    for per_row in range(1 if u.stair_skips or u.rails else 4):
        yield from framed_arrangements(_scene(diagram, u, per_row, False), diagram, is_flipped, 0)
    if u.rails:
        yield from framed_arrangements(_scene(diagram, u, 0, True), diagram, is_flipped, _NARROW)


def _rows(u: U, per_row: int) -> list[tuple[list[Node], list[Node]]]:
    """Returns each row's left and right nodes, from the middle outwards. Up to `per_row` nodes go
    beside the end of a skip, and the rest get rows between the skips."""
    nodes, rows = u.chain, []
    before, after = -1, len(nodes)
    for skip in u.skips:
        source, target = map(nodes.index, skip)
        sides = nodes[before + 1 : source + 1][::-1], nodes[target:after]
        is_top = before < 0  # below the top, a pooling or an upsampling keeps its row
        kept = [min(1 + per_row, max(1, len(x) - (not is_top or per_row < 2))) for x in sides]
        between = itertools.zip_longest(*(x[n:] for x, n in zip(sides, kept, strict=True)))
        rows += [([a] if a else [], [b] if b else []) for a, b in between][::-1]
        rows.append((sides[0][: kept[0]], sides[1][: kept[1]]))
        before, after = source, target
    bottom = nodes[before + 1 : after]
    half = len(bottom) // 2
    rows += [([a], [b]) for a, b in zip(bottom[:half], bottom[::-1], strict=False)]
    return rows + ([([bottom[half]], [])] if len(bottom) % 2 else [])


def _scene(diagram: Diagram, u: U, per_row: int, is_narrow: bool) -> Scene:
    """Places one U. A narrow one has no shape labels, and its rails start above it."""
    rows, scene = _rows(u, per_row), Scene(0, 0, True)
    edges: dict[Pair, list[Edge]] = {}
    for edge in diagram.edges:
        edges.setdefault((edge.source, edge.target), []).append(edge)
    texts = {pair: _skip_text(edges[pair], is_narrow) for pair in u.skips}
    sizes = {node: node_text.node_block(node) for node in diagram.nodes}
    halves = [max(sizes[row[side][0]].width for row in rows if row[side]) / 2 for side in (0, 1)]
    skip = max(_MIN_SKIP_WIDTH, *(line.width + 24 for line in texts.values()))
    skip += _STAIR * bool(u.stair_skips) + 3 * PAD * bool(diagram.clusters)
    columns, top = (0, sum(halves) + skip), 0.0
    rooms = frame_room([[*left, *right] for left, right in rows])
    for row, (before, after) in zip(rows, rooms, strict=True):
        height = max(sizes[node].height for side in row for node in side)
        is_turn, top = row is rows[-1] and not row[1], top + before
        for side, x, direction in zip(row, columns, (-1, 1), strict=True):
            x = columns[1] / 2 if is_turn else x
            for node, outer in itertools.zip_longest(side, side[1:]):
                width, own = sizes[node].width, sizes[node].height
                scene.boxes[node] = Box(x - width / 2, top + (height - own) / 2, width, own)
                x += direction * (width / 2 + _BESIDE + (sizes[outer].width / 2 if outer else 0))
        top += height + after + _GAP
    lane = columns[1] - halves[1] - _STAIR - 2 * PAD * bool(diagram.clusters)
    for number, rail in enumerate(u.rails):
        aside = (number - (len(u.rails) - 1) / 2) * 2 * _APART
        _add_rail(scene, diagram, rail, columns[1] / 2, aside, is_narrow)
    for pair, alike in edges.items():
        source, target = (scene.boxes[node] for node in pair)
        is_turn = not rows[-1][1] and rows[-1][0][0] in pair
        for number, edge in enumerate(alike):
            if edge not in scene.routes:
                route = (
                    _stair(source, target, lane)
                    if pair in u.stair_skips
                    else (_turn if is_turn else _route)(source, target)
                )
                scene.routes[edge] = moved_aside(route, _APART * (number - (len(alike) - 1) / 2))
        y = min(scene.routes[edge][0][1] for edge in alike)
        if (line := texts.get(pair)) and line.text:
            x = (halves[0] + lane + _STAIR * (not u.stair_skips) - line.width) / 2
            scene.shapes.append(PlacedText((line,), x, y - font_metrics.LINE - 1))
        elif alike[0].look.label:
            words = edge_label(scene.routes[alike[0]], Line(alike[0].look.label))
            scene.shapes += [words] if words not in scene.shapes else []
    return scene


def _skip_text(edges: list[Edge], is_narrow: bool) -> Line:
    """Returns a skip's label: the author's, or else the shape."""
    label = next((x.look.label for x in edges if x.look.label), "")
    shapes = "" if is_narrow else ", ".join(dict.fromkeys(x.shape for x in edges))
    return Line(label or shapes, is_muted=not label)


def _stair(source: Box, target: Box, lane: float) -> list[Point]:
    """Routes a skip that changes level, clear of the straight skips at both of its ends."""
    (_, y), (_, to_y) = source.centre, target.centre
    if abs(y - to_y) < 1:
        return _route(source, target)
    aside = 1.6 * _APART * (1 if y < to_y else -1)
    y, to_y = y + aside, to_y - aside
    return [(source.right, y), (lane, y), (lane, to_y), (target.x, to_y)]


def _add_rail(
    scene: Scene,
    diagram: Diagram,
    rail: list[Node],
    middle: float,
    aside: float,
    starts_above: bool,
) -> None:
    """Runs a rail round the outside of the U, where it crosses no skip."""
    taps = [edge for edge in diagram.edges if edge.source is rail[-1]]
    corners = [x for box in scene.boxes.values() for x in (box[:2], (box.right, box.bottom))]
    xs, ys = zip(*corners, *itertools.chain(*scene.routes.values()), strict=True)
    blocks = [node_text.node_block(node) for node in rail]
    margin = _RAIL + PAD * bool(diagram.clusters)
    half = max(block.width for block in blocks) / 2
    left = min(xs) - margin - half * (not starts_above)
    right, bottom = max(xs) + margin, max(ys) + margin
    y = min(ys) if starts_above else min(scene.boxes[edge.target].y for edge in taps)
    centre = left + max(0, half - _RAIL) * starts_above
    for node, block in zip(reversed(rail), reversed(blocks), strict=True):
        y -= _GAP + block.height
        scene.boxes[node] = Box(centre - block.width / 2, y, block.width, block.height)
    start = left, scene.boxes[rail[-1]].bottom
    for edge in taps:
        box = scene.boxes[edge.target]
        x, y = (coordinate + aside for coordinate in box.centre)
        if box.right < middle:
            scene.routes[edge] = [start, (left, y), (box.x, y)]
        elif box.x < middle:
            scene.routes[edge] = [start, (left, bottom), (x, bottom), (x, box.bottom)]
        else:
            around = (left, bottom), (right, bottom), (right, y)
            scene.routes[edge] = [start, *around, (box.right, y)]


def _route(source: Box, target: Box) -> list[Point]:
    (x, y), (to_x, to_y) = source.centre, target.centre
    if abs(y - to_y) < 1:
        return (
            [(source.right, y), (target.x, y)] if x < to_x else [(source.x, y), (target.right, y)]
        )
    start, end = (source.bottom, target.y) if y < to_y else (source.y, target.bottom)
    if abs(x - to_x) < 1:
        return [(x, start), (x, end)]
    if y < to_y and to_x < source.x - 8:  # out to the side, and down into a node further out
        return [(source.x, y), (to_x, y), (to_x, end)]
    if y > to_y and x > target.right + 16:
        return [(x, start), (x, to_y), (target.right, to_y)]
    return _jog(x, start, to_x, end)


def _jog(x: float, start: float, to_x: float, end: float) -> list[Point]:
    middle = start + (end - start) * 0.35
    return [(x, start), (x, middle), (to_x, middle), (to_x, end)]


def _turn(source: Box, target: Box) -> list[Point]:
    """Routes an edge into the bottom node from its left, or out of it to the right."""
    (x, y), (to_x, to_y) = source.centre, target.centre
    if y < to_y and x < target.x - 16:
        return [(x, source.bottom), (x, to_y), (target.x, to_y)]
    if y > to_y and to_x > source.right + 8:
        return [(source.right, y), (to_x, y), (to_x, target.bottom)]
    if y < to_y:
        return _jog(x, source.bottom, max(x, target.x + 12), target.y)
    return _jog(min(to_x, source.right - 12), source.y, to_x, target.bottom)
