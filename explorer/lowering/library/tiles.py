"""Chooses a kernel's tiles and workgroups from the target's registers, caches and limits."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from explorer.language import ceil_div
from explorer.lowering.passes.rewriter import typical
from explorer.target import Registers, Target
from explorer.target.gpus import Gpu

STACK_BYTES = 116 * 1024  # for a CPU kernel's large arrays
_BUSY_ACCUMULATORS = 10  # fewer leave the multipliers waiting for their own results
_MOST_POINTERS = 8  # to the rows of a tile, which must stay in general registers
_MOST_WORKGROUPS = 128  # enough to balance a CPU's threads
_LEAST_WORK = 16_000  # vector instructions that are worth a workgroup
_BUSY_THREADS = 16_384  # enough to occupy a mid-range GPU
_GPU_WORKGROUP = 128  # the most threads that every Vulkan device allows
# What a software driver's loads cost, in multiply-adds. One that differs by thread is a gather.
_UNIFORM_LOAD, _GATHER = 3, 24


class GemmTile(NamedTuple):
    """The rows and the columns that one thread keeps in registers, and a workgroup's threads."""

    rows: int
    columns: int
    threads: tuple[int, int] = (1, 1)

    @property
    def width(self) -> int:
        """The number of columns in a panel."""
        return self.columns * self.threads[0]


def cpu_tile(rows: int, columns: int, registers: Registers, most_vectors: int = 4) -> GemmTile:
    """Returns the tile that fits the registers and covers the result in the fewest cycles."""
    lanes = min(registers.lanes, max(4, 1 << (columns - 1).bit_length()))

    def cycles(shape: tuple[int, int]) -> tuple[float, int]:
        height, vectors = shape
        loads = height + 2 * vectors  # a vector may straddle two cache lines
        each = max(height * vectors, loads, _BUSY_ACCUMULATORS) + loads / 8
        return ceil_div(rows, height) * ceil_div(columns, vectors * lanes) * each, loads

    fitting = (
        (height, vectors)
        for vectors in range(1, min(most_vectors, ceil_div(columns, lanes)) + 1)
        for height in range(1, min(_MOST_POINTERS, rows) + 1)
        if height * vectors + vectors + 1 <= registers.number
    )
    height, vectors = min(fitting, key=cycles)
    return GemmTile(height, vectors * lanes)


def gpu_tile(rows: int, columns: int, batch: int, gpu: Gpu) -> GemmTile:
    """Adjacent threads get adjacent columns, so they read one address of the rows, and coalesce
    their reads of the weights and their stores."""
    if gpu.is_software:
        threads = max(gpu.subgroup_size, 2)

        def cost(x: GemmTile) -> float:
            loads = x.rows * _UNIFORM_LOAD / 2 + ceil_div(x.columns, 2) * _GATHER
            return (
                ceil_div(rows, x.rows) * ceil_div(columns, x.width) * (x.rows * x.columns + loads)
            )

        shapes = ((height, width) for height in range(1, 17) for width in (8, 4, 2, 1))
        return min((GemmTile(*shape, (threads, 1)) for shape in shapes), key=cost)
    across = min(32, max(4, 1 << (ceil_div(columns, 4) - 1).bit_length()))
    height = next((n for n in (8, 4) if batch * rows * columns // (4 * n) >= _BUSY_THREADS), 2)
    return GemmTile(height, 4, (across, _GPU_WORKGROUP // across))


def vector_width(target: Target) -> int:
    """Returns how many floats one thread should load at once."""
    if target.gpu:
        return 2 if target.gpu.is_software else 4
    assert target.registers
    return target.registers.lanes


def strip_tile(length: int, channels: int, taps: int, target: Target) -> tuple[int, int]:
    """Returns the pixels and the channels of a strip, for a line and a window of these lengths."""
    width, most = vector_width(target), 4 if target.gpu and not target.gpu.is_software else 8
    if target.registers and channels % (2 * width) == 0:
        width *= 2 if 2 * (most + taps + 1) <= target.registers.number else 1
    return min(range(1, most + 1), key=lambda n: ceil_div(length, n) * (n + taps)), width


def row_threads(columns: Any, target: Target) -> int:
    """Returns how many threads should share a reduction over so many elements."""
    if not target.gpu:
        return 1
    wanted = 1 << (ceil_div(typical(columns), 16) - 1).bit_length()
    return max(target.gpu.subgroup_size, 2) if target.gpu.is_software else min(max(wanted, 32), 128)


def launch(target: Target, tasks: Any, work: Any, threads: tuple[int, int] = (64, 1)) -> Any:
    """Returns a kernel's `threads` on a GPU, or its `workgroups` on a CPU, where each of so many
    tasks takes so many vector instructions."""
    if target.gpu:
        return {"threads": threads}
    if type(tasks) is not int:
        return {"workgroups": _MOST_WORKGROUPS}
    wanted = max(1, min(tasks, tasks * typical(work) // _LEAST_WORK, _MOST_WORKGROUPS))
    return {"workgroups": 2 ** int(math.log2(wanted))}  # which most numbers of cores divide
