"""Names for the inputs of a traced graph, from the paths by which the model reaches them."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from explorer.graph import Value
from explorer.graph.names import dotted, join_path, unique
from explorer.recording import torch_private
from explorer.recording.ops.pending import Extraction
from explorer.recording.state import StateChange
from explorer.recording.tracing.stand_ins import StandIns
from explorer.recording.tracing.tracer import Tracer


def input_names(
    tracer: Tracer,
    model: Any,
    stand_ins: StandIns,
    changes: Sequence[StateChange],
    extraction: Extraction,
) -> dict[Value, str]:
    known = dict(reversed(list(_named_tensors(tracer, model))))
    for change in changes:  # its attribute now holds the new one
        if change.is_of_tensors and id(change.new) in known:
            known.setdefault(id(change.old), known[id(change.new)])
    proposed = {}
    for found in tracer.inputs.values():
        if id(found.real) in known:
            proposed[found.value] = known[id(found.real)]
        elif found.real in tracer.snapshot:
            proposed[found.value] = dotted(tracer.snapshot.path(found.real)).removeprefix("self.")
    for found, path in zip(stand_ins.inputs, stand_ins.paths, strict=True):
        proposed[found.value] = dotted(path)
    names: dict[str, Value] = {}
    for pending, value in extraction.inputs.items():
        names[unique(proposed.get(pending) or "constant", names)] = value
    return {value: name for name, value in names.items()}


def _named_tensors(tracer: Tracer, model: Any) -> Iterator[tuple[int, str]]:
    """Yields the id and a name of each of the model's tensors, the best names first."""
    variables: dict[str, Any] = {}
    if inspect.isfunction(model):
        with contextlib.suppress(ValueError):
            closure = inspect.getclosurevars(model)
            variables = {**closure.globals, **closure.nonlocals}
    roots = list(tracer.provenance.roots.items())
    roots += [(x, name) for name, x in variables.items() if isinstance(x, torch.nn.Module)]
    named = [
        (tensor, join_path(path, name))
        for root, prefix in roots
        for path, module in root.named_modules(prefix=prefix)
        for attributes in (*torch_private.own_tensors(module), vars(module))
        for name, tensor in attributes.items()
    ] + [(tensor, name) for name, tensor in variables.items()]
    optimizers = tracer.snapshot.objects(torch.optim.Optimizer)
    for tensor, name in named:
        if isinstance(tensor, torch.Tensor):
            yield id(tensor), name
            for key, inner in vars(tensor).items():  # such as a quantized weight's scales
                yield id(inner), f"{name}.{key}"
            if tensor.is_leaf and tensor.grad is not None:
                yield id(tensor.grad), f"{name}.grad"
            for optimizer in optimizers:
                for key, state in optimizer.state.get(tensor, {}).items():
                    yield id(state), f"{name}.{key}"
