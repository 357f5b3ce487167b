"""The ops that only compute, on arrays whose last axis has an entry for each thread or just one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch

from explorer.language import ir
from explorer.language.ir import KernelOp

Array = numpy.ndarray

_FLOPS = {**dict.fromkeys(("add", "sub", "mul", "div", "rem", *ir.FLOAT_FUNCTIONS), 1), "fma": 2}


def _divide(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return a / b
    quotient = a // b
    return quotient + ((quotient < 0) & (quotient * b != a))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{x: getattr(numpy, x) for x in ("exp", "log", "sqrt", "tanh", "sin", "cos", "floor", "ceil")},
    **{"add": numpy.add, "sub": numpy.subtract, "mul": numpy.multiply, "div": _divide},
    **{"rem": numpy.fmod, "neg": numpy.negative, "abs": numpy.abs, "roundeven": numpy.rint},
    **{"min": numpy.minimum, "max": numpy.maximum, "select": numpy.where},
    **{"and": numpy.bitwise_and, "or": numpy.bitwise_or, "xor": numpy.bitwise_xor},
    **{"shl": numpy.left_shift, "shr": numpy.right_shift},
    **{"lt": numpy.less, "le": numpy.less_equal, "eq": numpy.equal, "ne": numpy.not_equal},
    "fma": lambda a, b, c: a * b + c,
    "erf": lambda x: torch.tensor(x).erf().numpy(),
}


def evaluate(op: KernelOp, operands: Sequence[Array]) -> Array:
    if op.name == "shuffle":
        return _shuffled(op, operands)
    if op.name == "cast":
        return operands[0].astype(ir.NUMPY_DTYPES[op.results[0].dtype], copy=False)
    if op.name == "round_to":
        return narrowed(operands[0], op.attributes["dtype"])
    if op.name == "dot":
        sums, factors, weights = operands
        return sums + (weights.reshape(len(sums), len(factors), -1) * factors).sum(1)
    return _FUNCTIONS[op.name](*operands)


def _shuffled(op: KernelOp, operands: Sequence[Array]) -> Array:
    width = max(x.shape[-1] for x in operands)
    parts = [x.reshape(-1, x.shape[-1]) for x in operands]
    if len(parts) > 1:
        parts = [numpy.concatenate([numpy.broadcast_to(x, (len(x), width)) for x in parts])]
    return parts[0].take(op.attributes["indices"], axis=0)


def narrowed(x: Array, dtype: torch.dtype) -> Array:
    """Rounds or wraps as a store of this dtype does, and keeps the array's own dtype."""
    if dtype in ir.DTYPES:
        return x
    wide = torch.tensor(x)
    return wide.to(dtype).to(wide.dtype).numpy()


def flops_of(op: KernelOp) -> int:
    """Returns the floating-point operations that one thread does for an op."""
    (result,) = op.results
    each = 2 * op.operands[1].size if op.name == "dot" else _FLOPS.get(op.name, 0)
    return each * result.size * result.dtype.is_floating_point


def origin_of(op: KernelOp, operands: Sequence[Array], origins: Sequence[Array | None]) -> Array:
    """Follows uninitialized data through an op.

    An origin identifies the read that gave an element its garbage, and is 0 for a sound element.
    """
    known = [
        numpy.zeros((*x.shape[:-1], 1), "i8") if origin is None else origin
        for x, origin in zip(operands, origins, strict=True)
    ]
    if op.name == "shuffle":
        return _shuffled(op, known)
    if op.name == "dot":
        known[1:] = (x.max(0, keepdims=True) for x in known[1:])
    if op.name == "select":
        return numpy.maximum(known[0], numpy.where(operands[0], known[1], known[2]))
    origin = numpy.max(numpy.broadcast_arrays(*known), axis=0)
    if op.name in ("and", "or") and op.results[0].dtype == ir.BOOL:
        for x, own in zip(operands, known, strict=True):
            origin = numpy.where((own == 0) & (x == (op.name == "or")), 0, origin)
    return origin
