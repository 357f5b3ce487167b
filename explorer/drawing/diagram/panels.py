"""Splits a diagram into panels that are laid out separately: main path, callouts, towers."""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from explorer.drawing.diagram.edges import distinct
from explorer.drawing.diagram.model import Cluster, Diagram, Edge, Node, PassedArgument
from explorer.drawing.structure.vertices import Vertex

_MIN_TOWER_NODES = 3  # nodes
_MAX_TOWER_NODES = 80


@dataclass(eq=False)
class Panel:
    diagram: Diagram
    cluster: Cluster | None = None  # the cluster that it opens, if it is a callout
    anchor: Node | None = None  # that cluster's closed node, in another panel
    callouts: list["Panel"] = field(default_factory=list)


def with_callouts(diagram: Diagram, is_called_out: Callable[[Cluster, int], bool]) -> Panel:
    """Moves the clusters that `is_called_out(cluster, depth)` selects to panels of their own."""
    return _called_out(Panel(diagram), is_called_out, 0)


def _called_out(panel: Panel, is_called_out: Callable[[Cluster, int], bool], depth: int) -> Panel:
    diagram = panel.diagram
    homes: dict[Node, Node] = {}
    members: dict[Cluster, list[Node]] = {}
    anchors: dict[Cluster, Node] = {}
    for node in diagram.nodes:
        cluster = next((x for x in node.clusters if x.closed and is_called_out(x, depth)), None)
        if cluster and cluster.closed and cluster not in anchors:
            around = node.clusters[: node.clusters.index(cluster)]
            anchors[cluster] = replace(cluster.closed, clusters=around, origin=cluster)
        homes[node] = anchors[cluster] if cluster else node
        if cluster:
            members.setdefault(cluster, []).append(node)
    if not anchors:
        return panel

    def outer(edges: Sequence[Edge]) -> list[Edge]:
        moved = (_rejoined(x, homes[x.source], homes[x.target]) for x in edges)
        between = [x for x in moved if x.source is not x.target]
        return [replace(x, is_residual=x.is_residual and not x.target.key) for x in between]

    nodes = list(dict.fromkeys(homes.values()))
    callouts = [
        _called_out(Panel(_inside(diagram, x, members[x]), x, anchor), is_called_out, depth + 1)
        for x, anchor in anchors.items()
    ]
    main = Diagram(nodes, distinct(outer(diagram.edges)), outer(diagram.carries))
    return replace(panel, diagram=main, callouts=callouts)


def _rejoined(edge: Edge, source: Node, target: Node) -> Edge:
    """Returns the edge between new ends. Into a closed module, it has the argument's shape."""
    shape = (
        edge.at_frames.get(target.module, edge.shape) if target is not edge.target else edge.shape
    )
    return replace(edge, source=source, target=target, shape=shape)


def _inside(diagram: Diagram, cluster: Cluster, members: Sequence[Node]) -> Diagram:
    """Returns a callout's diagram, with a port for each tensor that enters or leaves."""
    level = members[0].clusters.index(cluster) + 1
    own = {x: replace(x, clusters=x.clusters[level:], origin=x.origin or x) for x in members}
    entries = _entries(
        cluster, [x for x in diagram.edges if x.target in own and x.source not in own]
    )
    exits: dict[Node, Node] = {}
    edges = []
    for edge in diagram.edges:
        source, target = own.get(edge.source), own.get(edge.target)
        if target and not source:
            source = entries.get(edge)
        elif source and not target and (edge.source is members[-1] or not _is_aside(edge)):
            target = exits.setdefault(edge.source, _port("output", edge.target.label))
            if edge.target.form == "end" and edge.source is not members[-1]:
                target.form = "end"
        if source and target:
            shape = (
                edge.shape if edge.target in own else edge.at_frames.get(cluster.module, edge.shape)
            )
            shape = "" if edge.shape.endswith("tensors") else shape  # those of all copies
            is_own = edge.source in own and edge.target in own  # the main path labels the others
            look = edge.look if is_own else replace(edge.look, label="")
            edges.append(replace(edge, source=source, target=target, shape=shape, look=look))
    carries = [
        replace(x, source=own[x.source], target=own[x.target])
        for x in diagram.carries
        if x.source in own and x.target in own
    ]
    nodes = [*dict.fromkeys(entries.values()), *own.values(), *exits.values()]
    return Diagram(nodes, distinct(edges), carries)


