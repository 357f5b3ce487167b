"""Patches PyTorch and Transformers, which must behave differently while a trace is running."""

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


class ProcessWide:
    """A context that all traces share: the first one enters it, and the last one exits it."""

    def __init__(self, context: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._lock = forks.released_in_child(threading.Lock())
        self._context, self._traces, self._entered = context, 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._traces:
                self._entered.enter_context(self._context())
            self._traces += 1

    def __exit__(self, *error: Any) -> None:
        with self._lock:
            self._traces -= 1
            if not self._traces:
                self._entered.close()


compile_disabled = ProcessWide(lambda: torch.compiler.set_stance("force_eager"))
encoders_patched = ProcessWide(fused_encoders.patched)


def keep_attention_masks() -> None:
    """Makes Transformers' `is_tracing` true for our masks, and for no other tensor. It would
    otherwise read a mask's values, to drop the mask if nothing is padded."""
    masks: Any = sys.modules.get("transformers.masking_utils")
    if hasattr(masks, "is_tracing") and not isinstance(masks.is_tracing, functools.partial):
        masks.is_tracing = functools.partial(_is_tracing, masks.is_tracing)


def _is_tracing(otherwise: Callable[[Any], bool], tensor: Any = None) -> bool:
    """Returns true for our bool masks. Transformers may read positions, to find a causal mask."""
    return (type(tensor) is LazyTensor and tensor.dtype == torch.bool) or otherwise(tensor)
