"""Runs the threads of a batch of workgroups in lockstep, with a mask for those that take part.

A value is an array with the tile's axes and then one for the threads, whose size is 1 if they all
agree. No order of the threads can hide a race, which is found from who accessed what between which
barriers.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy

from explorer.errors import OutOfRangeError
from explorer.language import ir
from explorer.language.ir import Access, KernelBlock, KernelIr, KernelOp, KernelValue
from explorer.language.simulator import arithmetic, stamps
from explorer.language.simulator.arithmetic import Array
from explorer.language.simulator.findings import KernelProblem, Kind, LaunchShape, Stack, WorkCounts
from explorer.language.simulator.memory import AccessSite, SimulatedMemory

WORK_LIMIT = 3 * 10**10  # elements computed, in all threads together
MAX_ITERATIONS = 50_000  # of a while loop
_OP_WORK, _ACCESS_WORK = 3000, 8  # the least that an op counts, and what an access counts over it
_BATCH_THREADS, _BATCH_TILE, _BATCH_MEMORY = 2**14, 2**19, 2**21  # so that arrays stay in cache

Tracked = tuple[Array, Array | None]  # a value, and the origins of any garbage in it


class _LimitReached(Exception):
    """The simulation has reached a limit."""


class Machine:
    def __init__(self, kernel: KernelIr, memory: SimulatedMemory, work_limit: float) -> None:
        self.kernel, self.memory, self.launch = kernel, memory, memory.launch
        self.work, self.work_limit = 0, work_limit
        self.is_complete = True  # whether every thread has run to its end
        self._flops, self._barriers = collections.Counter[KernelOp](), collections.Counter[Stack]()
        self._values: dict[KernelValue, Array] = {}
        self._origins: dict[KernelValue, Array] = {}
        self._loops: list[KernelOp] = []

    def run(self, groups: range) -> None:
        kernel, threads = self.kernel, self.launch.threads
        tile = max((x.size for op in kernel.body.walk() for x in op.results), default=1)
        scratch = sum(
            (x.static_length or 0) * (threads if x.space == "local" else 1)
            for x in kernel.buffers_in("shared", "local")
        )
        limits = _BATCH_THREADS // threads, _BATCH_TILE // (threads * tile)
        size = max(min(*limits, _BATCH_MEMORY // max(scratch, 1)), 1)
        try:
            with numpy.errstate(all="ignore"):
                for first in range(0, len(groups), size):
                    self._run_batch(numpy.array(groups[first : first + size]))
        except _LimitReached:
            self.is_complete = False

    def counts_by_stack(self) -> Iterable[tuple[Stack, WorkCounts]]:
        yield from ((site.stack, site.counts) for site in self.memory.sites)
        for op, threads in self._flops.items():
            yield op.stack, WorkCounts(flops=threads * arithmetic.flops_of(op))
        yield from ((stack, WorkCounts(barriers=n)) for stack, n in self._barriers.items())

    def _run_batch(self, groups: Array) -> None:
        threads = self.launch.threads
        self._group, self._thread = groups.repeat(threads), numpy.tile(range(threads), len(groups))
        self._who = stamps.stamp(self._group, 0, self._thread)
        self._alive = numpy.ones(len(self._who), bool)  # a thread ends at its first failed check
        self._activate(self._alive)
        self.memory.start_batch(len(groups))
        self._block(self.kernel.launch, keeps_values=True)
        self._block(self.kernel.body)

    def _activate(self, threads: Array) -> None:
        self._active = threads & self._alive
        self._count = int(numpy.count_nonzero(self._active))

    def _end(self, threads: Array) -> None:
        self._alive, self.is_complete = self._alive & ~threads, False
        self._activate(self._active)

    def _report(self, kind: Kind, op: KernelOp, threads: Array, before: str, after: str) -> None:
        if (kind, op.stack) not in self.memory.problems:
            found, named = self.launch.first_group_of(self._who[threads])
            problem = KernelProblem(kind, f"{before}{named}{after}", op.stack, found)
            self.memory.problems[kind, op.stack] = problem

    # Values

    def _get(self, value: KernelValue) -> Array:
        return self._values[value] if value.constant is None else value.constant[..., None]

    def _tracked(self, values: Iterable[KernelValue]) -> list[Tracked]:
        return [(self._get(x), self._origins.get(x)) for x in values]

    def _set(self, value: KernelValue, array: Array, origins: Array | None = None) -> None:
        self._values[value] = array
        if origins is not None and origins.any():
            self._origins[value] = origins
        elif self._origins:
            self._origins.pop(value, None)

    def _bind(self, values: Sequence[KernelValue], tracked: Sequence[Tracked]) -> None:
        for value, each in zip(values, tracked, strict=True):
            self._set(value, *each)

    def _require_sound(self, op: KernelOp, use: str, *origins: Array | None) -> None:
        for each in origins:
            if each is not None:
                self.memory.report_garbage(each * self._active, op.stack, use)

    # Ops

    def _block(self, block: KernelBlock, keeps_values: bool = False) -> list[Tracked]:
        for op, unneeded in zip(block.ops, _last_uses(block), strict=True):
            self.work += _OP_WORK
            getattr(self, f"_{op.name}", self._compute)(op)
            for value in () if keeps_values else unneeded:
                del self._values[value]
                self._origins.pop(value, None)
        if self.work > self.work_limit and self._count:
            self._stop_at_limit(self._loops[-1] if self._loops else block.ops[-1])
        return self._tracked(block.yields)

    def _stop_at_limit(self, op: KernelOp) -> None:
        after = (
            f" on this line, the work passes the limit of {self.work_limit:,.0f}. If the kernel "
            "does end, simulate smaller inputs or pass a larger work_limit=."
        )
        self._report("limit", op, self._active, "with ", after)
        raise _LimitReached

    def _compute(self, op: KernelOp) -> None:
        operands, origins = [self._get(x) for x in op.operands], None
        if self._origins and any(x in self._origins for x in op.operands):
            origins = arithmetic.origin_of(op, operands, [*map(self._origins.get, op.operands)])
        self._set(op.results[0], result := arithmetic.evaluate(op, operands), origins)
        self._flops[op] += self._count
        self.work += result.size

    def _workgroup_id(self, op: KernelOp) -> None:
        ids = numpy.unravel_index(self._group, self.launch.grid, order="F")[op.attributes["axis"]]
        self._set(op.results[0], ids[:1] if (ids == ids[0]).all() else ids)

    def _thread_id(self, op: KernelOp) -> None:
        ids = numpy.unravel_index(self._thread, self.launch.workgroup, order="F")
        self._set(op.results[0], ids[op.attributes["axis"]])

    def _prefetch(self, op: KernelOp) -> None:
        pass

    def _check(self, op: KernelOp) -> None:
        holds, *details = map(self._get, op.operands)
        if holds.all() or not (failed := self._active & ~holds).any():
            return
        self._require_sound(op, "fails a check", self._origins.get(op.operands[0]))
        error, message = op.attributes["fault"]
        first = failed.argmax()
        message = message.format(*(x.flat[first % x.size] for x in details)).rstrip(".")
        kind: Kind = "out of bounds" if error is OutOfRangeError else "invalid value"
        thread = self.launch.thread_of(self._who[first])
        others = failed[self._group == self._group[first]].sum() > 1
        before = f"{message}, in " + f"thread {thread.thread}. The line fails in " * int(others)
        self._report(kind, op, failed, before, ".")
        self._end(failed)

    def _barrier(self, op: KernelOp) -> None:
        here, alive = (x.reshape(-1, self.launch.threads) for x in (self._active, self._alive))
        reached = here.any(1)
        if (is_split := reached & (here != alive).any(1)).any():
            group = is_split.argmax()
            absent = self.launch.listed(numpy.flatnonzero(alive[group] & ~here[group]))
            split = is_split.repeat(self.launch.threads)
            after = f", but not by {absent}. All threads of a workgroup must reach each barrier."
            self._report("divergent barrier", op, split & here.ravel(), "it is reached by ", after)
            self._end(split)
        self._barriers[op.stack] += int(reached.sum())
        epochs = stamps.epoch_of(self._who) + self._active
        self._who = stamps.with_epoch(self._who, epochs)

    # SimulatedMemory

    def _elements(self, op: KernelOp, access: Access, shape: Sequence[int]) -> tuple[Array, Array]:
        """Returns the address of each element, and whether it is inside the tensor's edges."""
        if self._origins:
            self._require_sound(op, "is an index", *map(self._origins.get, op.operands[1:]))
        offsets, mask = numpy.zeros(1, "i8"), numpy.ones(1, bool)
        for axis, extent in enumerate(shape):
            steps = numpy.arange(extent).reshape(-1, *[1] * (len(shape) - axis))
            offsets = offsets + steps * self._get(access.strides[axis])
            low, high = self._get(access.lows[axis]), self._get(access.highs[axis])
            if low.any() or high.min() < extent:
                mask = mask & (steps >= low) & (steps < high)
        addresses = offsets + self._get(access.address) if shape else self._get(access.address)
        self.work += _ACCESS_WORK * (_OP_WORK + addresses.size)
        return addresses, mask

    def _admitted(self, site: AccessSite, access: Access, addresses: Array, mask: Array) -> Array:
        """Returns the elements that are accessed, and notes how the threads' addresses lie."""
        if (
            failed := self.memory.outside(site, addresses, mask & self._active, self._who)
        ) is not None:
            self._end(failed)
        mask = mask & self._active
        if site.storage.is_global and self.launch.threads > 1 and addresses.shape[-1] > 1:
            starts, active = (x.reshape(-1, len(self._who)) for x in (addresses, mask))
            is_contiguous = access.strides and access.strides[-1].bounds == (1, 1)
            width = addresses.shape[-2] if is_contiguous else 1
            itemsize = site.storage.dtype.itemsize
            site.coalescing.add(self.launch, starts[0], active[0], width, itemsize)
        return mask

    def _load(self, op: KernelOp) -> None:
        access, (result,) = Access.of(op), op.results
        addresses, inside = self._elements(op, access, result.shape)
        sources = [("buffer", addresses, inside)]
        if access.choice:
            is_own, own, other = map(self._get, access.choice)
            sources = [
                ("buffer", addresses + own, inside & is_own),
                ("otherwise", addresses + other, inside & ~is_own),
            ]
        (loaded,) = self._tracked([access.value])
        for key, at, mask in sources:
            site = self.memory.site(op.stack, op.attributes[key], is_write=False)
            found = self.memory.read(site, at, self._admitted(site, access, at, mask), self._who)
            (loaded,) = _merged(mask, [found], [loaded])
        data, origins = loaded
        self._set(
            result, _as_tile(data, result), None if origins is None else _as_tile(origins, result)
        )

    def _store(self, op: KernelOp) -> None:
        access = Access.of(op)
        addresses, mask = self._elements(op, access, access.value.shape)
        site = self.memory.site(op.stack, op.attributes["buffer"], is_write=True)
        mask = self._admitted(site, access, addresses, mask)
        self.memory.write(site, addresses, mask, self._who, *self._tracked([access.value])[0])

    # Control flow

    def _if(self, op: KernelOp) -> None:
        outer, ((condition, origins),) = self._active, self._tracked(op.operands)
        self._require_sound(op, "decides a branch", origins)
        arms = []
        for block, taken in zip(op.blocks, (condition, ~condition), strict=True):
            if block.ops or block.yields:
                self._activate(outer & taken)
                if self._count:
                    arms.append(self._block(block))
        self._activate(outer)
        if len(arms) == 2:
            arms = [_merged(condition, *arms)]
        unreached = [
            (numpy.zeros((*x.shape, 1), ir.NUMPY_DTYPES[x.dtype]), None) for x in op.results
        ]
        self._bind(op.results, arms[0] if arms else unreached)

    def _for(self, op: KernelOp) -> None:
        (start, first), (stop, last), *carried = self._tracked(op.operands)
        self._require_sound(op, "decides a loop", first, last)
        step, (block,) = op.attributes["step"], op.blocks
        counts = numpy.where(self._active, -((start - stop) // step), 0)
        most = int(counts.max())
        if "until" not in op.attributes and most * len(block.ops) * _OP_WORK > self.work_limit:
            self._stop_at_limit(op)
        self._loop(op, carried, (([(start + n * step, None)], n < counts) for n in range(most)))

    def _while(self, op: KernelOp) -> None:
        def iterations() -> Iterable[tuple[list[Tracked], Any]]:
            yield from itertools.repeat(([], True), MAX_ITERATIONS)
            after = f" after {MAX_ITERATIONS:,} iterations. It may never end."
            self._report("limit", op, self._active, "this loop is still running in ", after)
            raise _LimitReached

        self._loop(op, self._tracked(op.operands), iterations())

    def _loop(
        self, op: KernelOp, carried: list[Tracked], iterations: Iterable[tuple[list[Tracked], Any]]
    ) -> None:
        """Runs a loop. Each of `iterations` has its counter, if any, and its active threads."""
        outer, entered = self._active, self._count
        (block,), until = op.blocks, op.attributes.get("until")
        self._loops.append(op)
        for counter, continues in iterations:
            if until is not None:
                self._require_sound(op, "decides a loop", carried[until][1])
                continues = continues & ~carried[until][0]
            self._activate(self._active & continues)
            if not self._count:
                break
            running, is_everyone = self._active, self._count == entered
            self._bind(block.arguments, [*counter, *carried])
            self.work += _OP_WORK + len(running)
            yielded = self._block(block)
            carried = yielded if is_everyone else _merged(running, yielded, carried)
        self._loops.pop()
        self._activate(outer)
        self._bind(op.results, carried)


def _merged(condition: Array, first: Sequence[Tracked], second: Sequence[Tracked]) -> list[Tracked]:
    if condition.all():
        return list(first)

    def origins(a: Array | None, b: Array | None) -> Array | None:
        if a is None and b is None:
            return None
        return numpy.where(condition, 0 if a is None else a, 0 if b is None else b)

    pairs = zip(first, second, strict=True)
    return [(numpy.where(condition, a[0], b[0]), origins(a[1], b[1])) for a, b in pairs]


def _as_tile(x: Array, value: KernelValue) -> Array:
    shape = *value.shape, x.shape[-1]
    return x if x.shape == shape else numpy.broadcast_to(x, shape)


@functools.lru_cache(1024)
def _last_uses(block: KernelBlock) -> list[list[KernelValue]]:
    """Returns, for each op, the block's own values that nothing after it needs."""
    last: dict[KernelValue, int] = {}
    for n, op in enumerate(block.ops):
        nested = [op, *(x for inner in op.blocks for x in inner.walk())]
        uses = (x.operands for x in nested), (b.yields for x in nested for b in x.blocks)
        last |= {x: n for each in itertools.chain(*uses) for x in each if x in last}
        last |= dict.fromkeys(op.results, n)
    found: list[list[KernelValue]] = [[] for _ in block.ops]
    for value in last.keys() - set(block.yields):
        found[last[value]].append(value)
    return found


def launch_of(kernel: KernelIr) -> LaunchShape:
    """Returns the launch of a kernel whose sizes are all fixed."""
    return LaunchShape(tuple(x.bounds[0] for x in kernel.launch.yields), kernel.workgroup)
