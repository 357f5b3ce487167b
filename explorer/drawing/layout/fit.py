"""Finds the direction, the cuts and the scale at which a diagram suits its page best."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from explorer.drawing import font_metrics
from explorer.drawing.diagram.model import Diagram
from explorer.drawing.layout import margins
from explorer.drawing.layout.arranging import Arranger
from explorer.drawing.layout.graphviz import Graphviz
from explorer.drawing.layout.scene import Arrangement
from explorer.drawing.options import DrawOptions, Page

_NATURAL_FONT = 10.5  # 14 px, a notebook's own text
_NODE_AREA = 4500  # a lower bound for a node with its edges
_SCALES = 7  # font sizes that are tried, from the page's minimum to its maximum
_LONG = 800  # a strip with no page is wrapped from this length on


@dataclass(frozen=True)
class Layout:
    arrangement: Arrangement
    direction: str
    scale: float  # points for each layout unit
    merit: float  # higher is better


class Fitter:
    def __init__(self, options: DrawOptions, graphviz: Graphviz) -> None:
        self._options, self.page = options, options.page
        self._arranger = functools.cache(
            lambda diagram, is_terse: Arranger(diagram, is_terse, options.wrap, graphviz)
        )

    def penalty(self, diagram: Diagram, is_terse: bool) -> float:
        """Returns the lowest penalty of any layout on the page, or infinity if none fits."""
        page = self.page
        assert page
        scale = page.min_font / font_metrics.SMALL
        if len(diagram.nodes) * _NODE_AREA > page.width * page.height / scale**2:
            return math.inf
        least = math.inf
        for layout in self._at(diagram, is_terse, page, scale):
            if (least := min(least, layout.arrangement.penalty)) == 0:
                break
        return least

    def best(self, diagram: Diagram, is_terse: bool) -> Layout:
        """Returns the best layout. If none fits, its text is smaller than the page asks for."""
        if (page := self.page) is None:
            return max(self._natural(diagram, is_terse), key=lambda layout: layout.merit)
        least, ratio = page.min_font / font_metrics.SMALL, page.max_font / page.min_font
        scales = [least * ratio ** (step / (_SCALES - 1)) for step in range(_SCALES)]
        while not (found := [x for s in scales for x in self._at(diagram, is_terse, page, s)]):
            scales = [min(scales) * 0.9]
        return max(found, key=lambda layout: layout.merit)

    def _at(self, diagram: Diagram, is_terse: bool, page: Page, scale: float) -> Iterator[Layout]:
        width = page.width / scale - 2 * margins.EDGE
        taken = margins.Margins(self._options.title, diagram.legends, width)
        height = page.height / scale - 2 * margins.EDGE - taken.top - taken.bottom
        asked, usual = self._options.direction, ["down", "right"][: 1 + (page.width > page.height)]
        for direction in () if taken.width > width else [asked] if asked else usual:
            length = width if direction == "right" else height
            for found in self._arranger(diagram, is_terse).within(length, direction):
                across, along = found.width / width, found.height / height
                if max(across, along) <= 1:
                    filled = min(across, along) if page.is_exact else across / 4
                    suits_page = (direction == "right") == (page.width >= 2 * page.height)
                    merit = math.log(scale) + 0.35 * filled - 0.25 * found.penalty
                    yield Layout(found, direction, scale, merit + (0.15 if suits_page else 0))

    def _natural(self, diagram: Diagram, is_terse: bool) -> Iterator[Layout]:
        """Yields layouts for no page. A long strip is also wrapped, towards a screen's shape."""
        options, arranger = self._options, self._arranger(diagram, is_terse)
        font = options.min_font or _NATURAL_FONT * (1.5 if options.theme == "projector" else 1)
        direction = options.direction or "down"
        found = list(arranger.within(math.inf, direction))
        if options.wrap and max(found[0].width, found[0].height) > _LONG:
            longest = max(700, math.sqrt(found[0].width * found[0].height * 0.7))
            found += (x for n in (1, 1.2, 1.5) for x in arranger.within(longest * n, direction))
        for each in found:
            merit = -math.log(max(each.width / 1000, each.height / 750, 1))
            merit -= 0.25 * math.log1p(each.penalty)
            yield Layout(each, direction, font / font_metrics.SMALL, merit)


def advice(diagram: Diagram, page: Page, font: float) -> str:
    """Returns advice on what to fold, for a diagram that is too large for its page."""
    sizes = collections.Counter(x.key for node in diagram.nodes for x in node.clusters if x.key)
    largest = [key for key, size in sizes.most_common() if size < 0.8 * len(diagram.nodes)]
    outermost = [x for x in largest if not any(x.startswith(f"{y}.") for y in largest)]
    keys = outermost[:3] or [*sizes][:1]
    modules = collections.Counter(node.module for node in diagram.nodes if node.key and node.module)
    remedies = []
    if keys:
        remedies += [f"fold its largest parts with collapse={keys!r}", "lower depth="]
    if part := next(iter([*keys, *modules]), ""):
        remedies.append(f"draw one part with focus={part.rpartition(':')[2]!r}")
    else:
        remedies.append("put its ops in submodules, which can be folded")
    return (
        f"On {page.name}, the {len(diagram.nodes)} nodes have text of {font:.1f} pt, "
        f"not {page.min_font:g}. You can {', '.join(remedies)}, or choose a larger fit=."
    )
