"""Tells the libraries that would act otherwise if they knew that a trace is running."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from explorer import forks
from explorer.recording.ops.tensor import LazyTensor
from explorer.recording.tracing import fused_encoders


class _PatchedTorch:
    """Makes compiled code run as it is written, and fused modules give eager's results. Both hold
    for the whole process, so the first trace sets them up and the last takes them down."""

    def __init__(self) -> None:
        self._lock = forks.released_in_child(threading.Lock())
        self._traces, self._patches = 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._traces:
                self._patches.enter_context(torch.compiler.set_stance("force_eager"))
                self._patches.enter_context(fused_encoders.patched())
            self._traces += 1

    def __exit__(self, *error: Any) -> None:
        with self._lock:
            self._traces -= 1
            if not self._traces:
                self._patches.close()


patched_torch = _PatchedTorch()


def keep_attention_masks() -> None:
    """Transformers reads a mask, to drop it if nothing is padded, unless it knows that it is
    being traced. It now knows that of our tensors; for any other, nothing changes."""
    masks: Any = sys.modules.get("transformers.masking_utils")
    if hasattr(masks, "is_tracing") and not isinstance(masks.is_tracing, functools.partial):
        masks.is_tracing = functools.partial(_is_tracing, masks.is_tracing)


def _is_tracing(otherwise: Callable[[Any], bool], tensor: Any = None) -> bool:
    """It asks the same of positions, which it is right to read: they tell that a mask is causal."""
    return (type(tensor) is LazyTensor and tensor.dtype == torch.bool) or otherwise(tensor)
