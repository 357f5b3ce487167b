"""Recovers the modules of the exported model, by which figures and profiles group its nodes."""

from __future__ import annotations

import ast
import collections
import contextlib
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

from explorer.graph import Scope
from explorer.recording.provenance import scopes_named

Path = tuple[str, ...]
# A module with no submodules is taken for one of PyTorch's layers if it has just these ops.
_LAYERS = {
    **dict.fromkeys(("Gemm", "MatMul", "Add MatMul"), "Linear"),
    **dict.fromkeys(("MatMulInteger Mul", "Add MatMulInteger Mul"), "Linear"),
    **{"Conv": "Conv{}d", "ConvTranspose": "ConvTranspose{}d", "Gather": "Embedding"},
    **{"MaxPool": "MaxPool{}d", "AveragePool": "AvgPool{}d", "LayerNormalization": "LayerNorm"},
    **{"Relu": "ReLU", "Gelu": "GELU", "Add Div Erf Mul": "GELU", "Mul Sigmoid": "SiLU"},
}
_WITH_WEIGHTS = ("Linear", "Embedding")
_IGNORED = ("Cast", "Constant", "DequantizeLinear", "DynamicQuantizeLinear", "Identity")


def notes_of(node: Any) -> dict[str, str]:
    """Returns what PyTorch's exporter has noted on a NodeProto."""
    return {x.key.removeprefix("pkg.torch.onnx."): x.value for x in node.metadata_props}


def scopes_of(nodes: Sequence[Any], weights: Container[str]) -> list[tuple[Scope, ...]]:
    """Returns the modules around each NodeProto: those in its notes, or else those in its name,
    such as "/encoder/layer.0/dense/MatMul"."""
    paths, members = _paths(nodes), collections.defaultdict(list)
    for node, path in zip(nodes, paths, strict=True):
        members[path].append(node)
    parents = {path[:length] for path in members for length in range(len(path))}
    kinds = {path: _kind(own, weights, path in parents) for path, own in members.items()}

    def named(path: Path) -> tuple[Scope, ...]:
        scopes = enumerate(scopes_named(path), 1)
        return tuple(replace(x, kind=kinds.get(path[:n]) or x.kind) for n, x in scopes)

    scopes = {path: named(path) for path in members}
    return [_noted(node) or scopes[path] for node, path in zip(nodes, paths, strict=True)]


def _noted(node: Any) -> tuple[Scope, ...]:
    notes = notes_of(node)
    with contextlib.suppress(KeyError, ValueError, SyntaxError, TypeError):
        lists = (ast.literal_eval(notes[x])[:-1] for x in ("name_scopes", "class_hierarchy"))
        return tuple(Scope(str(x), str(y).rpartition(".")[2]) for x, y in zip(*lists, strict=True))
    return ()


def _paths(nodes: Sequence[Any]) -> list[Path]:
    """Returns each node's module path. A node that a quantizer added belongs with its readers."""
    paths = [tuple(filter(None, node.name.split("/")[:-1])) for node in nodes]
    readers = collections.defaultdict(list)
    for node, path in zip(nodes, paths, strict=True):
        for name in node.input:
            readers[name].append(path)
    for position, node in enumerate(nodes):
        if node.op_type == "DynamicQuantizeLinear" and (own := readers[node.output[0]]):
            first = own[0]
            shared = max(n for n in range(len(first) + 1) if all(x[:n] == first[:n] for x in own))
            paths[position] = first[:shared]
    return paths


def _kind(nodes: Sequence[Any], weights: Container[str], has_submodules: bool) -> str:
    """Returns the class that a module's own nodes amount to, or "" if they tell none."""
    ops = collections.Counter(x.op_type for x in nodes if x.op_type not in _IGNORED)
    if ops["Softmax"] == 1 and ops["MatMul"] == 2:
        return "Attention"
    kind = "" if has_submodules else _LAYERS.get(" ".join(sorted(ops)), "")
    if kind in _WITH_WEIGHTS and not any(name in weights for x in nodes for name in x.input):
        return ""
    windows = (len(x.ints) for node in nodes for x in node.attribute if x.name == "kernel_shape")
    is_single = max(ops[op] for op in ("Conv", "Gather", "Gemm", "MatMul")) <= 1
    return kind.format(next(windows, 2)) if is_single else ""
