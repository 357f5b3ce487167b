"""Finds attention by its ops: one fused op, or a softmax between two matmuls."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from explorer.analysis.tables import plural
from explorer.drawing.structure import labels
from explorer.drawing.structure.plumbing import base_name, scales_by_a_number
from explorer.drawing.structure.vertices import Vertex, readers_of
from explorer.graph import Graph, Op, Value
from explorer.recording.shapes import schemas

_NEAR = 8  # vertices between a projection or the scores and the op that takes them
_MASKING = -100  # a score to which this or less is added counts for nothing
_MAX_MASK_VALUES = 64  # values


class Attention(NamedTuple):
    core: Vertex  # the fused op, or the softmax
    matmuls: frozenset[Vertex]  # QK and PV, if the attention is not fused
    projections: tuple[Vertex | None, ...]  # of the query, the key and the value
    is_cross: bool


def mark_attention(graph: Graph, vertices: Sequence[Vertex]) -> list[Attention]:
    """Finds each attention, and sets its remarks: heads and mask on the core, and Q, K or V on the
    projections. A mixture's grouped matmul gets its number of experts."""
    readers, masks, found = readers_of(vertices), _MaskReader(graph), []
    for vertex in vertices:
        if vertex.op and labels.is_recorded(vertex.op) and vertex.origin.phase == "forward":
            name = base_name(vertex.name)
            if "scaled_dot_product" in name:
                found.append(_fused(vertex, masks))
            elif name.endswith("softmax") and (spelled := _spelled_out(vertex, readers, masks)):
                found.append(spelled)
            elif labels.is_grouped_matmul(vertex):
                vertex.remark = f"{vertex.op.operands[1].type.shape[0]} experts"
    return found


