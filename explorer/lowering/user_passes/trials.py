"""Finds made-up arguments on which a pattern runs, to learn which ops it may be recorded as."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from explorer.errors import ExplorerError
from explorer.graph import Graph, Sizes, TensorType, Value, leaves
from explorer.lowering.user_passes import functions

_SIDE = 12  # small, since the recorder runs a call that fails in eager, to get eager's error
_CUBES = [TensorType((_SIDE,) * rank, torch.float32) for rank in (2, 3, 4, 1)]
_OTHERS = [
    TensorType((), torch.float32),
    TensorType((), torch.bool),
    *(TensorType((_SIDE,) * rank, torch.int64) for rank in (1, 2)),
]
_SLICING = ("__getitem__", "narrow", "split")  # what these record depends on the sizes
_MOST_TRIALS = 600  # for each list of seeds
_MOST_CALLS = 200  # in one trial, since a pattern may loop over a size


class Wildcard(NamedTuple):
    name: str
    kind: type | None  # Value, float or int, if an annotation says so


class Sketch(NamedTuple):
    """A pattern as recorded on made-up arguments: values, and distinctive numbers."""

    graph: Graph
    arguments: Sequence[Any]

    def takes(self, position: int) -> bool:
        """Returns whether an op takes the argument itself, and not only its shape."""
        argument, graph = self.arguments[position], self.graph
        if type(argument) is Value:
            tensors = [x for x in self.arguments if type(x) is Value]
            return graph.inputs[tensors.index(argument)] in graph.used_values()
        return any(argument in leaves((op.args, *op.kwargs.values())) for op in graph.ops)


class _Failure(NamedTuple):
    error: Exception
    progress: tuple[int, bool]  # the calls that succeeded; whether the next one's arguments parsed
    suspects: list[int]  # the arguments that may be at fault


class _Progress(TorchFunctionMode):
    """Notes which of the pattern's arguments PyTorch has accepted so far."""

    def __init__(self) -> None:
        super().__init__()
        self.positions: dict[int, int] = {}  # by id
        self.accepted, self.rejected, self.calls = set[int](), set[int](), 0
        self.has_sliced = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = map(id, leaves((args, *(kwargs or {}).values())))
        self.rejected = {self.positions[x] for x in given if x in self.positions}
        self.has_sliced |= getattr(function, "__name__", "") in _SLICING
        result = function(*args, **kwargs or {})
        if type(result) is not torch.Size and isinstance(result, torch.Tensor | tuple | list):
            self.accepted |= self.rejected
            self.calls += 1
        if self.calls > _MOST_CALLS:
            raise RuntimeError(f"it makes more than {_MOST_CALLS} calls")
        self.rejected = set()
        return result


