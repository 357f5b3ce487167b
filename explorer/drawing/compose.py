"""From a graph to a figure."""

from __future__ import annotations

import functools
import math
import re
import warnings
from dataclasses import replace
from typing import Any

from explorer import recursion
from explorer.drawing import font_metrics
from explorer.drawing.builder import DiagramBuilder, Dispatches
from explorer.drawing.diagram.merging import Detail
from explorer.drawing.diagram.model import Box, Diagram
from explorer.drawing.diagram.parts import find_parts
from explorer.drawing.figure import Figure, FigureEdge, FitWarning
from explorer.drawing.formats.display_list import DisplayList, Shape
from explorer.drawing.formats.dot import to_dot
from explorer.drawing.formats.rendering import render
from explorer.drawing.formats.svg import to_svg
from explorer.drawing.layout.fit import Fitter, advice
from explorer.drawing.layout.graphviz import Graphviz
from explorer.drawing.options import DrawOptions, listed
from explorer.drawing.structure.regions import with_regions_opened
from explorer.drawing.structure.vertices import AnnotatedGraph
from explorer.graph import Graph

_MAX_NODES_BY_DEFAULT = 48


@recursion.with_headroom
def draw(
    annotated: Graph | AnnotatedGraph, dispatches: Dispatches | None = None, /, **given: Any
) -> Figure:
    """Draws a graph, with `DrawOptions` as keywords. The fusion overlay needs `dispatches`."""
    options = DrawOptions.of(given)
    annotated = AnnotatedGraph(annotated) if isinstance(annotated, Graph) else annotated
    annotated = replace(annotated, graph=with_regions_opened(annotated.graph))
    with Graphviz() as graphviz:
        fitter = Fitter(options, graphviz)
        choose = functools.partial(_chosen_detail, fitter)
        builder = DiagramBuilder(annotated, options, dispatches, choose)
        detail = choose(builder)
        diagram = builder.diagram(detail)
        layout = fitter.best(diagram, detail.is_terse)
    font, page = font_metrics.SMALL * layout.scale, fitter.page
    remedy = advice(diagram, page, font) if page and font < page.min_font - 1e-6 else ""
    if remedy:
        warnings.warn(FitWarning(remedy), stacklevel=5)
    if (options.hide or options.collapse or options.focus) and (
        lost := _undrawn_labels(options, diagram)
    ):
        reason = "hide=, collapse= or focus= leaves out what it names"
        warnings.warn(f"The label for {listed(lost)} is not drawn, because {reason}.", stacklevel=5)
    parts = find_parts(annotated, diagram)
    drawn = render(layout.arrangement.scene(), diagram.legends, parts, options, layout.scale)
    boxes = _boxes(drawn)
    placed = {item: replace(part, box=boxes[part.id]) for item, part in parts.items()}
    edges = (*diagram.edges, *diagram.carries)
    return Figure(
        to_svg(drawn),
        drawn.width,
        drawn.height,
        round(font, 2),
        [placed[node] for node in diagram.nodes],
        [placed[cluster] for cluster in diagram.clusters],
        [FigureEdge(parts[x.source].id, parts[x.target].id, x.shape) for x in edges],
        to_dot(diagram, parts, options, layout.direction),
        drawn,
        lambda **changes: draw(annotated, dispatches, **given | changes),
        remedy,
    )


def _chosen_detail(fitter: Fitter, builder: DiagramBuilder) -> Detail:
    @functools.cache
    def penalty(detail: Detail) -> float:
        diagram = builder.diagram(detail)
        if fitter.page:
            return fitter.penalty(diagram, detail.is_terse)
        is_small = builder.options.depth is not None or len(diagram.nodes) <= _MAX_NODES_BY_DEFAULT
        return 0 if is_small else math.inf

    return builder.chooser.choose(penalty, keeps_to_page=bool(fitter.page))


def _boxes(drawn: DisplayList) -> dict[str, Box]:
    """Returns each mark's box by name. A frame that is split gets the box of its first piece."""
    marks = (x for x in reversed(drawn.marks) if x.name)
    return {x.name: x.box if isinstance(x, Shape) else Box.around(x.points) for x in marks}


def _undrawn_labels(options: DrawOptions, diagram: Diagram) -> list[str]:
    """Returns the keys of the labels that are nowhere in the diagram."""
    texts = [x.label for x in diagram.nodes_and_anchors] + [x.label for x in diagram.clusters]
    texts += (passed.look.label for x in diagram.clusters for passed in x.arguments.values())

    def is_shown(label: str) -> bool:
        is_on_an_edge = any(label in edge.look.label for edge in diagram.edges)
        return is_on_an_edge or any(
            re.fullmatch(rf"(\d+ )?{re.escape(label)}(e?s| ×\d+)?", text) for text in texts
        )

    return [key for key, label in options.labels.items() if not is_shown(label)]
