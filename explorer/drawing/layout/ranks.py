"""Puts nodes in ranks along the flow, and picks the edges that are drawn as stubs."""

from __future__ import annotations

import bisect
import collections
import graphlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from explorer.drawing import font_metrics
from explorer.drawing.diagram.model import Cluster, Diagram, Edge, Node

Member = Node | Cluster
_LONG = 4  # ranks of nodes that a long edge spans
_VERY_LONG = 32  # an edge that spans more is always a stub
_MAX_PER_RANK = 6
_NAME_WIDTH = 150


@dataclass(frozen=True)
class Ranking:
    """A cluster has a rank of its own, above its nodes, for its title."""

    ranks: dict[Member, int]
    drawn: list[Edge]
    stubs: list[Edge]
    labels: dict[tuple[Node, Node], int]  # a label's rank, if its source has other edges


def rank(diagram: Diagram, stubs_for_all_long_edges: bool) -> Ranking:
    ranks = _ranks(diagram.nodes, diagram.edges, set(), set(), 0)
    levels = sorted({ranks[node] for node in diagram.nodes})

    def span(edge: Edge) -> int:
        ends = (bisect.bisect(levels, ranks[node]) for node in (edge.target, edge.source))
        return next(ends) - next(ends)

    latest: dict[Node, Edge] = {}
    for edge in sorted(diagram.edges, key=span):
        latest.setdefault(edge.target, edge)
    long = {edge for edge in diagram.edges if span(edge) >= _LONG and not edge.is_residual}
    stubs: dict[Edge, None] = {}
    for edge in diagram.edges:
        phases = [node.phase for node in (edge.source, edge.target)]
        if phases[0] != phases[1]:
            # The gradient's way back from the loss is the one edge that joins two phases.
            is_stub = phases[1] == "optimizer" and len(edge.target.clusters) > 0
            is_stub |= latest[edge.target] is not edge or span(edge) >= _LONG
        else:
            is_stub = edge in long and (stubs_for_all_long_edges or span(edge) > _VERY_LONG)
        if is_stub and not (edge.look.label or edge.look.colour):
            stubs[edge] = None
    drawn = [edge for edge in diagram.edges if edge not in stubs]
    joined = {node for edge in drawn for node in (edge.source, edge.target)}
    lone = {node for node in diagram.nodes if node not in joined and node.role != "end"}
    notes = _room_for_labels(drawn)
    detours = [Edge(*x, "") for (a, b), note in notes.items() for x in ((a, note), (note, b))]
    ranks = _ranks([*diagram.nodes, *notes.values()], [*diagram.edges, *detours], lone, set(), 0)
    labels = {ends: ranks.pop(note) for ends, note in notes.items()}
    return Ranking(ranks, drawn, list(stubs), labels)


def _room_for_labels(edges: Sequence[Edge]) -> dict[tuple[Node, Node], Node]:
    """Returns a node to rank in place of each label that cannot stand right below its source."""
    notes = {}
    for edge in (x for x in edges if x.look.label):
        if any(x.source is edge.source and x.target is not edge.target for x in edges):
            shared = tuple(x for x in edge.source.clusters if x in edge.target.clusters)
            notes[edge.source, edge.target] = Node("", [], shared)
    return notes


def _ranks(
    nodes: Sequence[Node], edges: Sequence[Edge], lone: set[Node], fed: set[Node], level: int
) -> dict[Member, int]:
    """Returns the ranks inside one cluster. Inner clusters are ranked whole, so none interleave.

    `fed` are the nodes with an edge from outside the cluster, and `lone` those with only stubs.
    """
    owners = {node: node.clusters[level] if node.clusters[level:] else node for node in nodes}
    members: dict[Member, list[Node]] = {}
    for node, member in owners.items():
        members.setdefault(member, []).append(node)
    before: dict[Member, dict[Member, None]] = {member: {} for member in members}
    inside: dict[Member, list[Edge]] = {member: [] for member in members}
    for edge in edges:
        source, target = owners[edge.source], owners[edge.target]
        if source is target:
            inside[source].append(edge)
        else:
            before[target][source] = None
    for first, second in itertools.pairwise(member for member in members if member in lone):
        before[second][first] = None  # nodes with only stubs would otherwise make one wide row
    entered = fed | {
        edge.target for edge in edges if owners[edge.source] is not owners[edge.target]
    }
    inner = {
        member: _ranks(members[member], inside[member], lone, entered, level + 1)
        for member in members
        if isinstance(member, Cluster)
    }
    heights = {
        member: 2 + max(inner[member].values()) if member in inner else 1 for member in members
    }
    ranks = _schedule(before, heights, {owners[node] for node in nodes if node in fed})
    for cluster, offsets in inner.items():
        ranks |= {member: ranks[cluster] + 1 + offset for member, offset in offsets.items()}
    return ranks


