"""Restates a small graph with symbolic sizes, so that one binary serves every size."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from explorer.graph import (
    Graph,
    Kind,
    Op,
    Sizes,
    Source,
    TensorType,
    Value,
    leaves,
    map_arguments,
    map_leaves,
)
from explorer.recording.geometry import Geometry
from explorer.recording.shapes import inference, schemas
from explorer.recording.shapes.symbols import Symbols, fixed_symbol
from explorer.recording.torch_private import OpOverload

_SHAPE_PARAMETERS = ("size", "shape", "input_sizes")


def generalized(graph: Graph) -> tuple[Graph, Sizes] | None:
    """A graph that equals this one at the returned sizes, with as many sizes free as its ops allow.

    Equal sizes share a symbol. The result is only ever run at these sizes; it pays off because
    another graph, with other sizes, turns into the same MLIR. A size that no input has comes in as
    the length of a further input.
    """
    if any(op.kind is not Kind.PURE for op in graph.ops):
        return None
    taken = [size for value in graph.inputs for size in value.type.shape]
    made = [size for op in graph.ops if _takes_a_shape(op) for size in op.results[0].type.shape]
    free = dict.fromkeys(size for size in (taken or made) if size > 1)
    while free:
        symbols = Symbols(Source)
        by_size = {size: symbols.new_size(size) for size in free}
        try:
            general = _with_symbols(graph, by_size, symbols)
        except Exception:  # an op that cannot reason about symbolic sizes
            return None
        fixed = {fixed_symbol(condition) for condition in symbols.conditions.values()} - {None}
        if not fixed:
            return general, symbols.examples
        free = dict.fromkeys(size for size in free if by_size[size] not in fixed)
    return None


def _takes_a_shape(op: Op) -> bool:
    parameters = schemas.parameters(op.target) if isinstance(op.target, OpOverload) else ()
    return any(name in _SHAPE_PARAMETERS for name, *_ in parameters)


def _with_symbols(graph: Graph, by_size: dict[int, Any], symbols: Symbols) -> Graph:
    def general(shape: Any) -> Any:
        return map_leaves(lambda size: by_size.get(size, size), shape)

    values = {x: Value(TensorType(general(x.type.shape), x.type.dtype)) for x in graph.inputs}
    ops: list[Op] = []
    for recorded in graph.ops:
        op = recorded.with_operands(values.__getitem__)
        names = [name for name, *_ in schemas.parameters(op.target)]
        args = tuple(
            general(x) if n in _SHAPE_PARAMETERS else x
            for n, x in zip(names, op.args, strict=False)
        )
        described = map_arguments(
            lambda x: Geometry.contiguous(x.type) if isinstance(x, Value) else x, args, op.kwargs
        )
        found = list(leaves(inference.infer(op.target, *described, symbols)))
        types = [geometry.type for i, geometry in enumerate(found) if i not in op.absent]
        if [each.resolved(symbols.examples) for each in types] != [
            x.type for x in recorded.results
        ]:
            raise ValueError("the symbolic shapes disagree with the real ones")
        values.update(zip(recorded.results, map(Value, types), strict=True))
        ops.append(replace(op, args=args, results=tuple(values[x] for x in recorded.results)))
    inputs, outputs = (tuple(values[x] for x in side) for side in (graph.inputs, graph.outputs))
    carried = {size for value in inputs for size in value.type.shape}
    lengths = (Value(TensorType((s,), torch.float32)) for s in by_size.values() if s not in carried)
    return Graph((*inputs, *lengths), tuple(ops), outputs)
