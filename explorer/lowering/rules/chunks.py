"""Splits a long reduction axis into chunks, so that no accumulator sums enough terms to drift."""

from __future__ import annotations

from typing import Any

import torch

from explorer.lowering.expansion import native
from explorer.lowering.rules.registry import Tensor, aten

MAX_UNSPLIT_K = 32768  # past this, one f32 accumulator can be off by more than 1 in 3,000
_CHUNK = 4096  # the K of each partial matmul


def in_chunks(x: Tensor, dim: int, longest: int, fill: Any = 0) -> Tensor:
    """Reshapes [..., n, ...] to [..., chunks, length, ...], with as little padding as it can."""
    size = x.shape[dim]
    if isinstance(size, int):
        chunks = -(-size // longest)
        length = -(-size // chunks)
    else:  # neither may be 1, or PyTorch would specialize the program to that
        chunks = size // longest + 2
        length = size // chunks + 2
    padding = [0, 0] * (x.dim() - 1 - dim) + [0, chunks * length - size]
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    shape = [*before, chunks * length, *after]
    x = native(aten.constant_pad_nd.default, x, padding, fill, shape=shape)
    shape = [*before, chunks, length, *after]
    return native(aten.view.default, x, shape, shape=shape)


def needs_split_k(depth: Any, dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and (not isinstance(depth, int) or depth > MAX_UNSPLIT_K)


def split_k_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Computes `mm` or `bmm` by split-K: a batch of matmuls over chunks of K, summed."""
    if a.dim() == 2 and not isinstance(a.shape[1], int):
        return torch.bmm(a[None], b[None])  # whose rule does not split its own chunks again
    a = in_chunks(a, a.dim() - 1, _CHUNK).transpose(-3, -2)
    b = in_chunks(b, b.dim() - 2, _CHUNK)
    shape = [*a.shape[:-1], b.shape[-1]]
    return torch.bmm(a.flatten(0, -3), b.flatten(0, -3)).view(shape).sum(-3)
