"""Lays a diagram out as one long strip. Graphviz orders each rank and places it across the flow.

Here x runs across the flow and lengths run along it, whichever way the page has them.
"""

from __future__ import annotations

import collections
import itertools
from dataclasses import dataclass, field

from explorer.drawing.layout import font_metrics, node_text
from explorer.drawing.layout.graphviz import Graphviz
from explorer.drawing.layout.node_text import Face
from explorer.drawing.layout.ranks import Ranking, arriving_stubs, stub_names
from explorer.drawing.structure.diagram import Cluster, Diagram, Edge, Node

PAD = 8.0  # between a cluster's frame and what it holds
STUB = 15.0  # the length of a stub's arrow
BESIDE = 6.0  # between a line and the text beside it
PORT = 11.0  # between the edges that enter one node
SIDE_DOOR = 16.0  # beside a sign, for an edge that enters from the side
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
        return (
            self.turned(font_metrics.width(slot.shape), font_metrics.LINE) if slot.shape else (0, 0)
        )

    @property
    def title_side(self) -> float:
        """The room at a cluster's side for its title, which a column has at its top."""
        return 0 if self.is_down else font_metrics.LINE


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
    sized = {node: node_text.node_face(node) for node in nodes}
    counts = collections.Counter(ranks[node] for node in nodes)
    entering = collections.Counter(edge.target for edge in ribbon.ranking.drawn)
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
        reach = breadth / 2 + SIDE_DOOR * (node.form == "sign" and entering[node] > 1)
        if node.form != "sign":
            breadth = max(breadth, PORT * (entering[node] + 1))
            reach = breadth / 2
        slot = Slot(ranks[node], node.clusters, node, None, breadth, length, reach, reach)
        ribbon.slots[node] = slot
        ribbon.rows[slot.rank].append(slot)
        for cluster in node.clusters:
            ribbon.last_ranks[cluster] = max(ribbon.last_ranks.get(cluster, 0), slot.rank)


def _add_paths(ribbon: Ribbon) -> None:
    """The edges of a node share a lane for as long as they run through the same clusters."""
    ranks = ribbon.ranking.ranks
    lanes: dict[tuple[Slot, tuple[Cluster, ...]], Slot] = {}
    for edge in ribbon.ranking.drawn:
        path = [ribbon.slots[edge.source]]
        for rank in range(ranks[edge.source] + 1, ranks[edge.target]):
            entered = tuple(x for x in edge.target.clusters if ranks[x] <= rank)
            not_left = tuple(x for x in edge.source.clusters if ribbon.last_ranks[x] >= rank)
            key = path[-1], max(entered, not_left, key=len)
            if key not in lanes:
                lanes[key] = Slot(rank, key[1])
                ribbon.rows[rank].append(lanes[key])
            path.append(lanes[key])
        ribbon.paths[edge] = [*path, ribbon.slots[edge.target]]
    ribbon.links = [[] for _ in ribbon.rows]
    for link in {x: None for path in ribbon.paths.values() for x in itertools.pairwise(path)}:
        ribbon.links[link[0].rank].append(link)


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
    names = stub_names(ribbon.diagram, ribbon.ranking.stubs, is_terse)
    arriving: dict[Node, list[str]] = {}
    for node, name in arriving_stubs(ribbon.diagram, ribbon.ranking.stubs, names):
        arriving.setdefault(node, []).append(name)
    for node, name in names.items():
        if name != node.label or node.form != "end":  # an input is its own label
            slot = ribbon.slots[node]
            slot.stub_out = face = node_text.stub_face([name])
            slot.right = slot.breadth / 2 + STUB + ribbon.turned(face.width, face.height)[0]
    for node, sources in arriving.items():
        slot = ribbon.slots[node]
        slot.stub_in = face = node_text.stub_face(sources)
        slot.left = slot.breadth / 2 + STUB + ribbon.turned(face.width, face.height)[0]


