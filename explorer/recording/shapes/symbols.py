"""Symbolic sizes, and the conditions on them that a recording relies on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import sympy

from explorer.graph import Condition, Source, is_symbolic, resolve
from explorer.recording import torch_private


class Symbols(torch_private.ShapeEnv):
    """A ShapeEnv that evaluates each guard at the example sizes, and records it as a condition.

    PyTorch's own solver assumes that a symbolic size is at least 2, which would let a branch
    on `size == 1` pass unnoticed. This one assumes nothing.
    """

    def __init__(self, locate: Callable[[], Source]) -> None:
        super().__init__()
        self.examples: dict[sympy.Symbol, int] = {}
        self.conditions: dict[Any, Condition] = {}
        self.inside_torch = False
        self._locate = locate
        self._answers: dict[Any, tuple[Any, Any, bool]] = {}

    def new_size(self, example: int) -> sympy.Symbol:
        symbol = sympy.Symbol(f"s{len(self.examples)}", integer=True, nonnegative=True)
        self.declare(symbol, example)
        return symbol

    def declare(self, symbol: sympy.Symbol, example: int) -> None:
        self.examples[symbol] = example
        torch_private.declare_size(self, symbol, example)

    def to_torch(self, thing: Any) -> Any:
        if not is_symbolic(thing):
            return thing
        return torch_private.symbolic_number(self, thing, resolve(thing, self.examples))

    @contextlib.contextmanager
    def asked_by_torch(self) -> Iterator[None]:
        """Marks the guards inside as coming from PyTorch's own code, not from the model's."""
        self.inside_torch, was = True, self.inside_torch
        try:
            yield
        finally:
            self.inside_torch = was

    def require(self, relation: Any) -> None:
        if relation is not sympy.true and relation not in self.conditions:
            self.conditions[relation] = Condition(relation, self._locate())

    def evaluate_expr(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
        if orig_expr not in self._answers:  # PyTorch asks the same few things again and again
            self._answers[orig_expr] = self._answer(orig_expr)
        answer, relation, is_about_tiny_sizes = self._answers[orig_expr]
        if not (self.inside_torch and is_about_tiny_sizes):
            self.require(relation)
        return answer

    def _answer(self, question: Any) -> tuple[Any, Any, bool]:
        answer = sympy.sympify(resolve(question, self.examples))
        if answer is sympy.true or answer is sympy.false:
            relation = question if answer else sympy.Not(question)
        else:
            relation = sympy.Eq(question, answer)
        return answer, relation, self._only_rules_out_tiny_sizes(relation)

    def _only_rules_out_tiny_sizes(self, relation: Any) -> bool:
        """Whether the relation only excludes sizes 0 and 1. PyTorch tests for those to choose
        strides or a fast path, and the general path is right for them too."""
        if isinstance(relation, sympy.And | sympy.Or):
            combine = all if isinstance(relation, sympy.And) else any
            return combine(self._only_rules_out_tiny_sizes(part) for part in relation.args)
        if isinstance(relation, sympy.Ne) and {0, 1} & set(relation.args):
            return True
        parts, sizes = list(sympy.preorder_traversal(relation)), list(self.examples)
        sizes += [x for x in parts if type(x).__name__ == "TruncToInt"]  # resized dimensions
        in_strides = [x for x in parts if type(x).__name__ == "Max" and 1 in x.args]
        extremes = list[Any]()  # of sizes, which are at least 2 if those are; sympy misses that
        for part in (x for x in reversed(parts) if type(x).__name__ in ("Max", "Min")):
            if all(x in sizes or x in extremes or (x.is_Integer and x >= 2) for x in part.args):
                extremes.append(part)
        return _holds_from_two(relation, sizes) or any(
            more and _holds_from_two(relation, sizes + more)
            for more in (in_strides, extremes and in_strides + extremes)
        )


def _holds_from_two(relation: Any, sizes: list[Any]) -> bool:
    shifted = relation.xreplace({s: sympy.Dummy(integer=True, nonnegative=True) + 2 for s in sizes})
    if shifted.is_Relational:
        shifted = shifted.func(sympy.expand(shifted.lhs - shifted.rhs), 0)
    return shifted is sympy.true


def fixed_symbol(condition: Condition) -> sympy.Symbol | None:
    """Returns the symbol that the condition fixes to one value, or None."""
    relation = condition.holds
    if isinstance(relation, sympy.Eq) and len(relation.free_symbols) == 1:
        (symbol,) = relation.free_symbols
        if (relation.lhs - relation.rhs).is_polynomial(symbol):
            return symbol
    return None


def equal_symbols(conditions: Iterable[Condition], among: Container[Any]) -> dict[Any, Any]:
    """Maps each symbol that the conditions equate with an earlier one to the earliest."""
    merged: dict[Any, Any] = {}
    for relation in (x.holds for x in conditions if isinstance(x.holds, sympy.Eq)):
        difference = (relation.lhs - relation.rhs).xreplace(merged)
        pair = sorted(difference.free_symbols, key=lambda x: (len(x.name), x.name))
        is_pair = len(pair) == 2 and all(x in among for x in pair)
        if is_pair and difference in (pair[0] - pair[1], pair[1] - pair[0]):
            merged = {x: y.xreplace({pair[1]: pair[0]}) for x, y in merged.items()}
            merged[pair[1]] = pair[0]
    return merged
