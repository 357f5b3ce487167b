"""Which of the compiler's passes belong to which stage."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from explorer.analysis.ir.dataflow import short_name
from explorer.analysis.ir.segment_ir import Build
from explorer.analysis.kernels.dispatches import Dispatch, Dispatches
from explorer.analysis.tables import Rows, Table, plural
from explorer.compiler import passes
from explorer.compiler.passes import Pass
from explorer.compiler.upstream import pipeline as upstream
from explorer.errors import ExplorerError
from explorer.lowering import printer

# The kernels' code is generated between hal's two spans, and is shown one dispatch at a time.
_SPANS = {
    "linalg": [("start", "input")],
    "flow": [("input", "flow")],
    "stream": [("flow", "stream")],
    "hal": [("stream", "executable-sources"), ("executable-targets", "hal")],
    "vm": [("hal", "vm")],
}
_LANGUAGES = {"llvm": ("mlir", "llvm"), "asm": ("machine",)}
_in_kernel = functools.lru_cache(maxsize=8)(passes.in_kernel)


class Passes(Rows[Pass]):
    """In the order in which they ran. A name gives the first of that name."""

    def __init__(self, title: str, found: Iterable[Pass]) -> None:
        super().__init__(found)
        self.title = title

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        for each in self:
            if each.name == key:
                return each
        raise ExplorerError(
            f"No pass named {key!r} changed anything here. Print the list to see those that did."
        )

    def _table(self) -> Table:
        rows = [(i, x.name, x.ops_before, f"{x.op_change:+}") for i, x in enumerate(self)]
        title = f"{self.title}: {plural(len(self), 'pass')} changed something"
        return Table(title, (">#", "pass", ">ops that it ran on", ">change"), rows)


def phase_of(stage: str, is_upstream: bool) -> str:
    if stage in ("torch", "mlir"):
        return "start"
    return "input" if stage == "linalg" and not is_upstream else stage


def of_stage(build: Build, stage: str, text: Callable[[], str]) -> Passes:
    found = []
    if stage == "torch":
        found.append(Pass("explorer-lower", [(printer.for_reading(build.graph).text, text())]))
    for compilation in (unit.compilation for unit in build.units):
        spans = _SPANS.get(stage, [])
        if compilation.is_upstream and stage in upstream.PHASES:
            spans = [(upstream.PHASES[upstream.PHASES.index(stage) - 1], stage)]
        for first, last in spans:
            found += passes.between(compilation.that_ran(last), first, last)
    return Passes(f"On the way to {stage}", found)


def of_dispatch(build: Build, dispatches: Dispatches, wanted: Any, stage: str) -> Passes:
    """With none `wanted`, the dispatch with most FLOPs."""
    if any(unit.compilation.is_upstream for unit in build.units):
        raise ExplorerError("mlir-jit compiles no dispatch by itself. Call passes() without one.")
    if wanted is None and not dispatches:
        return Passes("No kernel was compiled", [])
    kernel = _find(dispatches, wanted).kernel
    unit = next(x for x in build.units if kernel.startswith(build.prefix_of(x)))
    found = _in_kernel(unit.compilation.that_ran("hal"), kernel.removeprefix(build.prefix_of(unit)))
    languages = _LANGUAGES.get(stage, ("mlir",))
    return Passes(f"On {short_name(kernel)}", (x for each in languages for x in found[each]))


def _find(dispatches: Dispatches, wanted: Any) -> Dispatch:
    if wanted is None:
        return max(dispatches, key=lambda dispatch: dispatch.flops or 0)
    key = wanted.name if isinstance(wanted, Dispatch) else wanted
    for dispatch in dispatches:
        if key in (
            dispatch.name,
            short_name(dispatch.name),
            dispatch.index,
            dispatch.index - len(dispatches),
        ):
            return dispatch
    raise ExplorerError(
        f"There is no dispatch {wanted!r}. Give one of program.dispatches, its name, or its index "
        f"below {len(dispatches)}."
    )
