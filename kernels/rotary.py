"""Rotary position embedding, which turns each pair of a head's two halves by an angle."""

import math
from collections.abc import Sequence
from typing import Any

import torch

import explorer
from explorer import language as kl
from explorer.kernels.attention import views_of
from explorer.kernels.parallel import grid_for, thread_for, workgroup


def _reference(tensors: Any, layouts: Any) -> Any:
    x, cos, sin = views_of(tensors, layouts)
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def _grid(tensors: Any, layouts: Any, *, W: int, threads: tuple[int, int], workgroups: int) -> Any:
    tasks = math.prod(views_of(tensors, layouts)[0].shape) // (2 * W)
    return grid_for(kl.ceil_div(tasks, threads[0]), threads, workgroups)


@explorer.kernel(reference=_reference, grid=_grid, workgroup=workgroup)
def rotary(
    tensors: Sequence[kl.Tensor], layouts: Any, out: kl.Tensor, W: int = 4,
    threads: tuple[int, int] = (1, 1), workgroups: int = 32,
) -> None:  # fmt: skip
    """Takes x, the cosines and the sines, as views of one 4-d shape. A thread turns W pairs."""
    views, (_, heads, length, width) = views_of(tensors, layouts), out.shape
    half, tiles = width // 2, width // (2 * W)
    for task in thread_for(out.numel() // (2 * W)):
        row, column = task // tiles, task % tiles * W
        at = row // (heads * length), row // length % heads, row % length
        x, cos, sin = [
            [kl.load(view, (*at, column + n), W, ragged=False) for n in (0, half)] for view in views
        ]
        kl.store(out, (*at, column), x[0] * cos[0] - x[1] * sin[0], ragged=False)
        kl.store(out, (*at, column + half), x[1] * cos[1] + x[0] * sin[1], ragged=False)
