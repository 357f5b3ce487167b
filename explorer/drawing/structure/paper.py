"""Names modules as a paper would. A conventional name needs an exact match of the structure; any
other module keeps the name of its class, in words."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence

from explorer.drawing.structure import captions, labels
from explorer.drawing.structure.attention import Attention
from explorer.drawing.structure.outline import (
    PHASE,
    UPDATE,
    USER_GROUP,
    Group,
    is_sum,
    residual_span,
)
from explorer.drawing.structure.plumbing import base_name, is_standard
from explorer.drawing.structure.vertices import Vertex, readers_of
from explorer.graph import Graph

_GATES = {"gelu": "GELU", "silu": "SiLU", "relu": "ReLU"}
_ARITHMETIC = {"add", "sub", "mul", "div", "pow", "neg"}
_ACTIVATIONS = {"gelu", "silu", "relu", "tanh", "erf", "sigmoid", "leaky_relu", "elu", "hardtanh"}
_ACTIVATIONS |= {"hardswish", "mish", "softplus", "prelu_kernel"}
_DROPOUT = {"native_dropout", "bernoulli"}
# By whether each attention of the block is a cross-attention.
_BLOCKS = {(False,): "Transformer block", (False, True): "Decoder block"}
# As attribute names, these say more than the class of the module.
_OWN_NAMES = ("encoder", "decoder", "backbone")

Names = dict[tuple[str, str], str]  # by a module's path and its class


def conventional_names(graph: Graph, root: Group, attention: Sequence[Attention]) -> Names:
    """Returns the names. `root` must be unfolded and unedited, so that no op is missing."""
    matcher, names, unmatched = _Matcher(graph, root, attention), {}, set()
    for group in root.descendants():
        is_plain = group.kind in (PHASE, UPDATE) or group.is_lowered or group.is_compound
        if not is_plain and group.phase == "forward":
            name = matcher.name(group)
            names[group.address, group.kind] = name
            is_own_class = not (group.is_layer or group.is_container or is_standard(group.kind))
            unmatched.update([group.kind] if is_own_class and not name else [])
    # A class that matches only in some places, or only in some of its calls, does so by chance.
    return {
        key: x for key, x in names.items() if key[1] not in unmatched or x.lower() in _OWN_NAMES
    }


def name_groups(root: Group, names: Names) -> None:
    for group in root.descendants():
        if group.phase == "forward" and group.kind != USER_GROUP:
            group.title = names.get((group.address, group.kind), "")
            if group.kind.endswith("()"):
                group.words = captions.class_in_words(group.kind.removesuffix("()"))
            elif group.path and not (group.is_container or group.is_region):
                name = captions.kind_label(group) if group.is_layer else group.kind
                is_spelled = not group.is_layer or re.fullmatch(r"\w+Embedding", name)
                group.words = captions.class_in_words(name) if is_spelled else ""
    for vertex in root.vertices:
        name = captions.name_in_words(vertex.name) if vertex.is_learned else vertex.name
        vertex.title = "" if vertex.op else name.replace("_", " ")


class _Matcher:
    def __init__(self, graph: Graph, root: Group, attention: Sequence[Attention]) -> None:
        self._producers = graph.producers()
        self._readers = readers_of(root.vertices)
        self._attention = {x.core: x for x in attention}
        self._residuals: Mapping[Vertex, Vertex] = {
            vertex: start for vertex in root.vertices if (start := residual_span(vertex))
        }

    def name(self, group: Group) -> str:
        ops = [vertex for vertex in group.vertices if vertex.op]
        attention = [self._attention[x] for x in ops if x in self._attention]
        if not ops:
            return ""
        if (own := group.path.rpartition(".")[2]) in _OWN_NAMES and not group.is_layer:
            return own.title()
        if attention:
            name = self._attending(ops, attention)
            return name.replace("Transformer", "Encoder") if "Encoder" in group.kind else name
        if _is_mixture(ops):
            return "Mixture of experts"
        if group.parent and _is_mixture(group.parent.vertices):
            if "topk" in _names(ops) and sum(map(labels.is_weighted, ops)) == 1:
                return "Router"
            if "topk" not in _names(ops) and any(map(labels.is_grouped_matmul, ops)):
                return "Feed-forward"
        if _is_feed_forward(ops):
            return "Feed-forward"
        if self._is_residual_block(ops):
            return "Residual block"
        return "Position embedding" if self._embeds_positions(ops) else _elementwise_name(ops)

    def _attending(self, ops: list[Vertex], attention: list[Attention]) -> str:
        """Matches attention alone, or the sublayers of the Transformer with their residuals."""
        projections = {x for each in attention for x in each.projections}
        matmuls = {x for each in attention for x in each.matmuls}
        if None in projections or not projections <= set(ops):
            return ""
        if any(map(_attends_in_windows, attention)):
            return ""
        if any(labels.is_matmul(x) and not x.inputs and x not in matmuls for x in ops):
            return ""
        others = [x for x in ops if labels.is_weighted(x) and x not in projections]
        # A rotary embedding and a spelled-out GELU have sums too, but theirs go round no layer.
        main = [x.index for x in (*others, *projections, *(each.core for each in attention)) if x]
        skips = ((self._residuals[x].index, x) for x in ops if x in self._residuals)
        sums = [x for start, x in skips if any(start < n < x.index for n in main)]
        crossing = [x.is_cross for x in attention]
        is_projected_back = all(x.index > attention[0].core.index for x in others)
        if len(attention) == 1 and not sums and is_projected_back:
            return "" if others[1:] else "Cross-attention" if crossing[0] else "Attention"
        if len(sums) != len(attention) + 1 or not all(map(labels.is_matmul, others)):
            return ""
        tail = [x for x in ops if sums[-2].index < x.index < sums[-1].index]
        layers = [x for x in tail if labels.is_weighted(x)]
        if len(others) != len(attention) + len(layers) or not layers:
            return ""
        last = [x for x in tail if layers[0].index <= x.index <= layers[-1].index]
        return _BLOCKS.get(tuple(crossing), "") if _is_feed_forward(last) else ""

    def _is_residual_block(self, ops: list[Vertex]) -> bool:
        """Whether the ops are convolutions of one input, plus that input or its projection."""
        sums, entering = [x for x in ops if is_sum(x)], _entering(ops)
        allowed = {"convolution", "add"} | _ACTIVATIONS | _DROPOUT
        joins = [x for x in ops if len(x.preds) > 1]
        if len(sums) != 1 or len(entering) != 1 or joins != sums:
            return False
        if not all(name in allowed or "norm" in name for name in _names(ops)):
            return False

        def convolutions(vertex: Vertex) -> int:
            if vertex in entering or not vertex.preds:
                return 0
            return labels.is_weighted(vertex) + convolutions(next(iter(vertex.preds)))

        counts = sorted(map(convolutions, sums[0].preds))
        is_whole = sum(counts) == sum(map(labels.is_weighted, ops))
        return is_whole and len(counts) == 2 and counts[0] <= 1 and 2 <= counts[1] <= 3

    def _embeds_positions(self, ops: list[Vertex]) -> bool:
        """Whether the ops look a table up at 0, 1, 2... to add to the tokens' embedding."""
        if _names(ops) != ["embedding"] or ops[0].preds or not ops[0].op:
            return False
        indices = self._producers.get(ops[0].op.operands[1])
        while indices and len(indices.operands) == 1:
            indices = self._producers.get(indices.operands[0])
        readers = self._readers[ops[0]]
        is_added = len(readers) == 1 and is_sum(readers[0])
        return is_added and indices is not None and base_name(indices.name) == "arange"


