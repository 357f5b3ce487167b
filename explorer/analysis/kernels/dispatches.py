"""A program's kernel launches: what was fused into each, its cost, and the buffers between them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from explorer.analysis.ir.dataflow import short_name
from explorer.analysis.ir.segment_ir import Build, Launch, Size3
from explorer.analysis.ir.stage_text import Page
from explorer.analysis.kernels import cost
from explorer.analysis.kernels.buffers import Buffers, lifetimes
from explorer.analysis.tables import UNKNOWN, Rows, Table, amount, op_names, plural, where
from explorer.compiler.listing import Listing
from explorer.graph import Graph, Op, Source
from explorer.graph.names import few, unique


class MadeOfOps:
    ops: tuple[Op, ...]

    @property
    def handles(self) -> tuple[int, ...]:
        return tuple(op.handle for op in self.ops)

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(dict.fromkeys(source for op in self.ops for source in op.sources))


@dataclass(frozen=True, eq=False)
class Dispatch(MadeOfOps):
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
    def modules(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(source.module for source in self.sources))

    def __repr__(self) -> str:
        return f"<Dispatch {self.name}: {few(op.name for op in self.ops)} in {where(self.sources)}>"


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
                kernel = build.prefix_of(unit) + launch.kernel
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
    def _by_segment(self) -> list[list[Dispatch]]:
        return [[self._launches[x] for x in unit.launches] for unit in self._build.units]

    @property
    def graph(self) -> Graph:
        return self._stage()[0]

    @property
    def peak_bytes(self) -> int | None:
        """The most temporary memory that the compiler allocates at once, in any segment."""
        return cost.most(unit.peak_bytes for unit in self._build.units)

    @functools.cached_property
    def buffers(self) -> Buffers:
        graph, page, listings = self._stage()
        launched = {
            entry: self._launches[launch].index
            for unit, text in zip(self._build.units, listings, strict=True)
            for entry, launch in unit.launches_in(text).items()
        }
        return Buffers(lifetimes(graph, page, launched), len(self), self.peak_bytes)

    def _table(self) -> Table:
        def geometry(sizes: Size3 | None) -> str:
            return "×".join(map(str, sizes)) if sizes else UNKNOWN

        rows = [
            (
                x.index,
                short_name(x.kernel),
                op_names(x.ops),
                where(x.sources),
                f"{geometry(x.workgroups)} of {geometry(x.workgroup_size)}",
                amount(x.flops),
                amount(x.bytes, "B"),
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
