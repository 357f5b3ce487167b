"""Draws a graph as a figure, in five steps.

`structure/` turns ops into *vertices*, without *plumbing* (views, casts, constants and masks),
nests them in an *outline* of module *groups*, and *folds* repeated blocks into one copy.

`diagram/` picks a level of *detail*, which opens some groups as *clusters* (frames) and draws the
others as single nodes. It applies the edits of the *author*: the user who passes `labels=`.

`overlay/` paints measurements on the diagram.

`layout/` is a layered (Sugiyama) layout. It puts nodes in *ranks*, and cuts a long run of ranks
into *strips*. A *callout* opens a group beside the main path, a *stub* is a pair of labels in place
of a long edge, and a *sign* is a round + or × node. The result is a *scene*.

`formats/` renders the scene as a display list, and writes that as SVG, TikZ and so on.
"""

from explorer.drawing.compose import draw
from explorer.drawing.figure import Figure, FitWarning
from explorer.drawing.overlay.measurements import OVERLAYS
from explorer.drawing.overlay.painting import Overlay
from explorer.drawing.structure.vertices import AnnotatedGraph
from explorer.drawing.themes import THEMES

__all__ = ["OVERLAYS", "THEMES", "AnnotatedGraph", "Figure", "FitWarning", "Overlay", "draw"]
