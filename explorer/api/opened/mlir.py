"""`open_mlir`: text or bytecode as a stage that can be drawn, transformed, compiled and run."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from explorer.analysis.ir.control_flow import name_of
from explorer.analysis.ir.program_ir import OpenedFile
from explorer.api.opened.locations import LocationReader
from explorer.api.opened.stage import OpenedStage
from explorer.compiler import listing, parsing
from explorer.compiler.listing import OWN_TEXT, Entry, Listing, Mark, marks_of
from explorer.compiler.mlir_tools import MlirModule, bindings
from explorer.errors import ExplorerError, MlirError
from explorer.files import kind_of_file
from explorer.graph import Frame, Graph, Op, Source
from explorer.lowering.mlir_files import normalize_text, read_bytes, text_of
from explorer.lowering.printer import HANDLE_FILE

_OTHER_WAYS = {
    "an ONNX model": "explorer.open_onnx",
    "a .pt2 archive": "explorer.trace",
    "an IREE module": "explorer.load_vmfb",
}


def open_mlir(text_or_path: str | bytes | os.PathLike[str], /) -> OpenedStage:
    """Opens MLIR as a stage, whose sources are its own lines and those that its locations name.

    It takes text, bytecode, or a file with either. `"softmax.mlir"` finds a shipped kernel. The
    parts of a test file are opened one by one, and those that fail are in `.errors`.
    """
    return opened(*contents_of(text_or_path))


def opened(given: str | bytes, file: str) -> OpenedStage:
    parts: Sequence[str | bytes] = [given] if isinstance(given, bytes) else parsing.parts_of(given)
    if not parts:
        raise ExplorerError("open_mlir was given no text. Give it a func.func, or a file with one.")
    linker, modules, errors = _Linker(file), [], []
    for part in parts:
        try:
            modules.append(linker.linked(parsing.checked(part, Path(file).name), part))
        except MlirError as error:
            errors.append(error)
    if not modules:
        raise errors[0]
    text = given if isinstance(given, str) else modules[0].printed()
    facts = OpenedFile(file, text, tuple(errors), linker.argument_names)
    return OpenedStage.of(modules, Graph((), tuple(linker.ops), ()), facts)


def contents_of(given: Any) -> tuple[str | bytes, str]:
    """Returns the text or bytecode that `given` holds or names, and its file's name."""
    if isinstance(given, bytes | bytearray):
        data, file = bytes(given), "mlir"
    elif not isinstance(given, str | os.PathLike):
        raise ExplorerError(
            f"open_mlir takes MLIR text, bytecode or a path, not a {type(given).__name__}."
        )
    elif isinstance(given, str) and _is_text(given):
        return normalize_text(given), "mlir"
    else:
        data, path = read_bytes(given)
        file, kind = str(path), kind_of_file(path)
        if data and kind not in (None, "MLIR bytecode"):
            remedy = f" Give it to {_OTHER_WAYS[kind]}." if kind in _OTHER_WAYS else ""
            raise ExplorerError(f"{path.name} is {kind}, not MLIR.{remedy}")
    return data if data.startswith(parsing.BYTECODE) else text_of(data), file


def _is_text(given: str) -> bool:
    return (not given.strip() or any(c in given for c in "\n{@%")) and not os.path.isfile(given)


class _Linker:
    """Builds the table of sources, and sets each op's location to its index in that table."""

    def __init__(self, file: str) -> None:
        self.ops: list[Op] = []
        self.argument_names: dict[int, list[str]] = {}
        self._file, self._locations = file, LocationReader(Path(file).parent)

    def linked(self, module: MlirModule, written: str | bytes) -> MlirModule:
        read = Listing(module)
        as_written = _as_written(read, written)
        lines = written.split("\n") if as_written and isinstance(written, str) else read.lines
        around: dict[Entry | None, tuple[str, Source]] = {None: ("", Source())}

        def marks_for(entry: Entry) -> list[Mark]:
            parsed, handle = as_written.get(entry.operation, entry.printed), len(self.ops)
            name, claimed = self._locations.sources(entry.operation, around[entry.parent])
            is_function = "function_type" in entry.operation.attributes  # named after one caller
            around[entry] = around[None] if is_function else (name, claimed[0])
            places = (x.line for x in marks_of(parsed.location) if x.file == OWN_TEXT)
            own = tuple(
                Frame.claimed(self._file, n, code=lines[n - 1])
                for n in places
                if 0 < n <= len(lines)
            )
            sources = [x for x in (*claimed, Source(own, claimed[0].scopes)) if x.stack]
            self.ops.append(Op(name_of(entry), (), (), handles=(handle,), sources=tuple(sources)))
            if entry.has_body:
                self.argument_names[handle] = _argument_names(entry, parsed, lines)
            return [Mark(HANDLE_FILE, handle, handle)]

        return module._replace(text=read.with_locations(marks_for))


def _as_written(read: Listing, written: str | bytes) -> dict[Any, Any]:
    """Maps each op to the same op located in the user's own text; empty if they do not match."""
    if isinstance(written, bytes):
        return {}
    try:
        reparsed = read.module.tools.parse(parsing.without_locations(written)).operation
    except (bindings().MLIRError, ExplorerError):
        return {}
    ours, theirs = ([x, *listing.descendants(x)] for x in (read.root.operation, reparsed))
    is_same = [x.name for x in ours] == [x.name for x in theirs]
    return dict(zip(ours, theirs, strict=True)) if is_same else {}


def _argument_names(entry: Entry, parsed: Any, lines: list[str]) -> list[str]:
    """Returns the names of an op's block arguments. JAX puts them in the locations."""
    arguments = (x for block in listing.blocks_of(entry.operation) for x in block.arguments)
    pairs = zip(arguments, listing.argument_names(parsed, lines), strict=False)
    return [getattr(argument.location, "name_str", "") or name for argument, name in pairs]
