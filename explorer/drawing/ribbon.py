"""Lays a diagram out as one long strip. Graphviz orders each rank and places it across the flow.

Here x runs across the flow and lengths run along it, whichever way the page has them.
"""

from __future__ import annotations

import collections
import itertools
from dataclasses import dataclass, field

from explorer.drawing import faces, text
from explorer.drawing.diagram import Cluster, Diagram, Edge, Node
from explorer.drawing.faces import Face
from explorer.drawing.graphviz import Graphviz
from explorer.drawing.ranks import Ranking, stub_names

PAD = 8.0  # between a cluster's frame and what it holds
STUB = 15.0  # the length of a stub's arrow
BESIDE = 6.0  # between a line and the text beside it
_APART = 14.0
_COMMON_WIDTH = 175.0


@dataclass(eq=False)
class Slot:
    """A place in a rank: for a node, for an edge that passes, or for a cluster's title."""

    rank: int
    clusters: tuple[Cluster, ...]
    node: Node | None = None
    title: Cluster | None = None
    breadth: float = 0
    length: float = 0
    left: float = 0  # how far it reaches from x, with its stubs
    right: float = 0
    shape: str = ""  # written beside the edge that leaves it
    stub_in: Face | None = None
    stub_out: Face | None = None
    x: float = 0


Link = tuple[Slot, Slot]


@dataclass(eq=False)
class Ribbon:
    diagram: Diagram
    ranking: Ranking
    is_down: bool
    rows: list[list[Slot]] = field(default_factory=list)
    slots: dict[Node | Cluster, Slot] = field(default_factory=dict)
    paths: dict[Edge, list[Slot]] = field(default_factory=dict)  # one slot in each rank on the way
    links: list[list[Link]] = field(default_factory=list)  # those that leave each rank
    last_ranks: dict[Cluster, int] = field(default_factory=dict)

    def turned(self, width: float, height: float) -> tuple[float, float]:
        """Across and along the flow, from the page's width and height; and the other way."""
        return (width, height) if self.is_down else (height, width)

    def shape_room(self, slot: Slot) -> tuple[float, float]:
        return self.turned(text.width(slot.shape), text.LINE) if slot.shape else (0, 0)

    @property
    def title_side(self) -> float:
        """The room at a cluster's side for its title, which a column has at its top."""
        return 0 if self.is_down else text.LINE


def lay_out(
    diagram: Diagram, ranking: Ranking, is_down: bool, is_terse: bool, graphviz: Graphviz
) -> Ribbon:
    ribbon = Ribbon(diagram, ranking, is_down)
    ribbon.rows = [[] for _ in range(1 + max(ranking.ranks.values()))]
    _add_nodes(ribbon)
    _add_paths(ribbon)
    _add_shapes(ribbon)
    _add_stubs(ribbon, is_terse)
    _add_titles(ribbon)
    slots = {slot: f"s{i}" for i, slot in enumerate(itertools.chain(*ribbon.rows))}
    positions = graphviz.positions(_dot(ribbon, slots), len(diagram.nodes))
    for slot, name in slots.items():
        slot.x = positions[name]
    for source, target in itertools.chain(*ribbon.links):
        if abs(source.x - target.x) < 2.5:  # Graphviz rounds
            target.x = source.x
    return ribbon


def _add_nodes(ribbon: Ribbon) -> None:
    nodes, ranks = ribbon.diagram.nodes, ribbon.ranking.ranks
    sized = {node: faces.node_face(node) for node in nodes}
    counts = collections.Counter(ranks[node] for node in nodes)
    # Boxes that follow one another look best at one width.
    chained = [n for n in nodes if n.form not in ("sign", "end") and counts[ranks[n]] == 1]
    common: dict[tuple[Cluster, ...], float] = collections.defaultdict(float)
    for node in chained if ribbon.is_down else ():
        if sized[node].width <= _COMMON_WIDTH:
            common[node.clusters[:1]] = max(common[node.clusters[:1]], sized[node].width)
    for node, face in sized.items():
        width = face.width
        if node.form not in ("sign", "end"):
            width = max(width, 56, common[node.clusters[:1]] * (counts[ranks[node]] == 1))
        breadth, length = ribbon.turned(width, face.height)
        slot = Slot(ranks[node], node.clusters, node, None, breadth, length, breadth / 2, breadth / 2)
        ribbon.slots[node] = slot
        ribbon.rows[slot.rank].append(slot)
        for cluster in node.clusters:
            ribbon.last_ranks[cluster] = max(ribbon.last_ranks.get(cluster, 0), slot.rank)


