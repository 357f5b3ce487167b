"""One execution on the lazy device, as the user gets to see it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence

from explorer.api.computation import Computation
from explorer.execution.run import Executable
from explorer.graph import Sizes, Value
from explorer.graph.text import printable
from explorer.lazy.encoding import Structure, encode
from explorer.recording.ops.pending import IrNode, Label, Pending
from explorer.recording.ops.storage import Storage
from explorer.recording.structure import flatten
from explorer.recording.tracing.trace import Recording
from explorer.runtime.devices import Device
from explorer.steps.reporting import is_verbose, report


class Step:
    def __init__(
        self,
        nodes: Sequence[IrNode],
        outputs: Sequence[Pending],
        storages: Sequence[Storage],
        structures: Callable[[Hashable], Structure],
    ) -> None:
        self.encoded, inputs = encode(nodes, outputs, structures)
        self.inputs = [pending.data for pending in inputs]
        self._labels = [pending.label for pending in inputs]
        output_places = {pending: place for place, pending in enumerate(outputs)}
        self._writes = {
            output_places[storage.value]: inputs[storage.history[0]]
            for storage in storages
            if storage.history and storage.history[0] in inputs
        }
        self._shown: weakref.WeakSet[Computation] = weakref.WeakSet()

    def announce(self, device: Device) -> None:
        if is_verbose():
            graph = self.encoded.graph
            listed = "".join(f"\n  {printable(graph.names[x])}: {x.type}" for x in graph.inputs)
            report(
                f"executing {len(graph.ops)} ops on {device.name}, with inputs:{listed or ' none'}"
            )

    def finish(
        self, ran_as: Executable, sizes: Sizes, in_mark_step: bool
    ) -> Callable[[], Computation | None]:
        """Notes how the step ran, and returns a weak reference to its computation."""
        self._ran_as, self._sizes, self._in_mark_step = ran_as, sizes, in_mark_step
        step, shown = weakref.ref(self), self._shown
        return lambda: alive.computation if (alive := step()) else next(iter(shown), None)

    @functools.cached_property
    def computation(self) -> Computation:
        graph = self.encoded.graph
        labels = dict(zip(graph.inputs, self._labels, strict=True))

        def rename(value: Value, old: str, new: str) -> None:
            label = labels[value] or Label()
            label.name, label.is_chosen = new, True

        recording = Recording(
            graph,
            dict(zip(graph.inputs, self.inputs, strict=True)),
            result=flatten(graph.outputs, lambda leaf: type(leaf) is Value, []),
            returned=graph.outputs,
            writes=dict(sorted(self._writes.items())),
            examples=self._sizes,
        )
        computation = Computation(recording, self._ran_as, self._in_mark_step)
        computation.on_rename.append(rename)
        self._shown.add(computation)
        return computation
