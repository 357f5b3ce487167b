"""Windows that slide over a tensor, for convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from explorer.lowering.rules.registry import Tensor, aten, positions

Ints = Sequence[int]


def pad(x: Tensor, before: Ints, after: Ints, value: Any = 0) -> Tensor:
    amounts = [n for pair in zip(before[::-1], after[::-1], strict=True) for n in pair]
    return aten.constant_pad_nd(x, amounts, value)


def patches_of(x: Tensor, kernel: Ints, stride: Ints, dilation: Ints, counts: Ints) -> Tensor:
    """Gathers the windows: [..., input sizes...] -> [..., output sizes..., kernel...]."""
    rank = len(kernel)
    indices = [
        positions(counts[d], d, 2 * rank) * stride[d]
        + positions(kernel[d], rank + d, 2 * rank) * dilation[d]
        for d in range(rank)
    ]
    return aten._unsafe_index(x, [None] * (x.dim() - rank) + indices)
