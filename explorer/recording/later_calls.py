"""Finds out whether a graph also stands for the calls after the one that it was recorded from.

When a call leaves Python state behind, the model is traced on from that state. Each further call
must compute what the graph would, until the state has settled. What never settles, such as a
counter, is replaced by an `Unknown`, to see whether anything depends on it.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from explorer.graph import Kind
from explorer.graph.names import listed
from explorer.recording.call import Outcome, tracing
from explorer.recording.numbering import Numbering
from explorer.recording.pending import Node, Pending, nodes_behind
from explorer.recording.stand_ins import StandIns
from explorer.recording.state import Change, Snapshot, holders
from explorer.recording.state.snapshot import MISSING, assign
from explorer.recording.state.unknown import Observed, Unknown
from explorer.recording.structure import Container, by_path, description
from explorer.recording.tensor import storage_of
from explorer.recording.tracer import Input, Tracer

_CALLS_TO_SETTLE = 3
_DRAWS_VARIED = 4  # of a call's first draws, each is made tiny once and huge once
_DRAWS_SEARCHED = 2**16
# Code that names one of these may get new numbers each time, from no state that we could watch.
_FRESH_GENERATORS = {"default_rng", "RandomState", "Random", "SystemRandom", "urandom", "secrets"}
_CLOCKS = {"time", "time_ns", "perf_counter", "monotonic", "now", "uuid4"}


@dataclass(frozen=True)
class Verdict:
    """Each is a reason, or empty."""

    single_use: str = ""
    refusal: str = ""


class _Differs(Exception):
    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = list(dict.fromkeys(paths))


class LaterCalls:
    def __init__(
        self,
        tracer: Tracer,
        roots: Mapping[str, Any],
        stand_ins: StandIns,
        first: Outcome,
        writes: Mapping[Input, Pending],
        call: Callable[[StandIns], Any],
    ) -> None:
        """`writes` has the new value that the graph gives each of the model's tensors."""
        self._tracer, self._roots, self._call = tracer, roots, call
        self._stand_ins, self._first, self._writes = stand_ins, first, writes
        self._draws = [x for x in first.changes if x.place.holder is holders.RANDOM]
        self._history = self._changes = [
            x for x in first.changes if x.place.holder is not holders.RANDOM
        ]
        functions = tracer.snapshot.objects(types.FunctionType)
        self._names = {
            name
            for function in functions
            if holders.READ_GLOBALS in tracer.snapshot.saved[id(function)][1]
            for code in holders.code_within(function.__code__)
            for name in code.co_names
        }

    def verdict(self) -> Verdict:
        drawn = [x.path for x in self._draws] + sorted(self._names & _FRESH_GENERATORS)
        clocks = sorted(self._names & _CLOCKS)
        for change in self._changes:
            if change.place.holder in (holders.POSITION, holders.INDEX):
                reason = (
                    f"each call takes the next item from {change.path}. Take it outside the traced "
                    "function, and pass it in"
                )
                return Verdict(single_use=reason)
        if not (drawn or clocks or self._may_differ()):
            return Verdict()
        self._begin()
        with _muted():
            try:
                self._settle(is_random=bool(drawn))
            except _Differs as difference:
                sources = drawn or ([] if difference.paths else clocks)
                if sources:
                    return Verdict(refusal=_why_random(sources, difference.paths))
                return Verdict(single_use=_why_stateful(difference.paths))
        return Verdict()

    def _may_differ(self) -> bool:
        """A call that only puts tensors in the place of their like meets the same state again."""
        inputs = self._tracer.inputs.values()
        carried = {id(found.real) for found in self._writes}
        is_plain = all(id(x.old) in carried and not x.is_aliased for x in self._changes)
        has_aliases = any(found.storage.history for found in inputs) or any(
            x.new.requires_grad for x in self._changes if x.is_of_tensors
        )
        guards = [node for node in self._first.effects if node.kind is Kind.ASSERTION]
        is_read = not _leaves(guards).isdisjoint(found.value for found in self._writes)
        return is_read or not is_plain or (bool(self._changes) and has_aliases)

    # The calls

    def _settle(self, is_random: bool) -> None:
        is_settled = any(self._next_call() for _ in range(_CALLS_TO_SETTLE))
        if is_random:
            for place in range(_DRAWS_VARIED):
                for choose in (numpy.argmin, numpy.argmax):
                    for change in self._draws:
                        _skip_to_extreme(change.old, place, choose)
                    is_settled = self._next_call(blames_state=False)
        with contextlib.ExitStack() as stack:
            for _ in range(_CALLS_TO_SETTLE):
                if is_settled:
                    return
                stack.enter_context(self._unknown(self._changes))
                is_settled = self._next_call()
        if not is_settled:
            raise _Differs(change.path for change in self._changes)

    def _begin(self) -> None:
        table: dict[Any, int] = {}
        self._table, self._model, self._calls = table, Numbering(table), 0
        self._symbols = list(self._tracer.symbols.examples) if self._tracer.symbols else []
        self._state: dict[Input, int] = {}  # of the program, as numbers
        self._stand_ins.snapshot.restore()
        self._compare(self._stand_ins, self._first)

    def _next_call(self, blames_state: bool = True) -> bool:
        """Whether the call after this one will meet the same kind of state as this one did."""
        tracer = self._tracer
        tracer.start_another_call()
        known = len(tracer.symbols.examples) if tracer.symbols else 0
        stand_ins, state = StandIns(tracer, self._stand_ins.given), Snapshot(self._roots)
        with tracer.recording():
            before = {
                id(x): (tracer.value(own), storage_of(own).value)
                for x in state.objects(torch.Tensor)
                if (own := tracer.stand_in_for(x)) is not None
            }
        try:
            with stand_ins.snapshot.restoring():
                with tracing(tracer):
                    result = self._call(stand_ins)
                outcome = Outcome.of(tracer, stand_ins, state, result)
                later = list(tracer.symbols.examples)[known:] if tracer.symbols else []
                self._model.renamed.update(zip(later, self._symbols, strict=False))
                earlier = dict(self._state)
                differing = self._compare(stand_ins, outcome)
        except Observed as observed:
            raise _Differs(observed.args) from None
        except Exception:
            raise _Differs(self._suspects(None) if blames_state else ()) from None
        if differing is not None:
            raise _Differs(self._suspects(differing) if blames_state else ())
        self._changes = [
            x
            for x in outcome.changes
            if x.place.holder is not holders.RANDOM
            and type(x.old) is not Unknown
            and not (x.is_of_tensors and (x.old.shape, x.old.dtype) == (x.new.shape, x.new.dtype))
        ]
        self._history = [*self._history, *outcome.changes]
        if self._changes:
            return False
        self._changes = self._untracked(state, before, outcome, earlier)
        return not self._changes

    def _compare(self, stand_ins: StandIns, outcome: Outcome) -> list[Node] | None:
        """Takes the program one call on. If the model's call differed, returns where it did."""
        self._calls += 1
        model, program, first = self._model, Numbering(self._table), self._first
        for found in self._tracer.inputs.values():
            if not found.is_argument and found.real in self._tracer.snapshot:
                model.given.setdefault(found.value, model.name("state", id(found.real)))
        for numbering, given in ((model, stand_ins), (program, self._stand_ins)):
            for path, found in zip(given.paths, given.inputs, strict=True):
                numbering.given[found.value] = model.name("argument", self._calls, path)
        program.given = model.given | program.given | {x.value: n for x, n in self._state.items()}
        ours, theirs = _results(first, self._stand_ins), _results(outcome, stand_ins)
        program.run(self._calls, [*_values(ours), *self._writes.values()], first.effects)
        model.run(self._calls, _values(theirs), outcome.effects)
        self._state = {found: program.of(value) for found, value in self._writes.items()}
        effects = set(map(program.of, first.effects))
        differing = [node for node in outcome.effects if model.of(node) not in effects]
        if differing:
            return differing[:1]
        is_same = (
            _form(first) == _form(outcome)
            and list(map(program.typed, ours)) == list(map(model.typed, theirs))
            and _count_ordered(first.effects) == _count_ordered(outcome.effects)
        )
        return None if is_same else [*(x.node for x in _values(theirs) if x.node), *outcome.effects]

    def _untracked(
        self,
        state: Snapshot,
        before: Mapping[int, tuple[Pending, Pending]],
        outcome: Outcome,
        earlier: Mapping[Input, int],
    ) -> list[Change]:
        """The changes to tensors that later results depend on, and that the graph does not make.

        `before` has each tensor's value, and that of its storage.
        """
        tracer, model = self._tracer, self._model
        rebound = {id(x.old) for x in outcome.changes}
        in_place = [state.change_of(x) for x in state.objects(torch.Tensor) if id(x) not in rebound]
        steps = {}
        with tracer.recording():
            for change in [x for x in outcome.changes if x.is_of_tensors] + in_place:
                found = tracer.input_for(change.old)
                if id(change.old) in before:
                    start, storage = before[id(change.old)]
                elif found:
                    start = storage = found.value
                else:
                    continue
                if (end := tracer.value(tracer.own(change.new))) is not start:
                    steps[id(change)] = change, start, storage, end
        boundary = {x for pair in before.values() for x in pair}
        made = {(earlier[found], number) for found, number in self._state.items()}
        operands = (x for node in outcome.effects for x in node.operands)
        live = _ancestors(
            [*_values(outcome.returned), *outcome.written.values(), *operands], boundary
        )
        untracked = []
        while needed := [key for key, (_, _, storage, _) in steps.items() if storage in live]:
            for change, start, _, end in map(steps.pop, needed):
                live |= _ancestors([end], boundary)
                model.run(self._calls, [start, end], [])
                step = model.of(start), model.of(end)
                if step[0] != step[1] and step not in made:
                    untracked.append(change)
        return untracked

    @contextlib.contextmanager
    def _unknown(self, changes: list[Change]) -> Iterator[None]:
        whole = {id(x.new): Unknown(x.path, x.new) for x in changes if x.place.key is MISSING}
        for change in changes:
            owner, holder, key = change.place
            if key is not MISSING and change.new is not MISSING:
                assign(change.place, Unknown(change.path, holder.read(owner)[key]))
        with Snapshot(self._roots).replacing(whole):
            yield

    def _suspects(self, differing: list[Node] | None) -> list[str]:
        """What the calls so far have changed. A tensor counts only if the difference uses it."""
        tracer = self._tracer
        used = _ancestors((x for node in differing or () for x in node.operands), set())
        carried = {id(found.real) for found in self._writes}

        def matters(change: Change) -> bool:
            if id(change.old) in carried and not change.is_aliased:
                return False
            own = tracer.stand_in_for(change.new) if isinstance(change.new, torch.Tensor) else None
            if own is None or differing is None:
                return True
            return not used.isdisjoint([storage_of(own).value, *storage_of(own).history])

        guards = [node for node in differing or () if node.kind is Kind.ASSERTION]
        read = _leaves(guards) if len(differing or ()) == 1 else set()
        state = tracer.snapshot
        paths = [state.path(x.real) for x in self._writes if x.value in read and x.real in state]
        changes = [x for x in self._history if x.place.holder is not holders.RANDOM]
        return paths or [x.path for x in changes if matters(x)] or [x.path for x in changes]


