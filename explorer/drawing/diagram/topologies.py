"""Recognizes the topologies that have a conventional layout: a U-Net and a feature pyramid."""

from __future__ import annotations

import collections
import itertools
from typing import Any, NamedTuple

from explorer.drawing.diagram.model import Diagram, Node

Pair = tuple[Node, Node]
_MIN_TAPS = 3  # the nodes that a rail feeds
_MAX_RAILS = 2
_MAX_NODES = 60


class U(NamedTuple):
    chain: list[Node]
    skips: list[Pair]  # one for each level, the outermost first
    stair_skips: list[Pair]  # skips that end on another level, as when a block returns several
    rails: list[list[Node]]  # chains whose last node feeds the levels, such as a time embedding


class Pyramid(NamedTuple):
    stem: list[Node]  # the chain that leads to the first level
    cells: dict[Node, tuple[int, int]]  # each node's line across the levels, and its depth
    resamplers: dict[Node, Pair]  # each stands on the edge between two levels
    head: Node | None  # reads several levels
    outputs: list[Node]  # of the head


class _Neighbours:
    def __init__(self, diagram: Diagram) -> None:
        self.pairs = collections.Counter((x.source, x.target) for x in diagram.edges)
        self.sources: dict[Node, list[Node]] = {node: [] for node in diagram.nodes}
        self.targets: dict[Node, list[Node]] = {node: [] for node in diagram.nodes}
        for source, target in self.pairs:
            self.sources[target].append(source)
            self.targets[source].append(target)

    def chain_to(self, last: Node) -> list[Node]:
        """Returns the chain that ends here, or nothing if data branches or joins before it."""
        chain = [last]
        while sources := self.sources[chain[0]]:
            if sources[1:] or self.targets[sources[0]][1:]:
                return []
            chain.insert(0, sources[0])
        return chain


def _is_flat(diagram: Diagram) -> bool:
    """Whether its only frames are single ones that must stay in place, such as the author's."""
    is_nested = any(x.clusters[1:] or any(y.closed for y in x.clusters) for x in diagram.nodes)
    return len(diagram.nodes) <= _MAX_NODES and not is_nested and not diagram.carries


def find_u(diagram: Diagram) -> U | None:
    """Matches one chain with two or more nested skips, and perhaps rails beside it."""
    if not _is_flat(diagram):
        return None
    near = _Neighbours(diagram)
    feeders = (x for x in diagram.nodes if len(near.targets[x]) >= _MIN_TAPS)
    candidates = list(filter(None, map(near.chain_to, feeders)))
    for count in range(min(len(candidates), _MAX_RAILS) + 1):
        for rails in itertools.combinations(candidates, count):
            if found := _u_beside(diagram, near, list(rails)):
                return found
    return None


def _u_beside(diagram: Diagram, near: _Neighbours, rails: list[list[Node]]) -> U | None:
    chain = [node for node in diagram.nodes if not any(node in rail for rail in rails)]
    places = {node: place for place, node in enumerate(chain)}
    if not all(pair in near.pairs for pair in itertools.pairwise(chain)):
        return None
    spans = {(places[a], places[b]): n for (a, b), n in near.pairs.items() if a in places}
    spans = {span: count for span, count in spans.items() if span[1] - span[0] > 1}
    levels: list[tuple[int, int]] = []
    for a, b in sorted(spans, key=lambda span: (-spans[span], span[1] - span[0])):
        if any((a - x) * (b - y) > 0 for x, y in spans):  # it crosses another, or follows it
            return None
        levels += [(a, b)] if all(a != x and b != y for x, y in levels) else []
    stair_skips = [span for span in spans if span not in levels]
    if len(levels) < 2 or any(
        len(set(ends)) < len(stair_skips) for ends in zip(*stair_skips, strict=True)
    ):
        return None
    if any(a > max(levels)[0] or b < max(levels)[1] for a, b in stair_skips):
        return None
    skips, others = ([(chain[a], chain[b]) for a, b in sorted(x)] for x in (levels, stair_skips))
    return U(chain, skips, others, rails)


