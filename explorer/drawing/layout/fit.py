"""Finds the direction, the cuts and the scale at which a diagram suits its page best."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator
from dataclasses import dataclass

from explorer.drawing import font_metrics
from explorer.drawing.layout import margins
from explorer.drawing.layout.graphviz import Graphviz
from explorer.drawing.layout.layered import lay_out
from explorer.drawing.layout.ranks import rank
from explorer.drawing.layout.scene import Placer, Scene
from explorer.drawing.layout.wrapping import Measures, Wrap
from explorer.drawing.options import DrawOptions, Page
from explorer.drawing.structure.diagram import Diagram

_NATURAL_FONT = 10.5  # 14 px, a notebook's own text
_NODE_AREA = 5500  # less than any node takes, with its edges
_SCALES = 7
_WIDEST_GUTTER = 36


@dataclass(frozen=True)
class Layout:
    measures: Measures
    wrap: Wrap
    scale: float  # points for each layout unit
    merit: float = 0


class Fitter:
    def __init__(self, options: DrawOptions, graphviz: Graphviz) -> None:
        self._options, self._graphviz, self.page = options, graphviz, options.page

    def penalty(self, diagram: Diagram, is_terse: bool) -> float:
        """How much the page's edges cut through the diagram: infinite if it does not fit."""
        page = self.page
        assert page
        scale = page.least_font / font_metrics.SMALL
        if len(diagram.nodes) * _NODE_AREA > page.width * page.height / scale**2:
            return math.inf
        least = math.inf
        for measures in self._variants(diagram, is_terse):
            if layout := self._at(measures, page, scale):
                least = min(least, layout.wrap.penalty - len(layout.wrap.strips) + 1)
            if least == 0:
                break
        return least

    def best(self, diagram: Diagram, is_terse: bool) -> Layout:
        """If the diagram does not fit, its text is smaller than the page asks."""
        variants = self._variants(diagram, is_terse)
        if (page := self.page) is None:
            return self._natural(variants)
        least, ratio = page.least_font / font_metrics.SMALL, page.greatest_font / page.least_font
        scales = [least * ratio ** (step / (_SCALES - 1)) for step in range(_SCALES)]
        candidates = list(variants)
        while True:
            layouts = [x for m in candidates for scale in scales if (x := self._at(m, page, scale))]
            if layouts:
                return max(layouts, key=lambda layout: layout.merit)
            scales = [min(scales) * 0.9]

    def _variants(self, diagram: Diagram, is_terse: bool) -> Iterator[Measures]:
        rankings = [rank(diagram, False)]
        if self._options.wrap:
            tight = rank(diagram, True)
            rankings += [tight] if tight.stubs != rankings[0].stubs else []
        asked = self._options.direction
        for direction in [asked] if asked else ["down", "right"] if self.page else ["down"]:
            for ranking in rankings:
                yield Measures(
                    lay_out(diagram, ranking, direction == "down", is_terse, self._graphviz)
                )

    def _room(self, diagram: Diagram, page: Page, scale: float) -> tuple[float, float]:
        width = page.width / scale - 2 * margins.EDGE
        taken = margins.Margins(self._options.title, diagram.legend, width)
        if taken.width > width:
            return 0, 0
        return width, page.height / scale - 2 * margins.EDGE - taken.top - taken.bottom

    def _at(self, measures: Measures, page: Page, scale: float) -> Layout | None:
        layered = measures.layered
        breadth, length = layered.turned(*self._room(layered.diagram, page, scale))
        wraps = [measures.whole()]
        if self._options.wrap and wraps[0].length > length:
            wraps = [x for thrift in (0.3, 3, 50) if (x := measures.wrap(length, thrift))]
        wrap = next((x for x in wraps if x.breadth <= breadth and x.length <= length), None)
        if wrap is None:
            return None
        across, along = wrap.breadth / breadth, wrap.length / length
        filled = min(across, along) if page.is_exact else layered.turned(across, along)[0] / 4
        suits_page = layered.is_down == (page.width < 2 * page.height)
        merit = math.log(scale) + 0.35 * filled - 0.06 * wrap.penalty + 0.15 * suits_page
        return Layout(measures, wrap, scale, merit - 0.05 * len(layered.ranking.stubs))

    def _natural(self, variants: Iterator[Measures]) -> Layout:
        """With no page, a long strip is wrapped if that brings it nearer the shape of a screen."""
        font = self._options.min_font or _NATURAL_FONT * (
            1.5 if self._options.theme == "projector" else 1
        )
        layouts = []
        for measures in variants:
            wraps = [measures.whole()]
            if self._options.wrap and wraps[0].length > 800:
                longest = max(700, math.sqrt(wraps[0].length * wraps[0].breadth * 0.7))
                wraps += [x for more in (1, 1.2, 1.5) if (x := measures.wrap(longest * more))]
            for wrap in wraps:
                width, height = measures.layered.turned(wrap.breadth, wrap.length)
                merit = -math.log(max(width / 1000, height / 750, 1))
                merit -= 0.1 * wrap.penalty / len(wrap.strips)
                merit -= 0.02 * len(measures.layered.ranking.stubs)
                layouts.append(Layout(measures, wrap, font / font_metrics.SMALL, merit))
        return max(layouts, key=lambda layout: layout.merit)

    def scene(self, layout: Layout) -> Scene:
        gutters, spare = len(layout.wrap.strips) - 1, 0.0
        if self.page and gutters:
            layered = layout.measures.layered
            breadth = layered.turned(*self._room(layered.diagram, self.page, layout.scale))[0]
            spare = min(_WIDEST_GUTTER, (breadth - layout.wrap.breadth) / (gutters + 2))
        return Placer(layout.measures, layout.wrap, spare).place()


def advice(diagram: Diagram, page: Page, font: float) -> str:
    """What to fold, for a diagram that is too large for its page."""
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
        f"not {page.least_font:g}. You can {', '.join(remedies)}, or choose a larger fit=."
    )
