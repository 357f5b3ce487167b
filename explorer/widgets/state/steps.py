"""Follows the steps of the lazy device or of torch.compile, and keeps their inputs."""

from __future__ import annotations

import collections
import copy
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from IPython import get_ipython

from explorer.api.computation import Computation
from explorer.errors import ExplorerError
from explorer.steps import log
from explorer.widgets.state.inputs import Inputs

_PAUSE_SECONDS = 0.25  # a loop can make thousands of steps a second
_ROWS_KEPT = 200
_STEPS_KEPT = 100  # with their inputs
_GRAPHS_KEPT = 16  # without their inputs, each for the first step of a row
_CUTS = {
    "mark_step": "Cut by mark_step",
    "read": "Cut by reading a value",
    "op-by-op": "Run op by op",
    "graph break": "Cut by a graph break",
    "return": "Ends",
    "backward": "The backward pass of the graph that ends",
}


class KeptStep(NamedTuple):
    number: int
    computation: Computation  # its state is the step's own data, or meta tensors
    inputs: Inputs | None  # None if the data was not kept

    @classmethod
    def with_data(cls, number: int, step: log.StepRecord, computation: Computation) -> KeptStep:
        if not step.inputs:  # a lazy step's recording holds all of its inputs
            return cls(number, computation, Inputs())
        count = len(computation.recording.signature.types)
        arguments, weights = step.inputs[:count], step.inputs[count:]
        return cls(number, _with_state(computation, weights), Inputs(arguments))

    @classmethod
    def without_data(cls, number: int, computation: Computation) -> KeptStep:
        recording = computation.recording
        types = (x.type.resolved(recording.examples) for x in recording.state)
        empty = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in types]
        return cls(number, _with_state(computation, empty), None)


def _with_state(computation: Computation, data: Sequence[Any]) -> Computation:
    """Returns the computation with other weights. The two share their names."""
    recording, other = computation.recording, copy.copy(computation)
    other.recording = replace(recording, state=dict(zip(recording.state, data, strict=True)))
    return other


class _Budget:
    """Counts the bytes that the kept steps hold. A buffer that steps share counts once."""

    def __init__(self) -> None:
        self._buffers: dict[int, dict[int, int]] = {}  # the bytes of each, by step and by id
        self._sizes: dict[int, int] = {}  # by step
        self._holders: collections.Counter[int] = collections.Counter()
        self._total = 0

    def add(self, number: int, step: log.StepRecord, computation: Computation) -> None:
        recording = computation.recording
        data = zip(recording.graph.inputs, step.inputs or recording.state.values(), strict=True)
        own = self._buffers[number] = {
            id(x): (x.numel() if step.inputs else value.type.numel) * x.dtype.itemsize
            for value, x in data
        }
        self._sizes[number] = sum(own.values())
        self._total += sum(size for key, size in own.items() if key not in self._holders)
        self._holders.update(own.keys())

    def remove(self, number: int) -> None:
        del self._sizes[number]
        for key, size in self._buffers.pop(number).items():
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key]
                self._total -= size

    @property
    def is_exceeded(self) -> bool:
        """The largest step is free, so that a model of any size has one step to show."""
        return self._total - max(self._sizes.values(), default=0) > log.input_budget()


