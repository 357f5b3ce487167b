"""Pointwise ops and matmuls, where the compiler's result would differ from eager's."""

from __future__ import annotations

import math
from typing import Any

import torch

from explorer.errors import InvalidValueError
from explorer.lowering.expansion import CannotLower, check, has_f64, native, result_types
from explorer.lowering.primitives import (
    FLOAT_REMAINDER,
    INTEGER_DIVISION,
    POWER,
    SHIFT_LEFT,
    SHIFT_RIGHT,
    float_comparison,
)
from explorer.lowering.rules import chunks
from explorer.lowering.rules.registry import RULES, Tensor, aten, rule
from explorer.recording.torch_private import overloads
from explorer.target import Fault


def _tensor(x: Any, like: Tensor) -> Tensor:
    return x if isinstance(x, torch.Tensor) else torch.scalar_tensor(x, dtype=like.dtype)


def _with_tensor_operand(op: Any) -> Any:
    def call(a: Any, b: Any, *args: Any, **kwargs: Any) -> Tensor:
        like = a if isinstance(a, torch.Tensor) else b
        return op(_tensor(a, like), _tensor(b, like), *args, **kwargs)

    return call


# Scalar overloads go to the tensor overload, so only that one needs a rule.
_BINARY = "add sub mul div remainder fmod eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor"
for _name in _BINARY.split():
    _packet = getattr(aten, _name)
    for _overload in {"Scalar", "Scalar_Tensor"} & set(_packet.overloads()):
        RULES[getattr(_packet, _overload)] = _with_tensor_operand(_packet.Tensor)
RULES[aten.div.Scalar_mode] = _with_tensor_operand(aten.div.Tensor_mode)
RULES[aten.pow.Scalar] = _with_tensor_operand(aten.pow.Tensor_Tensor)


def _register_logical(bitwise: Any, logical: Any) -> None:
    RULES[bitwise] = lambda *xs: logical(*xs) if xs[0].dtype == torch.bool else NotImplemented
    RULES[logical] = lambda *xs: logical(*(x.bool() for x in xs))


_register_logical(aten.bitwise_and.Tensor, aten.logical_and.default)
_register_logical(aten.bitwise_or.Tensor, aten.logical_or.default)
_register_logical(aten.bitwise_xor.Tensor, aten.logical_xor.default)
_register_logical(aten.bitwise_not.default, aten.logical_not.default)


def _elementwise(primitive: Any, a: Tensor, b: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    a, b = torch.broadcast_tensors(a, b)
    return native(primitive, a, b, dtype=dtype)


def _comparison(predicate: str) -> Any:
    primitive = float_comparison(predicate)
    return lambda a, b: (
        _elementwise(primitive, a, b, torch.bool) if a.is_floating_point() else NotImplemented
    )


for _name, _predicate in {"eq": "oeq", "ne": "une", "le": "ole", "ge": "oge"}.items():
    rule(getattr(aten, _name).Tensor, fault=Fault.SELF_COMPARISON)(_comparison(_predicate))


@rule(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    if isinstance(value, torch.Tensor) and torch.bool not in (value.dtype, x.dtype):
        _check_range(value, x.dtype)
    return torch.where(mask, _tensor(value, x).to(x.dtype), x)


def _check_range(value: Tensor, dtype: torch.dtype) -> None:
    """Checks that the value fits the dtype, as eager does. An unsigned one may wrap once."""
    given, wanted = (
        torch.finfo(d) if d.is_floating_point else torch.iinfo(d) for d in (value.dtype, dtype)
    )
    lowest = wanted.min if dtype.is_signed or value.is_floating_point() else -wanted.max
    message = f"value cannot be converted to type {dtype} without overflow"
    if given.min < lowest or given.max > wanted.max:
        fits = (value >= max(lowest, given.min)) & (value <= min(wanted.max, given.max))
        overflows = ~fits & value.isfinite() if dtype.is_floating_point else ~fits
        check(overflows, InvalidValueError, message)


@rule(aten.clamp.default, aten.clamp.Tensor, aten.clamp_min.default, aten.clamp_min.Tensor)
def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else torch.maximum(x, _tensor(low, x))
    return x if high is None else torch.minimum(x, _tensor(high, x))


@rule(aten.clamp_max.default, aten.clamp_max.Tensor)
def _clamp_max(x: Tensor, high: Any) -> Tensor:
    return _clamp(x, None, high)


@rule(aten.hardtanh.default)
def _hardtanh(x: Tensor, low: Any = -1, high: Any = 1) -> Tensor:
    return _clamp(x, low, high)


@rule(aten.maximum.default)
def _maximum(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a > b) | a.isnan() if a.is_floating_point() else a > b, a, b)


@rule(aten.minimum.default)
def _minimum(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a < b) | a.isnan() if a.is_floating_point() else a < b, a, b)


