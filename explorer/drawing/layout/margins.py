"""The title above a figure and the legend below it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from explorer.drawing import font_metrics
from explorer.drawing.diagram.model import Legend
from explorer.drawing.layout.node_text import Line

EDGE = 8.0  # left blank all round
SWATCH = 22.0
_TITLE = 20.0
_ROW = 21.0
_APART = 14.0


@dataclass(frozen=True)
class LegendEntry:
    line: Line
    swatch: str | None
    x: float
    row: int

    @property
    def width(self) -> float:
        return self.line.width + (0 if self.swatch is None else SWATCH + 5)

    @property
    def y(self) -> float:
        return 12 + _ROW * self.row


class Margins:
    def __init__(self, title: str, legends: Sequence[Legend], width: float) -> None:
        lines = font_metrics.wrapped(title, width, _TITLE, True) if title else []
        self.title = [Line(line, _TITLE, True) for line in lines]
        self.top = len(lines) * _TITLE * 1.2 + 10 if lines else 0
        self.entries: list[LegendEntry] = []
        self._must_break = False  # the title has a row to itself unless all fits on one
        for legend in legends:
            for part in font_metrics.wrapped(legend.title, width, bold=True):
                self._add(Line(part, bold=True), None, width)
            needed = sum(font_metrics.width(x) + SWATCH + 5 + _APART for _, x in legend.entries)
            self._must_break = self.entries[-1].width + needed > width if self.entries else False
            for swatch, meaning in legend.entries:
                for number, part in enumerate(font_metrics.wrapped(meaning, width - SWATCH - 5)):
                    self._add(Line(part), None if number else swatch, width)
        self.bottom = self.entries[-1].y + font_metrics.LINE if self.entries else 0
        self.legend_width = max((entry.x + entry.width for entry in self.entries), default=0)
        self.width = max([self.legend_width, *(line.width for line in self.title)])

    def _add(self, line: Line, swatch: str | None, width: float) -> None:
        entry = LegendEntry(line, swatch, 0, 0)
        if self.entries:
            last = self.entries[-1]
            x = last.x + last.width + _APART
            fits, self._must_break = x + entry.width <= width and not self._must_break, False
            entry = LegendEntry(line, swatch, x if fits else 0, last.row + (not fits))
        self.entries.append(entry)
