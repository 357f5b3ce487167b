"""A computation compiled for one device."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from explorer import forks
from explorer.analysis.calls import Call
from explorer.analysis.kernels.dispatches import Dispatches
from explorer.analysis.numerics.reference import reference
from explorer.analysis.numerics.verify import Side, Verification, compared
from explorer.analysis.performance.profile import Profile
from explorer.analysis.performance.timing import measure
from explorer.analysis.tables import plural
from explorer.api.computation import Computation, debug_string
from explorer.api.inspection import Inspection
from explorer.api.stages import Stages
from explorer.errors import DeviceError, ExplorerError, GuardError
from explorer.execution.plan import Options, Plan
from explorer.execution.planner import make_plan, warn_of_fallbacks
from explorer.execution.run import Run
from explorer.graph import Graph, Kind, TensorType
from explorer.lowering.kernels import Kernels
from explorer.recording import host, memory, torch_private
from explorer.recording.ops.tensor import LazyTensor
from explorer.recording.tracing import arguments
from explorer.recording.tracing.call import active_tracer
from explorer.recording.tracing.tracer import real_values
from explorer.runtime.buffers import Buffer, as_buffers
from explorer.runtime.devices import Device, open_device
from explorer.target import as_optimize

if TYPE_CHECKING:
    from explorer.drawing import Figure

_NO_VALUES = (
    "Tensors on the meta device have no values, so the program cannot run. Trace a model that has "
    "real weights, and call it with real inputs."
)


def compile_program(
    computation: Computation,
    wanted: str | Device | None,
    optimize: bool,
    strict: bool,
    kernels: Mapping[Any, Any] | None,
) -> Program:
    device = open_device(wanted)
    options = Options(as_optimize(optimize), strict, Kernels(kernels, device.target.name))
    recording = computation._recording
    plan = make_plan(recording.graph, device, options, recording.examples)
    warn_of_fallbacks(plan, recording.graph, set())
    return Program(computation, plan)


class Program:
    """Call it as the model was called. It has its own copy of the weights and buffers."""

    def __init__(self, computation: Computation, plan: Plan) -> None:
        self._computation, self._recording, self._plan = computation, computation._recording, plan
        self._state = as_buffers(self._recording.state.values())
        first_weight = len(self._recording.signature.types)
        is_stateful = any(target >= first_weight for target in self._recording.writes.values())
        self._lock = threading.Lock() if is_stateful else contextlib.nullcontext()
        forks.refuse_if_held(self, "_lock", "this program")
        self._draws = any(op.kind is Kind.RANDOM for op in plan.graph.ops)
        self._is_meta = any(getattr(x, "is_meta", False) for x in self._recording.state.values())
        self._was_called = False
        self._inspection = Inspection(computation, plan)
        self._profile: Profile | None = None  # the latest

    @property
    def device(self) -> Device:
        return self._plan.device

    @property
    def fallbacks(self) -> dict[str, int]:
        """The ops whose arithmetic the host does in place of the device, and how many of each."""
        return dict(collections.Counter(self._plan.graph.ops[h].name for h in self._plan.fallbacks))

    @property
    def _graph(self) -> Graph:
        """The recorded graph, with today's names and each op's tier."""
        return self._plan.with_tiers(self._computation._graph)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes all that `explorer.load` needs to run the program without the model's code."""
        from explorer.api.saved import save

        save(self, folder)

    def debug_string(self) -> str:
        """The computation's debug string, with the tier of each op that is not compiled."""
        return debug_string(self._graph, self._recording.writes, self._computation._in_mark_step)

    @property
    def stages(self) -> Stages:
        """The program at each stage of its compile, from `"aten"` down to machine code."""
        return self._inspection.stages(self)

    @property
    def dispatches(self) -> Dispatches:
        """The launches of fused kernels, in order."""
        return self.stages._dispatches

    def draw(self, **options: Any) -> Figure:
        """As `Computation.draw`, with tiers marked. `overlay="fusion"` shows the dispatches."""
        return self._computation._draw(self._graph, lambda: self.dispatches, **options)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Times each dispatch on these inputs. No state changes, the generators' included."""
        call, count = self._trial(args, kwargs), len(self._recording.signature.types)
        self._profile = measure(call, self.dispatches._by_segment, count)
        return self._profile

    def verify(self, /, *args: Any, **kwargs: Any) -> Verification:
        """Compares the next call with the model's own, in eager PyTorch. No state changes.

        A program that has no model, such as a loaded one, is compared with its recorded ops.
        """
        self._require_another_call()
        ours, recording = self._side(args, kwargs), self._recording
        given = arguments.named(recording.signature.positional, args, kwargs)
        model = reference(recording, ours.call, given) if recording.origin else None
        names, eager = self._inspection.output_names(), Side(ours.call, is_eager=True)
        return compared(ours, eager, names, model, recording.single_use)

    def compare(self, other: Program, /, *args: Any, **kwargs: Any) -> Verification:
        """Compares with another program, such as one for another device."""
        if not isinstance(other, Program):
            raise ExplorerError(
                f"compare() takes a program and then the inputs, not a {type(other).__name__}. "
                'Write program.compare(computation.compile("vulkan"), x).'
            )
        sides = self._side(args, kwargs), other._side(args, kwargs)
        return compared(*sides, self._inspection.output_names())

    def _side(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Side:
        return Side(self._trial(args, kwargs), history=self._inspection.history)

    def _trial(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        """A call on copies of the inputs, whose writes are never applied."""
        with self._lock:
            tensors, run = self._prepare(args, kwargs)
            inputs = [Buffer(_values_of(tensor, private=True)) for tensor in tensors]
            return Call(self._plan, self._graph, inputs + self._state, run.sizes)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active_tracer():
            raise ExplorerError("A Program cannot be traced. Trace the model that it came from.")
        self._require_another_call()
        with self._lock:
            tensors, run = self._prepare(args, kwargs)
            targets = self._recording.targets(args, kwargs)
            random_state = torch.get_rng_state() if self._draws else None
            try:
                outputs, result = self._finish(run, targets)
            except GuardError:
                if random_state is not None:
                    torch.set_rng_state(random_state)
                raise
            self._write(tensors, outputs)
        self._was_called = True
        return result

    def _require_another_call(self) -> None:
        if self._was_called and (reason := self._recording.single_use):
            raise GuardError(f"This program stands for one call only, because {reason}.")

    def _prepare(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[torch.Tensor], Run]:
        """The call's tensors, and a run on them and on the present state."""
        self._recording.require_runnable()
        tensors, sizes = self._recording.signature.match(args, kwargs)
        if self._is_meta:
            raise ExplorerError(_NO_VALUES)
        may_outlive_call = bool(self._recording.writes)
        inputs = [Buffer(_values_of(tensor, may_outlive_call)) for tensor in tensors]
        return tensors, Run(self._plan, inputs + self._state, sizes)

    def _write(self, tensors: Sequence[torch.Tensor], outputs: Sequence[Buffer]) -> None:
        for output, target in self._recording.writes.items():
            if target < len(tensors):
                with torch.inference_mode(tensors[target].is_inference()), torch.no_grad():
                    tensors[target].copy_(outputs[output].to_host())
            else:
                self._state[target - len(tensors)] = outputs[output]

    def _finish(
        self, run: Run, targets: Mapping[str, Any] | None = None
    ) -> tuple[list[Buffer], Any]:
        """The graph's outputs, and what the call returns. The `targets` are updated."""
        with torch_private.plain_eager():
            outputs = run.execute()
            try:
                result = self._recording.result_from(outputs, run.sizes, Buffer.copy, targets)
            except (RuntimeError, DeviceError, MemoryError) as error:
                memory.explain(error, [x.type for x in outputs])
                raise
            return outputs, result

    def __repr__(self) -> str:
        count, fallbacks = len(self._plan.compiled), len(self._plan.fallbacks)
        on_host = f", {plural(fallbacks, 'op')} on the host" if fallbacks else ""
        segments = plural(count, "compiled segment")
        return f"<Program for {self.device.name}: {segments}{on_host}>"


def _values_of(tensor: torch.Tensor, private: bool) -> torch.Tensor:
    if type(tensor) is LazyTensor:
        return host.packed(tensor.detach().cpu())
    if private or not tensor.is_cpu:
        if tensor.is_meta:
            raise ExplorerError(_NO_VALUES)
        return real_values(tensor)
    try:
        return host.packed(tensor.detach() if tensor.requires_grad else tensor)
    except RuntimeError as error:
        memory.explain(error, [TensorType.of(tensor)])
        raise
