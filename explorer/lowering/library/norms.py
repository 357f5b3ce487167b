"""Gives wide norms to one kernel each, where IREE makes two or three. On a GPU it does so for
softmax and reductions too, since IREE gives a whole row to one thread there."""

from __future__ import annotations

import math
from typing import Any

import torch

from explorer.graph import Op, Value, is_symbolic
from explorer.kernels import norm
from explorer.language import ceil_div
from explorer.language.kernel import Kernel
from explorer.lowering.library import tiles
from explorer.lowering.library.call import Chooser
from explorer.lowering.passes.rewriter import Results, arguments, aten, typical

WIDTHS = range(96, 32769)  # past that, one accumulator's rounding error would show
LARGE = 2**12  # elements
_REDUCTIONS = {aten.sum.dim_IntList: "sum", aten.mean.dim: "mean", aten.amax.default: "amax"}


def _by_rows(
    new: Chooser, label: str, kernel: Kernel, args: tuple[Any, ...], flops: int, **parameters: Any
) -> Value:
    """`flops` are those for each element."""
    type = args[0].type
    shape = type.shape[:-1] if kernel is norm.reduce_rows else type.shape
    return new.call(
        label, kernel, args, shape, (flops * type.numel, 0), **_launch(new, args[0]), **parameters
    )


def _launch(new: Chooser, x: Value) -> dict[str, Any]:
    (*rows, columns), width = x.type.shape, tiles.vector_width(new.target)
    threads, work = (tiles.row_threads(columns, new.target), 1), 16 * ceil_div(columns, width)
    return {"W": width, **tiles.launch(new.target, math.prod(rows), work, threads)}


def _has_wide_rows(x: Value) -> bool:
    is_fixed = bool(x.type.shape) and not is_symbolic(x.type.shape[-1])
    return is_fixed and x.type.dtype == torch.float32 and x.type.shape[-1] in WIDTHS


def layer_norm(new: Chooser, op: Op) -> Value | Results | None:
    if op.target is not aten.native_layer_norm.default:
        return None
    x, shape, weight, bias, epsilon = op.args
    if len(shape) != 1 or not all(map(_has_wide_rows, op.operands)):
        return None
    if new.target.gpu and not new.gives_only_first(op):
        return None
    y = _by_rows(new, "layer_norm", norm.norm, (x, ()), 5, epsilon=epsilon)
    y = y if weight is None else new.pointwise(aten.mul.Tensor, y, weight)
    y = y if bias is None else new.pointwise(aten.add.Tensor, y, bias)
    if new.gives_only_first(op):
        return y
    types, flops = [each.type for each in op.results[1:]], (4 * x.type.numel, 0)
    return y, *new.call_for(
        "layer_norm_statistics", norm.statistics, (x,), types, flops, epsilon=epsilon,
        **_launch(new, x),
    )  # fmt: skip


def layer_norm_gradient(new: Chooser, op: Op) -> Value | None:
    """Replaces the gradient of the input. Those of the weight and the bias are plain sums."""
    if op.target is not aten.native_layer_norm_backward.default or 0 in op.absent:
        return None
    gradient, x, shape, means, scales, weight, *_ = op.args
    if len(shape) != 1 or not (_has_wide_rows(x) and new.is_f32_on_cpu(*op.operands)):
        return None
    args = gradient, x, means, scales, weight, ()
    return _by_rows(new, "layer_norm_gradient", norm.norm_gradient, args, 13)


def rms_norm(new: Chooser, op: Op) -> Value | None:
    """Matches x * rsqrt(mean(x ** 2) + epsilon), which is also what `rms_norm` is recorded as."""
    if op.target is not aten.mul.Tensor or len(op.operands) != 2:
        return None
    for x, factor in (op.operands, op.operands[::-1]):
        chain: list[Op] = []
        for targets in _RMS_CHAIN:
            maker = new.maker(chain[-1].args[0] if chain else factor)
            if not maker or maker.target not in targets or maker.kwargs:
                break
            chain.append(maker)
        else:
            _, add, mean, square = chain
            is_square = square.args == (x, x if square.target is aten.mul.Tensor else 2)
            is_by_rows = _reduced_axes(mean) == 1 and arguments(mean)["keepdim"]
            is_plain = len(add.args) == 2 and type(add.args[1]) is float
            if is_square and is_by_rows and is_plain and _has_wide_rows(x):
                new.origins = *chain, op
                options = {"epsilon": add.args[1], "centred": False}
                return _by_rows(new, "rms_norm", norm.norm, (x, ()), 3, **options)
    return None


_RMS_CHAIN = (
    (aten.rsqrt.default,),
    (aten.add.Tensor, aten.add.Scalar),
    (aten.mean.dim,),
    (aten.pow.Tensor_Scalar, aten.mul.Tensor),
)


def _reduced_axes(op: Op) -> int:
    """Returns how many axes the op reduces if they are the last ones, and otherwise 0."""
    rank, dims = len(op.args[0].type.shape), arguments(op)["dim"]
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    is_last = rank and sorted(d % rank for d in dims) == list(range(rank - len(dims), rank))
    return len(dims) if is_last else 0


def reduction(new: Chooser, op: Op) -> Value | None:
    is_softmax = op.target is aten._softmax.default
    if not new.target.gpu or not (is_softmax or op.target in _REDUCTIONS):
        return None
    x, axes = op.args[0], _reduced_axes(op)
    if not axes or {x.type.dtype, op.results[0].type.dtype} != {torch.float32}:
        return None
    columns = math.prod(x.type.shape[-axes:])
    if typical(x.type.numel) < LARGE or typical(columns) not in WIDTHS:
        return None
    if is_softmax:
        return _by_rows(new, "softmax", norm.softmax, (x,), 5)
    if is_symbolic(columns):  # it may be too long for one accumulator
        return None
    how, rows = _REDUCTIONS[op.target], new.reshape(x, *x.type.shape[:-axes], columns)
    return _by_rows(new, f"row_{how}", norm.reduce_rows, (rows,), 1, how=how)
