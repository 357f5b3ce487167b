"""`interpolate` and its gradient, one axis at a time. Antialiasing is left to the host.

A coordinate that is rounded differently picks another pixel, so every rounding follows eager's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from explorer.lowering.dtypes import widened
from explorer.lowering.expansion import CannotLower, has_f64
from explorer.lowering.rules.indexing import scatter_rows
from explorer.lowering.rules.registry import RULES, Tensor, aten, fence, take_along
from explorer.recording import torch_private

_SMALL_IMAGE = 128  # up to this height plus width of the result, eager takes another kernel
_CUBIC = -0.75  # the coefficient of Keys' cubic kernel, as in eager


class _Tap(NamedTuple):
    """For each output position: an index into the source, and its weight."""

    indices: Tensor
    weights: Tensor = None


def _number(size: Any) -> Any:
    """Wraps a dynamic size in a tensor, so that comparing it adds no guard."""
    return size if isinstance(size, int) else torch.scalar_tensor(size, dtype=torch.int64)


def _choose(condition: Any, a: Any, b: Any) -> Any:
    return (a if condition else b) if isinstance(condition, bool) else torch.where(condition, a, b)


def _floor_f32(indices: Tensor) -> Tensor:
    """Floors through f32, as eager does. Without the fence, Mesa would skip that rounding."""
    return (indices if indices.dtype == torch.float32 else fence(indices.float())).floor().long()


@dataclass
class _Axis:
    dim: int
    source: Any
    result: Any
    factor: float | None
    align_corners: bool
    has_f64: bool

    @property
    def keeps_size(self) -> Any:
        return _number(self.source) == _number(self.result)

    def step(self, dtype: torch.dtype) -> Any:
        """Returns the source distance between adjacent output positions, rounded to `dtype`."""
        source, result = _number(self.source), _number(self.result)
        if self.align_corners:
            source, result = _choose(result > 1, source - 1, 0), _choose(result > 1, result - 1, 1)
        elif self.factor and self.factor > 0:
            source, result = 1, self.factor
        if not (torch.is_tensor(source) or torch.is_tensor(result)):
            with torch_private.plain_eager():
                return torch.tensor(source / result, dtype=dtype).item()
        if not self.has_f64:
            raise CannotLower("the device cannot divide its dynamic sizes exactly")
        source, result = (n.double() if torch.is_tensor(n) else n for n in (source, result))
        return fence(torch.true_divide(source, result).to(dtype)).double()

    def scaled(self, shift: float, dtype: torch.dtype) -> Tensor:
        exact = torch.float64 if self.has_f64 else torch.float32  # for a product of two f32
        return (torch.arange(self.result).to(exact) + shift) * self.step(dtype)

    def centres(self, dtype: torch.dtype) -> Tensor:
        """Returns the source coordinate of each output position."""
        centres = self.scaled(0, dtype) if self.align_corners else self.scaled(0.5, dtype) - 0.5
        return fence(centres.to(dtype))

    def within(self, indices: Tensor) -> Tensor:
        return indices.clamp_min(0).clamp_max(_number(self.source) - 1)

    def split(self, centres: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the source index before each centre, and the distance from it."""
        before = _floor_f32(centres).clamp_max(_number(self.source) - 1)
        return before, (centres - before).clamp(0, 1)


def _nearest(axis: _Axis, dtype: torch.dtype, is_small: Any) -> list[_Tap]:
    """Follows eager, whose kernel for small images ignores the factor at 1x and 2x."""
    steps = torch.arange(axis.result)
    doubles = _number(axis.result) == 2 * _number(axis.source)
    small = _floor_f32(axis.scaled(0, torch.float32))
    small = _choose(axis.keeps_size, steps, _choose(doubles, steps >> 1, small))
    large = _floor_f32(axis.scaled(0, dtype))
    return [_Tap(axis.within(_choose(is_small, small, large)))]


def _nearest_exact(axis: _Axis, dtype: torch.dtype, is_small: Any) -> list[_Tap]:
    small = _floor_f32(axis.scaled(0.5, torch.float32))
    large = _floor_f32(axis.centres(dtype).clamp_min(0) + 0.5)
    return [_Tap(axis.within(_choose(is_small, small, large)))]


def _linear(axis: _Axis, dtype: torch.dtype, is_small: Any) -> list[_Tap]:
    before, distance = axis.split(axis.centres(dtype).clamp_min(0))
    steps = torch.arange(axis.result)
    distance = _choose(axis.keeps_size, torch.zeros_like(distance), distance)
    return [
        _Tap(_choose(axis.keeps_size, steps, before), 1 - distance),
        _Tap(_choose(axis.keeps_size, steps, axis.within(before + 1)), distance),
    ]


def cubic_weights(distance: Tensor) -> list[Tensor]:
    """Returns the weights of the four pixels around a point that is `distance` past the second."""

    def near(x: Tensor) -> Tensor:
        return ((_CUBIC + 2) * x - (_CUBIC + 3)) * x * x + 1

    def far(x: Tensor) -> Tensor:
        return ((_CUBIC * x - 5 * _CUBIC) * x + 8 * _CUBIC) * x - 4 * _CUBIC

    return [far(distance + 1), near(distance), near(1 - distance), far(2 - distance)]


