"""A segment without our kernels, which saved programs and call logs keep for other devices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from explorer.graph import Graph
from explorer.lowering import printer
from explorer.lowering.cpu_kernels.kernel import CpuKernel
from explorer.lowering.lower import Lowering
from explorer.lowering.passes import pipeline
from explorer.lowering.passes.pipeline import GraphPass
from explorer.recording.shapes.symbols import Symbols
from explorer.target import Target


def portable_mlir(
    graph: Graph, passes: Sequence[GraphPass], target: Target, symbols: Symbols | None
) -> str:
    """Each kernel gives way to its definition in PyTorch. The inputs stay, packed as they are."""
    plain = replace(target, registers=None)
    graph = Lowering(plain, {}, symbols).lower_some(
        graph, lambda op: isinstance(op.target, CpuKernel)
    )
    return printer.for_compiler(pipeline.run(passes, graph, plain)[0])
