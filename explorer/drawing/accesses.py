"""Draws a kernel's tensors as grids, coloured by the workgroup or thread that touched each cell."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy

from explorer.drawing import font_metrics
from explorer.drawing.diagram.model import Box
from explorer.drawing.figure import Figure
from explorer.drawing.font_metrics import LARGE, LINE, SMALL
from explorer.drawing.formats.display_list import DisplayList, Layer, Pen, Shape, Stroke, TextRun
from explorer.drawing.formats.svg import to_svg
from explorer.drawing.themes import Theme, blended, ink_on
from explorer.language.simulator.findings import KernelProblem, id_of
from explorer.language.simulator.touches import Touches

_MARGIN, _GAP = 12, 26
_CELLS = (34, 28, 24, 20, 17, 14, 12, 10, 8, 7, 6, 5, 4)  # the sizes that are tried
_MOST_ROWS, _MOST_COLUMNS = 64, 128
_VECTOR_COLUMNS = 32  # a long vector is wrapped at a warp's width
_LEAST_LABEL = 9.0
_NOBODY, _ALONE, _SEVERAL, _PICKED, _KINDS = -1, 0, 1, 2, 3  # a cell's code is owner * 3 + kind


@dataclass(frozen=True, eq=False, repr=False)
class AccessFigure(Figure):
    FORMATS = tuple(x for x in Figure.FORMATS if x != "dot")

    title: str = ""

    def __repr__(self) -> str:
        return f"<Figure: {self.title}>"


class _TensorGrid:
    """A tensor as rows of cells, cut to a window if it is large."""

    def __init__(self, touches: Touches, picked: int | None, wrong: Sequence[int]) -> None:
        tensor, first, last = touches.tensor, touches.first, touches.last
        codes = numpy.where(last < 0, _NOBODY, first * _KINDS + (first != last))
        codes[touches.picked] = (picked or 0) * _KINDS + _PICKED
        is_vector = math.prod(tensor.shape[:-1]) == 1
        columns = min(tensor.length, _VECTOR_COLUMNS) if is_vector else tensor.shape[-1]
        if is_vector and tensor.length > _MOST_ROWS * _VECTOR_COLUMNS:
            columns = _MOST_COLUMNS
        whole = numpy.full((-(-tensor.length // columns), columns), _NOBODY - 1)
        whole.flat[: tensor.length] = codes
        interest = wrong[0] if wrong else (touches.picked if touches.picked.any() else last >= 0)
        focus = divmod(int(interest if wrong else numpy.argmax(interest)), columns)
        top, left = (
            0 if at < most // 2 else max(min(at - most // 8, size - most), 0)
            for at, size, most in zip(focus, whole.shape, (_MOST_ROWS, _MOST_COLUMNS), strict=True)
        )
        self.codes = whole[top : top + _MOST_ROWS, left : left + _MOST_COLUMNS]
        self.rows, self.columns = self.codes.shape
        cells = ((n // columns - top, n % columns - left) for n in wrong)
        self.wrong = [(i, j) for i, j in cells if 0 <= i < self.rows and 0 <= j < self.columns]
        self.slab = tensor.shape[-2] if len(tensor.shape) > 2 and not is_vector else 0
        self.top = top
        self.heading = f"{tensor.name}: {'writes' if touches.is_write else 'reads'}"
        notes = ["×".join(map(str, tensor.shape)) or "scalar"]
        notes += ["shared"] * (tensor.space == "shared")
        notes += [f"{columns} to a row"] * (is_vector and len(whole) > 1)
        notes += [f"rows {top}–{top + self.rows - 1}"] * (self.rows < len(whole))
        notes += [f"columns {left}–{left + self.columns - 1}"] * (self.columns < columns)
        self.note = ", ".join(notes)

    def size(self, cell: float) -> tuple[float, float]:
        words = font_metrics.width(self.heading, SMALL, True), font_metrics.width(self.note)
        return max(self.columns * cell, *words), self.rows * cell + 2 * LINE + 4


def _rectangles(codes: numpy.ndarray) -> Iterator[tuple[int, Box]]:
    """Yields rectangles of equal codes, in cells, that cover the grid."""
    growing: dict[tuple[int, int, int], int] = {}
    for top, row in enumerate([*codes.tolist(), []]):
        runs, left = {}, 0
        for code, run in itertools.groupby(row):
            key = code, left, (left := left + len(list(run)))
            runs[key] = growing.pop(key, top)
        for (code, left, right), start in growing.items():
            yield code, Box(left, start, right - left, top - start)
        growing = runs


def _arranged(sizes: Sequence[tuple[float, float]], width: float) -> list[Box]:
    """Places the grids from left to right, in as many rows as they need."""
    boxes: list[Box] = []
    for size in sizes:
        x, y = (boxes[-1].right + _GAP, boxes[-1].y) if boxes else (0, 0)
        if boxes and x + size[0] > width:
            x, y = 0, max(box.bottom for box in boxes) + _GAP / 2
        boxes.append(Box(x, y, *size))
    return boxes


@dataclass
class AccessPainter:
    theme: Theme
    noun: str  # "workgroup" or "thread"
    counts: Sequence[int]  # of those, along each axis
    picked: int | None

    def figure(
        self, title: str, touches: Sequence[Touches], problems: Sequence[KernelProblem],
        width: float, height: float,
    ) -> AccessFigure:  # fmt: skip
        grids = [
            _TensorGrid(x, self.picked, _wrong_addresses(x, problems))
            for x in touches
            if x.tensor.length
        ]
        room, top = width - 2 * _MARGIN, _MARGIN + LINE + 10
        for cell in _CELLS:
            boxes = _arranged([x.size(cell) for x in grids], room)
            if all(x.right <= room and x.bottom <= height - top - 3 * LINE for x in boxes):
                break
        layers = [Layer("title", [self._text(title, _MARGIN, _MARGIN, LARGE, is_bold=True)])]
        for grid, box in zip(grids, boxes, strict=True):
            layers += self._grid(grid, _MARGIN + box.x, top + box.y, cell)
        bottom = top + max((x.bottom for x in boxes), default=0) + 14
        layers.append(Layer("legend", list(self._legend(grids, bottom, room))))
        shapes = [x.box for layer in layers for x in layer.marks if isinstance(x, Shape)]
        size = max(x.right for x in shapes) + _MARGIN, max(x.bottom for x in shapes) + _MARGIN
        drawn = DisplayList(*size, self.theme.paper, LINE, layers)
        least = min(run.size for x in drawn.marks if isinstance(x, Shape) for run in x.runs)
        return AccessFigure(to_svg(drawn), *size, least, (), (), (), "", drawn, None, title=title)

    def _text(
        self, text: str, x: float, y: float, size: float = SMALL, is_bold: bool = False
    ) -> Shape:
        text, colour = font_metrics.clean(text), self.theme.ink if is_bold else self.theme.muted
        run = TextRun(text, size, is_bold, colour, font_metrics.width(text, size, is_bold))
        return Shape(Box(x, y, run.width, LINE), (run,), is_centred=False)

    def _fill(self, code: int) -> str:
        theme, (owner, kind) = self.theme, divmod(code, _KINDS)
        if code == _NOBODY:
            return theme.paper
        if self.picked is not None:
            return theme.accent if kind == _PICKED else blended(theme.line, theme.paper, 0.22)
        if self.noun == "thread":  # a ramp, since their order is what a pattern shows in
            if kind == _SEVERAL:
                return (
                    theme.frames[0] if theme.categories[0] == theme.paper else theme.categories[0]
                )
            step, share = divmod(2.999 * owner / max(math.prod(self.counts) - 1, 1) + 1, 1)
            return blended(theme.ramp[int(step) + 1], theme.ramp[int(step)], share)
        # Five colours, so that a stride of a power of two does not repeat one.
        row, column = divmod(owner, self.counts[0])
        colours = [x for x in theme.categories if x != theme.paper]
        colour = colours[(column + 2 * row) % 5]
        return blended(colour, theme.paper, 0.55) if kind == _SEVERAL else colour

    def _grid(self, grid: _TensorGrid, x: float, y: float, cell: float) -> Iterator[Layer]:
        captions = self._text(grid.heading, x, y, is_bold=True), self._text(grid.note, x, y + LINE)
        yield Layer("caption", list(captions))
        y, theme = y + 2 * LINE + 4, self.theme

        def placed(box: Box) -> Box:
            return Box(x + box.x * cell, y + box.y * cell, box.width * cell, box.height * cell)

        def line(i: float, j: float, k: float, m: float, pen: Pen) -> Stroke:
            return Stroke(((x + j * cell, y + i * cell), (x + m * cell, y + k * cell)), pen)

        edge = Pen(theme.frame_line, min(0.7 * theme.stroke, cell / 16))
        regions: dict[int, list[Shape | Stroke]] = {}
        for code, box in _rectangles(grid.codes):
            if code >= _NOBODY:
                fill, area = self._fill(code), placed(box)
                faint = Pen(blended(ink_on(fill), fill, 0.13), min(0.5, cell / 20))
                marks = regions.setdefault(code, [])
                marks.append(Shape(area, (), fill, faint if code == _NOBODY else edge))
                rows = range(int(box.y) + 1, int(box.bottom))
                columns = range(int(box.x) + 1, int(box.right))
                marks += (line(i, box.x, i, box.right, faint) for i in rows)
                marks += (line(box.y, j, box.bottom, j, faint) for j in columns)
                if label := self._label(code, area, fill):
                    marks.append(Shape(area, label))
        for code, marks in sorted(regions.items()):
            owner, kind = divmod(code, _KINDS)
            tip = f"{self.noun} {id_of(owner, self.counts)}" if code >= 0 else ""
            tip += " and others" * (kind == _SEVERAL and code >= 0)
            yield Layer("cells", marks, {self.noun: str(owner)} if code >= 0 else {}, tip)
        slabs = [
            i for i in range(1, grid.rows) if grid.slab > 1 and (grid.top + i) % grid.slab == 0
        ]
        rule = Pen(theme.line, 1.4 * theme.stroke)
        yield Layer("slabs", [line(i, 0, i, grid.columns, rule) for i in slabs])
        yield Layer("problems", [self._ring(placed(Box(j, i, 1, 1))) for i, j in grid.wrong])

    def _ring(self, box: Box) -> Shape:
        grown = Box(box.x - 3, box.y - 3, box.width + 6, box.height + 6)
        return Shape(grown, pen=Pen(self.theme.ink, 2.5), radius=grown.width / 2)

    def _label(self, code: int, box: Box, fill: str) -> tuple[TextRun, ...]:
        owner, kind = divmod(code, _KINDS)
        if code == _NOBODY or self.picked is not None:
            return ()
        text = str(id_of(owner, self.counts)).strip("()").replace(" ", "") + "+" * kind
        # All labels of one cell size appear or not together, as the longest does.
        longest = str(id_of(math.prod(self.counts) - 1, self.counts)).strip("()").replace(" ", "")
        width = font_metrics.width(longest + "+" * kind, 1)
        size = min(SMALL, box.height - 2, (box.width - 3) / width)
        run = TextRun(text, size, False, ink_on(fill), size * font_metrics.width(text, 1))
        return (run,) if size >= _LEAST_LABEL else ()

    def _legend(self, grids: Sequence[_TensorGrid], y: float, room: float) -> Iterator[Shape]:
        codes = {int(code) for x in grids for code in numpy.unique(x.codes) if code >= 0}
        kinds = {code % _KINDS for code in codes}
        if self.picked is None:
            ends = dict.fromkeys((0, math.prod(self.counts) - 1))
            names = {n * _KINDS: f"thread {id_of(n, self.counts)}" for n in ends}
            if len(names) > 1:
                names[0], names[max(names)] = f"from {names[0]}", f"to {names[max(names)]}"
            names = names if self.noun == "thread" else {_ALONE: "each workgroup has a colour"}
            names[_SEVERAL] = (
                "several threads" if self.noun == "thread" else "paler: others too (+)"
            )
            entries = [(self._fill(x), text) for x, text in names.items() if x % _KINDS in kinds]
        else:
            entries = [(self._fill(_PICKED), f"thread {id_of(self.picked, self.counts)}")]
            entries += [(self._fill(_ALONE), "the rest of its workgroup")] * bool(kinds - {_PICKED})
        entries += [(self.theme.paper, "untouched")] * any(
            (x.codes == _NOBODY).any() for x in grids
        )
        entries += [("", "a problem")] * any(x.wrong for x in grids)
        sizes = [(18 + font_metrics.width(text), 6.0) for _, text in entries]
        for (fill, text), box in zip(entries, _arranged(sizes, room), strict=True):
            swatch, pen = (
                Box(_MARGIN + box.x, y + box.y + 2, 12, 12),
                Pen(self.theme.frame_line, 0.7),
            )
            small = Box(swatch.x + 3, swatch.y + 3, 6, 6)
            yield Shape(swatch, (), fill, pen) if fill else self._ring(small)
            yield self._text(text, swatch.right + 6, y + box.y)


def _wrong_addresses(touches: Touches, problems: Sequence[KernelProblem]) -> list[int]:
    name, shape = touches.tensor.name, touches.tensor.shape
    elements = (x.element for x in problems if x.tensor == name and x.element is not None)
    return [int(numpy.ravel_multi_index(x, shape)) if shape else 0 for x in elements]
