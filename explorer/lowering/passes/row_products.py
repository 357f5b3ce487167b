"""Gives a few rows times a large matrix to our own kernel, with the matrix as it lies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from explorer.graph import Graph, Op, Value
from explorer.lowering.passes.pipeline import GraphPass
from explorer.lowering.row_product import WIDENINGS, RowProduct
from explorer.target import Registers, Target

aten: Any = torch.ops.aten

LARGE_MATRIX = 2**16  # elements; a smaller one is better fused with its neighbours
_MOST_ROWS = 4


def _with_row_products(graph: Graph, target: Target) -> Graph:
    if not target.registers:
        return graph
    producers = graph.producers()
    ops = tuple(_as_row_product(op, producers, target.registers) or op for op in graph.ops)
    if ops == graph.ops:
        return graph
    return replace(graph, ops=tuple(replace(graph, ops=ops).ancestors(graph.outputs)))


def _as_row_product(op: Op, producers: Mapping[Value, Op], registers: Registers) -> Op | None:
    if op.target is not aten.mm.default or not all(x.type.is_static for x in op.operands):
        return None
    x, matrix = op.operands
    if x.type.dtype != torch.float32 or x.type.shape[0] > _MOST_ROWS:
        return None
    (rows, depth), (_, columns), is_transposed = x.type.shape, matrix.type.shape, False
    while (maker := producers.get(matrix)) and _is_done_in_passing(maker):
        matrix, is_transposed = (
            maker.args[0],
            is_transposed ^ (maker.target is aten.permute.default),
        )
    product = RowProduct(rows, depth, columns, is_transposed, matrix.type.dtype, registers)
    if matrix.type.numel < LARGE_MATRIX or not product.is_possible:
        return None
    return replace(op, name=product.name, args=(x, matrix), target=product)


def _is_done_in_passing(op: Op) -> bool:
    """A transposition, or an exact widening."""
    if op.target is aten.permute.default:
        return tuple(op.args[1]) == (1, 0)
    is_to_f32 = op.target is aten.to.dtype and op.results[0].type.dtype == torch.float32
    return is_to_f32 and op.args[0].type.dtype in WIDENINGS


PASSES = [GraphPass("row-products", _with_row_products, on_segments=True)]
