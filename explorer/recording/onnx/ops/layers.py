"""Matmuls, normalization and attention."""

from __future__ import annotations

import math
from typing import Any

import sympy
import torch
from torch.nn import functional

from explorer.recording.geometry import plain_number
from explorer.recording.onnx import sizes
from explorer.recording.onnx.nodes import OnnxNode
from explorer.recording.onnx.ops.registry import Number, Tensor, along, axis_of, converts, widened
from explorer.recording.onnx.sizes import reshaped


@converts("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if b.dim() == 2:
        return linear(a, b)
    inner = -min(b.dim(), 2)
    depth = sizes.common_size(a.shape[-1], b.shape[inner])
    a, b = sizes.with_size(a, -1, depth), sizes.with_size(b, inner, depth)
    if a.dim() < 2 or b.dim() < 2:
        return a @ b
    for axis in range(-min(a.dim(), b.dim()), -2):
        if not (sizes.is_one(a.shape[axis]) or sizes.is_one(b.shape[axis])):
            size = sizes.common_size(a.shape[axis], b.shape[axis])
            a, b = sizes.with_size(a, axis, size), sizes.with_size(b, axis, size)
    return a @ b


def linear(x: torch.Tensor, matrix: torch.Tensor, bias: Tensor = None) -> torch.Tensor:
    depth = sizes.common_size(x.shape[-1], matrix.shape[0])
    x = sizes.with_size(x, -1, depth)
    # PyTorch's view is one value for all who take it, so that their matmuls can be merged.
    is_plain = all(sympy.sympify(plain_number(n)).is_Atom for n in x.shape)
    rows = x.flatten(0, -2) if is_plain and x.dim() > 2 else sizes.flattened(x, -1)
    matrix = sizes.with_size(matrix, 0, depth)
    y = rows @ matrix if bias is None else torch.addmm(bias, rows, matrix)
    return reshaped(y, [*x.shape[:-1], matrix.shape[1]])


@converts("Gemm")
def _gemm(
    a: Tensor, b: Tensor, c: Tensor = None,
    alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0,
) -> Tensor:  # fmt: skip
    if (a.dim(), b.dim()) != (2, 2):
        raise NotImplementedError("its operands are not matrices")
    a, b, c = a.t() if transA else a, b.t() if transB else b, c if beta else None
    if alpha == 1 and (c is None or (beta == 1 and c.dim() == 1)):
        return linear(a, b, c)
    y = linear(a, b) * alpha
    return (y if c is None else torch.add(*sizes.broadcastable(y, c * beta))).to(a.dtype)


@converts("Einsum")
def _einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands).to(operands[0].dtype)


@converts("Det")
def _determinant(x: Tensor) -> Tensor:
    return torch.linalg.det(x)


@converts("BatchNormalization")
def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *,
    epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0, spatial: int = 1,
    node: OnnxNode,
) -> Any:  # fmt: skip
    if not spatial or (any(node.outputs[1:]) and not training_mode):
        raise NotImplementedError("it is a form from before opset 14")
    x = sizes.with_size(x, 1, scale.shape[0])
    scale, bias = scale.to(x.dtype), bias.to(x.dtype)
    if not training_mode:
        return functional.batch_norm(
            x, mean.to(x.dtype), variance.to(x.dtype), scale, bias, eps=epsilon
        )
    statistics = torch.var_mean(x, [0, *range(2, x.dim())], correction=0)[::-1]
    pairs = zip((mean, variance), statistics, strict=True)
    running = (old * momentum + new.to(old.dtype) * (1 - momentum) for old, new in pairs)
    return functional.batch_norm(x, None, None, scale, bias, True, eps=epsilon), *running


@converts("InstanceNormalization")
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    x, axes = sizes.with_size(x, 1, scale.shape[0]), list(range(2, x.dim()))
    variance, mean = torch.var_mean(widened(x), axes, correction=0, keepdim=True)
    factor = along(scale, 1, x.dim()) * (variance + epsilon).rsqrt()
    return ((x - mean) * factor + along(bias, 1, x.dim())).to(x.dtype)


