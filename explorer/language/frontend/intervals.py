"""Interval arithmetic on ints, which proves most accesses in bounds and most indices 32-bit."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any

from explorer.language.ir import ANY_INT, Bounds


def _truncating_division(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_MONOTONIC: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "min": min,
    "max": max,
    "shl": operator.lshift,
    "shr": operator.rshift,
}


def hull(*bounds: Bounds) -> Bounds:
    return min(low for low, _ in bounds), max(high for _, high in bounds)


def is_within(inner: Bounds, outer: Bounds) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def of_result(name: str, *operands: Bounds) -> Bounds:
    """Returns the bounds of an elementwise op's int result. One that may wrap has none."""
    found = _exact(name, *operands)
    return found if is_within(found, ANY_INT) else ANY_INT


def _exact(name: str, *operands: Bounds) -> Bounds:
    a, b = operands[0], operands[-1]
    if name in _MONOTONIC or (name == "div" and not b[0] <= 0 <= b[1]):
        function: Any = _MONOTONIC.get(name, _truncating_division)
        corners = [function(*corner) for corner in itertools.product(*operands)]
        return min(corners), max(corners)
    largest = max(-a[0], a[1])
    if name == "div":
        return -largest, largest
    if name == "abs":
        return 0, largest
    if name == "rem":
        most = max(-b[0], b[1]) - 1
        return max(min(a[0], 0), -most), min(max(a[1], 0), most)
    if name == "select":
        return hull(*operands[1:])
    if name == "and" and max(a[0], b[0]) >= 0:
        return 0, min(high for low, high in operands if low >= 0)
    top = 1 << max(x.bit_length() for x in (*a, *b))
    return 0 if min(a[0], b[0]) >= 0 else -top, top - 1


def decided(name: str, a: Bounds, b: Bounds) -> bool | None:
    """Returns the result of a comparison of ints, if their bounds decide it."""
    if name in ("eq", "ne"):
        return name == "ne" if a[1] < b[0] or b[1] < a[0] else None
    holds = operator.lt if name == "lt" else operator.le
    return True if holds(a[1], b[0]) else None if holds(a[0], b[1]) else False
