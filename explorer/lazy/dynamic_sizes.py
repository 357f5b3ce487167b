"""Finds one graph with symbolic sizes for steps that differ only in their sizes.

How the numbers go together is a guess from a few samples. That is safe, because the graph serves
a later step only if it has, at that step's sizes, each of that step's numbers.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from explorer.analysis.kernels import cost
from explorer.graph import (
    Condition,
    Graph,
    Kind,
    Op,
    Sizes,
    Source,
    TensorType,
    Value,
    exact,
    is_symbolic,
    leaves,
    map_arguments,
    resolve,
)
from explorer.lowering import lifting
from explorer.recording.geometry import Geometry
from explorer.recording.host import Blank
from explorer.recording.shapes import inference, schemas
from explorer.recording.shapes.symbols import Symbols, fixed_symbol

_LONGEST_CARRIER = 2**20  # a size that no input has comes in as the length of a further one


class Numbers(NamedTuple):
    """Of a graph: the sizes of each input and result, and the numbers that each op takes."""

    sizes: list[tuple[Any, ...]]
    taken: list[list[Any]]


def outline(graph: Graph, is_liftable: Callable[[Op], bool]) -> tuple[Hashable, Numbers]:
    """A key that is equal for graphs that differ only in their numbers, and those."""
    places = {value: place for place, value in enumerate(graph.values())}
    taken: list[list[Any]] = []

    def masked(kinds: Collection[type], leaf: Any) -> Any:
        if type(leaf) in kinds:
            taken[-1].append(leaf)
            return type(leaf)
        return (
            places[leaf] if type(leaf) is Value else Blank if type(leaf) is Blank else exact(leaf)
        )

    ops = []
    for op in graph.ops:
        taken.append([])
        mask = functools.partial(masked, _liftable_kinds(op) if is_liftable(op) else (int,))
        args, kwargs = map_arguments(mask, op.args, op.kwargs)
        ops.append((op.target, args, *kwargs.items(), len(op.results)))
    types = tuple((len(x.type.shape), x.type.dtype) for x in places)
    key = len(graph.inputs), types, tuple(ops), tuple(places[x] for x in graph.outputs)
    return key, Numbers([x.type.shape for x in places], taken)


def _liftable_kinds(op: Op) -> tuple[type, ...]:
    return (int, bool) if lifting.is_flag(op) else (int, float)


def differ_in_size(samples: Sequence[Numbers]) -> bool:
    return any(sample.sizes != samples[0].sizes for sample in samples)


@dataclass(frozen=True)
class General:
    graph: Graph
    examples: Sizes
    lifted: frozenset[int]  # the ops whose numbers are passed in
    pattern: Numbers  # in terms of the symbols

    def sizes_for(self, numbers: Numbers, conditions: Iterable[Condition]) -> Sizes | None:
        """Those at which the graph is the one that has these numbers, if there are any."""
        pairs = set(zip(self._flat(self.pattern), self._flat(numbers), strict=True))
        sizes = {ours: theirs for ours, theirs in pairs if is_symbolic(ours) and ours.is_Symbol}
        if min(sizes.values()) < 1 or any(resolve(ours, sizes) != theirs for ours, theirs in pairs):
            return None
        return sizes if all(resolve(x.holds, sizes) for x in conditions) else None

    def _flat(self, numbers: Numbers) -> Iterator[Any]:
        fixed = (x for handle, x in enumerate(numbers.taken) if handle not in self.lifted)
        return map(exact, itertools.chain(*numbers.sizes, *fixed))


def fit(graph: Graph, samples: Sequence[Numbers], lifted: Collection[int]) -> General | None:
    """The last sample is the graph's own."""
    try:
        return _Fit(samples, lifted).of(graph)
    except Exception:  # an op that cannot reason about symbolic sizes, or numbers that are no sizes
        return None


