"""What each node and cluster of a figure stands for, so that a viewer can link it to the graph."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from explorer.drawing import formulas
from explorer.drawing.diagram.model import Box, Cluster, Diagram, Node
from explorer.drawing.structure.vertices import AnnotatedGraph, Vertex
from explorer.graph import Graph

_MAX_LISTED = 12
_UNPLACED = Box(0, 0, 0, 0)


@dataclass(frozen=True)
class FigurePart:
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
    paths: tuple[str, ...]  # what `labels=`, `colors=`, `hide=` and `groups=` call it
    box: Box = _UNPLACED


class _Covered(NamedTuple):
    """What a vertex and its folded copies stand for. Each cluster around it reuses this."""

    ops: list[int]
    handles: list[int]
    inputs: list[int]
    modules: list[str]

    @classmethod
    def of(cls, vertex: Vertex, graph: Graph) -> _Covered:
        copies = vertex.all_copies
        ops = [position for copy in copies for position in copy.ops]
        return cls(
            ops,
            [handle for position in ops for handle in graph.ops[position].handles],
            [position for copy in copies for position in copy.inputs],
            [copy.origin.module for copy in copies],
        )


def find_parts(annotated: AnnotatedGraph, diagram: Diagram) -> dict[Node | Cluster, FigurePart]:
    parts: dict[Node | Cluster, FigurePart] = {}
    inside: dict[Cluster, dict[Vertex, _Covered]] = collections.defaultdict(dict)
    for number, node in enumerate(diagram.nodes):
        kind = "repeat" if node.form == "stack" else "module" if node.key else node.vertices[0].kind
        contents = {vertex: _Covered.of(vertex, annotated.graph) for vertex in node.vertices}
        parts[node] = _part(annotated, f"n{number}", kind, node, contents)
        for cluster in node.clusters:
            inside[cluster] |= contents
    for number, (cluster, contents) in enumerate(inside.items()):
        parts[cluster] = _part(annotated, f"c{number}", cluster.style, cluster, contents)
    return parts


def _part(
    annotated: AnnotatedGraph,
    id: str,
    kind: str,
    item: Node | Cluster,
    contents: dict[Vertex, _Covered],
) -> FigurePart:
    shown, columns = list(contents), zip(*contents.values(), strict=True)
    *positions, modules = (dict.fromkeys(itertools.chain(*column)) for column in columns)
    ops, handles, inputs = (tuple(sorted(found)) for found in positions)
    depth = item.module.count(".") + 1
    paths = {".".join(x.split(".", depth)[:depth]): None for x in modules if item.module}
    names = list(dict.fromkeys(vertex.name for vertex in shown if vertex.op))
    label = formulas.as_typed(item.label)
    lines = [
        label,
        _some(list(paths)) if item.key else _some(item.paths),
        _some(names),
        _some([annotated.name(position) for position in inputs[: _MAX_LISTED + 1]])
        if names
        else "",
        _place(shown[0]) if len(shown) == 1 else "",
    ]
    description = "\n".join(dict.fromkeys(filter(None, lines)))
    numbers = ops, handles, inputs
    return FigurePart(
        id, kind, label, item.key, item.module, tuple(paths), *numbers, description, item.paths
    )


def _place(vertex: Vertex) -> str:
    """Returns the vertex's line, unless it is in a cell, whose number changes with each run."""
    stack = vertex.origin.stack
    return stack[-1].place if stack and not stack[-1].cell else ""


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MAX_LISTED]) + (", …" if len(names) > _MAX_LISTED else "")
