"""Compiled code that is loaded on a device, whether it came from a trace or from opened MLIR."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from explorer import forks
from explorer.analysis.numerics.edit_bisection import EditHistory
from explorer.analysis.numerics.reference import ModelCopy, file_reference, reference
from explorer.analysis.numerics.sides import Side
from explorer.analysis.numerics.values import Values
from explorer.analysis.numerics.verify import Verification, compared
from explorer.analysis.performance.profile import Profile
from explorer.analysis.performance.timing import measure, warm_seconds
from explorer.analysis.trials import Trial
from explorer.api import baselines, revisions
from explorer.api.compiled import Compiled
from explorer.api.recorded import Recorded
from explorer.api.saved import writing
from explorer.api.stage import Stage
from explorer.api.unit import Baseline, BoundCall, Unit
from explorer.errors import DeviceError, ExplorerError, GuardError, Mismatch
from explorer.execution.call import call
from explorer.execution.expanded_arguments import ExpandedArguments
from explorer.execution.run import Executable, Run
from explorer.graph import Sizes, TensorType
from explorer.recording import host, memory, torch_private
from explorer.recording.ops.tensor import LazyTensor
from explorer.recording.tracing import arguments
from explorer.recording.tracing.call import active_tracer
from explorer.recording.tracing.trace import Recording
from explorer.recording.tracing.tracer import real_values
from explorer.runtime.buffers import Buffer, shared_buffer
from explorer.runtime.devices import Device, open_device
from explorer.runtime.resident import FedBackResults, device_buffer

_NO_VALUES = (
    "Tensors on the meta device have no values, so the program cannot run. Trace a model that has "
    "real weights, and call it with real inputs."
)


class Program(Compiled):
    """Call it as the model was called. Later changes to the model's weights do not reach it.

    Opened or edited MLIR runs in a child process. What it prints is shown, and kept in `printed`.
    """

    def __init__(
        self,
        unit: Unit,
        executable: Executable,
        state: Sequence[Buffer] | None = None,
        edited_from: tuple[Program, Stage] | None = None,
        was_called: bool = False,
    ) -> None:
        """`edited_from` is the program whose compile this one resumes, and the edited stage."""
        super().__init__(unit, executable.plan)
        recording, self.device = self.recording, executable.device
        self.state = list(
            state or (shared_buffer(x, self.device) for x in recording.state.values())
        )
        initial = dict(zip(recording.state, self.state, strict=True))
        if not recording.is_meta:
            executable = executable.with_constants(initial)
        self.executable, self._edited_from, self._was_called = executable, edited_from, was_called
        self.latest_profile: Profile | None = None
        self.printed = ""
        self._expanded = None  # for code that can be had again from the recorded ops alone
        if recording.origin and not (edited_from or self.schedules or recording.is_meta):
            positions = {x: n for n, x in enumerate(recording.graph.inputs) if x not in initial}
            self._expanded = ExpandedArguments(executable, positions, recording.examples, initial)
        count, inputs = len(recording.signature.types), self.plan.graph.inputs
        self._written_arguments = {o: i for o, i in recording.writes.items() if i < count}
        self._written_state = {o: i - count for o, i in recording.writes.items() if i >= count}
        self._lock = threading.Lock() if self._written_state else contextlib.nullcontext()
        forks.refuse_if_held(self, "_lock", "this program")
        # An output may be a view of an argument, so a call that writes works on copies. Only a
        # donated argument is written in place, unless state could go on pointing into it.
        in_place = () if self._written_state else self.plan.donated
        self._copied = {n for n in range(count) if recording.writes and inputs[n] not in in_place}
        self._own_state: set[Buffer] = set()  # that nothing else holds, so a call may overwrite it
        # A program that writes may overwrite a buffer, so it shares none with its caller.
        is_remote = self.device.target.gpu and not (recording.writes or executable.is_isolated)
        self._fed_back = FedBackResults() if is_remote else None
        sizes = (size for value in inputs[count:] for size in value.type.shape)
        self._state_sizes = {x: recording.examples[x] for x in sizes if x in recording.examples}

    # Calling

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active_tracer():
            raise ExplorerError("A Program cannot be traced. Trace the model that it came from.")
        self._require_another_call()
        with self._lock:
            result = self._call(args, kwargs, is_dry=False)
        if self.printed:
            print(self.printed, end="")
        return result

    def dry_run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Returns what the next call would. No state changes, and no argument is written to."""
        return self._call(args, kwargs, is_dry=True)

    def example_inputs(self) -> list[Any]:
        """Returns random inputs, the same each time. Of opened MLIR, they are for `main`."""
        return self.unit.example_inputs()

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any], is_dry: bool) -> Any:
        self.printed, recording = "", self.recording
        bound, run = self._prepare(args, kwargs, may_overwrite=not is_dry)
        targets = None if is_dry else recording.targets(args, kwargs)
        if fed_back := self._fed_back:
            fed_back.note_arguments(bound.values)

        def finish(outputs: list[Buffer]) -> Any:
            try:
                as_tensor = fed_back.converter(outputs) if fed_back else Buffer.copy
                result = self.unit.result(outputs, run.sizes, targets, as_tensor)
            except (RuntimeError, DeviceError, MemoryError) as error:
                memory.raise_if_out_of_memory(error, [x.type for x in outputs])
                raise
            if not is_dry:
                for output, index in self._written_state.items():
                    self.state[index] = outputs[output]
                self._own_state, self._was_called = {outputs[n] for n in self._successors}, True
            self.printed = run.executable.printed
            return result

        written = {} if is_dry else {o: bound.values[i] for o, i in self._written_arguments.items()}
        changes_state = bool(recording.writes or recording.updates)
        return call(run, finish, written, changes_state=changes_state, is_dry=is_dry)

    def _require_another_call(self) -> None:
        if self._was_called and (reason := self.recording.single_use):
            message = f"This program stands for one call only, because {reason}."
            raise GuardError(message, [Mismatch("state", "", "a first call", "a later call")])

    def _prepare(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], may_overwrite: bool = False
    ) -> tuple[BoundCall, Run]:
        """Checks the arguments, and sets up a run on them and on the present state."""
        self.recording.require_runnable()
        bound = self.unit.bind(args, kwargs)
        if self.recording.is_meta:
            raise ExplorerError(_NO_VALUES)
        code, values = self.executable, bound.values
        if self._expanded and not all(map(torch.Tensor.is_contiguous, values)):
            code, values = self._expanded.fitted(values)
        inputs = [
            (self._fed_back and device_buffer(x)) or _as_input(x, private=n in self._copied)
            for n, x in enumerate(values)
        ]
        donated = {*inputs, *self._own_state} if may_overwrite and self.recording.writes else ()
        graph = self.recording.graph if code is self.executable else code.plan.graph
        sizes, inputs = {**self._state_sizes, **bound.sizes}, inputs + self.state
        return bound, Run(
            code, inputs, sizes, lambda: graph, donated=donated, function=bound.function
        )

    @functools.cached_property
    def _successors(self) -> list[int]:
        """The outputs that reuse a donated input's memory, and that no other state may view."""
        graph, writes = self.plan.graph, self.recording.writes
        in_place = [n for n in writes if graph.inputs[writes[n]] in self.plan.donated]
        others = [graph.outputs[n] for n in writes if n not in in_place]
        viewed = {x for op in graph.ancestors(others) for x in op.results} if in_place else ()
        return [n for n in in_place if graph.outputs[n] not in viewed]

    def _shared_state(self) -> list[Buffer]:
        """Returns the state for someone else to hold, so later calls will not overwrite it."""
        self._own_state = set()
        return list(self.state)

    # Measuring and checking. None of these changes any state, the random generators' included.

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Times a warm call and each dispatch on these inputs. No state changes."""
        trial = self._trial(self._or_examples(args, kwargs), kwargs)
        copy = functools.partial(_model_copy, self.recording, args, kwargs, trial.sizes)
        count, model = len(trial.inputs) - len(self.state), copy if self.recording.origin else None
        self.latest_profile = measure(trial, self.dispatches, count, model)
        return self.latest_profile

    def time(self, /, *args: Any, **kwargs: Any) -> float:
        """Returns the seconds of a warm call. It measures nothing else, so it is quick."""
        return warm_seconds(self._trial(self._or_examples(args, kwargs), kwargs))

    def verify(self, /, *args: Any, **kwargs: Any) -> Verification:
        """Compares the next call with the model's own, in eager PyTorch. No state changes.

        An ONNX file is compared with ONNX Runtime, and a loaded program with its recorded ops.
        Opened MLIR is compared with the file as it was opened, and that with the other compiler.
        """
        self._require_another_call()
        args, recording = self._or_examples(args, kwargs), self.recording
        if self._edited_from and not isinstance(self.unit, Recorded):
            baseline: Any = Baseline("the unedited program", self._edited_from[0].dry_run)
        else:
            baseline = self.unit.baseline(self.executable)
        if baseline:
            return self._compare_results(baseline, args, kwargs)
        ours = self.side(args, kwargs)
        given = arguments.named(recording.signature.positional, args, kwargs)
        model = reference(recording, ours.call, given) if recording.origin else None
        model = file_reference(recording.file, given) if recording.file else model
        names, eager = self.unit.output_names(), Side(ours.call, is_eager=True)
        return compared(ours, eager, names, model, recording.single_use)

    def compare(self, other: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Verification:
        """Compares with a function, or with another program, such as one in another dtype."""
        if not callable(other):
            raise ExplorerError(
                f"compare() takes a program or a function and then the inputs, not a "
                f'{type(other).__name__}. Write program.compare(computation.compile("vulkan"), x).'
            )
        args = self._or_examples(args, kwargs)
        if not isinstance(other, Program):
            baseline = Baseline(getattr(other, "__name__", "PyTorch"), other)
        elif isinstance(self.unit, Recorded) and isinstance(other.unit, Recorded):
            ours, theirs = (
                x.side(*x.recording.signature.in_own_dtypes(args, kwargs)) for x in (self, other)
            )
            return compared(ours, theirs, self.unit.output_names())
        else:
            baseline = Baseline(other.device.name, other.dry_run)
        return self._compare_results(baseline, args, kwargs)

    def values(self, /, *args: Any, **kwargs: Any) -> Values:
        """Returns each op's real result on these inputs, ours beside eager's. No state changes."""
        if not isinstance(self.unit, Recorded):
            raise ExplorerError("Opened MLIR gives only its outputs. Return the value to see it.")
        if self.is_edited:
            raise ExplorerError("Edited IR gives only its outputs. Ask the original program.")
        ours = self.side(args, kwargs)
        with torch_private.plain_eager():
            return Values(ours.graph, ours.unfused_values(), Side(ours.call, is_eager=True).values)

    def side(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Side:
        """Returns this program as one side of an op-by-op comparison."""
        trial = self._trial(args, kwargs)
        with self._lock:
            run = self._prepare(args, kwargs)[1]
        if run.executable is self.executable:
            return Side(trial, history=self.history)
        with trial.same_rng(), torch_private.plain_eager():  # the code for expanded arguments
            return Side(trial, history=self.history, given=[x.copy() for x in run.execute()])

    def _compare_results(
        self, baseline: Baseline, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Verification:
        trial = self._trial(args, kwargs)
        if kwargs and trial.function:  # a function need not have MLIR's names for its arguments
            args, kwargs = self.unit.bind(args, kwargs).values, {}
        return baselines.compare(self.unit, trial, self.history, baseline, args, kwargs)

    def _or_examples(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        has_none = self.unit.defaults_to_examples and not (args or kwargs)
        return tuple(self.example_inputs()) if has_none else args

    def _trial(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Trial:
        """Returns a repeatable call on copies of the inputs, whose writes are never applied."""
        with self._lock:
            bound, run = self._prepare(args, kwargs)
            inputs = [_as_input(x, private=True) for x in bound.values] + self._shared_state()
            graph = self.plan.graph if bound.function else self.graph
            return Trial(self.executable, graph, inputs, run.sizes, bound.function)

    # Editing and saving

    @property
    def is_edited(self) -> bool:
        return self._edited_from is not None

    @property
    def history(self) -> EditHistory:
        """The schedules, passes and edits between the original ops and this program's code."""
        if self._edited_from:
            program, stage = self._edited_from
            return revisions.with_revisions(program.history, stage)
        own = self.executable
        history = revisions.of_schedules(self) if self.schedules else EditHistory(lambda: own)
        return self.unit.with_own_edits(history, own)

    def resumed(self, stage: Stage, device: str | Device | None = None, **options: Any) -> Program:
        if options or (device is not None and open_device(device) is not self.device):
            raise ExplorerError(
                f"A program's stage compiles for {self.device.name} with that program's options. "
                "For others, compile the computation again and take its stage."
            )
        plan = revisions.resumed_plan(self.plan, stage)
        executable = Executable.load(plan, self.device, isolated=True)
        return Program(self.unit, executable, self._shared_state(), (self, stage))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes all that `explorer.load` needs to run the program without the model's code."""
        if self.is_edited:
            raise ExplorerError(
                "The program cannot be saved: the IR of one of its stages was edited. Save the "
                "original program, and the edited stage's to_string()."
            )
        with self._lock:
            state = self._shared_state()
        writing.save(folder, self.unit, self.executable, state, self._was_called)

    def __repr__(self) -> str:
        return f"<Program for {self.device.name}: {self._summary}>"


def _model_copy(
    recording: Recording, args: Sequence[Any], kwargs: Mapping[str, Any], sizes: Sizes
) -> ModelCopy:
    if not recording.signature.match(args, kwargs)[1].items() <= sizes.items():
        raise ExplorerError("The inputs have changed size since the profile. Profile them again.")
    return ModelCopy(recording, arguments.named(recording.signature.positional, args, kwargs))


def _as_input(argument: Any, private: bool) -> Any:
    """Returns a tensor as a buffer, which is a copy if `private`. A number stays as it is."""
    return Buffer(_values_of(argument, private)) if torch.is_tensor(argument) else argument


def _values_of(tensor: torch.Tensor, private: bool) -> torch.Tensor:
    if type(tensor) is LazyTensor:
        return host.as_contiguous(tensor.detach().cpu())
    if private or not tensor.is_cpu:
        if tensor.is_meta:
            raise ExplorerError(_NO_VALUES)
        return real_values(tensor)
    try:
        is_plain = type(tensor) is torch.Tensor and not tensor.requires_grad
        return host.as_contiguous(tensor if is_plain else tensor.detach())
    except RuntimeError as error:
        memory.raise_if_out_of_memory(error, [TensorType.of(tensor)])
        raise