def find_pyramid(diagram: Diagram) -> Pyramid | None:
    """Matches three or more resolutions, with a path down through them and another back up."""
    if not _is_flat(diagram):
        return None
    near = _Neighbours(diagram)
    first = next((x for x in diagram.nodes if near.targets[x][1:]), None)
    if not first or not (stem := near.chain_to(first)[:-1]):
        return None
    nodes = [node for node in diagram.nodes if node not in stem]
    sizes = _resolutions(nodes, near)
    heads = [node for node in nodes if node not in sizes and near.targets[node]]
    outputs = [node for node in nodes if node not in sizes and node not in heads]
    if heads[1:] or any(near.sources[x] != heads or not heads for x in outputs):
        return None
    order = sorted(set(sizes.values()), reverse=True)
    levels = {node: order.index(size) for node, size in sizes.items()}
    resamplers = {
        node: (near.sources[node][0], near.targets[node][0])
        for node in levels
        if len(near.sources[node]) == len(near.targets[node]) == 1
        if levels.get(near.sources[node][0], -1) > levels[node]
        if near.targets[node][0] in levels and near.sources[near.targets[node][0]][1:]
    }
    levels = {node: level for node, level in levels.items() if node not in resamplers}
    links = [x for x in (*near.pairs, *resamplers.values()) if x[0] in levels and x[1] in levels]
    steps = collections.Counter(levels[b] - levels[a] for a, b in links)
    if min(steps[1], steps[-1]) < 2 or set(steps) != {-1, 0, 1}:
        return None
    depths, lines = _depths(levels, links), _lines(levels, links)
    cells = {node: (lines[node], depth) for node, depth in depths.items()}
    if len(set(cells.values())) < len(levels):
        return None
    return Pyramid(stem, cells, resamplers, heads[0] if heads else None, outputs)


def _resolutions(nodes: list[Node], near: _Neighbours) -> dict[Node, int]:
    """Returns the width of the image that each node gives. A head of several levels has none."""
    sizes: dict[Node, int] = {}
    for node in nodes:
        given = {sizes.get(source) for source in near.sources[node]}
        shape: Any = getattr(node.vertices[-1].type, "shape", ())
        if len(near.sources[node]) > 2 and len(given) > 2:
            continue
        if node is not nodes[0] and (None in given or not given):
            continue
        if len(shape) == 4 and node.form != "end" and type(shape[-1]) is int:
            sizes[node] = shape[-1]
        elif len(given) == 1 and (size := given.pop()):
            sizes[node] = size
    return sizes


def _depths(levels: dict[Node, int], links: list[Pair]) -> dict[Node, int]:
    """Returns each node's depth within its level, leaving a free path for edges between levels."""
    depths = dict.fromkeys(levels, 0)
    for _ in levels:
        before = dict(depths)
        for a, b in links:
            depths[b] = max(depths[b], depths[a] + (levels[a] == levels[b]))
            for source, reader in links if levels[a] != levels[b] else ():
                if source is a and levels[reader] == levels[a]:
                    depths[reader] = max(depths[reader], depths[b] + 1)
        if depths == before:
            return depths
    return {}


def _lines(levels: dict[Node, int], links: list[Pair]) -> dict[Node, int]:
    """Returns each node's line: one for each level, and one more for each branch in a level."""
    branches: dict[Node, int] = {}
    taken: set[Node] = set()
    for node, level in levels.items():
        source = next((a for a, b in links if b is node and levels[a] == level), None)
        fresh = 1 + max((n for x, n in branches.items() if levels[x] == level), default=0)
        branches[node] = 0 if source is None else fresh if source in taken else branches[source]
        taken.update([source] if source else [])
    order = sorted({(levels[node], branch) for node, branch in branches.items()})
    return {node: order.index((levels[node], branch)) for node, branch in branches.items()}
