"""The temporary buffers between a program's dispatches, and how long each one lives."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from explorer.analysis.ir.memory_effects import memrefs_written
from explorer.analysis.ir.stage_text import StageOp, StageText
from explorer.analysis.kernels import cost
from explorer.analysis.performance import charts
from explorer.analysis.tables import Rows, Table, amount, plural, where
from explorer.compiler.listing import Entry
from explorer.graph import Graph, Op, Source, TensorType, Value

_SAME_BUFFER = ("flow.tensor.reshape", "flow.tensor.bitcast")


@dataclass(frozen=True)
class Lifetime:
    """A temporary buffer, from the dispatch that first writes it to the last that reads it."""

    type: TensorType
    bytes: int | None
    first: int
    last: int
    handles: tuple[int, ...]
    sources: tuple[Source, ...]


def lifetimes(graph: Graph, linked: StageText, launched: Mapping[Entry, int]) -> Iterator[Lifetime]:
    """Yields the buffers of a stage that passes tensors or memrefs. `launched` numbers launches."""
    entries = {op.line: entry for entry, op in linked.entries.items() if isinstance(entry, Entry)}
    last_reader = {operand: op for op in graph.ops for operand in op.operands}
    splats = {op.results[0] for op in graph.ops if op.name == "flow.tensor.splat"}
    homes: dict[Value, Any] = {}  # a memref, or the tensor that began the buffer
    touched: dict[Any, list[int]] = collections.defaultdict(list)
    first: dict[Any, tuple[Op, Value]] = {}
    for op in graph.ops:
        if not isinstance(op, StageOp) or (entry := entries.get(op.line)) is None:
            continue
        read = [homes.get(operand, operand) for operand in op.operands]
        targets = memrefs_written(entry) or _overwritten(entry, op)
        tensors = [x for x in op.results if isinstance(x.type, TensorType)]
        for result, target in zip(tensors, targets, strict=False):
            home = homes.get(target, target)
            if home in splats and entry.name not in _SAME_BUFFER:
                # The compiler fills a new buffer for each op that writes over it.
                read, home = [x for x in read if x is not home], result
            elif last_reader.get(target, op) is not op and entry.name not in _SAME_BUFFER:
                home = result  # a copy, since a later op still reads the original
            homes[result] = home
            first.setdefault(home, (op, result))
        ready = sorted(max(touched[x]) for x in read if touched[x])  # a copy runs as soon as it can
        for home in (*read, *(homes[x] for x in op.results if x in homes)):
            touched[home] += [launched[entry]] if entry in launched else ready[-1:]
    kept = {homes.get(value, value) for value in (*graph.inputs, *graph.outputs)}
    for home, (op, value) in first.items():
        if home not in kept and (times := touched[home]):
            type = value.type
            is_known = isinstance(type, TensorType) and type.is_static
            size = type.numel * type.dtype.itemsize if is_known else None
            yield Lifetime(type, size, min(times), max(times), op.handles, op.sources)


def _overwritten(entry: Entry, op: Op) -> list[Value]:
    """Returns, for each result, the operand whose buffer it reuses, or else the result itself."""
    attributes, operands = entry.operation.attributes, op.operands
    is_update = entry.name == "flow.tensor.update" and len(operands) > 1
    if operands and (is_update or entry.name in _SAME_BUFFER):
        return [operands[0]]
    tied = attributes["tied_operands"] if "tied_operands" in attributes else ()  # noqa: SIM401
    found = list(op.results)
    for index, result in enumerate(op.results if len(tied) == len(op.results) else ()):
        alike = [operand for operand in operands if operand.type == result.type]
        if tied[index].value >= 0 and alike:
            found[index] = alike[-1]
    return found


class Buffers(Rows[Lifetime]):
    """The temporary tensors and their sizes. The compiler may pad them, and puts them in one
    slab."""

    def __init__(self, found: Iterable[Lifetime], dispatches: int, allocated: int | None) -> None:
        super().__init__(sorted(found, key=lambda x: (x.first, x.last)))
        self._dispatches, self._allocated = dispatches, allocated

    @property
    def live_bytes(self) -> list[int | None]:
        """The bytes that are live during each dispatch."""
        moments = range(self._dispatches)
        return [cost.total(x.bytes for x in self if x.first <= now <= x.last) for now in moments]

    def table(self) -> Table:
        return Table(
            plural(len(self), "temporary buffer"),
            ("type", ">bytes", ">first dispatch", ">last", "written by"),
            [(x.type, amount(x.bytes, "B"), x.first, x.last, where(x.sources)) for x in self],
            [
                f"At most {amount(cost.most(self.live_bytes), 'B')} is live at once. "
                f"The compiler allocates {amount(self._allocated, 'B')}."
            ],
        )

    def _repr_html_(self) -> str:
        bars = [
            (x.first, x.last, x.bytes, (str(x.type), amount(x.bytes, "B"), where(x.sources)))
            for x in self
            if x.bytes
        ]
        return super()._repr_html_() + (charts.lifetimes(bars).svg if bars else "")
