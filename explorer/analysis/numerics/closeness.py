"""How far one tensor is from another, and how far rounding alone may take it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from explorer.graph import TensorType

# Relative and absolute, by the coarsest type that a value has passed through.
_TOLERANCES = {
    torch.float64: (1e-9, 1e-12),
    torch.float32: (1e-4, 1e-6),
    torch.float16: (1e-2, 1e-4),
    torch.bfloat16: (5e-2, 1e-3),
}
Tolerance = tuple[float, float]


@dataclass(frozen=True)
class Gap:
    name: str
    ok: bool
    error: float  # the largest absolute difference
    relative_error: float
    detail: str  # the worst element, or what else differs


def tolerance_for(dtypes: Iterable[torch.dtype]) -> Tolerance:
    inexact = (x.to_real() for x in dtypes if x.is_floating_point or x.is_complex)
    return max((_TOLERANCES.get(x, _TOLERANCES[torch.bfloat16]) for x in inexact), default=(0, 0))


def gap(name: str, actual: torch.Tensor, expected: Any, tolerance: Tolerance) -> Gap:
    """An element may be off by `atol + rtol * (its size + the median size of the others)`: one
    that is near 0 because large terms cancelled has their error. Integers must be equal, and
    NaNs and infinities must be in the same places."""
    if not isinstance(expected, torch.Tensor):
        return Gap(name, False, math.inf, math.inf, f"is a tensor, not {expected!r:.40}")
    if (mine := TensorType.of(actual)) != (theirs := TensorType.of(expected)):
        return Gap(name, False, math.inf, math.inf, f"is {mine}, not {theirs}")
    actual, expected = actual.to_dense(), expected.to_dense()
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    if same.all():
        return Gap(name, True, 0.0, 0.0, "")
    is_exact = not (expected.is_floating_point() or expected.is_complex())
    wide = torch.complex128 if expected.is_complex() else torch.float64
    size = expected.to(wide).abs().nan_to_num(0, 0)
    distance = (actual.to(wide) - expected.to(wide)).abs().nan_to_num(math.inf, math.inf)
    distance = distance.clamp(min=int(is_exact)).masked_fill(same, 0)
    # A mask's huge numbers say nothing of the rounding of the rest.
    ordinary = size[(size > 0) & (size < 1e30)]
    scale = size + (ordinary.median() if len(ordinary) else 0)
    rtol, atol = (0, 0) if is_exact else tolerance
    excess = distance - atol - rtol * scale
    worst = (
        tuple(int(i) for i in torch.unravel_index(excess.argmax(), excess.shape))
        if excess.dim()
        else ()
    )
    relative = (distance / (scale + atol / (rtol or 1))).masked_fill(same, 0)
    detail = f"has {actual[worst].item():.7g} at {list(worst)}, not {expected[worst].item():.7g}"
    return Gap(name, bool(excess.max() <= 0), float(distance.max()), float(relative.max()), detail)
