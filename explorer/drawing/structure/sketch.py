"""Turns an outline into a diagram, given which of its groups are open."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from explorer.analysis.tables import plural
from explorer.drawing import font_metrics
from explorer.drawing.structure import captions, labels
from explorer.drawing.structure.diagram import Cluster, Diagram, Edge, Node
from explorer.drawing.structure.outline import (
    FUSED,
    PHASE,
    REPEAT,
    UPDATE,
    Group,
    is_sum,
    residual_span,
)
from explorer.drawing.structure.plumbing import base_name
from explorer.drawing.structure.vertices import AnnotatedGraph, Vertex, ViewChain, chosen_names
from explorer.graph import Tier

_PURPOSE_WIDTH = 180
_MOST_CHOSEN_NAMES = 8  # on one node, besides those given by `set_parameter_name`


@dataclass(frozen=True)
class Detail:
    """How much of an outline is drawn."""

    opened: frozenset[Group] = frozenset()
    frameless: frozenset[Group] = frozenset()
    merges: bool = False  # closed neighbours of one class share a node, though their sizes differ
    fuses: bool = False  # a layer shares a node with the norm and the activation after it
    is_terse: bool = False  # leaves out the weights and paths that nobody chose


class Sketcher:
    def __init__(self, annotated: AnnotatedGraph, root: Group, plain_names: bool) -> None:
        self.annotated, self.root, self._plain_names = annotated, root, plain_names
        self.residuals = {
            vertex: start for vertex in root.vertices if (start := residual_span(vertex))
        }
        self._readers = collections.Counter(x for vertex in root.vertices for x in vertex.sources)
        chosen = chosen_names(annotated)
        # Found once, because there are as many twins as the model has ops.
        self._chosen = {
            vertex: [x for twin in (vertex, *vertex.twins) for x in twin.inputs if x in chosen]
            for vertex in root.vertices
        }

    def sketch(self, detail: Detail) -> Diagram:
        nodes = _join_outputs(list(self._nodes(self.root, detail, (), "")))
        for node in nodes:
            _mark_tiers(node)
        homes = {vertex: node for node in nodes for vertex in node.vertices}
        edges: dict[tuple[Node, Node], Edge] = {}
        for vertex, node in homes.items():
            for source, view in vertex.sources.items():
                if homes[source] is not node:
                    type = _type_leaving(homes[source], source, view, vertex.kind == "output")
                    edge = Edge(homes[source], node, labels.shape_text(type))
                    edge = edges.setdefault((edge.source, node), edge)
                    is_branch = self.residuals.get(vertex) is source or self._readers[source] == 1
                    edge.is_residual |= not node.key and is_sum(vertex) and is_branch
        carries = {
            (homes[source], node): None
            for vertex, node in homes.items()
            for source in vertex.carried
            if any(cluster.style == "repeat" for cluster in node.clusters)
        }
        return Diagram(nodes, list(edges.values()), [Edge(*pair, "") for pair in carries])

    def _nodes(
        self, group: Group, detail: Detail, clusters: tuple[Cluster, ...], within: str
    ) -> Iterator[Node]:
        for first, *others in _runs(self._fused(group, detail), detail):
            if isinstance(first, Vertex):
                yield self._vertex_node(first, group, detail, clusters, within)
            elif first not in detail.opened:
                run_of = [first, *(other for other in others if isinstance(other, Group))]
                yield self._closed_node(run_of, detail, clusters, within)
            elif first in detail.frameless and first.copies == 1:
                is_named = first.is_container or first.path[-1:].isdigit()
                yield from self._nodes(first, detail, clusters, within if is_named else first.path)
            else:
                inner = (*clusters, self._cluster(first, within))
                nodes = list(self._nodes(first, detail, inner, first.path or within))
                if first.path and first.vertices[0].origin.phase == "forward":
                    nodes[-1].name = captions.shortened(first.path, within)
                yield from nodes

    def _fused(self, group: Group, detail: Detail) -> list[Group | Vertex]:
        parts: list[Group | Vertex] = []
        for part in group.children:
            last = parts[-1] if parts else None
            if detail.fuses and isinstance(last, Group) and not {last, part} & detail.opened:
                layers = last.children if last.kind == FUSED else [last]
                vertices = part.vertices if isinstance(part, Group) else [part]
                both = Group("", last.path, FUSED, [*layers, part], last.vertices + vertices, group)
                end, is_single = last.vertices[-1], last.copies == getattr(part, "copies", 1) == 1
                is_only_reader = self._readers[end] == 1 and end in vertices[0].sources
                if is_only_reader and both.is_compound and is_single:
                    parts[-1] = both
                    continue
            parts.append(part)
        return parts

    def _cluster(self, group: Group, within: str) -> Cluster:
        label = captions.kind_label(group) + captions.times(group.copies)
        path = captions.path_range(group.paths or [group.path], within)
        if group.is_container and group.copies == 1:
            label, path = path, ""
        if group.is_parallel:
            path = f"{path} in parallel".strip()
        style = "repeat" if group.copies > 1 else "module"
        return Cluster(label, path, group.key, group.path, style)

    def _vertex_node(
        self,
        vertex: Vertex,
        group: Group,
        detail: Detail,
        clusters: tuple[Cluster, ...],
        within: str,
    ) -> Node:
        if vertex.op is None:
            node = Node(vertex.name, [vertex], clusters, "end", "end", name=vertex.name)
            if vertex.kind == "output":
                node.captions = self._weights([vertex], detail, within)
            return node
        is_plain = self._plain_names or (
            group.parent is not None and group.is_layer and not is_intricate(group)
        )
        label = labels.plain_label(vertex.op) if is_plain else labels.vertex_label(vertex)
        node = Node(label, [vertex], clusters, labels.role_of(label), module=vertex.origin.module)
        node.captions = _purpose(vertex) + self._weights([vertex], detail, within)
        sign = labels.SIGNS.get(base_name(vertex.name)) if labels.is_recorded(vertex.op) else None
        joins = len(vertex.sources) + len(vertex.carried) > 1
        if sign in ("+", "×") and joins and not is_plain and not node.captions:
            node.form, node.sequel = "sign", sign
        return node

    def _closed_node(
        self, run: list[Group], detail: Detail, clusters: tuple[Cluster, ...], within: str
    ) -> Node:
        group, vertices = run[0], [vertex for group in run for vertex in group.vertices]
        if group.is_lowered and (group.is_layer or len(vertices) == 1) and group.copies == 1:
            return self._lowered_layer(group, detail, clusters, within)
        label, sequel = captions.closed_label(group)
        copies = sum(group.copies for group in run)
        if len(run) > 1:
            label, sequel = captions.kind_label(group) + captions.times(copies), ""
        paths = [path for group in run for path in group.paths or [group.path]]
        path = captions.path_range(paths, within)
        node = Node(label, vertices, clusters, sequel=sequel, key=group.key, module=group.path)
        node.name = ("∂ " if vertices[0].origin.phase == "backward" else "") + path
        is_fused = group.is_compound or (group.is_container and group.weight == 1)
        node.role = labels.role_of(label) if group.is_layer or is_fused else "block"
        node.form = "stack" if copies > 1 else "box" if group.is_layer else "block"
        shows_weights = group.is_layer and copies == 1 and vertices[0].origin.phase != "backward"
        if (shows_weights and group.kind != UPDATE) or group.kind == FUSED:
            node.captions = self._weights(vertices, detail, within)
        else:
            is_shown = path and not detail.is_terse and group.kind not in (PHASE, REPEAT)
            node.captions = ([path] if is_shown else []) + self._chosen_names(vertices)
        return node

    def _lowered_layer(
        self, group: Group, detail: Detail, clusters: tuple[Cluster, ...], within: str
    ) -> Node:
        """In a stage it is the ops that matter, so a layer is named after its main one."""

        def weight(vertex: Vertex) -> tuple[bool, bool]:
            assert vertex.op
            what = vertex.op.kwargs.get("label") or vertex.name
            return bool(re.search("conv|mm$|matmul|pooling", str(what))), bool(vertex.inputs)

        main = max(group.vertices, key=weight)
        node = self._vertex_node(main, group, detail, clusters, within)
        node.name = captions.shortened(group.path, within)
        if others := len(group.vertices) - 1:
            node.vertices, node.key, node.module = group.vertices, group.key, group.path
            node.role = labels.role_of(group.kind)
            node.captions = [*_purpose(main), f"+{plural(others, 'op')} in {node.name}"]
            node.captions += self._chosen_names(group.vertices)
        elif not main.inputs and node.name:
            node.captions.append(node.name)
        return node

    def _chosen_names(self, vertices: list[Vertex]) -> list[str]:
        annotated = self.annotated
        chosen = dict.fromkeys(position for vertex in vertices for position in self._chosen[vertex])
        renamed = [x for x in chosen if annotated.graph.inputs[x] in annotated.renamed]
        if vertices[0].origin.phase != "forward":  # they are on the forward op already
            return []
        others = [x for x in chosen if x not in renamed]
        more = len(others) - _MOST_CHOSEN_NAMES
        names = [annotated.name(x) for x in renamed + others[:_MOST_CHOSEN_NAMES]]
        return [*names, f"+{more} more"] if more > 0 else names

    def _weights(self, vertices: list[Vertex], detail: Detail, within: str) -> list[str]:
        chosen = self._chosen_names(vertices)
        names = dict.fromkeys(self.annotated.name(x) for vertex in vertices for x in vertex.inputs)
        usual = [] if detail.is_terse else [name for name in names if name not in chosen]
        return chosen + captions.weight_lines(usual, within)


def _purpose(vertex: Vertex) -> list[str]:
    """A kernel's name, or what a generic op computes."""
    is_lowered = vertex.op and not labels.is_recorded(vertex.op)
    label = vertex.op.kwargs.get("label") if vertex.op and is_lowered else None
    return font_metrics.wrapped(label, _PURPOSE_WIDTH) if isinstance(label, str) else []


