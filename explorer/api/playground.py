"""MLIR from a file or a cell, as a stage that can be transformed, compiled and run."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from explorer.analysis.ir.segment_ir import Build, Unit
from explorer.api.mlir_program import MlirProgram
from explorer.api.stage import Stage
from explorer.compiler import pipelines, signatures
from explorer.compiler.listing import OWN_TEXT, Entry, Listing, Mark, body_of, marks_of
from explorer.compiler.phases import Compilation
from explorer.errors import ExplorerError
from explorer.graph import Frame, Graph, Op, Source
from explorer.lowering.mlir_files import plain, read_mlir
from explorer.lowering.printer import HANDLE_FILE


def open_mlir(text_or_path: str | os.PathLike[str], /) -> Stage:
    """A stage whose sources are the lines of the text. `"softmax.mlir"` finds a shipped kernel."""
    text, file = _text_of(text_or_path)
    if not text.strip():
        raise ExplorerError("open_mlir was given no text. Give it a func.func, or a file with one.")
    module = pipelines.checked(text, Path(file).name)
    read, lines = Listing(*module), text.split("\n")
    ops: list[Op] = []

    def mark_for(entry: Entry) -> list[Mark]:
        own = (mark.line for mark in entry.marks if mark.file == OWN_TEXT)
        line = min(own, default=0)
        sources = (
            (Source((Frame(file, line, code=lines[line - 1].strip()),)),)
            if 0 < line <= len(lines)
            else ()
        )
        ops.append(Op(entry.name, (), (), handle=len(ops), sources=sources))
        return [Mark(HANDLE_FILE, len(ops) - 1, len(ops) - 1)] if sources else []

    located = read.with_locations(mark_for)
    graph = Graph((), tuple(ops), ())
    function = next(iter(signatures.public_functions(*module)), "")
    unit = Unit(Compilation(located, ()), graph, function)
    unit.adopt("start", Listing(located, module.upstream))
    names = _argument_names(read.function(function), lines)
    return Stage("mlir", Build(graph, [unit], argument_names=names), MlirProgram)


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
