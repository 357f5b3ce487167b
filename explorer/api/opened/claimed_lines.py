"""Decides whether a line of Python that an MLIR location names may be read.

MLIR quotes no source, and may name anybody's file. So a line is read only if the location
describes it in a way that takes having seen it.
"""

from __future__ import annotations

import dis
import linecache
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import NamedTuple

_MAX_SOURCE_BYTES = 2**22  # bytes
_OPERATIONS = ("CALL", "BINARY_", "COMPARE_", "UNARY_", "LOAD_ATTR")  # prefixes of opcode names


class Span(NamedTuple):
    """An expression's place, as Python's own stack gives it and JAX passes it on."""

    function: str
    line: int
    end_line: int
    column: int
    end_column: int


class ClaimedLines:
    def __init__(self, folder: Path) -> None:
        """Relative paths are first looked for in `folder`."""
        self._folder = folder
        self._files: dict[str, _PythonFile] = {}

    def path(self, file: str) -> str:
        is_beside = file.endswith(".py") and os.path.isfile(self._folder / file)
        return str(self._folder / file) if is_beside else file

    def code(self, path: str, span: Span, op: str) -> str:
        """Returns the line that the op named `op` claims to come from, or "" if it is unproven."""
        if not path.endswith(".py") or "\0" in path:
            return ""
        real = os.path.realpath(path)  # another spelling of the path earns no further guess
        if real not in self._files:
            self._files[real] = _PythonFile(path)
        file = self._files[real]
        has_extent = (span.line, span.column) != (span.end_line, span.end_column)
        return file.line_of(span) if has_extent else file.line_that_calls(span.line, op)


class _PythonFile:
    def __init__(self, path: str) -> None:
        is_small = os.path.isfile(path) and os.path.getsize(path) <= _MAX_SOURCE_BYTES
        linecache.checkcache(path)
        lines = linecache.getlines(path) if is_small or path in linecache.cache else []
        try:
            with warnings.catch_warnings(action="ignore"):  # they would quote the file
                found = list(_spans_in(compile("".join(lines), path, "exec", dont_inherit=True)))
        except (SyntaxError, ValueError, RecursionError):
            found = []
        self._lines = dict(enumerate(lines, 1))
        self._spans = {span for span, _ in found}
        self._operations = {span for span, is_operation in found if is_operation}
        self._operation_lines = {span.line for span in self._operations}

    def line_of(self, span: Span) -> str:
        """Returns the span's line. After one wrong span no line is given, to prevent guessing."""
        if span not in self._spans:
            self._lines = {}
        return self._lines.get(span.line, "") if span in self._operations else ""

    def line_that_calls(self, number: int, op: str) -> str:
        """Returns the line if it calls `op`. That is easy to guess, so strings are withheld."""
        code = self._lines.get(number, "").partition("#")[0]
        is_call = re.search(rf"\b{re.escape(op)}\(", code) and op.isidentifier()
        is_plain = number in self._operation_lines and not re.search("['\"]", code)
        return code if is_call and is_plain else ""


def _spans_in(code: CodeType) -> Iterator[tuple[Span, bool]]:
    """Yields each instruction's span, and whether it is an operation inside a function."""
    for instruction in dis.get_instructions(code):
        if instruction.positions:
            is_operation = instruction.opname.startswith(_OPERATIONS) and code.co_name != "<module>"
            yield Span(code.co_name, *(x or 0 for x in instruction.positions)), is_operation
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _spans_in(constant)
