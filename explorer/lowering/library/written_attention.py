"""Finds attention that is written out: a matmul, scales and masks, a softmax, and a matmul."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from explorer.graph import Dim, Op, Value
from explorer.lowering.library import attention
from explorer.lowering.library.call import Chooser
from explorer.lowering.passes.rewriter import RESHAPES, Results, aten

_MOST_OPS = 8  # from the first matmul to the softmax
_MOST_MASKS = 3


class Mask(NamedTuple):
    tensor: Value
    fill: float | None = None  # for the scores where it is true; with None it is added
    is_inverted: bool = False


class Scores(NamedTuple):
    """A matmul times a scale, and then masked. `ops` begin with the matmul."""

    ops: tuple[Op, ...]
    scale: float = 1.0
    masks: tuple[Mask, ...] = ()


def fused(new: Chooser, op: Op) -> Results | None:
    if op.target is not aten.bmm.default or op.results[0].type.dtype != torch.float32:
        return None
    softmax = _behind_reshapes(new, op.args[0])
    if not softmax or softmax.target is not aten._softmax.default:
        return None
    shape = softmax.results[0].type.shape
    if len(shape) not in (3, 4) or softmax.args[1] not in (-1, len(shape) - 1):
        return None
    *outer, queries, keys = (1, *shape)[-4:]
    scores = _scores(new, softmax.args[0], _MOST_OPS)
    if not scores or len(scores.masks) > _MOST_MASKS:
        return None
    if {x.type.shape[1:] for x in (op.args[0], scores.ops[0].results[0])} != {(queries, keys)}:
        return None
    new.origins = *scores.ops, softmax, op
    query, key, value = (_with_heads(new, x, outer) for x in (*scores.ops[0].args, op.args[1]))
    masks = tuple(attention.as_mask(new, _as_tensor(new, x)) for x in scores.masks)
    return attention.attend(
        new, (query, new.permute(key, 0, 1, 3, 2), value), masks, scale=scores.scale,
        fills=tuple(x.fill for x in scores.masks), is_safe=False,
    )  # fmt: skip


def _is_reshape(op: Op) -> bool:
    is_same = op.target is aten.expand.default and op.args[0].type == op.results[0].type
    return is_same or op.target in RESHAPES


def _behind_reshapes(new: Chooser, x: Value) -> Op | None:
    """Returns the op that computes the value's elements, if they have no other use."""
    while (op := new.only_maker(x)) and _is_reshape(op):
        x = op.args[0]
    return op


def _with_heads(new: Chooser, x: Value, outer: list[Dim]) -> Value:
    """Returns a matmul's operand with a batch and heads, from before they were merged."""
    shape, found = (*outer, *x.type.shape[1:]), x
    while (op := new.maker(x)) and _is_reshape(op):
        x = op.args[0]
        found = x if x.type.shape == shape else found
    return new.reshape(found, *shape)


def _as_tensor(new: Chooser, mask: Mask) -> Value:
    return new.pointwise(aten.logical_not.default, mask.tensor) if mask.is_inverted else mask.tensor


def _number(new: Chooser, x: Any) -> float | None:
    """Returns a number that is not NaN, which may have been made a tensor."""
    op = new.maker(x) if type(x) is Value and not x.type.shape else None
    if op and op.target in (aten.full.default, aten.scalar_tensor.default):
        x = torch.tensor(op.args[-1], dtype=x.type.dtype).item() if _number(new, op.args[-1]) else x
    return float(x) if type(x) in (int, float) and not math.isnan(x) else None


def _scores(new: Chooser, x: Value, most_ops: int) -> Scores | None:
    if not (op := _behind_reshapes(new, x)) or x.type.dtype != torch.float32 or not most_ops:
        return None
    if op.target is aten.bmm.default:
        return Scores((op,))
    if op.results[0].type != x.type or op.kwargs:
        return None
    for source, step in _readings(new, op):
        is_whole = type(source) is Value and source.type == x.type
        if not is_whole or not (earlier := _scores(new, source, most_ops - 1)):
            continue
        earlier = earlier._replace(ops=(*earlier.ops, op))
        if isinstance(step, Mask):
            return earlier._replace(masks=(*earlier.masks, step))
        if 0 < step < math.inf and all(mask.fill is not None for mask in earlier.masks):
            masks = tuple(mask._replace(fill=(mask.fill or 0) * step) for mask in earlier.masks)
            return Scores(earlier.ops, earlier.scale * step, masks)
    return None


def _readings(new: Chooser, op: Op) -> list[tuple[Any, Mask | float]]:
    """Returns each way to see the op as scores and what is done to them: a mask or a scale."""
    found: list[tuple[Any, Mask | float]] = []
    if op.target in (aten.masked_fill.Scalar, aten.masked_fill.Tensor):
        if (fill := _number(new, op.args[2])) is not None:
            found.append((op.args[0], Mask(op.args[1], fill)))
    elif op.target is aten.div.Tensor and (divisor := _number(new, op.args[1])):
        found.append((op.args[0], 1 / divisor))
    for x, other in (op.args[-2:], op.args[:-3:-1]) if len(op.args) > 1 else ():
        number = _number(new, other)
        if op.target in (aten.mul.Tensor, aten.mul.Scalar) and number:
            found.append((x, number))
        elif op.target is aten.add.Tensor and type(other) is Value:
            found.append((x, Mask(other)))
        elif op.target is aten.where.self and number is not None:
            found.append((x, Mask(op.args[0], number, is_inverted=x is op.args[1])))
    return found
