"""A graph made ready for one device: an ordered list of segments."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from explorer.compiler.binaries import Binary
from explorer.graph import Condition, Dim, Graph, Op, Tier, Value, is_symbolic
from explorer.lowering.kernels import Kernels
from explorer.runtime.devices import Device
from explorer.runtime.loading import Runnable


@dataclass(frozen=True)
class Options:
    optimize: bool = True
    strict: bool = False
    kernels: Kernels = field(default_factory=Kernels)


@dataclass(frozen=True, eq=False)
class CompiledSegment:
    graph: Graph  # of lowered ops, each with the handle and sources of its recorded op
    binary: Binary
    module: Runnable

    @functools.cached_property
    def dynamic_dims(self) -> set[Dim]:
        values = (*self.graph.inputs, *(result for op in self.graph.ops for result in op.results))
        return {dim for value in values for dim in value.type.shape if is_symbolic(dim)}


@dataclass(frozen=True, eq=False)
class HostSegment:
    """Draws, guards and checks, Python ops, and ops that eager PyTorch runs."""

    ops: tuple[Op, ...]


Segment = CompiledSegment | HostSegment


@dataclass(frozen=True, eq=False)
class Plan:
    device: Device
    options: Options
    graph: Graph  # as recorded
    inputs: tuple[Value, ...]  # the graph's, then a vector for each dtype of lifted numbers
    segments: tuple[Segment, ...]
    values: Mapping[Value, Value]  # what each recorded value became
    tiers: Mapping[int, Tier]  # by handle
    fallbacks: Mapping[int, str]  # the ops whose arithmetic the host does, by handle, and why
    conditions: tuple[Condition, ...]

    @property
    def compiled(self) -> list[CompiledSegment]:
        return [segment for segment in self.segments if isinstance(segment, CompiledSegment)]

    def with_tiers(self, graph: Graph) -> Graph:
        """The recorded graph, or one like it, with each op's tier filled in."""
        ops = tuple(replace(op, tier=self.tiers.get(op.handle)) for op in graph.ops)
        return replace(graph, ops=ops)
