"""Makes PyTorch's encoder and attention modules give, in a trace, what they give in eager.

In inference, eager runs a layer as one fused op. It declines that under a torch function mode such
as ours, which is welcome, since its submodules are then recorded. But the fused op differs: its
result is contiguous, under autocast it has the narrow dtype, and an encoder's padding is zero.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from explorer.recording.ops.tensor import LazyTensor

_LAYER, _ENCODER = nn.TransformerEncoderLayer.forward, nn.TransformerEncoder.forward
_ATTENTION = nn.MultiheadAttention.forward
_HAS_TORCH_FUNCTION = torch.overrides.has_torch_function
LEFT_ALIGNED = "_nested_tensor_from_mask_left_aligned"  # the encoder's check of its mask


class _WouldFuse(Exception):
    """Unwinds a forward method at the point where eager would call the fused op."""


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """Patches PyTorch for the whole process. Calls on real tensors are not affected."""
    try:
        nn.TransformerEncoderLayer.forward = _layer  # type: ignore[method-assign]
        nn.TransformerEncoder.forward = _encoder  # type: ignore[method-assign]
        nn.MultiheadAttention.forward = _attention  # type: ignore[method-assign]
        torch.overrides.has_torch_function = _last_check  # type: ignore[assignment]
        yield
    finally:
        nn.TransformerEncoderLayer.forward = _LAYER  # type: ignore[method-assign]
        nn.TransformerEncoder.forward = _ENCODER  # type: ignore[method-assign]
        nn.MultiheadAttention.forward = _ATTENTION  # type: ignore[method-assign]
        torch.overrides.has_torch_function = _HAS_TORCH_FUNCTION


def _last_check(tensors: Any) -> bool:
    """Replaces `has_torch_function`, which is each module's last check before the fused op."""
    caller = sys._getframe(1).f_back
    if caller and caller.f_code is _unless_fused.__code__ and _is_recorded(tensors[0]):
        needs_gradient = any(x is not None and x.requires_grad for x in tensors)
        if not (needs_gradient and torch.is_grad_enabled()):
            raise _WouldFuse
    return _HAS_TORCH_FUNCTION(tensors)


def _is_recorded(src: torch.Tensor) -> bool:
    """Whether the tensor is being traced. A weight stays a real tensor until an op uses it."""
    return _HAS_TORCH_FUNCTION((src,)) and type(src.detach()) is LazyTensor


def _unless_fused(forward: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns what `forward` does, or None if eager would take the fused op."""
    with contextlib.suppress(_WouldFuse):
        return forward(*args, **kwargs)
    return None


@functools.wraps(_ATTENTION)
def _attention(self: Any, *args: Any, **kwargs: Any) -> Any:
    if (unfused := _unless_fused(_ATTENTION, self, *args, **kwargs)) is not None:
        return unfused
    y, weights = _ATTENTION(self, *args, **kwargs)
    return y.contiguous(), weights


@functools.wraps(_LAYER)
def _layer(self: Any, src: Any, *args: Any, **kwargs: Any) -> Any:
    if (unfused := _unless_fused(_LAYER, self, src, *args, **kwargs)) is not None:
        return unfused
    if torch.is_autocast_enabled("cpu") and src.dtype != torch.float64:
        src = src.to(torch.get_autocast_dtype("cpu"))
    return _LAYER(self, src.contiguous(), *args, **kwargs)


@functools.wraps(_ENCODER)
def _encoder(
    self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> Any:
    unfused = _unless_fused(_ENCODER, self, src, mask, src_key_padding_mask, is_causal)
    if unfused is not None:
        return unfused
    for layer in self.layers:
        src = layer(src, is_causal=bool(is_causal), src_key_padding_mask=src_key_padding_mask)
    padded = src_key_padding_mask.bool()
    if getattr(self, "mask_check", True):  # padding anywhere but at the ends rules the fused op out
        padded = padded & (padded.cumsum(1).bool() == padded).all()
    src = src.masked_fill(padded.unsqueeze(-1), 0)
    return src if self.norm is None else self.norm(src)
