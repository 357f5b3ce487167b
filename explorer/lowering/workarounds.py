"""Changes to a whole lowered graph that keep IREE from compiling it wrongly."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from explorer.graph import Graph, Op, TensorType, Value
from explorer.lowering.primitives import FENCE, REDUCE

aten: Any = torch.ops.aten


def with_workarounds(graph: Graph) -> Graph:
    return _with_hidden_factors(_with_hidden_terms(graph))


def _with_hidden_factors(graph: Graph) -> Graph:
    """Vulkan drivers fold `x * 0` to 0, which loses a NaN, so they must not see that zero."""
    zeros: set[Value] = set()
    ops = []
    for op in graph.ops:
        if op.target is aten.mul.Tensor and op.results[0].type.dtype.is_floating_point:
            for zero in [x for x in op.operands if x in zeros]:
                ops += _plus_hidden_zero(zero, op)
                hidden = {zero: ops[-1].results[0]}
                op = op.with_operands(lambda x, hidden=hidden: hidden.get(x, x))  # type: ignore[misc]
        is_literal_zero = op.target is aten.scalar_tensor.default and op.args[0] == 0
        if is_literal_zero or (op.operands and zeros.issuperset(op.operands)):
            zeros.update(x for x in op.results if x.type.dtype != torch.bool)
        ops.append(op)
    return replace(graph, ops=tuple(ops))


def _with_hidden_terms(graph: Graph) -> Graph:
    """MLIR's vectorizer adds a constant once where a reduction should add it n times.

    So a sum or product of something that might fold to a constant gets a zero added to it that
    the compiler cannot see through.
    """
    varying = set(graph.inputs)
    ops = []
    for op in graph.ops:
        if op.target is REDUCE and op.args[1] in ("sum", "prod") and op.args[0] not in varying:
            ops += _plus_hidden_zero(op.args[0], op)
            op = replace(op, args=(ops[-1].results[0], *op.args[1:]))
        if _surely_varies(op, varying):
            varying.update(op.results)
        ops.append(op)
    return replace(graph, ops=tuple(ops))


def _surely_varies(op: Op, varying: set[Value]) -> bool:
    """Floats are never folded away, as integers are in `x * 0` or `x == x`."""
    operands = op.operands
    if op.target is aten.where.self:
        return operands[0] in varying or varying.issuperset(operands[1:])
    if len(operands) == 1:
        return operands[0] in varying
    return any(x in varying and x.type.dtype.is_floating_point for x in operands)


def _plus_hidden_zero(value: Value, origin: Op) -> list[Op]:
    def part(name: str, target: Any, args: tuple[Any, ...], type: TensorType) -> Op:
        return replace(origin, name=name, target=target, args=args, results=(Value(type),))

    scalar = TensorType((), value.type.dtype)
    zero = part("aten.scalar_tensor", aten.scalar_tensor.default, (0,), scalar)
    hidden = part(FENCE.name, FENCE, zero.results, scalar)
    return [
        zero,
        hidden,
        part("aten.add.Tensor", aten.add.Tensor, (value, *hidden.results), value.type),
    ]
