"""Elementary and special functions that the compiler lacks, or loses accuracy on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import torch

from explorer.lowering.expansion import CannotLower, has_f64
from explorer.lowering.rules.registry import Rule, Tensor, aten, rule
from explorer.target import Fault

_F64 = torch.float64
_LOG_2 = math.log(2)
_LOG_2_HIGH = math.ldexp(math.floor(math.ldexp(_LOG_2, 32)), -32)  # times an exponent, it is exact
_LOG_2_LOW = float(Fraction("0.693147180559945309417232121458176568") - Fraction(_LOG_2_HIGH))
_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Evaluates by Horner's rule. The coefficients start with the constant term."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = x * total + coefficient
    return total


def _f32_only(x: Tensor, name: str) -> None:
    if x.dtype == _F64:
        raise CannotLower(f"the compiler has no f64 {name}")


def _for_f64(op: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        of_f64 = rule(op, fault=Fault.F64_FUNCTIONS)
        of_f64(lambda x: function(x) if x.dtype == _F64 else NotImplemented)
        return function

    return register


# Exponentials and logarithms


def _expm1_near_zero(x: Tensor) -> Tensor:
    return x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 15)])


@_for_f64(aten.exp.default)
def _exp(x: Tensor) -> Tensor:
    bounded = x.clamp(-760, 720)
    exponent = (bounded / _LOG_2 + 0.5).floor()
    result = 1 + _expm1_near_zero(bounded - exponent * _LOG_2_HIGH - exponent * _LOG_2_LOW)
    half = (exponent * 0.5).floor()
    for part in (half, exponent - half):  # in two steps, since 2**1024 itself would overflow
        result = result * ((part.long() + 1023) * 2**52).view(_F64)
    return torch.where(x.isnan(), x, result)


@_for_f64(aten.expm1.default)
def _expm1(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 0.35, _expm1_near_zero(x), x.exp() - 1)


@rule(aten.exp2.default)
def _exp2(x: Tensor) -> Tensor:
    return torch.pow(2.0, x)


def _log1p_near_zero(x: Tensor) -> Tensor:
    """Computes log1p by a series, for x from -0.3 to 0.42."""
    ratio, terms = x / (2 + x), 11 if x.dtype == _F64 else 5
    return 2 * ratio * _polynomial(ratio * ratio, [1 / (2 * n + 1) for n in range(terms)])


@_for_f64(aten.log.default)
def _log(x: Tensor) -> Tensor:
    is_tiny = x < 2.0**-1000
    bits = torch.where(is_tiny, x * 2.0**100, x).view(torch.int64)
    exponent = (bits - 0x3FE6A09E667F3BCD) >> 52  # counted from the square root of a half
    rest = (bits - exponent * 2**52).view(_F64)
    result = (
        _log1p_near_zero(rest - 1)
        + torch.where(is_tiny, exponent - 100, exponent).to(_F64) * _LOG_2
    )
    special = torch.where(x == 0, -math.inf, torch.where(x < 0, math.nan, x))
    return torch.where((x > 0) & (x < math.inf), result, special)


@_for_f64(aten.log1p.default)
def _log1p(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 0.3, _log1p_near_zero(x), (1 + x).log())


def _logarithm(base: int) -> Any:
    """Returns a rule that computes in f64, so that a power of the base gives a whole number."""
    return lambda x: (x.to(_F64) if has_f64(x) else x).log() / math.log(base)


rule(aten.log2.default)(_logarithm(2))
rule(aten.log10.default)(_logarithm(10))


@_for_f64(aten.sigmoid.default)
def _sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + (-x).exp())


# Hyperbolic functions. The textbook formulas cancel near zero and overflow early.


@_for_f64(aten.tanh.default)
def _tanh(x: Tensor) -> Tensor:
    shrunk = (-2 * x.abs()).expm1()
    return (shrunk / (shrunk + 2)).copysign(x)


@rule(aten.gelu.default)
def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return NotImplemented
    return x * (2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).sigmoid()


def _half_exp(x: Tensor) -> Tensor:
    root = (x * 0.5).exp()
    return root * 0.5 * root


@rule(aten.sinh.default)
def _sinh(x: Tensor) -> Tensor:
    grown = x.abs().expm1()
    return torch.where(
        x.abs() < 20, (grown + grown / (grown + 1)) * 0.5, _half_exp(x.abs())
    ).copysign(x)


@rule(aten.cosh.default)
def _cosh(x: Tensor) -> Tensor:
    return _half_exp(x) + _half_exp(-x)


@rule(aten.asinh.default)
def _asinh(x: Tensor) -> Tensor:
    size = x.abs()
    small = (size + x * x / (1 + (1 + x * x).sqrt())).log1p()
    return torch.where(size < 1e9, small, size.log() + _LOG_2).copysign(x)


@rule(aten.acosh.default)
def _acosh(x: Tensor) -> Tensor:
    small = (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p()
    return torch.where(x < 1e9, small, x.log() + _LOG_2)


@rule(aten.atanh.default)
def _atanh(x: Tensor) -> Tensor:
    return (x.log1p() - (-x).log1p()) * 0.5


# Trigonometry


def _reduce_angle(x: Tensor) -> Tensor:
    """Reduces an angle to the range from -pi to pi. An f32 times a 29-bit piece of 1 / 2 pi is
    exact in f64, and so is its fractional part."""
    _f32_only(x, "sine or cosine")
    if not has_f64(x):
        periods = (x / math.tau).round()
        return x - periods * 6.28125 - periods * (math.tau - 6.28125)
    wide, rest, periods = x.to(_F64), 1 / (2 * _PI), 0
    for bits in range(31, 200, 29):
        piece = Fraction(math.floor(rest * 2**bits), 2**bits)
        rest -= piece
        periods = _minus_nearest_integer(wide * float(piece)) + periods
    return (_minus_nearest_integer(periods) * math.tau).to(x.dtype)


def _minus_nearest_integer(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 2.0**52, x - (x + 0.5).floor(), x - x.floor())


@rule(aten.sin.default, fault=Fault.RANGE_REDUCTION)
def _sin(x: Tensor) -> Tensor:
    angle = _reduce_angle(x)
    return torch.where(angle.abs() < 0.01, angle - angle * angle * angle / 6, angle.sin())


rule(aten.cos.default, fault=Fault.RANGE_REDUCTION)(lambda x: _reduce_angle(x).cos())
rule(aten.tan.default)(lambda x: x.sin() / x.cos())


@rule(aten.atan2.default)
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    ratio = torch.where(y.isinf() & x.isinf(), 1, y.abs() / x.abs())
    angle = torch.where((y == 0) & (x == 0), 0, ratio).atan()
    return torch.where(x.signbit(), math.pi - angle, angle).copysign(y)


@rule(aten.angle.default)
def _angle(x: Tensor) -> Tensor:
    return torch.where(x < 0, math.pi, torch.where(x.isnan(), x, 0))


@rule(aten.hypot.default)
def _hypot(a: Tensor, b: Tensor) -> Tensor:
    large, small = torch.maximum(a.abs(), b.abs()), torch.minimum(a.abs(), b.abs())
    length = large * (1 + torch.where(large == 0, 0, small / large).square()).sqrt()
    return torch.where(a.isinf() | b.isinf(), math.inf, length)


# Special functions of f32, computed in f64


@rule(aten.erfc.default)
def _erfc(x: Tensor) -> Tensor:
    """Uses Laplace's continued fraction for the tail, where 1 - erf loses all precision."""
    fraction = x
    for n in range(16, 0, -1):
        fraction = x + n / 2 / fraction
    tail = (-x.to(_F64).square()).exp().to(x.dtype) / (fraction * math.sqrt(math.pi))
    return torch.where(x < 1.6, 1 - x.erf(), tail)


