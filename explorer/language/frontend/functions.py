"""The language's functions on numbers and tiles, and those that tell a thread where it is."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from explorer.errors import InvalidValueError
from explorer.language import ir
from explorer.language.frontend import intervals, tiles
from explorer.language.frontend.builder import Refusal, builder
from explorer.language.frontend.tiles import Tile, elementwise, select, value_of
from explorer.language.ir import BOOL, F32, F64, INT, KernelValue

_INTS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_HALVES = (torch.float16, torch.bfloat16)


def widened(dtype: Any) -> torch.dtype:
    """Returns the dtype in which a kernel computes with elements of this one."""
    if dtype not in (*ir.DTYPES, *_INTS, *_HALVES):
        raise Refusal(
            f"kernels have no dtype {dtype!r}. Use one of PyTorch's bools, signed ints, uint8 or "
            "floats, such as torch.float32"
        )
    return INT if dtype in _INTS else F32 if dtype in _HALVES else dtype


def bounds_of_dtype(dtype: torch.dtype) -> ir.Bounds:
    return (torch.iinfo(dtype).min, torch.iinfo(dtype).max) if dtype in _INTS else ir.ANY_INT


# Threads


def _axis(axis: Any) -> int:
    if not builder().grid:
        raise Refusal("the grid cannot depend on a thread or a workgroup")
    if operator.index(axis) not in range(3):
        raise Refusal(f"the axis is 0, 1 or 2, not {axis}")
    return axis


def _id(name: str, axis: int, count: Any) -> Any:
    result = KernelValue(INT, bounds=(0, builtins.max(tiles.bounds_of(count)[1] - 1, 0)))
    return tiles.wrap(tiles.define(name, (), result, axis=axis).value)


def workgroup_count(axis: int = 0) -> Any:
    """Returns the number of workgroups along an axis of the grid."""
    return builder().grid[_axis(axis)]


def thread_count(axis: int = 0) -> int:
    """Returns the number of threads along an axis of a workgroup. It is a compile-time value."""
    return builder().workgroup[_axis(axis)]


def workgroup_id(axis: int = 0) -> Any:
    """Returns this workgroup's position along an axis of the grid."""
    return _id("workgroup_id", axis, workgroup_count(axis))


def thread_id(axis: int = 0) -> Any:
    """Returns this thread's position along an axis of its workgroup."""
    return _id("thread_id", axis, thread_count(axis))


def barrier() -> None:
    """Waits until all threads of the workgroup are here, and makes their writes visible."""
    builder().emit("barrier")


def ceil_div(a: Any, b: Any) -> Any:
    """Returns `a / b` rounded up, for a positive `b`: how many tiles of size `b` cover `a`."""
    return (a + (b - 1)) // b


# Making tiles


def full(shape: Any, value: Any, dtype: torch.dtype | None = None) -> Any:
    """Returns a tile with this value in every element."""
    value = Tile(value_of(value)) if dtype is None else cast(value, dtype)
    return tiles.broadcast(value, tiles.checked_shape(shape))


def zeros(*shape: Any, dtype: torch.dtype | None = None) -> Any:
    """Returns a tile of zeros, by default of floats. It takes sizes, or one tuple of them."""
    if shape and isinstance(shape[-1], torch.dtype):
        shape, dtype = shape[:-1], shape[-1]
    return full(shape[0] if len(shape) == 1 else shape, 0.0, dtype)


def arange(*bounds: int) -> Tile:
    """Returns the numbers of `range(*bounds)` as a tile."""
    numbers = range(*bounds)
    tiles.checked_shape(len(numbers))
    return Tile(ir.constant(list(numbers), INT))


def stack(parts: Sequence[Any], axis: int = 0) -> Any:
    """Joins numbers or tiles of one shape along a new axis."""
    return tiles.shuffle(list(parts), lambda *each: numpy.stack(each, axis))


def cat(parts: Sequence[Any], axis: int = 0) -> Any:
    """Joins tiles along an axis that they have."""
    return tiles.shuffle(list(parts), lambda *each: numpy.concatenate(each, axis))


# Conversions


def cast(x: Any, dtype: torch.dtype) -> Any:
    """Converts as `Tensor.to` does. A float beyond an int's range saturates, and NaN gives 0."""
    wide, x = widened(dtype), x if isinstance(x, Tile) else _exactly(x)
    if wide == BOOL:
        return tiles.truth(x)
    if wide != INT:
        x = Tile(value_of(x, wide))
        if dtype not in _HALVES:
            return x
        return tiles.define("round_to", [x.value], KernelValue(F32, x.shape), dtype=dtype)
    low, high = bounds = bounds_of_dtype(dtype)
    if not x.dtype.is_floating_point:
        x = Tile(value_of(x, INT))
        fits = intervals.is_within(x.value.bounds, bounds)
        return x if fits else ((x - low) & (high - low)) + low
    is_too_large = x >= float(high + 1)
    inside = select(is_too_large | (x != x), 0.0, select(x < low, low, x))
    whole = tiles.define("cast", [inside.value], KernelValue(INT, x.shape, bounds))
    return select(is_too_large, high, whole)


def _exactly(number: Any) -> Tile:
    return Tile(value_of(number, F64 if isinstance(number, float) else None))


