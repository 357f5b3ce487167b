"""Constant folding: what depends on a program's own weights alone is computed once, at load."""

from __future__ import annotations

from dataclasses import replace

from explorer.graph import Graph, Op, Value
from explorer.lowering.cpu_kernels.kernel import CpuKernel
from explorer.lowering.passes.pipeline import GraphPass
from explorer.lowering.passes.rewriter import constant_values, permutation
from explorer.recording.shapes import schemas
from explorer.recording.torch_private import OpOverload
from explorer.target import Target

_SMALL = 2**18  # bytes; a larger result is kept only if it is little larger than its weights
_MOST_GROWTH = 1.75


def _fold_constants(graph: Graph, target: Target) -> Graph:
    """What only the outputs need stays, so that a product of two weights can still be timed."""
    constants, makers = constant_values(graph), graph.producers()
    weights = {x: {x} for x in graph.constants}  # that each constant is made of
    for op in graph.ops if graph.constants else ():
        if op.results and op.results[0] in constants:
            own = {weight for x in op.operands for weight in weights[x]}
            weights.update(dict.fromkeys(op.results, own))

    def is_worth_keeping(value: Value, user: Op) -> bool:
        room = max(_SMALL, _MOST_GROWTH * sum(map(_bytes, weights[value])))
        is_packing = isinstance(user.target, CpuKernel) and permutation(makers[value])
        return bool(is_packing) or (not _is_free(makers[value]) and _bytes(value) <= room)

    varying = (op for op in graph.ops if constants.isdisjoint(op.results))
    queue = [(x, op) for op in varying for x in op.operands if x in weights]
    at_load, seen = set(), set(graph.constants)
    for value, user in queue:
        if value not in graph.constants and is_worth_keeping(value, user):
            at_load.add(value)
        elif value not in seen:
            seen.add(value)
            queue += ((x, user) for x in makers[value].operands)
    return replace(graph, at_load=frozenset(at_load)) if at_load else graph


def _is_free(op: Op) -> bool:
    """A view costs IREE's kernels nothing, and nor does a tensor that is made of no other."""
    is_view = isinstance(op.target, OpOverload) and schemas.role(op.target) is schemas.Role.VIEW
    return is_view or not op.operands


def _bytes(value: Value) -> int:
    return int(value.type.numel) * value.type.dtype.itemsize


PASSES = [GraphPass("fold-constants", _fold_constants)]
