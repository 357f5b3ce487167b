"""An encoder and a decoder whose skips nest, as a U: down the left, up the right, skips across."""

import itertools
from collections.abc import Iterator

from explorer.drawing import font_metrics
from explorer.drawing.layout import node_text
from explorer.drawing.layout.node_text import Line
from explorer.drawing.layout.scene import Arrangement, Point, Scene, Words
from explorer.drawing.structure.diagram import Box, Diagram, Edge, Node

_GAP = 17.0  # between rows
_BESIDE = 18.0  # between neighbours in a row
_LEAST_SKIP = 60.0


def nested_skips(diagram: Diagram) -> list[Edge]:
    """The outermost first, if the diagram is one chain with two or more such skips and no more."""
    places = {node: place for place, node in enumerate(diagram.nodes)}
    steps = {places[x.source] for x in diagram.edges if places[x.target] - places[x.source] == 1}
    skips = [x for x in diagram.edges if places[x.target] - places[x.source] > 1]
    skips.sort(key=lambda edge: places[edge.source])
    ends = [places[x.source] for x in skips] + [places[x.target] for x in reversed(skips)]
    is_chain = len(steps) == len(places) - 1 == len(diagram.edges) - len(skips)
    nests = len(skips) > 1 and ends == sorted(set(ends))
    return skips if is_chain and nests and not diagram.clusters and not diagram.carries else []


def u_shapes(diagram: Diagram, is_flipped: bool) -> Iterator[Arrangement]:
    """From the highest to the widest."""
    skips = nested_skips(diagram)
    for abreast in range(4) if skips else ():
        placed = _scene(diagram, skips, abreast)
        scene = Scene(placed.width, placed.height, True)
        scene.take(placed, 0, 0, is_flipped)
        yield Arrangement(scene.width, scene.height, 0, lambda scene=scene: scene)  # type: ignore[misc]


def _rows(diagram: Diagram, skips: list[Edge], abreast: int) -> list[tuple[list[Node], list[Node]]]:
    """Each row's nodes on the left and on the right, from the middle outwards. Beside the end of a
    skip stand up to `abreast` of the nodes that lead away from it, and the rest lie in between."""
    nodes, rows = diagram.nodes, []
    before, after = -1, len(nodes)
    for skip in skips:
        source, target = nodes.index(skip.source), nodes.index(skip.target)
        sides = nodes[before + 1 : source + 1][::-1], nodes[target:after]
        is_top = before < 0  # below the top, a pooling or an upsampling keeps its row
        kept = [min(1 + abreast, max(1, len(x) - (not is_top or abreast < 2))) for x in sides]
        between = itertools.zip_longest(*(x[n:] for x, n in zip(sides, kept, strict=True)))
        rows += [([a] if a else [], [b] if b else []) for a, b in between][::-1]
        rows.append((sides[0][: kept[0]], sides[1][: kept[1]]))
        before, after = source, target
    bottom = nodes[before + 1 : after]
    half = len(bottom) // 2
    rows += [([a], [b]) for a, b in zip(bottom[:half], bottom[::-1], strict=False)]
    return rows + ([([bottom[half]], [])] if len(bottom) % 2 else [])


def _scene(diagram: Diagram, skips: list[Edge], abreast: int) -> Scene:
    rows, scene = _rows(diagram, skips, abreast), Scene(0, 0, True)
    sizes = {node: node_text.node_block(node) for node in diagram.nodes}
    halves = [max(sizes[row[side][0]].width for row in rows if row[side]) / 2 for side in (0, 1)]
    skip = max(_LEAST_SKIP, *(font_metrics.width(edge.shape) + 24 for edge in skips))
    columns, top = (0, sum(halves) + skip), 0.0
    for row in rows:
        height = max(sizes[node].height for side in row for node in side)
        is_turn = row is rows[-1] and not row[1]
        for side, x, direction in zip(row, columns, (-1, 1), strict=True):
            x = columns[1] / 2 if is_turn else x
            for node, outer in itertools.zip_longest(side, side[1:]):
                width, own = sizes[node].width, sizes[node].height
                scene.boxes[node] = Box(x - width / 2, top + (height - own) / 2, width, own)
                x += direction * (width / 2 + _BESIDE + (sizes[outer].width / 2 if outer else 0))
        top += height + _GAP
    for edge in diagram.edges:
        ends = scene.boxes[edge.source], scene.boxes[edge.target]
        is_turn = not rows[-1][1] and rows[-1][0][0] in (edge.source, edge.target)
        scene.routes[edge] = _turn(*ends) if is_turn else _route(*ends)
    for edge in skips:
        (start, y), (end, _) = scene.routes[edge]
        x = (start + end - font_metrics.width(edge.shape)) / 2
        scene.shapes.append(Words((Line(edge.shape, is_muted=True),), x, y - font_metrics.LINE - 1))
    left = min(box.x for box in scene.boxes.values())
    rise = min(0, *(words.y for words in scene.shapes))
    width = max(box.right for box in scene.boxes.values()) - left
    placed = Scene(width, top - _GAP - rise, True)
    placed.take(scene, -left, -rise)
    return placed


def _route(source: Box, target: Box) -> list[Point]:
    (x, y), (to_x, to_y) = source.centre, target.centre
    if abs(y - to_y) < 1:
        return (
            [(source.right, y), (target.x, y)] if x < to_x else [(source.x, y), (target.right, y)]
        )
    start, end = (source.bottom, target.y) if y < to_y else (source.y, target.bottom)
    if abs(x - to_x) < 1:
        return [(x, start), (x, end)]
    if y < to_y:  # out to the side, and down into a node that stands further out
        return (
            [(source.x, y), (to_x, y), (to_x, end)]
            if to_x < source.x - 8
            else _jog(x, start, to_x, end)
        )
    return (
        [(x, start), (x, to_y), (target.right, to_y)]
        if x > target.right + 16
        else _jog(x, start, to_x, end)
    )


def _jog(x: float, start: float, to_x: float, end: float) -> list[Point]:
    middle = start + (end - start) * 0.35
    return [(x, start), (x, middle), (to_x, middle), (to_x, end)]


def _turn(source: Box, target: Box) -> list[Point]:
    """Into the node at the bottom from its left, or out of it to the right."""
    (x, y), (to_x, to_y) = source.centre, target.centre
    if y < to_y and x < target.x - 16:
        return [(x, source.bottom), (x, to_y), (target.x, to_y)]
    if y > to_y and to_x > source.right + 8:
        return [(source.right, y), (to_x, y), (to_x, target.bottom)]
    if y < to_y:
        return _jog(x, source.bottom, max(x, target.x + 12), target.y)
    return _jog(min(to_x, source.right - 12), source.y, to_x, target.bottom)
