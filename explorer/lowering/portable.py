"""Prints a segment without the library's kernels, which saved programs keep for other devices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from explorer.graph import Graph
from explorer.lowering import printer
from explorer.lowering.library.call import LibraryCall
from explorer.lowering.lower import Lowering
from explorer.lowering.passes import pipeline
from explorer.lowering.passes.pipeline import GraphPass
from explorer.recording.shapes.symbols import Symbols
from explorer.target import Target


def portable_mlir(
    graph: Graph, passes: Sequence[GraphPass], target: Target, symbols: Symbols | None
) -> str:
    """Replaces each kernel with its PyTorch definition. Packed weights stay packed."""
    plain = replace(target, has_library=False)
    graph = Lowering(plain, {}, symbols).lower_some(
        graph, lambda op: isinstance(op.target, LibraryCall)
    )
    return printer.for_compiler(pipeline.run(passes, graph, plain)[0])
