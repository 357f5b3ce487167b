"""Gives large matrix products and convolutions to our own kernels. Small ones stay linalg ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from explorer.graph import Graph, Op, Value, is_symbolic
from explorer.lowering.cpu_kernels.channelwise import Channelwise
from explorer.lowering.cpu_kernels.code import steps_over
from explorer.lowering.cpu_kernels.kernel import RegisterTile, best_tile
from explorer.lowering.cpu_kernels.packed_product import PackedProduct
from explorer.lowering.cpu_kernels.row_product import RowProduct
from explorer.lowering.cpu_kernels.window import Window
from explorer.lowering.passes.linear import Linear, as_linear
from explorer.lowering.passes.pipeline import GraphPass
from explorer.lowering.passes.rewriter import Rewriter, arguments, aten, typical
from explorer.lowering.rules import chunks, tuned
from explorer.recording.shapes.schemas import per_axis
from explorer.target import Registers, Target

FEW_ROWS = 4
LARGE_MATRIX = 2**16  # elements
WORTH_PACKING = 2**21  # multiply-adds, with weights that are packed once
_ROWS_FOR_PACKING = 512  # that repay packing on each call
_MOST_POINTERS = 8  # to the rows of a tile, which must stay in general registers
_WIDEST_PIXEL = 8192  # channels of padding that fit the stack


def _pack_weights(graph: Graph, target: Target) -> Graph:
    new = Rewriter(graph)
    # All convolutions or none, so that their layout need not change back and forth.
    is_large = any(_work(op) >= tuned.LARGE_CONVOLUTION for op in graph.ops)

    def rewrite(op: Op) -> Value | None:
        if op.target is aten.convolution.default:
            return _convolution(new, op, target) if is_large else None
        if (
            not (linear := as_linear(new, op))
            or (rows := typical(linear.x.type.shape[0])) <= FEW_ROWS
        ):
            return None
        work, is_fixed = rows * linear.matrix.type.numel, linear.x.type.is_static
        if new.is_constant(linear.matrix):
            is_worth = work >= WORTH_PACKING
        else:
            is_worth = is_fixed and rows >= _ROWS_FOR_PACKING and work >= tuned.LARGE_PRODUCT
        is_worth &= linear.columns >= _registers(target).lanes // 2
        return _in_f32(new, linear, functools.partial(_packed_matmul, target)) if is_worth else None

    return new.run(rewrite) if target.registers else graph


def _row_products(graph: Graph, target: Target) -> Graph:
    """A dynamic number of rows too, where the weights may change and so are not packed."""
    new = Rewriter(graph)

    def rewrite(op: Op) -> Value | None:
        if not (linear := as_linear(new, op)) or linear.matrix.type.numel < LARGE_MATRIX:
            return None
        rows, shortest = linear.x.type.shape[0], min(linear.matrix.type.shape)
        if shortest < _registers(target).lanes or (not is_symbolic(rows) and rows > FEW_ROWS):
            return None
        return _in_f32(new, linear, functools.partial(_row_product, _registers(target)))

    return new.run(rewrite) if target.registers else graph


def _registers(target: Target) -> Registers:
    assert target.registers
    return target.registers


def _in_f32(new: Rewriter, linear: Linear, product: Callable[..., Value]) -> Value:
    """The scale and the bias stay ops, for `fuse-epilogues`."""
    new.origins = linear.ops
    y = product(new, new.cast(linear.x, torch.float32), linear)
    for target, other in ((aten.mul.Tensor, linear.scale), (aten.add.Tensor, linear.bias)):
        y = y if other is None else new.pointwise(target, y, new.cast(other, torch.float32))
    return new.cast(y, linear.x.type.dtype)


def _row_product(registers: Registers, new: Rewriter, x: Value, linear: Linear) -> Value:
    rows, accumulators = min(typical(x.type.shape[0]), FEW_ROWS), registers.number * 3 // 4
    vectors = min(accumulators // rows, linear.columns // registers.lanes)
    kernel = RowProduct(
        tile=RegisterTile(rows, 1 if linear.is_transposed else vectors, registers.lanes),
        columns=linear.columns,
        is_transposed=linear.is_transposed,
        accumulators=accumulators,
    )
    return new.emit(kernel, x, linear.matrix, shape=(x.type.shape[0], linear.columns))


def _packed_matmul(target: Target, new: Rewriter, x: Value, linear: Linear) -> Value:
    matrix = linear.matrix if linear.is_transposed else new.permute(linear.matrix, 1, 0)
    weights = new.reshape(matrix, 1, linear.columns, linear.depth, 1)
    return _packed(new, target, x, weights, Window(), (x.type.shape[0], linear.columns))


def _packed(
    new: Rewriter, target: Target, x: Value, weights: Value, window: Window, shape: tuple[int, ...]
) -> Value:
    """`weights` is [groups, columns in a group, channels, taps]."""
    (groups, columns, channels, taps), registers = weights.type.shape, _registers(target)
    rows, lanes, depth = typical(math.prod(shape[:-1])), registers.lanes, channels * taps
    in_cache = target.cache_bytes * 3 // 4 // (depth * lanes * weights.type.dtype.itemsize)
    places, vectors = steps_over(columns, lanes) * lanes, min(max(in_cache, 2), 4)
    tile = best_tile(rows, places, registers, _MOST_POINTERS, vectors)
    panels = steps_over(columns, tile.places)
    weights = new.pad(weights, groups, panels * tile.places, channels, taps)
    weights = new.reshape(weights, groups, panels, tile.places, channels, taps)
    weights = new.reshape(new.permute(weights, 0, 1, 4, 3, 2), groups, panels, depth, tile.places)
    read_by_tile = 4 * tile.rows * x.type.shape[-1] * math.prod(window.stride)
    block = max(target.cache_bytes // 4 // read_by_tile, _MOST_POINTERS)
    kernel = PackedProduct(tile=tile, columns=groups * columns, window=window, block=block)
    return new.emit(kernel, x, weights, shape=shape)


def _work(op: Op) -> int:
    if op.target is not aten.convolution.default or not op.args[1].type.is_static:
        return 0
    return typical(op.results[0].type.numel) * math.prod(op.args[1].type.shape[1:])


def _convolution(new: Rewriter, op: Op, target: Target) -> Value | None:
    """Weights that change are packed on each call only where the tiled kernel cannot serve."""
    (x, weight, bias), given, result = op.args[:3], arguments(op), op.results[0].type
    if given["transposed"] or not weight.type.is_static or is_symbolic(x.type.shape[1]):
        return None
    (filters, channels, *size), groups = weight.type.shape, given["groups"]
    depth, registers = channels * math.prod(size), _registers(target)
    if x.type.dtype not in (torch.float32, torch.bfloat16) or depth > chunks.MAX_UNSPLIT_K:
        return None
    is_depthwise = groups == filters and channels == 1 and groups > 1
    is_narrow = filters // groups < registers.lanes // 2 and not is_depthwise
    if channels > _WIDEST_PIXEL or (
        x.type.is_static and (is_narrow or not new.is_constant(weight))
    ):
        return None
    options = (per_axis(given[name], len(size)) for name in ("stride", "padding", "dilation"))
    window, shape = (
        Window(tuple(size), *map(tuple, options)),
        (result.shape[0], *result.shape[2:], filters),
    )
    x = new.cast(new.channels_last(x), torch.float32)
    if is_depthwise:
        weight = new.permute(new.reshape(new.cast(weight, torch.float32), groups, depth), 1, 0)
        kernel = channelwise("depthwise_convolution", window, groups, registers)
        y = new.emit(kernel, x, new.reshape(weight, *size, groups), shape=shape)
    else:
        weight = new.reshape(weight, groups, filters // groups, channels, window.taps)
        y = _packed(new, target, x, weight, window, shape)
    y = y if bias is None else new.pointwise(aten.add.Tensor, y, new.cast(bias, torch.float32))
    return new.channels_first(new.cast(y, result.dtype))


def channelwise(kind: Any, window: Window, channels: int, registers: Registers) -> Channelwise:
    vectors = steps_over(channels, registers.lanes)
    widest = next(n for n in (4, 3, 2, 1) if vectors % n == 0)
    tile = RegisterTile(min(4, (registers.number - 3) // widest), widest, registers.lanes)
    return Channelwise(tile=tile, columns=channels, window=window, kind=kind)


PASSES = [GraphPass("pack-weights", _pack_weights), GraphPass("row-products", _row_products)]
