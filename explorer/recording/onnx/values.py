"""Values that are known while a model is recorded: constants, and arithmetic on shapes.

Exporters compute a shape by a chain such as Shape, Gather, Unsqueeze and Concat. Following the
chain here keeps it out of the graph, and gives the Reshape at its end a shape of known sizes.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import sympy
import torch

from explorer.graph import is_symbolic
from explorer.recording import torch_private
from explorer.recording.geometry import plain_number
from explorer.recording.onnx.sizes import number
from explorer.recording.tracing.call import active_tracer

SMALL = 1024  # elements. Ops on larger constants are recorded, and folded when a program loads.
_FUNCTIONS = torch_private.size_functions()


class RunTimeValue(Exception):
    """A converter needs the elements of a tensor that only a call provides."""


class Constant:
    """Holds a real tensor out of the tracer's sight until an op takes it."""

    def __init__(self, tensor: torch.Tensor, is_weight: bool = False) -> None:
        self.tensor, self.is_weight = tensor, is_weight
        with torch_private.plain_eager():
            self.shape, self.dtype, self.size = tuple(tensor.shape), tensor.dtype, tensor.numel()

    @functools.cached_property
    def elements(self) -> list[Any]:
        with torch_private.plain_eager():
            return self.tensor.reshape(-1).tolist()

    @property
    def is_finite(self) -> bool:
        with torch_private.plain_eager():
            return bool(self.tensor.isfinite().all())


@dataclass(frozen=True, eq=False)
class Symbolic:
    """A small tensor whose elements are sympy expressions in the dynamic sizes."""

    elements: list[Any]
    shape: tuple[int, ...]
    dtype: torch.dtype


Known = Constant | Symbolic


def known(elements: Sequence[Any], shape: Sequence[int], dtype: torch.dtype) -> Known:
    exact = [sympy.sympify(plain_number(x)) for x in elements]
    if any(x.free_symbols for x in exact):
        return Symbolic(exact, tuple(shape), dtype)
    kind = float if dtype.is_floating_point else bool if dtype == torch.bool else int
    with torch_private.plain_eager():
        return Constant(torch.tensor(list(map(kind, exact)), dtype=dtype).reshape(shape))


def numbers_in(value: Any) -> list[Any]:
    """Returns a value's elements as Python numbers, or as SymInts for dynamic sizes."""
    if isinstance(value, Constant):
        return list(value.elements)
    if 0 in map(plain_number, getattr(value, "shape", ())):
        return []
    if not isinstance(value, Symbolic) or not all(_is_whole(x) for x in value.elements):
        raise RunTimeValue
    return [_as_size(x) for x in value.elements]


def as_tensor(value: Any) -> Any:
    """Returns what a converter computes with: a tensor, or a list or None as it is."""
    if isinstance(value, Constant):
        return value.tensor
    if not isinstance(value, Symbolic):
        return value
    scalars = [_as_scalar(x, value.dtype) for x in value.elements]
    return (torch.stack(scalars) if scalars[1:] else scalars[0]).reshape(value.shape)


def _is_whole(element: Any) -> bool:
    return not element.is_Relational and bool(element.is_integer)


def _as_size(element: Any) -> Any:
    tracer = active_tracer()
    assert tracer and tracer.symbols
    return tracer.symbols.to_torch(element) if element.free_symbols else int(element)


def _as_scalar(element: Any, dtype: torch.dtype) -> torch.Tensor:
    if element.is_Relational:
        lhs, rhs = (_as_scalar(x, torch.int64) for x in element.args)
        names = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
        return getattr(torch, names[element.rel_op])(lhs, rhs)
    if not element.free_symbols:
        return torch.scalar_tensor(
            bool(element) if dtype == torch.bool else _plain(element), dtype=dtype
        )
    top, bottom = sympy.fraction(sympy.together(element))
    scalar = number(_as_size(top), dtype)
    return scalar if bottom == 1 else scalar / int(bottom)


def _plain(element: Any) -> int | float:
    return int(element) if element.is_Integer else float(element)


class _Undecided(Exception):
    """An op on sizes has no exact form, so it is recorded as an op on tensors."""


def _exact(element: Any) -> Any:
    """Converts to sympy. A float must be a small multiple of 1/64, on which nothing rounds."""
    if isinstance(element, float):
        if not (abs(element) < 2**16 and (element * 64).is_integer()):
            raise _Undecided
        return sympy.Rational(element)
    return sympy.sympify(element)


