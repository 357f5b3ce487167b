"""Passes that limit fusion: in long chains, and in a segment whose first compile has not worked."""

from __future__ import annotations

import collections
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from explorer.graph import Graph, Op, Value
from explorer.lowering.library.call import LibraryCall
from explorer.lowering.passes import barriers
from explorer.lowering.passes.pipeline import GraphPass
from explorer.lowering.primitives import FENCE, REDUCE
from explorer.target import Target

aten: Any = torch.ops.aten

_COPIED = (FENCE, aten.cat.default)  # each of their operands has a kernel of its own
_STORED = (*_COPIED, REDUCE, aten.mm.default, aten.bmm.default, aten.convolution.default)
_LONGEST_CHAIN = 120  # many numbers divide it, so an unrolled loop is cut into equal kernels


def _limit_chains(graph: Graph, target: Target) -> Graph:
    """Cuts long elementwise chains, since IREE's compile time is quadratic in a fusion's size."""
    depths: dict[Value, int] = {}
    uses: list[barriers.Use] = []
    for op in graph.ops:
        own = [depths.get(x, 0) for x in op.operands]
        uses += ((op, place) for place, depth in enumerate(own) if depth >= _LONGEST_CHAIN)
        if op.target not in _STORED and not isinstance(op.target, LibraryCall):
            depth = max((x for x in own if x < _LONGEST_CHAIN), default=0) + 1
            depths.update(dict.fromkeys(op.results, depth))
    return barriers.inserted(graph, uses, barriers.fence)


def limit_fan_in(most: int) -> GraphPass:
    name = f"limit-fan-in{{most={most}}}"
    return GraphPass(name, lambda graph, _: _with_fan_in_of(graph, most), on_segments=True)


def unfuse(handles: Collection[int]) -> GraphPass:
    """Returns a pass that stops the ops with these handles from fusing into their users."""

    def apply(graph: Graph, _: object) -> Graph:
        chosen = {x for op in graph.ops if op.handle in handles for x in op.results}
        uses = ((op, n) for op in graph.ops for n, x in enumerate(op.operands) if x in chosen)
        return barriers.inserted(graph, uses, barriers.fence)

    return GraphPass("unfuse", apply, on_segments=True)


def _with_fan_in_of(graph: Graph, most: int) -> Graph:
    """Inserts fences until each op reads about `most` tensors at most, through its fused producers.

    It assumes that every op is fused with all that it can reach, so IREE's kernels bind no more.
    """
    uses = collections.Counter((*graph.outputs, *(x for op in graph.ops for x in op.operands)))
    uses.update(graph.outputs)
    behind = {value: frozenset({value}) for value in graph.inputs}
    fenced: dict[Value, Value] = {}
    ops: list[Op] = []

    def reach(op: Op) -> frozenset[Value]:
        return frozenset().union(*(behind[fenced.get(x, x)] for x in op.operands))

    def fence(value: Value, origin: Op) -> None:
        if value not in fenced:
            ops.extend(barriers.fence(value, origin))
            (fenced[value],) = ops[-1].results
            behind[fenced[value]] = frozenset(ops[-1].results)

    scalar_operands = 0  # IREE also joins scalar ops that are merely adjacent
    for op in graph.ops:
        fusible = () if op.target in _COPIED else op.operands
        for operand in sorted(fusible, key=lambda x: -len(behind[x])):
            if len(behind[operand]) < 2 or len(reach(op)) <= most:
                break
            fence(operand, op)
        ops.append(op.with_operands(lambda x: fenced.get(x, x)))
        read = frozenset() if op.target in _COPIED else reach(op)
        for result in op.results:
            is_stored = uses[result] > 1 or op.target in _STORED
            behind[result] = read | {result} if is_stored else read
            if result.type.numel == 1 and read:
                scalar_operands += len(op.operands) + 1
                if scalar_operands > most and len(op.results) == 1:
                    inner, scalar_operands = Value(result.type), 0
                    fenced_result = replace(barriers.fence(inner, op)[0], results=(result,))
                    ops[-1:] = replace(ops[-1], results=(inner,)), fenced_result
                    behind[result] = frozenset({result})
    return replace(graph, ops=tuple(ops))


PASSES = [GraphPass("limit-chains", _limit_chains, on_segments=True)]