def _mark_tiers(node: Node) -> None:
    """What the device did not run is marked in every picture."""
    tiers = collections.Counter(vertex.op.tier for vertex in node.vertices if vertex.op)
    for tier, words in ((Tier.HOST, "on the host"), (Tier.KERNEL, "by a custom kernel")):
        if count := tiers[tier]:
            is_whole = count == tiers.total()
            node.captions.append(words if is_whole else f"{plural(count, 'op')} {words}")
            node.is_elsewhere = True
            if node.form == "sign":
                node.form, node.sequel = "box", ""


def _type_leaving(node: Node, vertex: Vertex, view: ViewChain | None, is_returned: bool) -> Any:
    """Of a vertex's result as it leaves its node, after the plumbing inside and before the rest."""
    views = []
    while view:
        views.append(view)
        view = view.earlier
    if not views or is_returned:
        return views[0].type if views else vertex.type
    made, paths = views[-1], [scope.path for scope in vertex.origin.scopes]
    level = paths.index(node.module) + 1 if node.module in paths else 0

    def is_inside(view: ViewChain) -> bool:
        if node.label.endswith("()"):
            return any(node.label.endswith(f"{x.function}()") for x in view.source.stack)
        if level and node.key:
            return view.source.scopes[:level] == made.source.scopes[:level]
        # A product is taken of matrices, and a view on the same line restores the batch.
        old, new = (getattr(x.type, "shape", ()) for x in (made, view))
        return view.source == made.source and len(new) > len(old) > 1 and new[-1:] == old[-1:]

    return next(filter(is_inside, views), made).type