def _results(outcome: Outcome, stand_ins: StandIns) -> list[Any]:
    """All that the caller gets to see."""
    return [*outcome.returned, *(outcome.written.get(x) for x in stand_ins.inputs)]


def _form(outcome: Outcome) -> Any:
    structure = outcome.updates.structure if outcome.updates else outcome.result
    return [
        (path, (part.type, part.keys) if isinstance(part, Container) else description(part))
        for path, part in by_path(structure, "")
    ], outcome.updates and outcome.updates.leaves


def _values(things: Iterable[Any]) -> list[Pending]:
    return [x for x in things if type(x) is Pending]


def _count_ordered(effects: list[Node]) -> int:
    return sum(node.kind is not Kind.ASSERTION for node in effects)


def _leaves(nodes: list[Node]) -> set[Pending]:
    return {x for node in nodes_behind([], nodes) for x in node.operands if x.node is None}


def _ancestors(values: Iterable[Pending], boundary: set[Pending]) -> set[Pending]:
    stack = list(values)
    found = set(stack)
    while stack:
        if (value := stack.pop()).node and value not in boundary:
            operands = set(value.node.operands) - found
            found |= operands
            stack += operands
    return found


def _skip_to_extreme(generator: Any, place: int, choose: Callable[[Any], Any]) -> None:
    """A branch that is taken once in a thousand calls must show too."""

    def draw(count: int) -> Any:
        if hasattr(generator, "standard_normal"):  # NumPy's
            return generator.random(count)
        return [generator.random() for _ in range(count)]

    with Snapshot({"": generator}).restoring():
        skipped = choose(draw(_DRAWS_SEARCHED)[place:])
    draw(int(skipped))


