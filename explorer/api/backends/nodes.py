"""The flat, read-only graph that a backend compiles, and the debug handles of its nodes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import torch

from explorer.errors import ExplorerError
from explorer.graph import Op, Source, TensorType, Value, is_symbolic, leaves
from explorer.lowering.operands import INTEGER_ARITHMETIC
from explorer.recording import torch_private
from explorer.recording.host import Blank, GeneratorRef
from explorer.recording.shapes import schemas
from explorer.recording.tracing.trace import Recording

_SIZE_ARITHMETIC = {**INTEGER_ARITHMETIC, "Pow": "aten.pow.int"}


@dataclass(frozen=True, eq=False, repr=False)
class MethodNode:
    """One operation, which stands for its own result."""

    kind: str  # "aten::add", "prim::Constant"; an input of the graph is a "prim::Param"
    inputs: tuple[MethodNode, ...] = ()  # for an ATen op, one for each parameter of its schema
    value: Any = None  # of a constant
    source: Source = field(default_factory=Source)
    type: TensorType | None = None  # if the result is one tensor
    name: str = ""  # of an input or a weight; for an op, with its overload: "aten.add.Tensor"

    def __repr__(self) -> str:
        return f"<Node {self.kind} at {self.source}>"


@dataclass(frozen=True, eq=False, repr=False)
class MethodGraph:
    """A method's flat graph. Iterating over it gives the nodes in topological order."""

    inputs: tuple[MethodNode, ...]
    nodes: tuple[MethodNode, ...]
    outputs: tuple[MethodNode, ...]
    options: Mapping[str, Any]

    def __iter__(self) -> Iterator[MethodNode]:
        return iter(self.nodes)

    def __repr__(self) -> str:
        ids = {node: f"%{index}" for index, node in enumerate((*self.inputs, *self.nodes))}
        lines = [f"graph({', '.join(f'{ids[x]} : {x.type}' for x in self.inputs)}):"]
        for node in self.nodes:
            value = node.name if torch.is_tensor(node.value) else repr(node.value)
            lines.append(
                f"  {ids[node]}{f' : {node.type}' if node.type else ''} = {node.kind}"
                f"{f'[value={value}]' if node.kind == 'prim::Constant' else ''}"
                f"({', '.join(ids[x] for x in node.inputs)})  # {node.source}"
            )
        return "\n".join([*lines, f"  return ({', '.join(ids[x] for x in self.outputs)})"])


class DebugHandles:
    """Assigns debug handles to each graph's nodes, continuing from the previous graph."""

    def __init__(self) -> None:
        self.nodes: list[MethodNode] = []  # by handle
        self._given: dict[MethodGraph, Mapping[MethodNode, int]] = {}

    def __call__(self, graph: MethodGraph) -> Mapping[MethodNode, int]:
        if not isinstance(graph, MethodGraph):
            raise ExplorerError(
                f"Debug handles are made for one method's graph, not for a {type(graph).__name__}."
            )
        if graph not in self._given:
            handles = {node: handle for handle, node in enumerate(graph, len(self.nodes))}
            self._given[graph] = MappingProxyType(handles)
            self.nodes += graph
        return self._given[graph]


class Flattening:
    """Turns recorded ops into nodes. `origins` has the recorded op's handle for each."""

    def __init__(self, recording: Recording) -> None:
        self._recording, graph = recording, recording.graph
        self._nodes: list[MethodNode] = []
        self._op: Op | None = None
        self.origins: dict[MethodNode, int] = {}
        self._known: dict[Value, MethodNode] = {
            value: MethodNode("prim::Param", (), None, self._source, value.type, graph.names[value])
            for value in graph.inputs
            if value not in recording.state
        }
        self._inputs = tuple(self._known.values())

    def graph(
        self, ops: Sequence[Op], outputs: Sequence[Value], options: Mapping[str, Any]
    ) -> MethodGraph:
        used = {*outputs, *(operand for op in ops for operand in op.operands)}
        for self._op in ops:
            self._add_op(self._op, used)
        self._op = None
        returned = tuple(map(self._node_for, outputs))
        return MethodGraph(self._inputs, tuple(self._nodes), returned, MappingProxyType(options))

    @property
    def _source(self) -> Source:
        return self._op.source if self._op else self._recording.signature.source

    def _add(self, kind: str, *inputs: MethodNode, **facts: Any) -> MethodNode:
        self._nodes.append(node := MethodNode(kind, inputs, source=self._source, **facts))
        if self._op:
            self.origins[node] = self._op.handle
        return node

    def _add_op(self, op: Op, used: Collection[Value]) -> None:
        arguments = [*op.args, *op.kwargs.values()]
        is_tuple = len(op.results) + len(op.absent) != 1
        if isinstance(op.target, torch_private.OpOverload):
            arguments = list(schemas.bind(op.target, op.args, op.kwargs).values())
            is_tuple |= any("List" in str(r.type) for r in torch_private.schema(op.target).returns)
        kind = "::".join(op.name.split(".")[:2])
        type = None if is_tuple else op.results[0].type
        node = self._add(kind, *map(self._node_for, arguments), type=type, name=op.name)
        places = (i for i in range(len(op.results) + len(op.absent)) if i not in op.absent)
        for result, place in zip(op.results, places, strict=True):
            if not is_tuple:
                self._known[result] = node
            elif result in used or not result.type.is_static:  # it may carry a size
                index = self._node_for(place)
                self._known[result] = self._add("prim::TupleIndex", node, index, type=result.type)

    def _node_for(self, argument: Any) -> MethodNode:
        if type(argument) is Value:
            if argument not in self._known:
                self._known[argument] = self._weight(argument)
            return self._known[argument]
        if type(argument) is tuple and any(map(_is_computed, leaves(argument))):
            return self._add("prim::ListConstruct", *map(self._node_for, argument))
        if type(argument) is Blank:
            layout = argument.geometry
            parts = (layout.shape, layout.strides, layout.dtype, None, None, None)
            inputs, name = map(self._node_for, parts), "aten.empty_strided"
            return self._add("aten::empty_strided", *inputs, type=layout.type, name=name)
        if is_symbolic(argument):
            return self._size(argument)
        return self._add(
            "prim::Constant", value=argument.find() if type(argument) is GeneratorRef else argument
        )

    def _weight(self, value: Value) -> MethodNode:
        weight, name = self._recording.state[value], self._recording.graph.names[value]
        return self._add("prim::Constant", value=weight.clone(), type=value.type, name=name)

    def _size(self, size: Any) -> MethodNode:
        if size.is_Integer:
            return self._node_for(int(size))
        if size.is_Symbol:
            carrier = next(value for value in self._known if size in value.type.shape)
            parts = (carrier, carrier.type.shape.index(size))
            return self._add("aten::size", *map(self._node_for, parts), name="aten.size.int")
        if type(size).__name__ not in _SIZE_ARITHMETIC:
            raise ExplorerError(
                f"A backend cannot be given the number {size}, which is computed from a dynamic "
                f"size:\n{self._source.excerpt()}\nLeave that size fixed."
            )
        node, *others = map(self._size, size.args)
        for other in others:
            name = _SIZE_ARITHMETIC[type(size).__name__]
            node = self._add("::".join(name.split(".")[:2]), node, other, name=name)
        return node


def _is_computed(leaf: Any) -> bool:
    return type(leaf) is Value or is_symbolic(leaf)
