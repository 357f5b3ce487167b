"""Lays a diagram out as one long strip. Graphviz orders each rank and places it across the flow.

Here x runs across the flow and lengths run along it, whichever way the page has them.
"""

from __future__ import annotations

import collections
import enum
import itertools
import math
from dataclasses import dataclass, field

from explorer.drawing import font_metrics
from explorer.drawing.diagram.model import Cluster, Diagram, Edge, Node
from explorer.drawing.layout import node_text
from explorer.drawing.layout.graphviz import Graphviz
from explorer.drawing.layout.node_text import TextBlock
from explorer.drawing.layout.ranks import Ranking, arriving_stubs, stub_names

PAD = 8.0  # between a cluster's frame and what it holds
STUB = 15.0  # the length of a stub's arrow
BESIDE = 6.0  # between a line and the text beside it
TRACK = 7.0  # between parallel lines
PORT = 11.0  # between the edges that enter one node
SIDE_ENTRY = 16.0  # beside a sign, for an edge that enters from the side
_APART = 14.0  # between neighbours in a rank
_COMMON_WIDTH = 175.0  # boxes up to this wide get equal widths
_MAX_SLOTS_TO_REORDER = 400
_NARROWER = 1.1  # the factor by which another order must be narrower than the code's
_SHAPES_WIDTH = 150.0  # for the shapes of several tensors that leave one node
# A node whose edges meet it off its middle, so that text on one side takes no room on the other.
_OFF_CENTRE_NODE = (
    'shape=plain, fixedsize=false, label=<<table border="0" cellspacing="0" cellpadding="0"><tr>'
    '<td width="{}"></td><td port="line" width="2" height="7"></td><td width="{}"></td>'
    "</tr></table>>"
)
_SMALL_FORMS = ("sign", "end", "port")


class _Order(enum.Enum):
    """An order of the slots in a rank. The later ones are tried only if edges cross."""

    CODE = "branches in the order of the code, and residuals on the right"
    SPINE = "the longest chain on the left of all that branches from it"
    FREE = "any with residuals on the right"
    ANY = "any"


@dataclass(eq=False)
class RankSlot:
    """A place in a rank: for a node, for an edge that passes, or for a cluster's title."""

    rank: int
    clusters: tuple[Cluster, ...]
    node: Node | None = None
    title: Cluster | None = None
    breadth: float = 0  # across the flow
    length: float = 0  # along the flow
    left: float = 0  # how far it reaches from x, with its stubs
    right: float = 0
    shape: str = ""  # written beside the edge that leaves it
    is_label: bool = False  # `shape` holds the author's label
    stub_in: TextBlock | None = None
    stub_out: TextBlock | None = None
    spread: float = 0  # half the width of the parallel lines that leave it as one link
    x: float = 0


Link = tuple[RankSlot, RankSlot]


@dataclass(eq=False)
class LayeredGraph:
    """A diagram in ranks, where each edge has a slot (a dummy node) in every rank it crosses."""

    diagram: Diagram
    ranking: Ranking
    is_down: bool
    rows: list[list[RankSlot]] = field(default_factory=list)
    slots: dict[Node | Cluster, RankSlot] = field(default_factory=dict)
    paths: dict[Edge, list[RankSlot]] = field(default_factory=dict)  # a slot in each rank
    links: list[list[Link]] = field(default_factory=list)  # those that leave each rank
    last_ranks: dict[Cluster, int] = field(default_factory=dict)

    def oriented(self, width: float, height: float) -> tuple[float, float]:
        """Converts (width, height) to (across, along) the flow, or back."""
        return (width, height) if self.is_down else (height, width)

    def shape_room(self, slot: RankSlot) -> tuple[float, float]:
        if not slot.shape:
            return 0, 0
        across, along = self.oriented(font_metrics.width(slot.shape), font_metrics.LINE)
        return across + slot.spread, along

    @property
    def title_side(self) -> float:
        """The room at a cluster's side for its title, which a column has at its top."""
        return 0 if self.is_down else font_metrics.LINE


