"""Arithmetic, comparisons, activations, casts and random numbers."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from explorer.recording.onnx import values
from explorer.recording.onnx.nodes import OnnxNode
from explorer.recording.onnx.ops.registry import Number, Operand, Tensor, Value, converts
from explorer.recording.onnx.sizes import broadcastable
from explorer.recording.onnx.tensors import COMPUTABLE, dtype_of

_SAME_NAME = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor IsNaN Log
    Log1p Neg Reciprocal Relu Round Sigmoid Sin Sinh Sqrt Tan Tanh"""
_UNARY: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME.split()},
    **{"Not": torch.logical_not, "BitwiseNot": torch.bitwise_not, "Mish": functional.mish},
    **{"Softplus": functional.softplus, "Softsign": functional.softsign},
    "HardSwish": functional.hardswish,
    "Sign": lambda x: torch.where(x.isnan(), x, x.sign()) if x.is_floating_point() else x.sign(),
}
_BINARY: dict[str, Callable[..., Any]] = {
    **{"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Equal": operator.eq},
    **{"Less": operator.lt, "LessOrEqual": operator.le},
    **{"Greater": operator.gt, "GreaterOrEqual": operator.ge},
    **{"And": operator.and_, "Or": operator.or_, "Xor": operator.xor},
    **{"BitwiseAnd": operator.and_, "BitwiseOr": operator.or_, "BitwiseXor": operator.xor},
}
_VARIADIC: dict[str, Any] = {"Max": torch.maximum, "Min": torch.minimum, "Sum": torch.add}
_VARIADIC["Mean"] = torch.add


@converts(*_UNARY)
def _unary(x: Tensor, *, node: OnnxNode) -> Tensor:
    y = _UNARY[node.op](x)
    return y if y.dtype == torch.bool else y.to(x.dtype)


def _operands(a: Value, b: Value) -> list[Any]:
    """A constant with one element becomes a Python number, if the other operand has its rank."""

    def is_number(x: Value, other: Value) -> bool:
        is_single = isinstance(x, values.Constant) and x.size == 1 and not x.is_weight
        return is_single and len(x.shape) <= len(other.shape)

    if a.dtype != b.dtype:
        raise TypeError(f"its inputs have the types {a.dtype} and {b.dtype}")
    if is_number(b, a):
        return [values.as_tensor(a), b.elements[0]]
    if is_number(a, b):
        return [a.elements[0], values.as_tensor(b)]
    return broadcastable(values.as_tensor(a), values.as_tensor(b))


@converts(*_BINARY)
def _binary(a: Value, b: Value, *, node: OnnxNode) -> Tensor:
    return _BINARY[node.op](*_operands(a, b))


@converts("Div")
def _divide(a: Value, b: Value) -> Tensor:
    x, y = _operands(a, b)
    x = x if torch.is_tensor(x) else torch.scalar_tensor(x, dtype=y.dtype)
    return x / y if x.is_floating_point() else torch.div(x, y, rounding_mode="trunc")


@converts("Mod")
def _remainder(a: Tensor, b: Tensor, fmod: int = 0) -> Tensor:
    if a.is_floating_point() and not fmod:
        raise NotImplementedError("a remainder of floats keeps the sign of zero")
    return (torch.fmod if fmod else torch.remainder)(*broadcastable(a, b))


@converts("Pow")
def _power(x: Tensor, exponent: Operand) -> Tensor:
    is_tensor = torch.is_tensor(exponent)
    has_fractions = exponent.is_floating_point() if is_tensor else isinstance(exponent, float)
    base = x.double() if has_fractions and not x.is_floating_point() else x
    if is_tensor and x.is_floating_point():
        wide = torch.promote_types(x.dtype, exponent.dtype)
        base, exponent = x.to(wide), exponent.to(wide)
    return torch.pow(*broadcastable(base, exponent)).to(x.dtype)


@converts(*_VARIADIC)
def _variadic(*tensors: Tensor, node: OnnxNode) -> Tensor:
    y = functools.reduce(_VARIADIC[node.op], broadcastable(*tensors))
    return y / len(tensors) if node.op == "Mean" else y


@converts("BitShift")
def _shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    return (operator.lshift if direction == "LEFT" else operator.rshift)(*broadcastable(x, y))


