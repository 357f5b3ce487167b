"""Places panels next to each other: a callout beside the node that it opens, or two towers."""

import functools
import itertools
from collections.abc import Mapping, Sequence

from explorer.drawing import font_metrics
from explorer.drawing.diagram.model import Box, Cluster, Edge, Node
from explorer.drawing.layout import node_text
from explorer.drawing.layout.node_text import Line
from explorer.drawing.layout.scene import Arrangement, ClusterBox, PlacedText, Point, Scene

_BEAM = 26.0  # the gap that a callout's beam crosses
_TOWERS_APART = 40.0
_STACKED_APART = 12.0
_PAD = 9.0
_TITLE = font_metrics.LINE + 2
FRAME = (2 * _PAD, 2 * _PAD + _TITLE - 4)  # what a callout's frame adds to its width and height


def framed(inner: Arrangement, cluster: Cluster) -> Arrangement:
    label, detail = node_text.title_blocks(cluster, True)
    title = label.width + (_PAD + detail.width if detail.lines else 0)
    is_stacked = title > max(inner.width, label.width) + 30  # the detail gets a line of its own
    more = font_metrics.LINE if is_stacked else 0
    width = max(inner.width, *((label.width, detail.width) if is_stacked else [title])) + FRAME[0]
    height = inner.height + FRAME[1] + more

    def scene() -> Scene:
        placed = inner.scene()
        whole = Scene(width, height, placed.is_down)
        whole.frames[cluster] = [ClusterBox(Box(0, 0, width, height), False, False)]
        after = _PAD if is_stacked else 2 * _PAD + label.width
        whole.titles[cluster] = [
            PlacedText(label.lines, _PAD, 5),
            PlacedText(detail.lines, after, 5 + more),
        ]
        whole.paste(placed, (width - inner.width) / 2, height - inner.height - _PAD)
        whole.depths = {cluster: 0} | {x: depth + 1 for x, depth in whole.depths.items()}
        return whole

    return Arrangement(width, height, inner.penalty, scene)


def stacked(callouts: Sequence[Arrangement], side: str) -> Arrangement:
    """Returns the callouts of one side as one, with their near edges in line."""

    def oriented(x: float, y: float) -> Point:
        return (y, x) if side == "below" else (x, y)

    breadths, lengths = zip(*(oriented(x.width, x.height) for x in callouts), strict=True)
    starts = [0.0, *itertools.accumulate(length + _STACKED_APART for length in lengths)]
    size = oriented(max(breadths), starts[-1] - _STACKED_APART)

    def scene() -> Scene:
        whole = Scene(*size, side != "below")
        for callout, breadth, start in zip(callouts, breadths, starts, strict=False):
            whole.paste(
                callout.scene(), *oriented((max(breadths) - breadth) * (side == "left"), start)
            )
        return whole

    return Arrangement(*size, sum(x.penalty for x in callouts), scene)


def with_callouts(
    main: Arrangement, forms: Mapping[str, Arrangement], beams: Sequence[tuple[Node, Cluster]]
) -> Arrangement:
    """Places a callout next to the main path, near its anchor. `forms` has it for "below", or for
    "left" and "right", of which the side with fewer nodes in the way is used."""
    is_beside, callout = "below" not in forms, next(iter(forms.values()))
    anchor, cluster = beams[0]

    def oriented(x: float, y: float) -> Point:
        return (x, y) if is_beside else (y, x)

    (near, length), (far, own_length) = (oriented(x.width, x.height) for x in (main, callout))
    size = oriented(near + _BEAM + far, max(length, own_length))

    def scene() -> Scene:
        first = main.scene()
        side = min(forms, key=functools.partial(_in_the_way, first, first.boxes[anchor]))
        second = forms[side].scene()
        whole = Scene(*size, first.is_down)
        middle = oriented(*first.boxes[anchor].centre)[1]
        centre = oriented(*second.frames[cluster][0].box.centre)[1]
        spare = length - own_length
        shift = min(max(middle - centre, min(0, spare)), max(0, spare))
        starts = (far + _BEAM, 0.0) if side == "left" else (0.0, near + _BEAM)
        whole.paste(first, *oriented(starts[0], max(0, -shift)))
        whole.paste(second, *oriented(starts[1], max(0, shift)))
        for closed, opened in beams:
            ends = (_edge(x, side) for x in (whole.boxes[closed], whole.frames[opened][0].box))
            (inner, _, low, high), (_, outer, start, end) = ends
            bend = outer + (_BEAM if side == "left" else -_BEAM)
            half = [(inner, low), (bend, low), (outer, start + 7), (outer, end - 7), (bend, high)]
            whole.beams[opened] = [oriented(*point) for point in [*half, (inner, high)]]
        return whole

    return Arrangement(*size, main.penalty + callout.penalty, scene)


def _in_the_way(scene: Scene, anchor: Box, side: str) -> int:
    boxes = [*scene.boxes.values(), *(x.box for cut in scene.frames.values() for x in cut)]
    level = (x for x in boxes if x.y < anchor.bottom and x.bottom > anchor.y)
    return sum(x.right < anchor.x if side == "left" else x.x > anchor.right for x in level)


def _edge(box: Box, side: str) -> tuple[float, float, float, float]:
    """Returns the box's middle, its edge that faces away from `side`, and its span along it."""
    if side == "below":
        return box.centre[1], box.y, box.x, box.right
    return box.centre[0], box.right if side == "left" else box.x, box.y, box.bottom


def two_towers(
    first: Arrangement, second: Arrangement, across: Sequence[Edge], is_flipped: bool
) -> Arrangement | None:
    """Places two towers side by side. Returns None if an edge between them would cross a node."""
    labels = {edge: Line(edge.look.label) for edge in across if edge.look.label}
    apart = _TOWERS_APART + max((line.width for line in labels.values()), default=0)
    width, height = first.width + apart + second.width, max(first.height, second.height)
    whole = Scene(width, height, True)
    for tower, x in ((first, 0), (second, first.width + apart)):
        whole.paste(tower.scene(), x, height - tower.height if is_flipped else 0)
    lane = first.width + _TOWERS_APART * 0.4
    for edge in across:
        source, target = whole.boxes[edge.source], whole.boxes[edge.target]
        start, end = source.centre[1], target.centre[1]
        if _is_blocked(whole, source.right, lane, start) or _is_blocked(whole, lane, target.x, end):
            return None
        whole.routes[edge] = [(source.right, start), (lane, start), (lane, end), (target.x, end)]
        if edge in labels:
            whole.shapes.append(PlacedText((labels[edge],), lane + 7, end - font_metrics.LINE - 3))
    return Arrangement(width, height, first.penalty + second.penalty, lambda: whole)


def _is_blocked(scene: Scene, left: float, right: float, y: float) -> bool:
    boxes = [*scene.boxes.values(), *(stub.box for stub in scene.stubs)]
    return any(x.y - 2 < y < x.bottom + 2 and x.right > left + 1 and x.x < right - 1 for x in boxes)
