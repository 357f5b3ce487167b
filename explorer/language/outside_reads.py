"""Finds what a kernel's reference reads from outside, since its results' shapes may follow it."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

from explorer.language.frontend import python

Read = tuple[Callable[[], Any], Any]  # how to read it again, and the value that it had


def outside_reads(function: Any) -> list[Read]:
    """Returns the globals and enclosing variables that a function or its helpers may read."""
    reads: list[Read] = [(lambda: function, function)]
    seen: set[tuple[int, frozenset[str]]] = set()

    def visit(value: Any, names: frozenset[str] = frozenset()) -> None:
        if (key := (id(value), names)) in seen:
            return
        seen.add(key)
        getters: list[Callable[[], Any]] = []
        if python.is_interpreted(value):
            names, known = frozenset(_names_in(value.__code__)), value.__globals__
            getters += (functools.partial(known.get, x) for x in names if x in known)
            getters += (functools.partial(_contents, x) for x in value.__closure__ or ())
        elif isinstance(value, types.ModuleType) and value.__name__.split(".")[0] != "torch":
            getters += (functools.partial(vars(value).get, x) for x in names if x in vars(value))
        elif isinstance(value, functools.partial):
            visit(value.func)
        for get in getters:
            reads.append((get, found := get()))
            visit(found, names)

    visit(function)
    return reads


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_in(inner)


def _contents(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):  # its variable has no value yet
        return cell.cell_contents
