"""Runs the lazy device's graphs, finding a repeated step's plan without building any MLIR."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from explorer.errors import ExplorerError, FallbackWarning
from explorer.execution.plan import Plan
from explorer.execution.planner import host_plan, warn_of_fallbacks
from explorer.execution.run import Executable, Run
from explorer.graph import Graph, Op, Sizes, exact, fingerprint, map_leaves
from explorer.lazy import dynamic_sizes
from explorer.lowering import lifting
from explorer.recording import torch_private
from explorer.runtime.buffers import Buffer, as_buffers
from explorer.runtime.devices import Device
from explorer.steps.planning import StepOptions
from explorer.steps.reporting import Metrics

_GRAPHS_KEPT = 512
_SAMPLES_KEPT = 4
_MAX_ATTEMPTS = 4  # at dynamic sizes, for one skeleton

HostResults = Mapping[int, Any]


class StepFailed(Exception):
    """The op with this handle raised `error`. With no handle, no op is to blame."""

    def __init__(self, error: BaseException, handle: int | None, host_results: HostResults) -> None:
        self.error, self.handle, self.host_results = error, handle, host_results


@dataclass
class _Family:
    """The graphs that differ only in numbers that can be passed in, and the plan that serves them.

    An op's numbers are compiled in until they are seen to change.
    """

    numbers: dict[int, Any] | None = None  # by handle
    lifted: set[int] = field(default_factory=set)
    executable: Executable | None = None
    sizes: Sizes = field(default_factory=dict)


@dataclass
class _ShapeFamily:
    """The graphs that differ only in sizes and other numbers."""

    samples: list[dynamic_sizes.Numbers] = field(default_factory=list)
    dynamic: list[tuple[dynamic_sizes.DynamicGraph, Executable]] = field(default_factory=list)
    attempts: int = 0


class Executor:
    def __init__(self, device: Device, options: StepOptions, metrics: Metrics) -> None:
        self.device, self._options, self._metrics = device, options.options, metrics
        self._steps = options
        # Whether to compile with dynamic shapes, so that a new size reuses the binary.
        self.generalizes = False
        # A pass or a schedule may depend on sizes, so with one, each size is compiled by itself.
        self._is_steered = bool(options.options.passes or options.schedules)
        self._has_overflowed = False
        # A key is as large as its graph, and this cache hashes it only once for each step.
        self._families = functools.lru_cache(_GRAPHS_KEPT)(lambda key: _Family())
        self._shape_families = functools.lru_cache(_GRAPHS_KEPT)(lambda key: _ShapeFamily())
        self._warned: set[Any] = set()

    def execute(
        self, graph: Graph, inputs: Sequence[Any], known: HostResults
    ) -> tuple[Run, list[Buffer]]:
        family = self._family_of(graph)
        is_new = family.executable is None and self._provide(graph, family)
        assert family.executable
        plan = family.executable.plan
        self._steps.warn_of_misses(plan)
        warn_of_fallbacks(plan, graph, self._warned)
        buffers = as_buffers(inputs)
        compiled = is_new and any(segment.binary.seconds for segment in plan.compiled)
        return self._run(Run(family.executable, buffers, family.sizes, graph, known), compiled)

    def read(
        self, graph: Graph, inputs: Sequence[Any], known: HostResults
    ) -> tuple[Run, list[Buffer]]:
        """Runs a graph for a read. Scalar integer logic, such as a test for the last token, is run
        on the host, which is exact."""
        types = (value.type for value in graph.values())
        is_logic = all(x.numel == 1 and x.dtype in (torch.bool, torch.int64) for x in types)
        if not is_logic or self._options.strict or self._options.kernels.given or self._is_steered:
            return self.execute(graph, inputs, known)
        plan = host_plan(graph, self.device.target, self._options)
        return self._run(Run(self._load(plan), as_buffers(inputs), known=known), compiled=False)

    def execute_in_eager(
        self, graph: Graph, inputs: Sequence[Any], known: HostResults
    ) -> tuple[Run, list[Buffer]]:
        """Runs a graph on the host, when it has grown too large to compile while the user waits."""
        message = (
            f"{len(graph.ops):,} ops are waiting for a step, the last from:\n"
            f"{graph.ops[-1].source.excerpt()}\n"
            "Call lazy.mark_step() once in each iteration, or raise EXPLORER_PENDING_OPS."
        )
        if self._options.strict:
            raise ExplorerError(message)
        if not self._has_overflowed:
            self._has_overflowed = True
            message += " Until then, eager PyTorch runs them on the host, to bound memory."
            warnings.warn(message, FallbackWarning, stacklevel=2)
        plan = host_plan(graph, self.device.target, self._options, "no step was marked")
        return self._run(Run(self._load(plan), as_buffers(inputs), known=known), compiled=False)

    def _load(self, plan: Plan) -> Executable:
        """Loads a plan with no constants, since a step reads the live weights."""
        return Executable.load(plan, self.device).with_constants({})

    def _run(self, run: Run, compiled: bool) -> tuple[Run, list[Buffer]]:
        try:
            with torch_private.plain_eager():
                outputs = run.execute()
            self._metrics.count(run.plan, compiled)
        except BaseException as error:  # after an interrupt too, no Python op may run again
            raise StepFailed(error, run.failed, run.host_results) from None
        return run, outputs

    def _family_of(self, graph: Graph) -> _Family:
        ops = [op for op in graph.ops if self._options.kernels.for_op(op) is None]
        numbers = {
            op.handle: map_leaves(exact, found) for op in ops if (found := lifting.numbers(op))
        }
        masked = tuple(lifting.masked(op) if op.handle in numbers else op for op in graph.ops)
        family = self._families(fingerprint(replace(graph, ops=masked)))
        if family.numbers is None:
            family.lifted = {h for h in numbers if self._will_change(graph.ops[h])}
            family.numbers = numbers
        elif changed := {
            h for h in numbers.keys() - family.lifted if numbers[h] != family.numbers[h]
        }:
            family.executable, family.sizes = None, {}
            family.numbers, family.lifted = numbers, family.lifted | changed
        return family

    def _will_change(self, op: Op) -> bool:
        """Predicts that an op's numbers will vary: an optimizer's step size, or a mean's count."""
        if op.source.phase == "optimizer":
            return any(type(number) is float for number in lifting.numbers(op))
        return self.generalizes and op.source.phase == "backward" and op.name.startswith("aten.div")

    def _provide(self, graph: Graph, family: _Family) -> bool:
        """Gives the family an executable, and returns whether that was planned just now."""
        if not (self.generalizes or self._is_steered):
            skeleton, numbers = dynamic_sizes.skeleton(graph, self._is_liftable)
            shapes = self._shape_families(skeleton)
            for dynamic, executable in shapes.dynamic:
                if sizes := dynamic.sizes_for(numbers, executable.plan.conditions):
                    family.sizes, family.lifted = sizes, set(dynamic.lifted)
                    family.executable = executable
                    return False
            shapes.samples = [*shapes.samples[1 - _SAMPLES_KEPT :], numbers]
            family.executable = self._fit_dynamic(graph, family, shapes)
        elif not self._is_steered and (general := dynamic_sizes.generalize(graph)):
            plan = self._steps.lenient().plan(general[0], self.device, general[1], family.lifted)
            if not _missed(plan):
                family.sizes, family.executable = general[1], self._load(plan)
        family.executable = family.executable or self._load(self._static_plan(graph, family))
        return True

    def _fit_dynamic(
        self, graph: Graph, family: _Family, shapes: _ShapeFamily
    ) -> Executable | None:
        """Compiles for dynamic sizes once they have varied, unless that costs a fallback."""
        if shapes.attempts == _MAX_ATTEMPTS or not dynamic_sizes.differ_in_size(shapes.samples):
            return None
        shapes.attempts += 1
        if not (dynamic := dynamic_sizes.fit(graph, shapes.samples, family.lifted)):
            return None
        plan = self._steps.lenient().plan(
            dynamic.graph, self.device, dynamic.examples, dynamic.lifted
        )
        if (missed := _missed(plan)) and missed - _missed(self._static_plan(graph, family)):
            return None
        shapes.dynamic.append((dynamic, executable := self._load(plan)))
        family.sizes, family.lifted = dynamic.examples, set(dynamic.lifted)
        return executable

    def _is_liftable(self, op: Op) -> bool:
        return self._options.kernels.for_op(op) is None and bool(lifting.numbers(op))

    def _static_plan(self, graph: Graph, family: _Family) -> Plan:
        return self._steps.plan(graph, self.device, lifted=family.lifted)


def _missed(plan: Plan) -> set[int]:
    """Returns the handles of the ops that run on the host, or without their given kernel."""
    return plan.fallbacks.keys() | plan.unfit_kernels.keys()
