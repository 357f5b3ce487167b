"""Finds attention by its ops, whether they are one fused op or a softmax between two products."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from explorer.analysis.tables import plural
from explorer.drawing.structure import labels
from explorer.drawing.structure.plumbing import base_name
from explorer.drawing.structure.vertices import Vertex
from explorer.graph import Graph, Value
from explorer.recording.shapes import schemas

_NEAR = 8  # vertices between a projection or the scores and the op that takes them


class Attention(NamedTuple):
    core: Vertex  # the fused op, or the softmax
    remark: str  # "12 heads, causal"
    is_cross: bool


def mark_attention(graph: Graph, vertices: Sequence[Vertex]) -> list[Attention]:
    """Gives each one's core its heads and mask, and its projections their letters. A product
    that stands for a mixture's experts gets their number."""
    readers: dict[Vertex, list[Vertex]] = {}
    for vertex in vertices:
        for source in vertex.sources:
            readers.setdefault(source, []).append(vertex)
    found = []
    for vertex in vertices:
        if vertex.op and labels.is_recorded(vertex.op) and vertex.origin.phase == "forward":
            name = base_name(vertex.name)
            if "scaled_dot_product" in name:
                found.append(_fused(vertex))
            elif name.endswith("softmax") and (spelled := _spelled_out(vertex, readers, graph)):
                found.append(spelled)
            elif labels.is_grouped_product(vertex):
                vertex.remark = f"{vertex.op.operands[1].type.shape[0]} experts"
    return found


def _fused(core: Vertex) -> Attention:
    assert core.op
    given = schemas.bind(core.op.target, core.op.args, core.op.kwargs)
    query, key, value = core.op.operands[:3]
    mask = "causal" if given.get("is_causal") else "masked" if given.get("attn_mask") else ""
    return _marked(core, [(core, query), (core, key), (core, value)], query, mask)


def _spelled_out(
    softmax: Vertex, readers: dict[Vertex, list[Vertex]], graph: Graph
) -> Attention | None:
    before = list(_upstream(softmax))
    scores = next((x for x in before if _multiplies_data(x)), None)
    after = readers.get(softmax, [])[:1]
    while after and not _multiplies_data(after[-1]) and len(after) < _NEAR:
        after += readers.get(after[-1], [])[:1] or after
    if not (scores and scores.op and softmax.op and after and after[-1].op):
        return None
    if not _multiplies_data(mix := after[-1]):
        return None
    between = [softmax, *before[: before.index(scores)]]
    ops = [graph.ops[position] for vertex in between for position in vertex.ops]
    masks = ("masked_fill", "where", "add")
    is_masked = any(base_name(op.name) in masks and len(op.operands) > 1 for op in ops)
    query, key = scores.op.operands[-2:]
    taken = [(scores, query), (scores, key), (mix, after[-1].op.operands[-1])]
    return _marked(softmax, taken, softmax.op.operands[0], "masked" if is_masked else "")


def _marked(core: Vertex, taken: list[tuple[Vertex, Value]], split: Value, mask: str) -> Attention:
    """`taken` has the query, the key and the value, each with the vertex that takes it."""
    projections = [_projection(*pair) for pair in taken]
    for projection in filter(None, projections):
        pairs = zip("QKV", projections, strict=True)
        projection.remark = ", ".join(letter for letter, x in pairs if x is projection)
    shape = split.type.shape
    heads = plural(shape[1], "head") if len(shape) == 4 and isinstance(shape[1], int) else ""
    core.remark = ", ".join(filter(None, (heads, mask)))
    query, key, _ = projections
    is_cross = bool(query and key and query.sources.keys().isdisjoint(key.sources))
    return Attention(core, core.remark, is_cross)


def _projection(vertex: Vertex, operand: Value) -> Vertex | None:
    """The nearest product with a weight, among what the operand is made from."""
    queue = [x for x, views in vertex.sources.items() if any(v.value is operand for v in views)]
    for found in queue:
        if labels.is_product(found) and found.inputs:
            return found
        queue += [x for x in found.sources if x not in queue and len(queue) < 2 * _NEAR]
    return None


def _upstream(vertex: Vertex) -> Iterator[Vertex]:
    for _ in range(_NEAR):
        if not vertex.sources or (vertex.inputs and labels.is_product(vertex)):
            return
        yield (vertex := next(iter(vertex.sources)))


def _multiplies_data(vertex: Vertex) -> bool:
    return labels.is_product(vertex) and not vertex.inputs
