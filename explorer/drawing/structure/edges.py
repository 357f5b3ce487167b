"""The edges between a diagram's nodes: one for each tensor, with the shape that Python passed."""

import collections
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from explorer.drawing.structure import labels
from explorer.drawing.structure.diagram import Edge, Node
from explorer.drawing.structure.vertices import ModuleArguments, Vertex, ViewChain
from explorer.graph import Scope

_MOST_ABREAST = 3  # edges between two nodes; more, such as a cache's, share a line


def edges_between(
    nodes: Sequence[Node], is_residual: Callable[[Vertex, Vertex], bool], passed: ModuleArguments
) -> list[Edge]:
    homes = {vertex: node for node in nodes for vertex in node.vertices}
    found = []
    for vertex, node in homes.items():
        for source, chains in vertex.sources.items():
            if (home := homes[source]) is node:
                continue
            skips = not node.key and is_residual(source, vertex)
            if not chains:
                found.append(
                    Edge(home, node, labels.shape_text(source.type), skips, (source, None))
                )
            for chain in chains:
                leaving = _leaving(home, source, chain)
                type = _passed(home, node, vertex, chain, passed) or leaving.value.type
                tensor = source, None if source.twins or not home.key else leaving
                found.append(Edge(home, node, labels.shape_text(type), skips, tensor, chain))
    return distinct(found)


def distinct(edges: Iterable[Edge]) -> list[Edge]:
    by_ends: dict[tuple[Node, Node], dict[object, Edge]] = collections.defaultdict(dict)
    for edge in edges:
        kept = by_ends[edge.source, edge.target].setdefault(edge.tensor, edge)
        kept.is_residual |= edge.is_residual
    found: list[Edge] = []
    for ends, alike in by_ends.items():
        first, *_ = alike.values()
        many = Edge(*ends, f"{len(alike)} tensors", False, tuple(alike), first.views)
        found += alike.values() if len(alike) <= _MOST_ABREAST else [many]
    return found


def _scope(node: Node, vertex: Vertex) -> Scope | None:
    """The call of the module that the node stands for."""
    return next((x for x in vertex.origin.scopes if node.key and x.path == node.module), None)


def _leaving(node: Node, vertex: Vertex, chain: ViewChain) -> ViewChain:
    """A vertex's result after the plumbing inside its node, and before the rest."""
    *_, made = views = list(chain)
    paths = [scope.path for scope in vertex.origin.scopes]
    level = paths.index(node.module) + 1 if node.module in paths else 0

    def is_inside(view: ViewChain) -> bool:
        if node.label.endswith("()"):
            return any(node.label.endswith(f"{x.function}()") for x in view.source.stack)
        if level and node.key:
            return view.source.scopes[:level] == made.source.scopes[:level]
        # A product is taken of matrices, and a view on the same line restores the batch.
        old, new = (getattr(x.value.type, "shape", ()) for x in (made, view))
        return view.source == made.source and len(new) > len(old) > 1 and new[-1:] == old[-1:]

    return next(filter(is_inside, views), made)


def _passed(
    source: Node, node: Node, vertex: Vertex, chain: ViewChain, passed: ModuleArguments
) -> Any:
    """The type that one closed module is given by another, or that the model returns."""
    if vertex.kind == "output":
        return chain.value.type
    if not (source.key and (scope := _scope(node, vertex))):
        return None
    arguments = passed.get(scope.path, {})
    known = (arguments[x.value].type for x in chain if x.value in arguments)
    outside = (x.value.type for x in chain if scope not in x.source.scopes)
    return next(itertools.chain(known, outside), None)
