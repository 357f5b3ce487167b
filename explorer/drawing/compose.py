"""From a graph to a figure."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from explorer import recursion
from explorer.drawing import font_metrics
from explorer.drawing.figure import Figure
from explorer.drawing.formats.dot import to_dot
from explorer.drawing.formats.svg import Picture
from explorer.drawing.layout.fit import Fitter, advice
from explorer.drawing.layout.graphviz import Graphviz
from explorer.drawing.options import DrawOptions, NoSuchModule
from explorer.drawing.overlay.fusion import Fusion
from explorer.drawing.overlay.measurements import as_overlay
from explorer.drawing.overlay.painting import Painter
from explorer.drawing.structure.detail import Chooser
from explorer.drawing.structure.diagram import Diagram, Node
from explorer.drawing.structure.folding import RepeatFolder
from explorer.drawing.structure.outline import nest
from explorer.drawing.structure.parts import find_parts
from explorer.drawing.structure.sketch import Detail, Sketcher
from explorer.drawing.structure.vertices import AnnotatedGraph, Vertex, find_vertices, focused
from explorer.drawing.themes import THEMES
from explorer.errors import ExplorerError
from explorer.graph import Graph

Dispatches = Callable[[], Iterable[Any]]
_MOST_NODES_UNASKED = 48


class FitWarning(UserWarning):
    """A figure has smaller text than its page asks for."""


@recursion.with_room
def draw(
    annotated: Graph | AnnotatedGraph, dispatches: Dispatches | None = None, /, **given: Any
) -> Figure:
    """The options are the fields of `DrawOptions`. `dispatches` serves `overlay="fusion"`."""
    options = DrawOptions.of(given)
    annotated = AnnotatedGraph(annotated) if isinstance(annotated, Graph) else annotated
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
    font, theme, page = font_metrics.SMALL * layout.scale, THEMES[options.theme], fitter.page
    remedy = advice(diagram, page, font) if page and font < page.least_font - 1e-6 else ""
    if remedy:
        warnings.warn(FitWarning(remedy), stacklevel=5)
    parts = find_parts(annotated, diagram)
    scene = fitter.scene(layout)
    picture = Picture(diagram, scene, parts, theme, layout.scale, page, options.title)
    return Figure(
        picture.text,
        picture.width,
        picture.height,
        round(font, 2),
        [picture.parts[node] for node in diagram.nodes],
        [picture.parts[cluster] for cluster in diagram.clusters],
        to_dot(layout.measures.layered, parts, theme, options.title),
        remedy,
    )


class _Drafts:
    """Does once all the work that grows with the graph, so that trying a detail is cheap."""

    def __init__(
        self, annotated: AnnotatedGraph, options: DrawOptions, dispatches: Dispatches | None
    ) -> None:
        graph = annotated.graph
        vertices = _vertices(annotated, options)
        self._painter = _painter(graph, options, dispatches)
        blamed = self._painter.marked if isinstance(self._painter, Painter) else ()
        self._marked = _marked(graph, vertices, (*options.highlight, *blamed))
        root = nest(annotated, vertices)
        keys = {group.key for group in root.descendants()}
        if options.fold:
            RepeatFolder(options.expand, self._distinction).fold(root)
        self._marked = {x for x in root.vertices if not self._marked.isdisjoint((x, *x.twins))}
        self._sketcher = Sketcher(annotated, root, options.plumbing)
        self.chooser = Chooser(self._sketcher, options, keys | {x.key for x in root.descendants()})
        self.diagram = functools.cache(self._diagram)

    def _distinction(self, vertex: Vertex) -> object:
        painted = self._painter.distinction(vertex) if isinstance(self._painter, Painter) else None
        return painted, vertex in self._marked

    def _diagram(self, detail: Detail) -> Diagram:
        diagram = self._sketcher.sketch(detail)
        if not diagram.nodes:
            diagram.nodes.append(Node("no ops", [Vertex("op")], (), "end", "end"))
        if self._painter:
            self._painter.paint(diagram)
        for node in diagram.nodes:
            node.is_marked = not self._marked.isdisjoint(node.vertices)
        return diagram


def _vertices(annotated: AnnotatedGraph, options: DrawOptions) -> list[Vertex]:
    vertices = find_vertices(annotated, options.plumbing)
    if not options.focus:
        return vertices
    paths = annotated.graph.module_paths() - {""}
    if not any(f"{path}.".startswith(f"{options.focus}.") for path in paths):
        raise NoSuchModule("focus", options.focus, paths)
    return focused(vertices, options.focus) or focused(
        find_vertices(annotated, True), options.focus
    )


def _painter(
    graph: Graph, options: DrawOptions, dispatches: Dispatches | None
) -> Painter | Fusion | None:
    if options.overlay is None:
        return None
    if not options.shows_fusion:
        return Painter(as_overlay(options.overlay, graph), graph, THEMES[options.theme])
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
