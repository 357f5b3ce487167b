"""Quantizing, dequantizing, and matmuls and convolutions of 8-bit integers, which are exact."""

from __future__ import annotations

import math
from typing import Any

import torch

from explorer.recording.onnx import sizes
from explorer.recording.onnx.nodes import OnnxNode
from explorer.recording.onnx.ops import layers, windows
from explorer.recording.onnx.ops.registry import Tensor, along, converts
from explorer.recording.onnx.tensors import COMPUTABLE, dtype_of


def _spread(parameter: torch.Tensor, x: torch.Tensor, axis: int, block: int = 0) -> torch.Tensor:
    """Shapes a scale or a zero point, of a tensor, an axis or blocks, to broadcast over `x`."""
    if block:
        return parameter.repeat_interleave(block, axis).narrow(axis, 0, x.shape[axis])
    if sizes.is_one(math.prod(parameter.shape)):
        return sizes.reshaped(parameter, [])
    return along(parameter, axis, x.dim()) if parameter.dim() == 1 else parameter


def _saturated(levels: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return levels.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@converts("QuantizeLinear")
def _quantize(
    x: Tensor, scale: Tensor, zero_point: Tensor = None,
    axis: int = 1, block_size: int = 0, output_dtype: int = 0, saturate: int = 1,
) -> Tensor:  # fmt: skip
    dtype = dtype_of(output_dtype or 2) if zero_point is None else zero_point.dtype
    if dtype not in COMPUTABLE:
        raise NotImplementedError(f"PyTorch only stores {dtype}")
    levels = (x.to(scale.dtype) / _spread(scale, x, axis, block_size)).round().float()
    if zero_point is not None:
        levels = levels + _spread(zero_point, x, axis, block_size)
    return _saturated(levels, dtype)


@converts("DequantizeLinear")
def _dequantize(
    x: Tensor, scale: Tensor, zero_point: Tensor = None,
    axis: int = 1, block_size: int = 0, output_dtype: int = 0,
) -> Tensor:  # fmt: skip
    levels = x.float()
    if zero_point is not None:
        levels = levels - _spread(zero_point, x, axis, block_size).float()
    y = levels * _spread(scale, x, axis, block_size).float()
    return y.to(dtype_of(output_dtype) if output_dtype else scale.dtype)


@converts("DynamicQuantizeLinear")
def _quantize_dynamically(x: Tensor) -> Any:
    low, high = x.amin().clamp_max(0), x.amax().clamp_min(0)
    scale = torch.where(high == low, 1, (high - low) / 255)
    zero_point = (-low / scale).clamp(0, 255).round()
    return _saturated((x / scale).round() + zero_point, torch.uint8), scale, zero_point.byte()


def _centred(x: torch.Tensor, zero_point: Tensor, axis: int) -> torch.Tensor:
    return x.int() if zero_point is None else x.int() - _spread(zero_point, x, axis).int()


def _signed(x: torch.Tensor, zero_point: Tensor, axis: int) -> tuple[torch.Tensor, Any]:
    """Returns the same numbers as int8, and their zero point as int32."""
    shift = 128 if x.dtype == torch.uint8 else 0
    zero = -shift if zero_point is None else _spread(zero_point, x, axis).int() - shift
    return ((x.int() - shift).to(torch.int8) if shift else x), zero


@converts("MatMulInteger")
def _integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor = None, b_zero: Tensor = None) -> Tensor:
    if b.dim() != 2 or a.dim() < 2:
        return layers.matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))
    # (a - p)(b - q) = ab - p sum(b) - q (sum(a) - p depth), so the product itself stays in int8.
    a = sizes.with_size(a, -1, depth := b.shape[0])
    (a, p), (b, q) = _signed(a, a_zero, -2), _signed(b, b_zero, -1)
    y = sizes.reshaped(torch._int_mm(sizes.flattened(a, -1), b), [*a.shape[:-1], b.shape[1]])
    y = y - p * b.sum(0, dtype=torch.int32)
    return y - q * (a.sum(-1, keepdim=True, dtype=torch.int32) - p * depth)


@converts("ConvInteger")
def _integer_convolution(
    x: Tensor, weight: Tensor, x_zero: Tensor = None, weight_zero: Tensor = None, *,
    group: int = 1, node: OnnxNode, auto_pad: str = "", dilations: Any = (), kernel_shape: Any = (),
    pads: Any = (), strides: Any = (),
) -> Tensor:  # fmt: skip
    """Convolves in floats that are wide enough to hold every integer sum exactly."""
    dtype = torch.float32 if math.prod(weight.shape[1:]) * 255**2 < 2**24 else torch.float64
    x, weight = _centred(x, x_zero, 1).to(dtype), _centred(weight, weight_zero, 0).to(dtype)
    return windows.convolution(x, weight, group=group, node=node).round().int()


@converts("QLinearMatMul")
def _quantized_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor,
    scale: Tensor, zero_point: Tensor,
) -> Tensor:  # fmt: skip
    y = _integer_matmul(a, b, a_zero, b_zero)
    factor = _spread(a_scale, a, -2).float() * _spread(b_scale, b, -1).float() / scale.float()
    return _saturated((y * factor).round() + zero_point, zero_point.dtype)


@converts("QLinearConv")
def _quantized_convolution(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, weight: Tensor, weight_scale: Tensor,
    weight_zero: Tensor, scale: Tensor, zero_point: Tensor, bias: Tensor = None, *,
    group: int = 1, node: OnnxNode, auto_pad: str = "", dilations: Any = (), kernel_shape: Any = (),
    pads: Any = (), strides: Any = (),
) -> Tensor:  # fmt: skip
    y = _integer_convolution(x, weight, x_zero, weight_zero, group=group, node=node)
    y = y if bias is None else y + along(bias, 1, y.dim())
    factor = x_scale * _spread(weight_scale, y, 1) / scale
    return _saturated((y * factor).round() + zero_point, zero_point.dtype)
