"""What our kernels have in common: each is an op's target, and prints as an executable."""

from __future__ import annotations

import abc
import functools
import hashlib
import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from explorer.graph import Dim, Op, TensorType, Value, is_symbolic, leaves, map_leaves
from explorer.lowering import syntax
from explorer.lowering.cpu_kernels.code import Code, Index, Memory, steps_over
from explorer.lowering.operands import Operands
from explorer.lowering.primitives import BuiltinCall
from explorer.target import Registers

NARROW_DTYPES = (torch.bfloat16, torch.float16, torch.int8)  # that a kernel widens as it reads
STATED_FLOPS, STATED_MATMUL_FLOPS = "explorer.flops", "explorer.matmul_flops"
_BUSY_ACCUMULATORS = 10  # fewer leave the multipliers waiting for their own results


class RegisterTile(NamedTuple):
    """The part of a result that stays in registers."""

    rows: int
    vectors: int
    lanes: int

    @property
    def places(self) -> int:
        return self.vectors * self.lanes


def best_tile(
    rows: int, places: int, registers: Registers, most_rows: int = 12, most_vectors: int = 4
) -> RegisterTile:
    """The tile that fits the registers and covers the result in the fewest cycles."""

    def cycles(tile: RegisterTile) -> tuple[float, int]:
        loads = tile.rows + 2 * tile.vectors  # a vector may straddle two cache lines
        each = max(tile.rows * tile.vectors, loads, _BUSY_ACCUMULATORS) + loads / 8
        return steps_over(rows, tile.rows) * steps_over(places, tile.places) * each, loads

    return min(
        (
            RegisterTile(r, v, registers.lanes)
            for v in range(1, max(1, min(most_vectors, places // registers.lanes)) + 1)
            for r in range(1, min(most_rows, rows) + 1)
            if r * v + v + 1 <= registers.number
        ),
        key=cycles,
    )


class KernelText(NamedTuple):
    symbol: str
    text: str


@dataclass(frozen=True)
class CpuKernel(abc.ABC):
    """Its sizes come from the op's arguments, so they may be dynamic. Each method is given those
    arguments, with tensors, memory or types in the place of values."""

    name: ClassVar[str]

    @abc.abstractmethod
    def __call__(self, *args: Any) -> Any:
        """What it computes, in PyTorch. That is also what other devices compile in its place."""

    @abc.abstractmethod
    def write(self, code: Code, result: Memory, *args: Any) -> None: ...

    @abc.abstractmethod
    def flops(self, result: TensorType, *args: Any) -> tuple[Any, Any]:
        """All of them, and those of products, with no padding counted."""

    @property
    @abc.abstractmethod
    def lanes(self) -> int: ...

    def executable(self, op: Op) -> KernelText:
        return _executable(self, _typed(op), op.results[0].type)

    def flops_of(self, op: Op) -> tuple[Any, Any]:
        return self.flops(op.results[0].type, *map_leaves(_type_or_self, op.args))

    def print_call(self, op: Op, operands: Operands) -> list[str]:
        return print_launch(self.executable(op).symbol, op, operands)


def print_launch(symbol: str, op: Op, operands: Operands) -> list[str]:
    call = BuiltinCall(op, operands)
    sizes = [call.index(size) for size in _dynamic_sizes(_typed(op), call.type)]
    ids = ", ".join([*(id for id, _ in call.tensors), *sizes])
    takes = ", ".join([*(call.sized(x.type) for x in op.operands), *["index"] * len(sizes)])
    launch = f"flow.dispatch @{symbol}::@{symbol}({ids}) : ({takes}) -> {call.sized(call.type)}"
    return [operands.from_builtin(call.define(launch), call.type)]


@dataclass(frozen=True)
class _Typed:
    """Stands for a value. Equal for equal types, so that equal ops share one executable."""

    type: TensorType


def _typed(op: Op) -> tuple[Any, ...]:
    return map_leaves(lambda x: _Typed(x.type) if type(x) is Value else x, op.args)


def _type_or_self(leaf: Any) -> Any:
    return getattr(leaf, "type", leaf)


def _dynamic_sizes(args: tuple[Any, ...], result: TensorType) -> list[Dim]:
    sizes = map_leaves(lambda x: x.type.shape if type(x) is _Typed else x, args)
    return list(dict.fromkeys(filter(is_symbolic, leaves((sizes, result.shape)))))


@functools.lru_cache(maxsize=512)
def _executable(kernel: CpuKernel, args: tuple[Any, ...], result: TensorType) -> KernelText:
    code, parameters = Code(kernel.lanes), list[str]()
    sizes = {x: Index(code, f"%size{n}") for n, x in enumerate(_dynamic_sizes(args, result))}

    def bound(leaf: Any, name: str = "") -> Any:
        if type(leaf) is not _Typed:
            return sizes.get(leaf, leaf)
        name = name or f"%operand{len(parameters)}"
        parameters.append(f"{name}_binding: !stream.binding")
        return _bound(code, name, leaf.type, sizes)

    given = map_leaves(bound, args)
    parameters += (f"{size.id}: index" for size in sizes.values())
    kernel.write(code, bound(_Typed(result), "%result"), *given)
    flops = kernel.flops(result, *map_leaves(_type_or_self, args))
    counts = [x if type(x) is int else '"dynamic"' for x in flops]
    attributes = f"{STATED_FLOPS} = {counts[0]}, {STATED_MATMUL_FLOPS} = {counts[1]}"
    body = "\n".join(f"      {line}" for line in code.lines())
    function = f"({', '.join(parameters)}) attributes {{{attributes}}} {{\n{body}"
    shape = "x".join("D" if is_symbolic(size) else str(size) for size in result.shape)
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
    return KernelText(symbol, text)


def _bound(code: Code, name: str, type: TensorType, sizes: dict[Dim, Index]) -> Memory:
    shape: tuple[Any, ...] = tuple(sizes.get(size, size) for size in type.shape)
    length, element = math.prod(shape), syntax.signless(type.dtype)
    is_dynamic = isinstance(length, Index)
    memref = f"memref<{'?' if is_dynamic else length}x{element}>"
    binding = f"{name}_binding[{code.id(0)}] : !stream.binding"
    sized = f"{memref}{{{code.id(length)}}}" if is_dynamic else memref
    code.add(f"{name} = stream.binding.subspan {binding} -> {sized}")
    return Memory(code, name, memref, shape, element)
