"""Gives a wide layer norm to our own kernel. IREE makes two or three of it."""

from __future__ import annotations

import torch

from explorer.graph import Graph, Op, Value, is_symbolic
from explorer.lowering.cpu_kernels.code import steps_over
from explorer.lowering.cpu_kernels.kernel import RegisterTile
from explorer.lowering.cpu_kernels.layer_norm import LayerNorm
from explorer.lowering.passes.pipeline import GraphPass
from explorer.lowering.passes.rewriter import Rewriter, aten
from explorer.target import Target

WIDTHS = range(96, 8193)  # a row must fit the stack


def _fuse_layer_norm(graph: Graph, target: Target) -> Graph:
    new, registers = Rewriter(graph), target.registers

    def rewrite(op: Op) -> Value | None:
        if op.target is not aten.native_layer_norm.default or not new.gives_only_first(op):
            return None
        x, shape, weight, bias, epsilon = op.args
        if len(shape) != 1 or is_symbolic(columns := x.type.shape[-1]) or columns not in WIDTHS:
            return None
        if not registers or any(each.type.dtype != torch.float32 for each in op.operands):
            return None
        tile = RegisterTile(1, steps_over(columns, registers.lanes), registers.lanes)
        y = new.pointwise(LayerNorm(tile=tile, columns=columns, epsilon=epsilon), x)
        y = y if weight is None else new.pointwise(aten.mul.Tensor, y, weight)
        return y if bias is None else new.pointwise(aten.add.Tensor, y, bias)

    return new.run(rewrite)


PASSES = [GraphPass("fuse-layer-norm", _fuse_layer_norm)]
