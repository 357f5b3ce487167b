"""Ops in a canonical form, so that different spellings of one computation compare equal."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from explorer.graph import Dim, Op, Value, exact, map_leaves
from explorer.lowering.passes.rewriter import RESHAPES, arguments, aten, permutation
from explorer.recording.shapes import schemas
from explorer.recording.torch_private import OpOverload

_COMMUTATIVE = {
    *("aten.add", "aten.mul", "aten.eq", "aten.ne", "aten.logaddexp"),
    *("aten.maximum", "aten.minimum", "aten.fmax", "aten.fmin"),
    *(f"aten.{kind}_{name}" for kind in ("logical", "bitwise") for name in ("and", "or", "xor")),
}
_DIMS = ("dim", "dims", "dim1", "dim2")
_ADAPTERS = (aten.expand.default, aten._to_copy.default)
_WITH_BIAS = {aten.addmm.default: aten.mm.default, aten.baddbmm.default: aten.bmm.default}


class Term(NamedTuple):
    """How one value is computed."""

    op: Op
    name: str  # without the overload
    arguments: dict[str, Any]  # with defaults filled in, and dimensions counted from the first
    result: int  # which of the op's results the value is

    def operand_orders(self) -> Iterator[list[Any]]:
        yield (given := list(self.arguments.values()))
        if self.name in _COMMUTATIVE and self.arguments.get("alpha", 1) == 1:
            yield [given[1], given[0], *given[2:]]

    def layout(self, value: Value) -> Any:
        """Returns what the op's meaning depends on in an operand's or a result's shape. For an
        elementwise op, that is only how it broadcasts, so reshapes around it make no difference."""
        if not schemas.is_pointwise(self.op.target):
            return value.type
        whole = self.op.results[0].type.shape
        own = (1,) * (len(whole) - len(value.type.shape)) + value.type.shape
        runs: list[tuple[bool, Dim]] = []
        for is_repeated, size in ((n == 1, m) for n, m in zip(own, whole, strict=True) if m != 1):
            merged = runs.pop()[1] if runs and runs[-1][0] == is_repeated else 1
            runs.append((is_repeated, merged * size))
        return runs, value.type.dtype


class Terms:
    """Reads a graph as terms. It sees `addmm` as a matmul and an addition, since PyTorch records
    a linear layer in either way."""

    def __init__(self, producer: Callable[[Value], Op | None]) -> None:
        self._producer = producer
        self._terms: dict[tuple[Op, Value], Term] = {}
        self.inner: dict[Value, Op] = {}  # the matmuls inside `addmm`s, which no graph holds

    def producer(self, value: Value) -> Op | None:
        return self.inner.get(value) or self._producer(value)

    def of(self, value: Value) -> Term | None:
        if (op := self.producer(value)) is None:
            return None
        if (op, value) not in self._terms:
            whole = self._split(op)
            self._terms[op, value] = Term(whole, *_canonical(whole), op.results.index(value))
        return self._terms[op, value]

    def chain(self, value: Value, skips: Callable[[Op], bool]) -> list[Value]:
        """Returns the value, and those before it as long as their ops are skipped."""
        found = [value]
        while (op := self.producer(found[-1])) and skips(op):
            found.append(op.args[0])
        return found

    def _split(self, op: Op) -> Op:
        if op.target not in _WITH_BIAS or any(x != 1 for x in op.kwargs.values()):
            return op
        (bias, *factors), product = op.args, Value(op.results[0].type)
        target = _WITH_BIAS[op.target]
        name = str(target).removesuffix(".default")
        matmul = replace(op, name=name, target=target, args=tuple(factors), kwargs={})
        self.inner[product] = replace(matmul, results=(product,))
        return replace(op, name="aten.add", target=aten.add.Tensor, args=(product, bias), kwargs={})


def keeps_elements(op: Op) -> bool:
    """Returns whether the op gives its operand's elements, in their order."""
    if op.target in _ADAPTERS:
        return op.args[0].type == op.results[0].type
    return op.target in RESHAPES


def is_adapter(op: Op) -> bool:
    """Returns whether it is one of the ops that PyTorch records only for some shapes and dtypes."""
    return op.target in RESHAPES or op.target in _ADAPTERS


def are_equal(a: Any, b: Any) -> bool:
    """Compares constants. 2 equals 2.0, and `1 / math.sqrt(d)` equals `d ** -0.5`."""
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(are_equal, a, b))
    if {type(a), type(b)} <= {int, float} and float in (type(a), type(b)):
        is_close = math.isclose(a, b, rel_tol=1e-15) and math.copysign(1, a) == math.copysign(1, b)
        return is_close or (math.isnan(a) and math.isnan(b))
    return bool(exact(a) == exact(b))


def _canonical(op: Op) -> tuple[str, dict[str, Any]]:
    if not isinstance(op.target, OpOverload):
        return op.name, {f"argument {n}": x for n, x in enumerate(op.args)} | dict(op.kwargs)
    if (order := permutation(op)) is not None:
        return "aten.permute", {"self": op.args[0], "dims": order}
    name, given = ".".join(op.name.split(".")[:2]), arguments(op)
    if is_adapter(op):  # the result's type says the rest
        return name.replace("_unsafe_", ""), {"self": op.args[0]}
    rank = max(len(x.type.shape) for x in (*op.operands[:1], *op.results[:1]))
    for key in given.keys() & _DIMS:
        given[key] = map_leaves(lambda d: d + rank if type(d) is int and d < 0 else d, given[key])
    if given.get("stride") == () and "kernel_size" in given:
        given["stride"] = given["kernel_size"]
    if op.target is aten.slice.Tensor:  # the result's size says where it ends
        del given["end"]
        given["start"] = given["start"] or 0
    return name, given
