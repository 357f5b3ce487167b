"""What the layouts with places of their own, the U and the pyramid, share: frames and edge text."""

import itertools
from collections.abc import Iterator, Sequence

from explorer.drawing import font_metrics
from explorer.drawing.layout import node_text
from explorer.drawing.layout.layered import BESIDE, PAD
from explorer.drawing.layout.node_text import Line
from explorer.drawing.layout.scene import Arrangement, ClusterBox, Point, Scene, Words
from explorer.drawing.structure.diagram import Box, Cluster, Diagram, Node

TITLE = font_metrics.LINE + PAD  # between the top of a frame and its nodes


def frame_room(rows: Sequence[Sequence[Node]], is_flipped: bool) -> list[tuple[float, float]]:
    """Returns the room that frames take before and after each row."""
    held = [{cluster for node in row for cluster in node.clusters} for row in rows]
    before, after = (PAD, TITLE) if is_flipped else (TITLE, PAD)
    return [
        (before * bool(own.difference(*held[:n])), after * bool(own.difference(*held[n + 1 :])))
        for n, own in enumerate(held)
    ]


def beside(route: Sequence[Point], line: Line, skipped: float = 0) -> Words:
    """Returns the text at the start of a route: right of a vertical line, or above another."""
    (x, y), (to_x, to_y) = route[:2]
    if x == to_x:
        return Words(
            (line,),
            x + BESIDE,
            y + skipped + 1 if y < to_y else y - skipped - font_metrics.LINE - 1,
        )
    left = x + PAD + BESIDE if x < to_x else x - PAD - BESIDE - line.width
    return Words((line,), left, y - font_metrics.LINE - 1)


def finished(
    scene: Scene, diagram: Diagram, is_flipped: bool, penalty: float
) -> Iterator[Arrangement]:
    """Yields the scene with its frames, moved to the origin, unless things would overlap in it."""
    turned = Scene(0, 0, True)
    turned.take(scene, 0, 0, is_flipped)
    for cluster in diagram.clusters:
        _frame(turned, cluster, [x for x in diagram.nodes if cluster in x.clusters])
    frames = {cluster: cut[0].box for cluster, cut in turned.frames.items()}
    texts = [Box(x.x, x.y + 2, x.lines[0].width, font_metrics.LINE - 4) for x in turned.shapes]
    solids = [*turned.boxes.values(), *texts]
    strokes = [
        _around(pair) for route in turned.routes.values() for pair in itertools.pairwise(route)
    ]
    strangers = (
        (frame, box)
        for x, frame in frames.items()
        for y, box in turned.boxes.items()
        if x not in y.clusters
    )
    pairs = (itertools.combinations(x, 2) for x in (solids, list(frames.values())))
    if any(
        itertools.starmap(
            _meet, itertools.chain(*pairs, itertools.product(solids, strokes), strangers)
        )
    ):
        return
    corners = [
        x
        for box in (*solids, *strokes, *frames.values())
        for x in (box[:2], (box.right, box.bottom))
    ]
    whole = _around(corners)
    placed = Scene(whole.width, whole.height, True)
    placed.take(turned, -whole.x, -whole.y)
    yield Arrangement(whole.width, whole.height, penalty, lambda: placed)


def _frame(scene: Scene, cluster: Cluster, members: Sequence[Node]) -> None:
    """The title takes the first stretch of the top that no edge crosses, or widens the frame."""
    boxes = [scene.boxes[node] for node in members]
    inner = _around([corner for x in boxes for corner in (x[:2], (x.right, x.bottom))])
    left, top, right = inner.x - PAD, inner.y - TITLE, inner.right + PAD
    label, detail = node_text.title_blocks(cluster, True)
    needed = label.width + (PAD + detail.width if detail.lines else 0) + 2 * PAD
    band = Box(left, top, right - left, TITLE - 2)
    strokes = (
        _around(pair) for route in scene.routes.values() for pair in itertools.pairwise(route)
    )
    stops = sorted({left, right, *(x.x for x in strokes if _meet(band, x))})
    start = next((a for a, b in itertools.pairwise(stops) if b - a >= needed), stops[1] - needed)
    left = min(left, start)
    scene.frames[cluster] = [
        ClusterBox(Box(left, top, right - left, inner.bottom + PAD - top), False, False)
    ]
    scene.depths[cluster] = 0
    after = start + 2 * PAD + label.width
    scene.titles[cluster] = [
        Words(label.lines, start + PAD, top + 4),
        Words(detail.lines, after, top + 4),
    ]


def _around(points: Sequence[Point]) -> Box:
    xs, ys = zip(*points, strict=True)
    return Box(min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys))


def _meet(a: Box, b: Box) -> bool:
    return a.x < b.right - 1 and b.x < a.right - 1 and a.y < b.bottom - 1 and b.y < a.bottom - 1
