"""What our kernels have in common: each is an op's target, and prints as an executable."""

from __future__ import annotations

import abc
import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from explorer.graph import Dim, Op, TensorType, is_symbolic
from explorer.lowering import syntax
from explorer.lowering.cpu_kernels.code import Code, Index, Memory, steps_over
from explorer.lowering.operands import Operands
from explorer.lowering.primitives import BuiltinCall
from explorer.target import Registers

NARROW_DTYPES = (torch.bfloat16, torch.float16, torch.int8)  # that a kernel widens as it reads
STATED_FLOPS, STATED_MATMUL_FLOPS = "explorer.flops", "explorer.matmul_flops"
_BUSY_ACCUMULATORS = 10  # fewer leave the multipliers waiting for their own results


class Tile(NamedTuple):
    """The part of a result that stays in registers."""

    rows: int
    vectors: int
    lanes: int

    @property
    def places(self) -> int:
        return self.vectors * self.lanes


def best_tile(
    rows: int, places: int, registers: Registers, most_rows: int = 12, most_vectors: int = 4
) -> Tile:
    """The tile that fits the registers and covers the result in the fewest cycles."""

    def cycles(tile: Tile) -> tuple[float, int]:
        loads = tile.rows + 2 * tile.vectors  # a vector may straddle two cache lines
        each = max(tile.rows * tile.vectors, loads, _BUSY_ACCUMULATORS) + loads / 8
        return steps_over(rows, tile.rows) * steps_over(places, tile.places) * each, loads

    return min(
        (
            Tile(r, v, registers.lanes)
            for v in range(1, max(1, min(most_vectors, places // registers.lanes)) + 1)
            for r in range(1, min(most_rows, rows) + 1)
            if r * v + v + 1 <= registers.number
        ),
        key=cycles,
    )


class Executable(NamedTuple):
    symbol: str
    text: str


@dataclass(frozen=True)
class CpuKernel(abc.ABC):
    """Its sizes are those of the op's operands, so they may be dynamic."""

    name: ClassVar[str]

    @abc.abstractmethod
    def __call__(self, *tensors: Any) -> Any:
        """What it computes, in PyTorch. That is also what other devices compile in its place."""

    @abc.abstractmethod
    def write(self, code: Code, result: Memory, *operands: Memory) -> None: ...

    @abc.abstractmethod
    def flops(self, result: TensorType, *operands: TensorType) -> tuple[Any, Any]:
        """All of them, and those of products, with no padding counted."""

    @property
    @abc.abstractmethod
    def lanes(self) -> int: ...

    def executable(self, op: Op) -> Executable:
        return _executable(self, tuple(x.type for x in (*op.operands, *op.results)))

    def print_call(self, op: Op, operands: Operands) -> list[str]:
        return print_launch(self.executable(op).symbol, op, operands)


def print_launch(symbol: str, op: Op, operands: Operands) -> list[str]:
    call, types = BuiltinCall(op, operands), [x.type for x in (*op.operands, *op.results)]
    sizes = [call.index(size) for size in _dynamic_sizes(types)]
    ids = ", ".join([*(id for id, _ in call.tensors), *sizes])
    takes = ", ".join([*map(call.sized, types[:-1]), *["index"] * len(sizes)])
    launch = f"flow.dispatch @{symbol}::@{symbol}({ids}) : ({takes}) -> {call.sized(call.type)}"
    return [operands.from_builtin(call.define(launch), call.type)]


def _dynamic_sizes(types: Sequence[TensorType]) -> list[Dim]:
    return list(dict.fromkeys(size for type in types for size in type.shape if is_symbolic(size)))


@functools.lru_cache(maxsize=512)
def _executable(kernel: CpuKernel, types: tuple[TensorType, ...]) -> Executable:
    code = Code(kernel.lanes)
    sizes = {size: Index(code, f"%size{n}") for n, size in enumerate(_dynamic_sizes(types))}
    names = [*(f"%operand{n}" for n in range(len(types) - 1)), "%result"]
    *operands, result = (_bound(code, *each, sizes) for each in zip(names, types, strict=True))
    kernel.write(code, result, *operands)
    parameters = [f"{name}_binding: !stream.binding" for name in names]
    parameters[-1:-1] = (f"{size.id}: index" for size in sizes.values())
    counts = [x if type(x) is int else '"dynamic"' for x in kernel.flops(types[-1], *types[:-1])]
    attributes = f"{STATED_FLOPS} = {counts[0]}, {STATED_MATMUL_FLOPS} = {counts[1]}"
    body = "\n".join(f"      {line}" for line in code.lines())
    function = f"({', '.join(parameters)}) attributes {{{attributes}}} {{\n{body}"
    shape = "x".join("D" if is_symbolic(size) else str(size) for size in types[-1].shape)
    digest = hashlib.sha256(f"{function}{code.workgroups}".encode()).hexdigest()[:8]
    symbol = f"{kernel.name.removeprefix('explorer.')}_{shape}_{digest}"
    text = f"""\
stream.executable private @{symbol} {{
  stream.executable.export public @{symbol} workgroups() -> (index, index, index) {{
    %count = arith.constant {code.workgroups} : index
    %one = arith.constant 1 : index
    stream.return %count, %one, %one : index, index, index
  }}
  builtin.module {{
    func.func @{symbol}{function}
      return
    }}
  }}
}}"""
    return Executable(symbol, text)


def _bound(code: Code, name: str, type: TensorType, sizes: dict[Dim, Index]) -> Memory:
    shape: tuple[Any, ...] = tuple(sizes.get(size, size) for size in type.shape)
    length, element = math.prod(shape), syntax.signless(type.dtype)
    is_dynamic = isinstance(length, Index)
    memref = f"memref<{'?' if is_dynamic else length}x{element}>"
    binding = f"{name}_binding[{code.id(0)}] : !stream.binding"
    sized = f"{memref}{{{code.id(length)}}}" if is_dynamic else memref
    code.add(f"{name} = stream.binding.subspan {binding} -> {sized}")
    return Memory(code, name, memref, shape, element)
