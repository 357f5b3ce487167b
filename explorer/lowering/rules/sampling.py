"""`grid_sample` of an image. Other lowerings differ from eager at non-finite coordinates."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch

from explorer.lowering.rules.registry import Tensor, aten, fence, positions, rule
from explorer.lowering.rules.resizing import cubic_weights

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _padded(coordinate: Tensor, size: Tensor, padding: int, align_corners: bool) -> Tensor:
    """Maps a coordinate into the image, unless the padding is zeros. NaN becomes 0."""
    if padding == _ZEROS:
        return coordinate
    if padding == _REFLECTION:
        low, period = (0, 2 * size - 2) if align_corners else (-0.5, 2 * size)
        distance = (coordinate - low).abs()
        rest = distance - (distance / period).trunc() * period
        coordinate = torch.minimum(rest, period - rest) + low
    return torch.minimum(torch.where(coordinate > 0, coordinate, 0), size - 1)


def _taps(
    grid: Tensor, length: Any, mode: int, padding: int, align_corners: bool
) -> list[tuple[Tensor, Tensor, Any]]:
    """Returns the taps along one axis: a safe index, whether it was in range, and a weight."""
    size = torch.scalar_tensor(length, dtype=grid.dtype)
    coordinate = (grid + 1) * ((size - 1) / 2) if align_corners else (grid + 1) * (size / 2) - 0.5
    pad = functools.partial(_padded, size=size, padding=padding, align_corners=align_corners)
    coordinate = fence(coordinate if mode == _BICUBIC else pad(coordinate))
    before = coordinate.floor()
    if mode == _NEAREST:
        coordinates, weights = [coordinate.round()], [1]
    elif mode == _BILINEAR:
        coordinates, weights = (
            [before, before + 1],
            [1 - (coordinate - before), coordinate - before],
        )
    else:
        coordinates, weights = (
            [pad(before + n) for n in range(-1, 3)],
            cubic_weights(coordinate - before),
        )
    inside = [(x >= 0) & (x < size) for x in coordinates]
    indices = [torch.where(ok, x, 0).long() for x, ok in zip(coordinates, inside, strict=True)]
    return list(zip(indices, inside, weights, strict=True))


@rule(aten.grid_sampler_2d.default)
def _grid_sample(x: Tensor, grid: Tensor, *options: Any) -> Tensor:
    rows, columns = (_taps(grid[:, None, ..., 1 - d], x.shape[2 + d], *options) for d in (0, 1))
    planes = [positions(x.shape[d], d, 4) for d in (0, 1)]
    terms = (
        torch.where(has_row & has_column, aten._unsafe_index(x, [*planes, i, j]), 0) * (u * v)
        for (i, has_row, u), (j, has_column, v) in itertools.product(rows, columns)
    )
    return functools.reduce(torch.add, terms)
