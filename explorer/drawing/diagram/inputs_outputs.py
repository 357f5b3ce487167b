"""Merges or drops the inputs and outputs of a diagram, where they are many."""

import re
from typing import cast

from explorer.drawing.diagram.model import Edge, Node
from explorer.drawing.structure.vertices import paths_of


def find_side_outputs(nodes: list[Node], edges: list[Edge]) -> set[Node]:
    """Returns the outputs that only expose an intermediate result, except for carried state."""
    states = {node.label for node in nodes if node.vertices[0].kind == "input"}
    outputs = {x for x in nodes if x.vertices[0].kind == "output"}
    going_on = {
        edge.source
        for edge in edges
        if edge.target not in outputs and edge.target.phase == "forward"
    }
    final = {edge.target for edge in edges if edge.source not in going_on} & outputs
    side_outputs = {edge.target for edge in edges if edge.target.label not in states} & outputs
    named = {x for x in side_outputs for y in x.vertices if y.label or y.colour or y.is_named}
    return side_outputs - final - named if final else set()


def join_ends(nodes: list[Node]) -> list[Node]:
    """Merges the outputs of one node, and the tensors of one argument such as a key-value cache."""
    homes = {vertex: node for node in nodes for vertex in node.vertices}
    alike: dict[tuple[str, object], list[Node]] = {}
    for node in nodes:
        vertex, key = node.vertices[0], cast(object, node)
        if vertex.op is None and node.form == "end" and vertex.label:
            key = vertex.label, _stem(vertex.name)
        elif vertex.is_learned or node.form != "end" or (vertex.is_named and not node.clusters):
            pass
        elif vertex.kind == "output" and vertex.preds and not node.captions:
            key = (
                _stem(node.label) if "." in node.label else frozenset(map(homes.get, vertex.preds))
            )
        elif vertex.kind == "input" and _stem(node.label) != node.label:
            key = _stem(node.label)
        alike.setdefault((vertex.kind, (key, vertex.colour, node.clusters)), []).append(node)
    dropped = set()
    for (kind, _), (first, *others) in alike.items():
        is_tree = len({_stem(x.label) for x in (first, *others)}) == 1
        is_one = first.label.endswith("]") or len({x.label for x in (first, *others)}) == 1
        if len(others) > (0 if is_one else 2 if is_tree else 1):
            kept = others[-1] if kind == "output" else first  # so that it follows its sources
            kept.vertices = [node.vertices[0] for node in (first, *others)]
            kept.paths = paths_of(kept.vertices)
            is_stem = is_tree and not first.vertices[0].label
            kept.label = kept.name = _stem(first.label) if is_stem else first.label
            kept.captions = [f"{len(others) + 1} tensors" if is_tree else f"+{len(others)} more"]
            dropped |= {first, *others} - {kept}
    return [node for node in nodes if node not in dropped]


def _stem(name: str) -> str:
    return re.split(r"[.\[]", name)[0]
