"""A large convolution or matrix product whose weights change from call to call.

    result[image, row, place] = sum of weights[image % groups, row, channel, i, j]
                                     * data[image, channel, place + down(i) + across[j]]

A tile of rows by places stays in registers for the whole sum. Weights are broadcast one at a time,
so they are read as they lie and need no packing, in training either.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from explorer.graph import Op
from explorer.lowering.cpu_kernels.code import steps_over
from explorer.lowering.cpu_kernels.kernel import KernelText, RegisterTile, print_launch
from explorer.lowering.operands import Operands

_CACHED_FLOATS = 48 * 1024  # of data that a workgroup goes through for each tile of rows
_WORKGROUPS = 32  # enough to share out evenly, where there is that much work
_LEAST_WORK = 200_000  # multiply-adds that are worth a workgroup


@dataclass(frozen=True)
class TiledProduct:
    """The target of a lowered op on `weights` and `data`.

    With several `panels`, each image's data and result are that many alike, which share weights.
    """

    kind: str  # "convolution" or "matmul", for the kernel's name
    images: int
    groups: int
    rows: int
    channels: int
    plane: int  # elements in each channel of the data
    places: int  # computed in each row of the result
    stride: int  # elements in each row of the result; those past `places` are left unwritten
    tile: RegisterTile
    flops: int  # of the op that it stands for, without the padding
    panels: int = 1
    height: int = 1  # of the filter
    down: str = "0"  # an affine expression in i
    across: tuple[int, ...] = (0,)

    name = "explorer.tiled_product"

    @property
    def symbol(self) -> str:
        digest = hashlib.sha256(repr(self).encode()).hexdigest()[:4]
        return f"tiled_{self.kind}_{self.rows}x{self.panels * self.places}x{self.depth}_{digest}"

    @property
    def depth(self) -> int:
        return self.channels * self.height * len(self.across)

    def print_call(self, op: Op, operands: Operands) -> list[str]:
        return print_launch(self.symbol, op, operands)

    def executable(self, op: Op) -> KernelText:
        return KernelText(self.symbol, _text_of(self))


@functools.lru_cache(maxsize=256)
def _text_of(product: TiledProduct) -> str:
    return _Kernel(product).text()


class _Kernel:
    """A workgroup takes a block of row tiles and a block of strips. A strip is one tile's places
    in one panel. The last tile each way overlaps the one before, and writes the same values."""

    def __init__(self, product: TiledProduct) -> None:
        self.product, tile = product, product.tile
        self.row_tiles = steps_over(product.rows, tile.rows)
        self.strips_in_panel = steps_over(product.places, tile.places)
        self.strips = product.panels * self.strips_in_panel
        strip_blocks = steps_over(self.strips * product.channels * tile.places, _CACHED_FLOATS)
        wanted = min(_WORKGROUPS, product.flops // 2 // _LEAST_WORK)
        row_blocks = min(self.row_tiles, max(1, wanted // (product.images * strip_blocks)))
        self.blocks = min(strip_blocks, self.strips), row_blocks
        slabs = product.images * product.panels
        self.memory = {
            "weights": f"memref<{product.groups * product.rows * product.depth}xf32>",
            "data": f"memref<{slabs * product.channels * product.plane}xf32>",
            "result": f"memref<{slabs * product.rows * product.stride}xf32>",
        }
        self.vector = f"vector<{tile.lanes}xf32>"
        self.cells = list(itertools.product(range(tile.rows), range(tile.vectors)))

    def text(self) -> str:
        p = self.product
        bindings = ", ".join(f"%{name}_binding: !stream.binding" for name in self.memory)
        body = "\n".join(f"      {line}" for line in self._body())
        # What the cost model reads, and all that another device needs to do the same work.
        attributes = (
            f"explorer.matmul_flops = {p.flops}, explorer.product = {{groups = {p.groups}, "
            f"channels = {p.channels}, plane = {p.plane}, height = {p.height}, "
            f"down = affine_map<(i) -> ({p.down})>, across = {list(p.across)}}}"
        )
        return f"""\
