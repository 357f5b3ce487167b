"""Traces further calls of a model, from the state that its first call left."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import numpy
import torch

from explorer.recording.geometry import Geometry
from explorer.recording.ops.guards import GUARD
from explorer.recording.ops.pending import IrNode, Pending
from explorer.recording.ops.tensor import LazyTensor, storage_of
from explorer.recording.state import Snapshot, StateChange
from explorer.recording.state.snapshot import MISSING, assign
from explorer.recording.tracing.call import TracedCall, tracing
from explorer.recording.tracing.retracing.lockstep import Lockstep, values_among
from explorer.recording.tracing.retracing.unknown import Observed, Unknown
from explorer.recording.tracing.stand_ins import StandIns
from explorer.recording.tracing.tracer import TracedInput, Tracer


class Differs(Exception):
    """A call of the model differs from the program's, because of the state at these paths."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = list(dict.fromkeys(paths))


class Retracer:
    def __init__(
        self,
        tracer: Tracer,
        call: Callable[[StandIns], Any],
        stand_ins: StandIns,
        first: TracedCall,
        writes: Mapping[TracedInput, Pending],
    ) -> None:
        """`writes` has the new value that the graph gives each of the model's tensors."""
        self._tracer, self._call, self._writes = tracer, call, writes
        self.state, self.stand_ins, self.first = tracer.snapshot, stand_ins, first
        self._lockstep = Lockstep(tracer, stand_ins, first, writes)
        self._history = [x for x in first.changes if not x.is_of_rng]
        # Changes by the last call, which the next may notice.
        self.unsettled: list[StateChange] = []

    def may_differ(self) -> bool:
        """Whether a second call may differ. It cannot if tensors were only replaced in kind."""
        if self._read_by_python(self.first.effects):
            return True
        if not all(map(self._is_carried, self._history)):
            return True
        # The new tensors may share memory, or have a history for autograd, unlike the old ones.
        has_writes = any(found.storage.history for found in self._tracer.inputs.values())
        return any(has_writes or change.new.requires_grad for change in self._history)

    def arrays_behind_tensors(self) -> Iterator[str]:
        """Yields the path of each written NumPy array whose memory a tensor shares."""
        tracer, changed = self._tracer, {id(change.old) for change in self._history}
        tensors = {storage: x.real for storage, x in tracer.inputs.items()} | tracer.borrowed
        for array in self.state.objects(numpy.ndarray):
            start, end = numpy.lib.array_utils.byte_bounds(array)
            for storage, real in tensors.items():
                is_written = storage.history or (id(array) in changed and storage in tracer.inputs)
                if is_written and type(real) is not LazyTensor and start <= real.data_ptr() < end:
                    yield self.state.path(array)

    def start(self) -> None:
        self._lockstep.follow(self.stand_ins, self.first)

    def trace_next_call(self) -> None:
        """Traces one more call, and raises `Differs` unless it computes what the graph does."""
        tracer = self._tracer
        tracer.start_another_call()
        stand_ins, state = StandIns(tracer, self.stand_ins.given), self.state.again()
        with tracer.recording():
            before = {
                id(x): (tracer.value(own), storage_of(own).value)
                for x in state.objects(torch.Tensor)
                if (own := tracer.stand_in_for(x)) is not None
            }
        try:
            with stand_ins.snapshot.restoring():
                with tracing(tracer):
                    result = self._call(stand_ins)
                outcome = TracedCall.of(tracer, stand_ins, state, result)
                differing = self._lockstep.follow(stand_ins, outcome)
        except Observed as observed:
            raise Differs(observed.args) from None
        except Exception:
            raise Differs([x.path for x in self.unsettled] or self._suspects([])) from None
        if differing is not None:
            raise Differs(self._suspects(differing))
        changes = [x for x in outcome.changes if not x.is_of_rng]
        self._history += changes
        self.unsettled = [
            x for x in changes if type(x.old) is not Unknown and not _keeps_its_type(x)
        ] or self._not_followed(state, before, outcome)

    @contextlib.contextmanager
    def with_unknowns(self) -> Iterator[None]:
        """Replaces the state that is still changing with `Unknown` stand-ins."""
        whole = {
            id(x.new): Unknown(x.path, x.new) for x in self.unsettled if x.place.key is MISSING
        }
        for change in self.unsettled:
            owner, accessor, key = change.place
            if key is not MISSING and change.new is not MISSING:
                assign(change.place, Unknown(change.path, accessor.read(owner)[key]))
        with self.state.again().replacing(whole):
            yield

    def _not_followed(
        self, state: Snapshot, before: Mapping[int, tuple[Pending, Pending]], outcome: TracedCall
    ) -> list[StateChange]:
        """Returns the changes to tensors that a later result needs, and that the graph omits.

        `before` has each tensor's value before the call, and that of its storage.
        """
        tracer, steps = self._tracer, []
        rebound = [change for change in outcome.changes if change.is_of_tensors]
        moved = {id(change.old) for change in rebound if not change.is_aliased}
        kept = [state.change_of(x) for x in state.objects(torch.Tensor) if id(x) not in moved]
        with tracer.recording():
            for change in rebound + kept:
                if id(change.old) in before:
                    start, storage = before[id(change.old)]
                elif found := tracer.input_for(change.old):
                    start = storage = found.value
                else:
                    continue
                if (end := tracer.value(tracer.own(change.new))) is not start:
                    steps.append((storage, change, start, end))
        boundary = {x for pair in before.values() for x in pair}
        seen = [*outcome.returned, *outcome.written.values(), *_operands(outcome.effects)]
        live, lost = _ancestors(values_among(seen), boundary), []
        while needed := [step for step in steps if step[0] in live]:
            steps = [step for step in steps if step[0] not in live]
            live |= _ancestors((end for *_, end in needed), boundary)
            lost += [x for _, x, start, end in needed if not self._lockstep.is_followed(start, end)]
        return lost

    def _suspects(self, differing: list[IrNode]) -> list[str]:
        """Returns the changed paths that may explain a difference. A tensor must be used by it."""
        if len(differing) == 1 and (read := self._read_by_python(differing)):
            return self._paths(read)
        used = _ancestors(_operands(differing))

        def matters(change: StateChange) -> bool:
            own = torch.is_tensor(change.new) and self._tracer.stand_in_for(change.new)
            if not torch.is_tensor(own):
                return True
            return not used.isdisjoint([storage_of(own).value, *storage_of(own).history])

        lost = [change for change in self._history if not self._is_carried(change)]
        found = sorted(filter(matters, lost), key=lambda change: not torch.is_tensor(change.new))
        return [change.path for change in found or lost] or self._paths(self._writes)

    def _paths(self, inputs: Iterable[TracedInput]) -> list[str]:
        return [self.state.path(found.real) for found in inputs if found.real in self.state]

    def _is_carried(self, change: StateChange) -> bool:
        found = change.is_of_tensors and self._tracer.input_for(change.old)
        return found in self._writes and _keeps_its_type(change) and not change.is_aliased

    def _read_by_python(self, effects: list[IrNode]) -> list[TracedInput]:
        """Returns the inputs that a call both changes and reads a guarded value from."""
        guards = [node for node in effects if node.target is GUARD]
        read = _ancestors(_operands(guards)) if self._writes else set()
        return [found for found in self._writes if found.value in read]


def _keeps_its_type(change: StateChange) -> bool:
    old, new = change.old, change.new
    return change.is_of_tensors and Geometry.of(old).type == Geometry.of(new).type


def _operands(nodes: Iterable[IrNode]) -> list[Pending]:
    return [operand for node in nodes for operand in node.operands]


def _ancestors(values: Iterable[Pending], boundary: Container[Pending] = ()) -> set[Pending]:
    stack = list(values)
    found = set(stack)
    while stack:
        if (value := stack.pop()).node and value not in boundary:
            operands = set(value.node.operands) - found
            found |= operands
            stack += operands
    return found
