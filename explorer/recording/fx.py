"""Runs an FX graph node by node. Under a tracer, each op has the source that its node names."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx.node import map_arg

from explorer.graph import Source
from explorer.recording import torch_private
from explorer.recording.tracing import refusals
from explorer.recording.tracing.call import active_tracer
from explorer.recording.tracing.higher_order import record_higher_order
from explorer.recording.tracing.tracer import Tracer

VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
INLINED_OPS: dict[Any, Callable[..., Any]] = {}  # custom ops of ours, and what is run for each


def interpret(
    graph: torch.fx.Graph,
    attributes: Callable[[str], Any],
    source_of: Callable[[torch.fx.Node], Source],
    *args: Any,
) -> Any:
    """Runs the graph on `args`. `attributes` resolves a `get_attr` node to a tensor or, for a
    higher-order op, to a GraphModule or function."""
    values: dict[torch.fx.Node, Any] = {}
    given, tracer = iter(args), active_tracer()
    for node in graph.nodes:
        if node.op == "placeholder":
            values[node] = next(given)
        elif node.op == "get_attr":
            values[node] = attributes(node.target)
        elif node.op == "output":
            return map_arg(node.args[0], values.__getitem__)
        else:
            arguments = map_arg((node.args, node.kwargs), values.__getitem__)
            with _at(tracer, source_of(node)) if tracer else contextlib.nullcontext():
                values[node] = _call(node.target, source_of, *arguments)
    raise ValueError("the graph has no output")


def attributes_of(module: torch.fx.GraphModule) -> Callable[[str], Any]:
    return lambda path: functools.reduce(getattr, path.split("."), module)


@contextlib.contextmanager
def _at(tracer: Tracer, source: Source) -> Iterator[None]:
    with tracer.provenance.at(source), refusals.explained(source):
        yield


def _call(target: Any, source_of: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if target in VIEWS:
        return view_or_copy(*args)
    if not isinstance(target, torch_private.HigherOrderOperator):
        return INLINED_OPS.get(target, target)(*args, **kwargs)
    with_functions = (
        functools.partial(interpret, x.graph, attributes_of(x), source_of)
        if isinstance(x, torch.fx.GraphModule)
        else x
        for x in args
    )
    if tracer := active_tracer():
        return record_higher_order(tracer, target, *with_functions, **kwargs)
    return target(*with_functions, **kwargs)


def view_or_copy(x: torch.Tensor, shape: Sequence[Any]) -> torch.Tensor:
    """Runs a `view` as `reshape` if it fails. PyTorch chose it by fake strides, not eager's."""
    try:
        return torch.ops.aten.view.default(x, shape)
    except RuntimeError:
        return x.reshape(shape)
