"""Prints loads and stores: vector accesses with masks on a CPU, and guarded scalars elsewhere."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy
import torch

from explorer.language.codegen.text import Register, Text, pieces_of, type_of
from explorer.language.ir import Access, KernelBuffer, KernelOp, KernelValue

# A bfloat16 is converted by its bits, which needs nothing of the target.
STORED_AS = {
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8), "i8"),
    **dict.fromkeys((torch.int16, torch.bfloat16), "i16"),
    **{torch.int32: "i32", torch.int64: "i64"},
    **{torch.float16: "f16", torch.float32: "f32", torch.float64: "f64"},
}


class MemRef(NamedTuple):
    id: str
    type: str

    def at(self, index: Register) -> str:
        return f"{self.id}[{index.id}]"


def widen(text: Text, x: Register, dtype: torch.dtype, element: str) -> Register:
    """Converts from the form in memory to the form in registers."""
    if dtype == torch.bool:
        return text.apply("arith.cmpi ne,", x, text.constant(0, "i8", x.lanes), result="i1")
    if dtype == torch.bfloat16:
        bits = text.convert("extui", x, "i32")
        bits = text.apply("arith.shli", bits, text.constant(16, "i32", x.lanes))
        return text.convert("bitcast", bits, "f32")
    if dtype in (torch.float16, torch.uint8):
        return text.convert("extf" if dtype.is_floating_point else "extui", x, element)
    return text.resized(x, element)


def narrow(text: Text, x: Register, dtype: torch.dtype) -> Register:
    """Converts from the form in registers to the form in memory."""
    if dtype in (torch.bool, torch.float16):
        return text.convert("extui" if dtype == torch.bool else "truncf", x, STORED_AS[dtype])
    if dtype != torch.bfloat16:
        return text.resized(x, STORED_AS[dtype])
    number = functools.partial(text.constant, element="i32", lanes=x.lanes)
    bits = text.convert("bitcast", x, "i32")
    is_odd = text.apply("arith.andi", text.apply("arith.shrui", bits, number(16)), number(1))
    rounded = text.apply("arith.addi", bits, text.apply("arith.addi", is_odd, number(0x7FFF)))
    is_nan = text.apply("arith.cmpf uno,", x, x, result="i1")
    upper = text.select(is_nan, number(0x7FC0), text.apply("arith.shrui", rounded, number(16)))
    return text.convert("trunci", upper, "i16")


class AccessPrinter:
    """Prints one load or store, register by register."""

    def __init__(self, text: Text, memrefs: dict[KernelBuffer, MemRef], op: KernelOp) -> None:
        self.text, self.access, self.op = text, Access.of(op), op
        self.tile = op.results[0] if op.results else self.access.value
        self.dtype = op.attributes["buffer"].dtype
        self.element = STORED_AS[self.dtype]
        self.memrefs = [
            memrefs[op.attributes[x]] for x in ("buffer", "otherwise") if x in op.attributes
        ]
        if self.access.choice and not text.is_gpu:
            self.memrefs = [self._chosen_memref()]
        strides = self.access.strides
        self.is_contiguous = bool(strides) and strides[-1].bounds == (1, 1)

    def load(self) -> list[Register]:
        return [
            self._joined(list(self._runs(x))) for x in pieces_of(self.tile.shape, self.text.lanes)
        ]

    def _joined(self, runs: list[tuple[tuple[int, ...], int]]) -> Register:
        loaded = [self._load(*run) for run in runs]
        return loaded[0] if len(loaded) == 1 else self.text.from_elements(loaded)

    def store(self) -> None:
        text = self.text
        for piece, x in zip(
            pieces_of(self.tile.shape, text.lanes), text.all_of(self.tile), strict=True
        ):
            x = narrow(text, x, self.dtype)
            for lane, (position, lanes) in enumerate(self._runs(piece)):
                self._store(x if lanes > 1 else text.extract(x, lane), position)

    def _runs(self, piece: range) -> Iterator[tuple[tuple[int, ...], int]]:
        """Yields the position and the length of each contiguous part of a register."""
        for index in piece[:1] if self.is_contiguous else piece:
            position = tuple(map(int, numpy.unravel_index(index, self.tile.shape)))
            yield position, len(piece) if self.is_contiguous else 1

    def _load(self, position: tuple[int, ...], lanes: int) -> Register:
        text, element, wide = self.text, self.element, self.text.element_of(self.tile)
        mask, address, fill = (
            self._mask(position, lanes),
            self._address(position),
            self.access.value,
        )
        (memref, *other), type = self.memrefs, type_of(element, lanes)
        is_zero = fill.constant is not None and not any(fill.constant.tobytes())
        if lanes == 1:
            if other:
                x = self._load_either(address, mask)
            else:
                address = text.select(mask, address, text.constant(0, "index")) if mask else address
                load = f"memref.load {memref.at(address)} : {memref.type}"
                x = text.define(load, element, is_pure=False)
        elif mask:
            zeros = text.constant(0, element, lanes)
            operands = f"{memref.at(address)}, {mask.id}, {zeros.id}"
            load = f"vector.maskedload {operands} : {memref.type}, {mask.type}, {type} into {type}"
            x = text.define(load, element, lanes, is_pure=False)
        else:
            load = f"vector.load {memref.at(address)} : {memref.type}, {type}"
            x = text.define(load, element, lanes, is_pure=False)
        x = widen(text, x, self.dtype, wide)
        if mask and not (is_zero and lanes > 1):
            return text.select(mask, x, text.gather([fill], [0] * lanes, wide))
        return x

    def _store(self, x: Register, position: tuple[int, ...]) -> None:
        text, (memref,) = self.text, self.memrefs
        mask, place = self._mask(position, x.lanes), f"{memref.at(self._address(position))}"
        if x.lanes > 1 and mask:
            types = f"{memref.type}, {mask.type}, {x.type}"
            text.add(f"vector.maskedstore {place}, {mask.id}, {x.id} : {types}")
        elif x.lanes > 1:
            text.add(f"vector.store {x.id}, {place} : {memref.type}, {x.type}")
        elif mask:
            text.add(f"scf.if {mask.id} {{")
            text.add(f"  memref.store {x.id}, {place} : {memref.type}")
            text.add("}")
        else:
            text.add(f"memref.store {x.id}, {place} : {memref.type}")

    def _address(self, position: tuple[int, ...]) -> Register:
        text, fixed = self.text, 0
        address = text.scalar(self.access.address, "index")
        for step, stride in zip(position, self.access.strides, strict=True):
            if stride.constant is not None:
                fixed += step * stride.bounds[0]
            elif step:
                factors = text.scalar(stride, "index"), text.constant(step, "index")
                address = text.apply("arith.addi", address, text.apply("arith.muli", *factors))
        return (
            text.apply("arith.addi", address, text.constant(fixed, "index")) if fixed else address
        )

    def _mask(self, position: tuple[int, ...], lanes: int) -> Register | None:
        """Returns which lanes are inside the tensor, or None if all are known to be."""
        text, tests = self.text, []
        for axis, first in enumerate(position):
            low, high = self.access.lows[axis], self.access.highs[axis]
            count = lanes if axis == len(position) - 1 else 1
            for predicate, bound, may_fail in (
                ("sge", low, low.bounds[1] > first),
                ("slt", high, high.bounds[0] < first + count),
            ):
                if may_fail:
                    steps = text.constant(range(first, first + count), "i32", count)
                    limit = text.broadcast(text.scalar(bound, "i32"), count)
                    test = text.apply(f"arith.cmpi {predicate},", steps, limit, result="i1")
                    tests.append(text.broadcast(test, lanes) if count == 1 else test)
        return (
            functools.reduce(functools.partial(text.apply, "arith.andi"), tests) if tests else None
        )

    def _chosen_memref(self) -> MemRef:
        """Selects a pointer, so that the loads need no branch."""
        text, (condition, *offsets) = self.text, self.access.choice
        type, views = f"memref<1x{self.element}, strided<[1], offset: ?>>", []
        for memref, offset in zip(self.memrefs, offsets, strict=True):
            view = f"memref.subview {memref.id}[{text.scalar(offset, 'index').id}] [1] [1]"
            views.append(text.define(f"{view} : {memref.type} to {type}", type))
        return MemRef(text.select(text.scalar(condition), *views).id, type)

    def _load_either(self, address: Register, mask: Register | None) -> Register:
        """Loads from both buffers, since SPIR-V cannot select a pointer."""
        text, zero, loaded = self.text, self.text.constant(0, "index"), []
        condition: KernelValue = self.access.choice[0]
        for n, (memref, offset) in enumerate(
            zip(self.memrefs, self.access.choice[1:], strict=True)
        ):
            at = text.apply("arith.addi", address, text.scalar(offset, "index"))
            at = text.select(mask, at, zero) if mask else at
            at = text.select(text.scalar(condition), *((zero, at) if n else (at, zero)))
            load = f"memref.load {memref.at(at)} : {memref.type}"
            loaded.append(text.define(load, self.element, is_pure=False))
        return text.select(text.scalar(condition), *loaded)