def _schedule(
    before: dict[Member, dict[Member, None]], heights: dict[Member, int], fed: set[Member]
) -> dict[Member, int]:
    """Ranks as early as possible, except that an unfed chain sinks to just above its reader."""
    order = list(graphlib.TopologicalSorter(before).static_order())
    after: dict[Member, list[Member]] = {member: [] for member in order}
    ranks: dict[Member, int] = {}
    per_rank: collections.Counter[int] = collections.Counter()
    for member in order:
        ranks[member] = max((ranks[x] + heights[x] for x in before[member]), default=0)
        while (before[member] or member in fed) and per_rank[ranks[member]] >= _MAX_PER_RANK:
            ranks[member] += 1
        per_rank[ranks[member]] += bool(before[member] or member in fed)
        for source in before[member]:
            after[source].append(member)
    loose: set[Member] = set()
    for member in order:
        if member not in fed and all(x in loose and len(after[x]) == 1 for x in before[member]):
            loose.add(member)
    for member in reversed(order):
        if member in loose and after[member]:
            ranks[member] = min(ranks[x] for x in after[member]) - heights[member]
    for member in order:
        if isinstance(member, Node) and member.form == "end" and member in loose and after[member]:
            _clear_of_clusters(member, ranks, heights)
    used = sorted({ranks[member] + i for member in order for i in range(heights[member])})
    return {member: bisect.bisect_left(used, ranks[member]) for member in order}


def _clear_of_clusters(input: Node, ranks: dict[Member, int], heights: dict[Member, int]) -> None:
    """Moves an input that is level with a cluster's end, such as a decoder's, to a new rank."""
    below = ranks[input] + 1
    ends = {x: ranks[x] + heights[x] for x in ranks if isinstance(x, Cluster) and ranks[x] < below}
    if max(ends.values(), default=0) == below:
        ranks |= {x: rank + 1 for x, rank in ranks.items() if rank >= below or x is input}


def stub_names(diagram: Diagram, stubs: Sequence[Edge], letters_only: bool) -> dict[Node, str]:
    """Returns a label for each source of stubs: its name if short and unique, or a letter.
    `letters_only` saves room in a training step, where every layer has stubs."""
    needed = {edge.source for edge in (*stubs, *diagram.carries)}
    sources = [node for node in diagram.nodes if node in needed]
    letters_only &= len({node.phase for node in diagram.nodes}) > 1
    own = {node: node.name or _short_name(node) for node in sources}
    counts = collections.Counter(own.values())
    letters = (
        name
        for length in itertools.count(1)
        for name in map("".join, itertools.product("ABCDEFGHJKLMNPQRSTUVWXYZ", repeat=length))
        if name not in counts
    )

    def is_clear(node: Node) -> bool:
        limit = 24 if letters_only else _NAME_WIDTH
        has_word = any(char.isalpha() for char in own[node])
        return has_word and counts[own[node]] == 1 and font_metrics.width(own[node]) <= limit

    return {node: own[node] if is_clear(node) else next(letters) for node in sources}


def _short_name(node: Node) -> str:
    """Returns the label of a forward op, which has no name of its own."""
    return node.label if node.phase == "forward" and node.form != "sign" else ""


def arriving_stubs(
    diagram: Diagram, stubs: Sequence[Edge], names: dict[Node, str]
) -> list[tuple[Node, str]]:
    carried = [(edge.target, f"last {names[edge.source]}") for edge in diagram.carries]
    return [*dict.fromkeys((edge.target, names[edge.source]) for edge in stubs), *carried]
