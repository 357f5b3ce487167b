"""Restates a static graph with symbolic sizes, so that one binary serves steps of any size.

Which numbers are the same size is a guess, from a few steps or from one. That is safe, because the
graph serves a step only if, at that step's sizes, it has each of that step's numbers.
"""

from __future__ import annotations

import abc
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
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
    map_leaves,
    resolve,
)
from explorer.lowering import lifting
from explorer.recording.geometry import Geometry
from explorer.recording.shapes import inference, schemas
from explorer.recording.shapes.symbols import Symbols, fixed_symbol
from explorer.recording.torch_private import OpOverload

_MAX_CARRIED_SIZE = 2**20  # a size that no input has is passed as the length of an extra input
_SHAPE_PARAMETERS = ("size", "shape", "input_sizes")


class Numbers(NamedTuple):
    """All the numbers in a graph."""

    shapes: list[tuple[Any, ...]]  # of each input and result
    arguments: list[list[Any]]  # of each op


def differ_in_size(samples: Sequence[Numbers]) -> bool:
    return any(sample.shapes != samples[0].shapes for sample in samples)


@dataclass(frozen=True)
class DynamicGraph:
    graph: Graph
    examples: Sizes
    lifted: frozenset[int]  # the ops whose numbers are passed in
    matcher: SizeMatcher


class SizeMatcher:
    """Compares a step's numbers with a pattern of numbers, symbolic sizes, and None for any."""

    def __init__(self, pattern: Sequence[Any]) -> None:
        self._is_fixed = [x is not None and not is_symbolic(x) for x in pattern]
        self._fixed = _exactly(itertools.compress(pattern, self._is_fixed))
        self._is_size = list(map(is_symbolic, pattern))
        sizes = list(filter(is_symbolic, pattern))
        self._sizes = list(dict.fromkeys(sizes))
        self._which = list(map(self._sizes.index, sizes))  # sympy is slow to hash

    def sizes_for(self, numbers: Sequence[Any], conditions: Iterable[Condition]) -> Sizes | None:
        """Returns the sizes at which the pattern matches the numbers, or None."""
        if _exactly(itertools.compress(numbers, self._is_fixed)) != self._fixed:
            return None
        found = set(zip(self._which, itertools.compress(numbers, self._is_size), strict=True))
        pairs = [(self._sizes[which], number) for which, number in found]
        sizes = {ours: theirs for ours, theirs in pairs if ours.is_Symbol}
        if min(sizes.values()) < 1 or any(resolve(ours, sizes) != theirs for ours, theirs in pairs):
            return None
        return sizes if all(resolve(x.holds, sizes) for x in conditions) else None


def _exactly(numbers: Iterable[Any]) -> str:
    """Returns a key that tells 0.0 from -0.0, and finds a NaN equal to itself."""
    return repr([*numbers])


def fit(
    graph: Graph,
    samples: Sequence[Numbers],
    lifted: Collection[int],
    liftable: Mapping[int, Sequence[int]],
) -> DynamicGraph | None:
    """Makes the sizes that vary over the samples dynamic. The last sample is the graph's own.

    `liftable` has, by handle, the positions among all the arguments' numbers that can be inputs.
    """
    guess = _FromSamples(samples, lifted, liftable, len(graph.inputs))
    if (dynamic := guess.restate(graph)) is None or any(map(fixed_symbol, dynamic.conditions)):
        return None
    pattern = [*itertools.chain(*guess.arguments, *guess.shapes)]
    for position in (n for handle in guess.lifted for n in liftable[handle]):
        pattern[position] = None
    return DynamicGraph(
        dynamic, guess.symbols.examples, frozenset(guess.lifted), SizeMatcher(pattern)
    )


def generalize(graph: Graph) -> tuple[Graph, Sizes] | None:
    """Makes as many sizes dynamic as the ops allow, and returns the graph with their values.

    The result only ever runs at those sizes. It pays because the same ops at other sizes give the
    same MLIR, and so find the binary in the cache.
    """
    if any(op.kind is not Kind.PURE for op in graph.ops):
        return None
    given = [size for value in graph.inputs for size in value.type.shape]
    made = [size for op in graph.ops if _shape_arguments(op) for size in op.results[0].type.shape]
    free = list(dict.fromkeys(size for size in (given or made) if size > 1))
    while free and (dynamic := (guess := _FromEqualSizes(free)).restate(graph)):
        if not (fixed := set(map(fixed_symbol, dynamic.conditions)) - {None}):
            return dynamic, guess.symbols.examples
        free = [size for size in free if guess.by_size[size] not in fixed]
    return None


