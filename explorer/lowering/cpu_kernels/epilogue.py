"""Elementwise ops that a kernel applies to each tile of its result before it stores the tile."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from explorer.graph import TensorType, exact, map_leaves
from explorer.lowering.cpu_kernels.code import Code, Memory, Size, Vector
from explorer.lowering.cpu_kernels.kernel import CpuKernel, RegisterTile

aten: Any = torch.ops.aten


def _over_logistic(numerator: Vector | float, x: Vector) -> Vector:
    return x.code.vector(numerator) / ((x * -1).apply("math.exp") + 1)


def _gelu(x: Vector, approximate: str = "none") -> Vector:
    if approximate == "none":
        return x * 0.5 * ((x * math.sqrt(0.5)).apply("math.erf") + 1)
    return _over_logistic(x, (x + x * x * x * 0.044715) * (2 * math.sqrt(2 / math.pi)))


def _clamp(x: Vector, low: float | None = None, high: float | None = None) -> Vector:
    x = x if low is None else x.at_least(low)
    return x if high is None else x.at_most(high)


# Each is called as its op was, with vectors for tensors.
FORMULAS: dict[Any, Callable[..., Vector]] = {
    aten.add.Tensor: operator.add,
    aten.sub.Tensor: operator.sub,
    aten.mul.Tensor: operator.mul,
    aten.div.Tensor: operator.truediv,
    aten.relu.default: lambda x: x.at_least(0),
    aten.leaky_relu.default: lambda x, slope=0.01: x.unless("olt", 0, x * slope),
    aten.hardtanh.default: lambda x, low=-1, high=1: _clamp(x, low, high),
    aten.clamp.default: _clamp,
    aten.hardsigmoid.default: lambda x: _clamp(x + 3, 0, 6) / 6,
    aten.hardswish.default: lambda x: x * _clamp(x + 3, 0, 6) / 6,
    aten.sigmoid.default: lambda x: _over_logistic(1, x),
    aten.silu.default: lambda x: _over_logistic(x, x),
    aten.tanh.default: lambda x: x.apply("math.tanh"),
    aten.gelu.default: _gelu,
}


@dataclass(frozen=True)
class Earlier:
    """The kernel's own sum is number 0, and the first step's result is 1."""

    number: int


@dataclass(frozen=True)
class Extra:
    """A further operand of the kernel: one row, or as many elements as the result has."""

    number: int
    is_row: bool


@dataclass(frozen=True)
class EpilogueStep:
    target: Any
    args: tuple[Any, ...] = field(compare=False)  # Earlier, Extra, or constants
    kwargs: tuple[tuple[str, Any], ...] = ()
    # Equal kernels share their code, and Python takes 0.0 for -0.0.
    _exact_args: tuple[Any, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_exact_args", map_leaves(exact, self.args))


@dataclass(frozen=True, kw_only=True)
class FusibleKernel(CpuKernel):
    """Its result has rows of so many `columns`, in any shape. Its last operands are the extras."""

    tile: RegisterTile
    columns: int
    epilogue: tuple[EpilogueStep, ...] = ()

    @property
    def lanes(self) -> int:
        return self.tile.lanes

    def epilogue_flops(self, result: TensorType) -> Any:
        return len(self.epilogue) * result.numel

    def in_eager(self, sums: Any, extras: Sequence[Any]) -> Any:
        rows = [x.reshape(-1, self.columns) for x in extras]
        return self._after(sums.reshape(-1, self.columns), lambda x: rows[x.number], lambda x: x)

    def finish(
        self, sums: Memory, result: Memory, extras: Sequence[Memory], rows: tuple[Size, Size],
        columns: tuple[Size, Size], is_ragged: bool,
    ) -> None:  # fmt: skip
        """Stores a tile of `sums`, at the first of the `rows` and `columns`, and so many of each.
        It goes through the stack and a loop, so that the epilogue's code is there only once."""
        code: Code = result.code
        width = self.tile.places
        with code.loop("row", rows[1]) as row, code.loop("lane", width, step=code.lanes) as lane:
            mask = code.first_lanes(columns[1] - lane) if is_ragged else None
            column = columns[0] + lane
            at = (rows[0] + row) * self.columns + column

            def read(extra: Extra) -> Vector:
                return extras[extra.number].load(column if extra.is_row else at, mask)

            value = self._after(sums.load(row * width + lane), read, FORMULAS.__getitem__)
            result.store(at, value, mask)

    def _after(self, sums: Any, read: Callable[[Extra], Any], function: Callable[..., Any]) -> Any:
        values = [sums]
        for step in self.epilogue:
            given = (
                values[x.number] if type(x) is Earlier else read(x) if type(x) is Extra else x
                for x in step.args
            )
            values.append(function(step.target)(*given, **dict(step.kwargs)))
        return values[-1]