_SHIFT = 8  # Stirling's series is exact to f32 from here on


def _reflected(x: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """Returns x, or 1 - x where it is negative, and pi times its distance from an integer."""
    _f32_only(x, name)
    wide = x.to(_F64)
    return torch.where(wide < 0, 1 - wide, wide), _minus_nearest_integer(wide) * math.pi


def _sine_near_zero(angle: Tensor) -> Tensor:
    return angle * _polynomial(-angle * angle, [1 / math.factorial(2 * n + 1) for n in range(9)])


@rule(aten.lgamma.default)
def _lgamma(x: Tensor) -> Tensor:
    z, angle = _reflected(x, "lgamma")
    far = z + _SHIFT
    series = _polynomial(1 / (far * far), [1 / 12, -1 / 360, 1 / 1260]) / far
    skipped = math.prod((z + n) / far for n in range(_SHIFT))
    value = (z - 0.5) * far.log() - far + math.log(math.tau) / 2 + series - skipped.log()  # type: ignore[attr-defined]
    value = torch.where(x < 0, (math.pi / _sine_near_zero(angle).abs()).log() - value, value)
    return torch.where(x.isinf(), math.inf, value)


@rule(aten.digamma.default)
def _digamma(x: Tensor) -> Tensor:
    z, angle = _reflected(x, "digamma")
    far = z + _SHIFT
    series = _polynomial(1 / (far * far), [0, 1 / 12, -1 / 120, 1 / 252])
    value = far.log() - 0.5 / far - series - sum(1 / (z + n) for n in range(1, _SHIFT)) - 1 / z
    cotangent = _sine_near_zero(math.pi / 2 - angle.abs()) / _sine_near_zero(angle)
    return torch.where(x < 0, torch.where(angle == 0, math.nan, value - math.pi * cotangent), value)
