"""The snowflake and the flame that papers put on frozen and on trainable weights."""

import math

from explorer.drawing.formats.display_list import Pen, Stroke
from explorer.drawing.themes import Theme, luminance

_RADIUS = 6.0
_FLAME = (
    *((0.3, -6.8), (1.5, -3.8), (3.8, -1.2), (4.7, 1.8), (3.7, 4.7), (1.3, 6.2), (-1.3, 6.2)),
    *((-3.7, 4.7), (-4.7, 1.8), (-3.6, -2.2), (-2, -0.2), (-1.7, -3.8), (0.3, -6.8)),
)


def badge(kind: str, x: float, y: float, fill: str, theme: Theme) -> list[Stroke]:
    """Returns the strokes of a badge that is centred on a point, over a colour."""
    frozen, trainable = theme.badges if luminance(fill) > 0.18 else ("#bfe3ff", "#ffb454")
    if kind == "trainable":
        return [Stroke(tuple((x + dx, y + dy) for dx, dy in _FLAME), None, trainable)]

    def at(distance: float, degrees: float) -> tuple[float, float]:
        angle = math.radians(degrees)
        return x + distance * _RADIUS * math.sin(angle), y + distance * _RADIUS * math.cos(angle)

    arms = [(at(-1, angle), at(1, angle)) for angle in (0, 60, 120)]
    twigs = [(at(0.92, a - 21), at(0.55, a), at(0.92, a + 21)) for a in range(0, 360, 60)]
    return [Stroke(points, Pen(frozen, 0.9)) for points in (*arms, *twigs)]
