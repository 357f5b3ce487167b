"""Splits off the views that an FX graph ends in, for eager PyTorch to take.

Compiled code gives each result memory of its own. The code after a graph break, and autograd, rely
on which results share memory with each other and with the inputs. Taking the very views that the
graph takes keeps that, whatever their dtypes and strides are.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from explorer.recording import fx, torch_private

aten: Any = torch.ops.aten

# Their schemas do not say that their results share the operand's memory.
_UNDECLARED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default)


class SplitGraph(NamedTuple):
    computed: torch.fx.Graph  # takes the arguments, and returns sizes and unshared tensors
    finish: Callable[..., list[Any]]  # takes the arguments and then those, and returns the results
    saved: list[int]  # the computed tensors that only a backward pass gets


def split_views(graph: torch.fx.Graph) -> SplitGraph:
    results: Any = graph.output_node().args[0]
    views = _final_views([x for x in results if isinstance(x, Node)])
    arguments = graph.find_nodes(op="placeholder")
    used = (x for node in (graph.output_node(), *views) for x in node.all_input_nodes)
    needed = list(dict.fromkeys(x for x in used if x not in views and x.op != "placeholder"))

    computed, copies = torch.fx.Graph(), dict[Node, Node]()
    computed.graph_copy(graph, copies)
    computed.output([copies[x] for x in needed])

    tail = torch.fx.Graph()
    given = {x: tail.placeholder(f"given{n}") for n, x in enumerate((*arguments, *needed))}
    for node in (x for x in graph.nodes if x in views):
        is_write = node.target is aten.copy_.default  # which the computed part has done
        given[node] = given[_base(node)] if is_write else tail.node_copy(node, given.__getitem__)
        if node.target in fx.VIEWS:
            given[node].target = fx.view_or_copy
    tail.output([given[x] if isinstance(x, Node) else x for x in results])
    pairs = zip(results, torch_private.are_saved_for_backward(graph), strict=False)
    hidden = [x for x, is_saved in pairs if is_saved]
    shown = collections.Counter(results) - collections.Counter(hidden)
    reached = {view for x in shown if isinstance(x, Node) for view in chain_of_views(x)}
    saved = [n for n, x in enumerate(needed) if hidden and x not in reached]
    return SplitGraph(computed, torch.fx.GraphModule({}, tail).forward, saved)


def _final_views(results: Sequence[Node]) -> dict[Node, None]:
    """Returns the views to split off. An unshared reshape stays, so figures end in its shape."""
    chains = [chain_of_views(x) for x in dict.fromkeys(results)]
    sharers = collections.Counter(root for *_, root in chains)
    return {
        view: None
        for *views, root in chains
        if sharers[root] > 1
        or root.op == "placeholder"
        or any(x.target not in _RESHAPES for x in views)
        for view in views
    }


def chain_of_views(node: Node) -> list[Node]:
    """Returns the node and each that it is a view of, down to the owner of the memory."""
    chain = [node]
    while _is_view(chain[-1]):
        chain.append(_base(chain[-1]))
    return chain


def _base(view: Node) -> Any:
    return view.args[0]


def _is_view(node: Node) -> bool:
    target = node.target
    if target is operator.getitem:
        return _is_view(_base(node))
    is_undeclared = getattr(target, "overloadpacket", None) in _UNDECLARED_VIEWS
    return getattr(target, "is_view", False) or is_undeclared or target is aten.copy_.default
