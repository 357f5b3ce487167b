"""Loads a plan on a device, and runs it. Of its inputs, only donated ones are written to."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from explorer.errors import (
    DeviceError,
    ExplorerError,
    FallbackWarning,
    GuardError,
    Mismatch,
    OutOfMemoryError,
)
from explorer.execution.interpreter import bind_sizes, evaluate, located, require_conditions
from explorer.execution.plan import CompiledSegment, Plan
from explorer.graph import Graph, Kind, Op, Sizes, TensorType, Tier, Value, resolve
from explorer.language.duration import may_not_end
from explorer.lowering.expansion import Check
from explorer.lowering.launches import KernelStatus
from explorer.lowering.printer import ENTRY_POINT
from explorer.processes.interrupts import DeferredInterrupts
from explorer.recording import host, memory, torch_private
from explorer.recording.ops.guards import GUARD
from explorer.runtime import loading
from explorer.runtime.buffers import Buffer
from explorer.runtime.devices import Device

_NOT_REPEATABLE = (Kind.RANDOM, Kind.PYTHON, Kind.DATA_DEPENDENT)


class _EmptyTensor(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Executable:
    plan: Plan
    device: Device
    modules: Mapping[CompiledSegment, Any]
    is_isolated: bool = False  # in a child process, since IR that was edited may crash
    preloaded: Mapping[Value, Buffer] = field(default_factory=dict)  # folded or packed at load

    @classmethod
    def load(cls, plan: Plan, device: Device, isolated: bool = False) -> Executable:
        """Loads each segment. If `isolated`, they share one child. So they do for opened MLIR, and
        for a kernel that may not end, since only a process can be stopped."""
        segments = plan.compiled
        isolated = isolated or any(may_not_end(op.target.kernel) for op in plan.launches)
        if not (isolated or any(x.functions for x in segments)):
            return cls(plan, device, {x: loading.load(x.binary, device) for x in segments})
        child = tuple(x.binary.code for x in segments)
        modules = {x: loading.load_isolated(x.binary, device, x.functions, child) for x in segments}
        return cls(plan, device, modules, is_isolated=True)

    @property
    def printed(self) -> str:
        """What the latest call printed. Only hand-written IR can print."""
        return "".join(x.printed for x in self.modules.values()) if self.is_isolated else ""

    def with_constants(self, constants: Mapping[Value, Buffer]) -> Executable:
        """Folds constants and packs weights, which must be done before the first call."""
        run = Run(self, [constants.get(x) for x in self.plan.inputs])
        with torch_private.plain_eager():
            return replace(self, preloaded=run.preload())


class Run:
    """One execution. After an exception, `failed` is the handle of the op that raised it."""

    def __init__(
        self,
        executable: Executable,
        inputs: Sequence[Any],
        sizes: Sizes | None = None,
        graph: Callable[[], Graph] | None = None,
        known: Mapping[int, Sequence[torch.Tensor]] | None = None,
        donated: Container[Buffer] = (),
        function: str = "",
    ) -> None:
        """`graph` returns the graph that is run, if its sources or lifted numbers may differ from
        the planned one's. `known` has the results of ops that have run already, by handle. The
        `donated` inputs may be overwritten, once nothing can fail. For opened MLIR, `function`
        names the function to call."""
        self.executable, self.plan = executable, executable.plan
        self._graph, self.sizes = graph, dict(sizes or {})
        self.failed: int | None = None
        if len(inputs) < len(self.plan.inputs):
            carriers = self.plan.size_carriers(len(inputs), self.sizes)
            further = [*carriers, *self.plan.lifted.gather(self.graph)]
            inputs = [*inputs, *map(Buffer, further)]
        self._inputs, self._function, self._donated = inputs, function, donated
        self._buffers = dict(zip(self.plan.inputs, inputs, strict=not function))
        self._buffers.update(executable.preloaded)
        self._known = known or {}
        self.host_results: dict[int, Any] = {}  # of ops that must not run twice

    @property
    def graph(self) -> Graph:
        return self._graph() if self._graph else self.plan.graph

    def execute(self, interrupts: DeferredInterrupts | None = None) -> list[Buffer]:
        """Returns the graph's outputs. It is called inside `torch_private.plain_eager`.

        Compiled code cannot be stopped, so `interrupts` are deferred if it overwrites an input.
        """
        if self._function:
            (module,) = self.executable.modules.values()
            return module.call(self._function, self._inputs)
        self._interrupts = interrupts
        require_conditions(self.plan.conditions, self.sizes)
        try:
            for segment in self.plan.each_call:
                if isinstance(segment, CompiledSegment):
                    self._run_compiled(segment)
                else:
                    self._run_all_on_host(segment.ops)
        except _EmptyTensor:
            return self._finish_in_eager()
        return [self.buffer(self.plan.values[value]) for value in self.plan.graph.outputs]

    def preload(self) -> dict[Value, Buffer]:
        self._run_all_on_host(self.plan.at_load.ops)
        return {value: self._buffers[value] for value in self.plan.at_load.outputs}

    def _run_all_on_host(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.failed = op.handle
            self._run_on_host(op)
            for value in self.plan.dead_after.get(op, ()):
                self._buffers.pop(value, None)
        self.failed = None

    def _finish_in_eager(self) -> list[Buffer]:
        """Runs the rest in eager PyTorch, as compiled code assumes that no dynamic size is 0."""
        name = self.executable.device.name
        message = f"A dynamic size is 0 in this call, so eager PyTorch runs it, not {name}."
        if self.plan.options.strict:
            empty = Mismatch(
                "size", "", "sizes from 1 up", {str(s): n for s, n in self.sizes.items()}
            )
            raise GuardError(f"{message} Leave out strict=True to allow that.", [empty])
        warnings.warn(message, FallbackWarning, stacklevel=5)
        self._run_all_on_host(
            [op for op in self.plan.graph.ops if op.handle not in self.host_results]
        )
        return [self.buffer(value) for value in self.plan.graph.outputs]

    def buffer(self, value: Value) -> Buffer:
        if value not in self._buffers:
            type = value.type.resolved(self.sizes)
            assert type.numel == 0, "only empty values are left to the runtime"
            return Buffer(torch.empty(type.shape, dtype=type.dtype))
        return self._buffers[value]

    def _run_compiled(self, segment: CompiledSegment) -> None:
        graph = segment.graph
        if self.sizes and any(resolve(dim, self.sizes) <= 0 for dim in segment.dynamic_dims):
            raise _EmptyTensor
        for value in graph.donated.keys() & self._buffers.keys():
            # An endless loop must stay interruptible, so it works on a copy.
            if self._buffers[value] in self._donated and not self.plan.may_never_end:
                assert self._interrupts, "only a call that can defer interrupts gives inputs up"
                self._interrupts.defer()
            else:
                self._buffers[value] = Buffer(self._buffers[value].copy())
        inputs = [self._buffers[value] for value in graph.inputs]
        dtypes = [value.type.dtype for value in graph.outputs]
        try:
            results = self.executable.modules[segment].call(ENTRY_POINT, inputs, dtypes)
        except (DeviceError, MemoryError) as error:
            if memory.is_out_of_memory(error):
                type, op = memory.largest_result(graph.ops, self.sizes)
                self.failed, source = op.handle, self.graph.all_ops[op.handle].source
                types = [type, *(x.type for x in inputs)]
                memory.raise_if_out_of_memory(error, types, source, self.executable.device.name)
            raise
        self._buffers.update(zip(graph.outputs, results, strict=True))

    def _run_on_host(self, op: Op) -> None:
        try:
            results = self._known.get(op.handle)
            if results is None:
                results = self._host_results(op)
        except OutOfMemoryError:
            raise  # it has the line
        except Exception as error:
            recorded = self.graph.all_ops[op.handle]
            if isinstance(op.target, Check | KernelStatus) or op.target is GUARD:
                name = "" if op.target is GUARD else f"{recorded.name}: "
                raise located(error, recorded, name) from None
            error.add_note(
                f"Raised by {op.name}, which was recorded at:\n{recorded.source.excerpt()}"
            )
            raise
        self._accept(op, results)
        if op.kind in _NOT_REPEATABLE:
            self.host_results[op.handle] = results

    def _host_results(self, op: Op) -> list[torch.Tensor]:
        try:
            return host.run(self._current(op), self._fetch, self.sizes)
        except GuardError:
            if op.target is not GUARD or not self._holds_in_eager(op):
                raise
            return []

    def _current(self, op: Op) -> Op:
        """Returns the op with the lifted numbers of the graph that is being run."""
        now = self.graph.all_ops[op.handle] if op.handle in self.plan.lifted.offsets else None
        return now.taking(op.operands) if now and now.target is op.target else op

    def _fetch(self, leaf: Any) -> Any:
        return self.buffer(leaf).to_host() if type(leaf) is Value else leaf

    def _holds_in_eager(self, guard: Op) -> bool:
        """Returns whether a failed guard holds for eager's value, which rounds differently."""
        graph, recorded = self.plan.graph, self.plan.graph.ops[guard.handle]
        given = [
            *graph.inputs,
            *(x for op in graph.ops if op.kind in _NOT_REPEATABLE for x in op.results),
        ]
        try:
            tensors = {x: self._fetch(x) for x in given if x in self._buffers}
            evaluate(
                [*graph.ancestors(recorded.operands, given), recorded], tensors, dict(self.sizes)
            )
        except Exception:
            return False
        return True

    def _accept(self, op: Op, results: Sequence[torch.Tensor]) -> None:
        bind_sizes(op, results, self.sizes)
        expected = [value.type.resolved(self.sizes) for value in op.results]
        actual = [TensorType.of(result) for result in results]
        if actual != expected:
            is_users = op.kind is Kind.PYTHON or self.plan.tiers.get(op.handle) is Tier.KERNEL
            if is_users or op.kind is not Kind.PURE:
                source = self.graph.all_ops[op.handle].source
                got, wanted = (", ".join(map(str, x)) or "nothing" for x in (actual, expected))
                message = (
                    f"{op.name} returned {got}, where the graph expects {wanted}.\n"
                    f"{source.excerpt()}\n"
                    "Make it return the same shapes and dtypes each time, or trace again."
                )
                mismatch = Mismatch("type", "", expected, actual)
                raise (
                    ExplorerError(message) if is_users else GuardError(message, [mismatch], source)
                )
        self._buffers.update(zip(op.results, map(Buffer, results), strict=False))
        if op.kind is Kind.DATA_DEPENDENT:
            require_conditions(self.plan.conditions, self.sizes)
