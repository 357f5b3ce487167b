"""A program's kernel launches: what was fused into each, its cost, and the buffers between them."""

from __future__ import annotations

import collections
import functools
import itertools
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from explorer import files
from explorer.analysis.ir.program_ir import ProgramIr, SegmentIr
from explorer.analysis.ir.stage_ir import StageIr
from explorer.analysis.ir.stage_text import short_name
from explorer.analysis.kernels import cost, launches
from explorer.analysis.kernels.boundaries import Boundaries, Boundary
from explorer.analysis.kernels.buffers import Buffers, lifetimes
from explorer.analysis.kernels.cost import Work
from explorer.analysis.kernels.launches import Launch, Size3
from explorer.analysis.tables import UNKNOWN, Rows, Table, amount, op_names, plural, where
from explorer.compiler.toolchain import TORCH
from explorer.errors import ExplorerError
from explorer.graph import Graph, Op, Sizes, Source
from explorer.graph.names import few, unique
from explorer.graph.sizes import Resizer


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
    matmuls: tuple[Op, ...]  # those of them whose multiplying it does, and not only their bias
    workgroups: Size3 | None
    workgroup_size: Size3 | None
    flops: int | None
    matmul_flops: int | None
    bytes: int | None
    runs: int | None  # in one call; the counts above are those of all its runs
    each: Work  # of one run
    _origin: tuple[Dispatches, SegmentIr, Launch]

    @property
    def boundary(self) -> Boundary | None:
        """Why the next op is not in this kernel; None if that is not known."""
        owner, segment, launch = self._origin
        is_fused = segment.compilation.toolchain.outlines_kernels
        return owner.boundaries(segment).after(launch) if is_fused else None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes MLIR of this kernel alone. Its first lines say how IREE's tools run it."""
        _, segment, launch = self._origin
        text = segment.compilation.kernel_reproducer(launch.kernel, Path(path).name)
        files.write_atomically(path, text.encode())

    @property
    def main_op(self) -> Op | None:
        """The op with most FLOPs. Sums give it all of a fused kernel's time and traffic."""
        return cost.main_op(self.matmuls or self.ops, bool(self.matmul_flops))

    @property
    def modules(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(source.module for source in self.sources))

    def __repr__(self) -> str:
        return f"<Dispatch {self.name}: {few(op.name for op in self.ops)} in {where(self.sources)}>"


