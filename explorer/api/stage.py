"""A program at one stage of its compile: text, ops, links, graph, passes and edits."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from explorer.analysis.ir import edits, links, stage_passes, stage_text
from explorer.analysis.ir.excerpts import Excerpt, excerpt_of
from explorer.analysis.ir.program_ir import ProgramIr
from explorer.analysis.ir.stage_ir import COMMENTS, StageIr
from explorer.analysis.ir.stage_passes import Passes
from explorer.analysis.ir.stage_text import StageOp
from explorer.analysis.kernels.dispatches import Dispatch
from explorer.analysis.performance.estimate import Estimate, estimate
from explorer.analysis.tables import escaped, plural
from explorer.compiler import listing, pipelines
from explorer.compiler.listing import Listing
from explorer.compiler.mlir_tools import MlirModule
from explorer.compiler.passes import Pass
from explorer.compiler.text_diff import Diff, unified
from explorer.compiler.toolchain import SCHEDULED, START, StageSpec
from explorer.errors import ExplorerError
from explorer.graph import Graph, Source, Tier
from explorer.graph.names import few
from explorer.graph.text import printable
from explorer.lowering import syntax

if TYPE_CHECKING:
    from explorer.drawing import Figure


class Revision(NamedTuple):
    """The `apply` or `edit` that made a stage from another."""

    original: Stage
    passes: list[Pass]
    text: str | None  # as it was typed, for an edit


class Stage:
    """A program's IR at one stage. Lines count from 1, with and without locations alike."""

    def __init__(
        self,
        ir: StageIr,
        compile: Callable[..., Any],
        parent: Stage | None = None,
        draw: Callable[..., Figure] | None = None,
        revision: Revision | None = None,
    ) -> None:
        """`parent` is the stage that this one is made from."""
        self.name, self.purpose, self.language = ir.spec.name, ir.spec.purpose, ir.spec.language
        self.ir, self.parent, self.revision = ir, parent, revision
        self._compile, self._draw = compile, draw
        self._graphs: dict[str, Graph] = {}

    # Reading

    def to_string(self, locations: bool = False, elide: bool = True) -> str:
        """Returns the IR. `locations=True` adds Python lines; `elide=False` keeps big constants."""
        lines = list(map(listing.elided, self.ir.lines) if elide else self.ir.lines)
        for op in self.ops if locations and self.language != "aten" else ():
            if self.language != "mlir" and op.sources and op.line == op.end_line:
                marker = COMMENTS[self.language]
                lines[op.line - 1] += f"  {marker} {printable(few(map(str, op.sources)))}"
            elif self.language == "mlir" and op.sources and op.tier is not Tier.HOST:
                places = (
                    f"{syntax.quoted(x.place.rpartition(':')[0])}:{x.line}:0" for x in op.sources
                )
                lines[op.end_line - 1] += listing.location_text(list(dict.fromkeys(places)))
        return "\n".join(lines)

    @property
    def ops(self) -> list[StageOp]:
        return self.ir.text.ops

    @property
    def op_counts(self) -> dict[str, int]:
        return dict(collections.Counter(op.name for op in self.ops).most_common())

    @property
    def kernels(self) -> dict[str, tuple[int, int]]:
        """The first and last line of each kernel whose code is at this stage."""
        return self.ir.text.kernels

    @property
    def command(self) -> str:
        """Shell commands that make this stage from the first MLIR stage, saved as `graph.mlir`.

        After a schedule, they start from that stage, saved as `scheduled.mlir`.
        """
        is_given = self.ir.spec.phase in (START, SCHEDULED.phase)
        return "" if is_given else commands(self.ir.program, self.ir.spec)

    @functools.cached_property
    def graph(self) -> Graph:
        """The dataflow graph. A stage that works on addresses has that of the last on values."""
        donor = self
        while donor.parent and not donor.ir.spec.has_dataflow:
            donor = donor.parent
        graph = donor.ir.graph
        if donor is self:
            return graph
        return replace(graph, ops=stage_text.repointed(graph.ops, self.ir.text))

    @property
    def functions(self) -> list[str]:
        """The names of the functions that `draw` can show, such as each dispatch's code."""
        return self.ir.function_names

    def graph_of(self, function: Dispatch | str | None) -> Graph:
        if not function:
            return self.graph
        if (name := self.ir.function_named(function)) not in self._graphs:
            self._graphs[name] = self.ir.graph_of(name)
        return self._graphs[name]

    def draw(self, function: Dispatch | str | None = None, **options: Any) -> Figure:
        """Draws the whole program, or one `function`. Takes the options of `Computation.draw`."""
        from explorer.drawing import AnnotatedGraph, draw

        if self._draw and not function:
            return self._draw(**options)
        opened, dispatches = self.ir.program.opened, options.pop("dispatches", None)
        graph = self.graph_of(function)
        names = {n: graph.names[x] for n, x in enumerate(graph.outputs) if x in graph.names}
        names |= enumerate(opened.output_names if opened and function in (None, "main") else ())
        return draw(AnnotatedGraph(graph, names), dispatches, **options)

    def estimate(self, dispatch: Dispatch | str | int | None = None) -> Estimate:
        """Runs llvm-mca on a dispatch's hot loop; by default, the dispatch with the most FLOPs."""
        return estimate(self.ir, dispatch)

    # Links

    def lines(
        self,
        *,
        line: int | None = None,
        file: str | None = None,
        module: str | None = None,
        parameter: str | None = None,
        op: Any = None,
    ) -> list[int]:
        """Returns the numbers of the lines that come from a Python line, a module, a parameter or
        an op, which may be of any stage, a dispatch, or a name such as "aten.relu". Conditions
        combine."""
        wanted = links.select(self.ir.program.graph, line, file, module, parameter, op)
        is_alone = (line, file, module, op) == (None,) * 4
        return self.ir.text.lines_of(wanted, parameter if is_alone else None)

    def excerpt(self, **query: Any) -> Excerpt:
        """Returns the text of `lines(**query)`, numbered, after the `#map` aliases it uses."""
        return excerpt_of(self.to_string().split("\n"), self.lines(**query), self.sources_at)

    def sources_at(self, line: int) -> tuple[Source, ...]:
        """Returns the sources that a line of this stage came from."""
        handles = self.ir.text.handles
        if not isinstance(line, int) or not 1 <= line <= len(handles):
            raise ExplorerError(f"{self.name} has lines 1 to {len(handles)}, not {line!r}.")
        return self.ir.program.graph.sources_of(handles[line - 1])

    # Passes and the playground

    def passes(self, dispatch: Dispatch | str | int | None = None) -> Passes:
        """Returns the passes that made this stage from its parent, or that compiled a dispatch."""
        if self.revision:
            return Passes(f"Applied to {self.name}", self.revision.passes)
        if dispatch is None and not self.ir.spec.suffix:
            return self._passes
        if dispatch is None and not self.ir.spec.pass_languages:
            return Passes("LLVM's own passes are not followed here", [])
        return stage_passes.of_dispatch(self.ir, dispatch)

    def apply(self, pipeline: str | Sequence[str]) -> Stage:
        """Returns a new stage: this one after a pipeline such as `"canonicalize,cse"`."""
        modules, passes = edits.applied(self.ir.modules, pipelines.split(pipeline))
        return self._revised(self.ir.program, modules, Revision(self, passes, None))

    def edit(self, text: str) -> Stage:
        """Returns a new stage with this text. Kept and replaced lines keep their sources."""
        modules = edits.edited(self.ir, text)
        program = self.ir.program
        if program.opened:  # the text may have other names
            program = replace(program, opened=replace(program.opened, argument_names={}))
        edit = Pass("edit", [(self.to_string(), text)])
        return self._revised(program, modules, Revision(self, [edit], text))

    def with_modules(self, modules: list[MlirModule]) -> Stage:
        return self._revised(self.ir.program, modules, None)

    def revisions(self) -> list[Stage]:
        """Returns the stage after each `apply` and `edit` so far, ending with this one."""
        return [*self.revision.original.revisions(), self] if self.revision else []

    @property
    def diff(self) -> Diff:
        """The diff of what `apply` or `edit` changed."""
        before = self.revision.original if self.revision else self
        return unified(before.to_string(), self.to_string())

    def compile(self, *args: Any, **options: Any) -> Any:
        """Resumes the compile from this stage. The program's code runs in a child process."""
        return self._compile(self, *args, **options)

    def __str__(self) -> str:
        return self.to_string()

    def __repr__(self) -> str:
        return f"<Stage {self.name}{self._summary()}>"

    def _summary(self) -> str:
        if self.revision is None:
            return f": {self.purpose}"
        names = few(each.name.partition("{")[0] for each in self.revision.passes)
        return f", after {names or 'passes that changed nothing'}"

    def _repr_html_(self) -> str:
        counts = few((f"{count} {name}" for name, count in self.op_counts.items()), 5)
        head = f"<b>{self.name}</b>{escaped(self._summary())}<br>{plural(len(self.ops), 'op')}: "
        lines = list(enumerate(self.to_string().split("\n"), 1))
        body = self.diff if self.revision else Excerpt(lines, self.sources_at)
        return f"<div>{head}{escaped(counts)}{body._repr_html_()}</div>"

    @functools.cached_property
    def _passes(self) -> Passes:
        if self.parent is None:
            return Passes("None was applied", [])
        return stage_passes.of_stage(self.ir, self.parent.ir.spec)

    def _revised(
        self, program: ProgramIr, modules: list[MlirModule], revision: Revision | None
    ) -> Self:
        ir = StageIr(self.ir.spec, program, list(map(Listing, modules)))
        return type(self)(ir, self._compile, self.parent, None, revision)


def commands(program: ProgramIr, stage: StageSpec | None) -> str:
    """Returns the shell commands that make a stage, or the binary, of each compiled segment."""
    lines = []
    for number, segment in enumerate(program.segments):
        compilation, file = segment.compilation, "graph"
        job, toolchain = compilation.job, compilation.toolchain
        if job.schedules and (stage is None or stage.phase != toolchain.linalg_phase):
            job, file = compilation.job_after(SCHEDULED.phase), SCHEDULED.name
        suffix = number if len(program.segments) > 1 else ""
        lines.append(toolchain.command(job, f"{file}{suffix}.mlir", stage))
    return "\n".join(lines)
