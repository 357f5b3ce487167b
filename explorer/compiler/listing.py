"""MLIR text made readable, with the line and the origins of each op in it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from explorer.compiler.upstream_client import ask
from explorer.lowering.printer import HANDLE_FILE

ELIDED = "dense_resource<__elided__>"
OWN_TEXT = "-"  # the file of an op that came with no location; the tools call it <stdin>
BIG_CONSTANT = re.compile(r'dense<(?:"0x[0-9A-Fa-f]{160,}"|\[[^>]{160,})>')
_FILE_LOCATION = re.compile(r'"([^"]*)":(\d+):(\d+)')


class Mark(NamedTuple):
    """One place that a location names."""

    file: str
    line: int
    column: int

    def __str__(self) -> str:
        return f'"{self.file}":{self.line}:{self.column}'


def marks_of(location: Any) -> frozenset[Mark]:
    """Read from its text, which is quicker than taking a nested location apart."""
    found = _FILE_LOCATION.findall(str(location))
    return frozenset(
        Mark(OWN_TEXT if file == "<stdin>" else file, int(line), int(column))
        for file, line, column in found
    )


def positions_in(marks: Collection[Mark]) -> set[int]:
    """The positions of the lowered ops that the marks name."""
    return {mark.column for mark in marks if mark.file == HANDLE_FILE}


@dataclass(eq=False, slots=True)
class Entry:
    """An op that has a line of its own. Implicit terminators and regions have none."""

    operation: Any
    name: str
    marks: frozenset[Mark]
    line: int
    end_line: int
    parent: Entry | None
    children: list[Entry] = field(default_factory=list)

    @property
    def symbol(self) -> str:
        return symbol_of(self.operation)

    def walk(self) -> Iterator[Entry]:
        yield self
        for child in self.children:
            yield from child.walk()


class Listing:
    """A module as MLIR prints it without locations. `upstream` text is read by upstream MLIR."""

    def __init__(self, located_text: str, upstream: bool = False) -> None:
        self.located_text, self.upstream = located_text, upstream
        self._module = parse(located_text, upstream)
        text = plain_text(located_text, upstream) if upstream else self._module.operation.get_asm()
        self.lines: list[str] = text.rstrip("\n").split("\n")
        # Parsing what was printed gives each op its own line as its location.
        printed = parse(text, upstream)
        self.root = self._read(self._module.operation, printed.operation, None)
        self.entries = list(self.root.walk())

    def function(self, name: str) -> Entry | None:
        """IREE moves a function's body to `name$async`, and leaves a wrapper under `name`."""
        found = {entry.symbol: entry for entry in self.root.children}
        return found.get(f"{name}$async") or found.get(name)

    def with_locations(self, marks_for: Callable[[Entry], Collection[Mark]]) -> str:
        lines = list(self.lines)
        for entry in self.entries:
            lines[entry.end_line - 1] += location_text(sorted(map(str, marks_for(entry))))
        return "\n".join(lines)

    def _read(self, operation: Any, printed: Any, parent: Entry | None) -> Entry:
        (place,) = marks_of(printed.location)
        marks = marks_of(operation.location)
        entry = Entry(operation, operation.name, marks, place.line, self._end(place.line), parent)
        for child, twin in zip(children(operation), children(printed), strict=False):
            # A terminator that is not printed has the place of its parent, or of a brace.
            line = max((mark.line for mark in marks_of(twin.location)), default=0)
            if place.line < line < entry.end_line and self.lines[line - 1].lstrip()[:1] != "}":
                entry.children.append(self._read(child, twin, entry))
        return entry

    def _end(self, line: int) -> int:
        return end_of_op(self.lines, line - 1) + 1


def end_of_op(lines: list[str], first: int) -> int:
    """The index of an op's last line. MLIR's printer indents all that an op holds."""
    depth, last = indentation(lines[first]), first
    for index in range(first + 1, len(lines)):
        if line := lines[index]:
            own = indentation(line)
            if own < depth or (own == depth and line[own : own + 1] not in "}^])"):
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


def bindings() -> Any:
    from iree.compiler import ir

    return ir


def parse(text: str, upstream: bool = False) -> Any:
    """In a context of its own, so that any thread can use the module.

    Upstream's ops differ from IREE's of the same name, so they are read with no dialect loaded.
    """
    ir = bindings()
    context = ir.Context.__base__() if upstream else ir.Context()
    context.allow_unregistered_dialects = upstream
    context.enable_multithreading(False)
    return ir.Module.parse(generic_text(text, upstream) if upstream else text, context)


def plain_text(text: str, upstream: bool) -> str:
    """Without locations."""
    return ask("printed", text, False) if upstream else parse(text).operation.get_asm()


def generic_text(text: str, upstream: bool) -> str:
    """With locations, in the syntax that changes least from one release of MLIR to the next."""
    if upstream:
        return ask("printed", text, True)
    return parse(text).operation.get_asm(print_generic_op_form=True, enable_debug_info=True)


def children(operation: Any) -> list[Any]:
    blocks = (block for region in operation.regions for block in region.blocks)
    return [child.operation for block in blocks for child in block.operations]


def descendants(operation: Any) -> Iterator[Any]:
    for child in children(operation):
        yield child
        yield from descendants(child)


def symbol_of(operation: Any) -> str:
    attributes = operation.attributes
    return attributes["sym_name"].value if "sym_name" in attributes else ""


def body_of(function: Any) -> Any:
    return function.regions[0].blocks[0]
