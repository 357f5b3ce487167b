"""Gives x * cos + cat(-second half, first half) * sin to one kernel, where IREE makes three."""

from __future__ import annotations

import itertools
import math

import torch

from explorer.graph import Op, Value, is_symbolic
from explorer.kernels.rotary import rotary
from explorer.lowering.library import attention, tiles
from explorer.lowering.library.call import Chooser
from explorer.lowering.library.strides import in_place, where_it_lies
from explorer.lowering.passes.rewriter import arguments, aten


def fused(new: Chooser, op: Op) -> Value | None:
    if op.target is not aten.add.Tensor or op.kwargs or len(op.operands) != 2:
        return None
    type, makers = op.results[0].type, map(new.maker, op.operands)
    products = [x for x in makers if x and x.target is aten.mul.Tensor and len(x.operands) == 2]
    if len(products) < 2 or len(type.shape) != 4 or is_symbolic(type.shape[3]):
        return None
    if {x.type.dtype for each in products for x in each.operands} != {torch.float32}:
        return None
    for straight, turned in itertools.permutations(products):
        orders = (itertools.permutations(each.operands) for each in (straight, turned))
        for (x, cos), (swapped, sin) in itertools.product(*orders):
            is_rows = cos.type.shape[-1:] == sin.type.shape[-1:] == type.shape[-1:]
            if x.type == type and is_rows and (ops := _swapping_halves(new, x, swapped)):
                new.origins = *ops, straight, turned, op
                return _rotary(new, x, cos, sin)
    return None


def _swapping_halves(new: Chooser, x: Value, swapped: Value) -> tuple[Op, Op] | None:
    """Returns the ops that make `swapped`, if that is cat(-second half, first half) of x."""
    cat = new.maker(swapped)
    if not cat or cat.target is not aten.cat.default or len(cat.operands) != 2:
        return None
    negation = new.maker(cat.operands[0])
    if arguments(cat)["dim"] not in (3, -1) or not negation or negation.target != aten.neg.default:
        return None
    (base, whole), half = where_it_lies(new, x), x.type.shape[3] // 2
    first = whole._replace(shape=(*whole.shape[:3], half))
    expected = [(base, first), (base, first._replace(offset=first.offset + half))]
    halves = [where_it_lies(new, part) for part in (cat.operands[1], negation.args[0])]
    return (negation, cat) if halves == expected and swapped.type == x.type else None


def _rotary(new: Chooser, x: Value, *factors: Value) -> Value | None:
    shape, width = x.type.shape, math.gcd(x.type.shape[3] // 2, tiles.vector_width(new.target))
    if math.prod(n for n in shape if not is_symbolic(n)) < attention.WIDE:
        return None
    whole = (new.emit(aten.expand.default, y, shape, shape=shape) for y in factors)
    launch = tiles.launch(new.target, x.type.numel // (2 * width), 32)
    args = in_place(new, (x, *whole))
    return new.call("rotary", rotary, args, shape, (3 * x.type.numel, 0), W=width, **launch)
