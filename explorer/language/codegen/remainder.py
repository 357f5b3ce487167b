"""C's `fmod` for a GPU, whose own remainder is `a - b * trunc(a / b)`, which rounds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from explorer.language.codegen.text import Register, Text


def exact_remainder(text: Text, a: Register, b: Register) -> Register:
    """Prints a long division of two scalars in base 2, in which no subtraction rounds."""
    zero, half, infinity, nan = (
        text.constant(x, a.element) for x in (0.0, 0.5, math.inf, math.nan)
    )

    def holds(relation: str, x: Register, y: Register) -> Register:
        return text.apply(f"arith.cmpf o{relation},", x, y, result="i1")

    def doubled(x: Register) -> Register:
        return text.apply("arith.addf", x, x)

    def subtract(rest: Register, step: Register) -> list[Register]:
        less = text.select(holds("ge", rest, step), text.apply("arith.subf", rest, step), rest)
        return [less, text.apply("arith.mulf", step, half)]

    dividend, divisor = (text.apply("math.absf", x) for x in (a, b))
    is_defined = text.apply(
        "arith.andi", holds("lt", dividend, infinity), holds("gt", divisor, zero)
    )
    dividend, divisor = (
        text.select(is_defined, dividend, zero),
        text.select(is_defined, divisor, half),
    )
    (largest,) = _loop(
        text, [divisor], lambda x: holds("le", doubled(x), dividend), lambda x: [doubled(x)]
    )
    rest, _ = _loop(text, [dividend, largest], lambda rest, _: holds("ge", rest, divisor), subtract)
    signed = text.select(holds("lt", a, zero), text.apply("arith.negf", rest), rest)
    return text.select(is_defined, signed, nan)


def _loop(
    text: Text, start: Sequence[Register], goes_on: Callable[..., Register],
    body: Callable[..., Sequence[Register]],
) -> list[Register]:  # fmt: skip
    results, tested, current = ([x._replace(id=text.new_id()) for x in start] for _ in range(3))
    types = ", ".join(x.type for x in start)

    def ids(registers: Sequence[Register]) -> str:
        return ", ".join(x.id for x in registers)

    pairs = ", ".join(f"{x.id} = {first.id}" for x, first in zip(tested, start, strict=True))
    text.add(f"{ids(results)} = scf.while ({pairs}) : ({types}) -> ({types}) {{")
    with text.scope():
        text.add(f"scf.condition({goes_on(*tested).id}) {ids(tested)} : {types}")
    text.add("} do {")
    text.add(f"^bb0({', '.join(f'{x.id}: {x.type}' for x in current)}):")
    with text.scope():
        text.add(f"scf.yield {ids(body(*current))} : {types}")
    text.add("}")
    return results
