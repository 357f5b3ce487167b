"""A finished picture of a graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from explorer.drawing.structure.parts import FigurePart
from explorer.pictures import SvgPicture


@dataclass(frozen=True, eq=False, repr=False)
class Figure(SvgPicture):
    """A picture of a graph. It shows itself in a notebook, and `save(path)` exports it."""

    FORMATS = (*SvgPicture.FORMATS, "dot")

    min_font: float  # in points
    nodes: Sequence[FigurePart]
    clusters: Sequence[FigurePart]
    dot: str
    advice: str = ""  # what to fold, if the text is smaller than the page asks for

    def to_dot(self) -> str:
        return self.dot

    def to_bytes(self, format: str, dpi: float = 200) -> bytes:
        return self.dot.encode() if format == "dot" else super().to_bytes(format, dpi)

    def __repr__(self) -> str:
        return (
            f"<Figure: {len(self.nodes)} nodes, {self.width:.0f}×{self.height:.0f} pt, "
            f"text of {self.min_font:.3g} pt or more>"
        )
