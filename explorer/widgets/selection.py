"""The selection as Python sees it, and the ways to ask for one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from explorer.analysis.ir import links
from explorer.errors import ExplorerError
from explorer.graph import Graph, Op, Source
from explorer.graph.names import closest
from explorer.widgets.frontend.protocol import Link


@dataclass(frozen=True)
class Selection:
    """Recorded ops and inputs. Every view marks whatever it shows of them."""

    label: str
    handles: tuple[int, ...] = ()  # positions among the recorded ops
    parameters: tuple[str, ...] = ()
    ops: tuple[Op, ...] = field(default=(), compare=False, repr=False)

    @property
    def sources(self) -> list[Source]:
        return list(dict.fromkeys(source for op in self.ops for source in op.sources))


def from_browser(state: Link | None, graph: Graph) -> Selection | None:
    """Positions that the graph lacks are dropped: a click can cross a new trace on its way."""
    if not state:
        return None
    handles = sorted({handle for handle in state["handles"] if handle < len(graph.linked_ops)})
    names = [graph.names[x] for index, x in enumerate(graph.inputs) if index in state["inputs"]]
    ops = tuple(graph.linked_ops[handle] for handle in handles)
    return Selection(state["label"], tuple(handles), tuple(names), ops)


def for_browser(selection: Selection | None, graph: Graph) -> Link | None:
    if selection is None:
        return None
    inputs = [i for i, x in enumerate(graph.inputs) if graph.names[x] in selection.parameters]
    return {"label": selection.label, "handles": list(selection.handles), "inputs": inputs}


def of_line(graph: Graph, line: int, file: str | None) -> Selection:
    """Selects a line's ops. With no `file`, it takes the file whose line has the most."""
    places: dict[str, set[int]] = {}
    others = set()
    for handle, op in enumerate(graph.linked_ops):
        for frame in (frame for source in op.sources for frame in source.stack):
            if frame.line == line and (file is None or frame.is_in(file)):
                places.setdefault(frame.place, set()).add(handle)
        others.add(op.source.place)
    if not places:
        wanted = f"{PurePath(file).name}:{line}" if file else f"line {line}"
        raise ExplorerError(f"No op comes from {wanted}. {closest(wanted, others)}")
    place = max(places, key=lambda x: sum(graph.linked_ops[h].source.place == x for h in places[x]))
    return _selection(graph, place, places[place])


def of_module(graph: Graph, path: str) -> Selection:
    return _selection(graph, path or "the model", links.select(graph, module=path))


def of_parameter(graph: Graph, name: str) -> Selection:
    return _selection(graph, name, links.select(graph, parameter=name), (name,))


def of_op(graph: Graph, op: Any) -> Selection:
    """Selects by a handle, an op's name, an op of any stage, a dispatch or a profile's row."""
    handles = links.select(graph, op=op)
    if not handles or max(handles) >= len(graph.linked_ops):
        raise ExplorerError(f"No recorded op of this graph stands behind {op!r}.")
    label = graph.linked_ops[op].name if isinstance(op, int) else getattr(op, "name", op)
    return _selection(graph, label, handles)


def _selection(
    graph: Graph, label: str, handles: Iterable[int], parameters: tuple[str, ...] = ()
) -> Selection:
    ordered = tuple(sorted(handles))
    return Selection(
        label, ordered, parameters, tuple(graph.linked_ops[handle] for handle in ordered)
    )
