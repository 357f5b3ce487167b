"""The passes that lead to a stage: our own on the graph, and then the compiler's."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from explorer.analysis.ir.program_ir import ProgramIr, SegmentIr
from explorer.analysis.ir.stage_ir import StageIr
from explorer.analysis.ir.stage_text import short_name
from explorer.analysis.kernels.dispatches import Dispatches
from explorer.analysis.tables import Rows, Table, plural
from explorer.compiler.compilation import Compilation
from explorer.compiler.listing import Listing
from explorer.compiler.mlir_tools import MlirModule
from explorer.compiler.passes import Pass
from explorer.compiler.toolchain import TORCH, StageSpec
from explorer.errors import ExplorerError
from explorer.graph import Graph
from explorer.lowering import printer


class Passes(Rows[Pass]):
    """The passes that changed something, in order. Indexing by name gives the first so named."""

    def __init__(
        self, title: str, found: Iterable[Pass], misses: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(found)
        self.title, self.misses = title, dict(misses or {})

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        for each in self:
            if each.name == key:
                return each
        raise ExplorerError(
            self.misses.get(key)
            or f"No pass named {key!r} changed anything here. Print the list to see those that did."
        )

    def table(self) -> Table:
        rows = [(i, x.name, x.ops_before, f"{x.op_change:+}") for i, x in enumerate(self)]
        title = f"{self.title}: {plural(len(self), 'pass')} changed something"
        notes = [line for miss in self.misses.values() for line in miss.splitlines()]
        return Table(title, (">#", "pass", ">ops that it ran on", ">change"), rows, notes)


def of_stage(stage: StageIr, parent: StageSpec) -> Passes:
    spec, program = stage.spec, stage.program
    spans = (x.compilation.passes(parent.phase, spec.phase) for x in program.segments)
    found = _graph_passes(program) if spec is TORCH else (x for span in spans for x in span)
    return Passes(f"On the way to {spec.name}", found, program.misses if spec is TORCH else None)


def of_dispatch(stage: StageIr, wanted: Any) -> Passes:
    """Returns the passes on one kernel; by default, the one with most FLOPs."""
    program = stage.program
    for segment in program.segments:
        if not segment.compilation.toolchain.outlines_kernels:
            name = segment.compilation.job.target.name
            raise ExplorerError(
                f"{name} compiles no dispatch by itself. Call passes() without one."
            )
    if not (dispatches := Dispatches(program)) and wanted is None:
        return Passes("No kernel was compiled", [])
    kernel = dispatches.find(wanted).kernel
    segment = next(x for x in program.segments if kernel.startswith(program.prefix_of(x)))
    found = _in_kernel(segment.compilation, kernel.removeprefix(program.prefix_of(segment)))
    languages = stage.spec.pass_languages or ("mlir",)
    return Passes(f"On {short_name(kernel)}", (x for each in languages for x in found[each]))


def _graph_passes(program: ProgramIr) -> Iterator[Pass]:
    def recorded(graph: Graph) -> str:
        return str(
            printer.for_reading(replace(graph, names={**program.names, **program.graph.names}))
        )

    def listing(graph: Graph) -> Listing:
        return Listing(MlirModule(printer.for_compiler(graph)))

    def text(parts: Any, listings: list[Listing]) -> str:
        return "\n".join(StageIr(TORCH, replace(program, parts=parts), listings).lines)

    def as_lowered(segment: SegmentIr) -> Listing:
        earlier = (listing(rewrite.before) for rewrite in segment.rewrites)
        return next(earlier, None) or segment.compilation.listing(TORCH.phase)

    graph = program.graph
    for name, before, graph in program.rewrites:
        yield Pass(name, [(recorded(before), recorded(graph))])
    lowered = text(program.parts, list(map(as_lowered, program.segments)))
    yield Pass("explorer-lower", [(recorded(graph), lowered)])
    for segment in program.segments:
        for name, *graphs in segment.rewrites:
            old, new = (text([segment], [listing(each)]) for each in graphs)
            yield Pass(name, [(old, new)])


@functools.lru_cache(maxsize=8)
def _in_kernel(compilation: Compilation, kernel: str) -> Mapping[str, list[Pass]]:
    return compilation.kernel_passes(kernel)
