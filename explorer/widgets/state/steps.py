"""Follows the steps of the lazy device, or the graphs of torch.compile, while a loop runs."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from IPython import get_ipython

from explorer.api.computation import Computation
from explorer.errors import ExplorerError
from explorer.steps import log

_PAUSE_SECONDS = 0.25  # a loop can make thousands of steps a second
_ROWS_KEPT = 200
_GRAPHS_KEPT = 8  # each holds one step's weights
_CUTS = {
    "mark_step": "Cut by mark_step",
    "read": "Cut by reading a value",
    "op-by-op": "Run op by op",
    "graph break": "Cut by a graph break",
    "return": "Ends",
    "backward": "The backward pass of the graph that ends",
}


@dataclass
class _Row:
    """A new graph, or the cache hits on one graph between two new ones."""

    first: log.StepRecord
    graph: int
    last: int
    count: int = 0
    seconds: float = 0.0

    def describe(self) -> dict[str, Any]:
        step = self.first
        place = f" at {step.source.place}" if step.source.stack else ""
        return {
            "first": step.number,
            "last": self.last,
            "count": self.count,
            "outcome": step.outcome,
            "ops": step.ops,
            "seconds": self.seconds / self.count,
            "reason": "\n".join(filter(None, (*step.changes, step.reason))),
            "cause": _CUTS[step.cut] + place,
            "code": step.source.code,
        }


class StepFollower:
    def __init__(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called from another thread, so that drawing does not hold up the loop."""
        self._on_change = on_change
        self._rows: list[_Row] = []
        self._open_rows: dict[int, _Row] = {}
        self._graphs: dict[int, Computation] = {}  # the latest step of each, least recent first
        self._newest: _Row | None = None
        self._chosen: _Row | None = None
        self._counts = {"compiled": 0, "cache hit": 0, "host": 0}
        self._timer: threading.Timer | None = None
        self._lock = threading.Lock()

    def start(self) -> None:
        log.observers.append(self.add)
        if shell := get_ipython():
            shell.events.register("post_execute", self._flush)

    def stop(self) -> None:
        if self.add in log.observers:
            log.observers.remove(self.add)
            if (shell := get_ipython()) and self._flush in shell.events.callbacks["post_execute"]:
                shell.events.unregister("post_execute", self._flush)
        if timer := self._timer:
            timer.cancel()

    def add(self, step: log.StepRecord) -> None:
        computation = step.computation
        graph = id(computation.ran_as) if computation else 0
        with self._lock:
            is_new = step.outcome == "compiled" or bool(step.changes)
            if is_new:
                self._open_rows.clear()
            row = self._open_rows.get(graph)
            if row is None:
                row = _Row(step, graph, step.number)
                self._rows = [*self._rows[1 - _ROWS_KEPT :], row]
            if not is_new:
                self._open_rows[graph] = row
            row.last, row.count = step.number, row.count + 1
            row.seconds += step.seconds
            self._counts[step.outcome] += 1
            if computation:
                if self._graphs.pop(graph, None) is None:
                    self._newest = row
                self._graphs[graph] = computation
                if len(self._graphs) > _GRAPHS_KEPT:
                    self._open_rows.pop(oldest := next(iter(self._graphs)), None)
                    del self._graphs[oldest]
            if self._timer is None:
                self._timer = threading.Timer(_PAUSE_SECONDS, self._report)
                self._timer.daemon = True
                self._timer.start()

    def _flush(self) -> None:
        """Colab would drop what the timer sends once the cell has ended."""
        if timer := self._timer:
            timer.cancel()
            self._report()

    def _report(self) -> None:
        self._timer = None
        self._on_change()

    def choose(self, number: int | None) -> None:
        """Stays on the row that starts with step `number`; with None, follows each new graph."""
        row = next((row for row in self._rows if row.first.number == number), None)
        if number is not None and (row is None or row.graph not in self._graphs):
            raise ExplorerError(
                f"The graph of step {number} is gone: only the last {_GRAPHS_KEPT} are kept."
            )
        self._chosen = row

    def choose_largest(self) -> None:
        kept = [row for row in self._rows if row.graph in self._graphs]
        self._chosen = max(reversed(kept), key=lambda row: row.first.ops, default=None)

    def current(self) -> tuple[Computation | None, dict[str, Any]]:
        """The computation to show, and the table."""
        with self._lock:
            row = self._chosen or self._newest
            table = {
                "rows": [each.describe() for each in self._rows],
                "counts": dict(self._counts),
                "shown": row and row.first.number,
                "isFollowing": self._chosen is None,
            }
            return self._graphs.get(row.graph) if row else None, table
