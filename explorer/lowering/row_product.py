"""Our own CPU kernel for a few rows times a large matrix, as when a model makes one token.

Its time is that of reading the matrix, so it reads that once, in the order in which it lies, and
widens narrow elements in registers.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from explorer.graph import Op
from explorer.lowering import syntax
from explorer.lowering.operands import Operands
from explorer.lowering.tiled_product import index_of, print_launch, steps_over
from explorer.target import Registers

WIDENINGS = {torch.float32: "", torch.bfloat16: "arith.extf", torch.int8: "arith.sitofp"}
_STREAMS = 8  # rows of the matrix that are read side by side
_WORKGROUPS = 32


@dataclass(frozen=True)
class RowProduct:
    """The target of a lowered op on `x`, [rows, depth], and a matrix."""

    rows: int
    depth: int
    columns: int
    is_transposed: bool  # the matrix lies as [columns, depth], as a Linear's weight does
    dtype: torch.dtype  # of the matrix
    registers: Registers

    name = "explorer.row_product"

    @property
    def is_possible(self) -> bool:
        lanes = self.registers.lanes
        return self.depth % lanes == 0 if self.is_transposed else self.columns >= lanes

    @property
    def symbol(self) -> str:
        layout = f"{syntax.signless(self.dtype)}{'_transposed' * self.is_transposed}"
        return f"tiled_rows_{self.rows}x{self.columns}x{self.depth}_{layout}"

    def print_call(self, op: Op, operands: Operands) -> list[str]:
        return print_launch(self.symbol, op, operands)

    @property
    def definition(self) -> str:
        return _text_of(self)


@functools.lru_cache(maxsize=256)
def _text_of(product: RowProduct) -> str:
    return _RowKernel(product).text()


class _RowKernel:
    """Each accumulator is a vector of columns or, if the matrix is transposed, of the partial sums
    of one column. The last tile overlaps the one before, and writes the same values."""

    def __init__(self, product: RowProduct) -> None:
        self.product, (number, lanes) = product, product.registers
        self.each = 1 if product.is_transposed else lanes  # columns in an accumulator
        most = min(_STREAMS if product.is_transposed else number, number * 3 // 4 // product.rows)
        width = min(most, product.columns // self.each)
        self.cells = list(itertools.product(range(product.rows), range(width)))
        self.tile = width * self.each
        self.tiles = steps_over(product.columns, self.tile)
        self.blocks = min(self.tiles, _WORKGROUPS)
        self.vector = f"vector<{lanes}xf32>"
        self.memory = {
            "x": f"memref<{product.rows * product.depth}xf32>",
            "matrix": f"memref<{product.depth * product.columns}x{syntax.signless(product.dtype)}>",
            "result": f"memref<{product.rows * product.columns}xf32>",
        }

    def text(self) -> str:
        p = self.product
        bindings = ", ".join(f"%{name}_binding: !stream.binding" for name in self.memory)
        body = "\n".join(f"      {line}" for line in self._body())
        attributes = (
            f"explorer.matmul_flops = {2 * p.rows * p.depth * p.columns}, "
            f"explorer.product = {{transposed = {str(p.is_transposed).lower()}}}"
        )
        return f"""\
stream.executable private @{p.symbol} {{
  stream.executable.export public @{p.symbol} workgroups() -> (index, index, index) {{
    %blocks = arith.constant {self.blocks} : index
    %one = arith.constant 1 : index
    stream.return %blocks, %one, %one : index, index, index
  }}
  builtin.module {{
    func.func @{p.symbol}({bindings}) attributes {{{attributes}}} {{
{body}
      return
    }}
  }}
}}"""

    def _body(self) -> Iterator[str]:
        p, count = self.product, len(self.cells)
        yield "%c0 = arith.constant 0 : index"
        yield "%c1 = arith.constant 1 : index"
        yield f"%depth = arith.constant {p.depth} : index"
        yield f"%step = arith.constant {p.registers.lanes if p.is_transposed else 1} : index"
        yield f"%zeros = arith.constant dense<0.0> : {self.vector}"
        for name, type in self.memory.items():
            binding = f"%{name}_binding[%c0] : !stream.binding"
            yield f"%{name} = stream.binding.subspan {binding} -> {type}"
        yield "%block = stream.dispatch.workgroup.id[0] : index"
        yield index_of("start", f"(b * {self.tiles}) floordiv {self.blocks}", b="block")
        yield index_of("end", f"((b + 1) * {self.tiles}) floordiv {self.blocks}", b="block")
        yield "scf.for %tile = %start to %end step %c1 {"
        yield "  " + index_of("column", f"t * {self.tile}, {p.columns - self.tile}", t="tile")
        zeros = ", ".join(f"%so_far{r}_{v} = %zeros" for r, v in self.cells)
        types = ", ".join([self.vector] * count)
        loop = f"scf.for %k = %c0 to %depth step %step iter_args({zeros}) -> ({types})"
        yield f"  %sums:{count} = {loop} {{"
        yield from (f"    {line}" for line in self._turn())
        yield f"    scf.yield {', '.join(f'%sum{r}_{v}' for r, v in self.cells)} : {types}"
        yield "  }"
        yield from (f"  {line}" for line in self._stores())
        yield "}"

    def _turn(self) -> Iterator[str]:
        p, vector, memory = self.product, self.vector, self.memory
        for r in range(p.rows):
            yield index_of(f"x{r}_at", f"k + {r * p.depth}", k="k")
            if p.is_transposed:
                yield f"%x{r} = vector.load %x[%x{r}_at] : {memory['x']}, {vector}"
            else:
                yield f"%x{r}_one = memref.load %x[%x{r}_at] : {memory['x']}"
                yield f"%x{r} = vector.broadcast %x{r}_one : f32 to {vector}"
        for v in range(self.tile // self.each):
            at = (
                f"(c + {v}) * {p.depth} + k"
                if p.is_transposed
                else f"k * {p.columns} + c + {v * self.each}"
            )
            yield index_of(f"m{v}_at", at, c="column", k="k")
            yield from self._load(f"m{v}")
            for r in range(p.rows):
                yield f"%sum{r}_{v} = vector.fma %x{r}, %m{v}, %so_far{r}_{v} : {vector}"

    def _load(self, name: str) -> Sequence[str]:
        p = self.product
        stored = f"vector<{p.registers.lanes}x{syntax.signless(p.dtype)}>"
        load = f"vector.load %matrix[%{name}_at] : {self.memory['matrix']}, {stored}"
        if not (widening := WIDENINGS[p.dtype]):
            return [f"%{name} = {load}"]
        widened = f"{widening} %{name}_narrow : {stored} to {self.vector}"
        return [f"%{name}_narrow = {load}", f"%{name} = {widened}"]

    def _stores(self) -> Iterator[str]:
        p, result = self.product, self.memory["result"]
        for n, (r, v) in enumerate(self.cells):
            yield index_of(f"to{n}", f"c + {r * p.columns + v * self.each}", c="column")
            if p.is_transposed:
                yield f"%total{n} = vector.reduction <add>, %sums#{n} : {self.vector} into f32"
                yield f"memref.store %total{n}, %result[%to{n}] : {result}"
            else:
                yield f"vector.store %sums#{n}, %result[%to{n}] : {result}, {self.vector}"
