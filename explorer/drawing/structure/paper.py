"""Names each module for what it computes, as a paper would, whatever its class is called."""

from collections.abc import Collection, Sequence

from explorer.drawing.structure import labels
from explorer.drawing.structure.attention import Attention
from explorer.drawing.structure.outline import CHOSEN, PHASE, REPEAT, UPDATE, Group
from explorer.drawing.structure.plumbing import base_name
from explorer.drawing.structure.vertices import Vertex

_GATES = {"gelu": "GELU", "silu": "SiLU", "relu": "ReLU"}


def name_groups(root: Group, attention: Sequence[Attention], residuals: Collection[Vertex]) -> None:
    cores = {x.core: x for x in attention}
    for group in root.descendants():
        is_plain = group.kind in (PHASE, UPDATE, CHOSEN) or group.is_lowered or group.is_compound
        if not is_plain and group.vertices[0].origin.phase == "forward":
            group.title = _name(group, [cores[x] for x in group.vertices if x in cores], residuals)


def _name(group: Group, attention: Sequence[Attention], residuals: Collection[Vertex]) -> str:
    vertices = group.vertices
    names = [base_name(vertex.name) for vertex in vertices]
    sums = sum(vertex in residuals for vertex in vertices)
    linears = sum(labels.is_product(x) and bool(x.inputs) for x in vertices)
    convolutions = names.count("convolution")
    if group.is_container or any(x.copies > 1 and not x.is_layer for x in group.descendants()):
        return "Mixture of experts" if "topk" in names and not attention else ""
    if attention:
        if sums > 1 or (sums and linears > 4):
            return "Decoder block" if any(x.is_cross for x in attention) else "Transformer block"
        return "Cross-attention" if attention[0].is_cross else "Attention"
    if "topk" in names:
        return "Router" if linears == 1 else "Mixture of experts"
    if convolutions > 1:
        return "Residual block" if sums else "Conv block"
    if linears > 1:
        return "Feed-forward"
    if linears or convolutions:
        return ""
    if "embedding" in names:
        return "" if len(names) == 1 else "Embedding"
    if "rsqrt" in names and "mean" in names:
        return "LayerNorm" if "sub" in names else "RMSNorm"
    if {"sin", "cos"} <= set(names):
        return "Rotary embedding"
    if {"tanh", "pow"} <= set(names) or "erf" in names:
        return "GELU"
    return _GATES.get(names[0], "") if len(names) == 1 and group.kind != REPEAT else ""
