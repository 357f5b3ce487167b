"""A finished picture of a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from explorer.drawing.diagram.parts import FigurePart
from explorer.drawing.formats.display_list import DisplayList
from explorer.drawing.formats.drawio import to_drawio
from explorer.drawing.formats.tikz import to_tikz
from explorer.pictures import SvgPicture


class FitWarning(UserWarning):
    """A figure has smaller text than its page asks for."""


class FigureEdge(NamedTuple):
    source: str  # the id of a node
    target: str
    shape: str


@dataclass(frozen=True, eq=False, repr=False)
class Figure(SvgPicture):
    """A picture of a graph. It shows itself in a notebook, and `save(path)` exports it."""

    FORMATS = (*SvgPicture.FORMATS, "dot", "tex", "pptx", "drawio")

    min_font: float  # in points
    nodes: Sequence[FigurePart]
    clusters: Sequence[FigurePart]
    edges: Sequence[FigureEdge]
    dot: str
    display_list: DisplayList
    redrawn: Callable[..., Figure] | None  # with some options changed
    advice: str = ""  # what to fold, if the text is smaller than the page asks for

    def to_dot(self) -> str:
        return self.dot

    def to_tikz(self) -> str:
        return to_tikz(self.display_list)

    def to_bytes(self, format: str, dpi: float = 200) -> bytes:
        if format == "pptx":
            from explorer.drawing.formats.powerpoint import to_pptx  # slow to import

            return to_pptx(self.display_list)
        if format == "drawio":
            return to_drawio(self.display_list)
        if format in ("dot", "tex"):
            return (self.dot if format == "dot" else self.to_tikz()).encode()
        return super().to_bytes(format, dpi)

    def __repr__(self) -> str:
        return (
            f"<Figure: {len(self.nodes)} nodes, {self.width:.0f}×{self.height:.0f} pt, "
            f"text of {self.min_font:.3g} pt or more>"
        )
