"""Folds a batch norm's fixed statistics into the weights of the convolution before it."""

from __future__ import annotations

import torch

from explorer.graph import Graph, Op, Value
from explorer.lowering.passes.pipeline import GraphPass
from explorer.lowering.passes.rewriter import Rewriter, arguments, aten
from explorer.target import Target


def _fold_batch_norm(graph: Graph, target: Target) -> Graph:
    """A batch norm that cannot be folded becomes a scale and a shift, for an epilogue to apply."""
    new = Rewriter(graph)

    def rewrite(op: Op) -> Value | None:
        if op.target is not aten._native_batch_norm_legit_no_training.default:
            return None
        x, *statistics = op.args[:5]
        is_f32 = {each.type.dtype for each in op.operands} == {torch.float32}
        if not (is_f32 and new.gives_only_first(op)):
            return None
        scale, shift = _scale_and_shift(new, op)
        maker = new.only_maker(x)
        if maker and new.is_constant(*statistics) and _takes_scale(new, maker):
            new.origins = maker, op
            return _scaled_convolution(new, maker, scale, shift)
        scale, shift = (_along(new, each, len(x.type.shape) - 1) for each in (scale, shift))
        return new.pointwise(aten.add.Tensor, new.pointwise(aten.mul.Tensor, x, scale), shift)

    return new.run(rewrite)


def _scale_and_shift(new: Rewriter, op: Op) -> tuple[Value, Value]:
    _, weight, bias, mean, variance, _, epsilon = arguments(op).values()
    scale = new.pointwise(aten.rsqrt.default, new.pointwise(aten.add.Tensor, variance, epsilon))
    scale = scale if weight is None else new.pointwise(aten.mul.Tensor, scale, weight)
    offset = new.pointwise(aten.mul.Tensor, mean, scale)
    if bias is None:
        return scale, new.pointwise(aten.neg.default, offset)
    return scale, new.pointwise(aten.sub.Tensor, bias, offset)


def _takes_scale(new: Rewriter, op: Op) -> bool:
    if op.target is not aten.convolution.default:
        return False
    return new.is_constant(*op.args[1:3]) and not arguments(op)["transposed"]


def _scaled_convolution(new: Rewriter, op: Op, scale: Value, shift: Value) -> Value:
    x, weight, bias, *options = op.args
    weight = new.pointwise(aten.mul.Tensor, weight, _along(new, scale, len(weight.type.shape)))
    if bias is not None:
        shift = new.pointwise(aten.add.Tensor, new.pointwise(aten.mul.Tensor, bias, scale), shift)
    return new.emit(op.target, x, weight, shift, *options, shape=op.results[0].type.shape)


def _along(new: Rewriter, vector: Value, rank: int) -> Value:
    """Reshapes the vector to this rank, with its elements along the first dimension."""
    return new.reshape(vector, *vector.type.shape, *[1] * (rank - 1))


PASSES = [GraphPass("fold-batch-norm", _fold_batch_norm)]
