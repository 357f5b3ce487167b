"""The functions of `explorer.dynamo`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from explorer.api.computation import Computation
from explorer.dynamo.compiled_graph import CompiledFxGraph, Journal
from explorer.dynamo.frames import DynamoOrigin
from explorer.errors import ExplorerError
from explorer.graph.names import did_you_mean
from explorer.recording import torch_private
from explorer.runtime.devices import open_device
from explorer.steps.log import History
from explorer.steps.planning import StepOptions
from explorer.steps.reporting import Metrics

_OPTIONS = ("device", "optimize", "strict", "kernels", "disable", "passes", "schedule", "flags")
_journal = Journal()


def backend(
    graph: torch.fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """Compiles one of Dynamo's graphs. `options` are `Computation.compile`'s; `mode` is ignored."""
    given = dict(options or {})
    for name in given.keys() - _OPTIONS:
        raise ExplorerError(
            f"The explorer backend has no option {name!r}. It has {', '.join(_OPTIONS)}."
            f"{did_you_mean(name, _OPTIONS)}"
        )
    device = open_device(given.pop("device", None))
    checked, origin = StepOptions.checked(device.target, **given), DynamoOrigin.of(graph)
    forward, backward = (
        functools.partial(CompiledFxGraph, x, device, checked, _journal)
        for x in (origin, origin.of_backward())
    )
    return torch_private.through_aot_autograd(graph, examples, forward, backward)


def get_latest_computation() -> Computation | None:
    """Returns the graph that ran last, or None before the first."""
    return _journal.latest


def metrics() -> Metrics:
    """Returns a copy of the counts since `reset`."""
    return _journal.metrics.copy()


def history() -> History:
    """Returns the last 200 executions and each graph's first, with why it broke or recompiled."""
    return _journal.log.history()


def reset() -> None:
    """Forgets the history and the counts. `torch.compiler.reset()` forgets the graphs."""
    _journal.clear()
