"""Takes the wide loads away from a GPU kernel whose tensors may not start at an aligned address.

IREE makes a contiguous slice a view of its base, and has a kernel write straight into its part of a
concatenation. Which elementwise ops it drops on the way is not known, so a tensor is suspect if it
has as many elements as a misaligned part.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from explorer.graph import Graph, Op, TensorType
from explorer.lowering.library.call import LibraryCall
from explorer.lowering.passes.rewriter import arguments, aten
from explorer.target import Target

_BYTES = 16


def _parts(op: Op) -> Iterator[tuple[TensorType, TensorType, Any]]:
    """Yields a part, its whole, and the part's offset in elements if it is contiguous there."""
    if op.target not in _CUTS or not op.results:
        return
    given, first, result = arguments(op), op.operands[0].type, op.results[0].type
    if op.target is aten.constant_pad_nd.default:
        for dim, before in enumerate(given["pad"][::2], 1):
            for part, whole in ((first, result), (result, first)):
                yield part, whole, before * _step(part, -dim)
    elif op.target is aten.cat.default:
        starts = itertools.accumulate((x.type.numel for x in op.operands), initial=0)
        yield from ((x.type, result, at) for x, at in zip(op.operands, starts, strict=False))
    else:
        part = op.operands[1].type if "src" in given else result
        start, size = given.get("start") or given.get("index") or 0, first.shape[given["dim"]]
        start = start + size if type(start) is int and start < 0 else start
        yield part, first, start * (part.numel if "index" in given else _step(part, given["dim"]))


_CUTS = (
    *(aten.slice.Tensor, aten.select.int, aten.slice_scatter.default, aten.select_scatter.default),
    *(aten.cat.default, aten.constant_pad_nd.default),
)


def _step(type: TensorType, dim: int) -> Any:
    return type.numel // type.shape[dim] if type.shape[dim] else 0


def check_alignment(graph: Graph, target: Target) -> Graph:
    if not target.gpu or not any(isinstance(op.target, LibraryCall) for op in graph.ops):
        return graph
    parts = [each for op in graph.ops for each in _parts(op)]
    suspect = {x.numel for x, _, offset in parts if offset * x.dtype.itemsize % _BYTES != 0}
    while more := {x.numel for x, whole, _ in parts if whole.numel in suspect} - suspect:
        suspect |= more

    def checked(op: Op) -> Op:
        sizes = (x.type.numel for x in (*op.operands, *op.results))
        if isinstance(op.target, LibraryCall) and not suspect.isdisjoint(sizes):
            return replace(op, target=replace(op.target, is_aligned=False))
        return op

    ops = tuple(map(checked, graph.ops))
    return graph if ops == graph.ops else replace(graph, ops=ops)
