"""Runs the lazy device's graphs, finding a repeated step's plan without building its graph."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from explorer.errors import ExplorerError, FallbackWarning
from explorer.execution.plan import Plan
from explorer.execution.planner import host_plan, warn_of_fallbacks
from explorer.execution.run import Executable, Run
from explorer.graph import Graph, Op, Sizes, Source
from explorer.lazy import dynamic_sizes
from explorer.lazy.encoding import EncodedGraph, Structure, structure_cache
from explorer.lowering import lifting
from explorer.recording import torch_private
from explorer.runtime.buffers import Buffer, as_buffers
from explorer.runtime.devices import Device
from explorer.steps.planning import StepOptions
from explorer.steps.reporting import Metrics

_GRAPHS_KEPT = 512
_SAMPLES_KEPT = 4
_MAX_ATTEMPTS = 4  # at dynamic sizes, for one structure
_LOGIC = (torch.bool, torch.int64)

HostResults = Mapping[int, Any]


class StepFailed(Exception):
    """The op with this handle raised `error`. With no handle, no op is to blame."""

    def __init__(self, error: BaseException, handle: int | None, host_results: HostResults) -> None:
        self.error, self.handle, self.host_results = error, handle, host_results


class _Code:
    """An executable, and where in a step's numbers it finds those that are its inputs."""

    def __init__(self, executable: Executable, structure: Structure) -> None:
        self.executable, plan = executable, executable.plan
        self.lifted = set(plan.lifted.offsets)
        self._vectors: dict[torch.dtype, list[int]] = {dtype: [] for dtype in plan.lifted.vectors}
        for handle in plan.lifted.offsets:
            dtype = lifting.number_dtype(plan.graph.ops[handle])
            self._vectors[dtype] += structure.liftable[handle]

    def further_inputs(self, step: EncodedGraph, sizes: Sizes) -> list[torch.Tensor]:
        vectors = (
            torch.tensor([step.numbers[n] for n in positions], dtype=dtype, device="cpu")
            for dtype, positions in self._vectors.items()
        )
        return [*self.executable.plan.size_carriers(len(step.labels), sizes), *vectors]


@dataclass
class _Family:
    """The graphs that differ only in numbers that can be passed in, and the code that serves them.

    An op's numbers are compiled in until they are seen to change.
    """

    numbers: Sequence[Any] | None = None  # those that were compiled in are among these
    lifted: set[int] = field(default_factory=set)
    code: _Code | None = None
    sizes: Sizes = field(default_factory=dict)


