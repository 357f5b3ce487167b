"""The lazy device's latest executions: what cut each graph, and why a graph was new."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from explorer.analysis.graph_diff import diff_graphs
from explorer.analysis.tables import Rows, Table, amount, plural
from explorer.api.computation import Computation
from explorer.execution.plan import Plan
from explorer.graph import Graph, Op, Source
from explorer.graph.names import few

_STEPS_KEPT = 200
_PLACES_KEPT = 16
_CHANGES_TOLD = 3

# Each is called with every new record, on the thread that ran the step.
observers: list[Callable[[StepRecord], None]] = []


@dataclass(frozen=True)
class StepRecord:
    number: int  # from 1
    outcome: str  # "compiled", "cache hit", or "host" if no op was for the device
    changes: tuple[str, ...]  # since the last graph; none if this one has run before
    cut: str  # "mark_step", "read" or "op-by-op"
    source: Source  # the line that forced the cut
    seconds: float
    ops: int
    _computation: Callable[[], Computation | None] = field(repr=False, compare=False)

    @property
    def computation(self) -> Computation | None:
        """It holds its step's weights, so it is here only while something else keeps it."""
        return self._computation()

    def __str__(self) -> str:
        head = f"step {self.number}: {self.outcome}, cut by {self.cut} at {self.source.place}"
        return "\n  ".join([head, *self.changes])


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
                "; ".join(run[0].changes),
            )
            for run in runs
        ]
        compiles = sum(step.outcome == "compiled" for step in self)
        title = f"{plural(len(self), 'step')}, {plural(compiles, 'compile')}"
        return Table(title, (">step", "outcome", ">each", "cut by", "what changed"), rows)


class Log:
    def __init__(self) -> None:
        self.records: collections.deque[StepRecord] = collections.deque(maxlen=_STEPS_KEPT)
        self._known: weakref.WeakSet[Plan] = weakref.WeakSet()
        self._graphs: dict[tuple[str, int], Graph] = {}  # the last cut at each line, oldest first

    def add(
        self,
        computation: Computation,
        plan: Plan,
        compiled: bool,
        cut: str,
        source: Source,
        seconds: float,
    ) -> None:
        """A graph is compared with the last that its line cut, since a loop may cut several."""
        graph, place = computation.recording.graph, (source.file, source.line)
        earlier = self._graphs.pop(place, None) or next(reversed(self._graphs.values()), None)
        self._graphs[place] = graph
        if len(self._graphs) > _PLACES_KEPT:
            del self._graphs[next(iter(self._graphs))]
        changes = () if plan in self._known else tuple(_changes(earlier, graph))
        self._known.add(plan)
        outcome = "compiled" if compiled else "cache hit" if plan.compiled else "host"
        number = self.records[-1].number + 1 if self.records else 1
        kept = weakref.ref(computation)
        self.records.append(
            StepRecord(number, outcome, changes, cut, source, seconds, len(graph.ops), kept)
        )
        for observer in list(observers):
            observer(self.records[-1])


def _changes(before: Graph | None, after: Graph) -> list[str]:
    if before is None:
        return ["the first graph"]
    ops = diff_graphs(before, after)
    if 2 * len(ops.added) > len(after.ops) and 2 * len(ops.removed) > len(before.ops):
        return [f"a new graph of {plural(len(after.ops), 'op')}"]
    types = {before.names[x]: x.type for x in before.inputs}
    is_same_code = not ops.added and not ops.removed
    resized = [
        f"input {name} {types[name]} → {x.type}"
        for x in after.inputs
        if types.get(name := after.names[x], x.type) != x.type
        and (is_same_code or x in after.weights)
    ]
    changed = [f"{new.name} at {new.source}: {how}" for _, new, how in ops.changed]
    found = [
        *_listed("added", ops.added),
        *_listed("removed", ops.removed),
        *resized[:_CHANGES_TOLD],
    ]
    told = 1 if resized else _CHANGES_TOLD  # the rest follow from the inputs
    found += changed[:told]
    if len(changed) > told:
        found.append(f"{plural(len(changed) - told, 'more op')} changed")
    if not found and len(before.outputs) != len(after.outputs):
        counts = f"{len(before.outputs)} → {len(after.outputs)}"
        found.append(f"{counts} tensors are still alive, and so are outputs")
    return found or ["the same ops, with other inputs, outputs or options"]


def _listed(verb: str, ops: list[Op]) -> Iterator[str]:
    if ops:
        names = few((op.name.split(".")[:2][-1] for op in ops), _CHANGES_TOLD)
        places = few((op.source.place for op in ops), 2)
        yield f"{plural(len(ops), 'op')} {verb} ({names}) at {places}"