class SketchFinder:
    def __init__(self, pattern: Callable[..., Any], parameters: Sequence[Wildcard]) -> None:
        self._pattern, self._parameters = pattern, parameters
        self._outcomes: dict[tuple[Any, ...], Sketch | _Failure] = {}
        self._budget, self._slices = 0, False

    @property
    def error(self) -> Exception | None:
        """The error of the trial that got farthest, unless one succeeded."""
        failures = [x for x in self._outcomes.values() if isinstance(x, _Failure)]
        is_hopeless = len(failures) == len(self._outcomes)
        return max(failures, key=lambda x: x.progress).error if is_hopeless else None

    def sketches(self, graph: Graph, sizes: Sizes, example: Sequence[Any] | None) -> list[Sketch]:
        """Returns a sketch for each different list of ops. Tensors of equal sides are tried first,
        and the graph's own types if the pattern runs on none of those or takes slices."""
        found = self._repaired([example] if example else self._seeds(_CUBES), [])
        if not found or self._slices:
            operands = (tuple(x.type.resolved(sizes) for x in op.operands) for op in graph.all_ops)
            known = list(dict.fromkeys(operands))
            found += self._repaired(self._seeds(dict.fromkeys(itertools.chain(*known))), known)
        for kinds in list(found)[:1]:  # `c / x` is recorded as other ops if `c` is a number
            opened = (n for n, x in enumerate(self._parameters) if x.kind is None)
            found += (tuple(_with(kinds, [n], float)) for n in opened)
        sketches = (x for x in map(self._trial, found) if isinstance(x, Sketch))
        distinct: dict[Any, Sketch] = {}
        for sketch in filter(_computes_its_results, sketches):
            names = tuple(".".join(op.name.split(".")[:2]) for op in sketch.graph.ops)
            distinct.setdefault(names, sketch)
        return list(distinct.values())

    def _seeds(self, types: Iterable[TensorType]) -> list[Sequence[Any]]:
        kinds = [x.kind for x in self._parameters]
        return [[x if x in (float, int) else type for x in kinds] for type in types]

    def _repaired(self, seeds: Iterable[Sequence[Any]], known: Sequence[Any]) -> list[Any]:
        """Changes each seed's arguments, one failing call at a time, until the pattern runs."""
        found, self._budget = [], len(self._outcomes) + _MOST_TRIALS
        for kinds in map(tuple, seeds):
            while isinstance(outcome := self._trial(kinds), _Failure):
                variants = map(tuple, _variants(kinds, outcome.suspects, known))
                if (best := self._best(kinds, variants)) == kinds:
                    break
                kinds = self._with_fewest_changes(kinds, best)
            if isinstance(outcome, Sketch) and _computes_its_results(outcome):
                found.append(kinds)
        return found

    def _best(self, kinds: tuple[Any, ...], variants: Iterable[tuple[Any, ...]]) -> tuple[Any, ...]:
        """Returns the first of the arguments on which the pattern gets farthest."""
        progress: dict[tuple[Any, ...], tuple[int, bool]] = {}
        for each in (kinds, *variants):
            if not progress or each in self._outcomes or len(self._outcomes) < self._budget:
                if isinstance(outcome := self._trial(each), Sketch):
                    return each
                progress[each] = outcome.progress
        return max(progress, key=progress.__getitem__)

    def _with_fewest_changes(self, old: tuple[Any, ...], new: tuple[Any, ...]) -> tuple[Any, ...]:
        """Takes back each change that does not help, since a later call may be hurt by it."""
        for position in reversed(range(len(new))):
            undone = tuple(_with(new, [position], old[position]))
            if isinstance(self._trial(new), _Failure):
                new = self._best(undone, [new])
        return new

    def _trial(self, kinds: tuple[Any, ...]) -> Sketch | _Failure:
        if kinds not in self._outcomes:
            self._outcomes[kinds] = self._run([_made_up(x, n) for n, x in enumerate(kinds)])
        return self._outcomes[kinds]

    def _run(self, arguments: Sequence[Any]) -> Sketch | _Failure:
        progress = _Progress()

        def watched(*args: Any) -> Any:
            progress.positions = {id(x): n for n, x in enumerate(args) if torch.is_tensor(x)}
            with progress:
                return self._pattern(*args)

        try:
            recorded = functions.record(watched, arguments, functions.Sizing({}), is_trial=True)
        except Exception as error:  # the made-up arguments may be at fault, whatever it is
            tensors = set(progress.positions.values())
            suspects = sorted((progress.rejected or tensors) - progress.accepted)
            has_parsed = not isinstance(error, TypeError | AttributeError | ExplorerError)
            suspects = [] if isinstance(error, NameError) else suspects
            return _Failure(error, (progress.calls, has_parsed), suspects)
        self._slices |= progress.has_sliced
        if any(type(x) is not Value for x in leaves(recorded.result)) or not recorded.result:
            wrong = ExplorerError(
                f"it returns {recorded.result!r}, not a tensor or a tuple of them"
            )
            return _Failure(wrong, (progress.calls, True), [])
        return Sketch(recorded.graph, arguments)


def _computes_its_results(sketch: Sketch) -> bool:
    return set(sketch.graph.inputs).isdisjoint(sketch.graph.outputs)


def _made_up(kind: Any, position: int) -> Any:
    if isinstance(kind, TensorType):
        return Value(kind)
    return 1 + position % 2 if kind is int else 0.3125 + position / 1024


def _variants(
    kinds: Sequence[Any], suspects: Sequence[int], known: Iterable[Sequence[TensorType]]
) -> Iterator[Sequence[Any]]:
    """Yields the arguments with other types for some suspects: the types of an op's operands in
    the graph, one type for all the last ones, or one type for a single one."""
    for types in known:
        if suspects and len(types) == len(suspects):
            chosen = dict(zip(suspects, types, strict=True))
            yield [chosen.get(n, x) for n, x in enumerate(kinds)]
    tails = [suspects[n:] for n in reversed(range(len(suspects)))]
    for kind in (*_CUBES, *_OTHERS, float, int):
        for group in (*tails, *([x] for x in suspects[:-1])):
            yield _with(kinds, group, kind)


def _with(kinds: Sequence[Any], positions: Sequence[int], kind: Any) -> list[Any]:
    return [kind if n in positions else x for n, x in enumerate(kinds)]
