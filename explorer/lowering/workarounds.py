"""Changes to a whole lowered graph that keep IREE, or a driver, from compiling it wrongly."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from explorer.graph import Graph, Op, TensorType, Value
from explorer.lowering.primitives import FENCE, REDUCE

aten: Any = torch.ops.aten

_REDUCING = {
    *(REDUCE, aten.mm.default, aten.bmm.default, aten.convolution.default),
    *(aten.max_pool2d.default, aten.cumsum.default, aten.argmax.default, aten.argmin.default),
}

# The ops that compute a stand-in for a value, on behalf of the op that takes it.
Disguise = Callable[[Value, Op], list[Op]]


def with_workarounds(graph: Graph, device: str) -> Graph:
    graph = _disguised(graph, _constant_terms(graph), _plus_hidden_zero)
    if device == "vulkan":
        graph = _disguised(graph, _zero_factors(graph), _plus_hidden_zero)
        graph = _disguised(graph, _broadcast_reductions(graph), _fenced)
    return graph


def _constant_terms(graph: Graph) -> Iterator[tuple[Op, Value]]:
    """MLIR's vectorizer adds a constant once where a reduction should add it n times."""
    varying = set(graph.inputs)
    for op in graph.ops:
        if op.target is REDUCE and op.args[1] in ("sum", "prod") and op.args[0] not in varying:
            yield op, op.args[0]
        if _surely_varies(op, varying):
            varying.update(op.results)


def _surely_varies(op: Op, varying: set[Value]) -> bool:
    """Floats are never folded away, as integers are in `x * 0` or `x == x`."""
    operands = op.operands
    if op.target is aten.where.self:
        return operands[0] in varying or varying.issuperset(operands[1:])
    if len(operands) == 1:
        return operands[0] in varying
    return any(x in varying and x.type.dtype.is_floating_point for x in operands)


def _zero_factors(graph: Graph) -> Iterator[tuple[Op, Value]]:
    """Vulkan drivers fold `x * 0` to 0, which loses a NaN."""
    zeros: set[Value] = set()
    for op in graph.ops:
        if op.target is aten.mul.Tensor and op.results[0].type.dtype.is_floating_point:
            yield from ((op, x) for x in op.operands if x in zeros)
        is_literal_zero = op.target is aten.scalar_tensor.default and op.args[0] == 0
        if is_literal_zero or (op.operands and zeros.issuperset(op.operands)):
            zeros.update(op.results)


def _broadcast_reductions(graph: Graph) -> Iterator[tuple[Op, Value]]:
    """For SPIR-V, a reduction fused with a consumer that broadcasts it is wrong at some sizes."""
    reduced: set[Value] = set()
    for op in graph.ops:
        if op.target in _REDUCING:
            reduced.update(op.results)
        elif op.target is not FENCE:
            for x in filter(reduced.__contains__, op.operands):
                if all(result.type.numel == x.type.numel for result in op.results):
                    reduced.update(op.results)
                else:
                    yield op, x


def _disguised(graph: Graph, uses: Iterable[tuple[Op, Value]], disguise: Disguise) -> Graph:
    wanted = set(uses)
    stand_ins: dict[Value, Value] = {}
    ops: list[Op] = []

    def operand_of(op: Op) -> Callable[[Value], Value]:
        def operand(value: Value) -> Value:
            if (op, value) not in wanted:
                return value
            if value not in stand_ins:
                ops.extend(disguise(value, op))
                (stand_ins[value],) = ops[-1].results
            return stand_ins[value]

        return operand

    users = {op for op, _ in wanted}
    for op in graph.ops:
        changed = op.with_operands(operand_of(op)) if op in users else op
        ops.append(changed)
    return replace(graph, ops=tuple(ops))


def _part(origin: Op, name: str, target: Any, args: tuple[Any, ...], type: TensorType) -> Op:
    results = (Value(type),)
    return replace(origin, name=name, target=target, args=args, kwargs={}, results=results)


def _fenced(value: Value, origin: Op) -> list[Op]:
    return [_part(origin, FENCE.name, FENCE, (value,), value.type)]


def _plus_hidden_zero(value: Value, origin: Op) -> list[Op]:
    """The compiler cannot see through the fence, so the sum is not a constant to it."""
    scalar = TensorType((), value.type.dtype)
    zero = _part(origin, "aten.scalar_tensor", aten.scalar_tensor.default, (0,), scalar)
    (hidden,) = _fenced(zero.results[0], origin)
    total = _part(origin, "aten.add.Tensor", aten.add.Tensor, (value, *hidden.results), value.type)
    return [zero, hidden, total]
