"""What each node and cluster of a figure stands for, so that a viewer can link it to the graph."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from explorer.drawing.diagram import Box, Cluster, Diagram, Node
from explorer.drawing.overlays import handles_of
from explorer.drawing.steps import Step, Subject

_MOST_LISTED = 12
_UNPLACED = Box(0, 0, 0, 0)


@dataclass(frozen=True)
class Part:
    id: str
    kind: str  # "input", "output", "op", "module" or "repeat"; a cluster may also be a "kernel"
    label: str
    key: str  # what `expand=` and `collapse=` call it; empty if it cannot open or close
    module: str
    modules: tuple[str, ...]  # with those of its folded copies
    ops: tuple[int, ...]  # positions in the graph, with plumbing and folded copies
    handles: tuple[int, ...]
    inputs: tuple[int, ...]  # positions in the graph: the input that it is, or its weights
    description: str
    box: Box = _UNPLACED


def find_parts(subject: Subject, diagram: Diagram) -> dict[Node | Cluster, Part]:
    parts: dict[Node | Cluster, Part] = {}
    inside = collections.defaultdict(list)
    for number, node in enumerate(diagram.nodes):
        kind = "repeat" if node.form == "stack" else "module" if node.key else node.steps[0].kind
        parts[node] = _part(subject, f"n{number}", kind, node, node.steps)
        for cluster in node.clusters:
            inside[cluster] += node.steps
    for number, (cluster, steps) in enumerate(inside.items()):
        parts[cluster] = _part(subject, f"c{number}", cluster.style, cluster, steps)
    return parts


def _part(
    subject: Subject, id: str, kind: str, item: Node | Cluster, shown: Sequence[Step]
) -> Part:
    graph = subject.graph
    steps = [x for step in shown for x in (step, *step.twins)]
    ops = sorted(position for step in steps for position in step.ops)
    handles = sorted({x for position in ops for x in handles_of(graph.ops[position])})
    inputs = sorted({position for step in steps for position in step.inputs})
    depth = item.module.count(".") + 1
    paths = {".".join(x.origin.module.split(".")[:depth]): None for x in steps if item.module}
    names = list(dict.fromkeys(step.name for step in shown if step.op))
    lines = [
        item.label,
        _some(list(paths)),
        _some(names),
        _some([subject.name(position) for position in inputs]) if names else "",
        shown[0].origin.place if len(shown) == 1 and shown[0].origin.stack else "",
    ]
    description = "\n".join(dict.fromkeys(filter(None, lines)))
    numbers = tuple(ops), tuple(handles), tuple(inputs)
    return Part(id, kind, item.label, item.key, item.module, tuple(paths), *numbers, description)


def _some(names: Sequence[str]) -> str:
    return ", ".join([*names[:_MOST_LISTED], *["…"] * (len(names) > _MOST_LISTED)])
