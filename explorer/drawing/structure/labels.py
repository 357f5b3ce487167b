"""Says what an op or a layer is, in the words of a paper."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

from explorer.drawing.structure.plumbing import base_name, is_in_linear
from explorer.drawing.structure.vertices import Vertex
from explorer.graph import Op, Value, is_symbolic
from explorer.graph.types import EdgeLabel
from explorer.recording.shapes.schemas import per_axis

SIGNS = {"add": "+", "mul": "×", "sub": "−", "div": "÷"}
RECURRENT = ("LSTM", "GRU", "RNN")
_MATMULS = ("addmm", "mm", "bmm", "matmul", "linear", "baddbmm", "mv", "addmv")
_POOL = re.compile(r"(max|avg)_pool(\d)d")
_WORDS = {
    "cat": "Concat",
    "topk": "Top-k",
    "grouped_mm": "Grouped MatMul",
    "constant_pad_nd": "Pad",
    "elu": "ELU",
    "gelu": "GELU",
    "gru": "GRU",
    "lstm": "LSTM",
    "leaky_relu": "LeakyReLU",
    "mkldnn_rnn_layer": "LSTM layer",
    "mse_loss": "MSE loss",
    "nll_loss_forward": "NLL loss",
    "nll_loss": "NLL loss",
    "rand": "Uniform noise",
    "rand_like": "Uniform noise",
    "randn": "Gaussian noise",
    "randn_like": "Gaussian noise",
    "relu": "ReLU",
    "safe_softmax": "Softmax",
    "silu": "SiLU",
    "threshold": "ReLU",
    "zeros_like": "Zeros",
}
_FAMILIES = {
    "scaled_dot_product": "Attention",
    "multi_head_attention": "Attention",
    "batch_norm": "BatchNorm",
    "upsample": "Upsample",
    "adaptive_avg_pool": "AdaptiveAvgPool",
}
_ROLES = {
    "attention": "attention|attn|lstm|gru|rnn",
    "norm": "norm",
    "weights": "conv(?!er)|linear|matmul|mm$|dispatch|dot_general",
    "activation": "[ei]lu|sigmoid|tanh|softmax|swish|mish|softplus|activation",
    "pool": "pool|upsample",
    "embedding": "embed",
}


def is_recorded(op: Op) -> bool:
    """Whether the op is PyTorch's, as opposed to an op of an MLIR stage."""
    return op.target is not None or op.name.startswith(("aten.", "explorer."))


@functools.lru_cache(maxsize=4096)
def role_of(label: str) -> str:
    return next((role for role, words in _ROLES.items() if re.search(words, label.lower())), "op")


def shape_text(type: Any) -> str:
    """Returns text such as "1×64×56×56" for a TensorType or the text of an MLIR type."""
    if type is None:
        return ""
    if isinstance(type, EdgeLabel):
        return str(type)
    if not isinstance(type, str):
        dims = (f"({d})" if is_symbolic(d) and d.is_Add else str(d) for d in type.shape)
        return "×".join(dims).replace(" ", "") or "scalar"
    if found := re.search(r"<\[([\d?, ]*)\]|(?:tensor|memref|vector)<((?:[\d?]+x)*)", type):
        return "×".join(re.findall(r"[\d?]+", found[1] or found[2] or "")) or "scalar"
    return type if type.isalnum() else ""


def is_matmul(vertex: Vertex) -> bool:
    return vertex.op is not None and base_name(vertex.name) in _MATMULS


def is_weighted(vertex: Vertex) -> bool:
    """Whether it is a linear layer or a convolution."""
    is_convolution = vertex.op is not None and base_name(vertex.name) == "convolution"
    return bool(vertex.inputs) and (is_convolution or is_matmul(vertex))


def is_grouped_matmul(vertex: Vertex) -> bool:
    """Whether it multiplies each row by the weights of that row's expert."""
    return bool(vertex.op and vertex.inputs) and base_name(vertex.name) == "grouped_mm"


def plain_label(op: Op) -> str:
    return op.name.removeprefix("aten.").removesuffix(".default") if is_recorded(op) else op.name


