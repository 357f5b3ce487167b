"""How far one tensor is from another, and how far rounding alone may take it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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

# How many times eager's own error a result may have, against float64, and still be only rounded.
# In f32 that depends on the order of long sums. For 16-bit types, both sides add in f32.
_MARGIN_IN_F32, _MARGIN_IN_16_BITS = 10, 4
_LEAST_MASK = 1e3  # a size that many elements share, from this up, is a mask's fill value
_MEANINGLESS = 0.25  # a mean relative error at which eager is no yardstick


@dataclass(frozen=True)
class Gap:
    name: str
    ok: bool
    error: float  # the largest absolute difference
    relative_error: float
    detail: str  # the worst element, or what else differs
    # If they differed, each side's largest absolute difference from a run in float64
    precise_errors: tuple[float, float] | None = None


def tolerance_for(dtypes: Iterable[torch.dtype]) -> Tolerance:
    inexact = (x.to_real() for x in dtypes if x.is_floating_point or x.is_complex)
    return max((_TOLERANCES.get(x, _TOLERANCES[torch.bfloat16]) for x in inexact), default=(0, 0))


def gap(name: str, actual: torch.Tensor, expected: Any, tolerance: Tolerance) -> Gap:
    """Compares two tensors. An element may be off by `atol + rtol * (its size + the median size)`,
    since one that is near 0 because large terms cancelled has their error. Integers must be equal,
    and NaNs and infinities must be in the same places."""
    if not isinstance(expected, torch.Tensor):
        return Gap(name, False, math.inf, math.inf, f"is a tensor, not {expected!r:.40}")
    if (mine := TensorType.of(actual)) != (theirs := TensorType.of(expected)):
        return Gap(name, False, math.inf, math.inf, f"is {mine}, not {theirs}")
    actual, expected = actual.to_dense(), expected.to_dense()
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    if same.all():
        return Gap(name, True, 0.0, 0.0, "")
    is_exact = not (expected.is_floating_point() or expected.is_complex())
    distance = _distance(actual, expected).clamp(min=int(is_exact)).masked_fill(same, 0)
    scale = _scale(expected)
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


def judged(
    found: Gap,
    sides: tuple[torch.Tensor, Any],
    eager: torch.Tensor,
    precise: torch.Tensor,
    tolerance: Tolerance,
) -> Gap:
    """Judges two tensors that differ against the `precise` result. They agree if each is within
    the tolerance of it, or about as near to it as the same ops come in `eager` PyTorch."""
    is_inexact = eager.is_floating_point() or eager.is_complex()
    if found.ok or not is_inexact or found.error == math.inf or precise.shape != eager.shape:
        return found
    usual, ours, theirs = (_Error.of(x, eager, precise, tolerance) for x in (eager, *sides))
    margin = _MARGIN_IN_16_BITS if tolerance > _TOLERANCES[torch.float32] else _MARGIN_IN_F32

    def is_rounding(error: _Error) -> bool:
        is_like_eager = error.mean <= margin * usual.mean and error.worst <= margin * usual.worst
        return error.worst <= tolerance[0] or (is_like_eager and usual.mean < _MEANINGLESS)

    ok = is_rounding(ours) and is_rounding(theirs)
    return replace(found, ok=ok, precise_errors=(ours.absolute, theirs.absolute))


def judged_closely(
    found: Gap, actual: torch.Tensor, eager: torch.Tensor, precise: torch.Tensor
) -> Gap:
    """Judges one op's result. The tolerance of a 16-bit type is for a whole model, and would let
    through a kernel that is off by several percent, so here its mean error must be a last bit."""
    tolerance = tolerance_for([eager.dtype])
    usual, ours = (_Error.of(x, eager, precise, tolerance) for x in (eager, actual))
    if ours.mean <= max(_MARGIN_IN_16_BITS * usual.mean, torch.finfo(eager.dtype).eps):
        return found
    return replace(
        gap(found.name, actual, eager, (0, 0)), precise_errors=(ours.absolute, usual.absolute)
    )


class _Error(NamedTuple):
    absolute: float  # the largest
    worst: float  # relative, as in `gap`
    mean: float  # the root mean square of the relative errors

    @classmethod
    def of(
        cls, result: torch.Tensor, eager: torch.Tensor, precise: torch.Tensor, tolerance: Tolerance
    ) -> _Error:
        """Measures the error against `precise`, or against eager where either is not finite."""
        truth = precise.where(eager.isfinite() & precise.isfinite(), eager.to(precise.dtype))
        same = (result == truth) | (result.isnan() & truth.isnan())
        distance = _distance(result, truth).masked_fill(same, 0)
        relative = distance / (_scale(truth) + tolerance[1] / tolerance[0])
        return cls(*map(float, (distance.max(), relative.max(), relative.square().mean().sqrt())))


def _distance(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    return (_wide(actual) - _wide(expected)).abs().nan_to_num(math.inf, math.inf)


def _scale(expected: torch.Tensor) -> torch.Tensor:
    """Returns each element's size plus the median size, which a mask's huge numbers do not move."""
    size = _wide(expected).abs().nan_to_num(0, 0)
    ordinary = size[(size > 0) & (size < 1e30)]
    if len(ordinary) and (median := ordinary.median()) >= _LEAST_MASK:
        is_masked = (ordinary - median).abs() < median / 100
        ordinary = ordinary[~is_masked] if is_masked.float().mean() > 0.25 else ordinary
    return size + (ordinary.median() if len(ordinary) else 0)


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