def lay_out(
    diagram: Diagram, ranking: Ranking, is_down: bool, is_terse: bool, graphviz: Graphviz
) -> LayeredGraph:
    layered = LayeredGraph(diagram, ranking, is_down)
    layered.rows = [[] for _ in range(1 + max(ranking.ranks.values()))]
    _add_nodes(layered)
    _add_paths(layered)
    _add_shapes(layered)
    _add_stubs(layered, is_terse)
    _add_titles(layered)
    slots = {slot: f"s{i}" for i, slot in enumerate(itertools.chain(*layered.rows))}
    best: tuple[tuple[float, float], dict[RankSlot, float]] = (math.inf, 0), {}
    for order in _Order if len(slots) <= _MAX_SLOTS_TO_REORDER else [_Order.CODE]:
        if order in (_Order.FREE, _Order.ANY) and not best[0][0]:
            break
        positions = graphviz.positions(_dot(layered, slots, order), len(diagram.nodes))
        reaches = {slot: _extents(layered, slot) for slot in slots}
        xs = {x: positions[slots[x]] + (left - right) / 2 for x, (left, right) in reaches.items()}
        breadth = max(xs[x] + reaches[x][1] for x in xs) - min(xs[x] - reaches[x][0] for x in xs)
        cost = _crossings(layered, xs), breadth * (1 if order is _Order.CODE else _NARROWER)
        best = (cost, xs) if cost < best[0] else best
    for slot, x in best[1].items():
        slot.x = x
    for upper, lower in itertools.chain(*layered.links):
        if abs(upper.x - lower.x) < 2.5:  # Graphviz rounds
            lower.x = upper.x
    return layered


def _crossings(layered: LayeredGraph, xs: dict[RankSlot, float]) -> int:
    pairs = (pair for links in layered.links for pair in itertools.combinations(links, 2))
    return sum((xs[a] - xs[c]) * (xs[b] - xs[d]) < 0 for (a, b), (c, d) in pairs)


def _add_nodes(layered: LayeredGraph) -> None:
    nodes, ranks = layered.diagram.nodes, layered.ranking.ranks
    sized = {node: node_text.node_block(node) for node in nodes}
    counts = collections.Counter(ranks[node] for node in nodes)
    entering = collections.Counter(edge.target for edge in layered.ranking.drawn)
    # Boxes that follow one another look best at one width.
    chained = [n for n in nodes if n.form not in _SMALL_FORMS and counts[ranks[n]] == 1]
    common: dict[tuple[Cluster, ...], float] = collections.defaultdict(float)
    for node in chained if layered.is_down else ():
        if sized[node].width <= _COMMON_WIDTH:
            common[node.clusters[:1]] = max(common[node.clusters[:1]], sized[node].width)
    for node, block in sized.items():
        width = block.width
        if node.form not in _SMALL_FORMS:
            width = max(width, 56, common[node.clusters[:1]] if counts[ranks[node]] == 1 else 0)
        breadth, length = layered.oriented(width, block.height)
        reach = breadth / 2 + (SIDE_ENTRY if entering[node] > 1 else 0)
        if node.form not in ("sign", "port"):
            breadth = max(breadth, PORT * (entering[node] + 1))
            reach = breadth / 2
        slot = RankSlot(ranks[node], node.clusters, node, None, breadth, length, reach, reach)
        layered.slots[node] = slot
        layered.rows[slot.rank].append(slot)
        for cluster in node.clusters:
            layered.last_ranks[cluster] = max(layered.last_ranks.get(cluster, 0), slot.rank)


def _add_paths(layered: LayeredGraph) -> None:
    """Routes edges through the ranks. Those of one node share a lane within the same clusters."""
    ranks = layered.ranking.ranks
    lanes: dict[tuple[RankSlot, tuple[Cluster, ...], object], RankSlot] = {}
    for edge in layered.ranking.drawn:
        path = [layered.slots[edge.source]]
        label_rank = layered.ranking.labels.get((edge.source, edge.target), 0)
        for rank in range(ranks[edge.source] + 1, ranks[edge.target]):
            entered = tuple(x for x in edge.target.clusters if ranks[x] <= rank)
            not_left = tuple(x for x in edge.source.clusters if layered.last_ranks[x] >= rank)
            own = edge.target if edge.look.label and rank >= label_rank else None
            key = path[-1], max(entered, not_left, key=len), own
            if key not in lanes:
                lanes[key] = RankSlot(rank, key[1])
                layered.rows[rank].append(lanes[key])
            path.append(lanes[key])
        layered.paths[edge] = [*path, layered.slots[edge.target]]
    edge_counts = collections.Counter((edge.source, edge.target) for edge in layered.paths)
    for edge, path in layered.paths.items():
        for slot in path[:-1]:
            slot.spread = max(slot.spread, TRACK * (edge_counts[edge.source, edge.target] - 1) / 2)
    layered.links = [[] for _ in layered.rows]
    for link in {x: None for path in layered.paths.values() for x in itertools.pairwise(path)}:
        layered.links[link[0].rank].append(link)


