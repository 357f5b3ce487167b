"""Two charts as SVG: a roofline, and the lifetimes of buffers."""

from __future__ import annotations

import html
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from explorer.analysis.tables import amount
from explorer.errors import ExplorerError
from explorer.files import write_whole
from explorer.graph.text import printable

_WIDTH, _HEIGHT = 720, 420
_LEFT, _RIGHT, _TOP, _BOTTOM = 78, 700, 44, 364
_INK, _GRID, _BLUE, _ORANGE = "#1f2328", "#e3e6ea", "#0072b2", "#d55e00"
_FONT_SIZE, _LETTER, _LINE = 13, 7, 17
_LABELLED = 6


@dataclass(frozen=True, repr=False)
class Plot:
    title: str
    svg: str

    def save(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() != ".svg":
            raise ExplorerError(
                f"A plot is saved as SVG. Give a path that ends in .svg, not {path}."
            )
        write_whole(path, self.svg.encode())

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        return f"<Plot: {self.title}>"


class Point(NamedTuple):
    label: str
    flops: int
    bytes: int
    seconds: float
    is_matmul: bool


def roofline(title: str, points: Sequence[Point], peak: float, bandwidth: float) -> Plot:
    """`peak` is in FLOP/s and `bandwidth` in bytes a second."""
    ridge = peak / bandwidth
    xs, x = _log_axis([ridge / 4, ridge * 4, *(p.flops / p.bytes for p in points)], _LEFT, _RIGHT)
    ys, y = _log_axis([peak * 1.6, peak / 9, *(p.flops / p.seconds for p in points)], _BOTTOM, _TOP)
    start = max(xs[0], ys[0] / bandwidth)
    roof = [(x(start), y(start * bandwidth)), (x(ridge), y(peak)), (_RIGHT, y(peak))]
    slope = math.degrees(math.atan2(roof[1][1] - roof[0][1], roof[1][0] - roof[0][0]))
    parts = [
        *_grid([(x(v), f"{v:g}") for v in xs], [(y(v), amount(v)) for v in ys]),
        f'<polyline points="{" ".join(f"{a:.1f},{b:.1f}" for a, b in roof)}" fill="none" '
        f'stroke="{_INK}" stroke-width="2"/>',
        _text(_RIGHT - 4, y(peak) - 14, amount(peak, "FLOP/s"), "end"),
        _text(*roof[0], amount(bandwidth, "B/s"), "start", slope, 'dx="14" dy="-6"'),
    ]
    slowest = sorted(points, key=lambda point: -point.seconds)
    # Stretches of x, each at one y, that a label must keep clear of: first, the roof and its label.
    steps = (start * (ridge / start) ** (n / 40) for n in range(40))
    labels = [(x(v), x(v), y(v * bandwidth)) for v in steps]
    labels += [(x(ridge), _RIGHT, y(peak)), (_RIGHT - 100, _RIGHT, y(peak) - 18)]
    for point in slowest:
        a, b = x(point.flops / point.bytes), y(point.flops / point.seconds)
        radius = 3 + 8 * math.sqrt(point.seconds / slowest[0].seconds)
        hint = f"{point.label}: {amount(point.seconds, 's')}"
        parts.append(_marker(a, b, radius, point.is_matmul, hint))
    places = [(x(p.flops / p.bytes), y(p.flops / p.seconds)) for p in slowest]
    for point, (a, b) in zip(slowest[:_LABELLED], places, strict=False):
        label = point.label if len(point.label) <= 32 else f"…{point.label[-31:]}"
        width = _LETTER * len(label)
        below = min(max(a - width / 2, _LEFT + 1), _RIGHT - width - 1)
        beside = ((a + 14, b), (below, b + 22), (a - 14 - width, b), (below, b - 22))
        for left, middle in (*beside, (a + 14, b + 16)):  # the last clears a sloping roof
            taken = [*labels, *((c - 8, c + 8, d) for c, d in places)]
            is_free = all(
                left > end or left + width < begin or abs(middle - d) > 14
                for begin, end, d in taken
            )
            if is_free and _LEFT < left < _RIGHT - width:
                labels.append((left, left + width, middle))
                parts.append(_text(left + width / 2, middle + 4, label))
                break
    for row, label in enumerate(("matmul or convolution", "other")):
        parts.append(_marker(_RIGHT - 168, _BOTTOM - 36 + 20 * row, 5, row == 0, label))
        parts.append(_text(_RIGHT - 156, _BOTTOM - 32 + 20 * row, label, "start"))
    parts.append(_text(_RIGHT - 174, _BOTTOM - 52, "Size shows time", "start"))
    return _plot(title, "Arithmetic intensity (FLOPs per byte)", "FLOP/s", parts)


def lifetimes(bars: Sequence[tuple[int, int, int, Sequence[str]]]) -> Plot:
    """Each bar is a buffer: its first and last dispatch, its bytes and lines of text."""
    placed: list[tuple[int, int, int, int, Sequence[str]]] = []
    for first, last, size, label in sorted(bars, key=lambda bar: -bar[2]):
        offset = 0
        for low, high in sorted((p[2], p[3]) for p in placed if p[0] <= last and first <= p[1]):
            offset = max(offset, high) if offset + size > low else offset
        placed.append((first, last, offset, offset + size, label))
    count, top = max(p[1] for p in placed) + 1, max(p[3] for p in placed)
    across, up = (_RIGHT - _LEFT) / count, (_BOTTOM - _TOP) / top
    parts = _grid(
        [(_LEFT + (n + 0.5) * across, str(n)) for n in range(0, count, math.ceil(count / 14))],
        [(_BOTTOM - top * up * n / 4, amount(top * n / 4, "B")) for n in range(5)],
    )
    for first, last, low, high, label in placed:
        left, upper = _LEFT + first * across, _BOTTOM - high * up
        width, height = (last - first + 1) * across, max((high - low) * up, 1)
        parts.append(
            f'<rect x="{left:.1f}" y="{upper:.1f}" width="{width:.1f}" height="{height:.1f}" '
            f'fill="{_BLUE}" fill-opacity=".3" stroke="{_BLUE}">'
            f"<title>{_escaped(', '.join(label))}</title></rect>"
        )
        lines = [line for line in label if _LETTER * len(line) < width][: int(height // _LINE)]
        middle = upper + (height - _LINE * len(lines)) / 2 + _FONT_SIZE
        parts += [_text(left + width / 2, middle + _LINE * n, x) for n, x in enumerate(lines)]
    return _plot("Temporary buffers, packed largest first", "Dispatch", "", parts)


def _log_axis(
    values: Sequence[float], start: float, end: float
) -> tuple[list[float], Callable[[float], float]]:
    low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
    ticks = [10.0**power for power in range(low, high + 1)]
    return ticks, lambda value: start + (end - start) * (math.log10(value) - low) / (high - low)


def _grid(across: Sequence[tuple[float, str]], up: Sequence[tuple[float, str]]) -> list[str]:
    lines = [f"M{x:.1f} {_TOP}V{_BOTTOM}" for x, _ in across]
    lines += [f"M{_LEFT} {y:.1f}H{_RIGHT}" for y, _ in up]
    return [
        f'<path d="{"".join(lines)}" stroke="{_GRID}" fill="none"/>',
        *(_text(x, _BOTTOM + 19, label) for x, label in across),
        *(_text(_LEFT - 8, y + 4, label, "end") for y, label in up),
    ]


def _marker(x: float, y: float, radius: float, is_round: bool, hint: str) -> str:
    colour, side = _BLUE if is_round else _ORANGE, radius * 1.7
    return (
        f'<rect x="{x - side / 2:.1f}" y="{y - side / 2:.1f}" width="{side:.1f}" '
        f'height="{side:.1f}" rx="{side / 2 * is_round:.1f}" fill="{colour}" fill-opacity=".5" '
        f'stroke="{colour}"><title>{_escaped(hint)}</title></rect>'
    )


def _text(
    x: float, y: float, text: str, anchor: str = "middle", angle: float = 0, more: str = ""
) -> str:
    place = f'transform="translate({x:.1f} {y:.1f}) rotate({angle:.1f})"'
    return f'<text {place} text-anchor="{anchor}" {more}>{_escaped(text)}</text>'


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _plot(title: str, across: str, up: str, parts: Sequence[str]) -> Plot:
    frame = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="Helvetica, Arial, sans-serif" '
        f'font-size="{_FONT_SIZE}" fill="{_INK}">',
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
        _text(_LEFT, 26, title, "start", more='font-size="15" font-weight="bold"'),
        _text((_LEFT + _RIGHT) / 2, _HEIGHT - 14, across),
        _text(20, (_TOP + _BOTTOM) / 2, up, angle=-90),
    ]
    return Plot(title, "\n".join([*frame, *parts, "</svg>"]))
