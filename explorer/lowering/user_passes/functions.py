"""Records a user's PyTorch function on tensors of given types, as `trace` records a model."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from explorer.errors import ExplorerError
from explorer.graph import (
    Graph,
    Kind,
    Sizes,
    Source,
    TensorType,
    Value,
    is_symbolic,
    leaves,
    map_leaves,
)
from explorer.recording import torch_private
from explorer.recording.ops.pending import Extraction, Pending, nodes_behind
from explorer.recording.ops.recorder import Arguments, Keywords
from explorer.recording.provenance import Provenance
from explorer.recording.shapes.symbols import Symbols
from explorer.recording.tracing.call import tracing
from explorer.recording.tracing.tracer import Tracer

aten: Any = torch.ops.aten

_LARGEST_CONSTANT = 64  # elements; each becomes an op


class Sizing(NamedTuple):
    """What is known about the dynamic sizes of the graph that a pass runs on."""

    examples: Sizes
    facts: frozenset[Any] = frozenset()  # the relations that the model already requires


class RecordedCall(NamedTuple):
    graph: Graph  # has an input for each `Value` among the arguments, in order
    result: Any  # what the function returned, with the graph's values for tensors
    has_effects: bool
    assumption: Any  # a relation on dynamic sizes that the function relies on and the model doesn't


class _FunctionTracer(Tracer):
    """Its tensors have types and no data."""

    def locate(self) -> Source:
        return Source()

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        """Spells out a small tensor from outside as ops, since a pass cannot add inputs."""
        if not 0 < tensor.numel() <= _LARGEST_CONSTANT or tensor.requires_grad:
            raise ExplorerError(
                f"it uses a tensor of {TensorType.of(tensor)} that is not one of its arguments. "
                "Take it as an argument, or build it with ops such as torch.arange"
            )
        with torch_private.plain_eager():
            numbers = tensor.flatten().tolist()
        options = {"dtype": tensor.dtype}
        scalars = [self.call(aten.scalar_tensor.default, (x,), options) for x in numbers]
        if not tensor.dim():
            return scalars[0]
        vector = self.value(self.call(aten.stack.default, (scalars,), {}))
        return self.wrap(self.emit(aten.view.default, vector, tuple(tensor.shape)))

    _literal = adopt

    def compute(self, values: Sequence[Pending]) -> list[torch.Tensor]:
        raise ExplorerError(
            "it reads a tensor's values, and a pass runs before there are any. It can look at "
            "shapes, dtypes and Python numbers"
        )

    def call_now(self, target: Any, args: Arguments, kwargs: Keywords, kind: Kind) -> Any:
        raise ExplorerError(
            f"it calls {getattr(target, 'name', target) if kind is Kind.PYTHON else target}, "
            "which draws random numbers, calls Python or has a shape that depends on the data. "
            "A pass can neither match nor add such an op"
        )


def record(
    function: Callable[..., Any], args: Sequence[Any], sizing: Sizing, is_trial: bool = False
) -> RecordedCall:
    """Calls `function(*args)` with a recorded tensor for each `Value`. A trial is quicker: it
    skips the check that eager PyTorch would accept each op."""
    quiet = warnings.catch_warnings(action="ignore") if is_trial else contextlib.nullcontext()
    with (
        contextlib.closing(_FunctionTracer(Provenance())) as tracer,
        torch_private.plain_eager(),
        quiet,
    ):
        tracer.is_users = not is_trial
        tracer.symbols = symbols = _symbols_for(args, sizing.examples)
        inputs: list[Pending] = []

        def argument(leaf: Any) -> Any:
            if type(leaf) is not Value:
                return symbols.to_torch(leaf) if symbols else leaf
            inputs.append(Pending(leaf.type))
            return tracer.wrap(inputs[-1])

        def pending(leaf: Any) -> Any:
            return tracer.value(tracer.own(leaf)) if isinstance(leaf, torch.Tensor) else leaf

        given = map_leaves(argument, tuple(args))
        with torch_private.with_torch_function(), tracing(tracer):
            result = function(*given)
        with tracer.recording():
            result = _map_result(pending, result)
        outputs = [x for x in leaves(result) if type(x) is Pending]
        extraction = Extraction(nodes_behind(outputs), inputs)
        result = _map_result(lambda x: extraction.value(x) if type(x) is Pending else x, result)
        assumed = (x for x in (symbols.conditions if symbols else ()) if x not in sizing.facts)
        graph = extraction.graph(outputs)
        return RecordedCall(graph, result, bool(tracer.effects), next(assumed, None))


def require_pure(recorded: RecordedCall) -> None:
    if recorded.has_effects:
        raise ExplorerError(
            "it calls a Python op, or an op that checks its operands and may raise. A pass can "
            "add only ops that have no effects"
        )


def _map_result(convert: Callable[[Any], Any], result: Any) -> Any:
    """Unlike `map_leaves`, this also opens named tuples, such as the one that `max` returns."""
    if isinstance(result, tuple | list):
        return tuple(_map_result(convert, x) for x in result)
    return convert(result)


def _symbols_for(args: Sequence[Any], examples: Mapping[Any, int]) -> Symbols | None:
    sizes = leaves([x.type.shape if type(x) is Value else x for x in leaves(tuple(args))])
    if not any(map(is_symbolic, sizes)):
        return None
    symbols = Symbols(Source)
    for symbol, example in examples.items():
        symbols.declare(symbol, example)
    return symbols
