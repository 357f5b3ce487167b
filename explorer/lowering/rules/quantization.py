"""Int8 matmuls, and the quantize, dequantize and fake-quantize ops."""

from __future__ import annotations

from typing import Any

import torch

from explorer.errors import InvalidValueError
from explorer.lowering.expansion import CannotLower, check, has_f64, native
from explorer.lowering.primitives import INTEGER_MATMUL
from explorer.lowering.rules.registry import Tensor, along, aten, rule


def _decomposed(name: str, *overloads: str) -> list[str]:
    """Returns op names, since PyTorch defines these ops only once its quantizers are imported."""
    return [f"quantized_decomposed.{name}{overload}" for overload in ("", *overloads)]


@rule(aten._int_mm.default)
def _integer_matmul(a: Tensor, b: Tensor) -> Tensor:
    if (a.dtype, b.dtype) != (torch.int8, torch.int8):
        return a.int() @ b.int()
    return native(INTEGER_MATMUL, a, b, shape=[a.shape[0], b.shape[1]], dtype=torch.int32)


@rule(aten._weight_int8pack_mm.default)
def _weight_only_matmul(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return x.float() @ weight.float().t() * scales.float()


# Fake quantization


def _fake(x: Tensor, scale: Tensor, zero_point: Any, low: int, high: int) -> tuple[Tensor, Tensor]:
    """Returns the fake-quantized values, and a mask of those that needed no clamping."""
    x, scale = x.to(torch.promote_types(x.dtype, torch.float32)), scale.float()
    level = (x * (1 / scale)).round() + zero_point
    clamped = torch.where(level >= low, level.clamp_max(high), low)  # a NaN becomes the lowest
    return (clamped - zero_point) * scale, (level >= low) & (level <= high)


@rule(aten.fake_quantize_per_tensor_affine_cachemask.default)
def _fake_per_tensor(x: Tensor, scale: float, *levels: int) -> Any:
    return _fake(x, torch.scalar_tensor(scale, dtype=torch.float32), *levels)


@rule(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def _fake_if_enabled(
    x: Tensor, scale: Tensor, zero_point: Tensor, enabled: Tensor, low: int, high: int
) -> Any:
    values, within = _fake(x, scale.reshape(()), zero_point.reshape(()).int(), low, high)
    is_off = enabled.reshape(()) == 0
    return torch.where(is_off, x, values), within | is_off


@rule(aten.fake_quantize_per_channel_affine_cachemask.default)
def _fake_per_channel(
    x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, low: int, high: int
) -> Any:
    if zero_points.is_floating_point():
        raise CannotLower("its zero points are not integers")
    message = "`zero_point` must be between `quant_min` and `quant_max`"
    check((zero_points < low) | (zero_points > high), InvalidValueError, message)
    return _fake(x, along(scales, axis, x.dim()), along(zero_points, axis, x.dim()), low, high)


@rule(aten._fake_quantize_learnable_per_tensor_affine.default)
def _learnable_per_tensor(
    x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int, factor: float = 1.0
) -> Tensor:
    return _fake(x, scale[0], zero_point[0].round().clamp(low, high), low, high)[0]


@rule(aten._fake_quantize_learnable_per_channel_affine.default)
def _learnable_per_channel(
    x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, low: int, high: int, *_: float
) -> Tensor:
    whole = zero_points.round().clamp(low, high)
    return _fake(x, along(scales, axis, x.dim()), along(whole, axis, x.dim()), low, high)[0]


# The ops of PT2E's quantizers. Each follows its definition's own order of rounding.


def _number(x: Any) -> Any:
    return x.reshape(()) if isinstance(x, torch.Tensor) else x


@rule(*_decomposed("quantize_per_tensor", ".tensor", ".tensor2"))
def _quantize(x: Tensor, scale: Any, zero_point: Any, low: Any, high: Any, dtype: Any) -> Tensor:
    if isinstance(scale, torch.Tensor) and has_f64(scale):
        scale = scale.double()
    level = (x.float() * (1.0 / _number(scale))).round() + _number(zero_point)
    return level.clamp(_number(low), _number(high)).to(dtype)


@rule(*_decomposed("dequantize_per_tensor", ".tensor", ".tensor2"))
def _dequantize(x: Tensor, scale: Any, zero_point: Any, *_: Any, out_dtype: Any = None) -> Tensor:
    return (x.to(out_dtype or torch.float32) - _number(zero_point)) * _number(scale)


@rule(*_decomposed("quantize_per_channel"))
def _quantize_channels(
    x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, low: int, high: int, dtype: Any
) -> Tensor:
    scales, zero_points = (along(each, axis, x.dim()) for each in (scales, zero_points))
    return ((x.float() * (1.0 / scales)).round() + zero_points).clamp(low, high).to(dtype)


@rule(*_decomposed("dequantize_per_channel"))
def _dequantize_channels(
    x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, *_: Any, out_dtype: Any = None
) -> Tensor:
    centred = x if zero_points is None else x - along(zero_points, axis, x.dim())
    return centred * along(scales, axis, x.dim())


@rule(*_decomposed("quantize_per_token"))
def _quantize_tokens(
    x: Tensor, scales: Tensor, zero_points: Tensor, low: int, high: int, dtype: Any
) -> Tensor:
    return (x * (1.0 / scales) + zero_points).round().clamp(low, high).to(dtype)


@rule(*_decomposed("dequantize_per_token"))
def _dequantize_tokens(x: Tensor, scales: Tensor, zero_points: Tensor, *_: Any) -> Tensor:
    return (x - zero_points) * scales


def _in_groups(x: Tensor, scales: Tensor, size: int) -> Tensor:
    return x.reshape(-1, min(size, x.shape[-1]) if scales.shape[-1] == 1 else size)


@rule(*_decomposed("quantize_per_channel_group"))
def _quantize_groups(x: Tensor, scales: Tensor, zero_points: Tensor, *options: Any) -> Tensor:
    *levels, size = options
    check(x.isnan(), InvalidValueError, "the input has a NaN")
    columns = (each.reshape(-1, 1) for each in (scales, zero_points))
    return _quantize_tokens(_in_groups(x, scales, size), *columns, *levels)


@rule(*_decomposed("dequantize_per_channel_group"))
def _dequantize_groups(x: Tensor, scales: Tensor, zero_points: Tensor, *options: Any) -> Tensor:
    groups = _in_groups(x, scales, options[3])
    centred = groups if zero_points is None else groups - zero_points.reshape(-1, 1)
    return centred * scales.reshape(-1, 1)
