"""Arithmetic with a real number that depends on a dynamic size, such as `n / (n - 1)`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from explorer.graph import Op, is_symbolic
from explorer.lowering.expansion import CannotLower, has_f64, torch_size
from explorer.lowering.operands import is_printable_size

_OPS = {f"aten.{name}": getattr(torch, name) for name in ("add", "sub", "mul", "div")}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("Pow", "FloatPow"), operator.pow),
}


def as_tensor(op: Op) -> Callable[..., Any] | None:
    """Returns an expansion that computes the op's symbolic float as a tensor, or None. The torch
    dialect would compute it in f32 on the host, or not at all."""
    function, number = _OPS.get(op.name.rpartition(".")[0]), op.args[-1] if op.args else None
    if not function or not is_symbolic(number) or is_printable_size(number) or op.kwargs:
        return None

    def expansion(x: torch.Tensor, _: Any) -> Any:
        return function(x, _computed(number, torch.float64 if has_f64(x) else torch.float32))

    return expansion


def _computed(expression: Any, dtype: torch.dtype) -> Any:
    name = expression.func.__name__
    if expression.is_Number:
        return float(expression)
    if is_printable_size(expression):
        return torch.scalar_tensor(torch_size(expression), dtype=torch.int64).to(dtype)
    parts = [_computed(part, dtype) for part in expression.args]
    if name in ("ToFloat", "OpaqueUnaryFn_sqrt"):
        return parts[0] if name == "ToFloat" else parts[0].sqrt()
    if name not in _FUNCTIONS:
        raise CannotLower("it takes a number that is computed from a dynamic size")
    return functools.reduce(_FUNCTIONS[name], parts)
