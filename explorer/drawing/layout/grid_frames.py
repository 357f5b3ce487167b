"""Frames and edge labels for the layouts that place nodes on a grid: the U and the pyramid."""

import itertools
from collections.abc import Iterator, Sequence

from explorer.drawing import font_metrics
from explorer.drawing.diagram.model import Box, Cluster, Diagram, Node
from explorer.drawing.layout import node_text
from explorer.drawing.layout.layered import BESIDE, PAD
from explorer.drawing.layout.node_text import Line
from explorer.drawing.layout.scene import Arrangement, ClusterBox, PlacedText, Point, Scene

TITLE = font_metrics.LINE + PAD  # between the top of a frame and its nodes


def frame_room(rows: Sequence[Sequence[Node]]) -> list[tuple[float, float]]:
    """Returns the room that frames take before and after each row."""
    held = [{cluster for node in row for cluster in node.clusters} for row in rows]
    return [
        (TITLE * bool(own.difference(*held[:n])), PAD * bool(own.difference(*held[n + 1 :])))
        for n, own in enumerate(held)
    ]


def edge_label(route: Sequence[Point], line: Line, skipped: float = 0) -> PlacedText:
    """Returns the text at the start of a route: right of a vertical line, or above another."""
    (x, y), (to_x, to_y) = route[:2]
    if x == to_x:
        top = y + skipped + 1 if y < to_y else y - skipped - font_metrics.LINE - 1
        return PlacedText((line,), x + BESIDE, top)
    left = x + PAD + BESIDE if x < to_x else x - PAD - BESIDE - line.width
    return PlacedText((line,), left, y - font_metrics.LINE - 1)


def framed_arrangements(
    scene: Scene, diagram: Diagram, is_flipped: bool, penalty: float
) -> Iterator[Arrangement]:
    """Yields the scene with its frames, moved to the origin, unless things would overlap in it."""
    for cluster in diagram.clusters:
        _frame(scene, cluster, [x for x in diagram.nodes if cluster in x.clusters])
    frames = {cluster: cut[0].box for cluster, cut in scene.frames.items()}
    texts = [Box(x.x, x.y + 2, x.lines[0].width, font_metrics.LINE - 4) for x in scene.shapes]
    solids, strokes = [*scene.boxes.values(), *texts], _strokes(scene)
    pairs = [*itertools.combinations(solids, 2), *itertools.product(solids, strokes)]
    pairs += itertools.combinations(frames.values(), 2)
    for cluster, frame in frames.items():
        pairs += ((frame, box) for x, box in scene.boxes.items() if cluster not in x.clusters)
    if any(itertools.starmap(_overlap, pairs)):
        return
    whole = _bounding_box([*solids, *strokes, *frames.values()])
    placed = Scene(whole.width, whole.height, True)
    placed.paste(scene, -whole.x, whole.bottom if is_flipped else -whole.y, is_flipped)
    yield Arrangement(whole.width, whole.height, penalty, lambda: placed)


def _frame(scene: Scene, cluster: Cluster, members: Sequence[Node]) -> None:
    """Adds a frame. Its title takes the first gap between edges on top, or widens the frame."""
    inner = _bounding_box([scene.boxes[node] for node in members])
    left, top, right = inner.x - PAD, inner.y - TITLE, inner.right + PAD
    label, detail = node_text.title_blocks(cluster, True)
    needed = label.width + (PAD + detail.width if detail.lines else 0) + 2 * PAD
    band = Box(left, top, right - left, TITLE - 2)
    stops = sorted({left, right, *(x.x for x in _strokes(scene) if _overlap(band, x))})
    is_on_the_right = inner.centre[0] > _bounding_box(list(scene.boxes.values())).centre[0]
    outwards = stops[-2] if is_on_the_right else stops[1] - needed
    start = next((a for a, b in itertools.pairwise(stops) if b - a >= needed), outwards)
    left, right = min(left, start), max(right, start + needed)
    frame = Box(left, top, right - left, inner.bottom + PAD - top)
    scene.frames[cluster], scene.depths[cluster] = [ClusterBox(frame, False, False)], 0
    after = start + 2 * PAD + label.width
    scene.titles[cluster] = [
        PlacedText(label.lines, start + PAD, top + 4),
        PlacedText(detail.lines, after, top + 4),
    ]


def _strokes(scene: Scene) -> list[Box]:
    """Returns each straight piece of an edge, as a box without thickness."""
    pairs = (pair for route in scene.routes.values() for pair in itertools.pairwise(route))
    return list(map(Box.around, pairs))


def _bounding_box(boxes: Sequence[Box]) -> Box:
    return Box.around(corner for x in boxes for corner in ((x.x, x.y), (x.right, x.bottom)))


def _overlap(a: Box, b: Box) -> bool:
    return a.x < b.right - 1 and b.x < a.right - 1 and a.y < b.bottom - 1 and b.y < a.bottom - 1