@dataclass
class _ShapeFamily:
    """The graphs that differ only in sizes, other ints, and numbers that can be passed in."""

    samples: list[dynamic_sizes.Numbers] = field(default_factory=list)
    dynamic: list[tuple[dynamic_sizes.SizeMatcher, _Code]] = field(default_factory=list)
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
        self.structures = structure_cache(lambda op: self._options.kernels.for_op(op) is None)
        self._families = functools.lru_cache(_GRAPHS_KEPT)(lambda *key: _Family())
        self._shape_families = functools.lru_cache(_GRAPHS_KEPT)(lambda *key: _ShapeFamily())
        self._warned: set[Any] = set()

    def execute(
        self, step: EncodedGraph, inputs: Sequence[Any], known: HostResults
    ) -> tuple[Run, list[Buffer]]:
        family = self._family_of(step)
        is_new = family.code is None and self._provide(step, family)
        assert family.code
        executable, plan = family.code.executable, family.code.executable.plan
        self._steps.warn_of_misses(plan)
        if plan.fallbacks or plan.unfit_kernels:
            warn_of_fallbacks(plan, step.graph, self._warned)
        with torch_private.plain_eager():
            buffers = as_buffers([*inputs, *family.code.further_inputs(step, family.sizes)])
        compiled = is_new and any(segment.binary.seconds for segment in plan.compiled)
        run = Run(executable, buffers, family.sizes, lambda: step.graph, known)
        return self._run(run, compiled)

    def read(
        self, step: EncodedGraph, inputs: Sequence[Any], known: HostResults
    ) -> tuple[Run, list[Buffer]]:
        """Runs a graph for a read. Scalar integer logic, such as a test for the last token, is run
        on the host, which is exact."""
        is_logic = all(x.numel == 1 and x.dtype in _LOGIC for x in step.types)
        if not is_logic or self._options.strict or self._options.kernels.given or self._is_steered:
            return self.execute(step, inputs, known)
        plan = host_plan(step.graph, self.device.target, self._options)
        return self._run(Run(self._load(plan), as_buffers(inputs), known=known), compiled=False)

    def execute_in_eager(
        self, step: EncodedGraph, inputs: Sequence[Any], known: HostResults
    ) -> tuple[Run, list[Buffer]]:
        """Runs a graph on the host, when it has grown too large to compile while the user waits."""
        graph = step.graph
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

    def _family_of(self, step: EncodedGraph) -> _Family:
        structure, numbers = step.structure, step.numbers
        ints = itertools.compress(numbers, structure.is_fixed_int)
        family = self._families(structure, step.fixed_floats, tuple(ints), tuple(step.types))
        if family.numbers is None:
            ops, family.numbers = structure.template.ops, numbers
            liftable = ((ops[h], step.sources[h]) for h in structure.liftable)
            family.lifted = {x.handle for x, source in liftable if self._will_change(x, source)}
        elif changed := structure.changed(numbers, family.numbers, family.lifted):
            family.code, family.sizes = None, {}
            family.numbers, family.lifted = numbers, family.lifted | changed
        return family

    def _will_change(self, op: Op, source: Source) -> bool:
        """Predicts that an op's numbers will vary: an optimizer's step size, or a mean's count."""
        if source.phase == "optimizer":
            return any(type(number) is float for number in lifting.numbers(op))
        return self.generalizes and source.phase == "backward" and op.name.startswith("aten.div")

    def _provide(self, step: EncodedGraph, family: _Family) -> bool:
        """Gives the family its code, and returns whether that was planned just now."""
        structure = step.structure
        if not (self.generalizes or self._is_steered):
            shapes = self._shape_families(structure, step.fixed_floats)
            dims = [x.shape for x in step.types]
            flat = [*step.numbers, *itertools.chain(*dims)]
            for matcher, code in shapes.dynamic:
                if sizes := matcher.sizes_for(flat, code.executable.plan.conditions):
                    family.code, family.sizes, family.lifted = code, sizes, set(code.lifted)
                    return False
            arguments = [step.numbers[x.start : x.stop] for x in structure.spans]
            sample = dynamic_sizes.Numbers(dims, arguments)
            shapes.samples = [*shapes.samples[1 - _SAMPLES_KEPT :], sample]
            family.code = self._fit_dynamic(step, family, shapes)
        elif not self._is_steered and (general := dynamic_sizes.generalize(step.graph)):
            plan = self._steps.lenient().plan(general[0], self.device, general[1], family.lifted)
            if not _missed(plan):
                family.sizes, family.code = general[1], _Code(self._load(plan), structure)
        if family.code is None:
            family.code = _Code(self._load(self._static_plan(step.graph, family)), structure)
        return True

    def _fit_dynamic(
        self, step: EncodedGraph, family: _Family, shapes: _ShapeFamily
    ) -> _Code | None:
        """Compiles for dynamic sizes once they have varied, unless that costs a fallback."""
        if shapes.attempts == _MAX_ATTEMPTS or not dynamic_sizes.differ_in_size(shapes.samples):
            return None
        shapes.attempts += 1
        graph, liftable = step.graph, step.structure.liftable
        if not (dynamic := dynamic_sizes.fit(graph, shapes.samples, family.lifted, liftable)):
            return None
        plan = self._steps.lenient().plan(
            dynamic.graph, self.device, dynamic.examples, dynamic.lifted
        )
        if (missed := _missed(plan)) and missed - _missed(self._static_plan(graph, family)):
            return None
        code = _Code(self._load(plan), step.structure)
        shapes.dynamic.append((dynamic.matcher, code))
        family.sizes, family.lifted = dynamic.examples, set(dynamic.lifted)
        return code

    def _static_plan(self, graph: Graph, family: _Family) -> Plan:
        return self._steps.plan(graph, self.device, lifted=family.lifted)


def _missed(plan: Plan) -> set[int]:
    """Returns the handles of the ops that run on the host, or without their given kernel."""
    return plan.fallbacks.keys() | plan.unfit_kernels.keys()