@rule(aten.fmax.default)
def _fmax(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a > b) | b.isnan(), a, b)


@rule(aten.fmin.default)
def _fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a < b) | b.isnan(), a, b)


@rule(aten.isnan.default)
def _isnan(x: Tensor) -> Tensor:
    return x != x


@rule(aten.isinf.default)
def _isinf(x: Tensor) -> Tensor:
    return x.abs() == math.inf if x.is_floating_point() else torch.zeros_like(x, dtype=torch.bool)


@rule(aten.neg.default, fault=Fault.INTEGER_NEGATION)
def _neg(x: Tensor) -> Tensor:
    return NotImplemented if x.is_floating_point() else torch.sub(_tensor(0, x), x)


@rule(aten.floor.default, aten.ceil.default, aten.round.default)
def _round_integer(x: Tensor) -> Tensor:
    return NotImplemented if x.is_floating_point() else x


@rule(aten.trunc.default)
def _trunc(x: Tensor) -> Tensor:
    return torch.where(x < 0, x.ceil(), x.floor()) if x.is_floating_point() else x


@rule(aten.round.decimals)
def _round(x: Tensor, *, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale


@rule(aten.sign.default, aten.sgn.default)
def _sign(x: Tensor) -> Tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@rule(aten.signbit.default)
def _signbit(x: Tensor) -> Tensor:
    bits = {torch.float32: torch.int32, torch.float64: torch.int64}.get(x.dtype)
    return (x.view(bits) if bits else x) < 0


@rule(aten.copysign.Tensor, aten.copysign.Scalar)
def _copysign(a: Tensor, b: Any) -> Tensor:
    return torch.where(_tensor(b, a).signbit(), -a.abs(), a.abs())


@rule(aten.reciprocal.default)
def _reciprocal(x: Tensor) -> Tensor:
    return torch.div(_tensor(1, x), x)


# Division


def _truncated_quotient(a: Tensor, b: Tensor) -> Tensor:
    """Divides integers, rounding towards zero."""
    check(b == 0, InvalidValueError, "ZeroDivisionError: integer division or modulo by zero")
    return torch.where(b == -1, -a, _elementwise(INTEGER_DIVISION, a, b))


def _floor_differs_from_trunc(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) ^ (divisor < 0))


