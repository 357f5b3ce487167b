"""PyTorch's private interfaces that saved programs and TorchScript modules need."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._sympy import functions

_C: Any = torch._C


def size_functions() -> dict[str, Any]:
    """The sympy functions that PyTorch writes symbolic sizes with, by name."""
    return vars(functions)


def script_object(module: torch.jit.ScriptModule) -> Any:
    """What TorchScript's graphs mean by `self`."""
    return module._c


def script_method(owner: Any, name: str) -> Any:
    """The method, with its `.graph` and `.schema`, or None."""
    return owner._get_method(name) if owner._has_method(name) else None


def script_class_name(owner: Any) -> str:
    return owner._type().name()


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_script_module(thing: object) -> bool:
    return isinstance(thing, _C.ScriptModule)


def graph_of_node(node: Any, inputs: list[Any], outputs: list[Any]) -> Any:
    """A graph of the one node, with calls inlined. It takes the `inputs`, which leave out the
    node's constant functions, and returns a tuple of the `outputs`."""
    graph = _C.Graph()
    copies = {value.unique(): graph.addInput().setType(value.type()) for value in inputs}

    def copied(value: Any) -> Any:
        if value.unique() not in copies:
            copies[value.unique()] = graph.appendNode(
                graph.createClone(value.node(), copied)
            ).output()
        return copies[value.unique()]

    for value in node.inputs():
        copied(value)
    clone = graph.appendNode(graph.createClone(node, copied))
    copies.update(
        (old.unique(), new) for old, new in zip(node.outputs(), clone.outputs(), strict=True)
    )
    packed = graph.appendNode(graph.create("prim::TupleConstruct", list(map(copied, outputs))))
    packed.output().setType(_C.TupleType([value.type() for value in outputs]))
    graph.registerOutput(packed.output())
    _C._jit_pass_inline(graph)
    return graph


def as_function(graph: Any) -> Any:
    return _C._create_function_from_graph("node", graph)
