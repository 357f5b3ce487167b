"""The edges between a diagram's nodes: one for each tensor, in the shape that its reader gets."""

import collections
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from explorer.drawing.diagram.model import Edge, Look, Node
from explorer.drawing.structure import labels
from explorer.drawing.structure.plumbing import is_layer
from explorer.drawing.structure.vertices import ModuleArguments, Vertex, ViewChain
from explorer.graph import Scope, Source

_MAX_PARALLEL_EDGES = 3  # edges between two nodes; more, such as a cache's, share a line
_PLAIN = Look()


def edges_between(
    nodes: Sequence[Node],
    is_residual: Callable[[Vertex, Vertex], bool],
    passed: ModuleArguments,
    write_shape: Callable[[Any], str],
    looks: Mapping[tuple[Vertex, Vertex], Look],
) -> list[Edge]:
    homes = {vertex: node for node in nodes for vertex in node.vertices}
    found = []
    for vertex, node in homes.items():
        for source, chains in vertex.preds.items():
            look = looks.get((source, vertex), _PLAIN)
            if (home := homes[source]) is node or look.is_hidden:
                continue
            skips = not node.key and is_residual(source, vertex)
            if not chains:
                shape = write_shape(source.type)
                found.append(Edge(home, node, shape, skips, (source, None), (), look))
            for chain in chains:
                leaving = _leaving(home, source, chain)
                given = _before_function(node, vertex, chain) if node.key.endswith("()") else chain
                shape = write_shape(_arriving(_scope(node, vertex), vertex, given, passed))
                outer = {
                    path: write_shape(x)
                    for path, x in _at_frames(home, node, vertex, chain, passed)
                }
                is_stack = home.form == "stack" or any(x.style == "repeat" for x in home.clusters)
                tensor = (
                    source,
                    None if (source.folded_copies and is_stack) or not home.key else leaving,
                )
                found.append(Edge(home, node, shape, skips, tensor, chain, look, outer))
    return distinct(found)


def distinct(edges: Iterable[Edge]) -> list[Edge]:
    by_ends: dict[tuple[Node, Node], dict[object, Edge]] = collections.defaultdict(dict)
    for edge in edges:
        kept = by_ends[edge.source, edge.target].setdefault(edge.tensor, edge)
        kept.is_residual |= edge.is_residual
        kept.look = _merged([kept, edge])
    found: list[Edge] = []
    for ends, alike in by_ends.items():
        first, *_ = alike.values()
        count = f"{len(alike)} tensors"
        many = Edge(*ends, count, False, tuple(alike), first.views, _merged(alike.values()))
        found += alike.values() if len(alike) <= _MAX_PARALLEL_EDGES else [many]
    return found


def _merged(edges: Collection[Edge]) -> Look:
    """Returns the look of edges that share a line: all their labels, and the first colour."""
    text = ""
    for edge in edges:
        text = text if edge.look.label in text else ", ".join(filter(None, (text, edge.look.label)))
    return Look(text, next((x.look.colour for x in edges if x.look.colour), ""))


def _scope(node: Node, vertex: Vertex) -> Scope | None:
    """Returns the call of the closed module in which the vertex lies."""
    scopes = vertex.origin.scopes if node.key else ()
    return next((x for x in scopes if x.path == node.module or x.path in node.paths), None)


def _leaving(node: Node, vertex: Vertex, chain: ViewChain) -> ViewChain:
    """Returns a vertex's result as it leaves its node, after the plumbing inside the node."""
    *_, made = views = list(chain)
    paths = [scope.path for scope in vertex.origin.scopes]
    level = paths.index(node.module) + 1 if node.module in paths else 0

    def is_inside(view: ViewChain) -> bool:
        if node.key.endswith("()"):
            return any(node.key.endswith(f"{x.function}()") for x in view.source.stack)
        if level and node.key:
            return view.source.scopes[:level] == made.source.scopes[:level]
        return view.restores_batch

    return next(filter(is_inside, views), made)


def _arriving(
    scope: Scope | None, vertex: Vertex, chain: ViewChain, passed: ModuleArguments
) -> Any:
    """Returns the type that Python passed to a module, or else to an op, after all hidden views."""
    if scope:
        arguments = passed.get(scope.path, {})
        if known := next((arguments[x.value] for x in chain if x.value in arguments), None):
            return known.type
        chain = next((x for x in chain if scope not in x.source.scopes), chain)
    if vertex.op and labels.is_recorded(vertex.op) and labels.is_matmul(vertex):
        axes = 2 if "bmm" in vertex.name else 1  # `matmul` itself flattens the axes before these
        while (
            chain.earlier
            and _is_readers_own(chain.source, vertex.origin)
            and not chain.restores_batch
        ):
            if chain.value.type.shape[-axes:] != chain.earlier.value.type.shape[-axes:]:
                break
            chain = chain.earlier
    return chain.value.type


def _at_frames(
    source: Node, target: Node, vertex: Vertex, chain: ViewChain, passed: ModuleArguments
) -> Iterator[tuple[str, Any]]:
    """Yields the type in which a tensor leaves or enters each module that may be called out."""
    for cluster in {*source.clusters} ^ {*target.clusters}:
        if cluster.closed and cluster in target.clusters:
            scopes = (x for x in vertex.origin.scopes if x.path and x.path == cluster.module)
            yield from ((x.path, _arriving(x, vertex, chain, passed)) for x in scopes)
        elif cluster.closed and cluster.module:
            own = (x for x in chain if any(y.path in cluster.paths for y in x.source.scopes))
            yield from ((cluster.module, x.value.type) for x in itertools.islice(own, 1))


def _is_readers_own(view: Source, reader: Source) -> bool:
    """Whether the view is the reader's own. Equal views are shared between sibling layers."""
    kinds = {scope.kind for source in (view, reader) for scope in source.scopes[-1:]}
    return view == reader or (len(kinds) == 1 and is_layer(kinds.pop()))


def _before_function(node: Node, vertex: Vertex, chain: ViewChain) -> ViewChain:
    """Returns the tensor as a closed helper function is passed it."""
    names = {frame.function for frame in vertex.origin.stack}
    called = next((x for x in names if node.key.endswith(f"{x.lstrip('_')}()")), None)
    outside = (x for x in chain if all(frame.function != called for frame in x.source.stack))
    return next(outside, chain) if called else chain