def vertex_label(vertex: Vertex) -> str:
    op = vertex.op
    if op is None or not is_recorded(op):
        return vertex.name
    name = base_name(op.name)
    if vertex.origin.phase == "backward":
        forward = re.sub("(_dense)?_backward(_data)?$", "", name)
        return f"∂ {_word(forward)}" if forward != name else _word(name)
    if sized := _sized_label(vertex, op, name):
        return sized
    if name == "mul" and op.args[1:] and op.args[0] is op.args[1]:
        return "Square"
    if len(op.args) > 1 and type(op.args[1]) in (int, float):
        if name == "rsub":
            return f"{op.args[1]:.3g} − x"
        if name in (*SIGNS, "pow"):
            return f"{_word(name)} {op.args[1]:.3g}"
    if name in SIGNS and type(alpha := op.kwargs.get("alpha", 1)) in (int, float) and alpha != 1:
        return f"{_word(name)}, alpha {alpha:.3g}"
    if op.name.startswith("explorer.") and op.target is not None:
        return getattr(op.target, "__name__", None) or _word(name)
    return _word(name)


def layer_label(kind: str, vertices: Sequence[Vertex]) -> str:
    """Returns what the layer computes if it is one matmul, convolution or pool, or its class."""
    name = re.sub(r"(?<=.)([123]d|Activation)$", "", kind).removeprefix("NonDynamicallyQuantizable")
    name = re.sub(r".+(?=(RMSNorm|LayerNorm|RotaryEmbedding)$)", "", name)
    name = re.sub(r"^(?!Sin|Learned|Rel|Abs)[A-Z][a-z]+(?=\w*Position(al)?Embedding$)", "", name)
    if vertices[0].origin.phase == "backward":
        return f"∂ {name}"
    settings = next((x.settings for x in vertices[0].origin.scopes if x.kind == kind), "")
    if kind in RECURRENT and (sizes := re.match(r"\d+, (\d+)(?:.*num_layers=(\d+))?", settings)):
        return f"{kind} {sizes[1]}" + (f", {sizes[2]} layers" if sizes[2] else "")
    sized = [_sized_label(s, s.op, base_name(s.name)) for s in vertices if s.op]
    found = [label for label in sized if label]
    return found[0] if len(found) == 1 and len(vertices) <= 2 else name


@functools.cache
def _word(name: str) -> str:
    family = next((word for part, word in _FAMILIES.items() if part in name), "")
    if name in _MATMULS:
        return "MatMul"
    name = name.removeprefix("native_").removesuffix("_with_indices")
    return family or _WORDS.get(name) or "".join(x[:1].upper() + x[1:] for x in name.split("_"))


def _sized_label(vertex: Vertex, op: Op, name: str) -> str:
    shape = getattr(op.results[0].type, "shape", ()) if op.results else ()
    if not shape:
        return ""
    if name == "convolution" and len(op.args) == 9:
        return _convolution(op, shape[1])
    is_linear = len(vertex.preds) <= 1 or is_in_linear(op, name)
    if name in _MATMULS and vertex.inputs and is_linear:
        return f"Linear {shape[-1]}"
    if name == "mean" and op.args[1:] and _are_image_axes(op.args[0], op.args[1]):
        return "Global AvgPool"
    if name == "embedding":
        return f"Embedding {shape[-1]}"
    if (pool := _POOL.match(name)) and len(op.args) > 1:
        window = per_axis(op.args[1], int(pool[2]))
        stride = per_axis(op.args[2], int(pool[2])) if op.args[2:] and op.args[2] else window
        return f"{pool[1].title()}Pool {_window(window)}{_stride(stride, '/')}"
    return ""


def _are_image_axes(tensor: Any, axes: Any) -> bool:
    is_batch_of_images = isinstance(tensor, Value) and len(tensor.type.shape) == 4
    return is_batch_of_images and sorted(axis % 4 for axis in axes or ()) == [2, 3]


def _convolution(op: Op, channels: Any) -> str:
    _, weight, _, stride, _, dilation, transposed, _, groups = op.args
    assert isinstance(weight, Value)
    _, per_group, *window = weight.type.shape
    is_depthwise = groups > 1 and per_group == 1
    name = "UpConv" if transposed else "DWConv" if is_depthwise else "Conv"
    label = f"{name} {_window(window)}, {channels}{_stride(stride, '×' if transposed else '/')}"
    return label + _stride(dilation, "d") + _stride([1 if is_depthwise else groups], "g")


def _window(sizes: Sequence[Any]) -> str:
    return "×".join(map(str, sizes))


def _stride(steps: Sequence[Any], sign: str) -> str:
    if set(steps) <= {1}:
        return ""
    return f", {sign}{steps[0] if len(set(steps)) == 1 else _window(steps)}"