def _cubic(axis: _Axis, dtype: torch.dtype, is_small: Any) -> list[_Tap]:
    before, distance = axis.split(axis.centres(dtype))
    weights = cubic_weights(distance)
    return [_Tap(axis.within(before + n), weight) for n, weight in enumerate(weights, -1)]


_Mode = Callable[[_Axis, torch.dtype, Any], list[_Tap]]


def _axes(
    x: Tensor, sources: Sequence[Any], results: Sequence[Any], options: Sequence[Any]
) -> list[_Axis]:
    """Returns the axes, innermost first. `options` has `align_corners`, if any, and the factors."""
    align_corners = any(option is True for option in options)
    factors = [option for option in options if not isinstance(option, bool)]
    factors += [None] * (len(results) - len(factors))
    sizes = zip(sources, results, factors, strict=True)
    return [_Axis(dim, *each, align_corners, has_f64(x)) for dim, each in enumerate(sizes, 2)][::-1]


def _along(weights: Tensor, axis: _Axis, x: Tensor) -> Tensor:
    return weights.view([-1] + [1] * (x.dim() - 1 - axis.dim))


def _interpolate(x: Tensor, axis: _Axis, taps: Sequence[_Tap]) -> Tensor:
    picked = [take_along(x, axis.dim, tap.indices) for tap in taps]
    if len(taps) == 1:
        return picked[0]
    terms = (y * _along(tap.weights, axis, x) for y, tap in zip(picked, taps, strict=True))
    return functools.reduce(torch.add, terms)


def _interpolate_uint8(x: Tensor, axis: _Axis, mode: _Mode) -> Tensor:
    """Interpolates in fixed point, with as many bits as keep each weight in an int16. Taps that
    fall on one pixel, at an edge, are added up before they are rounded."""
    if not axis.has_f64:
        raise CannotLower("eager computes its weights in f64, which the device lacks")
    if axis.keeps_size is True:
        return x
    indices, weights = map(list, zip(*mode(axis, torch.float64, False), strict=True))
    largest = weights[0]
    for n in range(1, len(indices)):
        repeats = indices[n] == indices[n - 1]
        weights[n] = weights[n] + torch.where(repeats, weights[n - 1], 0)
        weights[n - 1] = torch.where(repeats, 0, weights[n - 1])
        largest = torch.maximum(largest, weights[n])
    bits = torch.where(largest.amax() * 2**15 + 0.5 < 2**15, 15, 14).int()
    one = torch.ones_like(bits) << bits
    whole = [fence((w * one + torch.where(w < 0, -0.5, 0.5)).int()) for w in weights]
    total = _interpolate(x, axis, list(map(_Tap, indices, whole)))
    blended = ((total + (one >> 1)) >> bits).clamp(0, 255)
    if axis.keeps_size is False:
        return blended
    own = take_along(x, axis.dim, axis.within(torch.arange(axis.result)))
    return torch.where(axis.keeps_size, own, blended)


def _resize(mode: _Mode, x: Tensor, size: Sequence[Any], *options: Any) -> Tensor:
    is_small = len(size) == 2 and _number(size[0]) + _number(size[1]) <= _SMALL_IMAGE
    precision = torch.float64 if x.dtype == torch.float64 else torch.float32
    is_bytes = x.dtype == torch.uint8 and mode in (_linear, _cubic)
    y = x.to(widened(x.dtype))
    for axis in _axes(x, x.shape[2:], size, options):
        if is_bytes:
            y = _interpolate_uint8(y, axis, mode)
        else:
            y = _interpolate(y, axis, mode(axis, precision, is_small))
    return y


def _gradient(
    mode: _Mode, gradient: Tensor, size: Sequence[Any], shape: Sequence[Any], *options: Any
) -> Tensor:
    """Follows eager, which rounds as for small images. Bicubic copies if no size changes."""
    axes = _axes(gradient, shape[2:], size, options)
    for axis in axes:
        taps = mode(axis, gradient.dtype, True)
        if mode is _cubic:
            copies, steps = axes[0].keeps_size & axes[1].keeps_size, torch.arange(axis.result)
            taps = [
                _Tap(_choose(copies, steps, p), _choose(copies, torch.full_like(w, n == 0), w))
                for n, (p, w) in enumerate(taps)
            ]
        total = gradient.new_zeros(*gradient.shape[: axis.dim], *shape[axis.dim :])
        for indices, weights in taps:
            share = gradient if weights is None else gradient * _along(weights, axis, gradient)
            total = scatter_rows(total, [None] * axis.dim + [indices], share, "sum")
        gradient = total
    return gradient


_MODES: dict[str, _Mode] = {
    **{f"upsample_nearest{rank}d": _nearest for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": _nearest_exact for rank in (1, 2, 3)},
    **{f"upsample_{name}": _linear for name in ("linear1d", "bilinear2d", "trilinear3d")},
    "upsample_bicubic2d": _cubic,
}
for _name, _mode in _MODES.items():
    RULES[getattr(aten, _name).default] = functools.partial(_resize, _mode)
    RULES[getattr(aten, f"{_name}_backward").default] = functools.partial(_gradient, _mode)
