"""Emits the GEMM kernels, for matmuls and for convolutions, with weights in the form they take."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from explorer.graph import Dim, TensorType, Value
from explorer.kernels import gemm
from explorer.kernels.window import Window
from explorer.language import ceil_div
from explorer.lowering.library import tiles
from explorer.lowering.library.call import Chooser
from explorer.lowering.passes.rewriter import typical

_FEWEST_IN_BLOCK = 8  # row tiles
_ROWS_IN_BLOCK = 192  # enough to repay a copy of the panel
_TASKS = 16


def _label(form: str, window: Window) -> str:
    return f"{form}_{'convolution' if window.size else 'matmul'}"


def packed(
    new: Chooser, x: Value, weights: Value, shape: tuple[Dim, ...], window: Window = gemm.MATMUL,
    groups: int = 1,
) -> Value:  # fmt: skip
    """Packs weights of [batch * groups, taps, channels, columns], and multiplies by them."""
    (sets, taps, channels, columns), run = weights.type.shape, 4 // x.type.dtype.itemsize

    def pack(width: int) -> Value:
        panels, depth = ceil_div(columns, width), taps * channels
        padded = new.pad(weights, sets, taps, channels, panels * width)
        if run == 1:
            return new.permute(new.reshape(padded, sets, depth, panels, width), 0, 2, 1, 3)
        runs = new.reshape(padded, sets, depth // run, run, panels, width)
        return new.reshape(new.permute(runs, 0, 3, 1, 4, 2), sets, panels, depth, width)

    return packed_by(new, x, pack, weights.type, shape, window, groups)


def has_dot_products(new: Chooser, x: Value, weights: Value, channels: int) -> bool:
    """Whether `packed` can take x as it is, in bf16 or int8, and not widened."""
    dtype = x.type.dtype
    is_known = dtype == weights.type.dtype and dtype in new.target.dot_dtypes
    return is_known and channels * dtype.itemsize % 4 == 0


def packed_by(
    new: Chooser, x: Value, pack: Callable[[int], Value], unpacked: TensorType,
    shape: tuple[Dim, ...], window: Window = gemm.MATMUL, groups: int = 1,
) -> Value:  # fmt: skip
    """Multiplies by weights of the `unpacked` type, which `pack` gives in panels of a width."""
    (sets, taps, channels, columns), target = unpacked.shape, new.target
    rows, depth = math.prod(shape[:-1]) * groups // sets, taps * channels
    unroll = 4 // x.type.dtype.itemsize
    if target.gpu:
        tile = tiles.gpu_tile(typical(rows), columns, sets, target.gpu)
        unroll = math.gcd(channels, tiles.vector_width(target))
    else:
        assert target.registers
        column_bytes = depth * target.registers.lanes * unpacked.dtype.itemsize
        vectors = min(max(target.cache_bytes * 3 // 4 // column_bytes, 2), 4)
        wide = columns if unroll == 1 else max(columns, target.registers.lanes)
        tile = tiles.cpu_tile(typical(rows), wide, target.registers, vectors)
    panels, weights = ceil_div(columns, tile.width), pack(tile.width)
    read_by_tile = 4 * tile.rows * tile.threads[1] * x.type.shape[-1] * math.prod(window.stride)
    tasks = sets * panels * ceil_div(rows, tile.rows)
    work = depth * tile.rows * ceil_div(tile.columns, tiles.vector_width(target))
    return new.call(
        _label("packed", window), gemm.packed_gemm, (x, weights, ()), shape,
        (2 * math.prod(shape) * depth,) * 2, MR=tile.rows, KU=unroll,
        block=max(target.cache_bytes // 4 // read_by_tile, _FEWEST_IN_BLOCK),
        columns=columns, window=window, groups=groups, by_dots=x.type.dtype != torch.float32,
        **tiles.launch(target, tasks, work, tile.threads),
    )  # fmt: skip


def tiled(
    new: Chooser, x: Value, weights: Value, shape: tuple[Dim, ...], channels: int,
    window: Window = gemm.MATMUL, groups: int = 1, **options: Any,
) -> Value | None:  # fmt: skip
    """Multiplies on a CPU by weights in their own layout. `channels` counts those of one group.
    Returns None if a panel would not fit the stack."""
    registers, columns = new.target.registers, shape[-1] // groups
    assert registers
    sets = groups if window.size else math.prod(weights.type.shape[:-2])
    rows = math.prod(shape[:-1] if window.size or sets == 1 else shape[-2:-1])
    tile = tiles.cpu_tile(typical(rows), columns, registers)
    room = tiles.STACK_BYTES // 4 - (x.type.shape[-1] if any(window.padding) else 0)
    if (most := (room // tile.columns - 2 * registers.lanes) // window.taps) < 1:
        return None
    step = registers.lanes if most >= registers.lanes else 1
    chunks = ceil_div(channels, most // step * step)
    chunk = min(ceil_div(channels, chunks * step) * step, channels)
    panels = sets * ceil_div(columns, tile.columns)
    # A block of rows should stay in the cache, and there should be enough blocks for all threads.
    cached = new.target.cache_bytes // 2 // (4 * channels * math.prod(window.stride))
    block = max(min(cached, ceil_div(typical(rows * panels), _TASKS)), _ROWS_IN_BLOCK)
    tasks, depth = panels * ceil_div(rows, block), channels * window.taps
    work = depth * min(block, typical(rows)) * ceil_div(tile.columns, registers.lanes)
    return new.call(
        _label("tiled", window), gemm.tiled_gemm, (x, weights, ()), shape,
        (2 * math.prod(shape) * depth,) * 2, MR=tile.rows, NR=tile.columns, KC=chunk,
        lanes=registers.lanes, block=ceil_div(block, tile.rows), window=window, groups=groups,
        **tiles.launch(new.target, tasks, work), **options,
    )  # fmt: skip
