"""A program's kernel launches: what was fused into each, its cost, and the buffers between them."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from explorer.analysis import cost, plots
from explorer.analysis.dataflow import short_name
from explorer.analysis.pages import Page, StageOp
from explorer.analysis.tables import UNKNOWN, Rows, Table, amount, few, plural, where
from explorer.analysis.units import Build, Launch, Size3, Unit
from explorer.compiler.listing import Entry, Listing
from explorer.graph import Graph, Op, Source, TensorType, Value
from explorer.recording.provenance import unique


@dataclass(frozen=True, eq=False)
class Dispatch:
    """One launch of a kernel. Launches whose code is the same share a `kernel`."""

    index: int
    name: str
    kernel: str
    ops: tuple[Op, ...]  # recorded ops that it computes, or computes a part of
    workgroups: Size3 | None
    workgroup_size: Size3 | None
    flops: int | None
    matmul_flops: int | None
    bytes: int | None

    @property
    def handles(self) -> tuple[int, ...]:
        return tuple(op.handle for op in self.ops)

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(dict.fromkeys(source for op in self.ops for source in op.sources))

    @property
    def modules(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(source.module for source in self.sources))

    def __repr__(self) -> str:
        return f"<Dispatch {self.name}: {few(op.name for op in self.ops)} in {where(self.sources)}>"


@dataclass(frozen=True)
class Lifetime:
    """A temporary buffer, from the dispatch that first writes it to the last that reads it."""

    type: TensorType
    bytes: int | None
    first: int
    last: int
    handles: tuple[int, ...]
    sources: tuple[Source, ...]


def prefix_of(build: Build, unit: Unit) -> str:
    """Each segment numbers its kernels from 0."""
    return f"segment{build.units.index(unit)}/" if len(build.units) > 1 else ""


class Dispatches(Rows[Dispatch]):
    def __init__(
        self, build: Build, stage: Callable[[], tuple[Graph, Page, list[Listing]]]
    ) -> None:
        """`stage` gives the stage in which launches are joined by the tensors that they pass."""
        self._build, self._stage = build, stage
        self._launches: dict[Launch, Dispatch] = {}
        names: dict[str, None] = {}
        for unit in build.units:
            for launch in unit.launches:
                kernel = prefix_of(build, unit) + launch.kernel
                names[name := unique(kernel, names)] = None
                self._launches[launch] = Dispatch(
                    len(self._launches),
                    name,
                    kernel,
                    tuple(build.graph.ops[handle] for handle in unit.handles(launch.positions)),
                    *unit.geometries.get(launch.kernel, (None, None)),
                    *launch.cost,
                )
        super().__init__(self._launches.values())

    @property
    def by_segment(self) -> list[list[Dispatch]]:
        return [[self._launches[x] for x in unit.launches] for unit in self._build.units]

    @property
    def graph(self) -> Graph:
        return self._stage()[0]

    @property
    def peak_bytes(self) -> int | None:
        """The most temporary memory that the compiler allocates at once, in any segment."""
        peaks = [unit.peak_bytes for unit in self._build.units]
        return None if None in peaks else max(filter(None, peaks), default=0)

    @functools.cached_property
    def buffers(self) -> Buffers:
        return Buffers(self._lifetimes(), self)

    def _lifetimes(self) -> Iterator[Lifetime]:
        graph, page, listings = self._stage()
        entries = {op.line: entry for entry, op in page.entries.items()}
        launched = {
            entry: self._launches[launch].index
            for unit, text in zip(self._build.units, listings, strict=True)
            for entry, launch in unit.launches_in(text).items()
        }
        homes: dict[Value, Value] = {}  # the value that began the buffer in which each lies
        touched: dict[Value, list[int]] = collections.defaultdict(list)
        makers: dict[Value, Op] = {}
        for op in graph.ops:
            if not isinstance(entry := entries[op.line], Entry):
                continue
            read = [homes.get(operand, operand) for operand in op.operands]
            for result in op.results:
                reused = _overwritten(entry, op, result)
                homes[result] = homes.get(reused, reused)
                makers.setdefault(homes[result], op)
            # A copy runs once its operands are ready.
            ready = [max(touched[x]) for x in read if touched[x]]
            times = [launched[entry]] if entry in launched else sorted(ready)[-1:]
            for home in (*read, *map(homes.__getitem__, op.results)):
                touched[home] += times
        kept = {*graph.inputs, *(homes.get(output, output) for output in graph.outputs)}
        for home, op in makers.items():
            if home not in kept and (times := touched[home]) and isinstance(op, StageOp):
                type = home.type
                is_known = isinstance(type, TensorType) and type.is_static
                size = type.numel * type.dtype.itemsize if is_known else None
                yield Lifetime(type, size, min(times), max(times), op.handles, op.sources)

    def _table(self) -> Table:
        def geometry(sizes: Size3 | None) -> str:
            return "×".join(map(str, sizes)) if sizes else UNKNOWN

        rows = [
            (
                *(
                    x.index,
                    short_name(x.kernel),
                    few(op.name.split(".")[1] for op in x.ops if "." in op.name),
                ),
                *(where(x.sources), f"{geometry(x.workgroups)} of {geometry(x.workgroup_size)}"),
                *(amount(x.flops), amount(x.bytes, "B")),
            )
            for x in self
        ]
        flops, moved = cost.total(x.flops for x in self), cost.total(x.bytes for x in self)
        return Table(
            f"{plural(len(self), 'dispatch')} of {plural(len({x.kernel for x in self}), 'kernel')}",
            (">#", "kernel", "ops", "from", ">workgroups", ">FLOPs", ">bytes"),
            rows,
            [
                f"In all {amount(flops, 'FLOP')} and {amount(moved, 'B')}. Temporary memory peaks "
                f"at {amount(self.peak_bytes, 'B')}; see .buffers."
            ],
        )


def _overwritten(entry: Entry, op: Op, result: Value) -> Value:
    """The operand in whose buffer the result lies, or the result itself."""
    attributes, operands = entry.operation.attributes, op.operands
    if entry.name in ("flow.tensor.reshape", "flow.tensor.bitcast", "flow.tensor.update"):
        is_target = len(operands) > 1 or entry.name != "flow.tensor.update"
        return operands[0] if operands and is_target else result
    tied = attributes["tied_operands"] if "tied_operands" in attributes else ()  # noqa: SIM401
    is_tied = len(tied) == len(op.results) and tied[op.results.index(result)].value >= 0
    alike = [operand for operand in operands if operand.type == result.type]
    return alike[-1] if is_tied and alike else result


class Buffers(Rows[Lifetime]):
    """Sizes are those of the tensors. The compiler may pad them, and places them in one slab."""

    def __init__(self, lifetimes: Iterator[Lifetime], dispatches: Dispatches) -> None:
        super().__init__(sorted(lifetimes, key=lambda x: (x.first, x.last)))
        self._dispatches = dispatches

    @property
    def live_bytes(self) -> list[int | None]:
        """During each dispatch."""
        moments = range(len(self._dispatches))
        return [cost.total(x.bytes for x in self if x.first <= now <= x.last) for now in moments]

    def _table(self) -> Table:
        live = self.live_bytes
        most = None if None in live else max(filter(None, live), default=0)
        return Table(
            plural(len(self), "temporary buffer"),
            ("type", ">bytes", ">first dispatch", ">last", "written by"),
            [(x.type, amount(x.bytes, "B"), x.first, x.last, where(x.sources)) for x in self],
            [
                f"At most {amount(most, 'B')} is live at once. "
                f"The compiler allocates {amount(self._dispatches.peak_bytes, 'B')}."
            ],
        )

    def _repr_html_(self) -> str:
        bars = [(x.first, x.last, x.bytes, f"{x.type} from {where(x.sources)}") for x in self]
        sized = [(first, last, size, label) for first, last, size, label in bars if size]
        return super()._repr_html_() + (plots.lifetimes(sized)._repr_svg_() if sized else "")