def is_intricate(layer: Group) -> bool:
    """Whether a layer of PyTorch's has a structure of its own that is worth a picture."""
    return layer.kind in (*labels.RECURRENT, "MultiheadAttention") or "Transformer" in layer.kind


def _runs(parts: list[Group | Vertex], detail: Detail) -> Iterator[list[Group | Vertex]]:
    """The children, with those together that may share a node: closed, of one class, in a chain."""

    def follows(part: Group | Vertex, last: Group | Vertex) -> bool:
        if isinstance(part, Vertex) or isinstance(last, Vertex) or part.kind != last.kind:
            return False
        if any(x in detail.opened or x.is_layer or x.is_compound for x in (part, last)):
            return False
        inside = set(last.vertices)
        return part.kind != PHASE and any(not inside.isdisjoint(x.sources) for x in part.vertices)

    run = parts[:1]
    for part in parts[1:]:
        if not (detail.merges and follows(part, run[-1])):
            yield run
            run = []
        run.append(part)
    if run:
        yield run


def _join_outputs(nodes: list[Node]) -> list[Node]:
    """Many outputs of one node, such as a key-value cache, are drawn as one."""
    homes = {vertex: node for node in nodes for vertex in node.vertices}
    alike: dict[object, list[Node]] = {}
    for node in nodes:
        vertex = node.vertices[0]
        is_output = vertex.kind == "output" and vertex.sources and not node.captions
        key = frozenset(map(homes.get, vertex.sources)) if is_output else node
        alike.setdefault(key, []).append(node)
    joined = []
    for first, *others in alike.values():
        if len(others) > 1 or any(other.label == first.label for other in others):
            first.vertices += [other.vertices[0] for other in others]
            first.captions, others = [f"+{len(others)} more"], []
        joined += [first, *others]
    return joined
