"""A program at one stage of its compile: text, ops, links, graph, passes and edits."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from explorer.analysis.ir import dataflow, edits, links, stage_passes, stage_text
from explorer.analysis.ir.excerpts import Excerpt, excerpt_of
from explorer.analysis.ir.machine_code import add_machine_code
from explorer.analysis.ir.segment_ir import Build, Unit
from explorer.analysis.ir.stage_passes import Passes
from explorer.analysis.ir.stage_text import Page, StageOp
from explorer.analysis.kernels.dispatches import Dispatch
from explorer.analysis.tables import escaped, plural
from explorer.compiler import listing, pipelines
from explorer.compiler.iree import dumps
from explorer.compiler.listing import Listing
from explorer.compiler.passes import Pass
from explorer.compiler.pipelines import Module
from explorer.compiler.text_diff import Diff, unified
from explorer.errors import ExplorerError
from explorer.graph import Graph, Source, Tier
from explorer.graph.names import few
from explorer.graph.text import printable
from explorer.lowering import syntax

if TYPE_CHECKING:
    from explorer.api.stages import Stages
    from explorer.drawing import Figure

PURPOSES = {
    "aten": "The ops that PyTorch ran, as recorded, with views and writes made functional.",
    "torch": "What the compiler is given: simpler ATen ops, in MLIR's torch dialect.",
    "mlir": "The MLIR as it was opened.",
    "linalg": "Each op as a nest of loops over tensors, in a form that can be fused and tiled.",
    "flow": "Ops fused into kernels, and the host code that passes tensors between them.",
    "stream": "Kernel launches scheduled into waves, with a place in a buffer for each tensor.",
    "hal": "Kernels compiled to binaries, and the command buffers that launch them on the device.",
    "vm": "The host code as instructions for IREE's virtual machine.",
    "bufferized": "Tensors replaced by buffers, which are allocated, written in place and freed.",
    "loops": "Each linalg op spelled out as loops, loads and stores.",
    "llvm": "The kernels as LLVM's instructions, from which machine code is made.",
    "asm": "The machine code that the processor runs.",
    "spirv": "The kernels as SPIR-V, which the Vulkan driver turns into the device's own code.",
}

# Makes a program from a stage, given the options that the user passed.
Compile = Callable[..., Any]


@dataclass(frozen=True)
class _Revision:
    """What the playground made of a stage."""

    listings: list[Listing]
    parent: Stage
    passes: list[Pass]
    text: str | None  # as it was typed, for an edit


class Stage:
    """Lines count from 1, and are the same with and without locations."""

    def __init__(
        self,
        name: str,
        build: Build,
        compile: Compile,
        stages: Stages | None = None,
        revision: _Revision | None = None,
    ) -> None:
        self.name, self.purpose = name, PURPOSES[name]
        self._build, self._compile, self._stages, self._revision = build, compile, stages, revision
        self._is_upstream = any(unit.compilation.is_upstream for unit in build.units)
        is_mlir = name not in ("aten", "llvm", "asm") or (name == "llvm" and self._is_upstream)
        self.language = "mlir" if is_mlir else name
        self._phase = stage_passes.phase_of(name, self._is_upstream)

    # Reading

    def to_string(self, locations: bool = False, elide: bool = True) -> str:
        """`locations=True` adds each op's Python lines; `elide=False` keeps big constants."""
        lines = list(map(listing.elided, self._lines) if elide else self._lines)
        for op in self.ops if locations and self.language != "aten" else ():
            if self.language != "mlir" and op.sources and op.line == op.end_line:
                marker = ";" if self.language == "llvm" else "#"
                lines[op.line - 1] += f"  {marker} {printable(few(map(str, op.sources)))}"
            elif self.language == "mlir" and op.sources and op.tier is not Tier.HOST:
                places = (
                    f"{syntax.quoted(x.place.rpartition(':')[0])}:{x.line}:0" for x in op.sources
                )
                lines[op.end_line - 1] += listing.location_text(list(dict.fromkeys(places)))
        return "\n".join(lines)

    @property
    def ops(self) -> list[StageOp]:
        return self._page.ops

    @property
    def op_counts(self) -> dict[str, int]:
        return dict(collections.Counter(op.name for op in self.ops).most_common())

    @property
    def kernels(self) -> dict[str, tuple[int, int]]:
        """The first and last line of each kernel whose code is at this stage."""
        return self._page.kernels

    @property
    def command(self) -> str:
        """Shell commands that make this stage from the first MLIR stage, saved as `graph.mlir`."""
        return self._commands(self.name)

    @functools.cached_property
    def graph(self) -> Graph:
        """Once values have become addresses, this is the graph of the last stage that had them."""
        if self.name == "aten":
            return replace(self._build.graph, ops=tuple(self.ops))
        has_values = self.name in ("torch", "mlir", "linalg", "flow", "bufferized", "loops")
        if has_values or self._stages is None:
            return dataflow.graph_of(self._build, self._listings, self._page)
        earlier = self._stages["loops" if self._is_upstream else "flow"].graph
        return replace(earlier, ops=stage_text.repointed(earlier.ops, self._page))

    def draw(self, **options: Any) -> Figure:
        """Takes the options of `Computation.draw`."""
        from explorer.drawing import draw

        if self.name == "aten" and self._stages is not None and self._stages._draw:
            return self._stages._draw(**options)
        return draw(self.graph, **options)

    # Links

    @functools.cached_property
    def _line_handles(self) -> list[tuple[int, ...]]:
        return links.line_handles(self._page)

    def lines(
        self,
        *,
        line: int | None = None,
        file: str | None = None,
        module: str | None = None,
        parameter: str | None = None,
        op: Any = None,
    ) -> list[int]:
        """The lines that come from a Python line, a module and those in it, a parameter, or an
        op: one of any stage, a dispatch, or a name such as "aten.relu". Conditions combine."""
        wanted = links.select(self._build.graph, line, file, module, parameter, op)
        found = {n for n, own in enumerate(self._line_handles, 1) if not wanted.isdisjoint(own)}
        if parameter is not None and (line, file, module, op) == (None,) * 4:
            found |= links.lines_taking(self._page, self._build.graph, parameter)
        return sorted(found)

    def excerpt(self, **query: Any) -> Excerpt:
        """The text of `lines(**query)`, numbered, after the aliases such as `#map` that it uses."""
        return excerpt_of(self.to_string().split("\n"), self.lines(**query), self.sources_at)

    def sources_at(self, line: int) -> tuple[Source, ...]:
        """Where a line of this stage came from."""
        if not isinstance(line, int) or not 1 <= line <= len(self._line_handles):
            raise ExplorerError(
                f"{self.name} has lines 1 to {len(self._line_handles)}, not {line!r}."
            )
        ops = self._build.graph.ops
        return tuple(dict.fromkeys(x for h in self._line_handles[line - 1] for x in ops[h].sources))

    # Passes and the playground

    def passes(self, dispatch: Dispatch | str | int | None = None) -> Passes:
        """The passes that made this stage from the one before, or that compiled one dispatch."""
        if self._revision:
            return Passes(f"Applied to {self.name}", self._revision.passes)
        if self._stages is None:
            return Passes("None was applied", [])
        if dispatch is None and (self._is_upstream or self.name not in ("llvm", "asm", "spirv")):
            return self._phase_passes
        return stage_passes.of_dispatch(self._build, self._stages._dispatches, dispatch, self.name)

    def apply(self, pipeline: str | Sequence[str]) -> Stage:
        """This stage after a pipeline such as `"canonicalize,cse"`. The original is unchanged."""
        modules, passes = edits.applied(self._modules(), pipelines.split(pipeline))
        return self._revised(modules, passes)

    def edit(self, text: str) -> Stage:
        """This stage with other text. Lines that stay, or replace others, keep their sources."""
        self._modules()
        modules = edits.edited(
            self._page, self._listings, text, self._is_upstream and self._phase != "start"
        )
        edited = self._revised(modules, [Pass("edit", [(self.to_string(), text)])], text)
        edited._build = replace(self._build, argument_names={})  # the text may have others
        return edited

    @property
    def diff(self) -> Diff:
        """What `apply` or `edit` changed."""
        before = self._revision.parent if self._revision else self
        return unified(before.to_string(), self.to_string())

    def compile(self, *args: Any, **options: Any) -> Any:
        """A program that takes up the compile from this stage. Its code runs in a child process.

        MLIR that was opened takes `device` and `optimize`; a program's stage keeps its own.
        """
        return self._compile(self, *args, **options)

    def __str__(self) -> str:
        return self.to_string()

    def __repr__(self) -> str:
        return f"<Stage {self.name}{self._summary()}>"

    def _summary(self) -> str:
        if self._revision is None:
            return f": {self.purpose}"
        names = few(each.name.partition("{")[0] for each in self._revision.passes)
        return f", after {names or 'passes that changed nothing'}"

    def _repr_html_(self) -> str:
        counts = few((f"{count} {name}" for name, count in self.op_counts.items()), 5)
        head = f"<b>{self.name}</b>{escaped(self._summary())}<br>{plural(len(self.ops), 'op')}: "
        lines = list(enumerate(self.to_string().split("\n"), 1))
        body = self.diff if self._revision else Excerpt(lines, self.sources_at)
        return f"<div>{head}{escaped(counts)}{body._repr_html_()}</div>"

    @property
    def _listings(self) -> list[Listing]:
        if self._revision:
            return self._revision.listings
        return [unit.listing(self._phase) for unit in self._build.units]

    @functools.cached_property
    def _page(self) -> Page:
        return self._laid_out(stage_text.add_mlir)

    @functools.cached_property
    def _lines(self) -> list[str]:
        """Linking each op to its origin takes far longer than the text alone."""
        return (
            self._laid_out(stage_text.add_text) if self.language == "mlir" else self._page
        ).lines

    def _laid_out(self, add_mlir: Callable[[Page, Build, Unit, Listing], None]) -> Page:
        build = self._build
        if self.name == "aten":
            return stage_text.of_graph(build.graph)
        page, comment = Page(), {"llvm": ";", "asm": "#"}.get(self.language, "//")
        for part in build.parts:
            if not isinstance(part, Unit):
                stage_text.add_host_ops(page, build, part, comment)
                continue
            number = build.units.index(part)
            page.lines += [stage_text.SEPARATOR.replace("//", comment)] * bool(number)
            if self.language == "mlir":
                add_mlir(page, build, part, self._listings[number])
            else:
                suffix = dumps.LLVM_IR if self.name == "llvm" else dumps.ASSEMBLY
                text = "\n".join(part.compilation.machine_code(suffix))
                add_machine_code(page, build, part, text, self.language)
        return page

    @functools.cached_property
    def _phase_passes(self) -> Passes:
        return stage_passes.of_stage(self._build, self.name, self.to_string)

    def _commands(self, name: str | None) -> str:
        units = (
            self._build.units
            if self._stages is not None and name not in ("aten", "torch", "mlir")
            else []
        )
        commands = []
        for number, unit in enumerate(units):
            file = f"graph{number if len(units) > 1 else ''}.mlir"
            if name is None or (self.language == "mlir" and name != "spirv"):
                commands.append(unit.compilation.command(file, name and self._phase))
            else:
                commands.append(unit.compilation.command(file, None, f"{dumps.MACHINE_CODE}."))
        return "\n".join(commands)

    def _modules(self) -> list[Module]:
        if self.language != "mlir" or self.name == "spirv":
            raise ExplorerError(
                f"The compile cannot be taken up from {self.name}. Choose a stage from torch to "
                f"{'llvm' if self._is_upstream else 'vm'}."
            )
        return [Module(text.located_text, text.upstream) for text in self._listings]

    def _revisions(self) -> list[Stage]:
        """What each `apply` and `edit` gave on the way to this stage, which is the last."""
        return [*self._revision.parent._revisions(), self] if self._revision else []

    def _revised(self, modules: list[Module], passes: list[Pass], text: str | None = None) -> Stage:
        revision = _Revision([Listing(*module) for module in modules], self, passes, text)
        return Stage(self.name, self._build, self._compile, self._stages, revision)
