"""Draws each kernel as a frame around the user's ops that were fused into it."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from explorer.drawing.diagram.model import Cluster, Diagram, Legend, Node
from explorer.graph import Graph

Member = Node | Cluster


class Fusion:
    def __init__(self, dispatches: Iterable[Any], graph: Graph) -> None:
        self._graph = graph
        self._kernels: dict[int, list[int]] = collections.defaultdict(list)
        self._matmul_kernels: dict[int, int] = {}  # the kernel that runs each matmul, by handle
        for dispatch in dispatches:
            for handle in dispatch.handles:
                self._kernels[handle].append(dispatch.index)
            if dispatch.matmul_flops and (op := dispatch.main_op):
                self._matmul_kernels[op.handle] = dispatch.index

    def paint(self, diagram: Diagram) -> None:
        sources = collections.defaultdict(list)
        for edge in diagram.edges:
            sources[edge.target].append(edge.source)
        for _, run in itertools.groupby(diagram.nodes, lambda node: node.clusters):
            self._frame(list(run), sources)
        meaning = "ops fused into one kernel"
        if any(cluster.style == "repeat" for cluster in diagram.clusters):
            meaning += ", in a block's first copy"
        diagram.legends.append(Legend("Fusion", (("", meaning),)))

    def _of(self, node: Node) -> list[int]:
        ops = [vertex.op for vertex in node.vertices if vertex.op]
        return sorted({x for op in ops for h in op.handles for x in self._kernels.get(h, ())})

    def _frame(self, nodes: Sequence[Node], sources: dict[Node, list[Node]]) -> None:
        """Frames the nodes by kernel. A kernel gets a second frame if one would form a cycle."""
        frames: dict[int, Cluster] = {}
        owners: dict[Node, Member] = {}
        above: dict[Member, set[Member]] = collections.defaultdict(set)
        for node in nodes:
            kernels = self._of(node)
            feeders = {owners[source] for source in sources[node] if source in owners}
            member: Member = node
            if len(kernels) > 1 and node.form in ("block", "stack"):
                each = " each" if node.form == "stack" else ""
                node.notes.append(f"{len(kernels)} kernels{each}")
            elif kernels:
                handles = (h for vertex in node.vertices if vertex.op for h in vertex.op.handles)
                main = next(
                    (self._matmul_kernels[h] for h in handles if h in self._matmul_kernels), None
                )
                main = kernels[-1] if main is None else main
                frame = frames.get(main)
                if frame is None or _depends(feeders - {frame}, frame, above):
                    frame = frames[main] = Cluster(f"kernel {main}", style="kernel")
                member, node.clusters = frame, (*node.clusters, frame)
                others = [str(kernel) for kernel in kernels if kernel != main]
                if others and node.form != "sign":
                    few = f"also kernel{'s' if others[1:] else ''} {', '.join(others)}"
                    node.notes.append(f"+{len(others)} kernels" if others[2:] else few)
            owners[node] = member
            above[member] |= feeders - {member}


def _depends(owners: set[Member], frame: Cluster, above: dict[Member, set[Member]]) -> bool:
    seen, queue = set(owners), list(owners)
    for member in queue:
        queue += above[member] - seen
        seen |= above[member]
    return frame in seen