def _add_shapes(layered: LayeredGraph) -> None:
    """Labels an edge with its shape only where the shape changes."""
    taken: dict[Node, set[str]] = collections.defaultdict(set)
    given: dict[Node, dict[str, None]] = collections.defaultdict(dict)
    for edge in layered.ranking.drawn:
        taken[edge.target].add(edge.shape)
        given[edge.source][edge.shape] = None
    for node, shapes in given.items():
        is_said = node.form == "port" or not shapes.keys().isdisjoint(node.captions)
        if taken[node] != set(shapes) and not is_said:
            listed = list(filter(None, shapes))
            is_long = listed[1:] and font_metrics.width(", ".join(listed)) > _SHAPES_WIDTH
            layered.slots[node].shape = ", ".join([listed[0], "…"] if is_long else listed)
    for edge, path in layered.paths.items():
        rank = layered.ranking.labels.get((edge.source, edge.target), path[0].rank)
        slot = path[rank - path[0].rank]
        if edge.look.label and not slot.is_label:
            slot.shape, slot.is_label = ", ".join(filter(None, (edge.look.label, slot.shape))), True


def _add_stubs(layered: LayeredGraph, is_terse: bool) -> None:
    names = stub_names(layered.diagram, layered.ranking.stubs, is_terse)
    arriving: dict[Node, list[str]] = {}
    for node, name in arriving_stubs(layered.diagram, layered.ranking.stubs, names):
        arriving.setdefault(node, []).append(name)
    for node, name in names.items():
        if name != node.label or node.form != "end":  # an input is its own label
            slot = layered.slots[node]
            slot.stub_out = block = node_text.stub_block([name])
            slot.right = slot.breadth / 2 + STUB + layered.oriented(block.width, block.height)[0]
    for node, sources in arriving.items():
        slot = layered.slots[node]
        slot.stub_in = block = node_text.stub_block(sources)
        slot.left = slot.breadth / 2 + STUB + layered.oriented(block.width, block.height)[0]


def _add_titles(layered: LayeredGraph) -> None:
    """Gives each cluster's title the slot of the first edge that enters, or one of its own."""
    order = _reading_order(layered)
    for node in layered.diagram.nodes:
        for level, cluster in enumerate(node.clusters, 1):
            if cluster in layered.slots:
                continue
            rank, clusters = layered.ranking.ranks[cluster], node.clusters[:level]
            entering = [slot for slot in layered.rows[rank] if slot.clusters == clusters]
            slot = min(entering, key=order.__getitem__) if entering else RankSlot(rank, clusters)
            layered.rows[rank] += [] if entering else [slot]
            layered.slots[cluster], slot.title = slot, cluster
            label, detail = node_text.title_blocks(cluster, not layered.is_down)
            if layered.is_down:
                slot.left, slot.right = label.width + BESIDE, detail.width + BESIDE
                slot.length = max(label.height, detail.height) + 3
    for cluster in () if layered.is_down else reversed(layered.diagram.clusters):
        slot = layered.slots[cluster]
        rows = layered.rows[slot.rank + 1 : layered.last_ranks[cluster] + 1]
        held = sum(max(x.length for x in row) + PAD for row in rows)
        slot.length = max(PAD, title_length(cluster) - held)


def _reading_order(layered: LayeredGraph) -> dict[RankSlot, int]:
    """Returns, for each slot, the number of the first node that its lane leads to."""
    numbers = {node: number for number, node in enumerate(layered.diagram.nodes)}
    if any(edge.is_residual for edge in layered.paths):  # they go right, so outputs go left
        numbers |= {node: -1 for node in numbers if node.vertices[0].kind == "output"}
    paths = sorted(layered.paths.items(), key=lambda item: -numbers[item[0].target])
    return {slot: numbers[edge.target] for edge, path in paths for slot in path[1:]}


def title_length(cluster: Cluster) -> float:
    return sum(block.width for block in node_text.title_blocks(cluster, True)) + 3 * PAD