def rounded_to_int(how: str, x: Tile) -> Any:
    """Does what `int`, `round`, `math.floor` and `math.ceil` do. `how` is "" for `int`."""
    if not x.dtype.is_floating_point:
        return cast(x, INT)
    if x.ratio and how in ("floor", "ceil"):
        return x.ratio[0] // x.ratio[1] if how == "floor" else -(-x.ratio[0] // x.ratio[1])
    message = "cannot convert NaN, infinity or a float beyond 2**63 to an int"
    tiles.check(abs(x) < 2.0**63, InvalidValueError, message)
    return cast(elementwise(how, x) if how else x, INT)


# Elementwise functions


def maximum(a: Any, b: Any) -> Any:
    """Returns the larger, elementwise. A NaN in either gives NaN, as in PyTorch."""
    if not tiles.common_dtype(a, b).is_floating_point:
        return elementwise("max", a, b)
    return select(b != b, b, select(b > a, b, a))


def minimum(a: Any, b: Any) -> Any:
    """Returns the smaller, elementwise. A NaN in either gives NaN, as in PyTorch."""
    if not tiles.common_dtype(a, b).is_floating_point:
        return elementwise("min", a, b)
    return select(b != b, b, select(b < a, b, a))


def _float_function(name: str) -> Any:
    def function(x: Any) -> Any:
        return tiles.float_function(name, x)

    function.__name__, function.__doc__ = name, f"Returns `{name}` of each element, as a float."
    return function


exp, log, sqrt, tanh, erf, floor, ceil = map(
    _float_function, ("exp", "log", "sqrt", "tanh", "erf", "floor", "ceil")
)


def _within_one_period(x: Any) -> Any:
    """Subtracts multiples of 2 pi in three exact parts. IREE's one step loses digits."""
    x = tiles.as_float(x)
    turns = elementwise("roundeven", x * (0.5 / math.pi))
    first, second = 6.28125, 0.0019350051879882812
    return x - turns * first - turns * second - turns * (2 * math.pi - first - second)


def sin(x: Any) -> Any:
    return tiles.float_function("sin", _within_one_period(x))


def cos(x: Any) -> Any:
    return tiles.float_function("cos", _within_one_period(x))


def tan(x: Any) -> Any:
    return sin(x) / cos(x)


def exp2(x: Any) -> Any:
    return exp(x * math.log(2))


def log2(x: Any) -> Any:
    return log(x) * (1 / math.log(2))


def log1p(x: Any) -> Any:
    """Returns `log(1 + x)`, accurately for small x."""
    near = 1 + tiles.as_float(x)
    series = x * (1 - x * (1 / 2 - x * (1 / 3 - x * (1 / 4 - x * (1 / 5 - x / 6)))))
    return select(abs(x) < 0.1, series, log(near))


def expm1(x: Any) -> Any:
    """Returns `exp(x) - 1`, accurately for small x."""
    series = x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5))))
    return select(abs(x) < 0.1, series, exp(x) - 1)


def rsqrt(x: Any) -> Any:
    return 1 / sqrt(x)


def sigmoid(x: Any) -> Any:
    return 1 / (1 + exp(-x))


def isnan(x: Any) -> Any:
    return x != x


def isinf(x: Any) -> Any:
    return abs(x) == math.inf


def add_dot_products(sums: Tile, factors: Tile, weights: Tile) -> Tile:
    """Adds to each sum the dot product of the factors and its own run of the weights, with one
    instruction for each register. Only our GEMM uses it, for a target's `dot_dtypes`.

    It takes two factors that were loaded from bf16, or four from uint8 with weights from int8.
    """
    dtype = torch.int8 if sums.dtype == INT else torch.bfloat16
    bounds = bounds_of_dtype(torch.int32) if sums.dtype == INT else ir.ANY_INT
    result = KernelValue(sums.dtype, sums.shape, bounds)
    return tiles.define("dot", [sums.value, factors.value, weights.value], result, dtype=dtype)


# Reductions of a tile, over one axis or over all


def sum(x: Any, axis: int | None = None, keepdim: bool = False) -> Any:
    return tiles.reduce(operator.add, x + 0 if tiles.dtype_of(x) == BOOL else x, axis, keepdim)


def prod(x: Any, axis: int | None = None, keepdim: bool = False) -> Any:
    return tiles.reduce(operator.mul, x + 0 if tiles.dtype_of(x) == BOOL else x, axis, keepdim)


def max(x: Any, axis: int | None = None, keepdim: bool = False) -> Any:
    return tiles.reduce(maximum, _tile_for("max", x), axis, keepdim)


def min(x: Any, axis: int | None = None, keepdim: bool = False) -> Any:
    return tiles.reduce(minimum, _tile_for("min", x), axis, keepdim)


def any(x: Any, axis: int | None = None, keepdim: bool = False) -> Any:
    return tiles.reduce(operator.or_, tiles.truth(x), axis, keepdim)


def all(x: Any, axis: int | None = None, keepdim: bool = False) -> Any:
    return tiles.reduce(operator.and_, tiles.truth(x), axis, keepdim)


def _tile_for(name: str, x: Any) -> Any:
    if not tiles.shape_of(x):
        raise Refusal(f"kl.{name} reduces a tile. For two values, use kl.{name}imum(a, b)")
    return x