def _entries(cluster: Cluster, entering: Sequence[Edge]) -> dict[Edge, Node]:
    """Returns the port of each edge that is not hidden. The tensors of one argument share a port
    only if they go to the same nodes, since a port that forks reads as one tensor."""
    readers: dict[object, set[Node]] = collections.defaultdict(set)
    for edge in entering:
        readers[edge.tensor].add(edge.target)
    by_argument: dict[tuple[Node, str], dict[frozenset[Node], list[Edge]]] = {}
    passed: dict[Edge, PassedArgument] = {}
    for edge in entering:
        known = (cluster.arguments.get(view.value) for view in edge.views)
        passed[edge] = next(
            filter(None, known), PassedArgument(edge.source.name or edge.source.label)
        )
        if not passed[edge].look.is_hidden:
            tensors = by_argument.setdefault((edge.source, passed[edge].name), {})
            is_whole = _is_bundle(edge.source) and not passed[edge].item
            tensors.setdefault(frozenset(() if is_whole else readers[edge.tensor]), []).append(edge)
    counts = collections.Counter(
        name for (_, name), tensors in by_argument.items() for _ in tensors
    )
    entries: dict[Edge, Node] = {}
    for (source, name), tensors in by_argument.items():
        for edges in tensors.values():
            items, look = {passed[x].item for x in edges}, passed[edges[0]].look
            item = items.pop() if counts[name] > 1 and len(items) == 1 else ""
            words = look.label or (source.name if source.is_labelled else name)
            port = _port("input", words + item)
            is_named = entries or item or _is_bundle(source)
            port.fill, port.form = look.colour, "end" if is_named else "port"
            entries |= dict.fromkeys(edges, port)
    return entries


def _is_bundle(node: Node) -> bool:
    """Whether it is an input that already says that it has several tensors, such as a cache."""
    return node.form == "end" and len(node.vertices) > 1


def _is_aside(edge: Edge) -> bool:
    """Whether the edge crosses phases, as a tensor that autograd saves does."""
    return edge.source.phase != edge.target.phase


def _port(kind: Literal["input", "output"], name: str) -> Node:
    """Returns a port: a dot, whose name shows only if it is given another form."""
    return Node(name, [Vertex(kind)], (), "end", "port", name=name)


def towers(diagram: Diagram) -> tuple[Diagram, Diagram, list[Edge]] | None:
    """Returns an encoder, a decoder with its own input, and the edges between them, or None."""
    if len(diagram.nodes) > _MAX_TOWER_NODES:
        return None
    roots: dict[Node, frozenset[Node]] = {}
    for node in diagram.nodes:
        sources = (roots[x.source] for x in diagram.edges if x.target is node)
        roots[node] = frozenset().union(*sources) or frozenset([node])
    for end in reversed(diagram.nodes):
        first = [x for x in diagram.nodes if roots[x] <= roots[end]]
        second = [x for x in diagram.nodes if x not in first]
        across = [x for x in diagram.edges if x.source in first and x.target in second]
        joined = [x for x in second if roots[x] & roots[end] and x.form != "end"]
        own = [x for x in second if not roots[x] & roots[end]]
        is_parted = {c for x in first for c in x.clusters}.isdisjoint(
            c for x in second for c in x.clusters
        )
        attends = all(x.target.role in ("block", "attention", "weights") for x in across)
        is_high = min(len(first), len(joined), len(own) + 1) >= _MIN_TOWER_NODES
        has_input = joined and any(x.form == "end" for x in roots[joined[0]] - roots[end])
        if is_parted and is_high and attends and has_input and {x.source for x in across} == {end}:
            return _part(diagram, first), _part(diagram, second), across
    return None


def _part(diagram: Diagram, nodes: list[Node]) -> Diagram:
    edges, carries = (
        [x for x in side if x.source in nodes and x.target in nodes]
        for side in (diagram.edges, diagram.carries)
    )
    return Diagram(nodes, edges, carries)