def _spine(layered: LayeredGraph) -> set[Link]:
    """Returns the links of the chain with the most nodes, which is kept straight."""
    scores: dict[RankSlot, int] = collections.defaultdict(int)
    above: dict[RankSlot, list[RankSlot]] = collections.defaultdict(list)
    for source, target in itertools.chain(*layered.links):
        score = scores[source] + (100 if source.node else 1)
        if score > scores[target]:
            scores[target], above[target] = score, []
        if score == scores[target]:
            above[target].append(source)
    spine: set[Link] = set()
    slots = [slot for row in reversed(layered.rows) for slot in row]
    ends = set(slots).difference(link[0] for link in itertools.chain(*layered.links))
    slot = max((slot for slot in slots if slot in ends), key=scores.__getitem__)
    while above[slot]:
        middle = above[slot][(len(above[slot]) - 1) // 2]
        spine.add((middle, slot))
        slot = middle
    return spine


def _residual_lanes(layered: LayeredGraph, spine: set[Link]) -> list[Link]:
    """Pairs each spine slot with any residual lane that passes it, and must be on its right."""
    middles = {slot.rank: slot for link in spine for slot in link}
    lanes = (x for edge, path in layered.paths.items() if edge.is_residual for x in path[1:-1])
    pairs = ((middles.get(lane.rank, lane), lane) for lane in dict.fromkeys(lanes))
    return [(a, b) for a, b in pairs if a is not b and a.clusters == b.clusters]


def _invisible_links(layered: LayeredGraph) -> list[tuple[RankSlot, RankSlot]]:
    """Returns invisible links that connect the graph, so that Graphviz keeps every slot's rank."""
    leaders: dict[RankSlot, RankSlot] = {}

    def leader(slot: RankSlot) -> RankSlot:
        while slot in leaders:
            leaders[slot] = leaders.get(leaders[slot], leaders[slot])
            slot = leaders[slot]
        return slot

    def join(first: RankSlot, second: RankSlot) -> bool:
        first, second = leader(first), leader(second)
        if first is not second:
            leaders[second] = first
        return first is not second

    for link in itertools.chain(*layered.links):
        join(*link)
    ties = []
    for upper, lower in itertools.pairwise(layered.rows):
        pairs = [(a, b) for a in upper for b in lower if leader(a) is not leader(b)]
        pairs.sort(key=lambda pair: -len({*pair[0].clusters} & {*pair[1].clusters}))
        ties += [pair for pair in pairs if join(*pair)]
    return ties


def _extents(layered: LayeredGraph, slot: RankSlot) -> tuple[float, float]:
    """Returns the room that a slot needs left and right of its line."""
    shape = layered.shape_room(slot)[0] + BESIDE if slot.shape else 0
    left, right = (max(x, slot.spread + 1) for x in (slot.left, max(slot.right, shape)))
    if abs(left - right) < _APART:
        return max(left, right), max(left, right)
    return 2 * math.ceil(left / 2), 2 * math.ceil(right / 2)  # so that the middle is a whole number


def _dot(layered: LayeredGraph, names: dict[RankSlot, str], order: _Order) -> str:
    lines = [
        "digraph { newrank=true; splines=none; nslimit=20",
        "ordering=out; remincross=false" if order in (_Order.CODE, _Order.SPINE) else "",
        f"nodesep={_APART / 72:.3f}",
        'node [shape=box, fixedsize=true, label="", height=0.1]',
    ]
    inside: dict[tuple[Cluster, ...], list[str]] = collections.defaultdict(list)
    ports: dict[RankSlot, str] = {}
    for slot, name in names.items():
        left, right = _extents(layered, slot)
        off_centre = _OFF_CENTRE_NODE.format(left - 1, right - 1)
        look = f"width={left / 36:.3f}" if left == right else off_centre
        inside[slot.clusters].append(f"{name} [{look}]")
        ports[slot] = name if left == right else f"{name}:line:c"
    for number, clusters in sorted(enumerate(inside), key=lambda item: -len(item[1])):
        if clusters:
            margin = f"margin={PAD + layered.title_side + 2:g}"
            body = "\n".join([f"subgraph cluster{number} {{", margin, *inside[clusters], "}"])
            inside[clusters[:-1]].append(body)
    lines += inside[()]
    spine = _spine(layered)
    links = list(itertools.chain(*layered.links))
    fan_out, fan_in = (collections.Counter(link[end] for link in links) for end in (0, 1))
    numbers, first = _reading_order(layered), spine if order is _Order.SPINE else set()
    for source, target in sorted(
        links, key=lambda link: (fan_out[link[0]] < 2 or link not in first, numbers[link[1]])
    ):
        is_chain = fan_out[source] == fan_in[target] == 1
        # Graphviz narrows each cluster with a weight of 128, which must not bend a chain.
        weight = 2000 if (source, target) in spine else 1000 if is_chain else 2
        lines.append(f"{ports[source]} -> {ports[target]} [weight={weight}]")
    for node, lane in _residual_lanes(layered, spine) if order is not _Order.ANY else ():
        lines.append(f"{names[node]} -> {names[lane]} [minlen=0]")
    lines += [
        f"{names[upper]} -> {names[lower]} [weight=4]" for upper, lower in _invisible_links(layered)
    ]
    return "\n".join([*lines, "}"])
