"""One FX graph as Dynamo calls it: recorded and compiled at its first call, and then run."""

from __future__ import annotations

import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from explorer.api.computation import Computation
from explorer.dynamo import saved_images
from explorer.dynamo.capture import Capture, Result, capture
from explorer.dynamo.frames import DynamoOrigin
from explorer.dynamo.handover import handed_over
from explorer.dynamo.python_floats import hoist_floats
from explorer.dynamo.result_views import split_views
from explorer.dynamo.weights import SharedWeights, target_for
from explorer.errors import (
    Cancelled,
    CompileError,
    ExplorerError,
    FallbackWarning,
    GuardError,
    PassError,
    ScheduleError,
    first_line,
)
from explorer.execution.call import call
from explorer.execution.expanded_arguments import ExpandedArguments
from explorer.execution.planner import warn_of_fallbacks
from explorer.execution.run import Executable, Run
from explorer.graph import Sizes, is_symbolic, resolve
from explorer.language.calls import KernelCall
from explorer.recording import host, torch_private
from explorer.recording.geometry import Geometry
from explorer.recording.tracing.tracer import NotARegion
from explorer.runtime.buffers import Buffer
from explorer.runtime.devices import Device
from explorer.steps import log
from explorer.steps.log import Log
from explorer.steps.planning import StepOptions
from explorer.steps.reporting import Metrics

_MAX_VARIANTS = 8  # as many as Dynamo allows a function
_USER_ERRORS = PassError | ScheduleError  # mistakes that running the graph in eager would hide


class Journal:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.metrics, self.log = Metrics(), Log(keeps_new_graphs=True)
        self.latest: Computation | None = None


@dataclass(frozen=True)
class _Variant:
    """One recording of the graph, which may assume more than Dynamo guards, such as a scalar."""

    capture: Capture
    computation: Computation
    executable: Executable
    weights: SharedWeights
    read_only: set[int]  # the positions of the inputs that are weights and are not written
    expanded: ExpandedArguments | None  # if an argument is, which Dynamo guards
    kernels: Sequence[KernelCall]  # whose globals Dynamo does not see


