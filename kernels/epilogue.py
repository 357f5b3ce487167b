"""Elementwise ops that a kernel applies to each tile of its result, before it stores the tile.

An epilogue is a tuple of steps, and `extras` holds the further tensors that they read. A bias and
a ReLU are:

    Step(ADD, (Operand("step", 0), Operand("row", 0))), Step(RELU, (Operand("step", 1),))
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch.nn import functional

from explorer import language as kl
from explorer.kernels.parallel import is_gpu


class Formula(NamedTuple):
    in_eager: Callable[..., Any]
    on_tiles: Callable[..., Any]


class Operand(NamedTuple):
    """Step 0 is the kernel's own result. The other kinds are extras: one row that serves every
    row of the result, or a whole tensor of the result's size."""

    kind: Literal["step", "row", "whole"]
    number: int


class Step(NamedTuple):
    formula: Formula
    args: tuple[Any, ...]  # operands and constants


def _clamp(x: Any, low: float | None = None, high: float | None = None) -> Any:
    x = x if low is None else kl.where(x < low, low, x)
    return x if high is None else kl.where(x > high, high, x)


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "none":
        return x * 0.5 * (kl.erf(x * math.sqrt(0.5)) + 1)
    return x / (1 + kl.exp((x + x * x * x * 0.044715) * (-2 * math.sqrt(2 / math.pi))))


ADD, SUB = Formula(torch.add, operator.add), Formula(torch.sub, operator.sub)
MUL, DIV = Formula(torch.mul, operator.mul), Formula(torch.div, operator.truediv)
NEG, POW = Formula(torch.neg, operator.neg), Formula(torch.pow, operator.pow)
CLAMP, RELU = Formula(torch.clamp, _clamp), Formula(torch.relu, lambda x: _clamp(x, 0))
HARDTANH = Formula(functional.hardtanh, lambda x, low=-1, high=1: _clamp(x, low, high))
HARDSIGMOID = Formula(functional.hardsigmoid, lambda x: _clamp(x + 3, 0, 6) / 6)
HARDSWISH = Formula(functional.hardswish, lambda x: x * _clamp(x + 3, 0, 6) / 6)
LEAKY_RELU = Formula(functional.leaky_relu, lambda x, slope=0.01: kl.where(x < 0, x * slope, x))
SIGMOID, TANH = Formula(torch.sigmoid, kl.sigmoid), Formula(torch.tanh, kl.tanh)
SILU = Formula(functional.silu, lambda x: x / (1 + kl.exp(-x)))
GELU = Formula(lambda x, approximate="none": functional.gelu(x, approximate=approximate), _gelu)
ELU = Formula(functional.elu, lambda x, alpha=1: kl.where(x > 0, x, kl.expm1(x) * alpha))
SOFTPLUS = Formula(functional.softplus, lambda x: kl.where(x > 20, x, kl.log1p(kl.exp(x))))
MISH = Formula(functional.mish, lambda x: x * kl.tanh(SOFTPLUS.on_tiles(x)))
THRESHOLD_BACKWARD = Formula(
    torch.ops.aten.threshold_backward, lambda dy, x, bound: kl.where(x <= bound, 0.0, dy)
)


def _applied(epilogue: Sequence[Step], first: Any, read: Callable[..., Any], form: str) -> Any:
    values = [first]

    def value_of(x: Any) -> Any:
        if not isinstance(x, Operand):
            return x
        return values[x.number] if x.kind == "step" else read(x)

    for formula, args in epilogue:
        values.append(getattr(formula, form)(*[value_of(x) for x in args]))
    return values[-1]


def in_eager(y: torch.Tensor, extras: Sequence[torch.Tensor], epilogue: Sequence[Step]) -> Any:
    """Applies an epilogue in PyTorch, for a kernel's reference."""

    def read(x: Operand) -> torch.Tensor:
        return extras[x.number].reshape(y.shape[-1:] if x.kind == "row" else y.shape)

    return _applied(epilogue, y, read, "in_eager")


def indexable(tile: Any) -> Callable[..., Any]:
    """Returns a function that gives a row of a tile, for a loop whose body is compiled only once.

    A CPU goes through the stack. On a GPU that is slow, so there it picks among registers.
    """
    if is_gpu() or len(tile) == 1:
        return lambda n: functools.reduce(
            lambda x, r: kl.where(n == r, tile[r], x), range(len(tile)), tile[0]
        )
    stack = kl.local(tile.shape, tile.dtype)
    kl.store(stack, (0, 0), tile)
    return lambda n: kl.load(stack, (n, 0), tile.shape[1])


class Output(NamedTuple):
    """A kernel's result as [rows, groups, columns], and the epilogue that comes before a store."""

    tensor: kl.Tensor
    extras: Sequence[kl.Tensor]
    epilogue: Sequence[Step]

    def store_row(self, row: Any, column: Any, values: Any, group: Any = 0) -> None:
        """Stores a 1-d tile, whose column is a multiple of its length. It stops at the edge."""
        shape, width = self.tensor.shape, len(values)
        for each in (self.tensor, *self.extras):
            kl.assume_aligned(each, width, shape[2])

        def read(x: Operand) -> Any:
            if x.kind == "row":
                return kl.load(self.extras[x.number].view(shape[1:]), (group, column), width)
            return kl.load(self.extras[x.number].view(shape), (row, group, column), width)

        values = _applied(self.epilogue, values, read, "on_tiles")
        kl.store(self.tensor, (row, group, column), values)

    def store(self, first: Any, end: Any, column: Any, tile: Any, group: Any = 0) -> None:
        """Stores the rows of a 2-d tile, from the row `first` up to `end` at most."""
        if not is_gpu() and len(tile) > 1:
            rows = indexable(tile)
            for r in range(min(end - first, len(tile))):
                self.store_row(first + r, column, rows(r), group)
            return
        # A loop that rotates the tile keeps it in registers, and compiles a quarter of the stores.
        size, end = kl.ceil_div(len(tile), 4), min(end, first + len(tile))
        for top in range(first, end, size):
            for r, values in enumerate(tile[:size]):
                if r == 0 or top + r < end:
                    self.store_row(top + r, column, values, group)
            tile = kl.stack([*list(tile)[size:], *list(tile)[:size]])
