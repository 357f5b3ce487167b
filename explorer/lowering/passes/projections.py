"""Merges the products that give attention its query, key and value into one wider product."""

from __future__ import annotations

import collections

from explorer.graph import Graph, Op, Value
from explorer.lowering.library import matmuls
from explorer.lowering.library.linear import Linear, as_linear
from explorer.lowering.passes.pipeline import GraphPass
from explorer.lowering.passes.rewriter import Rewriter, aten, typical
from explorer.target import Target

_FEWEST = 3
_MOST = 4  # more would be experts or heads, which a profile should tell apart


def _merge_projections(graph: Graph, target: Target) -> Graph:
    new = Rewriter(graph)
    alike: dict[object, list[Linear]] = collections.defaultdict(list)
    for op in graph.ops if graph.constants else ():
        if (x := as_linear(new, op, target)) and _is_mergeable(new, x):
            alike[x.x, x.is_transposed, x.bias is None].append(x)
    groups = {
        x.ops[0]: each for each in alike.values() if _FEWEST <= len(each) <= _MOST for x in each
    }

    def rewrite(op: Op) -> Value | None:
        if not (group := groups.get(op)):
            return None
        new.origins = [each for x in group for each in x.ops]
        merged, new.origins = _merged(new, group), (op,)
        before = group[: [x.ops[0] for x in group].index(op)]
        return new.narrow(merged, 1, sum(x.columns for x in before), op.results[0].type.shape[1])

    return new.run(rewrite)


def _is_mergeable(new: Rewriter, linear: Linear) -> bool:
    """Its weights must be there before the first of the products. A few rows gain nothing."""
    x, matrix, _, bias, scale, _ = linear
    rows, weights = typical(x.type.shape[0]), {matrix, bias} - {None}
    is_plain = scale is None and matrix.type.dtype == x.type.dtype
    has_row = bias is None or bias.type.shape == (linear.columns,)
    is_large = rows > matmuls.FEW_ROWS and rows * matrix.type.numel >= matmuls.WORTH_PACKING
    return is_plain and has_row and is_large and weights <= new.graph.constants


def _merged(new: Rewriter, group: list[Linear]) -> Value:
    x, _, is_transposed, *_ = group[0]
    matrix = new.cat([each.matrix for each in group], int(not is_transposed))
    matrix = new.permute(matrix, 1, 0) if is_transposed else matrix
    shape = x.type.shape[0], matrix.type.shape[1]
    if biases := [each.bias for each in group if each.bias]:
        return new.emit(aten.addmm.default, new.cat(biases, 0), x, matrix, shape=shape)
    return new.emit(aten.mm.default, x, matrix, shape=shape)


PASSES = [GraphPass("merge-projections", _merge_projections)]
