"""The ops that multiply rows by a matrix, seen alike."""

from __future__ import annotations

from typing import NamedTuple

import torch

from explorer.graph import Op, Value
from explorer.lowering.passes.rewriter import Rewriter, arguments, aten, permutation
from explorer.lowering.rules import chunks
from explorer.target import Target

_NARROW = (torch.bfloat16, torch.float16, torch.int8)  # which a kernel widens as it reads
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Linear(NamedTuple):
    """x @ matrix * scale + bias, with the matrix as it lies in memory."""

    x: Value
    matrix: Value
    is_transposed: bool
    bias: Value | None
    scale: Value | None
    ops: tuple[Op, ...]  # the product, and the transpositions and widenings that it takes in

    @property
    def columns(self) -> int:
        return self.matrix.type.shape[not self.is_transposed]

    @property
    def depth(self) -> int:
        return self.matrix.type.shape[self.is_transposed]


def as_linear(new: Rewriter, op: Op, target: Target) -> Linear | None:
    bias = scale = None
    if op.target is aten.mm.default:
        x, matrix = op.args
    elif op.target is aten.addmm.default and arguments(op)["alpha"] == arguments(op)["beta"] == 1:
        bias, x, matrix = op.args
    elif op.target is aten._weight_int8pack_mm.default:
        x, matrix, scale = op.args
    else:
        return None
    if x.type.dtype not in _FLOATS or not matrix.type.is_static or not op.is_rewritable:
        return None
    is_transposed, ops = scale is not None, [op]
    while (maker := new.maker(matrix)) and (permutation(maker) == (1, 0) or _widens(maker)):
        if maker.args[0].type.dtype not in target.dtypes:
            break
        matrix, is_transposed = maker.args[0], is_transposed ^ (not _widens(maker))
        ops.append(maker)
    found = Linear(x, matrix, is_transposed, bias, scale, tuple(ops))
    return None if found.depth > chunks.MAX_UNSPLIT_K else found


def _widens(op: Op) -> bool:
    """Exactly."""
    if op.target is not aten._to_copy.default:
        return False
    old, new = op.args[0].type.dtype, op.results[0].type.dtype
    return old in _NARROW and new in _FLOATS and old.itemsize < new.itemsize
