"""Compares a recorded pattern with a graph, from a result back to the pattern's inputs.

What PyTorch records depends on shapes, and a pattern has none until it matches. So a match takes
two steps. `SketchMatcher` compares the pattern as recorded on made-up shapes, ignoring constants
and reshapes, and proposes arguments for it. `ExactMatcher` compares the pattern as recorded on
those very arguments. Only the second decides.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from explorer.graph import Graph, Op, Value, leaves
from explorer.lowering.user_passes.terms import (
    Term,
    Terms,
    are_equal,
    is_adapter,
    keeps_elements,
)
from explorer.lowering.user_passes.trials import Sketch, Wildcard

_MATMULS = dict.fromkeys(("aten.bmm", "aten.mv", "aten.dot"), "aten.mm")  # ranks choose among them


class MatchState(NamedTuple):
    ops: Mapping[tuple[Value, Value], Op]  # by the pattern's value and the graph's that matched
    candidates: Mapping[int, Sequence[Any]]  # for each parameter, nearest first


START = MatchState({}, {})
# Takes the state that was reached, the graph's op at which the comparison ended, and why it did.
Report = Callable[[MatchState, Op, str], None]


class _PatternMatcher:
    def __init__(self, pattern: Graph, graph: Terms, report: Report) -> None:
        self.pattern, self.graph, self._report = Terms(pattern.producers().get), graph, report
        self._inputs = set(pattern.inputs)
        # Reshapes and casts are not ignored in a pattern that has nothing else.
        ends = (self.pattern.chain(x, is_adapter)[-1] for x in pattern.outputs)
        self.is_literal = not self._inputs.isdisjoint(ends)

    def skips(self, op: Op) -> bool:
        raise NotImplementedError

    def _input(
        self, wanted: Value, found: Any, state: MatchState, user: Op
    ) -> Iterator[MatchState]:
        raise NotImplementedError

    def _constant(self, wanted: Any, found: Any, state: MatchState) -> MatchState | None:
        raise NotImplementedError

    def _same_op(self, wanted: Term, found: Term) -> bool:
        raise NotImplementedError

    def _same_layouts(self, wanted: Term, found: Term, order: Sequence[Any]) -> bool:
        return True

    def match(self, wanted: Value, found: Any, state: MatchState, user: Op) -> Iterator[MatchState]:
        """Yields a state for each way in which `found`, an argument of `user`, is `wanted`."""
        wanted = self.pattern.chain(wanted, self.skips)[-1]
        if (ours := self.pattern.of(wanted)) is None:
            yield from self._input(wanted, found, state, user)
            return
        found = self.graph.chain(found, self.skips)[-1] if type(found) is Value else found
        theirs = self.graph.of(found) if type(found) is Value else None
        if theirs is None:
            what = "an input of the graph" if type(found) is Value else repr(found)
            self._report(state, user, f"takes {what} where the pattern has {ours.op.name}")
        elif (wanted, found) in state.ops:
            yield state
        elif not self._same_op(ours, theirs):
            self._report(
                state, user, f"takes {theirs.op.name} where the pattern has {ours.op.name}"
            )
        elif theirs.op.tier is not None:
            self._report(state, theirs.op, "takes a number that changes from step to step")
        else:
            state = state._replace(ops={**state.ops, (wanted, found): theirs.op})
            for order in theirs.operand_orders():
                if self._same_layouts(ours, theirs, order):
                    pairs = list(zip(ours.arguments.items(), order, strict=True))
                    yield from self._arguments(pairs, state, theirs.op)
                else:
                    self._report(state, theirs.op, "has other shapes or dtypes than the pattern's")

    def _arguments(self, pairs: Sequence[Any], state: MatchState, op: Op) -> Iterator[MatchState]:
        if not pairs:
            yield state
            return
        ((name, wanted), found), *rest = pairs
        if type(wanted) is Value:
            for matched in self.match(wanted, found, state, op):
                yield from self._arguments(rest, matched, op)
        elif _has_tensors(wanted) and type(found) is tuple and len(found) == len(wanted):
            items = (((name, x), y) for x, y in zip(wanted, found, strict=True))
            yield from self._arguments([*items, *rest], state, op)
        elif not _has_tensors((wanted, found)) and (after := self._constant(wanted, found, state)):
            yield from self._arguments(rest, after, op)
        else:
            given, expected = _shown(found), _shown(wanted)
            self._report(state, op, f"has {name}={given} where the pattern has {name}={expected}")


class SketchMatcher(_PatternMatcher):
    def __init__(
        self, sketch: Sketch, parameters: Sequence[Wildcard], graph: Terms, report: Report
    ) -> None:
        super().__init__(sketch.graph, graph, report)
        self.sketch, self._parameters = sketch, parameters
        tensors = (n for n, x in enumerate(sketch.arguments) if type(x) is Value)
        self._positions = dict(zip(sketch.graph.inputs, tensors, strict=True))

    def skips(self, op: Op) -> bool:
        return not self.is_literal and is_adapter(op)

    def _same_op(self, wanted: Term, found: Term) -> bool:
        a, b = ((_MATMULS.get(x.name, x.name), len(x.arguments), x.result) for x in (wanted, found))
        return a == b

    def _input(
        self, wanted: Value, found: Any, state: MatchState, user: Op
    ) -> Iterator[MatchState]:
        position = self._positions[wanted]
        name, kind = self._parameters[position]
        if type(found) is not Value and kind is Value:
            self._report(state, user, f"takes {found!r} where the pattern has the tensor {name}")
            return
        chain = self.graph.chain(found, self.skips) if type(found) is Value else [found]
        # Among equal values the farthest is taken, so that the copies in between can go.
        own = {self._identity(x): x for x in chain if x not in self.graph.inner}
        if not own:
            self._report(state, user, f"is part of an addmm, whose product {name} cannot stand for")
        elif position not in state.candidates:
            yield state._replace(candidates={**state.candidates, position: list(own.values())})
        elif common := [x for x in state.candidates[position] if self._identity(x) in own]:
            yield state._replace(candidates={**state.candidates, position: common})
        else:
            self._report(
                state, user, f"takes another value than the {name} of the pattern's other ops"
            )

    def _identity(self, thing: Any) -> Any:
        if type(thing) is not Value:
            return thing
        return self.graph.chain(thing, keeps_elements)[-1], thing.type

    def _constant(self, wanted: Any, found: Any, state: MatchState) -> MatchState | None:
        """Matches a constant, and notes its value as a candidate for a pattern's parameter."""
        candidates = dict(state.candidates)
        for position, number in enumerate(self.sketch.arguments):
            if type(number) is not Value and any(are_equal(x, number) for x in leaves(wanted)):
                given = dict.fromkeys((*candidates.get(position, ()), *leaves(found), found))
                is_int = self._parameters[position].kind is int
                candidates[position] = [x for x in given if not (is_int and type(x) is float)]
        return state._replace(candidates=candidates)


