"""Turns MLIR locations into sources. A location is untrusted, and may name anybody's file."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from explorer.api.opened.claimed_lines import ClaimedLines, Span
from explorer.compiler.mlir_tools import bindings
from explorer.graph import Frame, Source
from explorer.lowering.printer import HANDLE_FILE
from explorer.recording.provenance import scopes_named

_NO_FILES = ("-", "<stdin>", HANDLE_FILE)
_MAX_FRAMES = 64  # aliases can make a location grow by doubling

Stack = tuple[Frame, ...]


class LocationReader:
    def __init__(self, folder: Path) -> None:
        self._lines = ClaimedLines(folder)
        self._stacks = functools.cache(self._read)

    def sources(self, op: Any, around: tuple[str, Source]) -> tuple[str, list[Source]]:
        """Returns the op's name, such as "jit(f)/dense/add", and its sources. `around` is the name
        and the first source of the enclosing op."""
        name, (outer_name, outer) = _name_of(op.location), around
        *scopes, _ = name.split("/")
        if outer_name and name.startswith(f"{outer_name}/"):  # next comes the region, as "body"
            scopes = scopes[outer_name.count("/") + 2 :]
        elif scopes and scopes[0].startswith(("jit(", "pjit(")):
            scopes = scopes[1:]
        is_inner = name.startswith(f"{outer_name}/") or not scopes
        named = scopes_named(scopes, outer.scopes if is_inner else ())
        stacks = self._stacks(op.location.attr, "", op.name.rpartition(".")[2]) or [()]
        return name, [Source(stack, named) for stack in stacks]

    def _read(self, attribute: Any, function: str, op: str) -> list[Stack]:
        """Returns a location's call stacks: several if it is fused. A NameLoc names a function."""
        ir = bindings()
        location = ir.Location.from_attr(attribute, attribute.context)
        if isinstance(location, ir.FileLineColLoc):
            line, file = location.start_line, self._lines.path(location.filename)
            if not line or file in _NO_FILES:
                return []
            span = Span(function, line, location.end_line, location.start_col, location.end_col)
            return [(Frame.claimed(file, line, function, self._lines.code(file, span, op)),)]
        if isinstance(location, ir.NameLoc):
            name = location.name_str.rpartition(".")[2]
            return self._stacks(location.child_loc.attr, "" if "/" in name else name, op)
        if isinstance(location, ir.CallSiteLoc):
            callers, callees = (
                self._stacks(x.attr, "", op) for x in (location.caller, location.callee)
            )
            outer = callers[0] if callers else ()
            return [tuple(dict.fromkeys((*outer, *x)))[-_MAX_FRAMES:] for x in callees] or callers
        parts = location.locations if isinstance(location, ir.FusedLoc) else ()
        found = (stack for part in parts for stack in self._stacks(part.attr, function, op))
        return list(dict.fromkeys(found))[:_MAX_FRAMES]


def _name_of(location: Any) -> str:
    ir = bindings()
    if isinstance(location, ir.NameLoc):
        is_label = location.name_str.endswith(":")  # JAX's "jit:" comes before the name itself
        return _name_of(location.child_loc) if is_label else location.name_str
    if isinstance(location, ir.CallSiteLoc):
        return _name_of(location.callee)
    parts = location.locations if isinstance(location, ir.FusedLoc) else ()
    names = [_name_of(x) for x in parts if isinstance(x, ir.NameLoc)]
    return next((name for name in names if "/" in name), "")