def _names(ops: Collection[Vertex]) -> list[str]:
    return [base_name(vertex.name) for vertex in ops]


def _entering(ops: Collection[Vertex]) -> set[Vertex]:
    return {source for vertex in ops for source in vertex.preds} - set(ops)


def _attends_in_windows(attention: Attention) -> bool:
    """Whether an image was cut into windows on its way to the projections."""
    query = attention.projections[0]
    views = (
        [x for chains in query.preds.values() for chain in chains for x in chain] if query else []
    )
    return any(len(view.value.type.shape) > 4 for view in views)


def _is_mixture(ops: Sequence[Vertex]) -> bool:
    """Whether the ops are a mixture of experts: a linear router's top k, and the experts."""
    names = _names(ops)
    if "topk" not in names or any(x == "convolution" or "attention" in x for x in names):
        return False
    before = ops[: names.index("topk")]
    if sum(map(labels.is_weighted, before)) != 1 or any("norm" in x or x == "rsqrt" for x in names):
        return False
    is_scattered = "index_add" in names and sum(map(labels.is_weighted, ops)) > 2
    return is_scattered or any(map(labels.is_grouped_matmul, ops))


def _is_feed_forward(ops: Sequence[Vertex]) -> bool:
    """Whether the ops are a widening Linear, an activation or gate, and a Linear back."""
    layers, names = [x for x in ops if labels.is_weighted(x)], set(_names(ops))
    if len(layers) not in (2, 3) or not all(map(labels.is_matmul, layers)):
        return False
    *widening, last = layers
    entering = _entering(ops)
    if len(entering) != 1 or any(x.preds.keys() != entering for x in widening):
        return False
    rest = [x for x in ops if x not in layers]
    if not set(_names(rest)) <= _ARITHMETIC | _ACTIVATIONS | _DROPOUT or not names & _ACTIVATIONS:
        return False
    after = set(_names([x for x in rest if x.index > last.index])) - _DROPOUT - {"mul", "div"}
    if after or any(not entering.isdisjoint(x.preds) for x in rest):
        return False
    assert widening[0].op and last.op
    width, hidden = widening[0].op.operands[-2].type.shape[-1], last.op.operands[-2].type.shape[-1]
    return bool(last.type.shape[-1] == width and type(hidden) is int and hidden > width)


def _elementwise_name(ops: Sequence[Vertex]) -> str:
    """Matches a norm or an activation that is spelled out in ops."""
    names = _names(ops)
    if len(_entering(ops)) != 1:
        return ""
    if len(names) == 1:
        return _GATES.get(names[0], "")
    if names in (["pow", "sum", "pow"], ["pow", "sum", "sqrt"]):
        return "L2 norm"
    core = [x for x in names if x not in ("add", "mul")]
    means = [x.op.args[1] for x in ops if x.op and base_name(x.name) == "mean" and x.op.args[1:]]
    if core == ["pow", "mean", "rsqrt"] and list(means[0] if means else ()) == [-1]:
        return "RMSNorm"
    constants = {
        round(x, 4) for vertex in ops if vertex.op for x in vertex.op.args if type(x) is float
    }
    return "GELU" if core == ["pow", "tanh"] and 0.0447 in constants else ""