@converts("GroupNormalization")
def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *,
    num_groups: int, epsilon: float = 1e-5, stash_type: int = 1, node: OnnxNode,
) -> Tensor:  # fmt: skip
    if node.opset < 21:  # which has a scale and a bias for each group
        scale, bias = (each.repeat_interleave(x.shape[1] // num_groups) for each in (scale, bias))
    return functional.group_norm(x, num_groups, scale, bias, epsilon)


@converts("LayerNormalization")
def _layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor = None, *,
    axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, node: OnnxNode,
) -> Any:  # fmt: skip
    shape = x.shape[axis_of(axis, x.dim()) :]
    if all(each is None or sizes.are_same(each.shape, shape) for each in (scale, bias)):
        y, *statistics = torch.native_layer_norm(x, shape, scale, bias, epsilon)
    else:
        y, *statistics = torch.native_layer_norm(x, shape, None, None, epsilon)
        y = torch.mul(*sizes.broadcastable(y, scale))
        y = y if bias is None else y + bias
    return y, *(each.float() for each in statistics[: len(node.outputs) - 1])


@converts("RMSNormalization")
def _rms_norm(
    x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    wide, axes = widened(x), range(axis % x.dim(), x.dim())
    y = wide * (wide.pow(2).mean(list(axes), keepdim=True) + epsilon).rsqrt()
    return y.to(scale.dtype) * scale


@converts("LRN")
def _local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    squares = functional.pad(widened(x) ** 2, [0, 0] * (x.dim() - 2) + [(size - 1) // 2, size // 2])
    total = sum(squares.narrow(1, n, x.shape[1]) for n in range(size))
    return (x / (total * (alpha / size) + bias) ** beta).to(x.dtype)


@converts("Attention")
def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor = None, *, is_causal: int = 0,
    scale: float | None = None, q_num_heads: int = 0, kv_num_heads: int = 0, node: OnnxNode,
) -> Tensor:  # fmt: skip
    """Converts plain attention, which has a fused kernel. The function body covers other forms."""
    is_plain = not any(node.outputs[1:])
    has_heads = query.dim() == 4
    if mask is not None:
        fits = sizes.are_same(mask.shape[-1:], key.shape[-2:-1]) and mask.dim() > 1
        is_plain &= fits and not is_causal and mask.dtype in (torch.bool, query.dtype)
    if not is_plain or query.dtype != value.dtype:
        raise NotImplementedError("it has a cache or further results")
    if not has_heads:
        query = query.unflatten(2, (q_num_heads, -1)).transpose(1, 2)
        key, value = (x.unflatten(2, (kv_num_heads, -1)).transpose(1, 2) for x in (key, value))
    is_grouped = not sizes.are_same(query.shape[1:2], key.shape[1:2])
    q, k, v, bias = map(widened, (query, key, value, mask))
    y = functional.scaled_dot_product_attention(
        q, k, v, bias, is_causal=bool(is_causal), scale=scale, enable_gqa=is_grouped
    ).to(query.dtype)
    return y if has_heads else y.transpose(1, 2).flatten(2)


@converts("STFT")
def _short_time_fourier(
    signal: Tensor, step: Number, window: Tensor = None, length: Number = None, onesided: int = 1
) -> Tensor:
    """Computes the STFT as a convolution with windowed waves, since no device has complex types."""
    length = window.shape[0] if length is None else length
    if not isinstance(length, int) or (signal.dim() > 2 and not sizes.is_one(signal.shape[2])):
        raise NotImplementedError("its signal is complex")
    bins = length // 2 + 1 if onesided else length
    phases = (torch.arange(bins)[:, None] * torch.arange(length) % length).double() / length
    waves = torch.stack([(2 * math.pi * phases).cos(), -(2 * math.pi * phases).sin()], 1)
    waves = waves.masked_fill(waves.abs() < 1e-12, 0).to(signal.dtype)
    waves = (waves if window is None else waves * window).reshape(2 * bins, 1, length)
    sizes.require_room(signal.shape[1], length, step)
    y = functional.conv1d(
        reshaped(signal, [signal.shape[0], 1, signal.shape[1]]), waves, None, step
    )
    return reshaped(y.transpose(1, 2), [y.shape[0], y.shape[2], bins, 2])