def _floor(x: Any) -> Any:
    top, bottom = sympy.fraction(sympy.together(x))
    return top if bottom == 1 else _FUNCTIONS["FloorDiv"](top, bottom)


def _ceil(x: Any) -> Any:
    return _floor(x + 1 - 1 / sympy.fraction(sympy.together(x))[1])


def _require_nonnegative(x: Any) -> Any:
    """Rounding towards zero and rounding down differ only below zero, where a size never is."""
    tracer = active_tracer()
    assert tracer and tracer.symbols
    if x.xreplace(tracer.symbols.examples) < 0:
        raise _Undecided
    tracer.symbols.require(sympy.Ge(sympy.fraction(sympy.together(x))[0], 0))
    return x


def _divide(a: Any, b: Any, is_float: bool) -> Any:
    if b.is_zero or (is_float and b.free_symbols):
        raise _Undecided
    if is_float:
        return a / b
    if (
        sympy.fraction(quotient := sympy.together(sympy.cancel(a / b)))[1] == 1
        and a.is_polynomial()
    ):
        return quotient
    return _FUNCTIONS["FloorDiv"](_require_nonnegative(a), _require_nonnegative(b))


def _cast(x: Any, dtype: torch.dtype) -> Any:
    if dtype not in (torch.int64, torch.int32, torch.float32, torch.float64) or not x.is_scalar:
        raise _Undecided
    return x if dtype.is_floating_point or x.is_integer else _floor(_require_nonnegative(x))


def _where(condition: Any, a: Any, b: Any) -> Any:
    if condition.free_symbols:
        raise _Undecided
    return a if condition else b


def _compared(relation: Any) -> Callable[[Any, Any], Any]:
    def compare(a: Any, b: Any) -> Any:
        if not (_is_whole(a) and _is_whole(b)):
            raise _Undecided
        # An Expand looks for -1 in a shape, and no size that the model computes is meant to be it.
        if relation is sympy.Eq and b == -1 and a.free_symbols:
            return relation(_require_nonnegative(a), b) & sympy.false
        return relation(a, b)

    return compare


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Neg": operator.neg},
    **{"Floor": _floor, "Ceil": _ceil, "Where": _where, "Not": sympy.Not},
    **{"Max": _FUNCTIONS["Max"], "Min": _FUNCTIONS["Min"], "Abs": _require_nonnegative},
    "Mod": lambda a, b: _FUNCTIONS["PythonMod"](*map(_require_nonnegative, (a, b))),
}
_COMPARISONS = {
    **{"Equal": sympy.Eq, "Less": sympy.Lt, "LessOrEqual": sympy.Le},
    **{"Greater": sympy.Gt, "GreaterOrEqual": sympy.Ge},
}
# These only move elements: those of their first input, or of all inputs for Concat.
MOVES = ("Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Tile")
MOVES += ("Transpose", "Unsqueeze")  # type: ignore[assignment]


def arithmetic(op: str, inputs: Sequence[Known], to: torch.dtype | None) -> Known | None:
    """Returns an elementwise op's result on sizes, or None if it cannot be followed exactly.
    `to` is the type that a Cast gives."""
    dtype, function = inputs[-1].dtype, _ELEMENTWISE.get(op)
    if op in _COMPARISONS:
        dtype, function = torch.bool, _compared(_COMPARISONS[op])
    elif op == "Div":
        function = functools.partial(_divide, is_float=dtype.is_floating_point)
    elif to and to == inputs[0].dtype:
        return inputs[0]
    elif to and inputs[0].dtype != torch.bool:
        dtype, function, inputs = to, functools.partial(_cast, dtype=to), inputs[:1]
    if function is None or (dtype.is_floating_point and op in ("Max", "Min", "Mod")):
        return None
    try:
        arrays = [numpy.array([*map(_exact, x.elements)], object).reshape(x.shape) for x in inputs]
        arrays = list(numpy.broadcast_arrays(*arrays))
        return known(list(map(function, *(x.flat for x in arrays))), arrays[0].shape, dtype)
    except _Undecided:
        return None


def moved(data: Sequence[Known], move: Callable[..., Sequence[Constant]]) -> list[Known] | None:
    """Applies an op that only moves elements, by running it on their positions in `data`."""
    table: list[Any] = []
    positions = []
    try:
        for each in data:
            start = len(table)
            table += (x if is_symbolic(x) else _exact(x) for x in each.elements)
            positions.append(known(range(start, len(table)), each.shape, torch.int64))
    except _Undecided:
        return None
    return [known([table[n] for n in x.elements], x.shape, data[0].dtype) for x in move(positions)]