@dataclass(eq=False)
class _Row:
    """A step with a new graph, or the cache hits on one graph between two such steps."""

    first: log.StepRecord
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
    def __init__(self, on_change: Callable[[], None], counts_from_one: bool) -> None:
        """`on_change` is called from another thread, so that drawing does not hold up the loop."""
        self._on_change, self._counts_from_one = on_change, counts_from_one
        self._rows: list[_Row] = []
        self._open_rows: dict[int, _Row] = {}  # that a cache hit joins, by the id of its executable
        self._with_data: dict[int, tuple[_Row, KeptStep]] = {}  # by number, oldest first
        self._without_data: dict[int, tuple[_Row, KeptStep]] = {}
        self._budget = _Budget()
        self._number = self._first_of_cell = 0  # of the latest step, and of its cell's first
        self._shown: tuple[_Row, KeptStep] | None = None
        self._is_following, self._has_news = True, False
        self._counts = {"compiled": 0, "cache hit": 0, "host": 0}
        self._timer: threading.Timer | None = None
        self._lock = threading.Lock()

    def start(self) -> None:
        log.observers.append(self.add)
        if shell := get_ipython():
            shell.events.register("post_execute", self._after_cell)

    def stop(self) -> None:
        if self.add in log.observers:
            log.observers.remove(self.add)
            shell = get_ipython()
            if shell and self._after_cell in shell.events.callbacks["post_execute"]:
                shell.events.unregister("post_execute", self._after_cell)
        if timer := self._timer:
            timer.cancel()

    def add(self, step: log.StepRecord) -> None:
        computation = step.computation
        with self._lock:
            # The lazy device and torch.compile count separately, and a number must be unique.
            self._number = max(self._number + 1, 0 if self._counts_from_one else step.number)
            row = self._row_for(step, id(computation and computation.ran_as))
            if computation:
                self._keep(row, step, computation)
            if not self._has_news:
                self._has_news, self._first_of_cell = True, self._number
            if self._timer is None:
                self._timer = threading.Timer(_PAUSE_SECONDS, self._report)
                self._timer.daemon = True
                self._timer.start()

    def _row_for(self, step: log.StepRecord, graph: int) -> _Row:
        is_new = step.outcome == "compiled" or bool(step.changes)
        if is_new:
            self._open_rows.clear()
        if (row := self._open_rows.get(graph)) is None:
            row = _Row(replace(step, number=self._number, inputs=None), self._number)
            self._rows = [*self._rows[1 - _ROWS_KEPT :], row]
        if not is_new:
            self._open_rows[graph] = row
        row.last, row.count = self._number, row.count + 1
        row.seconds += step.seconds
        self._counts[step.outcome] += 1
        return row

    def _keep(self, row: _Row, step: log.StepRecord, computation: Computation) -> None:
        number = self._number
        is_new_graph = row.count == 1 and not self._steps_of(computation)
        if row.count == 1:
            self._without_data[number] = row, KeptStep.without_data(number, computation)
            if len(self._without_data) > _GRAPHS_KEPT:
                del self._without_data[next(iter(self._without_data))]
        if step.inputs is not None:
            self._with_data[number] = row, KeptStep.with_data(number, step, computation)
            self._budget.add(number, step, computation)
            while len(self._with_data) > _STEPS_KEPT or self._budget.is_exceeded:
                self._budget.remove(oldest := next(iter(self._with_data)))
                del self._with_data[oldest]
        if is_new_graph and self._is_following:
            self._shown = self._kept[number]

    @property
    def _kept(self) -> dict[int, tuple[_Row, KeptStep]]:
        """The steps that can be shown, in order."""
        return dict(sorted((self._without_data | self._with_data).items()))

    def _steps_of(self, computation: Computation) -> list[tuple[_Row, KeptStep]]:
        return [x for x in self._kept.values() if x[1].computation.ran_as is computation.ran_as]

    def _after_cell(self) -> None:
        """While a loop runs, only a new graph is drawn. Now the view moves to its latest step.
        This is not left to the timer, since Colab drops what is sent after a cell has ended."""
        if self._has_news:
            self._has_news = False
            if timer := self._timer:
                timer.cancel()
            if self._is_following:
                self.follow()
            self._report()

    def _report(self) -> None:
        self._timer = None
        self._on_change()

    def follow(self) -> None:
        """Shows the last cell's latest step of its main graph, and from now on each new graph. A
        main graph has at least half as many ops as the largest, unlike that of `loss.item()`."""
        with self._lock:
            recent = [x for number, x in self._kept.items() if number >= self._first_of_cell]
            most = max((row.first.ops for row, _ in recent), default=0)
            self._shown = next((x for x in recent[::-1] if 2 * x[0].first.ops >= most), self._shown)
            self._is_following = True

    def choose(self, number: int) -> None:
        with self._lock:
            if number not in (kept := self._kept):
                raise ExplorerError(
                    f"Step {number} was not kept. Only the latest {_STEPS_KEPT} steps are, and the "
                    f"first step of the latest {_GRAPHS_KEPT} rows."
                )
            self._shown, self._is_following = kept[number], False

    def current(self) -> tuple[KeptStep | None, dict[str, Any]]:
        """Returns the step to show, and the contents of the Steps view."""
        with self._lock:
            row, step = self._shown or (None, None)
            numbers = collections.defaultdict(list)
            for number, (own, _) in self._kept.items():
                numbers[own].append(number)
            return step, {
                "rows": [{**x.describe(), "kept": numbers[x]} for x in self._rows],
                "counts": dict(self._counts),
                "shownRow": row and row.first.number,
                "shown": step and step.number,
                "isFollowing": self._is_following,
            }
