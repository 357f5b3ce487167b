"""Prints loads and stores: vector accesses with masks on a CPU, and guarded scalars elsewhere."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy
import torch

from explorer.errors import KernelError
from explorer.language.codegen.text import Register, Text, bits_of, pieces_of, type_of
from explorer.language.frontend.specialization import traceback_of
from explorer.language.ir import Access, KernelBuffer, KernelOp, KernelValue
from explorer.target.gpus import LONGS, Gpu

# A bfloat16 is converted by its bits, which needs nothing of the target.
STORED_AS = {
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8), "i8"),
    **dict.fromkeys((torch.int16, torch.bfloat16), "i16"),
    **{torch.int32: "i32", torch.int64: "i64"},
    **{torch.float16: "f16", torch.float32: "f32", torch.float64: "f64"},
}


class Words(NamedTuple):
    """What one wide load or store of a GPU moves: `lanes` integers that hold `held` elements."""

    element: str
    lanes: int
    held: int

    @classmethod
    def of(cls, buffer: KernelBuffer, gpu: Gpu) -> Words | None:
        """A software driver moves a vector one lane at a time, so it gets one 64-bit lane."""
        size, is_scalar = buffer.dtype.itemsize, gpu.is_software and gpu.features >= LONGS
        moved = math.gcd(buffer.alignment * size, 8 if is_scalar else 16)
        if size > 4 or moved < max(4, 2 * size) or (buffer.space == "result" and size != 4):
            return None
        if is_scalar and moved == 8:
            return cls("i64", 1, moved // size)
        return cls("i32", moved // 4, moved // size)

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    def unpacked(self, text: Text, words: Register, element: str) -> list[Register]:
        bits, parts = bits_of(element), list[Register]()
        for word in (text.extract(words, lane) for lane in range(self.lanes)):
            for shift in range(0, bits_of(self.element), bits):
                moved = text.apply("arith.shrui", word, text.constant(shift, self.element))
                parts.append(text.resized(moved if shift else word, f"i{bits}"))
        return [x if x.element == element else text.convert("bitcast", x, element) for x in parts]

    def packed(self, text: Text, parts: Sequence[Register]) -> Register:
        """Packs 32-bit elements."""
        parts = [x if x.element == "i32" else text.convert("bitcast", x, "i32") for x in parts]
        if self.element == "i32":
            return text.from_elements(parts)
        low, high = (text.convert("extui", x, "i64") for x in parts)
        return text.apply(
            "arith.ori", low, text.apply("arith.shli", high, text.constant(32, "i64"))
        )


class MemRef(NamedTuple):
    id: str
    type: str
    words: Words | None = None  # set if each of its elements packs several of the tensor's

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
        if words := self.memrefs[0].words:
            return [
                x for position in self._groups(words) for x in self._load_words(words, position)
            ]
        return [
            self._joined(list(self._runs(x))) for x in pieces_of(self.tile.shape, self.text.lanes)
        ]

    def _joined(self, runs: list[tuple[tuple[int, ...], int]]) -> Register:
        loaded = [self._load(*run) for run in runs]
        return loaded[0] if len(loaded) == 1 else self.text.from_elements(loaded)

    def store(self) -> None:
        text = self.text
        if words := self.memrefs[0].words:
            parts = [narrow(text, x, self.dtype) for x in text.all_of(self.tile)]
            for n, position in enumerate(self._groups(words)):
                own = parts[n * words.held : (n + 1) * words.held]
                self._store(words.packed(text, own), position)
            return
        for piece, x in zip(
            pieces_of(self.tile.shape, text.lanes), text.all_of(self.tile), strict=True
        ):
            x = narrow(text, x, self.dtype)
            for lane, (position, lanes) in enumerate(self._runs(piece)):
                self._store(x if lanes > 1 else text.extract(x, lane), position)

    def _groups(self, words: Words) -> list[tuple[int, ...]]:
        """Returns the position of the first element in each wide access."""
        if not self.is_contiguous or self.tile.shape[-1] % words.held or self.access.choice:
            name = self.op.attributes["buffer"].name
            raise KernelError(
                f"{name} is assumed to be aligned, so it takes only contiguous tiles whose rows "
                f"have a multiple of {words.held} elements. This one has shape {self.tile.shape}."
                f"\n{traceback_of(self.op.stack)}"
            )
        return list(numpy.ndindex(self.tile.shape))[:: words.held]

    def _load_words(self, words: Words, position: tuple[int, ...]) -> list[Register]:
        text, (memref,), wide = self.text, self.memrefs, self.text.element_of(self.tile)
        mask, address = self._mask(position, 1), self._address(position)
        address = text.select(mask, address, text.constant(0, "index")) if mask else address
        load = f"memref.load {memref.at(address)} : {memref.type}"
        loaded = text.define(load, words.element, words.lanes, is_pure=False)
        parts = [
            widen(text, x, self.dtype, wide) for x in words.unpacked(text, loaded, self.element)
        ]
        return [
            text.select(mask, x, text.scalar(self.access.value, wide)) if mask else x for x in parts
        ]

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
        lanes = 1 if memref.words else x.lanes
        mask, place = self._mask(position, lanes), memref.at(self._address(position))
        if lanes > 1 and mask:
            types = f"{memref.type}, {mask.type}, {x.type}"
            text.add(f"vector.maskedstore {place}, {mask.id}, {x.id} : {types}")
        elif lanes > 1:
            text.add(f"vector.store {x.id}, {place} : {memref.type}, {x.type}")
        elif mask:
            text.add(f"scf.if {mask.id} {{")
            text.add(f"  memref.store {x.id}, {place} : {memref.type}")
            text.add("}")
        else:
            text.add(f"memref.store {x.id}, {place} : {memref.type}")

    def _address(self, position: tuple[int, ...]) -> Register:
        """Returns the index of the memref's element, which may hold several of the tensor's."""
        text, start, words = self.text, self.access.address, self.memrefs[0].words

        def index(value: KernelValue) -> Register:
            x = text.scalar(value, "index")
            return text.apply("arith.divui", x, text.constant(words.held, "index")) if words else x

        terms = [index(start)] if start.constant is None else []
        fixed = 0 if terms else start.bounds[0]
        for step, stride in zip(position, self.access.strides, strict=True):
            if stride.constant is not None:
                fixed += step * stride.bounds[0]
            elif step:
                factors = index(stride), text.constant(step, "index")
                terms.append(text.apply("arith.muli", *factors))
        if fixed or not terms:
            terms.append(text.constant(fixed // (words.held if words else 1), "index"))
        return functools.reduce(functools.partial(text.apply, "arith.addi"), terms)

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