stream.executable private @{p.symbol} {{
  stream.executable.export public @{p.symbol} workgroups() -> (index, index, index) {{
    %row_blocks = arith.constant {self.blocks[1]} : index
    %strip_blocks = arith.constant {self.blocks[0]} : index
    %images = arith.constant {p.images} : index
    stream.return %row_blocks, %strip_blocks, %images : index, index, index
  }}
  builtin.module {{
    func.func @{p.symbol}({bindings}) attributes {{{attributes}}} {{
{body}
      return
    }}
  }}
}}"""

    def _body(self) -> Iterator[str]:
        p, tile = self.product, self.product.tile
        yield "%c0 = arith.constant 0 : index"
        yield "%c1 = arith.constant 1 : index"
        yield f"%channels = arith.constant {p.channels} : index"
        yield f"%height = arith.constant {p.height} : index"
        yield f"%zeros = arith.constant dense<0.0> : {self.vector}"
        for name, type in self.memory.items():
            binding = f"%{name}_binding[%c0] : !stream.binding"
            yield f"%{name} = stream.binding.subspan {binding} -> {type}"
        for axis, name in enumerate(("row_block", "strip_block", "image")):
            yield f"%{name} = stream.dispatch.workgroup.id[{axis}] : index"
        for name, count, blocks in (
            ("strip", self.strips, self.blocks[0]),
            ("row", self.row_tiles, self.blocks[1]),
        ):
            yield index_of(f"{name}_start", f"(b * {count}) floordiv {blocks}", b=f"{name}_block")
            yield index_of(
                f"{name}_end", f"(b * {count} + {count}) floordiv {blocks}", b=f"{name}_block"
            )
        yield "scf.for %row_tile = %row_start to %row_end step %c1 {"
        yield "  " + index_of("row", f"t * {tile.rows}, {p.rows - tile.rows}", t="row_tile")
        yield "  scf.for %strip = %strip_start to %strip_end step %c1 {"
        yield from (f"    {line}" for line in self._tile())
        yield "  }"
        yield "}"

    def _tile(self) -> Iterator[str]:
        p, tile, strips = self.product, self.product.tile, self.strips_in_panel
        yield index_of("slab", f"i * {p.panels} + s floordiv {strips}", i="image", s="strip")
        yield index_of(
            "place", f"(s mod {strips}) * {tile.places}, {p.places - tile.places}", s="strip"
        )
        first_weight = f"((i mod {p.groups}) * {p.rows} + r) * {p.depth}"
        yield index_of("first_weight", first_weight, i="image", r="row")
        yield index_of("first_datum", f"s * {p.channels * p.plane} + p", s="slab", p="place")
        count, types = len(self.cells), ", ".join([self.vector] * len(self.cells))
        zeros = ", ".join(f"%so_far{n} = %zeros" for n in range(count))
        so_far = ", ".join(f"%sum{r}_{v}_0 = %so_far{n}" for n, (r, v) in enumerate(self.cells))
        loop = "%c0 to %{} step %c1 iter_args({}) -> ({}) {{"
        yield f"%sums:{count} = scf.for %channel = {loop.format('channels', zeros, types)}"
        yield f"  %more:{count} = scf.for %i = {loop.format('height', so_far, types)}"
        yield from (f"    {line}" for line in self._filter_row())
        sums = ", ".join(f"%sum{r}_{v}_{len(p.across)}" for r, v in self.cells)
        yield f"    scf.yield {sums} : {types}"
        yield "  }"
        yield f"  scf.yield {', '.join(f'%more#{n}' for n in range(count))} : {types}"
        yield "}"
        for n, (r, v) in enumerate(self.cells):
            at = f"(s * {p.rows} + r + {r}) * {p.stride} + p + {v * tile.lanes}"
            yield index_of(f"to{n}", at, s="slab", r="row", p="place")
            types = f"{self.memory['result']}, {self.vector}"
            yield f"vector.store %sums#{n}, %result[%to{n}] : {types}"

    def _filter_row(self) -> Iterator[str]:
        p, tile, vector = self.product, self.product.tile, self.vector
        here = {"c": "channel", "i": "i"}
        yield index_of("datum", f"f + c * {p.plane} + {p.down}", f="first_datum", **here)
        yield index_of(
            "weight", f"f + (c * {p.height} + i) * {len(p.across)}", f="first_weight", **here
        )
        for j, across in enumerate(p.across):
            for v in range(tile.vectors):
                x = f"x{v}_{j}"
                yield index_of(f"{x}_at", f"d + {across + v * tile.lanes}", d="datum")
                yield f"%{x} = vector.load %data[%{x}_at] : {self.memory['data']}, {vector}"
            for r in range(tile.rows):
                w = f"w{r}_{j}"
                yield index_of(f"{w}_at", f"w + {r * p.depth + j}", w="weight")
                yield f"%{w} = memref.load %weights[%{w}_at] : {self.memory['weights']}"
                yield f"%{w}_all = vector.broadcast %{w} : f32 to {vector}"
                for v in range(tile.vectors):
                    sum = f"%sum{r}_{v}_"
                    yield f"{sum}{j + 1} = vector.fma %{w}_all, %x{v}_{j}, {sum}{j} : {vector}"


def index_of(name: str, expression: str, **values: str) -> str:
    """Defines an index as an affine expression of others, or as the least of several."""
    op = "affine.min" if "," in expression else "affine.apply"
    ids = ", ".join(f"%{id}" for id in values.values())
    return f"%{name} = {op} affine_map<({', '.join(values)}) -> ({expression})>({ids})"
