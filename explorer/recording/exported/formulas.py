"""Works out the formulas on sizes that a .pt2 file holds as Python, without running them."""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from explorer.errors import ExplorerError

_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Mod: operator.mod},
    **{ast.FloorDiv: operator.floordiv, ast.Div: operator.truediv, ast.USub: operator.neg},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Not: operator.not_},
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"Integer": int, "Add": lambda *x: sum(x), "Mul": lambda *x: math.prod(x)},
    **{"min": torch.sym_min, "max": torch.sym_max, "abs": abs, "float": torch.sym_float},
    **{"math.floor": math.floor, "math.ceil": math.ceil, "math.trunc": math.trunc},
    **{"torch.sym_float": torch.sym_float, "FloorDiv": operator.floordiv},
}
_QUESTIONS = ("size", "stride", "storage_offset")


def symbol_in(formula: str) -> str | None:
    """Its name, if the formula is just a symbol."""
    match ast.parse(formula, mode="eval").body:
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
            return name
    return None


def evaluate(formula: str, variables: Mapping[str, Any]) -> Any:
    """`variables` has the symbols, and `L`, which holds the arguments by name."""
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
