"""Evaluates the size formulas that a .pt2 file holds as Python text, without `eval`."""

from __future__ import annotations

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from explorer.errors import ExplorerError


def _power(base: Any, exponent: Any) -> Any:
    if any(type(x) is int and abs(x) > most for x, most in ((base, 2**64), (exponent, 64))):
        raise ExplorerError("The exported program has a power that is too large to be a size.")
    return base**exponent


_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Mod: operator.mod},
    **{ast.FloorDiv: operator.floordiv, ast.Div: operator.truediv, ast.USub: operator.neg},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Not: operator.not_, ast.Pow: _power},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.RShift: operator.rshift},
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"Integer": int, "Add": lambda *x: sum(x), "Mul": lambda *x: math.prod(x), "Pow": _power},
    **dict.fromkeys(("min", "Min", "torch.sym_min"), lambda *x: functools.reduce(torch.sym_min, x)),
    **dict.fromkeys(("max", "Max", "torch.sym_max"), lambda *x: functools.reduce(torch.sym_max, x)),
    **dict.fromkeys(("float", "torch.sym_float"), torch.sym_float),
    **dict.fromkeys(("int", "torch.sym_int"), torch.sym_int),
    **dict.fromkeys(("math.sqrt", "torch._sym_sqrt"), torch.sym_sqrt),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **{"math.floor": math.floor, "math.ceil": math.ceil, "math.trunc": math.trunc},
    **{"FloorDiv": operator.floordiv, "abs": abs, "round": round},
}
_LINEAR = {"Symbol", "Integer", "Add", "Mul"}
_QUESTIONS = ("size", "stride", "storage_offset")


def linear_form(formula: str) -> tuple[str, int, int] | None:
    """Returns n, a and b if the formula is a*n + b, as that of a derived dimension is."""
    names = set(re.findall(r"Symbol\('(\w+)'", formula))
    if len(names) != 1 or not set(re.findall(r"(\w+)\(", formula)) <= _LINEAR:
        return None
    (name,) = names
    start, following = (evaluate(formula, {name: n}) for n in (0, 1))
    return (name, following - start, start) if following > start else None


def evaluate(formula: str, variables: Mapping[str, Any]) -> Any:
    """Evaluates a formula. `variables` has the symbols, and `L`: the arguments by name."""
    return _value(variables, ast.parse(formula, mode="eval").body)


def _value(variables: Mapping[str, Any], node: ast.expr) -> Any:
    of = functools.partial(_value, variables)
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name) | ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
            return variables[name]
        case ast.Subscript(container, key):
            return of(container)[of(key)]
        case ast.Attribute(container, field) if not field.startswith("_"):
            parts = of(container)  # a dataclass that is not imported has become a dict
            return parts[field] if isinstance(parts, Mapping) else getattr(parts, field)
        case ast.IfExp(test, then, otherwise):
            return of(then if of(test) else otherwise)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](of(left), of(right))
        case ast.Compare(left, [comparison], [right]) if type(comparison) in _OPERATORS:
            return _OPERATORS[type(comparison)](of(left), of(right))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](of(operand))
        case ast.BoolOp(joint, values):
            return (all if isinstance(joint, ast.And) else any)(map(of, values))
        case ast.Call(ast.Attribute(tensor, question), []) if question in _QUESTIONS:
            return getattr(of(tensor), question)()
        case ast.Call(function, args) if ast.unparse(function) in _FUNCTIONS:
            return _FUNCTIONS[ast.unparse(function)](*map(of, args))
    raise ExplorerError(
        f"The exported program has the formula {ast.unparse(node)!r:.80}, which is not plain "
        "arithmetic. If you trust its file, pass torch.export.load(path) in its place."
    )
