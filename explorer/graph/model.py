"""The one data model: a graph of ops in execution order, over immutable values."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from explorer.graph.nests import exact, leaves, map_arguments
from explorer.graph.source import Frame, Source
from explorer.graph.types import TensorType


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A tensor that is defined once. Values are compared by identity."""

    type: TensorType


class Kind(enum.Enum):
    """How an op may be run: compiled freely, or in order and on the host."""

    PURE = "pure"  # a function of its operands, which a compiler may take
    RANDOM = "draw"  # advances a generator, in graph order; saved programs store this value
    DATA_DEPENDENT = "data-dependent"  # its result's shape depends on its operands' values
    PYTHON = "python"  # calls the user's function, in graph order
    ASSERTION = "assertion"  # a guard or a check: has no result, and may raise
    EFFECT = "effect"  # in MLIR: touches memory or steers control, and may take a later op's value


class Tier(enum.StrEnum):
    """What runs an op."""

    KERNEL = "kernel"  # one that the user gave for this op
    COMPILED = "compiled"
    HOST = "host"  # eager PyTorch, or a Python function


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    """One operation. `args` and `kwargs` hold values, constants and tuples of either.

    A debug handle is the position of an op among `all_ops` of the recorded graph, which is the
    table of sources. An op has those of all the recorded ops that it stands for.
    """

    name: str  # such as "aten.add.Tensor"
    args: tuple[Any, ...]
    results: tuple[Value, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    target: Any = None  # computes the op eagerly
    kind: Kind = Kind.PURE
    handles: tuple[int, ...] = ()
    sources: tuple[Source, ...] = ()
    absent: tuple[int, ...] = ()  # positions at which the target returns None, not a result
    tier: Tier | None = None  # known once a target is chosen
    regions: tuple[Graph, ...] = ()  # isolated: a region's inputs are the op's last operands

    @property
    def handle(self) -> int:
        return self.handles[0] if self.handles else -1

    @property
    def is_rewritable(self) -> bool:
        """Whether a pass may change the op: it has no effects, and no tier yet."""
        return self.kind is Kind.PURE and self.tier is None

    @property
    def operands(self) -> tuple[Value, ...]:
        found = []
        for argument in (*self.args, *self.kwargs.values()):  # hot path, so it avoids `leaves`
            if type(argument) is Value:
                found.append(argument)
            elif type(argument) in (tuple, list):
                found += [x for x in leaves(argument) if type(x) is Value]
        return tuple(found)

    @property
    def source(self) -> Source:
        return self.sources[0] if self.sources else Source()

    def with_operands(self, substitute: Callable[[Value], Any], **changes: Any) -> Op:
        def swap(leaf: Any) -> Any:
            return substitute(leaf) if type(leaf) is Value else leaf

        args, kwargs = map_arguments(swap, self.args, self.kwargs)
        return replace(self, args=args, kwargs=kwargs, **changes)

    def taking(self, operands: Iterable[Value]) -> Op:
        """Returns a copy of the op with these operands, in order."""
        remaining = iter(operands)
        return self.with_operands(lambda _: next(remaining))

    def __repr__(self) -> str:
        return f"<Op {self.name} at {self.source}>"


@dataclass(frozen=True)
class Condition:
    """A fact about symbolic sizes that the recorded ops rely on."""

    holds: Any  # a sympy relation
    source: Source


@dataclass(frozen=True, eq=False)
class Graph:
    """Ops in an order in which each value is defined before it is used.

    Names are for display: nothing that is compiled or cached depends on them.
    """

    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]
    names: Mapping[Value, str] = field(default_factory=dict)
    weights: frozenset[Value] = frozenset()  # the inputs that are a model's state, not its data
    conditions: tuple[Condition, ...] = ()
    constants: frozenset[Value] = frozenset()  # the inputs that are the same in every call
    at_load: frozenset[Value] = frozenset()  # results that are computed from those, once
    # Inputs whose memory may be overwritten, each with the value that is to take its place.
    donated: Mapping[Value, Value] = field(default_factory=dict)
    launches: tuple[Op, ...] = ()  # lowered ops, whose kernels may not be among the recorded ops

    @functools.cached_property
    def all_ops(self) -> tuple[Op, ...]:
        """The top-level ops, followed by those in their regions."""
        return (*self.ops, *(x for op in self.ops for body in op.regions for x in body.all_ops))

    @functools.cached_property
    def kernel_lines(self) -> dict[tuple[int, tuple[Frame, ...]], Op]:
        """An op that stands for each line of a user's kernel, by its call's handle and its stack.

        Their handles follow those of `all_ops`. Nothing runs them: they only link source to IR.
        """
        found: dict[tuple[int, tuple[Frame, ...]], Op] = {}
        for call in (*self.all_ops, *self.launches):
            for stack in kernel_stacks(call):
                source = replace(call.source, stack=(*call.source.stack, *stack))
                handles = (len(self.all_ops) + len(found),)
                line = Op(call.name, (), (), handles=handles, sources=(source,), tier=Tier.KERNEL)
                found.setdefault((call.handle, stack), line)
        return found

    @functools.cached_property
    def linked_ops(self) -> tuple[Op, ...]:
        """The op for each handle that a line of IR may have."""
        return (*self.all_ops, *self.kernel_lines.values())

    def sources_of(self, handles: Iterable[int]) -> tuple[Source, ...]:
        """Returns the handles' sources. A line of a kernel takes the place of the kernel's call."""
        ops = [self.linked_ops[handle] for handle in handles]
        lines = [op for op in ops if op.handle >= len(self.all_ops)]
        return tuple(dict.fromkeys(source for op in lines or ops for source in op.sources))

    def values(self) -> list[Value]:
        return [*self.inputs, *(result for op in self.ops for result in op.results)]

    def used_values(self) -> set[Value]:
        return {*self.outputs, *(operand for op in self.ops for operand in op.operands)}

    def producers(self) -> dict[Value, Op]:
        return {result: op for op in self.ops for result in op.results}

    def module_paths(self) -> set[str]:
        """Returns the paths of the modules that ops ran in. The root module's path is empty."""
        return {scope.path for op in self.all_ops for scope in op.source.scopes}

    def last_uses(self) -> dict[Op, list[Value]]:
        """Returns, for each op, the values that are dead after it."""
        last = {value: op for op in self.ops for value in (*op.results, *op.operands)}
        return {op: [x for x in {*op.operands, *op.results} if last[x] is op] for op in self.ops}

    def ancestors(self, values: Iterable[Value], known: Iterable[Value] = ()) -> list[Op]:
        """Returns, in order, the ops that compute `values` from the `known` ones."""
        given = set(known)
        needed = set(values) - given
        found = []
        for op in reversed(self.ops):
            if not needed.isdisjoint(op.results):
                found.append(op)
                needed.update(value for value in op.operands if value not in given)
        return found[::-1]


