"""The graph interface that a pass written as a plain function is given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from explorer.errors import ExplorerError
from explorer.graph import Value, leaves, map_leaves
from explorer.graph.text import graph_text
from explorer.lowering.user_passes import functions
from explorer.lowering.user_passes.mutable_graph import EditableOp, MutableGraph


class GraphEditor:
    """A graph of ATen ops that a pass reads and changes. Ops that nothing uses are removed."""

    def __init__(self, graph: MutableGraph, sizing: functions.Sizing) -> None:
        self._graph, self._sizing = graph, sizing
        self._inputs = set(graph.original.inputs)

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The arguments, and then the weights."""
        return self._graph.original.inputs

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self._graph.outputs

    @property
    def ops(self) -> list[EditableOp]:
        """A new list of the ops, in execution order."""
        graph = self._graph
        nodes = {node.op: node for node in graph.nodes}
        return [nodes[op] for op in graph.graph().ops]

    def find(self, *names: str) -> list[EditableOp]:
        """Returns the ops that have one of these names. "aten.add" and "add" both stand for all
        overloads, such as "aten.add.Tensor"."""
        wanted = {str(x).replace("::", ".").removesuffix(".default") for x in names}
        return [node for node in self.ops if wanted & _spellings(node.name)]

    def producer(self, value: Any) -> EditableOp | None:
        """Returns the op that computes the value, or None for an input or a Python number."""
        return self._graph.producers.get(self._own(value)) if _is_value(value) else None

    def users(self, value: Value | EditableOp) -> list[EditableOp]:
        """Returns the ops that take the value. It may also be one of `outputs`."""
        return sorted(self._graph.users[self._own(value)], key=lambda node: node.position)

    def is_weight(self, value: Any) -> bool:
        return type(value) is Value and value in self._graph.original.weights

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Records a PyTorch function or a kernel on values of this graph, and returns the new value
        or a tuple of them. Its ops join the graph once `replace` is given one."""
        given = map_leaves(lambda x: self._own(x) if _is_value(x) else x, (args, *kwargs.values()))

        def called(args: Any, *values: Any) -> Any:
            return function(*args, **dict(zip(kwargs, values, strict=True)))

        recorded = functions.record(called, given, self._sizing)
        functions.require_pure(recorded)
        if recorded.assumption is not None:
            raise ExplorerError(
                f"the new ops are right only if {recorded.assumption}, and that size is dynamic"
            )
        values = self._graph.insert(recorded.graph, [x for x in leaves(given) if type(x) is Value])
        return map_leaves(lambda x: values[x] if type(x) is Value else x, recorded.result)

    def replace(self, old: Value | EditableOp, new: Any) -> None:
        """Makes the users of `old` take `new` instead, but for the ops that compute `new`. An op
        with several results is replaced by a tuple."""
        is_several = isinstance(old, EditableOp) and isinstance(new, tuple | list)
        olds, news = (
            (old.results, new) if isinstance(old, EditableOp) and is_several else ([old], [new])
        )
        if len(olds) != len(news):
            raise ExplorerError(f"{old} has {len(olds)} results, and was given {len(news)}")
        pairs = [(self._own(x), self._own(y)) for x, y in zip(olds, news, strict=True)]
        for before, after in pairs:
            if before.type != after.type:
                raise ExplorerError(
                    f"replace() was given a value of {after.type} for one of {before.type}. "
                    "Their shapes and dtypes must be equal"
                )
            if fixed := self._graph.effect_in_the_way([before], [after]):
                raise ExplorerError(
                    f"the new value needs {fixed.name} at {fixed.source}, which comes after the "
                    "old one and cannot be moved"
                )
        self._graph.replace(pairs)

    def _own(self, thing: Any) -> Value:
        value = thing.result if isinstance(thing, EditableOp) else thing
        if type(value) is not Value:
            raise ExplorerError(
                f"{value!r} was given where a value of the graph is needed. Make "
                "new values with graph.call(function, *values)"
            )
        if value not in self._graph.producers and value not in self._inputs:
            raise ExplorerError(
                "a value of another graph was given. Each compile, and each branch or loop body, "
                "has values of its own"
            )
        return value

    def __repr__(self) -> str:
        return str(graph_text(self._graph.graph()))


def _is_value(thing: object) -> bool:
    return isinstance(thing, Value | EditableOp)


def _spellings(name: str) -> set[str]:
    packet = name.split(".")[:2]
    return {name, name.partition(".")[2], ".".join(packet), packet[-1], packet[-1].lstrip("_")}
