"""A step's ops as a structure and a flat list of numbers, read in one pass over the nodes.

Steps of one structure differ only in numbers, shapes and sources. So a repeated step finds its
binary by comparing lists, and its `Graph` is built only if someone looks at it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

from explorer.graph import Graph, Kind, Op, Source, TensorType, Value, exact, leaves, map_arguments
from explorer.graph.names import unique
from explorer.lowering import lifting
from explorer.recording.host import Blank
from explorer.recording.ops.pending import Extraction, IrNode, Label, Pending

_NUMBERS = (int, float, bool)
_STRUCTURES_KEPT = 512


class Structure:
    """What the steps share that differ only in numbers, shapes and sources."""

    template: Graph  # the first such step

    def __init__(self, may_lift: Callable[[Op], bool]) -> None:
        self.is_known, self._may_lift = False, may_lift

    def learn(self, template: Graph) -> None:
        self.template, kinds = template, list[type]()
        self.spans: list[range] = []  # the positions of each op's numbers
        self.liftable: dict[int, list[int]] = {}  # those of numbers that can be inputs, by handle
        for op in template.ops:
            own = [type(x) for x in leaves((op.args, *op.kwargs.values())) if type(x) in _NUMBERS]
            self.spans.append(range(len(kinds), len(kinds) + len(own)))
            kinds += own
            if (places := lifting.places(op)) and self._may_lift(op):
                args, kwargs = map_arguments(_filler(self.spans[-1]), op.args, op.kwargs)
                self.liftable[op.handle] = [(dict(enumerate(args)) | kwargs)[x] for x in places]
        free = set(itertools.chain(*self.liftable.values()))
        self.is_fixed_int = [n not in free and x is int for n, x in enumerate(kinds)]
        self.is_fixed_float = [n not in free and x is not int for n, x in enumerate(kinds)]
        self.is_known = True

    def changed(self, new: Sequence[Any], old: Sequence[Any], lifted: Set[int]) -> set[int]:
        """Returns the handles of the ops, not yet `lifted`, whose liftable numbers differ."""
        positions = ((h, n) for h in self.liftable.keys() - lifted for n in self.liftable[h])
        return {h for h, n in positions if new[n] is not old[n] and repr(new[n]) != repr(old[n])}


def structure_cache(may_lift: Callable[[Op], bool]) -> Callable[[Hashable], Structure]:
    """Returns a cache of structures. It hashes a key only once, as that is as large as a graph."""
    return functools.lru_cache(_STRUCTURES_KEPT)(lambda key: Structure(may_lift))


@dataclass(frozen=True, eq=False)
class EncodedGraph:
    """A step's graph, which holds no data and which later recording cannot change."""

    structure: Structure
    numbers: list[Any]  # in the ops' arguments
    types: list[TensorType]  # of the inputs, and then of the results
    sources: list[Source]
    blanks: list[Blank]
    labels: list[tuple[str, bool, bool]]  # of the inputs, as they were

    @functools.cached_property
    def fixed_floats(self) -> str:
        """The floats and bools that cannot be inputs, as a key that tells 0.0 from -0.0."""
        return repr([*itertools.compress(self.numbers, self.structure.is_fixed_float)])

    @functools.cached_property
    def graph(self) -> Graph:
        template = self.structure.template
        values = dict(zip(template.values(), map(Value, self.types), strict=True))
        blanks, number = iter(self.blanks), _filler(self.numbers)

        def own(x: Any) -> Any:
            return (
                values[x] if type(x) is Value else next(blanks) if type(x) is Blank else number(x)
            )

        ops = []
        for op, source in zip(template.ops, self.sources, strict=True):
            args, kwargs = map_arguments(own, op.args, op.kwargs)
            results = tuple(map(own, op.results))
            ops.append(replace(op, args=args, kwargs=kwargs, results=results, sources=(source,)))
        inputs, outputs = (tuple(map(own, side)) for side in (template.inputs, template.outputs))
        labels = dict(zip(inputs, itertools.starmap(Label, self.labels), strict=True))
        weights = frozenset(x for x, label in labels.items() if label.is_weight)
        return Graph(inputs, tuple(ops), outputs, _unique_names(labels), weights)


def encode(
    nodes: Sequence[IrNode], outputs: Sequence[Pending], structures: Callable[[Hashable], Structure]
) -> tuple[EncodedGraph, dict[Pending, int]]:
    """Returns the graph of the nodes, and the position of each of its inputs."""
    reader, results, pure = _ArgumentSplitter(), list[TensorType](), Kind.PURE
    key, inputs = reader.key, reader.inputs
    for node in nodes:
        is_pure = node.kind is pure  # an enum is slow to hash
        key += (node.target, is_pure or node.kind, len(node.types), node.absent)
        reader.read(node.args)
        if node.kwargs:
            key.append(tuple(node.kwargs))
            reader.read(node.kwargs.values())
        reader.first_results[node] = len(results)
        results += node.types
    reader.read(outputs)
    types = [x.type for x in inputs] + results
    structure = structures((*key, *[len(x.shape) for x in types], *[x.dtype for x in types]))
    if not structure.is_known:
        structure.learn(Extraction(nodes).graph(outputs))
    labels = [(x.name, x.is_chosen, x.is_weight) for x in (y.label or Label() for y in inputs)]
    sources = [node.source for node in nodes]
    return EncodedGraph(structure, reader.numbers, types, sources, reader.blanks, labels), inputs


class _ArgumentSplitter:
    """Splits arguments into the key of their structure, and what may vary within that."""

    def __init__(self) -> None:
        self.key: list[Any] = []
        self.numbers: list[Any] = []
        self.blanks: list[Blank] = []
        self.inputs: dict[Pending, int] = {}
        self.first_results: dict[IrNode, int] = {}

    def read(self, arguments: Collection[Any]) -> None:
        key = self.key
        key.append(len(arguments))
        for x in arguments:
            kind = type(x)
            if kind is Pending and x.node:
                key.append(self.first_results[x.node] + x.index)
            elif kind is Pending:
                key.append(-1 - self.inputs.setdefault(x, len(self.inputs)))
            elif kind in _NUMBERS:
                key.append(kind)
                self.numbers.append(x)
            elif kind is tuple or kind is list:
                key.append(tuple)
                self.read(x)
            elif kind is Blank:
                key.append(kind)
                self.blanks.append(x)
            else:
                key += (kind, exact(x))


def _filler(numbers: Iterable[Any]) -> Callable[[Any], Any]:
    """Returns a function on an op's leaves that puts these, in order, in the numbers' places."""
    remaining = iter(numbers)
    return lambda leaf: next(remaining) if type(leaf) in _NUMBERS else leaf


def _unique_names(labels: dict[Value, Label]) -> dict[Value, str]:
    """Names the inputs uniquely. Of two with one name, the one that the user named keeps it."""
    numbered = sorted(enumerate(labels.items()), key=lambda item: not item[1][1].is_chosen)
    names: dict[str, Value] = {}
    for index, (value, label) in numbered:
        names[unique(label.name or f"p{index}", names)] = value
    return {value: name for name, value in names.items()}
