"""Writes SVG elements. Only plain shapes and text are used, which every program draws alike."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from xml.sax.saxutils import escape

from explorer.drawing import font_metrics
from explorer.drawing.layout.node_text import Line
from explorer.drawing.layout.scene import Point
from explorer.drawing.structure.diagram import Box

_BEND = 6.0
_HEAD_LENGTH, _HEAD_WIDTH = 7.5, 6.5


def number(value: float) -> str:
    return f"{round(value, 2) + 0:.2f}".rstrip("0").rstrip(".")


def attributes(**named: object) -> str:
    """Floats are rounded, None is left out, and underscores become hyphens."""
    written = (
        (name.strip("_").replace("_", "-"), number(x) if isinstance(x, float) else str(x))
        for name, x in named.items()
        if x is not None
    )
    return "".join(
        f' {name}="{escape(font_metrics.clean(x), {chr(34): "&quot;"})}"' for name, x in written
    )


class Canvas:
    """Takes layout units and writes points, so that the file states each true font size."""

    def __init__(self, scale: float) -> None:
        self.scale = scale
        self.origin: Point = (0, 0)
        self.lines: list[str] = []

    def at(self, x: float, y: float) -> Point:
        return (x + self.origin[0]) * self.scale, (y + self.origin[1]) * self.scale

    def box(self, box: Box) -> Box:
        return Box(*self.at(box.x, box.y), box.width * self.scale, box.height * self.scale)

    def add(self, tag: str, **named: object) -> None:
        self.lines.append(f"<{tag}{attributes(**named)}/>")

    @contextlib.contextmanager
    def group(self, tip: str = "", **named: object) -> Iterator[None]:
        self.lines.append(f"<g{attributes(**named)}>")
        if tip:
            safe = "\n".join(font_metrics.clean(line) for line in tip.split("\n"))
            self.lines.append(f"<title>{escape(safe)}</title>")
        yield
        self.lines.append("</g>")

    def pen(self, colour: str, width: float, is_dashed: bool = False) -> dict[str, object]:
        dashes = f"{number(5 * self.scale)} {number(3 * self.scale)}" if is_dashed else None
        return {"stroke": colour, "stroke_width": width * self.scale, "stroke_dasharray": dashes}

    def rectangle(self, box: Box, radius: float, **named: object) -> None:
        self.add("rect", **named, **self.box(box)._asdict(), rx=radius * self.scale)

    def write(
        self, line: Line, x: float, top: float, colour: str, is_centred: bool = False
    ) -> None:
        x, y = self.at(x, top + font_metrics.LINE / 2 + line.size * 0.35)
        style = attributes(
            x=x,
            y=y,
            font_size=math.ceil(round(line.size * self.scale * 100, 4)) / 100,
            font_weight="bold" if line.bold else None,
            font_family=font_metrics.WIDE_FONTS if font_metrics.is_wide(line.text) else None,
            text_anchor="middle" if is_centred else None,
            fill=colour,
        )
        self.lines.append(f"<text{style}>{escape(font_metrics.clean(line.text))}</text>")

    def path(self, points: Sequence[Point], bend: float = _BEND) -> str:
        """Through the points, with rounded corners."""
        commands = [f"M{self._pair(points[0])}"]
        for before, corner, after in zip(points, points[1:], points[2:], strict=False):
            radius = min(bend, math.dist(before, corner) / 2, math.dist(corner, after) / 2)
            start, end = _towards(corner, before, radius), _towards(corner, after, radius)
            commands.append(f"L{self._pair(start)}Q{self._pair(corner)} {self._pair(end)}")
        return "".join([*commands, f"L{self._pair(points[-1])}"])

    def arrow(self, route: Sequence[Point], colour: str, width: float) -> None:
        points = [point for point, _ in itertools.groupby(route)]
        tip, grown = points[-1], max(1, width / 1.5)
        base = _towards(tip, points[-2], _HEAD_LENGTH * grown)
        ratio = _HEAD_WIDTH / _HEAD_LENGTH / 2
        dx, dy = (tip[1] - base[1]) * ratio, (base[0] - tip[0]) * ratio
        corners = (tip, (base[0] + dx, base[1] + dy), (base[0] - dx, base[1] - dy))
        shaft = self.path([*points[:-1], _towards(tip, points[-2], 2)])
        self.add("path", d=shaft, fill="none", **self.pen(colour, width))
        self.add("polygon", points=" ".join(map(self._pair, corners)), fill=colour)

    def _pair(self, point: Point) -> str:
        return ",".join(map(number, self.at(*point)))


def _towards(start: Point, end: Point, distance: float) -> Point:
    share = distance / (math.dist(start, end) or 1)
    return start[0] + (end[0] - start[0]) * share, start[1] + (end[1] - start[1]) * share
