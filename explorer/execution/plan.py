"""A graph compiled for one target: an ordered list of segments. No device is involved."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from explorer.compiler.compilation import Binary
from explorer.compiler.signatures import Functions
from explorer.errors import ExplorerError
from explorer.graph import Condition, Dim, Graph, Kind, Op, Sizes, Tier, Value, is_symbolic
from explorer.lowering.kernels import Kernels
from explorer.lowering.launches import KernelLaunch
from explorer.lowering.lifting import LiftedNumbers
from explorer.lowering.passes.pipeline import PassResult, optimizations_named
from explorer.lowering.schedules.schedule import Placed
from explorer.lowering.user_passes import running
from explorer.recording.ops.control_flow import WHILE_LOOP
from explorer.target import Target


@dataclass(frozen=True)
class Options:
    optimize: bool = True
    strict: bool = False
    kernels: Kernels = field(default_factory=Kernels)
    schedules: tuple[Placed, ...] = ()
    disabled: frozenset[str] = frozenset()  # graph passes
    passes: tuple[running.UserPass, ...] = ()

    @classmethod
    def checked(
        cls, target: Target, optimize: object = True, strict: bool = False, kernels: Any = None,
        disable: object = (), passes: object = (),
    ) -> Options:  # fmt: skip
        if optimize not in (True, False):
            raise ExplorerError(
                "optimize= is True (fast code) or False (IR that is easy to read), not "
                f"{optimize!r}."
            )
        kernels, disabled = Kernels(kernels, target.name), optimizations_named(disable or ())
        return cls(bool(optimize), bool(strict), kernels, (), disabled, running.checked(passes))


@dataclass(frozen=True, eq=False)
class CompiledSegment:
    graph: Graph  # of lowered ops
    binary: Binary
    rewrites: tuple[PassResult, ...] = ()  # that led to the graph
    functions: Functions | None = None  # of opened MLIR, whose graph is only a table of sources

    @functools.cached_property
    def dynamic_dims(self) -> set[Dim]:
        return {
            dim for value in self.graph.values() for dim in value.type.shape if is_symbolic(dim)
        }


@dataclass(frozen=True, eq=False)
class HostSegment:
    """Random ops, guards and checks, Python ops, and ops that eager PyTorch runs."""

    ops: tuple[Op, ...]
    at_load: bool = False  # it runs once, on constants alone


Segment = CompiledSegment | HostSegment


def _ops_of(segment: Segment) -> tuple[Op, ...]:
    return segment.graph.ops if isinstance(segment, CompiledSegment) else segment.ops


@dataclass(frozen=True, eq=False)
class Plan:
    target: Target
    options: Options
    graph: Graph  # as recorded
    segments: tuple[Segment, ...]
    values: Mapping[Value, Value] = field(default_factory=dict)  # what recorded ones became
    tiers: Mapping[int, Tier] = field(default_factory=dict)  # by handle
    fallbacks: Mapping[int, str] = field(default_factory=dict)  # why the host does an op's work
    conditions: tuple[Condition, ...] = ()
    lifted: LiftedNumbers = field(default_factory=LiftedNumbers)
    rewrites: tuple[PassResult, ...] = ()  # of the recorded graph, before it was lowered
    unfit_kernels: Mapping[int, str] = field(default_factory=dict)  # why none took an op
    edits: tuple[running.PassEdit, ...] = ()  # that the user's passes made
    misses: Mapping[str, str] = field(default_factory=dict)  # why one of those did nothing, by name

    @functools.cached_property
    def inputs(self) -> tuple[Value, ...]:
        return (*self.graph.inputs, *self.lifted.vectors.values())

    def size_carriers(self, given: int, sizes: Sizes) -> list[torch.Tensor]:
        """Returns the graph's inputs after the first `given`, whose lengths carry sizes."""
        types = (x.type.resolved(sizes) for x in self.graph.inputs[given:])
        return [torch.zeros(x.shape, dtype=x.dtype, device="cpu") for x in types]

    @property
    def compiled(self) -> list[CompiledSegment]:
        return [segment for segment in self.segments if isinstance(segment, CompiledSegment)]

    @functools.cached_property
    def donated(self) -> set[Value]:
        """The inputs that the compiled code overwrites."""
        return {value for segment in self.compiled for value in segment.graph.donated}

    @functools.cached_property
    def launches(self) -> tuple[Op, ...]:
        """The lowered ops that launch a user's kernel in Python."""
        ops = (op for segment in self.compiled for op in segment.graph.all_ops)
        return tuple(x for x in ops if isinstance(x.target, KernelLaunch) and x.target.kernel)

    @functools.cached_property
    def may_never_end(self) -> bool:
        return any(op.target is WHILE_LOOP for op in self.graph.all_ops)

    @functools.cached_property
    def random_ops(self) -> list[Op]:
        return [op for op in self.graph.ops if op.kind is Kind.RANDOM]

    @functools.cached_property
    def each_call(self) -> list[Segment]:
        return [x for x in self.segments if isinstance(x, CompiledSegment) or not x.at_load]

    @functools.cached_property
    def at_load(self) -> Graph:
        """The graph that runs once, at load, to fold constants and pack weights."""
        early = (x for x in self.segments if isinstance(x, HostSegment) and x.at_load)
        ops = tuple(op for segment in early for op in segment.ops)
        later = {x for segment in self.each_call for op in _ops_of(segment) for x in op.operands}
        later.update(self.values[output] for output in self.graph.outputs)
        made = tuple(x for op in ops for x in op.results if x in later)
        used = {x for op in ops for x in op.operands}
        return Graph(tuple(x for x in self.graph.inputs if x in used), ops, made)

    @property
    def folded(self) -> list[int]:
        """The handles of the ops that no call runs any part of."""
        later = {h for segment in self.each_call for op in _ops_of(segment) for h in op.handles}
        return sorted({h for op in self.at_load.ops for h in op.handles} - later)

    @property
    def host_ops(self) -> list[Op]:
        return [op for x in self.segments if isinstance(x, HostSegment) for op in x.ops]

    @functools.cached_property
    def dead_after(self) -> dict[Op, list[Value]]:
        """For each host op, the results of pure host ops that can be freed after it."""
        kept = {x for segment in self.compiled for x in segment.graph.inputs}
        kept.update(self.values[output] for output in self.graph.outputs)
        kept.update(self.at_load.outputs)
        ops = self.host_ops
        made = {x for op in ops if op.kind is Kind.PURE for x in op.results} - kept
        last_uses = Graph((), tuple(ops), ()).last_uses()
        return {op: [x for x in dying if x in made] for op, dying in last_uses.items()}

    def with_tiers(self, graph: Graph) -> Graph:
        """Returns the recorded graph, or one like it, with each op's tier filled in."""
        ops = tuple(replace(op, tier=self.tiers.get(op.handle)) for op in graph.ops)
        return replace(graph, ops=ops)
