"""Names each module for what it computes, as a paper would, whatever its class is called."""

from collections.abc import Collection, Sequence

from explorer.drawing.structure import labels
from explorer.drawing.structure.attention import Attention
from explorer.drawing.structure.outline import CHOSEN, PHASE, REPEAT, UPDATE, Group, is_sum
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
        if attention and not group.is_container:
            return _stack_name(attention, convolutions)
        return "Mixture of experts" if "topk" in names and not attention else ""
    if attention:
        if sums > 1 or (sums and linears > 4):
            return "Decoder block" if any(x.is_cross for x in attention) else "Transformer block"
        return "Cross-attention" if attention[0].is_cross else "Attention"
    if "topk" in names:
        is_alone = linears == 1 and not any(map(labels.is_grouped_product, vertices))
        return "Router" if is_alone else "Mixture of experts"
    if any(map(labels.is_grouped_product, vertices)):
        return "Feed-forward"
    if convolutions > 1:
        return "Residual block" if any(map(is_sum, vertices)) else _resampling(vertices)
    if {"sin", "cos"} <= set(names) and linears < 2:
        return "Rotary embedding"
    if linears > 1:
        return "Feed-forward"
    if linears or convolutions:
        return ""
    if "embedding" in names:
        if not any(vertex.sources for vertex in vertices):
            return "Position embedding"
        return "" if len(names) == 1 else "Embedding"
    if "rsqrt" in names and "mean" in names:
        return "LayerNorm" if "sub" in names else "RMSNorm"
    if names in (["pow", "sum", "pow"], ["pow", "sum", "sqrt"]):
        return "L2 norm"
    if {"tanh", "pow"} <= set(names) or "erf" in names:
        return "GELU"
    return _GATES.get(names[0], "") if len(names) == 1 and group.kind != REPEAT else ""


def _stack_name(attention: Sequence[Attention], convolutions: int) -> str:
    if any(x.is_cross for x in attention):
        return "Decoder"
    if any("causal" in x.remark for x in attention):
        return "Causal transformer"
    return "Vision transformer" if convolutions == 1 else "Encoder"


def _resampling(vertices: Sequence[Vertex]) -> str:
    words = " ".join(map(labels.vertex_label, vertices))
    return "Up block" if "Up" in words else "Down block" if "Pool " in words else "Conv block"
