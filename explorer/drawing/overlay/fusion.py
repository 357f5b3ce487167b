"""Draws each kernel as a frame around the user's ops that were fused into it."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from explorer.analysis.tables import plural
from explorer.drawing.structure.diagram import Cluster, Diagram, Legend, Node
from explorer.graph import Graph

Member = Node | Cluster


class Fusion:
    def __init__(self, dispatches: Iterable[Any], graph: Graph) -> None:
        self._graph = graph
        self._kernels: dict[int, list[int]] = collections.defaultdict(list)
        for dispatch in dispatches:
            for handle in dispatch.handles:
                self._kernels[handle].append(dispatch.index)

    def paint(self, diagram: Diagram) -> None:
        sources = collections.defaultdict(list)
        for edge in diagram.edges:
            sources[edge.target].append(edge.source)
        for _, run in itertools.groupby(diagram.nodes, lambda node: node.clusters):
            self._frame(list(run), sources)
        meaning = "ops fused into one kernel"
        if any(cluster.style == "repeat" for cluster in diagram.clusters):
            meaning += ", in a block's first copy"
        diagram.legend = Legend("Fusion", (("", meaning),))

    def _of(self, node: Node) -> list[int]:
        ops = [vertex.op for vertex in node.vertices if vertex.op]
        return sorted({x for op in ops for h in op.handles for x in self._kernels.get(h, ())})

    def _frame(self, nodes: Sequence[Node], sources: dict[Node, list[Node]]) -> None:
        """A kernel gets a second frame where joining its first would make the frames a cycle."""
        frames: dict[int, Cluster] = {}
        owners: dict[Node, Member] = {}
        above: dict[Member, set[Member]] = collections.defaultdict(set)
        for node in nodes:
            kernels = self._of(node)
            feeders = {owners[source] for source in sources[node] if source in owners}
            member: Member = node
            if len(kernels) > 1 and node.form in ("block", "stack"):
                node.note = f"{len(kernels)} kernels" + (" each" if node.form == "stack" else "")
            elif kernels:
                *earlier, last = kernels
                frame = frames.get(last)
                if frame is None or _depends(feeders - {frame}, frame, above):
                    frame = frames[last] = Cluster(f"kernel {last}", style="kernel")
                member, node.clusters = frame, (*node.clusters, frame)
                if earlier and node.form != "sign":
                    node.note = f"+{plural(len(earlier), 'kernel')}"
            owners[node] = member
            above[member] |= feeders - {member}


def _depends(owners: set[Member], frame: Cluster, above: dict[Member, set[Member]]) -> bool:
    seen, queue = set(owners), list(owners)
    for member in queue:
        queue += above[member] - seen
        seen |= above[member]
    return frame in seen