class _Fit:
    def __init__(self, samples: Sequence[Numbers], lifted: Collection[int]) -> None:
        self._symbols, self._lifted = Symbols(Source), set(lifted)
        # Each number as the series of its values in the samples.
        self._sizes = [_series(x) for x in zip(*(x.sizes for x in samples), strict=True)]
        self._taken = [_series(x) for x in zip(*(x.taken for x in samples), strict=True)]
        self._known: dict[tuple[int, ...], Any] = {}
        self._pattern = Numbers([], [])

    def of(self, graph: Graph) -> General:
        for series in sorted({*itertools.chain(*self._sizes[: len(graph.inputs)])}):
            self._size(series)
        values = {x: self._next_value(x) for x in graph.inputs}
        ops = []
        for op in graph.ops:
            ops.append(self._op(op.with_operands(values.__getitem__)))
            values.update(zip(op.results, ops[-1].results, strict=True))
        inputs, outputs = (tuple(values[x] for x in side) for side in (graph.inputs, graph.outputs))
        examples, conditions = self._symbols.examples, tuple(self._symbols.conditions.values())
        further = [s for s in examples if not any(s in x.type.shape for x in inputs)]
        if any(map(fixed_symbol, conditions)) or any(
            examples[s] > _LONGEST_CARRIER for s in further
        ):
            raise ValueError("a size is not free")
        inputs += tuple(Value(TensorType((size,), torch.float32)) for size in further)
        general = Graph(inputs, tuple(ops), outputs, conditions=conditions)
        return General(general, examples, frozenset(self._lifted), self._pattern)

    def _op(self, op: Op) -> Op:
        taken, place = self._taken[op.handle], len(self._pattern.sizes)
        if self._is_better_lifted(op, taken, self._sizes[place : place + len(op.results)]):
            self._lifted.add(op.handle)
        own: list[Any] = []
        self._pattern.taken.append(own)
        if op.handle not in self._lifted:
            own += map(self._size, taken)
            sizes = (x for x, series in zip(own, taken, strict=True) if type(series[0]) is int)
            args, kwargs = map_arguments(
                lambda x: next(sizes) if type(x) is int else x, op.args, op.kwargs
            )
            op = replace(op, args=args, kwargs=kwargs)
        if op.kind is not Kind.PURE:  # it has run already, or has no results
            return replace(op, results=tuple(map(self._next_value, op.results)))
        described = map_arguments(
            lambda x: Geometry.contiguous(x.type) if type(x) is Value else x, op.args, op.kwargs
        )
        found = (x for x in leaves(inference.infer(op.target, *described, self._symbols)) if x)
        pairs = zip(op.results, found, strict=True)
        return replace(op, results=tuple(self._next_value(x, y.shape) for x, y in pairs))

    def _is_better_lifted(self, op: Op, taken: Sequence[Any], results: Sequence[Any]) -> bool:
        """A number that changes is passed in as it is, unless it decides a size."""
        numbers = lifting.numbers(op)
        changing = [series[-1] for series in taken if len(set(map(exact, series))) > 1]
        is_resized = any(len(set(series)) > 1 for shape in results for series in shape)
        decides = is_resized and (schemas.is_factory(op.target) or cost.is_view(op))
        if decides:
            self._lifted.discard(op.handle)
        return bool(numbers and (changing or lifting.is_flag(op))) and not decides

    def _next_value(self, old: Value, inferred: Sequence[Any] | None = None) -> Value:
        serieses = self._sizes[len(self._pattern.sizes)]
        shape = tuple(map(self._size, serieses) if inferred is None else inferred)
        type = TensorType(shape, old.type.dtype)
        if type.resolved(self._symbols.examples) != old.type:
            raise ValueError("the symbolic shapes disagree with the real ones")
        self._known = dict(zip(serieses, shape, strict=True)) | self._known
        self._pattern.sizes.append(shape)
        return Value(type)

    def _size(self, series: tuple[Any, ...]) -> Any:
        if len(set(map(exact, series))) == 1:
            return series[0]
        if series not in self._known:
            self._known[series] = next(self._explanations(series), None) or self._new_size(series)
        return self._known[series]

    def _explanations(self, series: tuple[int, ...]) -> Iterator[Any]:
        known = [(x, size) for x, size in self._known.items() if is_symbolic(size) and min(x) > 0]
        pairs = itertools.combinations_with_replacement(known, 2)
        products = ((tuple(map(int.__mul__, x, y)), a * b) for (x, a), (y, b) in pairs)
        for other, size in itertools.chain(known, products):
            factor = series[0] // other[0]
            if all(x == factor * y for x, y in zip(series, other, strict=True)):
                yield factor * size
        for other, size in known:
            if len({x - y for x, y in zip(series, other, strict=True)}) == 1:
                yield size + (series[0] - other[0])

    def _new_size(self, series: tuple[int, ...]) -> Any:
        if min(series) < 1 or series[-1] < 2:
            raise ValueError("PyTorch takes these for special cases")
        return self._symbols.new_size(series[-1])


def _series(samples: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    return list(zip(*samples, strict=True))
