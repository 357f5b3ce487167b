"""Constant folding: what depends on a program's own weights alone is computed once, at load."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping
from dataclasses import replace

from explorer.graph import Graph, Op, Value, signature
from explorer.lowering.library.call import LibraryCall
from explorer.lowering.passes.pipeline import GraphPass
from explorer.lowering.passes.rewriter import aten, constant_values, permutation
from explorer.recording.shapes import schemas
from explorer.recording.torch_private import OpOverload
from explorer.target import Target

_SMALL = 2**18  # bytes; a larger result is kept only if it is little larger than its weights
_MOST_GROWTH = 1.75
_SPARE = 2**24  # bytes that all results together may take, on top of twice the weights

Weights = Mapping[Value, set[Value]]  # for each constant value, the weights that it depends on


def _fold_constants(graph: Graph, target: Target) -> Graph:
    weights = _weights_behind(graph)
    if not (wanted := _worth_keeping(graph, weights)):
        return graph
    firsts = _value_numbers(ops := graph.ancestors(wanted))
    kept = _within_budget(graph, {firsts[x] for x in wanted}, weights)
    return replace(_merged(graph, ops, firsts), at_load=frozenset(kept))


def _weights_behind(graph: Graph) -> Weights:
    """Maps each constant value to the weights that it depends on. Values after a large `expand`
    are left out, since eager would materialize them."""
    constants, weights = constant_values(graph), {x: {x} for x in graph.constants}
    for op in graph.ops if graph.constants else ():
        if op.results and op.results[0] in constants and all(x in weights for x in op.operands):
            own = {weight for x in op.operands for weight in weights[x]}
            if op.target is not aten.expand.default or _fits(op.results[0], own):
                weights.update(dict.fromkeys(op.results, own))
    return weights


def _worth_keeping(graph: Graph, weights: Weights) -> set[Value]:
    """Returns the constants to precompute. Those that only the outputs use are not among them, so
    that a matmul of two weights can still be timed."""
    makers = graph.producers()

    def is_worth_keeping(value: Value, user: Op) -> bool:
        maker = makers[value]
        maker = makers.get(maker.args[0], maker) if maker.target is aten.view.default else maker
        is_packing = isinstance(user.target, LibraryCall) and permutation(maker)
        return bool(is_packing) or (not _is_free(makers[value]) and _fits(value, weights[value]))

    varying = (op for op in graph.ops if weights.keys().isdisjoint(op.results))
    queue = [(x, op) for op in varying for x in op.operands if x in weights]
    wanted, seen = set(), set(graph.constants)
    for value, user in queue:
        if value not in graph.constants and is_worth_keeping(value, user):
            wanted.add(value)
        elif value not in seen:
            seen.add(value)
            queue += ((x, user) for x in makers[value].operands)
    return wanted


def _value_numbers(ops: Collection[Op]) -> dict[Value, Value]:
    """Maps each result to the first identical one, as in the iterations of an unrolled loop."""
    firsts: dict[Value, Value] = {}
    by_recipe: dict[object, Op] = {}
    for op in ops:
        recipe = signature(op), *(firsts.get(x, x) for x in op.operands)
        firsts.update(zip(op.results, by_recipe.setdefault(recipe, op).results, strict=True))
    return firsts


def _within_budget(graph: Graph, values: set[Value], weights: Weights) -> list[Value]:
    """Returns as many of the values as the program can afford to hold. A loop may derive another
    matrix from one weight per iteration, and the values of such a weight come last."""
    origins = {x: max(weights[x], key=_bytes, default=None) for x in graph.values() if x in values}
    counts = collections.Counter(origins.values())
    room, kept = 2 * sum(map(_bytes, graph.constants)) + _SPARE, []
    for value in sorted(origins, key=lambda x: counts[origins[x]]):
        if _bytes(value) <= room:
            room -= _bytes(value)
            kept.append(value)
    return kept


def _merged(graph: Graph, ops: Collection[Op], firsts: Mapping[Value, Value]) -> Graph:
    """Eliminates common subexpressions among `ops`, and merges their sources."""
    equals: dict[Value, list[Op]] = collections.defaultdict(list)
    for op in ops:
        equals[firsts[op.results[0]]].append(op)
    repeats = {op for each in equals.values() for op in each[1:]}
    replaced = {x: firsts[x] for op in repeats for x in op.results}

    def rewritten(op: Op) -> Op:
        each = equals.get(op.results[0], [op]) if op.results else [op]
        return op.with_operands(
            lambda x: replaced.get(x, x),
            handles=tuple(sorted({handle for x in each for handle in x.handles})),
            sources=tuple(dict.fromkeys(source for x in each for source in x.sources)),
        )

    if not repeats:
        return graph
    remaining = tuple(rewritten(op) for op in graph.ops if op not in repeats)
    return replace(graph, ops=remaining, outputs=tuple(replaced.get(x, x) for x in graph.outputs))


def _is_free(op: Op) -> bool:
    """Returns whether IREE fuses the op at no cost: it is a view, or has no tensor operand."""
    is_view = isinstance(op.target, OpOverload) and schemas.role(op.target) is schemas.Role.VIEW
    return is_view or not op.operands


def _fits(value: Value, weights: Collection[Value]) -> bool:
    return _bytes(value) <= max(_SMALL, _MOST_GROWTH * sum(map(_bytes, weights)))


def _bytes(value: Value) -> int:
    return int(value.type.numel) * value.type.dtype.itemsize


PASSES = [GraphPass("fold-constants", _fold_constants)]