def _add_paths(ribbon: Ribbon) -> None:
    """All the edges of a node share one lane, and each leaves it just before its target."""
    ranks = ribbon.ranking.ranks
    leaving: dict[Node, list[Edge]] = {}
    for edge in ribbon.ranking.drawn:
        leaving.setdefault(edge.source, []).append(edge)
    for source, edges in leaving.items():
        lane = [ribbon.slots[source]]
        for rank in range(ranks[source] + 1, max(ranks[edge.target] for edge in edges)):
            ahead = [edge.target.clusters for edge in edges if ranks[edge.target] > rank]
            entered = tuple(x for x in _shared(ahead) if ranks[x] <= rank)
            not_left = tuple(x for x in source.clusters if ribbon.last_ranks[x] >= rank)
            lane.append(Slot(rank, max(entered, not_left, key=len)))
            ribbon.rows[rank].append(lane[-1])
        for edge in edges:
            passed = lane[: ranks[edge.target] - ranks[source]]
            ribbon.paths[edge] = [*passed, ribbon.slots[edge.target]]
    ribbon.links = [[] for _ in ribbon.rows]
    for link in {x: None for path in ribbon.paths.values() for x in itertools.pairwise(path)}:
        ribbon.links[link[0].rank].append(link)


def _shared(nests: list[tuple[Cluster, ...]]) -> list[Cluster]:
    return [cluster for cluster in nests[0] if all(cluster in nest for nest in nests)]


def _add_shapes(ribbon: Ribbon) -> None:
    """A shape is written where it changes, so an edge without one carries the last one above."""
    taken: dict[Node, set[str]] = collections.defaultdict(set)
    given: dict[Node, dict[str, None]] = collections.defaultdict(dict)
    for edge in ribbon.ranking.drawn:
        taken[edge.target].add(edge.shape)
        given[edge.source][edge.shape] = None
    for node, shapes in given.items():
        if taken[node] != set(shapes) and len(shapes) <= 2:
            ribbon.slots[node].shape = ", ".join(filter(None, shapes))


def _add_stubs(ribbon: Ribbon, is_terse: bool) -> None:
    names = stub_names(ribbon.ranking.stubs, is_terse)
    has_edge = {edge.source for edge in ribbon.ranking.drawn}
    arriving: dict[Node, list[str]] = {}
    for edge in ribbon.ranking.stubs:
        arriving.setdefault(edge.target, []).append(names[edge.source])
    for node, name in names.items():
        if name != node.label or node not in has_edge:
            slot = ribbon.slots[node]
            slot.stub_out = face = faces.stub_face([name])
            slot.right += STUB + ribbon.turned(face.width, face.height)[0]
    for node, sources in arriving.items():
        slot = ribbon.slots[node]
        slot.stub_in = face = faces.stub_face(sources)
        slot.left += STUB + ribbon.turned(face.width, face.height)[0]


def _add_titles(ribbon: Ribbon) -> None:
    """A title takes the slot of the first edge to enter its cluster, or one of its own."""
    paths = sorted(ribbon.paths.values(), key=lambda path: -path[-1].rank)
    order = {slot: path[-1].rank for path in paths for slot in path}
    for node in ribbon.diagram.nodes:
        for level, cluster in enumerate(node.clusters, 1):
            if cluster in ribbon.slots:
                continue
            rank, clusters = ribbon.ranking.ranks[cluster], node.clusters[:level]
            entering = [slot for slot in ribbon.rows[rank] if slot.clusters == clusters]
            slot = min(entering, key=order.__getitem__) if entering else Slot(rank, clusters)
            ribbon.rows[rank] += [] if entering else [slot]
            ribbon.slots[cluster], slot.title = slot, cluster
            label, detail = faces.title_faces(cluster, not ribbon.is_down)
            if ribbon.is_down:
                slot.left, slot.right = label.width + BESIDE, detail.width + BESIDE
                slot.length = max(label.height, detail.height) + 3
    for cluster in () if ribbon.is_down else reversed(ribbon.diagram.clusters):
        slot = ribbon.slots[cluster]
        rows = ribbon.rows[slot.rank + 1 : ribbon.last_ranks[cluster] + 1]
        held = sum(max(x.length for x in row) + PAD for row in rows)
        slot.length = max(2, title_length(cluster) - held)


