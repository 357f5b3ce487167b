"""The latest executions: what cut each graph, and why a graph was new."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from explorer.analysis.tables import Rows, Table, amount, plural
from explorer.api.computation import Computation
from explorer.execution.plan import Plan
from explorer.graph import Source
from explorer.graph.names import few
from explorer.settings import limit

_STEPS_KEPT = 200

# Each is called with every new record, on the thread that ran the step.
observers: list[Callable[[StepRecord], None]] = []


def input_budget() -> float:
    """Returns how many bytes of the steps' inputs an observer may keep."""
    return limit("EXPLORER_STEP_MEGABYTES") * 2**20


def copies_for_observers(inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...] | None:
    """Returns copies of a step's inputs, or None if they are over the budget."""
    if sum(x.nbytes for x in inputs) > input_budget():
        return None
    return tuple(x.clone() for x in inputs)


class Cut(NamedTuple):
    """What made a graph end, and where."""

    kind: str
    source: Source
    reason: str = ""


@dataclass(frozen=True)
class StepRecord:
    number: int  # from 1
    outcome: str  # "compiled", "cache hit", or "host" if no op was for the device
    changes: tuple[str, ...]  # since the last graph; none if this one has run before
    cut: str  # "mark_step", "read" or "op-by-op"; for Dynamo "graph break", "return" or "backward"
    source: Source  # the line that forced the cut
    seconds: float
    ops: int
    _computation: Callable[[], Computation | None] = field(repr=False, compare=False)
    reason: str = ""  # for a graph break
    # The graph's inputs, for observers only. Empty if the computation holds them, None if lost.
    inputs: tuple[torch.Tensor, ...] | None = field(default=(), repr=False, compare=False)

    @property
    def computation(self) -> Computation | None:
        """The step's graph, or None. A lazy step's holds its weights, so it is only weakly kept."""
        return self._computation()

    def __str__(self) -> str:
        head = f"step {self.number}: {self.outcome}, cut by {self.cut} at {self.source.place}"
        return "\n  ".join(filter(None, [head, self.reason, *self.changes]))


class History(Rows[StepRecord]):
    def table(self) -> Table:
        runs: list[list[StepRecord]] = []
        for step in self:  # a stretch of cache hits is one row
            is_quiet = step.outcome != "compiled" and not step.changes
            last = runs[-1][-1] if runs else None
            if is_quiet and last and (last.outcome, last.changes) == (step.outcome, ()):
                runs[-1].append(step)
            else:
                runs.append([step])
        rows = [
            (
                "–".join(dict.fromkeys(str(step.number) for step in (run[0], run[-1]))),
                run[0].outcome,
                amount(sum(step.seconds for step in run) / len(run), "s"),
                few((f"{step.cut} at {step.source.place}" for step in run), 2),
                "; ".join(filter(None, [*run[0].changes, run[0].reason])),
            )
            for run in runs
        ]
        compiles = sum(step.outcome == "compiled" for step in self)
        title = f"{plural(len(self), 'step')}, {plural(compiles, 'compile')}"
        return Table(title, (">step", "outcome", ">each", "cut by", "what changed"), rows)


class Log:
    def __init__(self, keeps_new_graphs: bool = False) -> None:
        """With `keeps_new_graphs`, each graph's first step is kept longer than cache hits are."""
        self._latest: collections.deque[StepRecord] = collections.deque(maxlen=_STEPS_KEPT)
        self._new = collections.deque(self._latest, maxlen=_STEPS_KEPT * keeps_new_graphs)
        self._numbers = itertools.count(1)

    def history(self) -> History:
        steps = {step.number: step for step in (*self._new, *self._latest)}
        return History(steps[number] for number in sorted(steps))

    def add(
        self,
        computation: Callable[[], Computation | None],
        plan: Plan,
        compiled: bool,
        changes: Iterable[str],
        cut: Cut,
        seconds: float,
        inputs: tuple[torch.Tensor, ...] | None = (),
    ) -> None:
        """Adds a step. `computation` is a weak reference, since a lazy step's holds weights."""
        outcome = "compiled" if compiled else "cache hit" if plan.compiled else "host"
        facts = outcome, tuple(changes), cut.kind, cut.source, seconds, len(plan.graph.ops)
        step = StepRecord(next(self._numbers), *facts, computation, cut.reason, inputs)
        self._latest.append(record := replace(step, inputs=None) if inputs else step)
        if step.changes:
            self._new.append(record)
        for observer in list(observers):
            observer(step)
