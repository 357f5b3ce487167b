"""One execution on the lazy device, as the user gets to see it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from explorer.api.computation import Computation
from explorer.execution.run import Executable
from explorer.graph import Sizes, Value
from explorer.graph.names import unique
from explorer.graph.text import printable
from explorer.recording.ops.pending import Extraction, IrNode, Label, Pending
from explorer.recording.ops.storage import Storage
from explorer.recording.structure import flatten
from explorer.recording.tracing.trace import Recording
from explorer.runtime.devices import Device
from explorer.steps.reporting import is_verbose, report


class Step:
    def __init__(
        self, nodes: Sequence[IrNode], outputs: Sequence[Pending], storages: Sequence[Storage]
    ) -> None:
        extraction = Extraction(nodes)
        graph = extraction.graph(outputs)
        self.inputs = [pending.data for pending in extraction.inputs]
        self._labels = {
            value: pending.label or Label() for pending, value in extraction.inputs.items()
        }
        weights = frozenset(value for value, label in self._labels.items() if label.is_weight)
        self.graph = replace(graph, names=self._names(), weights=weights)
        output_places = {pending: place for place, pending in enumerate(outputs)}
        input_places = {pending: place for place, pending in enumerate(extraction.inputs)}
        self._writes = {
            output_places[storage.value]: input_places[storage.history[0]]
            for storage in storages
            if storage.history and storage.history[0] in input_places
        }

    def announce(self, device: Device) -> None:
        if is_verbose():
            graph = self.graph
            listed = "".join(f"\n  {printable(graph.names[x])}: {x.type}" for x in graph.inputs)
            report(
                f"executing {len(graph.ops)} ops on {device.name}, with inputs:{listed or ' none'}"
            )

    def computation(self, ran_as: Executable, sizes: Sizes, in_mark_step: bool) -> Computation:
        graph, labels = self.graph, self._labels

        def rename(value: Value, old: str, new: str) -> None:
            labels[value].name, labels[value].is_chosen = new, True

        recording = Recording(
            graph,
            dict(zip(graph.inputs, self.inputs, strict=True)),
            result=flatten(graph.outputs, lambda leaf: type(leaf) is Value, []),
            returned=graph.outputs,
            writes=dict(sorted(self._writes.items())),
            examples=sizes,
        )
        computation = Computation(recording, ran_as, in_mark_step)
        computation.on_rename.append(rename)
        return computation

    def _names(self) -> dict[Value, str]:
        """Names the inputs uniquely. Of two with one name, the one that the user named keeps it."""
        numbered = sorted(
            enumerate(self._labels.items()), key=lambda item: not item[1][1].is_chosen
        )
        names: dict[str, Value] = {}
        for index, (value, label) in numbered:
            names[unique(label.name or f"p{index}", names)] = value
        return {value: name for name, value in names.items()}
