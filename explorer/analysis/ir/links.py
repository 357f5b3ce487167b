"""From a Python line, a module, a parameter or an op to the lines of a stage, and back."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from explorer.analysis.ir.stage_text import Page
from explorer.analysis.kernels.fusion import users
from explorer.errors import ExplorerError
from explorer.graph import Frame, Graph, Op, Source
from explorer.graph.names import closest


def line_handles(page: Page) -> list[tuple[int, ...]]:
    """For each line, the handles of the innermost op around it that has any."""
    found: list[tuple[int, ...]] = [()] * len(page.lines)
    for op in page.ops:
        if op.handles:
            found[op.line - 1 : op.end_line] = [op.handles] * (op.end_line - op.line + 1)
    return found


def select(
    graph: Graph,
    line: int | None = None,
    file: Any = None,
    module: str | None = None,
    parameter: str | None = None,
    op: Any = None,
) -> set[int]:
    """The handles of the recorded ops that meet every condition that is given."""
    chosen: list[set[int]] = []
    if line is not None or file is not None:
        stacks = ((x.handle, frame) for x in graph.ops for frame in x.source.stack)
        chosen.append({handle for handle, frame in stacks if _is_at(frame, line, file)})
    if module is not None:
        paths = {x.handle: _modules_around(x.source) for x in graph.ops}
        _require("module", module, set().union(*paths.values()))
        chosen.append({handle for handle, around in paths.items() if module in around})
    if parameter is not None:
        _require("parameter", parameter, graph.names.values())
        chosen.append(users(graph, [x for x, name in graph.names.items() if name == parameter]))
    if op is not None:
        chosen.append(_handles_of(graph, op))
    if not chosen:
        raise ExplorerError("lines() needs one of line=, file=, module=, parameter= and op=.")
    return set.intersection(*chosen)


def lines_taking(page: Page, graph: Graph, parameter: str) -> set[int]:
    """Those that declare the parameter or take it in."""
    lines = {op.line for op in page.ops if parameter in op.parameters}
    if page.lines[:1] == ["graph("]:
        lines.add(2 + [graph.names.get(value) for value in graph.inputs].index(parameter))
    return lines


def _modules_around(source: Source) -> set[str]:
    """With containers such as a ModuleList, which are never called."""
    paths = (scope.path.split(".") for scope in source.scopes)
    return {".".join(parts[:length]) for parts in paths for length in range(len(parts) + 1)}


def _is_at(frame: Frame, line: int | None, file: Any) -> bool:
    return (file is None or frame.is_in(file)) and line in (None, frame.line)


def _handles_of(graph: Graph, op: Any) -> set[int]:
    if isinstance(op, str):
        names = {
            x.handle: {x.name, x.name.rpartition(".")[0], x.name.split(".")[:2][-1]}
            for x in graph.ops
        }
        _require("recorded op", op.replace("::", "."), set().union(*names.values()))
        return {handle for handle, own in names.items() if op.replace("::", ".") in own}
    if hasattr(op, "handles"):
        return set(op.handles)
    if isinstance(op, Op | int):
        handle = op.handle if isinstance(op, Op) else op
        if not 0 <= handle < len(graph.ops):
            raise ExplorerError(f"The graph has ops 0 to {len(graph.ops) - 1}, and no op {op!r}.")
        return {handle}
    raise ExplorerError(f"op= takes an op, a dispatch or an op's name, not a {type(op).__name__}.")


def _require(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise ExplorerError(f"No {kind} is named {name!r}. {closest(name, known)}")
