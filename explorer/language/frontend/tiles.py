"""Run-time values, and Python's operators on them.

Arithmetic on Python numbers stays in Python, so one source serves fixed and dynamic sizes.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
import torch

from explorer.errors import InvalidValueError
from explorer.language import ir
from explorer.language.frontend import intervals
from explorer.language.frontend.builder import NeedsConstant, Refusal, builder
from explorer.language.ir import BOOL, F32, F64, INT, CheckFailure, KernelValue

MAX_TILE = 4096  # elements

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "shl": 0, "shr": 0}  # as the second operand
_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor", *ir.COMPARISONS)},
    **{"and": operator.and_, "or": operator.or_, "min": min, "max": max},
}


def dtype_of(x: Any) -> torch.dtype:
    if isinstance(x, Tile):
        return x.dtype
    if isinstance(x, bool | numpy.bool_):
        return BOOL
    if isinstance(x, int | numpy.integer):
        return INT
    if isinstance(x, float | numpy.floating):
        return builder().default_float
    hint = getattr(x, "hint_as_operand", "")
    raise Refusal(f"a number or a tile is needed here, and this is a {type(x).__name__}{hint}")


def common_dtype(*operands: Any) -> torch.dtype:
    """Returns the widest dtype. A Python float takes that of a float tile, as in PyTorch."""
    if len(dtypes := set(map(dtype_of, operands))) > 1:
        floats = {x.dtype for x in operands if isinstance(x, Tile) and x.dtype.is_floating_point}
        return max(floats or dtypes, key=ir.DTYPES.index)
    return dtypes.pop()


def shape_of(x: Any) -> tuple[int, ...]:
    return x.shape if isinstance(x, Tile) else ()


def bounds_of(x: Any) -> ir.Bounds:
    if isinstance(x, Tile):
        return (0, 1) if x.dtype == BOOL else x.value.bounds
    return int(x), int(x)


def checked_shape(shape: Any) -> tuple[int, ...]:
    """Returns a tile's shape, from a size or a sequence of sizes."""
    sizes = tuple(map(operator.index, shape if isinstance(shape, tuple | list) else [shape]))
    if min(sizes, default=1) < 1 or math.prod(sizes) > MAX_TILE:
        raise Refusal(
            f"a tile has from 1 to {MAX_TILE:,} elements, and this one has shape {sizes}. Loop "
            "over smaller tiles"
        )
    return sizes


def common_shape(*operands: Any) -> tuple[int, ...]:
    shapes = set(map(shape_of, operands)) - {()}
    if len(shapes) < 2:
        return shapes.pop() if shapes else ()
    try:
        return checked_shape(numpy.broadcast_shapes(*shapes))
    except ValueError:
        listed = " and ".join(map(str, sorted(shapes)))
        raise Refusal(f"tiles of shapes {listed} cannot be broadcast together") from None


def value_of(x: Any, dtype: torch.dtype | None = None) -> KernelValue:
    """Returns the IR value of a number or a tile, converted to a dtype that can hold it."""
    own = dtype_of(x)
    dtype = dtype or own
    if not isinstance(x, Tile):
        if dtype == INT and not intervals.is_within(bounds_of(x), ir.ANY_INT):
            raise Refusal(f"{x} does not fit a kernel's 64-bit ints")
        return ir.constant(x, dtype)
    if own == dtype:
        return x.value
    if x.value.constant is not None:
        return ir.constant(x.value.constant, dtype)
    return define("cast", [x.value], KernelValue(dtype, x.shape, bounds_of(x))).value


def define(
    name: str, operands: Sequence[KernelValue], result: KernelValue, **attributes: Any
) -> Tile:
    builder().emit(name, operands, [result], **attributes)
    return Tile(result)


def wrap(value: KernelValue) -> Any:
    """Returns a Python number for a scalar int that is known, and otherwise a tile."""
    is_known = value.dtype == INT and not value.shape and value.bounds[0] == value.bounds[1]
    return value.bounds[0] if is_known else Tile(value)


