"""Computes `int(size * factor)`, as in a resized image, in the integers that IREE's VM has.

Python rounds the product to f64 first: `int(100 * 1.15)` is 114, but `int(20 * 1.15)` is 23.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_DIGIT = 30  # bits. A digit of the factor times a size fits in an i64.


def size_and_factor(expression: Any) -> tuple[Any, float] | None:
    """Returns the size and the factor if the expression is `int(size * factor)`, or None."""
    if type(expression).__name__ != "TruncToInt":
        return None
    factor, size = expression.args[0].as_coeff_Mul()
    fits = factor > 0 and (float(factor) * 4**_DIGIT).is_integer()
    return (size.args[0], float(factor)) if fits and type(size).__name__ == "ToFloat" else None


def print_product(size: str, factor: float, define: Callable[[str], str]) -> str:
    """Prints `int(size * factor)` on i64 values. `define` prints an op and returns its value."""

    def apply(name: str, *operands: str | int) -> str:
        ids = [x if isinstance(x, str) else define(f"arith.constant {x} : i64") for x in operands]
        return define(f"arith.{name} {', '.join(ids)} : i64")

    whole, fraction = divmod(int(factor * 4**_DIGIT), 4**_DIGIT)
    high, low = divmod(fraction, 2**_DIGIT)
    sign = apply("ori", apply("shrsi", size, 63), 1)
    size = apply("muli", size, sign)

    def truncated(excess: str | int) -> str:
        carry = apply("shrui", apply("addi", apply("muli", size, low), excess), _DIGIT)
        carry = apply("shrui", apply("addi", apply("muli", size, high), carry), _DIGIT)
        return apply("addi", apply("muli", size, whole), carry)

    # Rounding lifts a product to the next integer if it lacks at most half of its own last bit.
    ones = truncated(0)
    for shift in (1, 2, 4, 8, 16):
        ones = apply("ori", ones, apply("shrui", ones, shift))
    half_a_bit = apply("shli", apply("addi", ones, 1), 2 * _DIGIT - 54)
    return apply("muli", truncated(half_a_bit), sign)
