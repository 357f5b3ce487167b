"""The sums of a batch norm in training, on a CPU. Each kernel reads its tensors from memory once.

They take tensors whose channels are last, and a task has NR channels. It sums a block of pixels at
a time, so that rounding errors grow slowly.
"""

from typing import Any

import torch

import explorer
from explorer import language as kl
from explorer.kernels.parallel import parallel_for

BLOCK = 64  # pixels


def _statistics_reference(x: Any, *, epsilon: float) -> Any:
    rows = x.flatten(0, -2)
    scale = (rows.var(0, correction=0) + epsilon).rsqrt()
    return torch.stack([rows.mean(0), scale, rows.var(0)])


@explorer.kernel(reference=_statistics_reference, grid=lambda x, workgroups: workgroups)
def statistics(
    x: kl.Tensor, out: kl.Tensor, NR: int = 16, workgroups: int = 32, epsilon: float = 1e-5
) -> None:
    """Gives three rows: the mean, one over the standard deviation, and the unbiased variance.

    Blocks are merged by Chan's formula. Their sums are of distances from the mean so far, so no
    digits cancel, and equal values have no variance at all.
    """
    rows = x.view(-1, x.shape[-1])
    for task in parallel_for(kl.ceil_div(x.shape[-1], NR)):
        mean, squares = kl.load(rows, (0, task * NR), NR), kl.zeros(NR)
        for seen in range(0, len(rows), BLOCK):
            end, shift, own = min(seen + BLOCK, len(rows)), kl.zeros(NR), kl.zeros(NR)
            for row in range(seen, end):
                shift += kl.load(rows, (row, task * NR), NR) - mean
            shift /= end - seen
            for row in range(seen, end):
                distance = kl.load(rows, (row, task * NR), NR) - mean - shift
                own += distance * distance
            step = shift * ((end - seen) / end)
            mean, squares = mean + step, squares + own + shift * step * seen
        scale = 1 / kl.sqrt(squares / len(rows) + epsilon)
        kl.store(out, (0, task * NR), kl.stack([mean, scale, squares / (len(rows) - 1.0)]))


def _sums_reference(gradient: Any, x: Any, mean: Any, scale: Any) -> Any:
    terms = torch.stack([gradient, gradient * (x - mean) * scale]).flatten(1, -2)
    return torch.cat([terms.sum(1), terms.mean(1)])


@explorer.kernel(reference=_sums_reference, grid=lambda *inputs, workgroups: workgroups)
def gradient_sums(
    gradient: kl.Tensor, x: kl.Tensor, mean: kl.Tensor, scale: kl.Tensor, out: kl.Tensor,
    NR: int = 16, workgroups: int = 32,
) -> None:  # fmt: skip
    """Gives four rows: the gradients of the bias and the weight, and each of them per pixel."""
    gradients, rows = gradient.view(-1, x.shape[-1]), x.view(-1, x.shape[-1])
    for task in parallel_for(kl.ceil_div(x.shape[-1], NR)):
        centre, sums = kl.load(mean, task * NR, NR), kl.zeros(2, NR)
        for first in range(0, len(rows), BLOCK):
            own = kl.zeros(2, NR)
            for row in range(first, min(first + BLOCK, len(rows))):
                term = kl.load(gradients, (row, task * NR), NR)
                own += kl.stack([term, term * (kl.load(rows, (row, task * NR), NR) - centre)])
            sums += own
        sums = kl.stack([sums[0], sums[1] * kl.load(scale, task * NR, NR)])
        kl.store(out, (0, task * NR), kl.cat([sums, sums / len(rows)]))
