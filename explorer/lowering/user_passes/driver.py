"""Applies a `Rewrite` in one sweep over a graph, and keeps the nearest miss."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from explorer.errors import ExplorerError, PassError
from explorer.graph import Graph, Op, TensorType, Value, exact, leaves, map_leaves
from explorer.graph.names import few
from explorer.lowering.user_passes import functions
from explorer.lowering.user_passes.blame import pass_error
from explorer.lowering.user_passes.functions import RecordedCall, Sizing
from explorer.lowering.user_passes.matcher import START, ExactMatcher, MatchState, SketchMatcher
from explorer.lowering.user_passes.mutable_graph import EditableOp, MutableGraph
from explorer.lowering.user_passes.rewrite import Rewrite
from explorer.lowering.user_passes.terms import Terms, is_adapter, keeps_elements
from explorer.lowering.user_passes.trials import SketchFinder
from explorer.recording.shapes import schemas

_MOST_PROPOSALS = 256  # ways to pair the operands at one op, and choices of arguments for each
# How near a miss is: the step that it reached, and then the number of ops that matched in it.
_SKETCH, _EXACT, _MATCHED = range(3)


class _Match(NamedTuple):
    arguments: Sequence[Any]  # for the pattern's parameters
    pattern: Graph  # as recorded on those
    results: Sequence[Value]  # which may have the pattern's elements in another shape
    ops: Sequence[Op]


class RewriteDriver:
    """Each op of the graph is tried once, in order, as the op that gives the pattern's first
    result. A match may include ops that an earlier one made, but cannot end in one, so a
    replacement that contains its own pattern is not rewritten again."""

    def __init__(self, rewrite: Rewrite, graph: Graph, sizing: Sizing) -> None:
        self._rewrite, self._sizing = rewrite, sizing
        self._recordings: dict[Any, RecordedCall | Exception] = {}
        self._nearest: tuple[tuple[int, int], Op, str] | None = None
        trials = SketchFinder(rewrite.pattern, rewrite.parameters)
        self._sketches = trials.sketches(graph, sizing.examples, rewrite.example)
        self._error = trials.error
        # An error about shapes only says that this graph has no tensors that the pattern fits.
        if self._error and not isinstance(self._error, RuntimeError | IndexError | ValueError):
            raise pass_error(f"The pattern of the rewrite {rewrite.name!r}", self._error)
        self._require_parameters_used()

    def _require_parameters_used(self) -> None:
        for position, (name, _) in enumerate(self._rewrite.parameters if self._sketches else ()):
            if not any(x.takes(position) for x in self._sketches):
                raise PassError(
                    f"No op in the pattern of the rewrite {self._rewrite.name!r} takes {name} "
                    f"itself, so a match cannot tell what {name} is. Remove that parameter, or "
                    "pass it straight to an op."
                )

    def __call__(self, graph: MutableGraph) -> None:
        self._graph = graph
        self._terms = Terms(lambda x: graph.producers[x].op if x in graph.producers else None)
        report, parameters = functools.partial(self._report, _SKETCH), self._rewrite.parameters
        matchers = [SketchMatcher(x, parameters, self._terms, report) for x in self._sketches]
        for node in list(graph.nodes):
            for value in self._values_of(node):
                matches = (x for matcher in matchers for x in self._matches(matcher, value))
                if graph.is_live(node) and any(map(self._apply, matches)):
                    break
        if not graph.edited_handles:
            for matcher in matchers:
                self._try_without_last_op(matcher)

    def explanation(self) -> str:
        """Says why nothing was rewritten."""
        if self._error:
            return (
                "Its pattern runs neither on made-up tensors nor on the graph's "
                f"({type(self._error).__name__}: {self._error}). If the pattern is right, give "
                "arguments that it runs on as example=."
            )
        if not self._sketches:
            return (
                "Its pattern is recorded as no op at all. Views that undo each other, such as "
                "x.t().t(), are dropped as the model is traced."
            )
        if self._nearest:
            _, op, reason = self._nearest
            return f"The nearest miss is {op.name}, which {reason}:\n{op.source.excerpt()}"
        names = few((op.name for op in self._sketches[0].graph.ops), 8)
        return f"Its pattern is recorded as {names}, and no part of the graph comes near that."

    def _report(self, step: int, state: MatchState, op: Op, reason: str) -> None:
        nearness = step, len(state.ops)
        if nearness > (self._nearest[0] if self._nearest else (_SKETCH, 0)):
            self._nearest = nearness, op, reason

    def _values_of(self, node: EditableOp) -> list[Value]:
        """Returns the op's results that are used, and then the matmul inside an `addmm`."""
        used = [x for x in node.results if self._graph.is_used(x)]
        term = self._terms.of(used[0]) if used else None
        return used + [x for x in (term.op.operands if term else ()) if x in self._terms.inner]

    # Matching

    def _matches(self, matcher: SketchMatcher, value: Value) -> Iterator[_Match]:
        op = self._terms.producer(value)
        assert op
        if matcher.is_literal or not keeps_elements(op):
            first, *others = matcher.sketch.graph.outputs
            states = matcher.match(first, value, START, op)
            found = (x for y in states for x in self._with_results(matcher, others, y, [value]))
            for state, results in itertools.islice(found, _MOST_PROPOSALS):
                if confirmed := list(self._confirmed(state, results)):
                    yield max(confirmed, key=self._likeness)

    def _with_results(
        self,
        matcher: SketchMatcher,
        wanted: Sequence[Value],
        state: MatchState,
        results: list[Value],
    ) -> Iterator[tuple[MatchState, list[Value]]]:
        """Looks for the pattern's further results among the near users of its inputs."""
        if not wanted:
            yield state, results
            return
        inputs = [x for each in state.candidates.values() for x in each if type(x) is Value]
        if last := next(iter(state.ops.values()), None):
            self._report(
                _SKETCH, state, last, "is one of the pattern's results, without the others"
            )
        for node in self._descendants(inputs, len(matcher.sketch.graph.ops) + 4):
            is_skipped = keeps_elements(node.op) and not matcher.is_literal
            for value in () if is_skipped else self._values_of(node):
                for more in (
                    () if value in results else matcher.match(wanted[0], value, state, node.op)
                ):
                    yield from self._with_results(matcher, wanted[1:], more, [*results, value])

    def _descendants(self, values: Sequence[Value], depth: int) -> list[EditableOp]:
        found: dict[EditableOp, None] = {}
        for _ in range(depth):
            level = {x: None for y in values for x in self._graph.users[y] if x not in found}
            found |= level
            values = [x for node in level for x in node.results]
        return sorted(found, key=lambda node: node.position)

    def _confirmed(self, state: MatchState, results: Sequence[Value]) -> Iterator[_Match]:
        """Yields a match for each choice of arguments on which the pattern gives the `results`."""
        choices = (state.candidates.get(n, ()) for n in range(len(self._rewrite.parameters)))
        report, op = functools.partial(self._report, _EXACT), self._terms.producer(results[0])
        assert op
        for arguments in itertools.islice(itertools.product(*choices), _MOST_PROPOSALS):
            recorded = self._recorded("pattern", arguments)
            if isinstance(recorded, Exception) or len(recorded.graph.outputs) != len(results):
                continue
            pattern, operands = recorded.graph, [x for x in arguments if type(x) is Value]
            matcher, reached = ExactMatcher(pattern, operands, self._terms, report), START
            for wanted, found in zip(pattern.outputs, results, strict=True):
                if not (matched := next(matcher.match(wanted, found, reached, op), None)):
                    break
                reached = matched
            else:
                yield _Match(arguments, pattern, results, list(reached.ops.values()))
        self._report(_SKETCH, state, op, "ends ops like the pattern's, on shapes that it rejects")

    def _likeness(self, match: _Match) -> tuple[bool, int]:
        """Ranks the choices of arguments that differ only by reshapes. The model's own call gave
        its result a shape that the graph has, and made the reshapes around a batched matmul."""
        shapes, values = set[TensorType](), [match.results[0]]
        for value in values:
            shapes.add(value.type)
            values += (x.result for x in self._graph.users[value] if keeps_elements(x.op))
        ops = match.pattern.ops
        return match.pattern.outputs[0].type in shapes, sum(map(is_adapter, ops))

    def _try_without_last_op(self, matcher: SketchMatcher) -> None:
        """Finds the misses in which only the last op differs, as a GELU does from a ReLU."""
        pattern, graph = matcher.pattern, self._graph
        last = pattern.of(pattern.chain(matcher.sketch.graph.outputs[0], matcher.skips)[-1])
        assert last
        reason = f"stands where the pattern has {last.op.name}"
        others = (x.op for x in graph.nodes if x.name != last.op.name and not matcher.skips(x.op))
        for op in sorted(others, key=lambda x: _kind(x) != _kind(last.op)):
            for wanted, found in itertools.product(last.op.operands, op.operands):
                state = next(matcher.match(wanted, found, START, op), START)
                self._report(_SKETCH, state, op, reason)

    # Replacing

    def _apply(self, match: _Match) -> bool:
        if reason := self._obstacle(match):
            self._report(_MATCHED, START, match.ops[0], f"ends a match, but {reason}")
            return False
        replacement = self._called("replacement", match)
        operands = [x for x in match.arguments if type(x) is Value]
        values = self._graph.insert(replacement.graph, operands)
        pairs = zip(match.results, replacement.graph.outputs, strict=True)
        self._graph.replace(
            [x for old, new in pairs for x in self._pairs(old, values[new])], match.ops
        )
        return True

    def _obstacle(self, match: _Match) -> str:
        """Returns why a match cannot be rewritten, or nothing if it can."""
        given = self._described(match)
        old = [self._holder(x) for x in match.results]
        operands = [x for x in match.arguments if type(x) is Value]
        if fixed := self._graph.effect_in_the_way(old, operands):
            return f"it needs {fixed.name}, which comes after one of its results and cannot move"
        pairs = zip(self._rewrite.parameters, match.arguments, strict=True)
        is_unexpected = any(x.kind is None and type(y) is not Value for x, y in pairs)
        for role in ("pattern", *["condition"] * bool(self._rewrite.condition), "replacement"):
            try:
                recorded = self._called(role, match)
            except PassError as error:
                if not is_unexpected:  # the function may have been written for tensors alone
                    raise
                return f"the {role} does not work for {given} ({error.__cause__})"
            if recorded.assumption is not None:
                return f"the {role} depends on whether {recorded.assumption}, and that is dynamic"
            if role == "condition" and not recorded.result:
                return f"the condition is false for {given}"
        return ""

    def _called(self, role: str, match: _Match) -> RecordedCall:
        recorded = self._recorded(role, match.arguments)
        try:
            if isinstance(recorded, Exception):
                raise recorded
            if role == "replacement":
                _require_same_results(match.pattern, recorded)
        except Exception as error:
            subject = f"The {role} of the rewrite {self._rewrite.name!r}"
            place = f"It was given {self._described(match)}, from:\n{match.ops[0].source.excerpt()}"
            raise pass_error(subject, error, place) from error
        return recorded

    def _recorded(self, role: str, arguments: Sequence[Any]) -> RecordedCall | Exception:
        """Records one of the rewrite's functions, once for each list of types and constants."""
        key = role, map_leaves(lambda x: x.type if type(x) is Value else exact(x), tuple(arguments))
        if key not in self._recordings:
            rewrite = self._rewrite
            taken = range(len(arguments)) if role == "pattern" else rewrite.positions_for(role)

            def function(*given: Any) -> Any:
                result = getattr(rewrite, role)(*(given[n] for n in taken))
                return operator.truth(result) if role == "condition" else result

            try:
                self._recordings[key] = functions.record(function, arguments, self._sizing)
            except Exception as error:
                self._recordings[key] = error
        return self._recordings[key]

    def _holder(self, value: Value) -> Value:
        """Returns the graph's own value for a result: for a matmul inside `addmm`, the sum."""
        if (matmul := self._terms.inner.get(value)) is None:
            return value
        users = self._graph.users[matmul.args[0]]
        return next(x.result for x in users if value in self._values_of(x))

    def _pairs(self, old: Value, new: Value) -> Iterator[tuple[Value, Value]]:
        """Yields each value to replace, with a replacement of its own type."""
        if old in self._terms.inner:
            old = self._holder(old)
            bias = self._graph.producers[old].args[0]
            new = self._call(operator.add, self._reshaped(new, old), bias)
        for user in list(self._graph.users[old]) if new.type != old.type else ():
            if keeps_elements(user.op) and user.result.type == new.type:
                yield user.result, new
        yield old, self._reshaped(new, old)

    def _reshaped(self, value: Value, like: Value) -> Value:
        if value.type == like.type:
            return value
        return self._call(lambda x, shape: x.view(shape), value, like.type.shape)

    def _call(self, function: Any, *args: Any) -> Value:
        graph = functions.record(function, args, self._sizing).graph
        return self._graph.insert(graph, [x for x in args if type(x) is Value])[graph.outputs[0]]

    def _described(self, match: _Match) -> str:
        pairs = zip(self._rewrite.parameters, match.arguments, strict=True)
        return ", ".join(f"{x.name} = {y.type if type(y) is Value else y}" for x, y in pairs)


def _kind(op: Op) -> tuple[bool, int]:
    """Returns what ops that could be mistaken for each other have in common."""
    return schemas.is_pointwise(op.target), len(op.operands)


def _require_same_results(pattern: Graph, replacement: RecordedCall) -> None:
    functions.require_pure(replacement)
    wanted = ", ".join(str(x.type) for x in pattern.outputs)
    results = leaves(replacement.result)
    found = ", ".join(str(x.type) if type(x) is Value else repr(x) for x in results)
    if found != wanted:
        raise ExplorerError(
            f"it returns {found or 'nothing'} where the pattern returns {wanted}. Return tensors "
            "of the same shapes and dtypes, or rule this case out with condition="
        )