def _add_titles(ribbon: Ribbon) -> None:
    """A title takes the slot of the first edge to enter its cluster, or one of its own."""
    order = _reading_order(ribbon)
    for node in ribbon.diagram.nodes:
        for level, cluster in enumerate(node.clusters, 1):
            if cluster in ribbon.slots:
                continue
            rank, clusters = ribbon.ranking.ranks[cluster], node.clusters[:level]
            entering = [slot for slot in ribbon.rows[rank] if slot.clusters == clusters]
            slot = min(entering, key=order.__getitem__) if entering else Slot(rank, clusters)
            ribbon.rows[rank] += [] if entering else [slot]
            ribbon.slots[cluster], slot.title = slot, cluster
            label, detail = node_text.title_faces(cluster, not ribbon.is_down)
            if ribbon.is_down:
                slot.left, slot.right = label.width + BESIDE, detail.width + BESIDE
                slot.length = max(label.height, detail.height) + 3
    for cluster in () if ribbon.is_down else reversed(ribbon.diagram.clusters):
        slot = ribbon.slots[cluster]
        rows = ribbon.rows[slot.rank + 1 : ribbon.last_ranks[cluster] + 1]
        held = sum(max(x.length for x in row) + PAD for row in rows)
        slot.length = max(PAD, title_length(cluster) - held)


def _reading_order(ribbon: Ribbon) -> dict[Slot, int]:
    """For each slot, the number of the first node that its lane leads to."""
    numbers = {node: number for number, node in enumerate(ribbon.diagram.nodes)}
    paths = sorted(ribbon.paths.items(), key=lambda item: -numbers[item[0].target])
    return {slot: numbers[edge.target] for edge, path in paths for slot in path[1:]}


def title_length(cluster: Cluster) -> float:
    return sum(face.width for face in node_text.title_faces(cluster, True)) + 3 * PAD


def _spine(ribbon: Ribbon) -> set[Link]:
    """The links of the chain with the most nodes, which is kept straight."""
    scores: dict[Slot, int] = collections.defaultdict(int)
    above: dict[Slot, list[Slot]] = collections.defaultdict(list)
    for source, target in itertools.chain(*ribbon.links):
        score = scores[source] + (100 if source.node else 1)
        if score > scores[target]:
            scores[target], above[target] = score, []
        if score == scores[target]:
            above[target].append(source)
    spine: set[Link] = set()
    slots = [slot for row in reversed(ribbon.rows) for slot in row]
    ends = set(slots).difference(link[0] for link in itertools.chain(*ribbon.links))
    slot = max((slot for slot in slots if slot in ends), key=scores.__getitem__)
    while above[slot]:
        middle = above[slot][(len(above[slot]) - 1) // 2]
        spine.add((middle, slot))
        slot = middle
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
        pairs.sort(key=lambda pair: -len({*pair[0].clusters} & {*pair[1].clusters}))
        ties += [pair for pair in pairs if join(*pair)]
    return ties


def _dot(ribbon: Ribbon, names: dict[Slot, str]) -> str:
    lines = [
        "digraph { newrank=true; ordering=out; splines=none; nslimit=20",
        f"nodesep={_APART / 72:.3f}",
        'node [shape=box, fixedsize=true, label="", height=0.1]',
    ]
    inside: dict[tuple[Cluster, ...], list[str]] = collections.defaultdict(list)
    for slot, name in names.items():
        reach = max(
            slot.left, slot.right, ribbon.shape_room(slot)[0] + BESIDE * bool(slot.shape), 1
        )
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
    order = _reading_order(ribbon)
    for source, target in sorted(links, key=lambda link: order[link[1]]):
        is_chain = fan_out[source] == fan_in[target] == 1
        # Graphviz narrows each cluster with a weight of 128, which must not bend a chain.
        weight = 2000 if (source, target) in spine else 1000 if is_chain else 2
        lines.append(f"{names[source]} -> {names[target]} [weight={weight}]")
    lines += [f"{names[upper]} -> {names[lower]} [weight=4]" for upper, lower in _ties(ribbon)]
    return "\n".join([*lines, "}"])
