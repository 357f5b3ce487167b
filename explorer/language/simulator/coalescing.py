"""Judges whether the threads of a warp access global memory side by side."""

from __future__ import annotations

from dataclasses import dataclass

import numpy

from explorer.language.simulator.arithmetic import Array
from explorer.language.simulator.findings import LaunchShape

WARP = 32  # threads
SECTOR = 32  # bytes, the least that a GPU moves
REQUEST = 16  # bytes, the most that one thread asks for at once
_SAMPLE = 256  # warps of each batch


@dataclass
class Coalescing:
    """The requests that the warps have made at one site."""

    pairs: int = 0  # of neighbouring threads that both took part
    apart: int = 0  # those of the pairs with a gap between their elements
    stride: int = 0
    used: int = 0  # bytes, in requests with a gap
    moved: int = 0

    def add(
        self, launch: LaunchShape, starts: Array, active: Array, width: int, itemsize: int
    ) -> None:
        """Notes that each active thread accesses `width` elements from its start."""
        row = next(n for n in launch.workgroup if n > 1)
        count = max(_SAMPLE * WARP // launch.threads, 1) * launch.threads
        starts, active = starts[:count].reshape(-1, row), active[:count].reshape(-1, row)
        gaps = numpy.abs(starts[:, 1:] - starts[:, :-1])[active[:, 1:] & active[:, :-1]]
        width = min(width, REQUEST // itemsize)
        self.pairs += len(gaps)
        if not len(gaps := gaps[gaps > width]):
            return
        self.apart, self.stride = self.apart + len(gaps), self.stride or int(numpy.median(gaps))
        by_group = numpy.where(active, starts * itemsize, -1).reshape(-1, launch.threads)
        warps = numpy.full((len(by_group), -(-launch.threads // WARP) * WARP), -1)
        warps[:, : launch.threads] = by_group
        warps = numpy.sort(warps.reshape(-1, WARP))
        self.used += _distinct(warps) * width * itemsize
        self.moved += _distinct(warps // SECTOR) * SECTOR

    @property
    def is_poor(self) -> bool:
        """Threads in another order than their elements have gaps too, but waste nothing."""
        return 2 * self.apart > self.pairs and 3 * self.used < 2 * self.moved


def _distinct(rows: Array) -> int:
    """Counts the distinct numbers in each sorted row, leaving out -1."""
    return int(numpy.count_nonzero(rows[:, 1:] != rows[:, :-1]) + (rows[:, 0] >= 0).sum())
