"""Draws figures next to each other at one scale, with matching nodes aligned."""

import bisect
import difflib
import functools
import itertools
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from explorer.drawing.diagram.parts import FigurePart
from explorer.drawing.figure import Figure, FigureEdge, FitWarning
from explorer.drawing.formats.display_list import DisplayList, moved_box
from explorer.drawing.formats.svg import to_svg
from explorer.drawing.layout.scene import Point
from explorer.drawing.options import DrawOptions
from explorer.errors import ExplorerError

_APART = 24.0  # points, at a notebook's size of text


def side_by_side(*figures: Figure, fit: Any = None, min_font: float | None = None) -> Figure:
    """Joins figures for a before and after. Each is redrawn as one strip, at a common scale."""
    if len(figures) < 2 or not all(isinstance(x, Figure) and x.redrawn for x in figures):
        raise ExplorerError("side_by_side() takes two or more figures, as draw() returns them.")
    page = DrawOptions(fit, min_font).page
    strips = [
        x.redrawn(fit=None, min_font=10.5, wrap=False, callouts=None) for x in figures if x.redrawn
    ]
    gaps = _gaps(strips)
    lefts = [0.0, *itertools.accumulate(x.width + _APART for x in strips)]
    width = lefts[-1] - _APART
    height = max(x.height + sum(gap.values()) for x, gap in zip(strips, gaps, strict=True))
    scale, size, advice = (min_font or 10.5) / 10.5, None, ""
    if page:
        scale = min(page.width / width, page.height / height, page.max_font / 10.5)
        size = page.width, page.height if page.is_exact else height * scale
        if 10.5 * scale < page.min_font - 1e-6:
            advice = (
                f"On {page.name}, the figures have text of {10.5 * scale:.1f} pt, not "
                f"{page.min_font:g}. Draw less in each, with focus= or a lower depth=."
            )
            warnings.warn(FitWarning(advice), stacklevel=2)
    size = size or (width * scale, height * scale)
    corner = (size[0] - width * scale) / 2, (size[1] - height * scale) / 2
    layers = []
    nodes: list[FigurePart] = []
    clusters: list[FigurePart] = []
    edges: list[FigureEdge] = []
    for number, (strip, gap, left) in enumerate(zip(strips, gaps, lefts, strict=False)):
        move, prefix = functools.partial(_moved, gap, left, scale, corner), f"f{number}"
        layers += strip.display_list.moved(move, scale, prefix)
        for found, parts in ((nodes, strip.nodes), (clusters, strip.clusters)):
            found += (replace(x, id=prefix + x.id, box=moved_box(x.box, move)) for x in parts)
        edges += (FigureEdge(prefix + a, prefix + b, shape) for a, b, shape in strip.edges)
    first = strips[0].display_list
    drawn = DisplayList(*size, first.paper, first.leading * scale, layers)
    dot, font = "".join(x.dot for x in strips), round(10.5 * scale, 2)
    return Figure(to_svg(drawn), *size, font, nodes, clusters, edges, dot, drawn, None, advice)


def _moved(gaps: dict[float, float], left: float, scale: float, corner: Point, at: Point) -> Point:
    below = sum(room for y, room in gaps.items() if at[1] > y)
    return corner[0] + (left + at[0]) * scale, corner[1] + (at[1] + below) * scale


def _gaps(strips: Sequence[Figure]) -> list[dict[float, float]]:
    """Returns the space to insert at each height of each strip, to align matching nodes."""
    ordered = [sorted(x.nodes, key=lambda part: part.box.centre[::-1]) for x in strips]
    matches = [_matching(ordered[0], nodes) for nodes in ordered]
    gaps: list[dict[float, float]] = [{} for _ in strips]
    reached = [-math.inf] * len(strips)
    for index in sorted(set.intersection(*map(set, matches))):
        boxes = [match[index].box for match in matches]
        if any(box.y <= bottom for box, bottom in zip(boxes, reached, strict=True)):
            continue  # it stands beside one that has been aligned
        levels = [box.centre[1] + sum(gap.values()) for box, gap in zip(boxes, gaps, strict=True)]
        for nodes, box, gap, level in zip(ordered, boxes, gaps, levels, strict=True):
            gap[_above_row(nodes, box.centre[1])] = max(levels) - level
        reached = [box.bottom for box in boxes]
    return gaps


def _matching(ours: Sequence[FigurePart], theirs: Sequence[FigurePart]) -> dict[int, FigurePart]:
    keys = ([(x.label, x.module) for x in side] for side in (ours, theirs))
    blocks = difflib.SequenceMatcher(None, next(keys), next(keys), False).get_matching_blocks()
    return {a + n: theirs[b + n] for a, b, size in blocks for n in range(size)}


def _above_row(nodes: Sequence[FigurePart], y: float) -> float:
    """Returns a height just above the row of nodes at `y`, where only edges and frames pass."""
    end = bisect.bisect(nodes, y + 1, key=lambda part: part.box.centre[1])
    return min(x.box.y for x in nodes[:end] if x.box.bottom > y) - 1
