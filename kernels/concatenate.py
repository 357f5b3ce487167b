"""Joins images along their channels, which are last, and applies an epilogue on the way."""

import math
from collections.abc import Sequence
from typing import Any

import torch

import explorer
from explorer import language as kl
from explorer.kernels.epilogue import Output, Step, in_eager
from explorer.kernels.norm import own_columns
from explorer.kernels.parallel import grid_for, parallel_for, workgroup


def _reference(parts: Any, extras: Any, *, epilogue: Any) -> Any:
    return in_eager(torch.cat(parts, -1), extras, epilogue)


def _grid(parts: Any, extras: Any, *, threads: tuple[int, int], workgroups: int) -> Any:
    return grid_for(kl.ceil_div(math.prod(parts[0].shape[:-1]), threads[1]), threads, workgroups)


@explorer.kernel(reference=_reference, grid=_grid, workgroup=workgroup)
def concatenate(
    parts: Sequence[kl.Tensor], extras: Sequence[kl.Tensor], out: kl.Tensor,
    W: int = 4, threads: tuple[int, int] = (1, 1), workgroups: int = 32,
    epilogue: Sequence[Step] = (),
) -> None:  # fmt: skip
    """Each part has a multiple of W channels. The threads along axis 0 share a pixel."""
    channels = sum([part.shape[-1] for part in parts])
    output = Output(out.view(-1, 1, channels), extras, epilogue)
    for task in parallel_for(kl.ceil_div(len(output.tensor), threads[1])):
        pixel, offset = task * threads[1] + kl.thread_id(1), 0
        if pixel < len(output.tensor):
            for part in parts:
                kl.assume_aligned(part, W)
                own = part.view(-1, part.shape[-1])[pixel]
                for column in own_columns(own, W):
                    output.store_row(pixel, offset + column, kl.load(own, column, W, ragged=False))
                offset += part.shape[-1]
