"""Records a call of one of the user's functions as a region: a graph inside an op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from explorer.graph import Graph, Kind
from explorer.recording import torch_private
from explorer.recording.geometry import Geometry
from explorer.recording.ops import pending
from explorer.recording.ops.pending import Extraction, IrNode, Pending
from explorer.recording.structure import flatten
from explorer.recording.tracing.tracer import NotARegion, Tracer


@dataclass(frozen=True)
class TracedRegion:
    structure: Any  # of the result
    tensors: list[torch.Tensor]
    outputs: list[Pending]
    nodes: list[IrNode]
    spans: tuple[tuple[float, float], ...]  # the ranges of `IrNode.order` that belong to it

    @classmethod
    def of(
        cls, tracer: Tracer, function: Callable[[], Any], repeats: TracedRegion | None = None
    ) -> TracedRegion:
        """Traces `function`. What it needs from the region `repeats` is recomputed inside it."""
        start, before, outer_effects = pending.now(), tracer.versions(), tracer.effects
        tensors: list[torch.Tensor] = []
        tracer.effects, tracer.open_regions = [], tracer.open_regions + 1
        try:
            structure = flatten(function(), torch.is_tensor, tensors)
            with tracer.recording(), torch_private.without_dispatch_modes():
                outputs = [tracer.value(tracer.own(x)) for x in tensors]
            effects = tracer.effects
        finally:
            tracer.effects, tracer.open_regions = outer_effects, tracer.open_regions - 1
        if tracer.has_written(before):
            raise NotARegion(tracer, "writes to a tensor from outside it. Return a new one")
        if any(node.kind is not Kind.ASSERTION for node in effects):
            raise NotARegion(tracer, "calls a Python op. Call that before it")
        spans = (*(repeats.spans if repeats else ()), (start, pending.now()))

        def is_inside(node: IrNode) -> bool:
            return any(first < node.order < last for first, last in spans)

        nodes = pending.nodes_behind(outputs, effects, is_inside)
        return cls(structure, tensors, outputs, nodes, spans)

    def captured(self) -> list[Pending]:
        """Returns the values that the region reads from outside."""
        own = set(self.nodes)
        read = (*(x for node in self.nodes for x in node.operands), *self.outputs)
        return [x for x in read if x.node not in own]

    def graph(self, inputs: Sequence[Pending]) -> Graph:
        return Extraction(self.nodes, inputs).graph(self.outputs)


def record_with_regions(
    tracer: Tracer,
    target: Any,
    first: Any,
    regions: Sequence[TracedRegion],
    carried: dict[Pending, Pending] | None = None,
) -> list[torch.Tensor]:
    """Records an op on `first` and the regions' inputs, with results like the last region's.
    `carried` maps each loop-carried input to its initial value."""
    carried = carried or {}
    inputs = list(dict.fromkeys([*carried, *(x for region in regions for x in region.captured())]))
    geometries = [Geometry.contiguous(x.type) for x in regions[-1].outputs]
    with tracer.recording(), torch_private.without_dispatch_modes():
        node = tracer.node(target, (first, *(carried.get(x, x) for x in inputs)), {}, Kind.PURE)
        node.regions = tuple(region.graph(inputs) for region in regions)
        return tracer.finish(node, geometries, geometries)