@rule(aten.fmod.Tensor)
def _fmod(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return _elementwise(FLOAT_REMAINDER, a, b)
    return a - _truncated_quotient(a, b) * b


@rule(aten.fmod.Tensor, fault=Fault.INEXACT_REMAINDER)
def _fmod_in_steps(a: Tensor, b: Tensor) -> Tensor:
    """Computes the remainder by long division in f64, 28 bits at a time, which is exact."""
    if not a.is_floating_point():
        return NotImplemented
    if a.dtype == torch.float64:
        raise CannotLower("Vulkan has no exact f64 remainder")
    rest = a.double()
    for bits in range(252, -1, -28):
        divisor = b.double() * 2.0**bits
        rest = rest - (rest / divisor).long() * divisor
    rest = torch.where(b.isinf(), a, rest.to(a.dtype).copysign(a))
    return torch.where(a.isinf() | (b == 0), math.nan, rest)


@rule(aten.remainder.Tensor)
def _remainder(a: Tensor, b: Tensor) -> Tensor:
    rest = torch.fmod(a, b)
    return torch.where(_floor_differs_from_trunc(rest, b), rest + b, rest)


@rule(aten.div.Tensor_mode)
def _divide(a: Tensor, b: Tensor, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return a / b
    if not a.is_floating_point():
        quotient = _truncated_quotient(a, b)
        if rounding_mode == "trunc":
            return quotient
        return quotient - _floor_differs_from_trunc(a - quotient * b, b).to(a.dtype)
    if rounding_mode == "trunc":
        return (a / b).trunc()
    rest = torch.fmod(a, b)
    quotient = (a - rest) / b - _floor_differs_from_trunc(rest, b).to(a.dtype)
    return torch.where(b == 0, a / b, quotient.round().copysign(a / b))  # also for a zero


@rule(aten.floor_divide.default, aten.floor_divide.Scalar)
def _floor_divide(a: Tensor, b: Any) -> Tensor:
    return torch.div(a, b, rounding_mode="floor")


# Powers


def _scaled(combine: Any) -> Any:
    """Returns a rule that makes `alpha=0` an explicit multiplication, which keeps a NaN."""

    def call(a: Tensor, b: Tensor, *, alpha: Any = 1) -> Tensor:
        is_zero = type(alpha) in (int, float) and alpha == 0
        return combine(a, b * 0) if is_zero else NotImplemented

    return call


RULES.update({aten.add.Tensor: _scaled(torch.add), aten.sub.Tensor: _scaled(torch.sub)})


@rule(aten.pow.Tensor_Scalar)
def _pow_scalar(x: Tensor, exponent: Any) -> Tensor:
    if not isinstance(exponent, int | float):
        return torch.pow(x, _tensor(exponent, x))
    if abs(exponent) == 0.5:
        return x.sqrt() if exponent > 0 else x.rsqrt()
    if not (abs(exponent) <= 8 and exponent == int(exponent)):
        return torch.pow(x, _tensor(exponent, x))
    if exponent < 0 and not x.is_floating_point():
        raise ValueError("Integers to negative integer powers are not allowed.")
    product = x if exponent else torch.ones_like(x)
    for _ in range(abs(int(exponent)) - 1):
        product = product * x
    return product if exponent >= 0 else 1 / product


@rule(aten.pow.Tensor_Tensor)
def _power(base: Tensor, exponent: Tensor) -> Tensor:
    return NotImplemented if base.is_floating_point() else _integer_power(base, exponent)


@rule(aten.pow.Tensor_Tensor, fault=Fault.POWER_SPECIAL_CASES)
def _power_by_cases(base: Tensor, exponent: Tensor) -> Tensor:
    if not base.is_floating_point():
        return NotImplemented
    if base.dtype == torch.float32 and has_f64(base):
        size = (base.abs().double().log() * exponent.double()).exp().float()  # 2 ** 10 is 1024
    elif base.dtype == torch.float64:
        raise CannotLower("the compiler has no f64 pow")
    else:
        size = _elementwise(POWER, base.abs(), exponent)
        size = torch.where(
            base == 0, torch.where(exponent < 0, math.inf, exponent.clamp_max(0)), size
        )
    size = torch.where((exponent == 0) | (base.abs() == 1), 1, size)
    is_whole = exponent == exponent.floor()
    is_odd = is_whole & (exponent * 0.5 != (exponent * 0.5).floor())
    signed = torch.where(base.signbit() & is_odd, -size, size)
    return torch.where((base < 0) & ~is_whole & ~base.isinf(), math.nan, signed)


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    result, square = torch.ones_like(base), base
    for bit in range(7):
        result = torch.where(exponent & (1 << bit) != 0, result * square, result)
        square = square * square
    # Only bases of 0, 1 and -1 have larger or negative powers that fit in 64 bits.
    unit = torch.where(exponent & 1 != 0, base, 1)
    overflows = (exponent > 127) & (base & 1 != 0) & (base.abs() != 1)
    check(overflows, InvalidValueError, "integer power overflows")
    return torch.where(
        base.abs() == 1, unit, torch.where((exponent < 0) | (exponent > 127), 0, result)
    )


# Bits


def _shift(op: Any, overflowed: Any) -> Any:
    def shift(a: Any, b: Any) -> Tensor:
        dtype = result_types()[0].dtype
        a, b = (_tensor(x, torch.empty((), dtype=dtype)).to(dtype) for x in (a, b))
        fits = (b >= 0) & (b < dtype.itemsize * 8)
        shifted = _elementwise(op, a, torch.where(fits, b, 0))
        return torch.where(fits, shifted, overflowed(a))

    return shift


for _name in ("bitwise_left_shift", "__lshift__"):
    rule(*overloads("aten", _name))(_shift(SHIFT_LEFT, lambda a: 0))
for _name in ("bitwise_right_shift", "__rshift__"):
    rule(*overloads("aten", _name))(_shift(SHIFT_RIGHT, lambda a: -(a < 0).to(a.dtype)))


# Matmuls


@rule(aten.mm.default, aten.bmm.default)
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if type(a.shape[-1]) is int and a.shape[-1] == 1:  # as IREE would, unseen by our workarounds
        return a * b
    if chunks.needs_split_k(a.shape[-1], a.dtype):
        return chunks.split_k_matmul(a, b)
    if a.is_floating_point():
        return NotImplemented
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)


@rule(aten.addmm.default, aten.baddbmm.default)
def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    number = float if a.is_floating_point() else int
    product = a @ b if alpha == 1 else (a @ b) * number(alpha)
    return product if beta == 0 else product + (bias if beta == 1 else bias * number(beta))


@rule(aten.addbmm.default)
def _addbmm(bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)


@rule(aten.linalg_cross.default)
def _cross(a: Tensor, b: Tensor, *, dim: int = -1) -> Tensor:
    return a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)
