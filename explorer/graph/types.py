"""Types of values. A dimension is an int, or a sympy expression over symbolic sizes."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

Dim = Any  # int | sympy.Expr
Sizes = Mapping[Any, int]  # the value of each symbol in one run

_SHORT_NAMES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}


class EdgeLabel(str):
    """The pseudo-type of a control-flow edge: the label of the branch that is taken."""


def dtype_label(dtype: torch.dtype) -> str:
    """Returns PyTorch's and NumPy's spelling, such as "float32"."""
    return str(dtype).removeprefix("torch.")


def dtype_name(dtype: torch.dtype) -> str:
    """Returns the short spelling, such as "f32"."""
    return _SHORT_NAMES.get(dtype) or dtype_label(dtype)


def is_symbolic(thing: object) -> bool:
    return hasattr(thing, "free_symbols")


def resolve(thing: Any, sizes: Sizes) -> Any:
    """Evaluates a symbolic expression at these sizes. Anything else is returned unchanged."""
    if not is_symbolic(thing):
        return thing
    if thing.is_Symbol:
        return sizes[thing]
    return _evaluated(thing, tuple([(s, sizes[s]) for s in thing.free_symbols]))


@functools.lru_cache(maxsize=4096)
def _evaluated(expression: Any, sizes: tuple[tuple[Any, int], ...]) -> Any:
    """Is cached since each call of a program asks the same of every layer."""
    import sympy

    value = expression.xreplace({symbol: sympy.Integer(size) for symbol, size in sizes})
    if isinstance(value, sympy.logic.boolalg.BooleanAtom | bool):
        return bool(value)
    return int(value) if value.is_Integer else float(value)


class TensorType(NamedTuple):
    shape: tuple[Dim, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorType:
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def numel(self) -> Dim:
        return math.prod(self.shape)

    @property
    def is_static(self) -> bool:
        return all(isinstance(dim, int) for dim in self.shape)

    def resolved(self, sizes: Sizes) -> TensorType:
        return TensorType(tuple(resolve(dim, sizes) for dim in self.shape), self.dtype)

    def admits(self, tensor: torch.Tensor, sizes: dict[Any, int]) -> bool:
        """Whether the tensor has this type. Symbols not yet in `sizes` are bound from its shape."""
        if (tensor.dtype, tensor.dim()) != (self.dtype, len(self.shape)):
            return False
        formulas, fits = [], True
        for dim, size in zip(self.shape, tensor.shape, strict=True):
            if not is_symbolic(dim):
                fits &= dim == size
            elif dim.is_Symbol:
                fits &= sizes.setdefault(dim, size) == size
            else:
                formulas.append((dim, size))
        return fits and all(
            not dim.free_symbols <= sizes.keys() or resolve(dim, sizes) == size
            for dim, size in formulas
        )

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}[{', '.join(map(str, self.shape))}]"