def elementwise(name: str, *operands: Any) -> Any:
    """Emits one of `ir.ELEMENTWISE`, unless its result is known or is one of its operands."""
    dtype, shape, (a, *_), b = common_dtype(*operands), common_shape(*operands), operands, None
    if name in _FOLDS and not any(isinstance(x, Tile) for x in operands):
        return _FOLDS[name](*operands)
    if dtype == BOOL and name in ("and", "or"):
        for known, other in (operands, operands[::-1]):
            if not isinstance(known, Tile) and (bool(known) == (name == "and") or not shape):
                return other if bool(known) == (name == "and") else known
    elif dtype == BOOL and name != "xor":
        dtype = INT
    bounds = ir.ANY_INT
    if dtype == INT:
        ranges, b = [bounds_of(x) for x in operands], operands[-1]
        if name in ir.COMPARISONS:
            if not shape and (known := intervals.decided(name, *ranges)) is not None:
                return known
        elif (same := _unchanged_operand(name, a, b)) is not None and shape_of(same) == shape:
            return same
        else:
            bounds = intervals.of_result(name, *ranges)
    result = KernelValue(BOOL if name in ir.COMPARISONS else dtype, shape, bounds)
    return wrap(define(name, [value_of(x, dtype) for x in operands], result).value)


def _unchanged_operand(name: str, a: Any, b: Any) -> Any:
    """Returns the int operand that an op would give back as it is, if there is one."""
    if BOOL in (dtype_of(a), dtype_of(b)):
        return None
    first, second = bounds_of(a), bounds_of(b)
    if name in _NEUTRAL and second == (_NEUTRAL[name],) * 2:
        return a
    if name in ("add", "mul") and first == (_NEUTRAL[name],) * 2:
        return b
    if name in ("min", "max") and (order := intervals.decided("le", first, second)) is not None:
        return a if order == (name == "min") else b
    return a if name == "rem" and first[0] >= 0 and first[1] < second[0] else None


def select(condition: Any, a: Any, b: Any) -> Any:
    if not isinstance(condition, Tile) and shape_of(a) == shape_of(b):
        return a if condition else b
    dtype = common_dtype(a, b)
    bounds = intervals.hull(bounds_of(a), bounds_of(b)) if dtype == INT else ir.ANY_INT
    operands = value_of(truth(condition)), value_of(a, dtype), value_of(b, dtype)
    return define("select", operands, KernelValue(dtype, common_shape(condition, a, b), bounds))


def truth(x: Any) -> Any:
    """Returns `x != 0`, elementwise."""
    if not isinstance(x, Tile):
        return bool(x)
    return x if x.dtype == BOOL else x != 0


def assume(x: Any, low: int, high: int) -> Any:
    """Returns an int with tighter bounds, which the caller has made sure of."""
    if not isinstance(x, Tile) or intervals.is_within(x.value.bounds, (low, high)):
        return x
    bounds = max(low, x.value.bounds[0]), min(high, x.value.bounds[1])
    return wrap(define("cast", [x.value], KernelValue(INT, x.shape, bounds)).value)


def check(holds: Any, error: type[Exception], message: str, *details: Any) -> None:
    """Makes the call raise if this line runs and any element of `holds` is false."""
    if holds is not True and builder().is_checked:
        holds = reduce(operator.and_, holds)
        operands = [value_of(holds), *(value_of(x, INT) for x in details)]
        builder().emit("check", operands, fault=CheckFailure(error, message))


def shuffle(parts: Sequence[Any], arrange: Callable[..., Any]) -> Any:
    """Returns the tile that a NumPy function would make by moving the parts' elements."""
    dtype, positions, start = common_dtype(*parts), [], 0
    values = [value_of(x, dtype) for x in parts]
    for value in values:
        positions.append(numpy.arange(start, start := start + value.size).reshape(value.shape))
    indices = numpy.array(arrange(*positions))
    shape = checked_shape(indices.shape)
    if numpy.array_equal(indices, positions[0]):
        return Tile(values[0])
    constants = [x.constant.ravel() for x in values if x.constant is not None]
    if len(constants) == len(values):
        return wrap(ir.constant(numpy.concatenate(constants)[indices], dtype))
    bounds = intervals.hull(*(x.bounds for x in values))
    return define("shuffle", values, KernelValue(dtype, shape, bounds), indices=indices)


def broadcast(x: Any, shape: tuple[int, ...]) -> Any:
    if shape_of(x) == shape:
        return x
    if common_shape(x, Tile(KernelValue(BOOL, shape))) != shape:
        raise Refusal(f"a tile of shape {shape_of(x)} cannot be broadcast to shape {shape}")
    return shuffle([x], lambda own: numpy.broadcast_to(own, shape))