class _Muted:
    def __init__(self, stream: Any) -> None:
        self._stream, self.thread = stream, threading.current_thread()

    def write(self, text: str) -> int:
        return len(text) if threading.current_thread() is self.thread else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """The user asked for one call, and should see the prints of one."""
    muted: Any = _Muted(sys.stdout)
    try:
        with contextlib.redirect_stdout(muted):
            yield
    finally:
        muted.thread = None  # another thread that does the same may put it back


def _why_stateful(paths: list[str]) -> str:
    if any(".state[" in path or path.endswith(".state") for path in paths):
        remedy = "If that is an optimizer's first state, take one eager step before tracing"
    elif any(path.endswith(".grad") for path in paths):
        remedy = "Clear the gradients in the traced function, or start them as zeros"
    else:
        remedy = (
            "Keep such state in tensors of fixed shape from the start, or pass it as an argument"
        )
    return (
        f"a call changes {listed(paths)}, which the next call depends on. {remedy}. The lazy "
        "device runs any loop as it is"
    )


def _why_random(sources: list[str], paths: list[str]) -> str:
    also = f" or on changes to {listed(paths)}" if paths else ""
    return (
        f"what it computes depends on numbers from {listed(sources)}{also}, and a graph would "
        "repeat those of the trace. Draw them with torch.rand and use them as tensors, or pass "
        "them in as arguments"
    )
