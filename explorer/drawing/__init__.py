"""Graph to figure.

`steps` hides the plumbing, `outline` nests and folds, `detail` opens modules, `sketch` words the
nodes, `ribbon` lays them out with Graphviz, `fit` wraps and scales, and `svg` draws.
"""

from explorer.drawing.compose import FitWarning, draw
from explorer.drawing.figure import Figure
from explorer.drawing.overlay.measurements import OVERLAYS
from explorer.drawing.overlay.painting import Overlay
from explorer.drawing.structure.steps import Subject
from explorer.drawing.themes import THEMES

__all__ = ["OVERLAYS", "THEMES", "Figure", "FitWarning", "Overlay", "Subject", "draw"]
