"""Finds the ops that make the compiler reject a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from explorer.compiler.compilation import Rejected, compile_mlir
from explorer.graph import Graph, Op, TensorType, Value, signature
from explorer.graph.sizes import symbols_of
from explorer.lowering import printer
from explorer.target import Target


def guilty_ops(graph: Graph, rejection: Rejected, target: Target) -> dict[Any, str]:
    """Returns the compiler's error for each op that it rejects even alone, by signature.

    The result is empty if only the way in which the ops were fused fails.
    """
    distinct = list({signature(op): op for op in graph.ops}.values())
    found = _bisect(named_ops(graph, rejection), target) or _bisect(distinct, target)
    alike = {key[0] for key in found}
    return found | _bisect(
        [op for op in distinct if op.target in alike and signature(op) not in found], target
    )


def named_ops(graph: Graph, rejection: Rejected) -> list[Op]:
    return [graph.ops[position] for position in rejection.positions if position < len(graph.ops)]


def _bisect(ops: Sequence[Op], target: Target) -> dict[Any, str]:
    if not ops:
        return {}
    apart = _unfused(ops)
    try:
        compile_mlir(printer.for_compiler(apart), target, optimize=False)
    except Rejected as rejection:
        if len(ops) == 1:
            return {signature(ops[0]): rejection.summary}
        first = [op for position, op in enumerate(ops) if position in rejection.positions[:1]]
        first = first or list(ops[: len(ops) // 2])
        return _bisect(first, target) | _bisect([op for op in ops if op not in first], target)
    return {}


def _unfused(ops: Sequence[Op]) -> Graph:
    """Returns a graph of the ops, each with inputs of its own, so that none can be fused."""
    alone = [op.with_operands(lambda value: Value(value.type), handles=(0,)) for op in ops]
    symbols = dict.fromkeys(symbol for op in ops for symbol in symbols_of(op))
    sizes = [Value(TensorType((symbol,), torch.float32)) for symbol in symbols]
    inputs = (*sizes, *(operand for op in alone for operand in op.operands))
    return Graph(inputs, tuple(alone), tuple(result for op in alone for result in op.results))