class ExactMatcher(_PatternMatcher):
    def __init__(
        self, pattern: Graph, operands: Sequence[Value], graph: Terms, report: Report
    ) -> None:
        super().__init__(pattern, graph, report)
        self._operands = dict(zip(pattern.inputs, operands, strict=True))

    def skips(self, op: Op) -> bool:
        return not self.is_literal and keeps_elements(op)

    def _same_op(self, wanted: Term, found: Term) -> bool:
        a, b = ((x.name, list(x.arguments), x.result, x.op.absent) for x in (wanted, found))
        is_aten = wanted.name.startswith("aten.")  # two kernels may share a name
        is_same_code = is_aten or (wanted.op.target == found.op.target and not found.op.regions)
        return a == b and is_same_code

    def _same_layouts(self, wanted: Term, found: Term, order: Sequence[Any]) -> bool:
        def layouts(term: Term, arguments: Any) -> list[Any]:
            values = leaves((*arguments, *term.op.results))
            return [term.layout(x) for x in values if type(x) is Value]

        return layouts(wanted, wanted.arguments.values()) == layouts(found, order)

    def _input(
        self, wanted: Value, found: Any, state: MatchState, user: Op
    ) -> Iterator[MatchState]:
        given = self.graph.chain(self._operands[wanted], self.skips)[-1]
        if type(found) is Value and self.graph.chain(found, self.skips)[-1] is given:
            yield state
        else:
            self._report(state, user, "takes an operand that is broadcast or cast in another way")

    def _constant(self, wanted: Any, found: Any, state: MatchState) -> MatchState | None:
        return state if are_equal(wanted, found) else None


def _has_tensors(argument: Any) -> bool:
    return any(type(x) is Value for x in leaves(argument))


def _shown(argument: Any) -> str:
    if type(argument) is tuple:
        return f"[{', '.join(map(_shown, argument))}]"
    return "a tensor" if type(argument) is Value else repr(argument)
