"""Finds the ops that read a reduction's result along two axes, as `s[:, None] - s[None]` does.

IREE fuses such an op with the reduction as if it read along one, and writes only the diagonal.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from typing import Any

import torch

from explorer.graph import Graph, Op, Value
from explorer.lowering.primitives import FENCE, REDUCE, RESHAPE, Primitive
from explorer.recording.shapes import schemas

aten: Any = torch.ops.aten

# For each axis of a value, the reduction's axis that runs along it. None if none does.
_Axes = tuple[Hashable, ...]
_ELEMENTWISE = {aten.broadcast_to.default, aten.to.dtype}


def crossed_reads(graph: Graph, reducing: Collection[Any]) -> Iterator[tuple[Op, int]]:
    """Yields each such op, with the index of an operand that reads the reduction along other axes
    than an earlier operand does."""
    reads: dict[Value, dict[Op, _Axes]] = {}
    for op in graph.ops:
        if len(op.results) != 1 or op.target is FENCE:
            continue
        shape = op.results[0].type.shape
        found: dict[Op, _Axes] = {}
        for place, x in enumerate(op.operands):
            moved = {key: _moved(axes, x, op) for key, axes in reads.get(x, {}).items()}
            if any(found.get(key, axes) != axes for key, axes in moved.items() if axes):
                yield op, place
            else:
                found.update((key, axes) for key, axes in moved.items() if axes)
        if op.target in reducing:
            found[op] = tuple(None if size == 1 else d for d, size in enumerate(shape))
        if any(size != 1 for size in shape):
            reads[op.results[0]] = found


def _moved(axes: _Axes, operand: Value, op: Op) -> _Axes | None:
    """Maps an operand's axes to the op's result. Returns None if IREE does not fuse through it."""
    old, new = operand.type.shape, op.results[0].type.shape
    if op.target is REDUCE:
        is_lost = any(axes[d] is not None for d in op.args[2])
        return None if is_lost else tuple(a for d, a in enumerate(axes) if d not in op.args[2])
    if op.target is aten.permute.default:
        return tuple(axes[d] for d in op.args[1])
    if op.target in (aten.view.default, RESHAPE):
        kept = tuple(axis for axis, size in zip(axes, old, strict=True) if size != 1)
        regroups = [n for n in old if n != 1] != [n for n in new if n != 1]
        each = iter([(kept, d) for d in range(len(new))] if regroups else kept)
        return tuple(None if size == 1 else next(each) for size in new)
    is_alike = old == new and (type(op.target) is Primitive or op.target is aten.slice.Tensor)
    if is_alike or op.target in _ELEMENTWISE or schemas.is_pointwise(op.target):
        return (None,) * (len(new) - len(old)) + axes
    return None
