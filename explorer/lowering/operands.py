"""Gives each argument of an op an SSA value: tensors, constants, lists and symbolic sizes."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from explorer.graph import TensorType, Value, is_symbolic
from explorer.graph.names import unique
from explorer.lowering import scaled_sizes, syntax
from explorer.recording.host import Blank

Operand = tuple[str, str]  # an SSA value and its type

INTEGER_ARITHMETIC = {
    "Add": "aten.add.int",
    "Mul": "aten.mul.int",
    "FloorDiv": "aten.floordiv.int",
    "CleanDiv": "aten.floordiv.int",
    "Mod": "aten.remainder.int",
    "PythonMod": "aten.remainder.int",
    "Max": "prim.max.int",
    "Min": "prim.min.int",
}


def is_printable_size(expression: Any) -> bool:
    """Whether the compiler can compute the expression from the sizes of tensors."""
    if expression.is_Symbol or expression.is_Integer:
        return True
    if expression.is_Pow:
        base, exponent = expression.args
        return exponent.is_Integer and exponent > 0 and is_printable_size(base)
    if scaled := scaled_sizes.size_and_factor(expression):
        return is_printable_size(scaled[0])
    known = type(expression).__name__ in INTEGER_ARITHMETIC
    return known and all(map(is_printable_size, expression.args))


class Operands:
    """The lines of a function: its `constants`, each defined once, and then its `body`."""

    def __init__(self, inputs: Sequence[Value], input_ids: Sequence[str]) -> None:
        self.ids = dict(zip(inputs, input_ids, strict=True))
        self.constants: list[str] = []
        self.body: list[str] = []
        self.location = ""
        self._constants: dict[str, str] = {}
        self._defined: dict[str, str] = {}
        self._taken = set(input_ids)
        self._numbers = itertools.count()

    def define(self, operation: str, count: int = 1) -> list[str]:
        ids = self.new_ids(count)
        self.body.append((f"{', '.join(ids)} = " if ids else "") + operation + self.location)
        return ids

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        """Indents the lines added inside, and limits their definitions to the block."""
        start, ids, defined = len(self.body), dict(self.ids), dict(self._defined)
        yield
        self.body[start:] = [f"  {line}" for line in self.body[start:]]
        self.ids, self._defined = ids, defined

    def new_ids(self, count: int) -> list[str]:
        return [f"%{next(self._numbers)}" for _ in range(count)]

    def of(self, argument: Any, formal: str = "") -> Operand:
        """Returns an argument's SSA value and type. `formal` is its type in the op's schema."""
        if type(argument) is Value:
            return self.ids[argument], syntax.torch_type(argument.type)
        if argument is None:
            return self.constant("none", "torch.constant.none"), "!torch.none"
        if type(argument) is tuple:
            return self._list(argument, formal)
        if type(argument) is Blank:
            return self.of(argument.geometry.shape, "List[int]")
        if is_symbolic(argument):
            return self._size(argument)
        if isinstance(argument, bool | int | float):
            return self._number(argument, formal)
        if isinstance(argument, torch.dtype | torch.layout | torch.memory_format):
            return self._number(syntax.ENUM_CODES.get(argument, -1), "")
        spelled = syntax.quoted(str(argument))
        return self.constant("str", f"torch.constant.str {spelled}"), "!torch.str"

    def constant(self, hint: str, operation: str) -> str:
        if operation not in self._constants:
            id = self._constants[operation] = unique(f"%{syntax.identifier(hint)}", self._taken)
            self._taken.add(id)
            self.constants.append(f"{id} = {operation}")
        return self._constants[operation]

    def literal(self, number: Any, dtype: torch.dtype) -> Operand:
        if dtype.is_floating_point:
            spelled = syntax.float_literal(float(number), dtype)
        else:
            spelled = str(bool(number)).lower() if dtype == torch.bool else str(int(number))
        type = syntax.torch_type(TensorType((), dtype))
        dense = f"dense<{spelled}> : tensor<{syntax.ELEMENT_TYPES[dtype]}>"
        return self.constant(f"scalar{number}", f"torch.vtensor.literal({dense}) : {type}"), type

    def to_builtin(self, id: str, type: TensorType) -> str:
        types = f"{syntax.torch_type(type)} -> {syntax.builtin_type(type)}"
        return self.define(f"torch_c.to_builtin_tensor {id} : {types}")[0]

    def from_builtin(self, id: str, type: TensorType) -> str:
        types = f"{syntax.builtin_type(type)} -> {syntax.torch_type(type)}"
        return self.define(f"torch_c.from_builtin_tensor {id} : {types}")[0]

    def _number(self, number: Any, formal: str) -> Operand:
        if "List" in formal:  # a schema such as int[2] lets one number stand for all
            return self._list((number,), formal)
        if "Tensor" in formal:
            widest = {bool: torch.bool, int: torch.int64}.get(type(number), torch.float64)
            return self.literal(number, widest)
        if isinstance(number, float) or "float" in formal or not -(2**63) <= number < 2**63:
            operation = f"torch.constant.float {syntax.float_literal(float(number))}"
            return self.constant(f"float{number}", operation), "!torch.float"
        if isinstance(number, bool) and "number" not in formal:
            spelled = str(number).lower()
            return self.constant(spelled, f"torch.constant.bool {spelled}"), "!torch.bool"
        return self.constant(f"int{number:d}", f"torch.constant.int {number:d}"), "!torch.int"

    def _list(self, items: tuple[Any, ...], formal: str) -> Operand:
        inner = formal.replace("List", "")
        operands = [self.of(item, inner) for item in items]
        if "Tensor" in formal:
            element = "optional<vtensor>" if "Optional[Tensor" in formal else "vtensor"
        else:
            kinds = {type.removeprefix("!torch.") for _, type in operands}
            fallback = next((kind for kind in ("float", "bool") if kind in formal), "int")
            element = "any" if len(kinds) > 1 else kinds.pop() if kinds else fallback
        type = f"!torch.list<{element}>"
        ids, types = ", ".join(id for id, _ in operands), ", ".join(t for _, t in operands)
        operation = f"torch.prim.ListConstruct {ids} : ({types}) -> {type}"
        if all(isinstance(item, int) for item in items):
            return self.constant("_".join(["list", *map(str, items)]), operation), type
        return self._once(operation), type

    def _size(self, expression: Any) -> Operand:
        if expression.is_Integer:
            return self._number(int(expression), "")
        if expression.is_Symbol:
            for value in self.ids:
                if expression in value.type.shape:
                    tensor, type = self.of(value)
                    dim, _ = self.of(value.type.shape.index(expression))
                    size = f"torch.aten.size.int {tensor}, {dim} : {type}, !torch.int -> !torch.int"
                    return self._once(size), "!torch.int"
        if expression.is_Symbol or not is_printable_size(expression):
            type = "!torch.int" if expression.is_integer else "!torch.float"
            spelled = syntax.quoted(f"explorer.size {expression}")
            return self._once(f"torch.operator {spelled}() : () -> {type}"), type
        if scaled := scaled_sizes.size_and_factor(expression):
            size = self._once(f"torch_c.to_i64 {self._size(scaled[0])[0]}")
            product = scaled_sizes.print_product(size, scaled[1], self._once)
            return self._once(f"torch_c.from_i64 {product}"), "!torch.int"
        if expression.is_Pow:
            name, parts = "aten.mul.int", [expression.base] * int(expression.exp)
        else:
            name, parts = INTEGER_ARITHMETIC[expression.func.__name__], expression.args

        def combine(a: str, b: str) -> str:
            return self._once(f"torch.{name} {a}, {b} : !torch.int, !torch.int -> !torch.int")

        return functools.reduce(combine, [self._size(part)[0] for part in parts]), "!torch.int"

    def _once(self, operation: str) -> str:
        if operation not in self._defined:
            (self._defined[operation],) = self.define(operation)
        return self._defined[operation]