@dataclass(frozen=True, eq=False)
class Block(Graph):
    """A block of an MLIR region, or a callee. Its inputs are its arguments, followed by the outer
    values that it captures."""

    titles: tuple[str, ...] = ()  # of the frames drawn around it; adjacent blocks may share frames
    # Ops that define the arguments, from initial and loop-carried values.
    entry: tuple[Op, ...] = ()
    # Set on an op's last block: the values yielded for each result. If None, the op's results merge
    # the outputs of all its blocks.
    gives: tuple[tuple[Value, ...], ...] | None = None


def kernel_stacks(op: Op) -> tuple[tuple[Frame, ...], ...]:
    """Returns the lines of the user's kernel that an op calls or launches, with their callers."""
    return getattr(op.target, "stacks", ())


def signature(op: Op) -> tuple[Any, ...]:
    """Returns a key that is equal for ops that do the same thing to operands of the same types."""
    args, kwargs = map_arguments(
        lambda leaf: leaf.type if type(leaf) is Value else exact(leaf), op.args, op.kwargs
    )
    types = tuple(value.type for value in op.results)
    return op.target, args, tuple(kwargs.items()), types, *map(fingerprint, op.regions)


def fingerprint(graph: Graph) -> tuple[Any, ...]:
    """Returns a key that is equal for graphs that compute the same, whatever their names."""
    numbers = {value: index for index, value in enumerate(graph.inputs)}
    ops = []
    for op in graph.ops:
        ops.append((signature(op), tuple(numbers[value] for value in op.operands)))
        for result in op.results:
            numbers[result] = len(numbers)
    return (
        tuple(value.type for value in graph.inputs),
        tuple(ops),
        tuple(numbers[value] for value in graph.outputs),
    )