class _Guess(abc.ABC):
    """Restates a graph by symbolic shape inference. A subclass says which numbers are symbols."""

    def __init__(self) -> None:
        self.symbols = Symbols(Source)
        self.shapes: list[tuple[Any, ...]] = []  # of each value that has been restated

    @abc.abstractmethod
    def _shape(self, old: Value, inferred: tuple[Any, ...] | None) -> tuple[Any, ...]:
        """Returns the next value's symbolic shape, which is guessed if none was inferred."""

    @abc.abstractmethod
    def _with_symbolic_arguments(self, op: Op) -> Op: ...

    def restate(self, graph: Graph) -> Graph | None:
        """Returns None if an op cannot take symbolic sizes, or the guess does not hold."""
        try:
            values, ops = {x: self._value(x) for x in graph.inputs}, []
            for op in graph.ops:
                ops.append(self._op(op.with_operands(values.__getitem__)))
                values.update(zip(op.results, ops[-1].results, strict=True))
        except Exception:  # PyTorch's shape functions raise errors of many classes
            return None
        inputs, outputs = (tuple(values[x] for x in side) for side in (graph.inputs, graph.outputs))
        examples, conditions = self.symbols.examples, tuple(self.symbols.conditions.values())
        uncarried = [s for s in examples if not any(s in x.type.shape for x in inputs)]
        if any(examples[size] > _MAX_CARRIED_SIZE for size in uncarried):
            return None
        carriers = (Value(TensorType((size,), torch.float32)) for size in uncarried)
        return Graph((*inputs, *carriers), tuple(ops), outputs, conditions=conditions)

    def _op(self, op: Op) -> Op:
        op = self._with_symbolic_arguments(op)
        if op.kind is not Kind.PURE:  # it has run already, or has no results
            return replace(op, results=tuple(map(self._value, op.results)))
        described = map_arguments(
            lambda x: Geometry.contiguous(x.type) if type(x) is Value else x, op.args, op.kwargs
        )
        inferred = enumerate(leaves(inference.infer(op.target, *described, self.symbols)))
        pairs = zip(op.results, (x for n, x in inferred if x and n not in op.absent), strict=True)
        return replace(op, results=tuple(self._value(x, tuple(y.shape)) for x, y in pairs))

    def _value(self, old: Value, inferred: tuple[Any, ...] | None = None) -> Value:
        type = TensorType(self._shape(old, inferred), old.type.dtype)
        if type.resolved(self.symbols.examples) != old.type:
            raise ValueError("the symbolic shapes disagree with the real ones")
        self.shapes.append(type.shape)
        return Value(type)


class _FromEqualSizes(_Guess):
    """Gives each of the `free` sizes a symbol, wherever it occurs in a shape."""

    def __init__(self, free: Iterable[int]) -> None:
        super().__init__()
        self.by_size = {size: self.symbols.new_size(size) for size in free}

    def _shape(self, old: Value, inferred: tuple[Any, ...] | None) -> tuple[Any, ...]:
        return self._symbolic(old.type.shape) if inferred is None else inferred

    def _with_symbolic_arguments(self, op: Op) -> Op:
        shapes = _shape_arguments(op)
        args = (self._symbolic(x) if n in shapes else x for n, x in enumerate(op.args))
        return replace(op, args=tuple(args))

    def _symbolic(self, shape: Any) -> Any:
        return map_leaves(lambda size: self.by_size.get(size, size), shape)


def _shape_arguments(op: Op) -> list[int]:
    """Returns the positions of the op's arguments that are shapes."""
    parameters = schemas.parameters(op.target) if isinstance(op.target, OpOverload) else ()
    return [n for n, (name, *_) in enumerate(parameters) if name in _SHAPE_PARAMETERS]


class _FromSamples(_Guess):
    """Takes each number as the series of its values in the samples. A series that varies is a
    multiple, a product or an offset of earlier ones, or else a new symbol."""

    def __init__(
        self,
        samples: Sequence[Numbers],
        lifted: Collection[int],
        liftable: Collection[int],
        inputs: int,
    ) -> None:
        super().__init__()
        self._liftable = liftable
        self.lifted, self.arguments = set(lifted), list[list[Any]]()
        self._sizes = [_series(x) for x in zip(*(x.shapes for x in samples), strict=True)]
        self._arguments = [_series(x) for x in zip(*(x.arguments for x in samples), strict=True)]
        self._known: dict[tuple[int, ...], Any] = {}
        self._input_sizes = sorted({*itertools.chain(*self._sizes[:inputs])})

    def _shape(self, old: Value, inferred: tuple[Any, ...] | None) -> tuple[Any, ...]:
        for series in () if self.shapes else self._input_sizes:
            self._size(series)  # smallest first, so that the larger ones can be their multiples
        sizes = self._sizes[len(self.shapes)]
        shape = tuple(map(self._size, sizes)) if inferred is None else inferred
        self._known = dict(zip(sizes, shape, strict=True)) | self._known
        return shape

    def _with_symbolic_arguments(self, op: Op) -> Op:
        numbers, first = self._arguments[op.handle], len(self.shapes)
        if self._should_lift(op, numbers, self._sizes[first : first + len(op.results)]):
            self.lifted.add(op.handle)
        if op.handle in self.lifted:
            self.arguments.append([series[-1] for series in numbers])
            return op
        self.arguments.append(list(map(self._size, numbers)))
        pairs = zip(self.arguments[-1], numbers, strict=True)
        sizes = (size for size, series in pairs if type(series[0]) is int)
        args, kwargs = map_arguments(
            lambda x: next(sizes) if type(x) is int else x, op.args, op.kwargs
        )
        return replace(op, args=args, kwargs=kwargs)

    def _should_lift(self, op: Op, numbers: Sequence[Any], results: Sequence[Any]) -> bool:
        """Returns whether the op's numbers become inputs: if they vary, and decide no shape."""
        changes = any(len(set(map(exact, series))) > 1 for series in numbers)
        is_resized = any(len(set(series)) > 1 for shape in results for series in shape)
        if is_resized and (schemas.is_factory(op.target) or cost.is_view(op)):
            self.lifted.discard(op.handle)
            return False
        return op.handle in self._liftable and (changes or lifting.is_flag(op))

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
            raise ValueError("PyTorch specializes on the sizes 0 and 1")
        return self.symbols.new_size(series[-1])


def _series(samples: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    return list(zip(*samples, strict=True))
