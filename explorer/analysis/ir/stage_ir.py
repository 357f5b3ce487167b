"""A program's IR at one stage: its modules, its linked text and its graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from explorer.analysis.ir import dataflow, stage_text
from explorer.analysis.ir.machine_code import add_machine_code
from explorer.analysis.ir.program_ir import ProgramIr, SegmentIr
from explorer.analysis.ir.stage_text import StageText
from explorer.compiler.listing import Listing
from explorer.compiler.mlir_tools import MlirModule
from explorer.compiler.toolchain import ATEN, TORCH, StageSpec, stages_for
from explorer.errors import ExplorerError
from explorer.graph import Graph

COMMENTS = {"mlir": "//", "llvm": ";", "asm": "#"}  # by language


@dataclass(frozen=True, eq=False)
class StageIr:
    spec: StageSpec
    program: ProgramIr
    revised: list[Listing] | None = None  # in place of the compiler's own

    @property
    def listings(self) -> list[Listing]:
        """One for each compiled segment."""
        if self.revised is not None:
            return self.revised
        spec = self.spec
        return [x.compilation.listing(spec.phase, spec.suffix) for x in self.program.segments]

    @property
    def modules(self) -> list[MlirModule]:
        """From which a compile can be taken up."""
        if not self.spec.is_editable:
            last = [x for x in stages_for(self.program.target) if x.is_editable][-1]
            raise ExplorerError(
                f"The compile cannot be taken up from {self.spec.name}. "
                f"Choose a stage from {TORCH.name} to {last.name}."
            )
        return [listing.module for listing in self.listings]

    @functools.cached_property
    def text(self) -> StageText:
        return self._written(stage_text.add_mlir)

    @functools.cached_property
    def lines(self) -> list[str]:
        """Linking each op to its origin takes far longer than the text alone."""
        is_mlir = self.spec.language == "mlir"
        return (self._written(stage_text.add_text) if is_mlir else self.text).lines

    @functools.cached_property
    def graph(self) -> Graph:
        if self.spec is ATEN:
            graph = self.program.graph
            return replace(graph, ops=tuple(self.text.ops[: len(graph.ops)]))
        return dataflow.graph_of(self.program, self.listings, self.text)

    def _written(
        self, add: Callable[[StageText, ProgramIr, SegmentIr, Listing], None]
    ) -> StageText:
        program, spec, text = self.program, self.spec, StageText()
        if spec is ATEN:
            return stage_text.of_graph(program.graph)
        for part in program.parts:
            if not isinstance(part, SegmentIr):
                stage_text.add_host_ops(text, program, part, COMMENTS[spec.language])
                continue
            if number := program.segments.index(part):
                text.add(stage_text.SEPARATOR.replace("//", COMMENTS[spec.language]))
            if spec.language == "mlir":
                add(text, program, part, self.listings[number])
            else:
                code = part.compilation.machine_code(spec.suffix)
                add_machine_code(text, program, part, code, spec.language)
        return text
