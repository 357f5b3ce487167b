"""Work that has been recorded but not run, and its extraction as a graph."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from explorer.graph import Graph, Kind, Op, Sizes, Source, TensorType, Value, leaves, map_arguments
from explorer.recording import host
from explorer.recording.torch_private import OpOverload, op_name, plain_eager

_clock = itertools.count()


@dataclass(eq=False, slots=True)
class IrNode:
    """A recorded call. It refers only to its operands, so dead nodes are garbage-collected."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    types: tuple[TensorType, ...]
    source: Source
    kind: Kind = Kind.PURE
    absent: tuple[int, ...] = ()
    known: list[Any] | None = None  # the results, if the op had to run as it was recorded
    error: Exception | None = None  # it has failed, or depends on a node that has
    is_counted: bool = False  # towards the op limit: it is a call, not part of a view or a write
    regions: tuple[Graph, ...] = ()
    order: float = field(default_factory=_clock.__next__)

    @property
    def operands(self) -> list[Pending]:
        found = []
        for x in (*self.args, *self.kwargs.values()) if self.kwargs else self.args:
            if type(x) is Pending:  # a hot path, so only a nested list goes through `leaves`
                found.append(x)
            elif type(x) in (tuple, list):
                found += [y for y in leaves(x) if type(y) is Pending]
        return found

    def results(self) -> list[Pending]:
        return [Pending(type, self, index) for index, type in enumerate(self.types)]


@dataclass(eq=False, slots=True)
class Label:
    """How a storage's data is shown when it is the input of a graph."""

    name: str = ""
    is_chosen: bool = False  # by the user, not from a module's attribute
    is_weight: bool = False


@dataclass(eq=False, slots=True)
class Pending:
    """An immutable value: either a node's result, or `data` that exists."""

    type: TensorType
    node: IrNode | None = None
    index: int = 0
    data: Any = None
    label: Label | None = None

    def settle(self, data: Any) -> None:
        self.data, self.node = data, None


def now() -> float:
    """Returns a timestamp. Nodes that are recorded later have a greater `order`."""
    return next(_clock)


def nodes_behind(
    values: Iterable[Pending],
    effects: Iterable[IrNode] = (),
    is_wanted: Callable[[IrNode], bool] = bool,
) -> list[IrNode]:
    """Returns the effects and every node that they or the values need, in recording order."""
    stack = [value.node for value in values if value.node and is_wanted(value.node)]
    stack += effects
    seen = set(stack)
    while stack:
        for operand in stack.pop().operands:
            if operand.node and operand.node not in seen and is_wanted(operand.node):
                seen.add(operand.node)
                stack.append(operand.node)
    return sorted(seen, key=operator.attrgetter("order"))


def evaluate(values: Sequence[Pending], sizes: Sizes, results: dict[IrNode, Any]) -> list[Tensor]:
    """Computes the values in eager PyTorch. `results` caches the nodes that have run."""

    def fetch(leaf: Any) -> Any:
        if type(leaf) is not Pending:
            return leaf
        data = results[leaf.node][leaf.index] if leaf.node else leaf.data
        return host.as_contiguous(data) if isinstance(data, Tensor) else data.to_host()

    with plain_eager():
        for node in nodes_behind(values):
            if node not in results:
                results[node] = node.known or host.run(node, fetch, sizes)
        return [fetch(value) for value in values]


class Extraction:
    """A graph of recorded nodes. It holds no data, and later recording cannot change it."""

    def __init__(self, nodes: Sequence[IrNode], inputs: Iterable[Pending] = ()) -> None:
        self.inputs: dict[Pending, Value] = {pending: Value(pending.type) for pending in inputs}
        self.ops: dict[IrNode, Op] = {}
        inner_handles = itertools.count(len(nodes))
        for handle, node in enumerate(nodes):
            args, kwargs = map_arguments(self._convert, node.args, node.kwargs)
            target, results = node.target, tuple(map(Value, node.types))
            name = op_name(target) if isinstance(target, OpOverload) else target.name
            facts = target, node.kind, (handle,), (node.source,), node.absent
            regions = node.regions and tuple(numbered(x, inner_handles) for x in node.regions)
            self.ops[node] = Op(name, args, results, kwargs, *facts, regions=regions)

    def value(self, pending: Pending) -> Value:
        if pending.node and pending not in self.inputs:
            return self.ops[pending.node].results[pending.index]
        if pending not in self.inputs:
            self.inputs[pending] = Value(pending.type)
        return self.inputs[pending]

    def graph(self, outputs: Iterable[Pending]) -> Graph:
        results = tuple(self.value(output) for output in outputs)
        return Graph(tuple(self.inputs.values()), tuple(self.ops.values()), results)

    def _convert(self, leaf: Any) -> Any:
        return self.value(leaf) if type(leaf) is Pending else leaf


def numbered(region: Graph, handles: Iterator[int]) -> Graph:
    """Returns the graph with these handles, in the order of `Graph.all_ops`."""
    ops = [replace(op, handles=(next(handles),)) for op in region.ops]
    inner = (replace(op, regions=tuple(numbered(x, handles) for x in op.regions)) for op in ops)
    return replace(region, ops=tuple(inner))
