"""Graph to figure: `structure/` decides what is shown, `overlay/` paints measurements on it,
`layout/` decides where it goes, and `formats/` writes it."""

from explorer.drawing.compose import draw
from explorer.drawing.figure import Figure, FitWarning
from explorer.drawing.overlay.measurements import OVERLAYS
from explorer.drawing.overlay.painting import Overlay
from explorer.drawing.structure.vertices import AnnotatedGraph
from explorer.drawing.themes import THEMES

__all__ = ["OVERLAYS", "THEMES", "AnnotatedGraph", "Figure", "FitWarning", "Overlay", "draw"]
