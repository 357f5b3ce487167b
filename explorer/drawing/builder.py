"""Prepares a graph once, so that a diagram of it is cheap to build at any level of detail."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from explorer.drawing.diagram.addresses import Catalog
from explorer.drawing.diagram.authoring import Authoring
from explorer.drawing.diagram.detail import DetailChooser
from explorer.drawing.diagram.merging import Detail
from explorer.drawing.diagram.model import Diagram, Node
from explorer.drawing.diagram.sketch import Sketcher
from explorer.drawing.options import DrawOptions, NoSuchModule
from explorer.drawing.overlay.fusion import Fusion
from explorer.drawing.overlay.measurements import as_overlay
from explorer.drawing.overlay.painting import Painter
from explorer.drawing.overlay.training import Badges
from explorer.drawing.structure import paper
from explorer.drawing.structure.attention import mark_attention
from explorer.drawing.structure.focus import focused
from explorer.drawing.structure.folding import RepeatFolder
from explorer.drawing.structure.outline import Group, nest
from explorer.drawing.structure.similarity import BlockComparer
from explorer.drawing.structure.vertices import AnnotatedGraph, Vertex, find_vertices
from explorer.drawing.themes import THEMES
from explorer.errors import ExplorerError
from explorer.graph import Graph

Dispatches = Callable[[], Iterable[Any]]


@dataclass
class _GraphFacts:
    """Facts about the graph before the author's edits, which may remove ops."""

    catalog: Catalog
    remarks: dict[str, str] = field(default_factory=dict)  # by a vertex's path
    names: paper.Names = field(default_factory=dict)

    @classmethod
    def blank(cls, annotated: AnnotatedGraph) -> _GraphFacts:
        passed = (x for each in annotated.module_arguments.values() for x in each.values())
        arguments = {x.name.partition("[")[0].lower() for x in passed}
        return cls(Catalog(annotated.graph.module_paths() - {""}, annotated.op_paths, arguments))

    def collect(self, graph: Graph, root: Group, is_for_paper: bool) -> None:
        attention = mark_attention(graph, root.vertices)
        self.remarks = {vertex.path: vertex.remark for vertex in root.vertices if vertex.remark}
        if is_for_paper:
            self.names = paper.conventional_names(graph, root, attention)


class DiagramBuilder:
    diagram: Callable[[Detail], Diagram]
    _facts: _GraphFacts

    def __init__(
        self,
        annotated: AnnotatedGraph,
        options: DrawOptions,
        dispatches: Dispatches | None,
        choose: Callable[[DiagramBuilder], Detail],
        is_catalogued: bool = False,
    ) -> None:
        """`choose` picks the detail of the unedited figure, in which an edit's key may be looked
        up. `is_catalogued` is set only for that unedited figure."""
        graph, self.options = annotated.graph, options
        if options.is_authored:
            unedited = DiagramBuilder(annotated, options.unedited(), dispatches, choose, True)
            facts = self._facts = unedited._facts
            facts.catalog.drawn = functools.cache(lambda: unedited.diagram(choose(unedited)))
        else:
            facts = self._facts = _GraphFacts.blank(annotated)
        authoring = self._authoring = Authoring(options, facts.catalog)
        vertices = _vertices(annotated, options, authoring)
        self._painters = _painters(graph, options, dispatches)
        self._fusion = _fusion(graph, dispatches) if options.shows_fusion else None
        self._badges = Badges(annotated, options.mark_frozen)
        blamed = (handle for painter in self._painters for handle in painter.marked)
        self._marked = _marked(graph, vertices, (*options.highlight, *blamed))
        root, comparer = nest(annotated, authoring.arranged(vertices)), BlockComparer(graph)
        keys = {group.key for group in root.descendants()}
        self._name_and_fold(graph, root, comparer, is_catalogued)
        self._marked = {x for x in root.vertices if not self._marked.isdisjoint(x.all_copies)}
        looks = authoring.edge_looks(root)
        self._sketcher = Sketcher(annotated, root, comparer, options, looks, authoring.look)
        authoring.name(root)
        keys |= {group.key for group in root.descendants()}
        goals, callouts = authoring.goals(root), authoring.callouts(root)
        self.chooser = DetailChooser(self._sketcher, options, keys, goals, callouts)
        self.diagram = functools.cache(self._diagram)

    def _name_and_fold(
        self, graph: Graph, root: Group, comparer: BlockComparer, is_catalogued: bool
    ) -> None:
        """Names and folds the groups. An unedited figure collects the facts for an edited one."""
        options, facts = self.options, self._facts
        if not options.is_authored:
            facts.collect(graph, root, options.style == "paper")
        for vertex in root.vertices:
            vertex.remark = facts.remarks.get(vertex.path, "")
        if options.style == "paper":
            paper.name_groups(root, facts.names)
        if is_catalogued:
            facts.catalog.add_outline(root)
        if options.fold:
            RepeatFolder(comparer, options.expand, self._fold_key).fold(root)
        if is_catalogued:
            facts.catalog.add_folds(root)

    def _fold_key(self, vertex: Vertex) -> object:
        painted = tuple(painter.fold_key(vertex) for painter in self._painters)
        authored = self._authoring.fold_key(vertex)
        return painted, vertex in self._marked, authored, self._badges.of([vertex])

    def _diagram(self, detail: Detail) -> Diagram:
        diagram = self._sketcher.sketch(detail)
        if not diagram.nodes:
            diagram.nodes.append(Node("no ops", [Vertex("op")], (), "end", "end"))
        for painter in self._painters:
            painter.paint(diagram, has_colours=painter is self._painters[0])
        if self._fusion:
            self._fusion.paint(diagram)
        self._badges.paint(diagram)
        for node in diagram.nodes_and_anchors:
            node.is_marked = not self._marked.isdisjoint(node.vertices)
            node.fill = node.colour or node.fill
        return diagram


def _vertices(annotated: AnnotatedGraph, options: DrawOptions, author: Authoring) -> list[Vertex]:
    chosen = author.hidden_and_shown(annotated.graph, annotated.op_paths)
    vertices = find_vertices(annotated, options.plumbing, *chosen)
    if not options.focus:
        return vertices
    paths = annotated.graph.module_paths() - {""}
    if not any(f"{path}.".startswith(f"{options.focus}.") for path in paths):
        raise NoSuchModule("focus", options.focus, paths)
    module = options.focus, annotated.module_arguments.get(options.focus, {})
    return focused(vertices, *module) or focused(find_vertices(annotated, True, *chosen), *module)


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
