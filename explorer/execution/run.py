"""Runs a plan. Nothing outside is changed here: callers apply the writes once all has gone well."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from explorer.errors import (
    DeviceError,
    ExplorerError,
    FallbackWarning,
    GuardError,
    OutOfMemoryError,
)
from explorer.execution.plan import CompiledSegment, Plan
from explorer.graph import Graph, Kind, Op, Sizes, TensorType, Tier, Value, is_symbolic, resolve
from explorer.lowering.expansion import Check
from explorer.lowering.printer import ENTRY_POINT
from explorer.recording import host, memory, torch_private
from explorer.recording.ops.guards import GUARD
from explorer.recording.tracing.python_op import PythonCall
from explorer.runtime.buffers import Buffer


class _EmptyTensor(Exception):
    pass


class Run:
    """One execution. After an exception, `failed` is the handle of the op that raised it."""

    def __init__(
        self,
        plan: Plan,
        inputs: Sequence[Buffer],
        sizes: Sizes | None = None,
        graph: Graph | None = None,
        known: Mapping[int, Sequence[torch.Tensor]] | None = None,
    ) -> None:
        """`graph` may be another than the planned one, if only its sources and lifted numbers
        differ. `known` has the results of the ops that have run already, by handle."""
        self.plan, self.graph = plan, graph or plan.graph
        self.sizes = dict(sizes or {})
        self.failed: int | None = None
        self._buffers = dict(zip(plan.inputs, inputs, strict=True))
        self._known = known or {}
        self.host_results: dict[int, Sequence[torch.Tensor]] = {}  # of ops that must not run twice
        self._conditions = list(plan.conditions)

    def execute(self) -> list[Buffer]:
        """The graph's outputs. It is called inside `torch_private.plain_eager`."""
        self._check_sizes()
        try:
            for segment in self.plan.segments:
                if isinstance(segment, CompiledSegment):
                    self._run_compiled(segment)
                else:
                    self._run_all_on_host(segment.ops)
        except _EmptyTensor:
            return self._finish_in_eager()
        return [self.buffer(self.plan.values[value]) for value in self.plan.graph.outputs]

    def _run_all_on_host(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.failed = op.handle
            self._run_on_host(op)
        self.failed = None

    def _finish_in_eager(self) -> list[Buffer]:
        """Compiled code assumes that no dynamic size is 0, so such a call goes down a tier."""
        name = self.plan.device.name
        message = f"A dynamic size is 0 in this call, so eager PyTorch runs it, not {name}."
        if self.plan.options.strict:
            raise GuardError(f"{message} Leave out strict=True to allow that.")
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
        inputs = [self._buffers[value] for value in graph.inputs]
        dtypes = [value.type.dtype for value in graph.outputs]
        try:
            results = segment.module.call(ENTRY_POINT, inputs, dtypes)
        except (DeviceError, MemoryError) as error:
            if memory.is_exhaustion(error):
                type, op = memory.largest_result(graph.ops, self.sizes)
                self.failed, source = op.handle, self.graph.ops[op.handle].source
                memory.explain(
                    error, [type, *(x.type for x in inputs)], source, self.plan.device.name
                )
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
            excerpt = self.graph.ops[op.handle].source.excerpt()
            if isinstance(op.target, Check) or op.target is GUARD:
                name = "" if op.target is GUARD else f"{self.graph.ops[op.handle].name}: "
                raise type(error)(f"{name}{error}\n{excerpt}") from None
            error.add_note(f"Raised by {op.name}, which was recorded at:\n{excerpt}")
            raise
        self._accept(op, results)
        if op.kind in _NOT_REPEATABLE:
            self.host_results[op.handle] = results

    def _host_results(self, op: Op) -> list[torch.Tensor]:
        try:
            return host.run(self._current(op), self._fetch, self.sizes)
        except GuardError:
            if op.target is not GUARD or not self._eager_passes(op):
                raise
            return []

    def _current(self, op: Op) -> Op:
        """The op with the constants of the graph that is being run."""
        now = self.graph.ops[op.handle]
        if self.graph is self.plan.graph or now.target is not op.target:
            return op
        return now.taking(op.operands)

    def _fetch(self, leaf: Any) -> Any:
        return self.buffer(leaf).to_host() if type(leaf) is Value else leaf

    def _eager_passes(self, guard: Op) -> bool:
        """The device rounds differently from eager, which is whose value Python would read."""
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
        source = self.graph.ops[op.handle].source
        bind_sizes(op, results, self.sizes)
        expected = [value.type.resolved(self.sizes) for value in op.results]
        actual = [TensorType.of(result) for result in results]
        if actual != expected:
            is_users = isinstance(op.target, PythonCall) or op.handle in self._python_kernels()
            if is_users or op.kind is not Kind.PURE:
                got, wanted = (", ".join(map(str, x)) or "nothing" for x in (actual, expected))
                raise (ExplorerError if is_users else GuardError)(
                    f"{op.name} returned {got}, where the graph expects {wanted}.\n"
                    f"{source.excerpt()}\n"
                    "Make it return the same shapes and dtypes each time, or trace again."
                )
        self._buffers.update(zip(op.results, map(Buffer, results), strict=False))
        if op.kind is Kind.DATA_DEPENDENT:
            self._check_sizes()

    def _python_kernels(self) -> list[int]:
        return [handle for handle, tier in self.plan.tiers.items() if tier is Tier.KERNEL]

    def _check_sizes(self) -> None:
        for condition in list(self._conditions):
            if condition.holds.free_symbols <= self.sizes.keys():
                self._conditions.remove(condition)
                if not resolve(condition.holds, self.sizes):
                    sizes = ", ".join(
                        f"{s} = {self.sizes[s]}" for s in condition.holds.free_symbols
                    )
                    raise GuardError(
                        f"The program was traced for sizes with {condition.holds}, and this call "
                        f"has {sizes}:\n{condition.source.excerpt()}\n"
                        "Trace again with these inputs."
                    )


class EagerRun(Run):
    """Of a whole graph on the host, which lets go of each value after its last use."""

    def execute(self) -> list[Buffer]:
        kept = set(self.graph.outputs)
        for op, dying in self.graph.last_uses().items():
            self._run_all_on_host([op])
            for value in set(dying) - kept:
                del self._buffers[value]
        return [self._buffers[value] for value in self.graph.outputs]


_NOT_REPEATABLE = (Kind.RANDOM, Kind.PYTHON, Kind.DATA_DEPENDENT)


def bind_sizes(op: Op, results: Sequence[torch.Tensor], sizes: dict[Any, int]) -> None:
    if op.kind is Kind.DATA_DEPENDENT:
        for value, result in zip(op.results, results, strict=False):
            for dim, size in zip(value.type.shape, result.shape, strict=False):
                if is_symbolic(dim):
                    sizes.setdefault(dim, size)


def evaluate(ops: Sequence[Op], tensors: dict[Value, torch.Tensor], sizes: dict[Any, int]) -> None:
    """Runs recorded ops in eager PyTorch, adding their results to `tensors`."""
    with torch_private.plain_eager():
        for op in ops:
            results = host.run(op, lambda x: tensors[x] if type(x) is Value else x, sizes)
            bind_sizes(op, results, sizes)
            tensors.update(zip(op.results, results, strict=False))
