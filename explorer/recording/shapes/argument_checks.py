"""Detects arguments that eager rejects, though PyTorch's shape functions accept them.

A failed check decides nothing: the op is then run in eager, which raises its usual error.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

aten: Any = torch.ops.aten


def is_doubtful(target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Whether eager may reject the call. Each comparison of dynamic sizes here becomes a guard."""
    fits = _FITS.get(getattr(target, "overloadpacket", None))
    return fits is not None and not fits(*args, **kwargs)


def _expands(x: Tensor | None, shape: Sequence[int]) -> bool:
    if x is None:
        return True
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    return x.dim() <= len(shape) and all(have == want or have == 1 for have, want in pairs)


def _fills(view: Callable[..., Tensor]) -> Callable[..., bool]:
    return lambda x, source, *where, **more: source.shape == view(x, *where, **more).shape


def _has_a_slice_for_each_index(
    x: Tensor, dim: int, index: Tensor, source: Tensor, *_: Any, **__: Any
) -> bool:
    wanted = list(x.shape or [1])
    wanted[dim] = index.numel()
    return index.dim() <= 1 and list(source.shape or [1]) == wanted


def _convolves(x: Tensor, weight: Tensor, bias: Any, *options: Any) -> bool:
    stride, _, dilation, transposed, output_padding, _ = options
    steps = zip(output_padding, stride, dilation, strict=False)
    return min(dilation) > 0 and (not transposed or all(pad < max(step) for pad, *step in steps))


def _weights_fit(x: Tensor, target: Tensor, *options: Any) -> bool:
    return all(_expands(option, x.shape) for option in options if torch.is_tensor(option))


_FITS: dict[Any, Callable[..., bool]] = {
    aten.select_scatter: _fills(aten.select),
    aten.slice_scatter: _fills(aten.slice),
    aten.diagonal_scatter: _fills(aten.diagonal),
    aten.index_add: _has_a_slice_for_each_index,
    aten.index_reduce: _has_a_slice_for_each_index,
    aten.index_select: lambda x, dim, index: index.dim() <= 1,
    aten.put: lambda x, index, source, *_: index.numel() == source.numel(),
    aten.bucketize: lambda x, boundaries, **_: boundaries.dim() == 1,
    aten.addmm: lambda bias, a, b, *_, **__: _expands(bias, (a.shape[0], b.shape[1])),
    aten.addmv: lambda bias, a, b, **_: _expands(bias, a.shape[:1]),
    aten.convolution: _convolves,
    aten.nll_loss2d_forward: lambda x, target, *_: target.shape == (x.shape[0], *x.shape[2:]),
    aten.soft_margin_loss: lambda x, target, *_: _expands(target, x.shape),
    aten.binary_cross_entropy: _weights_fit,
    aten.binary_cross_entropy_with_logits: _weights_fit,
    aten._softmax_backward_data: lambda gradient, result, *_: gradient.shape == result.shape,
}
