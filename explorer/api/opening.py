"""MLIR from a file or a cell, as a stage that can be transformed, compiled and run."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from explorer.analysis.ir.program_ir import ProgramIr, SegmentIr
from explorer.analysis.ir.stage_ir import StageIr
from explorer.api.mlir_program import MlirProgram, default_device, job_for
from explorer.api.stage import Stage
from explorer.compiler import pipelines, signatures
from explorer.compiler.compilation import Compilation
from explorer.compiler.listing import OWN_TEXT, Entry, Listing, Mark, body_of, marks_of
from explorer.compiler.toolchain import OPENED
from explorer.errors import ExplorerError
from explorer.graph import Frame, Graph, Op, Source
from explorer.lowering.mlir_files import plain, read_mlir
from explorer.lowering.printer import HANDLE_FILE
from explorer.target import find_target


def open_mlir(text_or_path: str | os.PathLike[str], /) -> Stage:
    """A stage whose sources are the lines of the text. `"softmax.mlir"` finds a shipped kernel."""
    text, file = _text_of(text_or_path)
    if not text.strip():
        raise ExplorerError("open_mlir was given no text. Give it a func.func, or a file with one.")
    module = pipelines.checked(text, Path(file).name)
    read, lines = Listing(module), text.split("\n")
    ops: list[Op] = []

    def source_at(mark: Mark) -> Source:
        """The text of a file that a location names is not read: it may be anybody's."""
        if mark.file != OWN_TEXT:
            return Source((Frame.at(mark.file, mark.line, code=""),))
        return Source((Frame.at(file, mark.line, code=lines[mark.line - 1]),))

    def mark_for(entry: Entry) -> list[Mark]:
        named = sorted(x for x in entry.marks if x.line and x.file != HANDLE_FILE)
        sources = tuple(dict.fromkeys(map(source_at, named)))
        ops.append(Op(entry.name, (), (), handles=(len(ops),), sources=sources))
        return [Mark(HANDLE_FILE, len(ops) - 1, len(ops) - 1)] if sources else []

    module = module._replace(text=read.with_locations(mark_for))
    graph = Graph((), tuple(ops), ())
    function = next(iter(signatures.public_functions(module)), "")
    job = job_for(module, find_target(default_device(module) or "cpu"), optimize=False)
    segment = SegmentIr(Compilation(job), graph, function=function)
    names = _argument_names(read.function(function), lines)
    program = ProgramIr(graph, job.target, [segment], file=file, argument_names=names)
    return Stage(StageIr(OPENED, program), MlirProgram.of)


def _argument_names(function: Entry | None, lines: list[str]) -> dict[int, str]:
    """MLIR forgets them as it parses, but it keeps the place of each."""
    arguments = body_of(function.operation).arguments if function and function.has_body else ()
    return {
        index: name[1]
        for index, argument in enumerate(arguments)
        for file, line, column in marks_of(argument.location)
        if file == OWN_TEXT and 0 < line <= len(lines)
        if (name := re.match(r"%([\w.$-]+)", lines[line - 1][column - 1 :]))
    }


def _text_of(given: Any) -> tuple[str, str]:
    """The text, and the name of its file."""
    if not isinstance(given, str | os.PathLike):
        raise ExplorerError(f"open_mlir takes MLIR text or a path, not a {type(given).__name__}.")
    is_text = isinstance(given, str) and (not given.strip() or any(c in given for c in "\n{@%"))
    if isinstance(given, str) and is_text and not os.path.isfile(given):
        return plain(given), "mlir"
    text, path = read_mlir(given)
    return text, str(path)
