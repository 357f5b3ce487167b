"""A compiled computation, loaded on a device."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from explorer import forks
from explorer.analysis.numerics.edit_bisection import EditHistory
from explorer.analysis.numerics.reference import reference
from explorer.analysis.numerics.sides import Side
from explorer.analysis.numerics.values import Values
from explorer.analysis.numerics.verify import Verification, compared
from explorer.analysis.performance.profile import Profile
from explorer.analysis.performance.timing import measure, warm_seconds
from explorer.analysis.trials import Trial
from explorer.api import revisions
from explorer.api.compiled import CompiledGraph, resumed_plan
from explorer.api.recorded import Recorded
from explorer.api.saved import writing
from explorer.api.stage import Stage
from explorer.errors import DeviceError, ExplorerError, GuardError, Mismatch
from explorer.execution.expanded_arguments import ExpandedArguments
from explorer.execution.run import Executable, Run, write_back
from explorer.execution.transaction import Transaction
from explorer.graph import TensorType
from explorer.recording import host, memory, torch_private
from explorer.recording.ops.tensor import LazyTensor
from explorer.recording.tracing import arguments
from explorer.recording.tracing.call import active_tracer
from explorer.recording.tracing.tracer import real_values
from explorer.runtime.buffers import Buffer, shared_buffer
from explorer.runtime.devices import Device, open_device

_NO_VALUES = (
    "Tensors on the meta device have no values, so the program cannot run. Trace a model that has "
    "real weights, and call it with real inputs."
)


class Program(CompiledGraph):
    """Call it as the model was called. Later changes to the model's weights do not reach it."""

    def __init__(
        self,
        computation: Recorded,
        executable: Executable,
        state: Sequence[Buffer] | None = None,
        history: EditHistory | None = None,
        was_called: bool = False,
    ) -> None:
        super().__init__(computation, executable.plan)
        recording, self.device = self.recording, executable.device
        self.state = list(
            state or (shared_buffer(x, self.device) for x in recording.state.values())
        )
        initial = dict(zip(recording.state, self.state, strict=True))
        if not recording.is_meta:
            executable = executable.with_constants(initial)
        self.executable, self._edits = executable, history
        self.latest_profile: Profile | None = None
        self._expanded = None  # for code that can be had again from the recorded ops alone
        if recording.origin and not (history or self.schedules or recording.is_meta):
            positions = {x: n for n, x in enumerate(recording.graph.inputs) if x not in initial}
            self._expanded = ExpandedArguments(executable, positions, recording.examples, initial)
        self._was_called = was_called
        count, inputs = len(recording.signature.types), self.plan.graph.inputs
        is_stateful = any(x >= count for x in recording.writes.values())
        self._lock = threading.Lock() if is_stateful else contextlib.nullcontext()
        # Arguments that are written where they lie. State could go on pointing into one.
        self._in_place = [x in self.plan.donated and not is_stateful for x in inputs[:count]]
        self._own_state: set[Buffer] = set()  # that nothing else holds, so a call may overwrite it
        sizes = (size for value in inputs[count:] for size in value.type.shape)
        self._state_sizes = {x: recording.examples[x] for x in sizes if x in recording.examples}
        forks.refuse_if_held(self, "_lock", "this program")
        self._has_writes = bool(recording.writes or recording.updates)

    @property
    def is_edited(self) -> bool:
        return self._edits is not None

    @property
    def history(self) -> EditHistory:
        """All that stands between the recorded ops and this program's code."""
        if self._edits or not self.schedules:
            own = self.executable
            return self._edits or EditHistory(lambda: own)
        return revisions.of_schedules(self, _executable_of)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes all that `explorer.load` needs to run the program without the model's code."""
        with self._lock:
            state = self._shared_state()
        writing.save(folder, self.computation, self.executable, state, self._was_called)

    def _shared_state(self) -> list[Buffer]:
        self._own_state = set()
        return list(self.state)

    def resumed(self, stage: Stage, device: str | Device | None = None, **options: Any) -> Program:
        if options or (device is not None and open_device(device) is not self.device):
            raise ExplorerError(
                f"A program's stage compiles for {self.device.name} with that program's options. "
                "For others, compile the computation again and take its stage."
            )
        executable = Executable.load(resumed_plan(self.plan, stage), self.device, isolated=True)
        history = revisions.with_revisions(self.history, stage, _executable_of)
        return Program(self.computation, executable, self._shared_state(), history)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Times each dispatch on these inputs. No state changes, the generators' included."""
        call, count = self._trial(args, kwargs), len(self.recording.signature.types)
        self.latest_profile = measure(call, self.dispatches, count)
        return self.latest_profile

    def time(self, /, *args: Any, **kwargs: Any) -> float:
        """The seconds of a warm call, as in `profile`, and nothing else, so it is quick."""
        return warm_seconds(self._trial(args, kwargs))

    def verify(self, /, *args: Any, **kwargs: Any) -> Verification:
        """Compares the next call with the model's own, in eager PyTorch. No state changes.

        A program that has no model, such as a loaded one, is compared with its recorded ops.
        """
        self._require_another_call()
        ours, recording = self.side(args, kwargs), self.recording
        given = arguments.named(recording.signature.positional, args, kwargs)
        model = reference(recording, ours.call, given) if recording.origin else None
        names, eager = self.computation.output_names(), Side(ours.call, is_eager=True)
        return compared(ours, eager, names, model, recording.single_use)

    def values(self, /, *args: Any, **kwargs: Any) -> Values:
        """Each op's real result on these inputs, ours beside eager's. No state changes."""
        if self.is_edited:
            raise ExplorerError("Edited IR gives only its outputs. Ask the original program.")
        ours = self.side(args, kwargs)
        with torch_private.plain_eager():
            return Values(ours.graph, ours.unfused_values(), Side(ours.call, is_eager=True).values)

    def compare(self, other: Program, /, *args: Any, **kwargs: Any) -> Verification:
        """Compares with another program, such as one for another device or in another dtype."""
        if not isinstance(other, Program):
            raise ExplorerError(
                f"compare() takes a program and then the inputs, not a {type(other).__name__}. "
                'Write program.compare(computation.compile("vulkan"), x).'
            )
        sides = (x.side(*x.recording.signature.in_own_dtypes(args, kwargs)) for x in (self, other))
        ours, theirs = sides
        return compared(ours, theirs, self.computation.output_names())

    def rehearse(self, /, *args: Any, **kwargs: Any) -> Any:
        """What the next call would return. No state changes, and no argument is written to."""
        with Transaction(self.plan) as call:
            result = self._finish(self._prepare(args, kwargs)[1])[1]
            call.undo_draws()
        return result

    def side(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Side:
        trial = self._trial(args, kwargs)
        with self._lock:
            run = self._prepare(args, kwargs)[1]
        if run.executable is self.executable:
            return Side(trial, history=self.history)
        with trial.same_rng(), torch_private.plain_eager():  # the code for expanded arguments
            return Side(trial, history=self.history, given=[x.copy() for x in run.execute()])

    def _trial(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Trial:
        """A call on copies of the inputs, whose writes are never applied."""
        with self._lock:
            tensors, run = self._prepare(args, kwargs)
            inputs = [Buffer(_values_of(tensor, private=True)) for tensor in tensors]
            return Trial(self.executable, self.graph, inputs + self._shared_state(), run.sizes)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active_tracer():
            raise ExplorerError("A Program cannot be traced. Trace the model that it came from.")
        self._require_another_call()
        with self._lock, Transaction(self.plan) as call:
            tensors, run = self._prepare(args, kwargs, is_final=True)
            outputs, result = self._finish(run, call, self.recording.targets(args, kwargs))
            self._write(tensors, outputs)
            self._was_called = True
        return result

    def _require_another_call(self) -> None:
        if self._was_called and (reason := self.recording.single_use):
            message = f"This program stands for one call only, because {reason}."
            raise GuardError(message, [Mismatch("state", "", "a first call", "a later call")])

    def _prepare(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], is_final: bool = False
    ) -> tuple[list[torch.Tensor], Run]:
        """The call's tensors, and a run on them and on the present state. A run that `is_final`
        may write into both."""
        self.recording.require_runnable()
        tensors, sizes = self.recording.signature.match(args, kwargs)
        if self.recording.is_meta:
            raise ExplorerError(_NO_VALUES)
        may_outlive_call = bool(self.recording.writes)
        executable = self.executable
        taken: Sequence[torch.Tensor] = tensors
        if self._expanded and not all(map(torch.Tensor.is_contiguous, tensors)):
            executable, taken = self._expanded.fitted(tensors)
        inputs = [
            Buffer(_values_of(tensor, may_outlive_call and not in_place))
            for tensor, in_place in zip(taken, self._in_place, strict=True)
        ]
        given_up = {*inputs, *self._own_state} if is_final and may_outlive_call else ()
        graph = self.recording.graph if executable is self.executable else executable.plan.graph
        sizes = self._state_sizes | sizes
        return tensors, Run(executable, inputs + self.state, sizes, graph, given_up=given_up)

    def _write(self, tensors: Sequence[torch.Tensor], outputs: Sequence[Buffer]) -> None:
        for output, target in self.recording.writes.items():
            if target < len(tensors):
                write_back(tensors[target], outputs[output].to_host())
            else:
                self.state[target - len(tensors)] = outputs[output]
        self._own_state = {outputs[n] for n in self._successors}

    @functools.cached_property
    def _successors(self) -> list[int]:
        """The outputs that lie in a donated input's memory, and that no other state may view."""
        graph, writes = self.plan.graph, self.recording.writes
        in_place = [n for n in writes if graph.inputs[writes[n]] in self.plan.donated]
        others = [graph.outputs[n] for n in writes if n not in in_place]
        viewed = {x for op in graph.ancestors(others) for x in op.results} if in_place else ()
        return [n for n in in_place if graph.outputs[n] not in viewed]

    def _finish(
        self, run: Run, call: Transaction | None = None, targets: Mapping[str, Any] | None = None
    ) -> tuple[list[Buffer], Any]:
        """The graph's outputs, and what the call returns. The `targets` are updated."""
        with torch_private.plain_eager():
            outputs = run.execute(call)
            if call and self._has_writes:
                call.defer()
            try:
                result = self.recording.result_from(outputs, run.sizes, Buffer.copy, targets)
            except (RuntimeError, DeviceError, MemoryError) as error:
                memory.raise_if_out_of_memory(error, [x.type for x in outputs])
                raise
            return outputs, result

    def __repr__(self) -> str:
        return f"<Program for {self.device.name}: {self._summary}>"


def _executable_of(stage: Stage) -> Executable:
    return stage.compile().executable


def _values_of(tensor: torch.Tensor, private: bool) -> torch.Tensor:
    if type(tensor) is LazyTensor:
        return host.as_contiguous(tensor.detach().cpu())
    if private or not tensor.is_cpu:
        if tensor.is_meta:
            raise ExplorerError(_NO_VALUES)
        return real_values(tensor)
    try:
        return host.as_contiguous(tensor.detach() if tensor.requires_grad else tensor)
    except RuntimeError as error:
        memory.raise_if_out_of_memory(error, [TensorType.of(tensor)])
        raise