def title_length(cluster: Cluster) -> float:
    return sum(face.width for face in faces.title_faces(cluster, True)) + 3 * PAD


def _spine(ribbon: Ribbon) -> set[Link]:
    """The links of the chain with the most nodes, which is kept straight."""
    best: dict[Slot, tuple[float, Link | None]] = collections.defaultdict(lambda: (0, None))
    for link in itertools.chain(*ribbon.links):
        source, target = link
        score = best[source][0] + (1 + len(source.node.steps) / 1e3 if source.node else 0.01)
        if score > best[target][0]:
            best[target] = (score, link)
    spine = set()
    link_up = max(best.values(), key=lambda found: found[0])[1] if best else None
    while link_up:
        spine.add(link_up)
        link_up = best[link_up[0]][1]
    return spine


def _ties(ribbon: Ribbon) -> list[tuple[Slot, Slot]]:
    """Unseen links that make the graph connected, which fixes every slot's rank for Graphviz."""
    leaders: dict[Slot, Slot] = {}

    def leader(slot: Slot) -> Slot:
        while slot in leaders:
            leaders[slot] = leaders.get(leaders[slot], leaders[slot])
            slot = leaders[slot]
        return slot

    def join(first: Slot, second: Slot) -> bool:
        first, second = leader(first), leader(second)
        if first is not second:
            leaders[second] = first
        return first is not second

    for link in itertools.chain(*ribbon.links):
        join(*link)
    ties = []
    for upper, lower in itertools.pairwise(ribbon.rows):
        pairs = [(a, b) for a in upper for b in lower if leader(a) is not leader(b)]
        pairs.sort(key=lambda pair: -len(_shared([x.clusters for x in pair])))
        ties += [pair for pair in pairs if join(*pair)]
    return ties


def _dot(ribbon: Ribbon, names: dict[Slot, str]) -> str:
    lines = [
        f"digraph {{ newrank=true; splines=none; nodesep={_APART / 72:.3f}; nslimit=20",
        'node [shape=box, fixedsize=true, label="", height=0.1]',
    ]
    inside: dict[tuple[Cluster, ...], list[str]] = collections.defaultdict(list)
    for slot, name in names.items():
        reach = max(slot.left, slot.right, ribbon.shape_room(slot)[0] + BESIDE * bool(slot.shape), 1)
        inside[slot.clusters].append(f"{name} [width={reach / 36:.3f}]")
    for number, clusters in sorted(enumerate(inside), key=lambda item: -len(item[1])):
        if clusters:
            margin = f"margin={PAD + ribbon.title_side + 2:g}"
            body = "\n".join([f"subgraph cluster{number} {{", margin, *inside[clusters], "}"])
            inside[clusters[:-1]].append(body)
    lines += inside[()]
    spine = _spine(ribbon)
    links = list(itertools.chain(*ribbon.links))
    fan_out, fan_in = (collections.Counter(link[end] for link in links) for end in (0, 1))
    for source, target in sorted(links, key=lambda link: link not in spine):
        is_chain = fan_out[source] == fan_in[target] == 1
        weight = 40 if (source, target) in spine else 12 if is_chain else 1
        lines.append(f"{names[source]} -> {names[target]} [weight={weight}]")
    lines += [f"{names[upper]} -> {names[lower]} [weight=2]" for upper, lower in _ties(ribbon)]
    return "\n".join([*lines, "}"])