class Dispatches(Rows[Dispatch]):
    """A program's kernel launches, in the order in which they run."""

    def __init__(self, program: ProgramIr, sizes: Sizes | None = None) -> None:
        """`sizes` gives the values of dynamic sizes. Counts that depend on others are None."""
        self._program, self._sizes = program, sizes or {}
        self._launches: dict[Launch, Dispatch] = {}
        self.boundaries = functools.cache(functools.partial(Boundaries, program))
        names: dict[str, None] = {}
        for segment in program.segments:
            call, geometries = segment.call(self._sizes), launches.Geometries(segment.compilation)
            for launch in segment.launches:
                kernel, counts = program.prefix_of(segment) + launch.kernel, launch.counts(call)
                each = self._with_stated_flops(counts.each, segment, launch)
                names[name := unique(kernel, names)] = None
                self._launches[launch] = Dispatch(
                    len(self._launches),
                    name,
                    kernel,
                    tuple(program.graph.all_ops[h] for h in segment.handles(launch.positions)),
                    self._matmuls(segment, launch) if each.matmul_flops else (),
                    *geometries.of(launch.kernel, counts.workload),
                    *each.times(counts.runs),
                    counts.runs,
                    each,
                    (self, segment, launch),
                )
        self._discount_padding()
        super().__init__(self._launches.values())

    def _matmuls(self, segment: SegmentIr, launch: Launch) -> tuple[Op, ...]:
        lowered, recorded = segment.graph.all_ops, self._program.graph.all_ops
        known = (n for n in launch.positions if n < len(lowered))
        handles = segment.handles([n for n in known if not cost.is_pointwise(lowered[n])])
        return tuple(filter(cost.is_product, (recorded[handle] for handle in handles)))

    def _with_stated_flops(self, work: Work, segment: SegmentIr, launch: Launch) -> Work:
        """A kernel whose FLOPs depend on dynamic sizes states them through its op."""
        if work.flops is not None or not self._sizes:
            return work
        ops, resizer = segment.graph.all_ops, Resizer.to(self._sizes)
        stated = (cost.stated_flops(ops[n], resizer) for n in launch.positions if n < len(ops))
        flops, matmul_flops = next(filter(None, stated), work[:2])
        return Work(flops, matmul_flops, work.bytes)

    def _discount_padding(self) -> None:
        """Caps `matmul_flops` at what the recorded ops define. A kernel may also multiply padding,
        as that of a transposed convolution does, and `flops` keeps that work."""
        resizer = Resizer.to(self._sizes)
        sharing: dict[tuple[Op, ...], list[Launch]] = collections.defaultdict(list)
        for launch, dispatch in self._launches.items():
            if dispatch.matmul_flops and dispatch.matmuls:
                sharing[dispatch.matmuls].append(launch)
        for ops, group in sharing.items():
            counts = [self._launches[launch].matmul_flops or 0 for launch in group]
            defined, done = cost.total(cost.flops(resizer.op(op)) for op in ops), sum(counts)
            is_in_loop = ops[0].handle >= len(self._program.graph.ops)
            if defined and defined < done and not is_in_loop:
                ends = [defined * x // done for x in itertools.accumulate(counts, initial=0)]
                for launch, (low, high) in zip(group, itertools.pairwise(ends), strict=True):
                    self._launches[launch] = replace(
                        self._launches[launch], matmul_flops=high - low
                    )

    def at(self, sizes: Sizes) -> Dispatches:
        """Returns the same launches, counted for these values of the dynamic sizes."""
        return Dispatches(self._program, sizes) if sizes else self

    def find(self, wanted: Any) -> Dispatch:
        """Returns the dispatch with this name or index, or for None the one with most FLOPs."""
        if wanted is None and self:
            return max(self, key=lambda dispatch: dispatch.flops or 0)
        key = wanted.name if isinstance(wanted, Dispatch) else wanted
        for dispatch in self:
            places = dispatch.index, dispatch.index - len(self)
            if key in (dispatch.name, short_name(dispatch.name), *places):
                return dispatch
        raise ExplorerError(
            f"There is no dispatch {wanted!r}. Give one of program.dispatches, its name, or its "
            f"index below {len(self)}."
        )

    def by_segment(self) -> list[list[Dispatch]]:
        return [[self._launches[x] for x in part.launches] for part in self._program.segments]

    @property
    def graph(self) -> Graph:
        return self._stage.graph

    @functools.cached_property
    def _stage(self) -> StageIr:
        """The stage in which launches are joined by the tensors that they pass."""
        toolchains = (x.compilation.toolchain for x in self._program.segments)
        specs = (x for each in toolchains for x in each.stages if x.name == each.launch_stage)
        return StageIr(next(specs, TORCH), self._program)

    @functools.cached_property
    def peak_bytes(self) -> int | None:
        """The most temporary memory that the compiler allocates at once, in any segment."""
        calls = (segment.call(self._sizes) for segment in self._program.segments)
        return cost.most(launches.allocations(call).temporaries for call in calls)

    @functools.cached_property
    def buffers(self) -> Buffers:
        stage = self._stage
        launched = {
            entry: self._launches[launch].index
            for segment, text in zip(self._program.segments, stage.listings, strict=True)
            for entry, launch in segment.launches_in(text).items()
        }
        return Buffers(lifetimes(stage.graph, stage.text, launched), len(self), self.peak_bytes)

    def table(self) -> Table:
        def geometry(sizes: Size3 | None) -> str:
            return "×".join(map(str, sizes)) if sizes else UNKNOWN

        rows = [
            (
                x.index,
                short_name(x.kernel),
                op_names(ops := cost.without_views(x.ops)),
                where([source for op in ops for source in op.sources]),
                f"{geometry(x.workgroups)} of {geometry(x.workgroup_size)}"
                + ("" if x.runs == 1 else f", {UNKNOWN if x.runs is None else x.runs} times"),
                amount(x.flops),
                amount(x.bytes, "B"),
            )
            for x in self
        ]
        flops, moved = cost.total(x.flops for x in self), cost.total(x.bytes for x in self)
        inputs = () if self._sizes or self._program.opened else self._program.graph.inputs
        hint = "Sizes are dynamic. To count at given sizes, use .cost(*inputs).dispatches."
        return Table(
            f"{plural(len(self), 'dispatch')} of {plural(len({x.kernel for x in self}), 'kernel')}",
            (">#", "kernel", "ops", "from", ">workgroups", ">FLOPs", ">bytes"),
            rows,
            [
                f"In all {amount(flops, 'FLOP')} and {amount(moved, 'B')}. Temporary memory peaks "
                f"at {amount(self.peak_bytes, 'B')}; see .buffers.",
                *[hint] * any(not x.type.is_static for x in inputs),
            ],
        )
