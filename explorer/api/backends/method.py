"""One traced method: the graph for its backend, and the guards and writes around its blob."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from explorer.api.backends.failures import BackendError
from explorer.api.backends.nodes import Flattening
from explorer.errors import ExplorerError, GuardError, Mismatch
from explorer.execution.interpreter import evaluate, located, require_conditions
from explorer.graph import Kind, TensorType
from explorer.processes.interrupts import DeferredInterrupts
from explorer.recording.tracing.trace import Recording


class Method:
    """A lowered method. The backend sees no guards: what they check is added to its outputs."""

    def __init__(self, name: str, recording: Recording, options: Mapping[str, Any]) -> None:
        self.name, self.recording, graph = name, recording, recording.graph
        self._require_frozen()
        self._guards = [op for op in graph.ops if op.kind is Kind.ASSERTION]
        checked = (x for op in self._guards for x in op.operands if x not in graph.inputs)
        self._outputs = (*graph.outputs, *dict.fromkeys(checked))
        flattening = Flattening(recording)
        ops = [op for op in graph.ops if op.kind is not Kind.ASSERTION]
        self.graph = flattening.graph(ops, self._outputs, options)
        self.origins = flattening.origins

    def _require_frozen(self) -> None:
        recording, graph = self.recording, self.recording.graph
        for output, target in recording.writes.items():
            if graph.inputs[target] in recording.state:
                source = graph.producers().get(graph.outputs[output], recording.signature).source
                raise ExplorerError(
                    f"{self.name} writes to {graph.names[graph.inputs[target]]}, but a backend "
                    f"gets a module's state as constants.\n{source.excerpt()}\n"
                    "Call .eval() first, or pass the state in as an argument."
                )
        recording.require_runnable("lowered")
        if recording.single_use:
            raise ExplorerError(f"{self.name} cannot be lowered: {recording.single_use}.")

    def sizes_of(self, tensors: Sequence[torch.Tensor]) -> dict[Any, int]:
        sizes: dict[Any, int] = {}
        signature = self.recording.signature
        for tensor, type, path in zip(tensors, signature.types, signature.paths, strict=True):
            if not type.admits(tensor, sizes):
                mismatch = Mismatch("type", path, type, actual := TensorType.of(tensor))
                raise GuardError(f"{self.name} was lowered for {type}, not {actual}.", [mismatch])
        return sizes

    def outputs(
        self,
        execute: Callable[[list[torch.Tensor]], Any],
        tensors: Sequence[torch.Tensor],
        sizes: dict[Any, int],
    ) -> list[torch.Tensor]:
        """Runs the blob and the guards, and returns the outputs. New sizes are added to `sizes`."""
        graph = self.recording.graph
        require_conditions(graph.conditions, sizes)
        results = self._type_checked(execute([tensor.clone() for tensor in tensors]), sizes)
        require_conditions(graph.conditions, sizes)
        known = dict(zip(graph.inputs, (*tensors, *self.recording.state.values()), strict=True))
        known.update(zip(self._outputs, results, strict=True))
        for guard in self._guards:
            try:
                evaluate([guard], known, sizes)
            except (GuardError, RuntimeError) as error:
                raise located(error, guard) from None
        return results[: len(graph.outputs)]

    def finish(
        self,
        tensors: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        sizes: dict[Any, int],
        targets: Mapping[str, Any] | None,
    ) -> Any:
        """Writes back to the caller's tensors, and returns the result in the method's structure."""
        recording = self.recording
        with DeferredInterrupts() as interrupts:
            interrupts.defer()
            with torch.no_grad():
                for output, target in recording.writes.items():
                    tensors[target].copy_(outputs[output])
            return recording.result_from(outputs, sizes, targets=targets)

    def _type_checked(self, returned: Any, sizes: dict[Any, int]) -> list[torch.Tensor]:
        given = [] if returned is None else returned
        given = given if isinstance(given, list | tuple) else [given]
        if len(given) != len(self._outputs):
            raise BackendError(
                f"execute returned {len(given)} values for {self.name}, whose graph has "
                f"{len(self._outputs)} outputs. Return one for each of graph.outputs."
            )
        results = []
        for result, node in zip(given, self.graph.outputs, strict=True):
            assert node.type is not None
            tensor = _own_tensor(result)
            if tensor is None or not node.type.admits(tensor, sizes):
                got = type(result).__name__ if tensor is None else TensorType.of(tensor)
                raise BackendError(
                    f"execute returned {got} for {node.kind} in {self.name}, which gives "
                    f"{node.type}.\n{node.source.excerpt()}",
                    node,
                )
            results.append(tensor)
        return results


def _own_tensor(result: Any) -> torch.Tensor | None:
    """Copies a result, since a backend may reuse its memory. Returns None for a non-tensor."""
    try:
        return torch.asarray(result, copy=True, requires_grad=False)
    except (TypeError, ValueError, RuntimeError):
        return None