@converts("Where")
def _where(condition: Tensor, a: Value, b: Value) -> Tensor:
    def branch(x: Value) -> Tensor:
        is_scalar = isinstance(x, values.Constant) and x.shape == ()
        return (
            torch.scalar_tensor(x.elements[0], dtype=x.dtype) if is_scalar else values.as_tensor(x)
        )

    return torch.where(*broadcastable(condition, branch(a), branch(b)))


@converts("Clip")
def _clip(x: Tensor, min: Operand = None, max: Operand = None) -> Tensor:
    if torch.is_tensor(min) or torch.is_tensor(max):
        x = x if min is None else x.clamp_min(min.reshape(()) if torch.is_tensor(min) else min)
        return x if max is None else x.clamp_max(max.reshape(()) if torch.is_tensor(max) else max)
    return x if min is None and max is None else x.clamp(min, max)


@converts("IsInf")
def _is_infinite(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative == detect_positive:
        return x.isinf() if detect_positive else torch.zeros_like(x, dtype=torch.bool)
    return x == (math.inf if detect_positive else -math.inf)


@converts("Cast")
def _cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "") -> Value:
    return _converted(x, dtype_of(to))


@converts("CastLike")
def _cast_like(x: Value, like: Value, saturate: int = 1, round_mode: str = "") -> Value:
    return _converted(x, like.dtype)


def _converted(x: Value, dtype: torch.dtype) -> Value:
    if x.dtype != dtype and dtype not in COMPUTABLE:
        raise NotImplementedError(f"PyTorch only stores {dtype}")
    return x if x.dtype == dtype else values.as_tensor(x).to(dtype)


@converts("Gelu")
def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return functional.gelu(x, approximate=approximate)


@converts("Swish")
def _swish(x: Tensor, alpha: float = 1.0) -> Tensor:
    return functional.silu(x) if alpha == 1 else x * torch.sigmoid(x * alpha)


@converts("LeakyRelu")
def _leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return functional.leaky_relu(x, alpha)


@converts("PRelu")
def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    x, slope = broadcastable(x, slope)
    return torch.where(x < 0, x * slope, x)


@converts("Elu")
def _elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return functional.elu(x, alpha)


@converts("Selu")
def _selu(
    x: Tensor, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tensor:
    return torch.ops.aten.elu(x, alpha, gamma)


@converts("HardSigmoid")
def _hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5:
        return functional.hardsigmoid(x)
    return (x * alpha + beta).clamp(0, 1)


@converts("Dropout")
def _dropout(
    x: Value, ratio: Value = None, training: Number = False, *, seed: int = 0, node: OnnxNode
) -> Value:
    if training:
        raise NotImplementedError("it is in training mode")
    return (x, torch.ones(x.shape, dtype=torch.bool)) if any(node.outputs[1:]) else x


# Random numbers come from PyTorch's generator, as in a traced model, whatever the node's seed.


@converts("RandomNormal", "RandomNormalLike")
def _normal(
    like: Value = None, *, mean: float = 0.0, scale: float = 1.0,
    shape: Any = None, dtype: int = 0, seed: float = 0.0,
) -> Tensor:  # fmt: skip
    noise = _random(torch.randn, like, shape, dtype)
    return noise if (mean, scale) == (0, 1) else noise * scale + mean


@converts("RandomUniform", "RandomUniformLike")
def _uniform(
    like: Value = None, *, low: float = 0.0, high: float = 1.0,
    shape: Any = None, dtype: int = 0, seed: float = 0.0,
) -> Tensor:  # fmt: skip
    noise = _random(torch.rand, like, shape, dtype)
    return noise if (low, high) == (0, 1) else noise * (high - low) + low


def _random(draw: Callable[..., Any], like: Value, shape: Any, dtype: int) -> Tensor:
    own = torch.float32 if like is None else like.dtype
    return draw(
        tuple(shape if like is None else like.shape), dtype=dtype_of(dtype) if dtype else own
    )


@converts("Bernoulli")
def _bernoulli(p: Tensor, dtype: int = 0, seed: float = 0.0) -> Tensor:
    return torch.bernoulli(p).to(dtype_of(dtype) if dtype else p.dtype)
