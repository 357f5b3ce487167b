"""The stage that a file was opened as."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from explorer.analysis.ir import picks
from explorer.analysis.ir.program_ir import OpenedFile, ProgramIr, SegmentIr
from explorer.analysis.ir.stage_ir import StageIr
from explorer.analysis.tables import escaped, plural
from explorer.api.lowered import Lowered
from explorer.api.opened.unit import MlirUnit, default_device, job_for
from explorer.api.program import Program
from explorer.api.stage import Stage
from explorer.compiler import signatures
from explorer.compiler.compilation import Compilation
from explorer.compiler.flags import with_flags
from explorer.compiler.mlir_tools import MlirModule
from explorer.compiler.toolchain import OPENED
from explorer.errors import MlirError
from explorer.execution.plan import Options
from explorer.graph import Graph
from explorer.runtime.devices import Device, open_device
from explorer.target import Target, find_target

if TYPE_CHECKING:
    from explorer.drawing import Figure

_MAX_OPS_WITH_PLUMBING = 24


class OpenedStage(Stage):
    @classmethod
    def of(cls, modules: Sequence[MlirModule], table: Graph, facts: OpenedFile) -> OpenedStage:
        """Makes the stage from modules whose locations are indices into the `table` of sources."""
        target = find_target("cpu")
        segments = [
            SegmentIr(
                Compilation(job_for(x, target, Options(optimize=False))), table, function="main"
            )
            for x in modules
        ]
        program = ProgramIr(table, target, segments, table.names, table.weights, opened=facts)
        return cls(StageIr(OPENED, program), cls.compile)

    @property
    def facts(self) -> OpenedFile:
        assert self.ir.program.opened
        return self.ir.program.opened

    @property
    def errors(self) -> list[MlirError]:
        """The error of each part of a test file that could not be opened."""
        return list(self.facts.errors)

    def lower(
        self,
        target: str | Target | None = None,
        *,
        optimize: bool = True,
        function: str | None = None,
        schedule: Any = None,
        flags: Sequence[str] = (),
    ) -> Lowered:
        """Compiles for one of `explorer.targets()`, and opens no device."""
        unit = MlirUnit(self, self.only(function), function)
        target = target or default_device(*unit.selected.ir.modules) or "cpu"
        target = with_flags(find_target(target), flags)
        schedules = picks.placed(schedule, self.ir.program.graph)
        options = replace(Options.checked(target, optimize), schedules=schedules)
        return Lowered(unit, unit.plan(target, options))

    def compile(  # type: ignore[override]
        self,
        device: str | Device | None = None,
        *,
        optimize: bool = True,
        function: str | None = None,
        schedule: Any = None,
        flags: Sequence[str] = (),
    ) -> Program:
        """Compiles and loads the MLIR. With `function`, only that and its callees are compiled."""
        opened = open_device(device or default_device(*self.only(function).ir.modules))
        return self.lower(
            opened.target, optimize=optimize, function=function, schedule=schedule, flags=flags
        ).load(opened)

    def only(self, function: str | None) -> Stage:
        """Returns a stage of one module, in which only `function` is public, if one is named."""
        ir, modules = self.ir, self.ir.modules
        if function is None and len(modules) == 1:
            return self
        name = ir.function_named(function) if function else ir.default_function()
        number, entry = ir.functions[name]
        module = signatures.with_entry_point(modules[number], entry.symbol)
        program = replace(ir.program, parts=ir.program.parts[number : number + 1])
        return self._revised(program, [module], self.revision)

    def draw(self, function: Any = None, **options: Any) -> Figure:
        """Draws as `Stage.draw` does. A small graph shows its reshapes and constants too."""
        is_small = len(self.graph_of(function).all_ops) <= _MAX_OPS_WITH_PLUMBING
        return super().draw(function, **{"plumbing": is_small, **options})

    def _summary(self) -> str:
        lines = ", ".join(str(error.line) for error in self.errors[:8])
        failed = f" It leaves out {plural(len(self.errors), 'part')}, with errors on line {lines}."
        return super()._summary() + (failed if self.errors else "")

    def _repr_html_(self) -> str:
        errors = "".join(f"<pre>{escaped(str(error))}</pre>" for error in self.errors)
        shown = f"<details><summary>The errors</summary>{errors}</details>" if errors else ""
        return super()._repr_html_() + shown
