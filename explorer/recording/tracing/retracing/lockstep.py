"""Compares the model's repeated calls with the program's, by value numbering."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from explorer.graph import Kind
from explorer.recording.ops.pending import IrNode, Pending
from explorer.recording.structure import Container, by_path, description
from explorer.recording.tracing.call import TracedCall
from explorer.recording.tracing.retracing.value_numbering import Numbering
from explorer.recording.tracing.stand_ins import StandIns
from explorer.recording.tracing.tracer import TracedInput, Tracer


class Lockstep:
    """The program repeats the `first` call, and gives its state the values in `writes`."""

    def __init__(
        self,
        tracer: Tracer,
        stand_ins: StandIns,
        first: TracedCall,
        writes: Mapping[TracedInput, Pending],
    ) -> None:
        self._tracer, self._stand_ins, self._first, self._writes = tracer, stand_ins, first, writes
        self.table: dict[Any, int] = {}
        self._model, self._calls = Numbering(self.table), 0
        self._state: dict[TracedInput, int] = {}  # the program's
        self._steps: set[tuple[int | None, int]] = set()  # that its last call took
        self._first_symbols = self._symbols()
        self._known_symbols = 0

    def _symbols(self) -> list[Any]:
        return list(self._tracer.symbols.examples) if self._tracer.symbols else []

    def follow(self, stand_ins: StandIns, outcome: TracedCall) -> list[IrNode] | None:
        """Advances both by one call. Returns the nodes that differ, or None if they agree."""
        self._calls += 1
        model, program, first = self._model, Numbering(self.table), self._first
        new_symbols = self._symbols()[self._known_symbols :]  # each call makes its own, in order
        model.renamed.update(zip(new_symbols, self._first_symbols, strict=False))
        self._known_symbols += len(new_symbols)
        self._name_state()
        for numbering, given in ((model, stand_ins), (program, self._stand_ins)):
            for path, found in zip(given.paths, given.inputs, strict=True):
                numbering.given[found.value] = model.name("argument", self._calls, path)
        program.given = model.given | program.given | {x.value: n for x, n in self._state.items()}
        ours, theirs = _results(first, self._stand_ins), _results(outcome, stand_ins)
        program.run(self._calls, values_among([*ours, *self._writes.values()]), first.effects)
        model.run(self._calls, values_among(theirs), outcome.effects)
        state = {found: program.of(value) for found, value in self._writes.items()}
        self._steps = {(self._state.get(found), number) for found, number in state.items()}
        self._state = state
        effects = set(map(program.of, first.effects))
        for node in outcome.effects:
            if model.of(node) not in effects:
                return [node]
        if (
            _form(first) == _form(outcome)
            and list(map(program.typed, ours)) == list(map(model.typed, theirs))
            and _count_ordered(first.effects) == _count_ordered(outcome.effects)
        ):
            return None
        return [*(x.node for x in values_among(theirs) if x.node), *outcome.effects]

    def is_followed(self, before: Pending, after: Pending) -> bool:
        """Whether the program's last call also changed a value from `before` to `after`."""
        self._name_state()
        self._model.run(self._calls, [before, after], [])
        step = self._model.of(before), self._model.of(after)
        return step[0] == step[1] or step in self._steps

    def _name_state(self) -> None:
        """Gives each of the model's tensors a number of its own, whatever its contents."""
        for found in self._tracer.inputs.values():
            if not found.is_argument and found.real in self._tracer.snapshot:
                self._model.given.setdefault(found.value, self._model.name("state", id(found.real)))


def values_among(things: Iterable[Any]) -> list[Pending]:
    return [x for x in things if type(x) is Pending]


def _results(outcome: TracedCall, stand_ins: StandIns) -> list[Any]:
    """Returns all that the caller can observe: results, and writes to arguments."""
    return [*outcome.returned, *(outcome.written.get(x) for x in stand_ins.inputs)]


def _form(outcome: TracedCall) -> Any:
    structure = outcome.updates.structure if outcome.updates else outcome.result
    parts = [
        (path, (part.type, part.keys) if isinstance(part, Container) else description(part))
        for path, part in by_path(structure, "")
    ]
    return parts, outcome.updates and outcome.updates.leaves


def _count_ordered(effects: list[IrNode]) -> int:
    return sum(node.kind is not Kind.ASSERTION for node in effects)
