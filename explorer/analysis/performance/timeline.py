"""One call's kernels on a time axis, and the Trace Event JSON that Perfetto opens."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from explorer.analysis.ir.stage_text import short_name
from explorer.analysis.performance.rows import Row
from explorer.analysis.tables import op_names

_MODULES, _HOST, _FIRST_KERNELS = 1, 2, 3  # tracks


class TimedRow(NamedTuple):
    row: Row
    start: float  # seconds into the call
    seconds: float

    @property
    def end(self) -> float:
        return self.start + self.seconds


def trace_events(title: str, spans: Sequence[TimedRow]) -> str:
    """Kernels that overlap go on further tracks, since the slices of one track must nest."""
    spans = sorted(spans, key=lambda span: span.start)
    events, ends = list(_module_slices(spans)), list[float]()
    tracks = {_MODULES: "Modules"}
    for span in spans:
        row, track = span.row, _HOST
        if row.dispatch:
            lane = next((n for n, end in enumerate(ends) if end <= span.start), len(ends))
            ends[lane : lane + 1], track = [span.end], _FIRST_KERNELS + lane
        tracks[track] = "Kernels" if row.dispatch else "Host"
        facts = {
            "kernel": short_name(row.name),
            "ops": op_names(row.ops, 99),
            "module": row.module,
            "line": row.source.place,
            "flops": row.flops,
            "bytes": row.bytes,
        }
        name = (row.dispatch and row.op_name) or row.name
        events.append(_slice(name, track, span.start, span.end) | {"args": facts})
    names = [("process_name", 0, title), *(("thread_name", *x) for x in tracks.items())]
    metadata = [
        {"ph": "M", "name": x, "pid": 1, "tid": n, "args": {"name": y}} for x, n, y in names
    ]
    return json.dumps({"traceEvents": metadata + events, "displayTimeUnit": "ns"})


def _module_slices(spans: Sequence[TimedRow], depth: int = 0) -> Iterator[dict[str, Any]]:
    """Yields a slice for each run of kernels in one module, and inside it those of its children."""
    if not depth:  # without overlaps
        starts = [*(span.start for span in spans[1:]), float("inf")]
        pairs = zip(spans, starts, strict=False)
        spans = [x._replace(seconds=min(x.end, later) - x.start) for x, later in pairs]
    for scopes, group in itertools.groupby(spans, lambda x: x.row.source.scopes[depth : depth + 1]):
        if scopes and (run := list(group)):
            name = f"{scopes[0].path} ({scopes[0].kind})" if scopes[0].path else scopes[0].kind
            yield _slice(name, _MODULES, run[0].start, run[-1].end)
            yield from _module_slices(run, depth + 1)


def _slice(name: str, track: int, start: float, end: float) -> dict[str, Any]:
    """Returns a trace event, in microseconds. Rounding both ends keeps nested slices nested."""
    first, last = round(start * 1e9), round(end * 1e9)
    times = {"ts": first / 1000, "dur": (last - first) / 1000}
    return {"ph": "X", "name": name, "pid": 1, "tid": track, **times}