def reduce(combine: Callable[..., Any], x: Any, axis: Any = None, keepdim: bool = False) -> Any:
    """Combines the elements along an axis by halving it, in the same order on every device."""
    if not shape_of(x):
        return x
    if axis is None:
        whole = reduce(combine, reduce(combine, x, 0))
        return broadcast(whole, (1,) * x.ndim) if keepdim else whole
    before = (slice(None),) * numpy.lib.array_utils.normalize_axis_index(axis, x.ndim)
    while (length := x.shape[axis]) > 1:
        half = 1 << (length - 1).bit_length() - 1
        folded = combine(x[*before, : length - half], x[*before, half:])
        rest = [x[*before, length - half : half]] if length < 2 * half else []
        x = shuffle([folded, *rest], lambda *parts: numpy.concatenate(parts, axis))
    return x if keepdim else x[*before, 0]


def as_float(x: Any) -> Tile:
    return Tile(value_of(x, common_dtype(x, 0.0)))


def _add(a: Any, b: Any) -> Any:
    """A product of float tiles that is added becomes a fused multiply-add."""
    for product, other in ((b, a), (a, b)):
        if (
            shape_of(product)
            and product.dtype == common_dtype(a, b)
            and product.dtype in (F32, F64)
        ):
            op = builder().producers.get(product.value)
            if op and op.name == "mul":
                return elementwise("fma", *map(Tile, op.operands), other)
    return elementwise("add", a, b)


def _true_divide(a: Any, b: Any) -> Tile:
    quotient = elementwise("div", Tile(value_of(a, common_dtype(a, b, 0.0))), b)
    if not common_dtype(a, b).is_floating_point:
        quotient.ratio = a, b
    return quotient


