"""Keeps a graph with a changing Python float compiled on a device that has no f64.

Dynamo passes such a float as a 0-d f64 tensor. The arithmetic on those alone is Python's in eager,
so the host does it here too, and the device gets its results in the dtypes that they are used in.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from explorer.recording import torch_private
from explorer.recording.shapes import schemas

aten: Any = torch.ops.aten


def hoist_floats(original: torch.fx.Graph) -> tuple[torch.fx.Graph, Callable[..., Any] | None]:
    """Returns a graph with further inputs, and what computes those from the original arguments.
    That is None if the graph has no such float."""
    if not any(map(_is_float, original.find_nodes(op="placeholder"))):
        return original, None
    graph = copy.deepcopy(original)
    _cast_before_comparisons(graph)
    arguments, prologue = graph.find_nodes(op="placeholder"), torch.fx.Graph()
    given = {x: prologue.placeholder(x.name) for x in arguments}
    hoisted = {x: given[x] for x in arguments if _is_float(x)}
    for node in graph.nodes:
        if _is_arithmetic(node) and hoisted.keys() >= set(node.all_input_nodes):
            hoisted[node] = prologue.node_copy(node, hoisted.__getitem__)
    computed = [x for x in hoisted if x not in given]
    passed = [x for x in computed if not hoisted.keys() >= x.users.keys()]
    prologue.output([hoisted[x] for x in passed])
    last = arguments[-1]
    for node in passed:
        with graph.inserting_after(last):
            last = graph.placeholder("number")
        last.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(last)
    for node in reversed(computed):
        graph.erase_node(node)
    return graph, torch.fx.GraphModule({}, prologue).forward


def _cast_before_comparisons(graph: torch.fx.Graph) -> None:
    """Casts a float that is compared with a tensor. Dynamo does that only for arithmetic."""
    for node in graph.nodes:
        if len(node.all_input_nodes) == 2 and _is_float(number := node.all_input_nodes[1]):
            other, result = (x.meta.get("val") for x in (node.all_input_nodes[0], node))
            is_comparison = torch.is_tensor(result) and result.dtype == torch.bool
            if is_comparison and other.dim() and other.is_floating_point():
                with graph.inserting_before(node):
                    cast = graph.call_function(aten.to.dtype, (number, other.dtype))
                cast.meta["val"] = torch.empty((), dtype=other.dtype, device="cpu")
                node.replace_input_with(number, cast)


def _is_scalar(node: Node) -> bool:
    return torch.is_tensor(example := node.meta.get("val")) and example.dim() == 0


def _is_float(node: Node) -> bool:
    return _is_scalar(node) and node.meta["val"].dtype == torch.float64


def _is_arithmetic(node: Node) -> bool:
    op = node.target
    if not (isinstance(op, torch_private.OpOverload) and op.namespace in ("aten", "prims")):
        return False
    return _is_scalar(node) and not (torch_private.schema(op).is_mutable or schemas.may_use_rng(op))
