"""From a graph to a figure."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from explorer import recursion
from explorer.drawing import font_metrics
from explorer.drawing.figure import Figure, FigureEdge, FitWarning
from explorer.drawing.formats.display_list import DisplayList, Shape
from explorer.drawing.formats.dot import to_dot
from explorer.drawing.formats.rendering import render
from explorer.drawing.formats.svg import to_svg
from explorer.drawing.layout.fit import Fitter, advice
from explorer.drawing.layout.graphviz import Graphviz
from explorer.drawing.options import DrawOptions, NoSuchModule
from explorer.drawing.overlay.fusion import Fusion
from explorer.drawing.overlay.measurements import as_overlay
from explorer.drawing.overlay.painting import Painter
from explorer.drawing.structure import paper
from explorer.drawing.structure.attention import mark_attention
from explorer.drawing.structure.authoring import Authoring
from explorer.drawing.structure.detail import Chooser
from explorer.drawing.structure.diagram import Box, Diagram, Node
from explorer.drawing.structure.focus import focused
from explorer.drawing.structure.folding import RepeatFolder
from explorer.drawing.structure.likeness import Comparer
from explorer.drawing.structure.outline import nest
from explorer.drawing.structure.parts import find_parts
from explorer.drawing.structure.regions import with_regions_opened
from explorer.drawing.structure.sketch import Detail, Sketcher
from explorer.drawing.structure.vertices import AnnotatedGraph, Vertex, find_vertices
from explorer.drawing.themes import THEMES
from explorer.errors import ExplorerError
from explorer.graph import Graph

Dispatches = Callable[[], Iterable[Any]]

_MOST_NODES_UNASKED = 48


@recursion.with_room
def draw(
    annotated: Graph | AnnotatedGraph, dispatches: Dispatches | None = None, /, **given: Any
) -> Figure:
    """The options are the fields of `DrawOptions`. `dispatches` serves `overlay="fusion"`."""
    options = DrawOptions.of(given)
    annotated = AnnotatedGraph(annotated) if isinstance(annotated, Graph) else annotated
    annotated = replace(annotated, graph=with_regions_opened(annotated.graph))
    drafts = _Drafts(annotated, options, dispatches)
    with Graphviz() as graphviz:
        fitter = Fitter(options, graphviz)

        @functools.cache
        def penalty(detail: Detail) -> float:
            diagram = drafts.diagram(detail)
            if fitter.page:
                return fitter.penalty(diagram, detail.is_terse)
            is_small = options.depth is not None or len(diagram.nodes) <= _MOST_NODES_UNASKED
            return 0 if is_small else math.inf

        detail = drafts.chooser.choose(penalty, keeps_to_page=bool(fitter.page))
        diagram = drafts.diagram(detail)
        layout = fitter.best(diagram, detail.is_terse)
    font, page = font_metrics.SMALL * layout.scale, fitter.page
    remedy = advice(diagram, page, font) if page and font < page.least_font - 1e-6 else ""
    if remedy:
        warnings.warn(FitWarning(remedy), stacklevel=5)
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


def _boxes(drawn: DisplayList) -> dict[str, Box]:
    """By name. That of a frame which is cut is its first piece's."""
    boxes = {}
    for mark in reversed(drawn.marks):
        if isinstance(mark, Shape):
            boxes[mark.name] = mark.box
        elif mark.name:
            xs, ys = zip(*mark.points, strict=True)
            boxes[mark.name] = Box(min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys))
    return boxes


class _Drafts:
    """Does once all the work that grows with the graph, so that trying a detail is cheap."""

    def __init__(
        self, annotated: AnnotatedGraph, options: DrawOptions, dispatches: Dispatches | None
    ) -> None:
        graph = annotated.graph
        ends = {*graph.names.values(), *annotated.output_names.values(), "output"}
        self._authoring = authoring = Authoring(options, graph.module_paths() - {""}, ends)
        vertices = _vertices(annotated, options, authoring)
        attention = mark_attention(graph, vertices)
        self._painters = _painters(graph, options, dispatches)
        self._fusion = _fusion(graph, dispatches) if options.shows_fusion else None
        blamed = (handle for painter in self._painters for handle in painter.marked)
        self._marked = _marked(graph, vertices, (*options.highlight, *blamed))
        authoring.group(vertices)
        root, comparer = nest(annotated, vertices), Comparer(graph)
        keys = {group.key for group in root.descendants()}
        if options.fold:
            RepeatFolder(comparer, options.expand, self._distinction).fold(root)
        self._marked = {x for x in root.vertices if not self._marked.isdisjoint((x, *x.twins))}
        self._sketcher = Sketcher(annotated, root, comparer, options)
        if options.style == "paper":
            paper.name_groups(root, attention, self._sketcher.residuals)
        authoring.name(root)
        keys |= {group.key for group in root.descendants()}
        shown = [group for group in root.descendants() if authoring.is_about(group)]
        self.chooser = Chooser(self._sketcher, options, keys, shown)
        self.diagram = functools.cache(self._diagram)

    def _distinction(self, vertex: Vertex) -> object:
        painted = tuple(painter.distinction(vertex) for painter in self._painters)
        return painted, vertex in self._marked, self._authoring.distinction(vertex)

    def _diagram(self, detail: Detail) -> Diagram:
        diagram = self._sketcher.sketch(detail)
        if not diagram.nodes:
            diagram.nodes.append(Node("no ops", [Vertex("op")], (), "end", "end"))
        for painter in self._painters:
            painter.paint(diagram, has_colours=painter is self._painters[0])
        if self._fusion:
            self._fusion.paint(diagram)
        for node in [*diagram.nodes, *(x.closed for x in diagram.clusters if x.closed)]:
            node.is_marked = not self._marked.isdisjoint(node.vertices)
            if len(colours := set(map(self._authoring.colour, node.vertices))) == 1:
                node.fill = colours.pop() or node.fill
        return diagram


def _vertices(annotated: AnnotatedGraph, options: DrawOptions, author: Authoring) -> list[Vertex]:
    vertices = find_vertices(annotated, options.plumbing, author.hides)
    if not options.focus:
        return vertices
    paths = annotated.graph.module_paths() - {""}
    if not any(f"{path}.".startswith(f"{options.focus}.") for path in paths):
        raise NoSuchModule("focus", options.focus, paths)
    module = options.focus, annotated.module_arguments.get(options.focus, {})
    return focused(vertices, *module) or focused(
        find_vertices(annotated, True, author.hides), *module
    )


def _painters(graph: Graph, options: DrawOptions, dispatches: Dispatches | None) -> list[Painter]:
    wanted = (x for x in options.overlays if not (isinstance(x, str) and x == "fusion"))
    return [Painter(as_overlay(x, graph, dispatches), graph, THEMES[options.theme]) for x in wanted]


def _fusion(graph: Graph, dispatches: Dispatches | None) -> Fusion:
    if dispatches is None:
        raise ExplorerError(
            "Fusion is decided by the compiler: write computation.compile().draw(overlay='fusion')."
        )
    return Fusion(dispatches(), graph)


def _marked(graph: Graph, vertices: list[Vertex], highlight: tuple[int | str, ...]) -> set[Vertex]:
    if not highlight:
        return set()
    wanted = set(highlight)
    known = graph.module_paths() - {""}
    for path in highlight:
        if isinstance(path, str) and path not in known:
            raise NoSuchModule("highlight", path, known)
    return {
        vertex
        for vertex in vertices
        if any(scope.path in wanted for scope in vertex.origin.scopes)
        or any(not wanted.isdisjoint(graph.ops[position].handles) for position in vertex.ops)
    }
