"""Subjects that are not compiled from a trace: a backend's blob, one stage, opened MLIR."""

from __future__ import annotations

import linecache
from pathlib import PurePath
from typing import Any

from explorer.api.mlir_program import MlirProgram
from explorer.api.stage import Stage
from explorer.graph import Graph
from explorer.graph.names import unique
from explorer.lowering.mlir_files import plain
from explorer.widgets.calls import Call
from explorer.widgets.subjects import COMPILING_VIEWS, READING_VIEWS, Subject, Text, text_of


class Lowered(Subject):
    """A module lowered to an ahead-of-time backend, whose blob is the last stage."""

    views = READING_VIEWS
    excuse = "This module was lowered to a backend of its own, so IREE does not compile it."

    def __init__(self, module: Any) -> None:
        super().__init__()
        self._module, self.title = module, module.backend
        self._method = "forward" if "forward" in module.blobs else next(iter(module.blobs))
        self.computation = module.computations[self._method]
        self.callers = module.computations[self._method]._recording.signature.source.stack
        taken = super().first_stages()
        self._stage = unique(module.backend.replace(":", " "), taken)

    def first_stages(self) -> tuple[str, ...]:
        return (*super().first_stages(), self._stage)

    def first_text(self, stage: str) -> Text:
        if stage != self._stage:
            return super().first_text(stage)
        listing = self._module._listing(self._method)
        handles = [() if handle is None else (handle,) for _, handle in listing]
        purpose = f"The blob that the {self.title} backend made of {self._method}()."
        return Text("\n".join(line for line, _ in listing), handles, "mlir", purpose)


class OneStage(Subject):
    """A stage of a program, perhaps edited, without the others."""

    views: tuple[str, ...] = ("source", "graph", "ir", "passes", "edit")
    excuse = "This view needs the whole program. Give that to explore(), in place of its stage."

    def __init__(self, stage: Stage, call: Call | None) -> None:
        super().__init__()
        self._stage, self.call, self.title = stage, call, stage.name
        self.callers = stage._build.callers

    @property
    def graph(self) -> Graph:
        return self._stage._build.graph

    def first_stages(self) -> tuple[str, ...]:
        return (self._stage.name,)

    def first_text(self, stage: str) -> Text:
        return text_of(self._stage)

    def opened_stage(self, name: str) -> Stage | None:
        return self._stage if name == self._stage.name else None


class Mlir(OneStage):
    """MLIR that was opened from a file, or from `text`. Its own lines are its source."""

    views = ("source", "graph", "ir", *COMPILING_VIEWS)
    excuse = "This view is for a PyTorch model, and MLIR was opened instead."
    language = "mlir"

    def __init__(self, stage: Stage, call: Call | None, text: str = "") -> None:
        super().__init__(stage, call)
        file = next((op.source.file for op in self.graph.ops if op.sources), "mlir")
        linecache.checkcache(file)
        self.source_text = "".join(linecache.getlines(file)) or plain(text)
        self.title = PurePath(file).name
        if any(module.upstream or "memref<" in module.text for module in stage._modules()):
            self.preferred_device = "mlir-jit"  # IREE takes neither

    @property
    def can_run(self) -> bool:
        return True

    def call_for(self, program: MlirProgram) -> Call:
        return self.call or Call(tuple(program.example_inputs()), is_made_up=True)

    def editable_text(self, stage: Stage) -> str:
        """The user's own names and comments, which printing would lose."""
        is_as_written = stage is self._stage and not stage._revision
        return (is_as_written and self.source_text) or super().editable_text(stage)

    def compile_edit(self, stage: Stage, device: str, optimize: bool) -> MlirProgram:
        is_first = stage.name == self._stage.name
        return stage.compile(device, optimize=optimize) if is_first else stage.compile()

    def _compile(self, device: str, optimize: bool) -> MlirProgram:
        return self._stage.compile(device, optimize=optimize)
