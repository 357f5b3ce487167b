"""A program's IR at one stage: its modules, its linked text and its graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from explorer.analysis.ir import dataflow, llvm_blocks, stage_text
from explorer.analysis.ir.machine_code import add_machine_code
from explorer.analysis.ir.program_ir import ProgramIr, SegmentIr
from explorer.analysis.ir.stage_text import StageText
from explorer.compiler.listing import Entry, Listing, indentation, is_public
from explorer.compiler.mlir_tools import MlirModule
from explorer.compiler.parsing import SEPARATOR
from explorer.compiler.toolchain import ATEN, ONNX, OPENED, TORCH, StageSpec, stages_for
from explorer.errors import ExplorerError
from explorer.graph import Graph
from explorer.graph.names import closest, few, unique

COMMENTS = {"mlir": "//", "llvm": ";", "asm": "#", "ptx": "//", "amdgpu": ";", "metal": "//"}
COMMENTS["onnx"] = "#"


@dataclass(frozen=True, eq=False)
class StageIr:
    spec: StageSpec
    program: ProgramIr
    revised: list[Listing] | None = None  # in place of the compiler's own

    @property
    def listings(self) -> list[Listing]:
        """The listing of each compiled segment."""
        if self.revised is not None:
            return self.revised
        spec = self.spec
        return [x.compilation.listing(spec.phase, spec.suffix) for x in self.program.segments]

    @property
    def modules(self) -> list[MlirModule]:
        """The modules from which a compile can be resumed."""
        if not self.spec.is_editable:
            last = [x for x in stages_for(self.program.target) if x.is_editable][-1]
            raise ExplorerError(
                f"The compile cannot be resumed from {self.spec.name}. "
                f"Choose a stage from {TORCH.name} to {last.name}."
            )
        return [listing.module for listing in self.listings]

    @functools.cached_property
    def text(self) -> StageText:
        is_compiled = self.spec is not OPENED
        return self._written(functools.partial(stage_text.add_mlir, is_compiled=is_compiled))

    @functools.cached_property
    def lines(self) -> list[str]:
        """The text alone, which is far quicker than linking each op to its origin."""
        is_mlir = self.spec.language == "mlir"
        return (self._written(stage_text.add_text) if is_mlir else self.text).lines

    @functools.cached_property
    def graph(self) -> Graph:
        if self.spec is ATEN:
            graph = self.program.graph
            return replace(graph, ops=tuple(self.text.ops[: len(graph.ops)]))
        if self.spec is ONNX:
            graph = StageIr(ATEN, self.program).graph
            return replace(graph, ops=stage_text.repointed(graph.ops, self.text))
        if self.program.opened:
            return dataflow.of_functions(self.program, self._entry_points(), self.text)
        return dataflow.of_program(self.program, self.listings, self.text)

    @functools.cached_property
    def functions(self) -> dict[str, tuple[int, Entry]]:
        """The functions that have a body, with their segments' numbers. Repeated names get a
        suffix."""
        found: dict[str, tuple[int, Entry]] = {}
        for number, text in enumerate(self.listings if self.spec.language == "mlir" else ()):
            for name, function in text.functions.items():
                found[unique(name, found)] = number, function
        return found

    @property
    def function_names(self) -> list[str]:
        """The names of the functions that can be drawn."""
        return list(self.text.kernels if self.spec.language == "llvm" else self.functions)

    def function_named(self, given: object) -> str:
        """Finds a function by its name, with or without @, by a dispatch, or by a short name."""
        name, known = str(getattr(given, "kernel", given)).removeprefix("@"), self.function_names
        spellings = (name, name.rpartition("/")[2])
        for spelled in (str, stage_text.short_name):
            if found := [x for x in known if spelled(x) in spellings]:
                return found[0]
        raise ExplorerError(
            f"The {self.spec.name} stage has no function {name!r}. {closest(name, known)}"
        )

    def default_function(self) -> str:
        """Returns the function to compile, and raises if there is not exactly one."""
        first, *others = names = [x.removesuffix("$async") for x in self._entry_points()]
        if others or first not in self.functions:
            raise which_function([x for x in names if x in self.functions])
        return first

    def graph_of(self, function: str) -> Graph:
        if self.spec.language == "llvm":
            return llvm_blocks.graph_of(self.text, *self.text.kernels[function])
        return dataflow.of_functions(self.program, {function: self.functions[function]}, self.text)

    def _entry_points(self) -> dict[str, tuple[int, Entry]]:
        """Returns `main`, or else the outermost public functions, or else all the outermost."""
        functions = self.functions
        depths = {name: indentation(x.lines[x.line - 1]) for name, (_, x) in functions.items()}
        least = min(depths.values(), default=0)
        outer = [name for name in functions if depths[name] == least]
        names = [x for x in outer if is_public(functions[x][1].operation)] or outer
        names = ["main"] if "main" in functions else names
        bodies = (f"{x}$async" if f"{x}$async" in functions else x for x in names)
        loose = {f"module {n + 1}": (n, text.root) for n, text in enumerate(self.listings)}
        return {name: functions[name] for name in bodies} or loose

    def _written(
        self, add: Callable[[StageText, ProgramIr, SegmentIr, Listing], None]
    ) -> StageText:
        program, spec, text = self.program, self.spec, StageText()
        if spec is ATEN:
            return stage_text.of_graph(program.graph)
        if spec is ONNX and program.file:
            return stage_text.of_file(program.file, program.graph)
        stage_text.add_folded_ops(text, program, COMMENTS[spec.language])
        for part in program.parts:
            if not isinstance(part, SegmentIr):
                stage_text.add_host_ops(text, program, part, COMMENTS[spec.language])
                continue
            if number := program.segments.index(part):
                text.add(SEPARATOR.replace("//", COMMENTS[spec.language]))
            if spec.language == "mlir":
                add(text, program, part, self.listings[number])
            else:
                code = part.compilation.machine_code(spec.suffix)
                add_machine_code(text, program, part, code, spec.language)
        return text


def which_function(names: Sequence[str]) -> ExplorerError:
    if not names:
        return ExplorerError("This MLIR has no func.func to run.")
    return ExplorerError(
        f"Which function is meant: {few((f'@{name}' for name in names), 12)}? Choose one, as in "
        f"compile(function={names[0]!r})."
    )