def _divmod(a: Any, b: Any) -> tuple[Any, Any]:
    """Python's division, which rounds down, in terms of C's."""
    if common_dtype(a, b).is_floating_point:
        rest = elementwise("rem", a, b)
        rest = select((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)
        return select(b == 0, a / b, elementwise("roundeven", (a - rest) / b)), rest
    a, b = (Tile(value_of(x, INT)) for x in (a, b))
    low, high = bounds_of(b)
    if low <= 0 <= high:
        check(b != 0, InvalidValueError, "integer division by zero")
        b = Tile(value_of(assume(select(b == 0, 1, b), low or 1, high or 1)))
    if low <= -1 <= high:  # the smallest int over -1 would trap
        quotient, rest = _floor_divmod(a, select(b == -1, 1, b))
        return select(b == -1, -a, quotient), rest
    return _floor_divmod(a, b)


def _floor_divmod(a: Tile, b: Tile) -> tuple[Any, Any]:
    quotient, rest = elementwise("div", a, b), elementwise("rem", a, b)
    (low, high), is_natural = bounds_of(b), bounds_of(a)[0] >= 0
    if is_natural and low > 0:
        return quotient, rest
    is_rounded_up = (rest != 0) & ((rest < 0) ^ (b < 0))
    rest = assume(select(is_rounded_up, rest + b, rest), min(low + 1, 0), max(high - 1, 0))
    return quotient - is_rounded_up, rest


def _bitwise(name: str, a: Any, b: Any) -> Any:
    if common_dtype(a, b).is_floating_point:
        raise Refusal("a bitwise operator takes ints or bools, and this has a float")
    if name not in ("shl", "shr"):
        return elementwise(name, a, b)
    check(b >= 0, InvalidValueError, "negative shift count")
    shifted = elementwise(name, a, elementwise("min", elementwise("max", b, 0), 63))
    return select(b > 63, 0, shifted) if name == "shl" and bounds_of(b)[1] > 63 else shifted


def float_function(name: str, x: Any) -> Tile:
    x = as_float(x)
    if x.dtype == F64 and name not in ("sqrt", "floor", "ceil", "roundeven"):
        raise Refusal(f"IREE has no float64 {name}. Convert with kl.cast(x, torch.float32) first")
    return elementwise(name, x)


def _power(base: Any, exponent: Any) -> Any:
    if not isinstance(exponent, Tile) and exponent in range(-64, 65):
        base = as_float(base) if exponent < 0 or isinstance(exponent, float) else base
        result = broadcast(Tile(value_of(1, common_dtype(base, 1))), base.shape)
        for bit in f"{abs(int(exponent)):b}":
            result = result * result * base if bit == "1" else result * result
        return 1 / result if exponent < 0 else result
    if not isinstance(exponent, Tile) and abs(exponent) == 0.5:
        return float_function("sqrt", base) ** (2 * exponent)
    if not common_dtype(base, exponent).is_floating_point:
        if isinstance(base, Tile) or base != 2:
            raise Refusal(
                "a power of ints needs the base 2, or a compile-time exponent of at most 64"
            )
        return 1 << exponent
    dtype = common_dtype(base, exponent)
    x, y = (Tile(value_of(each, dtype)) for each in (base, exponent))
    size = float_function("exp", y * float_function("log", abs(x)))
    size = select((y == 0) | (abs(x) == 1) & (y == y), 1.0, size)
    is_whole = elementwise("floor", y) == y
    is_odd = is_whole & (elementwise("floor", y * 0.5) != y * 0.5)
    signed = select(is_whole | (x == -math.inf), select(is_odd, -size, size), math.nan)
    return select(x < 0, signed, select(x == 1, 1.0, size))


def _matmul(a: Any, b: Any) -> Tile:
    left, right = shape_of(a), shape_of(b)
    if not (0 < len(left) < 3 and 0 < len(right) < 3 and left[-1] == right[0]):
        raise Refusal(f"@ cannot multiply tiles of shapes {left} and {right}")
    if len(right) == 1:
        return reduce(operator.add, a * b, -1)
    return functools.reduce(operator.add, (a[..., k, None] * b[k] for k in range(right[0])))


def _operator(function: Callable[..., Any], *first: Any) -> tuple[Any, Any]:
    """Returns the methods for `tile op other` and for `other op tile`."""
    return (lambda a, b: function(*first, a, b)), (lambda a, b: function(*first, b, a))


class Tile:
    """A value that is known only when the kernel runs: a scalar, or a small array of fixed shape.

    Tiles are immutable. Operators broadcast as PyTorch's do.
    """

    __array_ufunc__ = None  # so that NumPy's scalars defer to our operators

    def __init__(self, value: KernelValue) -> None:
        self.value, self.shape, self.dtype = value, value.shape, value.dtype
        self.ratio: tuple[Any, Any] | None = None  # of ints, which ceil and floor divide exactly

    __add__, __radd__ = _operator(_add)
    __sub__, __rsub__ = _operator(elementwise, "sub")
    __mul__, __rmul__ = _operator(elementwise, "mul")
    __truediv__, __rtruediv__ = _operator(_true_divide)
    __divmod__, __rdivmod__ = _operator(_divmod)
    __floordiv__, __rfloordiv__ = _operator(lambda a, b: _divmod(a, b)[0])
    __mod__, __rmod__ = _operator(lambda a, b: _divmod(a, b)[1])
    __pow__, __rpow__ = _operator(_power)
    __matmul__, __rmatmul__ = _operator(_matmul)
    __and__, __rand__ = _operator(_bitwise, "and")
    __or__, __ror__ = _operator(_bitwise, "or")
    __xor__, __rxor__ = _operator(_bitwise, "xor")
    __lshift__, __rlshift__ = _operator(_bitwise, "shl")
    __rshift__, __rrshift__ = _operator(_bitwise, "shr")
    __lt__, __gt__ = _operator(elementwise, "lt")
    __le__, __ge__ = _operator(elementwise, "le")
    __eq__, __ne__ = _operator(elementwise, "eq")[0], _operator(elementwise, "ne")[0]

    def __neg__(self) -> Any:
        return elementwise("neg", self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return elementwise("abs", self)

    def __invert__(self) -> Any:
        return self ^ (True if self.dtype == BOOL else -1)

    def __getitem__(self, index: Any) -> Any:
        for each in index if isinstance(index, tuple) else [index]:
            if isinstance(each, Tile):
                raise NeedsConstant(
                    "a tile can only be indexed by compile-time values. For an array with run-time "
                    "indices, use kl.local",
                    each.value,
                )
        return shuffle([self], lambda own: own[index])

    def __setitem__(self, index: Any, value: Any) -> None:
        raise Refusal("a tile is immutable. Make a new one with kl.where, or use kl.local")

    def __len__(self) -> int:
        if not self.shape:
            raise Refusal("a scalar has no length, and cannot be iterated over")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[n] for n in range(len(self)))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Any:
        return shuffle([self], numpy.transpose)

    def reshape(self, *shape: Any) -> Any:
        return shuffle([self], lambda own: own.reshape(*shape))

    def _as_constant(self, *_: Any) -> Any:
        raise NeedsConstant(
            "a compile-time value is needed here, and this one is known only when the kernel runs",
            self.value,
        )

    __bool__ = __index__ = __float__ = __hash__ = __format__ = __str__ = _as_constant

    def __repr__(self) -> str:
        return f"<tile of {self.dtype}, shape {self.shape}>"
