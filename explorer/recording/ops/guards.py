"""The guard op: it checks that a value which Python read during tracing is unchanged."""

from __future__ import annotations

from typing import Any

import torch

from explorer.errors import GuardError, Mismatch
from explorer.recording.host import Builtin


def _guard(actual: torch.Tensor, expected: Any) -> None:
    wanted = torch.as_tensor(expected, dtype=actual.dtype)
    if wanted.dim() == 0 and actual.numel() == 1:
        actual = actual.reshape(())
    if not same_values(actual, wanted):
        raise GuardError(
            f"Python read the value {_brief(wanted)} when the model was traced, and this call "
            f"gives {_brief(actual)}, so the model might now do something else. Trace it again "
            "with these inputs, or, in code of your own, keep the value in a tensor (torch.where "
            "in place of `if`).",
            [Mismatch("value", "", wanted.tolist(), actual.tolist())],
        )


def same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _brief(values: torch.Tensor) -> str:
    shown = values.flatten()[:6].tolist()
    return str(shown[0]) if values.dim() == 0 else f"{shown}{'...' if values.numel() > 6 else ''}"


GUARD = Builtin("explorer.guard", _guard)
