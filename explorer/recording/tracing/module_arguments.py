"""Records the name and type of each tensor that is passed to a module."""

import collections
import functools
import inspect
import itertools
from collections.abc import Mapping
from typing import Any

import torch

from explorer.graph import Argument, Value
from explorer.recording.ops.pending import Extraction, Pending
from explorer.recording.tracing.tracer import Tracer


class ModuleArguments:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._passed: dict[torch.nn.Module, list[tuple[str, Pending]]] = {}
        tracer.provenance.on_first_call = self._note

    def _note(self, module: torch.nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        kind: type = type(module)
        named = [*zip(_parameters(kind), args, strict=False), *kwargs.items()]
        for name, argument in list(named):
            if type(argument) in (tuple, list):
                named += ((f"{name}[{i}]", item) for i, item in enumerate(argument[:8]))
            elif type(argument) in (dict, collections.OrderedDict):
                items = itertools.islice(argument.items(), 8)
                named += (
                    (f"{name}[{key}]", item) for key, item in items if type(key) in (str, int)
                )
        tracer = self._tracer
        self._passed[module] = [(name, tracer.value(x)) for name, x in named if tracer.owns(x)]

    def by_path(self, extraction: Extraction) -> dict[str, dict[Value, Argument]]:
        paths = self._tracer.provenance.module_paths()
        return {
            paths[module]: {
                value: Argument(name, x.type)
                for name, x in reversed(passed)
                if (value := _in_graph(x, extraction))
            }
            for module, passed in self._passed.items()
            if module in paths
        }


def _in_graph(pending: Pending, extraction: Extraction) -> Value | None:
    """Returns the argument's value. For a view that the graph omits, it is the view's base."""
    while (node := pending.node) and node not in extraction.ops and not node.is_counted:
        if not node.operands:
            return None
        pending = node.operands[0]
    is_there = pending.node in extraction.ops or pending in extraction.inputs
    return extraction.value(pending) if is_there else None


@functools.lru_cache(maxsize=512)
def _parameters(kind: type) -> tuple[str, ...]:
    forward = inspect.getattr_static(kind, "forward")  # a scripted module's is a descriptor
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return code.co_varnames[1 : code.co_argcount] if code else ()
