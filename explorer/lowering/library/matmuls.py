"""Gives large matmuls to the GEMM and GEMV kernels. Small ones stay linalg ops."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from explorer.graph import Op, Value, is_symbolic
from explorer.kernels.gemv import gemv
from explorer.language import ceil_div
from explorer.lowering.library import gemms, tiles
from explorer.lowering.library.call import Chooser
from explorer.lowering.library.linear import Linear, as_linear
from explorer.lowering.passes.rewriter import aten, permutation, typical
from explorer.lowering.rules import chunks

FEW_ROWS = 4
LARGE_MATRIX = 2**16  # elements
# In multiply-adds. Of IREE's own code, only the plain matmul comes near the processor's peak.
WORTH_PACKING = 2**21
LARGE_BATCH = 2**21
LARGE_MATMUL = 2**23
_NARROWEST = 4  # columns
_MOST_STREAMS = 8  # rows of a transposed matrix that a CPU reads side by side


def with_packed_weights(new: Chooser, op: Op) -> Value | None:
    linear = as_linear(new, op, new.target)
    if not linear or not new.is_constant(linear.matrix) or linear.columns < _NARROWEST:
        return None
    rows = typical(linear.x.type.shape[0])
    if rows <= FEW_ROWS or rows * linear.matrix.type.numel < WORTH_PACKING:
        return None
    return _in_f32(new, linear, _packed)


def with_few_rows(new: Chooser, op: Op) -> Value | None:
    if not (linear := as_linear(new, op, new.target)) or linear.matrix.type.numel < LARGE_MATRIX:
        return None
    if min(linear.matrix.type.shape) < 16 or typical(linear.x.type.shape[0]) > FEW_ROWS:
        return None
    return _in_f32(new, linear, _gemv)


def with_live_weights(new: Chooser, op: Op) -> Value | None:
    if op.target is aten.bmm.default:
        return _batched(new, *op.args)
    if not (linear := as_linear(new, op, new.target)) or linear.columns < _NARROWEST:
        return None
    rows = typical(linear.x.type.shape[0])
    if rows <= FEW_ROWS or rows * linear.matrix.type.numel < LARGE_MATMUL:
        return None
    has_dots = gemms.has_dot_products(new, linear.x, linear.matrix, linear.depth)
    return _in_f32(new, linear, _packed if new.target.gpu or has_dots else _tiled)


def of_integers(new: Chooser, op: Op) -> Value | None:
    """The instruction takes unsigned factors, so it gets x + 128, and the excess is subtracted."""
    if op.target is not aten._int_mm.default or not op.args[1].type.is_static:
        return None
    (x, matrix), (rows, columns) = op.args, op.results[0].type.shape
    if not gemms.has_dot_products(new, x, matrix, x.type.shape[1]):
        return None
    if typical(rows) * matrix.type.numel < LARGE_MATRIX:
        return None
    unsigned = new.cast(new.pointwise(aten.add.Tensor, new.cast(x, torch.int32), 128), torch.uint8)
    y = gemms.packed(new, unsigned, new.with_rank(matrix, 4), (rows, columns))
    sums = new.emit(
        aten.sum.dim_IntList, matrix, (0,), shape=(columns,), gives=torch.int32, dtype=torch.int32
    )
    return new.pointwise(aten.sub.Tensor, y, new.pointwise(aten.mul.Tensor, sums, 128))


def _in_f32(new: Chooser, linear: Linear, matmul: Callable[..., Value]) -> Value:
    """The scale and the bias stay ops, for `fuse-epilogues`."""
    new.origins = linear.ops
    stays = matmul is _packed and gemms.has_dot_products(new, linear.x, linear.matrix, linear.depth)
    y = matmul(new, linear.x if stays else new.cast(linear.x, torch.float32), linear)
    for target, other in ((aten.mul.Tensor, linear.scale), (aten.add.Tensor, linear.bias)):
        y = y if other is None else new.pointwise(target, y, new.cast(other, torch.float32))
    return new.cast(y, linear.x.type.dtype)


def _packed(new: Chooser, x: Value, linear: Linear) -> Value:
    matrix = new.permute(linear.matrix, 1, 0) if linear.is_transposed else linear.matrix
    return gemms.packed(new, x, new.with_rank(matrix, 4), (x.type.shape[0], linear.columns))


def _tiled(new: Chooser, x: Value, linear: Linear) -> Value:
    shape, (x, is_transposed) = (x.type.shape[0], linear.columns), _untransposed(new, x)
    flags = is_transposed, linear.is_transposed
    y = gemms.tiled(new, x, linear.matrix, shape, linear.depth, transposed=flags)
    assert y
    return y


def _batched(new: Chooser, a: Value, b: Value) -> Value | None:
    (batch, rows, depth), columns = a.type.shape, b.type.shape[2]
    if a.type.dtype != torch.float32 or is_symbolic(depth) or is_symbolic(columns):
        return None
    if typical(a.type.numel) * columns < LARGE_BATCH or not 1 < depth <= chunks.MAX_UNSPLIT_K:
        return None
    if typical(rows) < FEW_ROWS or columns < _NARROWEST:
        return None
    shape = batch, rows, columns
    if new.target.gpu:
        if is_symbolic(batch):
            return None
        return gemms.packed(new, a, new.reshape(b, batch, 1, depth, columns), shape)
    (a, first), (b, second) = _untransposed(new, a), _untransposed(new, b)
    return gemms.tiled(new, a, b, shape, depth, transposed=(first, second))


def _untransposed(new: Chooser, x: Value) -> tuple[Value, bool]:
    """Returns the value whose last two axes were swapped to give this one, and whether any was."""
    rank, maker = len(x.type.shape), new.maker(x)
    if maker and permutation(maker) == (*range(rank - 2), rank - 1, rank - 2):
        earlier, is_transposed = _untransposed(new, maker.args[0])
        return earlier, not is_transposed
    is_same = maker and maker.target in _IDENTITIES and maker.args[0].type == x.type
    return _untransposed(new, maker.args[0]) if maker and is_same else (x, False)


_IDENTITIES = aten.view.default, aten._unsafe_view.default, aten.expand.default, aten.alias.default


def _gemv(new: Chooser, x: Value, linear: Linear) -> Value:
    target, (rows, depth), columns = new.target, x.type.shape, linear.columns
    lanes, threads = tiles.vector_width(target), (1, 1)
    if target.gpu:
        # One load is as wide for narrow weights. A software driver gains nothing by coalescing.
        lanes *= 4 // linear.matrix.type.dtype.itemsize
        width = (4 if target.gpu.is_software else 2) if linear.is_transposed else lanes
        threads = (32, 4) if linear.is_transposed else (16, 8)
        if target.gpu.is_software:
            across = max(target.gpu.subgroup_size, 2)
            threads = (1, across) if linear.is_transposed else (across, 1)
    else:
        assert target.registers
        accumulators = target.registers.number * 3 // 4 // rows
        width = min(accumulators, columns // lanes) * lanes
        if linear.is_transposed:
            width = 2 ** int(math.log2(min(_MOST_STREAMS, accumulators)))
    work = 8 * depth * width // lanes  # waiting for memory counts too
    return new.call(
        "gemv", gemv, (x, linear.matrix, ()), (rows, columns), (2 * rows * columns * depth,) * 2,
        MR=rows, NR=width, K=lanes, transposed=linear.is_transposed,
        **tiles.launch(target, ceil_div(columns, width), work, threads),
    )  # fmt: skip
