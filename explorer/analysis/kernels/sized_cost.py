"""The cost of a kernel whose IR has dynamic sizes, from its lowered ops at one call's sizes."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from explorer.analysis.kernels import cost
from explorer.analysis.kernels.cost import Cost
from explorer.graph import Graph, Op, Value
from explorer.lowering import primitives
from explorer.lowering.cpu_kernels.kernel import CpuKernel

aten: Any = torch.ops.aten

_HAND_ON = (primitives.RESHAPE, primitives.FENCE, aten.broadcast_to.default)
_LOOK_UP = (primitives.GATHER_ROWS, aten.slice.Tensor)  # they read no more than they give


def of_ops(graph: Graph, positions: Collection[int]) -> Cost:
    """`graph` is a segment's, with fixed sizes. The ops at these positions are one kernel."""
    makers = {x: op for op in graph.all_ops for x in op.results}

    def in_memory(value: Value) -> Value:
        while (maker := makers.get(value)) and _is_free(maker):
            value = maker.args[0]
        return value

    ops = [op for op in map(graph.all_ops.__getitem__, positions) if not _is_free(op)]
    made = {x for op in ops for x in op.results}
    others = (x for op in graph.all_ops if not (op in ops or _is_free(op)) for x in op.operands)
    moved = {x: x for x in made.intersection(map(in_memory, (*others, *graph.outputs)))}
    for op in ops:
        read = (x for x in map(in_memory, op.operands) if x not in made and x.type.shape)
        for x in read:
            moved[x] = min(x, op.results[0], key=_bytes) if op.target in _LOOK_UP else x
    products = cost.total(map(_product_flops, ops))
    return Cost(cost.total(map(_flops, ops)), products, sum(map(_bytes, moved.values())))


def _is_free(op: Op) -> bool:
    return op.target in _HAND_ON or (cost.is_view(op) and op.target not in _LOOK_UP)


def _product_flops(op: Op) -> int | None:
    if isinstance(op.target, CpuKernel):
        return int(op.target.flops_of(op)[1])
    return cost.flops(op) if cost.is_product(op) else 0


def _flops(op: Op) -> int | None:
    if not any(x.type.dtype.is_floating_point for x in op.operands):
        return 0
    if op.target in (primitives.REDUCE, primitives.SCAN):
        return op.operands[0].type.numel
    return cost.flops(op) or 0


def _bytes(value: Value) -> int:
    return int(value.type.numel) * value.type.dtype.itemsize
