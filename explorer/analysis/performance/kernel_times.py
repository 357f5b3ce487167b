"""Times each kernel of a compiled segment by the device's own timestamps, and the gaps between."""

from __future__ import annotations

import collections
import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from explorer.analysis.kernels.dispatches import Dispatch
from explorer.analysis.performance.rows import Row
from explorer.analysis.performance.timeline import TimedRow
from explorer.runtime.children.jit import JitModule
from explorer.runtime.children.kernel_events import KernelEvent, kernel_events


class KernelTimes(NamedTuple):
    rows: list[Row]
    spans: list[TimedRow]  # of a typical call, from the start of its first kernel
    overheads: dict[str, float]


def measure_kernels(
    module: Any, name: str, inputs: Sequence[Any], dispatches: Sequence[Dispatch], calls: int
) -> KernelTimes:
    """Times each dispatch. The first of the `calls` only warms the device up."""
    if not dispatches:
        return KernelTimes([], [], {})
    if isinstance(module, JitModule):  # it gives durations only
        nests = sorted(module.nest_seconds(name, inputs).items())
        rows = [_row(dispatches[n], seconds, None) for n, seconds in nests]
        starts = itertools.accumulate((row.seconds for row in rows), initial=0.0)
        spans = [
            TimedRow(row, start, row.seconds) for row, start in zip(rows, starts, strict=False)
        ]
        return KernelTimes(rows, spans, {})
    events = kernel_events(module.binary.code, module.device, name, inputs, calls)
    if not (count := len(events) // calls):  # every launch is in a branch that is not taken
        return KernelTimes([_row(x, 0.0, 0) for x in dispatches], [], {})
    by_call = [events[n * count : (n + 1) * count] for n in range(calls)]
    extents = [(min(x.start for x in own), max(x.end for x in own)) for own in by_call]
    launched = [list(_with_dispatches(own, dispatches)) for own in by_call[1:]]
    totals = [collections.defaultdict[Dispatch, float](float) for _ in launched]
    for total, own in zip(totals, launched, strict=True):
        for dispatch, event in own:
            total[dispatch] += event.seconds
    runs = collections.Counter(dispatch for dispatch, _ in launched[0])
    rows = [_row(x, statistics.median(y[x] for y in totals), runs[x]) for x in dispatches]
    lengths = [end - start for start, end in extents[1:]]
    typical, row_of = lengths.index(statistics.median_low(lengths)), {x.dispatch: x for x in rows}
    origin = extents[1 + typical][0]
    spans = [
        TimedRow(row_of[x], event.start - origin, event.seconds) for x, event in launched[typical]
    ]
    pauses = (later[0] - earlier[1] for earlier, later in itertools.pairwise(extents))
    overheads = {
        "between kernels": statistics.median(map(_idle_seconds, by_call[1:])),
        "runtime": max(statistics.median(pauses), 0.0),
    }
    return KernelTimes(rows, spans, overheads)


def _row(dispatch: Dispatch, seconds: float, runs: int | None) -> Row:
    """Returns a dispatch's row. `runs` is its observed launch count, which may depend on data."""
    work = dispatch if runs is None or dispatch.runs is not None else dispatch.each.times(runs)
    return Row(dispatch.name, seconds, dispatch.ops, work.flops, work.bytes, dispatch)


def _with_dispatches(
    events: Sequence[KernelEvent], dispatches: Sequence[Dispatch]
) -> Iterator[tuple[Dispatch, KernelEvent]]:
    """An event names only its kernel, so the dispatches that share one get its events in order."""
    sharing = collections.defaultdict(list)
    for dispatch in dispatches:
        sharing[dispatch.kernel.rpartition("/")[2]].append(dispatch)
    queues = {
        kernel: itertools.cycle(x for x in own for _ in range(x.runs or 1))
        for kernel, own in sharing.items()
    }
    return ((next(queues[event.kernel]), event) for event in events if event.kernel in queues)


def _idle_seconds(events: Sequence[KernelEvent]) -> float:
    """Returns the time between the first kernel and the last during which no kernel runs."""
    first, *others = sorted(events, key=lambda event: event.start)
    idle, busy_until = 0.0, first.end
    for event in others:
        idle += max(event.start - busy_until, 0.0)
        busy_until = max(busy_until, event.end)
    return idle
