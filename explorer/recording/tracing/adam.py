"""Keeps Adam's and AdamW's count of steps in the graph, so that a traced step serves every call.

PyTorch reads the count into Python, for the bias correction `1 - beta ** step`. Under a trace its
update runs unchanged, on a count for which that expression gives a tensor.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import torch

from explorer.recording import torch_private


class _Power(NamedTuple):
    logarithm: torch.Tensor

    def __rsub__(self, number: float) -> torch.Tensor:
        """Uses `expm1`, since in f32 the plain difference would lose most of its digits."""
        return (number - 1) - torch.expm1(self.logarithm)


class _StepCount:
    def __init__(self, count: torch.Tensor, parameter: torch.Tensor) -> None:
        is_double = parameter.dtype in (torch.float64, torch.complex128)
        self._count, self._dtype = count, torch.float64 if is_double else torch.float32

    def __iadd__(self, steps: int) -> Self:
        self._count += steps
        return self

    def __rpow__(self, beta: Any) -> _Power:
        rate = beta.log() if torch.is_tensor(beta) else math.log(max(beta, sys.float_info.min))
        return _Power(self._count.to(self._dtype) * rate)


def addcdiv_(x: torch.Tensor, tensor1: Any, tensor2: Any, *, value: Any) -> torch.Tensor:
    """Is `Tensor.addcdiv_` for a `value` that is a tensor, which PyTorch would read into Python."""
    if value.dim() or value.requires_grad or not x.is_floating_point():
        return x.addcdiv_(tensor1, tensor2, value=value)
    wide = torch.promote_types(x.dtype, torch.float32)
    return x.add_(value.to(wide) * tensor1.to(wide) / tensor2.to(wide))


@contextlib.contextmanager
def patched(is_tracing: Callable[[], Any]) -> Iterator[None]:
    module, names = torch_private.adam_updates()
    originals = {name: getattr(module, name) for name in names}

    def update(original: Any, *lists: Any, **options: Any) -> None:
        is_plain = not (options["capturable"] or options["differentiable"])
        if not (
            is_tracing() and is_plain and options["found_inf"] is options["grad_scale"] is None
        ):
            return original(*lists, **options)
        *others, steps = lists
        return originals[names[0]](*others, list(map(_StepCount, steps, others[0])), **options)

    try:
        for name, original in originals.items():
            setattr(module, name, functools.partial(update, original))
        yield
    finally:
        vars(module).update(originals)
