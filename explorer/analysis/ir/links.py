"""From a Python line, a module, a parameter or an op to the lines of a stage, and back."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from explorer.analysis.kernels.cost import is_view
from explorer.errors import ExplorerError
from explorer.graph import Frame, Graph, Source
from explorer.graph.names import closest


def users(graph: Graph) -> dict[str, list[int]]:
    """Returns the handles of the ops that use each input, by name. An input is followed through
    views and casts, so that a Linear's weight reaches the matmul and not just the transpose."""
    carried = dict(graph.names)
    found: dict[str, list[int]] = {name: [] for name in carried.values()}
    for op in graph.ops:
        for name in {carried[value] for value in op.operands if value in carried}:
            found[name].append(op.handle)
            if is_view(op) or op.name == "aten._to_copy":
                carried.update(dict.fromkeys(op.results, name))
    return found


def select(
    graph: Graph,
    line: int | None = None,
    file: Any = None,
    module: str | None = None,
    parameter: str | None = None,
    op: Any = None,
) -> set[int]:
    """Returns the handles of the recorded ops that meet every condition that is given."""
    chosen: list[set[int]] = []
    if line is not None or file is not None:
        ops = graph.linked_ops
        stacks = ((x.handle, frame) for x in ops for y in x.sources for frame in y.stack)
        chosen.append({handle for handle, frame in stacks if _is_at(frame, line, file)})
    if module is not None:
        paths = {x.handle: _modules_around(x.source) for x in graph.linked_ops}
        _require("module", module, set().union(*paths.values()))
        chosen.append({handle for handle, around in paths.items() if module in around})
    if parameter is not None:
        _require("parameter", parameter, graph.names.values())
        chosen.append(set(users(graph)[parameter]))
    if op is not None:
        chosen.append(_handles_of(graph, op))
    if not chosen:
        raise ExplorerError("lines() needs one of line=, file=, module=, parameter= and op=.")
    for handles in chosen if len(chosen) > 1 else ():  # a kernel's call stands for all its lines
        handles.update(x.handle for (call, _), x in graph.kernel_lines.items() if call in handles)
    return set.intersection(*chosen)


def _modules_around(source: Source) -> set[str]:
    """Returns the paths of the modules around an op, with containers such as a ModuleList."""
    paths = (scope.path.split(".") for scope in source.scopes)
    return {".".join(parts[:length]) for parts in paths for length in range(len(parts) + 1)}


def _is_at(frame: Frame, line: int | None, file: Any) -> bool:
    return (file is None or frame.is_in(file)) and line in (None, frame.line)


def _handles_of(graph: Graph, op: Any) -> set[int]:
    if isinstance(op, str):
        names = {
            x.handle: {x.name, x.name.rpartition(".")[0], x.name.split(".")[:2][-1]}
            for x in graph.all_ops
        }
        _require("recorded op", op.replace("::", "."), set().union(*names.values()))
        return {handle for handle, own in names.items() if op.replace("::", ".") in own}
    if hasattr(op, "handles"):
        return set(op.handles)
    if isinstance(op, int):
        if not 0 <= op < len(graph.all_ops):
            raise ExplorerError(
                f"The graph has ops 0 to {len(graph.all_ops) - 1}, and no op {op!r}."
            )
        return {op}
    raise ExplorerError(f"op= takes an op, a dispatch or an op's name, not a {type(op).__name__}.")


def _require(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise ExplorerError(f"No {kind} is named {name!r}. {closest(name, known)}")