class _MaskReader:
    """Tells a mask from a bias, such as a table of relative positions, by how it is computed."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.producers: Mapping[Value, Op] = graph.producers()

    def words(self, term: Value, sign: int = 1) -> set[str]:
        """Returns "masked", "with bias" or both, for a term of the scores that has this sign."""
        found, queue = set(), [term]
        for value in queue:
            op = self.producers.get(value)
            if value.type.dtype == torch.bool or (
                op and any(_is_masking(x, sign) for x in op.args)
            ):
                found.add("masked")
            elif op is None and value.type.dtype.is_floating_point:
                found.add("masked" if "mask" in self._graph.names.get(value, "") else "with bias")
            elif op and value.type.dtype.is_floating_point:
                queue += [
                    x for x in op.operands if x not in queue and len(queue) < _MAX_MASK_VALUES
                ]
            if op and base_name(op.name) in ("where", "masked_fill"):  # what it keeps may be a bias
                queue += [
                    x for x in op.operands if x not in queue and len(queue) < _MAX_MASK_VALUES
                ]
        leaves = (self.producers.get(x) for x in queue)
        is_zero = all(x and (x.operands or base_name(x.name) == "zeros") for x in leaves)
        return found or (
            set() if is_zero and queue[-1].type.dtype.is_floating_point else {"with bias"}
        )


def _is_masking(argument: object, sign: int) -> bool:
    return isinstance(argument, int | float) and sign * argument <= _MASKING


def _fused(core: Vertex, masks: _MaskReader) -> Attention:
    assert core.op
    given = schemas.bind(core.op.target, core.op.args, core.op.kwargs)
    query, key, value = core.op.operands[:3]
    words = masks.words(given["attn_mask"]) if given.get("attn_mask") else set()
    words |= {"causal"} if given.get("is_causal") else set()
    return _marked(core, [(core, query), (core, key), (core, value)], query, words)


def unusual_scale(op: Op) -> list[str]:
    """Returns a caption for a fused op that scales by other than the root of its width."""
    if "scaled_dot_product" not in op.name or type(scale := op.kwargs.get("scale")) is not float:
        return []
    width = op.operands[0].type.shape[-1]
    if type(width) is not int or math.isclose(scale**2 * width, 1, rel_tol=1e-4):
        return []
    return [f"scale {scale:.3g}"]


def closed_scale(vertices: Sequence[Vertex]) -> list[str]:
    """Returns `unusual_scale` for a closed module with one attention, unless the module also scales
    something before it, as Whisper does its queries."""
    ops = [vertex.op for vertex in vertices if vertex.op]
    cores = [place for place, op in enumerate(ops) if "scaled_dot_product" in op.name]
    is_only_scale = len(cores) == 1 and not any(map(scales_by_a_number, ops[: cores[0]]))
    return unusual_scale(ops[cores[0]]) if is_only_scale else []


def _spelled_out(
    softmax: Vertex, readers: Mapping[Vertex, list[Vertex]], masks: _MaskReader
) -> Attention | None:
    before = list(_upstream(softmax))
    scores = next((x for x in before if _multiplies_data(x)), None)
    after = readers[softmax][:1]
    while after and not _multiplies_data(after[-1]) and len(after) < _NEAR:
        after += readers[after[-1]][:1] or after
    if not (scores and scores.op and softmax.op and after and after[-1].op):
        return None
    if not _multiplies_data(mix := after[-1]):
        return None
    words: set[str] = set()
    path = [*before[: before.index(scores) + 1]]
    for vertex, source in zip(path, [*path[1:], None], strict=True):
        assert vertex.op
        name, own = base_name(vertex.name), [x.value for x in vertex.preds.get(source, ())]  # type: ignore[arg-type]
        if name in ("masked_fill", "where"):
            words.add("masked")
        elif name == "add":
            words.update(*(masks.words(x) for x in vertex.op.operands if x not in own))
        elif name == "sub" and not any(scores in _upstream(x) for x in [*vertex.preds][1:]):
            # What is made of the scores themselves, such as their maximum, is no bias.
            words.update(*(masks.words(x, -1) for x in vertex.op.operands if x not in own))
        elif name == "baddbmm" and vertex.op.kwargs.get("beta", 1) != 0:
            words |= masks.words(vertex.op.operands[0])
    query, key = scores.op.operands[-2:]
    taken = [(scores, query), (scores, key), (mix, after[-1].op.operands[-1])]
    return _marked(softmax, taken, softmax.op.operands[0], words)


def _marked(
    core: Vertex, taken: list[tuple[Vertex, Value]], split: Value, words: set[str]
) -> Attention:
    """Sets an attention's remarks. `taken` has the query, key and value, each with its reader."""
    projections = tuple(_projection(*pair) for pair in taken)
    for projection in filter(None, projections):
        pairs = zip("QKV", projections, strict=True)
        projection.remark = ", ".join(letter for letter, x in pairs if x is projection)
    shape = split.type.shape
    heads = plural(shape[1], "head") if len(shape) == 4 and isinstance(shape[1], int) else ""
    core.remark = ", ".join(filter(None, (heads, *sorted(words))))
    query, key, _ = projections
    is_cross = bool(query and key and _origins(query, core).isdisjoint(_origins(key, core)))
    return Attention(core, frozenset(x for x, _ in taken) - {core}, projections, is_cross)


def _projection(vertex: Vertex, operand: Value) -> Vertex | None:
    """Returns the nearest layer that the operand is made from, if it is the attention's own."""
    queue = [x for x, views in vertex.preds.items() if any(v.value is operand for v in views)]
    for found in queue:
        if labels.is_weighted(found):
            return found if _is_within(found, vertex, slack=1) else None
        queue += [x for x in found.preds if x not in queue and len(queue) < 2 * _NEAR]
    return None


def _is_within(vertex: Vertex, core: Vertex, slack: int) -> bool:
    """Whether the vertex ran in the core's module, or in one up to `slack` levels further out."""
    scopes = core.origin.scopes[: max(0, len(core.origin.scopes) - slack)]
    return vertex.origin.scopes[: len(scopes)] == scopes


def _origins(projection: Vertex, core: Vertex) -> set[Vertex]:
    """Returns a projection's sources, through added positions and the module's own layers."""
    queue = [projection]
    for found in queue:
        is_own = len(core.origin.scopes) > 1 and _is_within(found, core, slack=0)
        adds_position = found in projection.preds and base_name(found.name) == "add"
        if found is projection or is_own or adds_position:
            queue += [x for x in found.preds if x not in queue and len(queue) < 2 * _NEAR]
    return set(queue)


def _upstream(vertex: Vertex) -> Iterator[Vertex]:
    for _ in range(_NEAR):
        if not vertex.preds or labels.is_weighted(vertex):
            return
        yield (vertex := next(iter(vertex.preds)))


def _multiplies_data(vertex: Vertex) -> bool:
    return labels.is_matmul(vertex) and not vertex.inputs
