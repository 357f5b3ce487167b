"""A figure as plain shapes, in points from its top left corner. Each format writes these."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from explorer.drawing.diagram.model import Box
from explorer.drawing.layout.scene import Point


class Pen(NamedTuple):
    colour: str
    width: float
    dashes: tuple[float, ...] = ()


class TextRun(NamedTuple):
    """One line of text."""

    text: str
    size: float
    is_bold: bool
    colour: str
    width: float


@dataclass(frozen=True)
class Shape:
    """A rounded rectangle with text in its middle. With no fill and no pen, it is only text."""

    box: Box
    runs: tuple[TextRun, ...] = ()
    fill: str = ""
    pen: Pen | None = None
    radius: float = 0
    style: str = ""  # the name of a shared style, such as "norm"
    name: str = ""  # set on the one shape that stands for a node or a cluster
    is_centred: bool = True
    inset: float = 0  # at its right, which the text leaves free for badges


@dataclass(frozen=True)
class Stroke:
    points: tuple[Point, ...]
    pen: Pen | None
    fill: str = ""
    bend: float = 0  # the radius of its corners
    is_arrow: bool = False
    ends: tuple[str, str] = ("", "")  # the names of the shapes that it joins
    name: str = ""

    @property
    def corners(self) -> list[Point]:
        """The points, without repeats and without those in the middle of a straight line."""
        points = [(round(x, 2), round(y, 2)) for x, y in self.points]
        points = [point for point, _ in itertools.groupby(points)]
        triples = zip(points, points[1:], points[2:], strict=False)
        turns = [b for a, b, c in triples if not (a[0] == b[0] == c[0] or a[1] == b[1] == c[1])]
        return [points[0], *turns, points[-1]]


@dataclass(frozen=True)
class Layer:
    """The marks that make up one thing: a node, an edge, a cluster, the legend."""

    kind: str
    marks: list[Shape | Stroke] = field(default_factory=list)
    data: Mapping[str, str] = field(default_factory=dict)  # data attributes, for a viewer's links
    tip: str = ""


@dataclass(frozen=True)
class DisplayList:
    width: float
    height: float
    paper: str
    leading: float  # from one line of text to the next
    layers: list[Layer]  # the lowest first

    @property
    def marks(self) -> list[Shape | Stroke]:
        return [mark for layer in self.layers for mark in layer.marks]

    def moved(self, move: Callable[[Point], Point], scale: float, prefix: str) -> list[Layer]:
        """Returns the layers with points moved, lines and text scaled, and names prefixed."""

        def pen(old: Pen | None) -> Pen | None:
            return old and Pen(old.colour, old.width * scale, tuple(x * scale for x in old.dashes))

        def mark(old: Shape | Stroke) -> Shape | Stroke:
            old = replace(old, pen=pen(old.pen), name=old.name and prefix + old.name)
            if isinstance(old, Stroke):
                start, end = (name and prefix + name for name in old.ends)
                points = tuple(map(move, old.points))
                return replace(old, points=points, bend=old.bend * scale, ends=(start, end))
            runs = tuple(x._replace(size=x.size * scale, width=x.width * scale) for x in old.runs)
            box = moved_box(old.box, move) if old.pen else scaled_box(old.box, move, scale)
            return replace(
                old, box=box, runs=runs, radius=old.radius * scale, inset=old.inset * scale
            )

        def data(old: Mapping[str, str]) -> dict[str, str]:
            return {k: prefix + x if k in ("id", "from", "to") else x for k, x in old.items()}

        return [Layer(x.kind, list(map(mark, x.marks)), data(x.data), x.tip) for x in self.layers]


def moved_box(box: Box, move: Callable[[Point], Point]) -> Box:
    (x, y), (right, bottom) = move((box.x, box.y)), move((box.right, box.bottom))
    return Box(x, y, right - x, bottom - y)


def scaled_box(box: Box, move: Callable[[Point], Point], scale: float) -> Box:
    return Box(*move((box.x, box.y)), box.width * scale, box.height * scale)
