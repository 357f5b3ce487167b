"""MLIR text made readable, with the line and the origins of each op in it."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from explorer import forks
from explorer.compiler.mlir_tools import IREE, MlirModule, bindings, walk
from explorer.graph.names import unique
from explorer.lowering.printer import HANDLE_FILE

ELIDED = "dense_resource<__elided__>"
OWN_TEXT = "-"  # the file of an op that came with no location; the tools call it <stdin>
BIG_CONSTANT = re.compile(r'dense<(?:"0x[0-9A-Fa-f]{160,}"|\[[^>]{160,})>')
ALIAS = re.compile(r"[#!][\w$]+(?![\w$.<])")  # such as #map
_FILE_LOCATION = re.compile(r'"([^"]*)":(\d+):(\d+)')
_reading = forks.released_in_child(threading.Lock())


class Mark(NamedTuple):
    """One place that a location names."""

    file: str
    line: int
    column: int

    def __str__(self) -> str:
        return f'"{self.file}":{self.line}:{self.column}'


def marks_of(location: Any) -> frozenset[Mark]:
    """Returns a location's places. Its text is quicker to read than its nested attributes."""
    return _marks_in(str(location))


@functools.lru_cache(maxsize=4096)
def _marks_in(location: str) -> frozenset[Mark]:
    found = _FILE_LOCATION.findall(location)
    return frozenset(
        Mark(OWN_TEXT if file == "<stdin>" else file, int(line), int(column))
        for file, line, column in found
    )


def positions_in(marks: Collection[Mark]) -> set[int]:
    """Returns the positions of the lowered ops that the marks name."""
    return {mark.column for mark in marks if mark.file == HANDLE_FILE}


class Entry:
    """An op that has a line of its own. Implicit terminators and regions have none."""

    def __init__(
        self,
        operation: Any,
        printed: Any,
        lines: list[str],
        parent: Entry | None,
        next_line: int = 0,
    ) -> None:
        """`printed` is the same op, parsed from `lines`, so its location is its own line.
        `next_line` is that of the next op with the same parent."""
        self.operation, self.name, self.parent = operation, operation.name, parent
        self.printed, self.lines = printed, lines
        self.line = _line_of(printed)
        self.end_line = end_of_op(lines, self.line - 1, next_line - 1 if parent else None) + 1
        self.marks = marks_of(operation.location)
        self._children: list[Entry] | None = None if self.has_body else []

    @property
    def symbol(self) -> str:
        return symbol_of(self.operation)

    @property
    def has_body(self) -> bool:
        return self.end_line > self.line

    @property
    def children(self) -> list[Entry]:
        """The nested entries, read lazily and by one thread, as they are compared by identity."""
        with _reading:
            if self._children is None:
                pairs = zip(children(self.operation), children(self.printed), strict=False)
                shown = [pair for pair in pairs if self._shows(pair[1])]
                ends = [*(_line_of(printed) for _, printed in shown[1:]), self.end_line]
                self._children = [
                    Entry(*pair, self.lines, self, end)
                    for pair, end in zip(shown, ends, strict=False)
                ]
            return self._children

    def walk(self) -> Iterator[Entry]:
        yield self
        for child in self.children:
            yield from child.walk()

    def _shows(self, child: Any) -> bool:
        """Returns whether a child is printed. An implicit terminator has its parent's location."""
        line = _line_of(child)
        return self.line < line < self.end_line and self.lines[line - 1].lstrip()[:1] != "}"


def _line_of(printed: Any) -> int:
    location = printed.location
    if line := getattr(location, "start_line", 0):
        return line
    return max((mark.line for mark in marks_of(location)), default=0)


class Listing:
    """A module as MLIR prints it without locations."""

    def __init__(self, module: MlirModule) -> None:
        self.module, located = module, module.parse().operation
        text = located.get_asm() if module.tools is IREE else module.printed()
        self.lines: list[str] = text.rstrip("\n").split("\n")
        self.root = Entry(located, module.tools.parse(text).operation, self.lines, None)

    @functools.cached_property
    def entries(self) -> list[Entry]:
        return list(self.root.walk())

    @functools.cached_property
    def functions(self) -> dict[str, Entry]:
        """The functions that have a body, by name, outermost first."""
        found: dict[str, Entry] = {}
        queue = list(self.root.children)
        for entry in queue:
            if "function_type" not in entry.operation.attributes:
                queue += entry.children
            elif entry.children:
                found[unique(entry.symbol, found)] = entry
        return found

    def function(self, name: str) -> Entry | None:
        """Returns a function's body, which IREE moves to `name$async`, leaving a wrapper."""
        return self.functions.get(f"{name}$async") or self.functions.get(name)

    def with_locations(self, marks_for: Callable[[Entry], Collection[Mark]]) -> str:
        lines = list(self.lines)
        for entry in self.entries:
            lines[entry.end_line - 1] += location_text(sorted(map(str, marks_for(entry))))
        return "\n".join(lines)


def end_of_op(lines: list[str], first: int, following: int | None = None) -> int:
    """Returns the index of an op's last line. MLIR's printer indents an op's regions, but its
    custom syntax can continue at its own level, as far as the line `following`."""
    depth, last = indentation(lines[first]), first
    for index in range(first + 1, following or len(lines)):
        if line := lines[index]:
            own = indentation(line)
            is_next = following is None and line[own : own + 1] not in "}^])"
            if own < depth or (own == depth and is_next):
                break
            last = index
    return last


def indentation(line: str) -> int:
    return len(line) - len(line.lstrip(" "))


def location_text(places: Collection[str]) -> str:
    if len(places) > 1:
        return f" loc(fused[{', '.join(places)}])"
    return f" loc({next(iter(places), 'unknown')})"


def elided(line: str) -> str:
    return BIG_CONSTANT.sub(ELIDED, line) if len(line) > 160 else line


def children(operation: Any) -> list[Any]:
    """Returns the ops directly inside one. Iterating a block would import dialects, slowly."""
    ir = bindings()
    found: list[Any] = []

    def visit(each: Any) -> Any:
        found.append(each)
        return ir.WalkResult.SKIP if len(found) > 1 else ir.WalkResult.ADVANCE

    walk(operation, visit)
    return found[1:]


def descendants(operation: Any) -> Iterator[Any]:
    for child in children(operation):
        yield child
        yield from descendants(child)


def symbol_of(operation: Any) -> str:
    attributes = operation.attributes
    return attributes["sym_name"].value if "sym_name" in attributes else ""


def is_public(function: Any) -> bool:
    attributes = function.attributes
    return "sym_visibility" not in attributes or attributes["sym_visibility"].value == "public"


def blocks_of(operation: Any) -> list[Any]:
    return [block for region in operation.regions for block in region.blocks]


def argument_names(parsed: Any, lines: Sequence[str]) -> list[str]:
    """Returns the names of the block arguments of an op that was parsed from `lines`. MLIR forgets
    names as it parses, but keeps each one's location."""

    def name(argument: Any) -> str:
        for file, line, column in marks_of(argument.location):
            if file == OWN_TEXT and 0 < line <= len(lines):
                found = re.match(rb"%([\w.$-]+)", lines[line - 1].encode()[column - 1 :])
                return found[1].decode() if found else ""
        return ""

    return [name(x) for block in blocks_of(parsed) for x in block.arguments]


def body_of(function: Any) -> Any:
    return function.regions[0].blocks[0]
