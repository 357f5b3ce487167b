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


class _WithoutDynamo:
    """Compiled code runs as it is written. The stance is the whole process's, so the first trace
    takes it and the last puts it back."""

    def __init__(self) -> None:
        self._lock = forks.released_in_child(threading.Lock())
        self._traces, self._stance = 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._traces:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._traces += 1

    def __exit__(self, *error: Any) -> None:
        with self._lock:
            self._traces -= 1
            if not self._traces:
                self._stance.close()


without_dynamo = _WithoutDynamo()


def keep_attention_masks() -> None:
    """Transformers reads a mask, to drop it if nothing is padded, unless it knows that it is
    being traced. It now knows that of our tensors; for any other, nothing changes."""
    masks: Any = sys.modules.get("transformers.masking_utils")
    if hasattr(masks, "is_tracing") and not isinstance(masks.is_tracing, functools.partial):
        masks.is_tracing = functools.partial(_is_tracing, masks.is_tracing)


def _is_tracing(otherwise: Callable[[Any], bool], tensor: Any = None) -> bool:
    """It asks the same of positions, which it is right to read: they tell that a mask is causal."""
    return (type(tensor) is LazyTensor and tensor.dtype == torch.bool) or otherwise(tensor)