class CompiledFxGraph:
    def __init__(
        self,
        origin: DynamoOrigin,
        device: Device,
        options: StepOptions,
        journal: Journal,
        module: torch.fx.GraphModule,
    ) -> None:
        self._origin, self._device, self._options = origin, device, options.options
        self._steps = options
        self._journal, self._module = journal, module
        self._count = len(module.graph.find_nodes(op="placeholder"))  # of Dynamo's own arguments
        has_f64 = torch.float64 in device.target.dtypes
        graph, self._floats = (module.graph, None) if has_f64 else hoist_floats(module.graph)
        self._split = split_views(graph)
        has_kernels = self._options.optimize and device.target.registers
        self._images = saved_images.among_results(self._split) if has_kernels else set()
        self._variants: list[_Variant] = []
        self._refusal = ""  # why no more are made
        self._warned: set[Any] = set()

    def __call__(self, args: list[Any]) -> list[Any]:
        started, changes = time.perf_counter(), self._origin.changes
        if self._floats:
            args += self._floats(*args)
        current = [x for x in self._variants if all(call.is_current() for call in x.kernels)]
        if len(current) < len(self._variants):
            self._variants, changes = current, ("a global that a kernel reads has changed",)
        for variant in current:
            changes = ("a number that was compiled in has changed",)
            if (sizes := variant.capture.sizes_for(args)) is not None:
                try:
                    return self._run(variant, args, sizes, (), started)
                except GuardError as error:
                    changes = (first_line(error),)
        if self._refusal:
            return self._in_eager(args, self._refusal)
        try:
            new = self._new_variant(args)
        except Exception as error:  # whatever has stopped us, eager may be able to run the graph
            if isinstance(
                error, Cancelled | (CompileError if self._options.strict else _USER_ERRORS)
            ):
                raise
            refusal = _reason(error)
        else:
            warn_of_fallbacks(new.executable.plan, new.capture.recording.graph, self._warned)
            self._variants.append(new)
            try:
                return self._run(new, args, new.capture.sizes_for(args) or {}, changes, started)
            except GuardError as error:
                refusal = first_line(error)
        return self._in_eager(args, refusal)

    def _new_variant(self, args: Sequence[Any]) -> _Variant:
        if len(self._variants) == _MAX_VARIANTS:
            raise ExplorerError(
                f"it has needed {_MAX_VARIANTS} compiles, for a value that changes."
            )
        captured = capture(self._split.computed, self._module, args, self._origin, self._images)
        recording, graph = captured.recording, captured.recording.graph
        donated = {graph.inputs[i]: graph.outputs[o] for o, i in recording.writes.items()}
        graph = replace(graph, donated=donated)  # and no constants: it reads the live weights
        given = list(zip(graph.inputs, captured.inputs, strict=True))
        live = [args[position] for x, position in given if x in graph.weights]
        target, alignment = target_for(live, self._device.target)
        plan = self._steps.plan(graph, self._device, recording.examples, target=target)
        self._steps.warn_of_misses(plan)
        executable = Executable.load(plan, self._device).with_constants({})
        places = {x: n for x, n in given if type(n) is int and 0 in args[n].stride()}
        expanded = ExpandedArguments(executable, places, recording.examples, {}) if places else None
        computation = Computation(recording, executable)
        kernels = [op.target for op in graph.all_ops if isinstance(op.target, KernelCall)]
        read = graph.weights - donated.keys()
        read_only = {n for n, x in enumerate(graph.inputs) if x in read}
        weights = SharedWeights(self._device, alignment)
        return _Variant(captured, computation, executable, weights, read_only, expanded, kernels)

    def _run(
        self, variant: _Variant, args: list[Any], sizes: Sizes, changes: Any, started: float
    ) -> list[Any]:
        captured, plan, journal = variant.capture, variant.executable.plan, self._journal
        writes = captured.recording.writes
        with torch_private.plain_eager():
            observed = self._observed_inputs(variant, args, sizes)
            code, taken = (
                variant.expanded.fitted(args) if variant.expanded else (variant.executable, args)
            )
            inputs = [self._buffer(variant, n, taken, sizes) for n in range(len(plan.inputs))]
            run = Run(code, inputs, sizes, donated={inputs[i] for i in writes.values()})
            computed = call(
                run,
                lambda outputs: self._results(captured, outputs, inputs, run.sizes),
                {output: args[captured.inputs[i]] for output, i in writes.items()},
                may_alias=True,
            )
        results = self._split.finish(*args, *computed)
        args.clear()  # autograd's saved tensors can now be freed
        compiled = bool(changes) and any(segment.binary.seconds for segment in plan.compiled)
        journal.metrics.count(plan, compiled)
        journal.latest, seconds = variant.computation, time.perf_counter() - started
        shown = weakref.ref(variant.computation)
        journal.log.add(shown, plan, compiled, changes, self._origin.cut, seconds, observed)
        return results

    def _results(
        self, captured: Capture, outputs: Sequence[Buffer], inputs: Sequence[Buffer], sizes: Sizes
    ) -> list[Any]:
        results, is_backward, own = captured.results, self._origin.phase == "backward", {}
        if self._device.shares_memory and (self._split.saved or is_backward):
            saved = [results[n].value for n in self._split.saved if results[n].geometry]
            own = handed_over(outputs, inputs, saved, is_backward)
        return [_result(x, outputs, sizes, own) for x in results]

    def _observed_inputs(self, variant: _Variant, args: Sequence[Any], sizes: Sizes) -> Any:
        """Copies the inputs if a widget follows the steps, since later code overwrites them."""
        if not log.observers:
            return None
        indices = range(len(variant.capture.inputs))
        inputs = [self._buffer(variant, index, args, sizes).to_host() for index in indices]
        return log.copies_for_observers(inputs)

    def _buffer(self, variant: _Variant, index: int, args: Sequence[Any], sizes: Sizes) -> Buffer:
        origin = variant.capture.inputs[index]
        if index in variant.read_only:
            return variant.weights.buffer(index, args[origin])
        if type(origin) is not int:
            return Buffer(
                torch.zeros(sizes[origin], dtype=torch.float32) if is_symbolic(origin) else origin
            )
        given = args[origin].detach()
        is_permuted = origin in variant.capture.permuted
        return Buffer(
            host.as_contiguous(given.permute(saved_images.TO_LAST) if is_permuted else given)
        )

    def _in_eager(self, args: Sequence[Any], refusal: str) -> list[Any]:
        source = self._origin.cut.source
        message = f"The graph that ends at {source.place} cannot run on {self._device.name}"
        if self._options.strict:
            raise ExplorerError(f"{message}: {refusal}\nLeave out strict to run it in eager.")
        results = list(self._module(*args[: self._count]))
        if not self._refusal:  # only now, since a call that eager refuses says nothing of the graph
            self._refusal = refusal
            source.warn(f"{message}, so eager PyTorch runs it: {refusal}", FallbackWarning)
        self._journal.metrics.fallbacks["a whole graph"] += 1
        return results


def _reason(error: Exception) -> str:
    if isinstance(error, NotARegion):  # whose remedy is to come here
        return error.problem
    if isinstance(error, ExplorerError):
        return str(error)
    return f"recording or compiling it raised {type(error).__name__}: {first_line(error)}"


def _result(result: Result, outputs: Sequence[Buffer], sizes: Sizes, own: dict[int, Any]) -> Any:
    """`own` has the outputs that need no copy, each of which serves one result."""
    if result.geometry is None:
        return resolve(result.value, sizes)
    layout = result.geometry.map(lambda size: resolve(size, sizes))
    if layout == Geometry.contiguous(layout.type):
        tensor = own.pop(result.value) if result.value in own else outputs[result.value].copy()
        return tensor.permute(saved_images.TO_FIRST) if result.is_permuted else tensor
    # Autograd would refuse a later write to a view, so this is none.
    memory = torch.empty(layout.span, dtype=layout.dtype, device="cpu")
    tensor = memory.set_(memory.untyped_storage(), layout.offset, layout.shape, layout.strides)
    once = tuple(slice(None if stride else 1) for stride in layout.strides)
    tensor[once] = outputs[result.value].to_host()[once]
    return tensor
