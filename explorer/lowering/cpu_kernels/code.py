"""Writes a kernel's MLIR from Python that reads like the kernel: arithmetic, loops and memory.

Arithmetic on plain ints stays in Python, so one kernel serves fixed and dynamic sizes.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from explorer.lowering import syntax

_MOST_WORKGROUPS = 128  # enough to share out evenly
_LEAST_WORK = 16_000  # vector instructions that are worth a workgroup


@dataclass(frozen=True)
class Index:
    """An integer that is known only when the kernel runs. A negative one must not be divided."""

    code: Code
    id: str

    def _with(self, op: str, other: Size, neutral: int | None = None) -> Index:
        if other == neutral:
            return self
        return Index(self.code, self.code.define(f"arith.{op} {self.id}, {self.code.id(other)}"))

    def __add__(self, other: Size) -> Index:
        return self._with("addi", other, 0)

    def __sub__(self, other: Size) -> Index:
        return self._with("subi", other, 0)

    def __rsub__(self, other: int) -> Index:
        return Index(self.code, self.code.id(other)) - self

    def __mul__(self, other: Size) -> Size:
        return 0 if other == 0 else self._with("muli", other, 1)

    def __floordiv__(self, other: Size) -> Index:
        return self._with("divui", other, 1)

    def __mod__(self, other: Size) -> Size:
        return 0 if other == 1 else self._with("remui", other)

    __radd__, __rmul__ = __add__, __mul__


Size = int | Index


def least(a: Size, b: Size) -> Size:
    if isinstance(a, Index):
        return a._with("minsi", b)
    return least(b, a) if isinstance(b, Index) else min(a, b)


def steps_over(size: Any, step: Any) -> Any:
    return (size + (step - 1)) // step


@dataclass(frozen=True)
class Vector:
    """One register of f32."""

    code: Code
    id: str

    def apply(self, op: str, *others: Vector | float) -> Vector:
        ids = ", ".join(self.code.vector(x).id for x in (self, *others))
        return Vector(self.code, self.code.define(f"{op} {ids}", self.code.vector_type))

    __add__ = __radd__ = functools.partialmethod[Any](apply, "arith.addf")
    __mul__ = __rmul__ = functools.partialmethod[Any](apply, "arith.mulf")
    __sub__ = functools.partialmethod[Any](apply, "arith.subf")
    __truediv__ = functools.partialmethod[Any](apply, "arith.divf")

    def plus_product(self, a: Vector, b: Vector | float) -> Vector:
        return a.apply("vector.fma", b, self)

    def unless(self, relation: str, bound: Vector | float, then: Vector | float) -> Vector:
        """`then` in the lanes that have this relation to the bound, such as "olt"."""
        return self.code.select(self.apply(f"arith.cmpf {relation},", bound).id, then, self)

    def at_least(self, bound: Vector | float) -> Vector:
        """A NaN of its own stays, and one in the bound is ignored."""
        return self.unless("olt", bound, bound)

    def at_most(self, bound: float) -> Vector:
        return self.unless("ogt", bound, bound)

    def unless_nan(self, other: Vector) -> Vector:
        """The other's NaNs take the place of its own lanes."""
        return self.code.select(other.apply("arith.cmpf uno,", other).id, other, self)

    def sum(self) -> str:
        """Of its lanes, as a scalar."""
        type = f"{self.code.vector_type} into f32"
        return self.code.define(f"vector.reduction <add>, {self.id} fastmath<reassoc>", type)


@dataclass(frozen=True)
class Memory:
    """A tensor's elements in one row. Narrow ones are widened to f32 as they are read."""

    code: Code
    id: str
    type: str
    shape: tuple[Size, ...] = ()
    element: str = "f32"

    def scalar(self, at: Size) -> str:
        return self.code.define(f"memref.load {self._place(at)}", self.type)

    def broadcast(self, at: Size) -> Vector:
        return self.code.broadcast(self.scalar(at))

    def load(self, at: Size, mask: str | None = None) -> Vector:
        """Lanes outside the mask are not read, and are zero."""
        code, type = self.code, f"vector<{self.code.lanes}x{self.element}>"
        if mask:
            zeros = code.constant("dense<0>" if self.element == "i8" else "dense<0.0>", type)
            types = f"{self.type}, {code.mask_type}, {type} into {type}"
            id = code.define(f"vector.maskedload {self._place(at)}, {mask}, {zeros}", types)
        else:
            id = code.define(f"vector.load {self._place(at)}", f"{self.type}, {type}")
        if self.element != "f32":
            widen = "sitofp" if self.element == "i8" else "extf"
            id = code.define(f"arith.{widen} {id}", f"{type} to {code.vector_type}")
        return Vector(code, id)

    def store(self, at: Size, value: Vector | str, mask: str | None = None) -> None:
        code, place = self.code, self._place(at)
        if isinstance(value, str):
            code.add(f"memref.store {value}, {place} : {self.type}")
        elif mask:
            types = f"{self.type}, {code.mask_type}, {code.vector_type}"
            code.add(f"vector.maskedstore {place}, {mask}, {value.id} : {types}")
        else:
            code.add(f"vector.store {value.id}, {place} : {self.type}, {code.vector_type}")

    def prefetch(self, at: Size) -> None:
        """Into the second level of cache."""
        self.code.add(f"memref.prefetch {self._place(at)}, read, locality<2>, data : {self.type}")

    def span(self, start: Size, length: int) -> Memory:
        type = f"memref<{length}xf32, strided<[1], offset: ?>>"
        view = f"memref.subview {self.id}[{self.code.id(start)}] [{length}] [1]"
        return Memory(self.code, self.code.define(view, f"{self.type} to {type}"), type)

    def otherwise(self, holds: str, other: Memory) -> Memory:
        """This span if the condition holds, or else the other."""
        choice = self.code.define(f"arith.select {holds}, {self.id}, {other.id}", self.type)
        return Memory(self.code, choice, self.type)

    def _place(self, at: Size) -> str:
        return f"{self.id}[{self.code.id(at)}]"


class Code:
    """The body of one function, which each workgroup runs."""

    def __init__(self, lanes: int) -> None:
        self.lanes, self.workgroups = lanes, 1
        self.vector_type, self.mask_type = f"vector<{lanes}xf32>", f"vector<{lanes}xi1>"
        self._constants: dict[str, str] = {}
        self._lines: list[str] = []
        self._known: dict[str, str] = {}  # index arithmetic that is in scope
        self._counts: collections.Counter[str] = collections.Counter()
        self._indent = ""

    def lines(self) -> list[str]:
        return [*(f"{id} = {text}" for text, id in self._constants.items()), *self._lines]

    def add(self, line: str) -> None:
        self._lines.append(self._indent + line)

    def define(self, operation: str, type: str = "index", name: str = "") -> str:
        if operation in self._known:
            return self._known[operation]
        self.add(f"{(id := self._new_id(name))} = {operation} : {type}")
        if type == "index":
            self._known[operation] = id
        return id

    def constant(self, value: str, type: str, name: str = "") -> str:
        text = f"arith.constant {value} : {type}"
        if text not in self._constants:
            self._constants[text] = name or self._new_id("constant")
        return self._constants[text]

    def id(self, size: Size) -> str:
        if isinstance(size, Index):
            return size.id
        return self.constant(str(size), "index", f"%c{size}")

    def vector(self, value: Vector | float) -> Vector:
        if isinstance(value, Vector):
            return value
        spelled = syntax.float_literal(float(value), torch.float32)
        return Vector(self, self.constant(f"dense<{spelled}>", self.vector_type))

    def broadcast(self, scalar: str) -> Vector:
        return Vector(self, self.define(f"vector.broadcast {scalar}", f"f32 to {self.vector_type}"))

    def first_lanes(self, count: Size) -> str:
        """A mask. The count may be negative, or more than there are lanes."""
        return self.define(f"vector.create_mask {self.id(count)}", self.mask_type)

    def select(self, mask: str, inside: Vector | float, outside: Vector | float) -> Vector:
        choice = f"arith.select {mask}, {self.vector(inside).id}, {self.vector(outside).id}"
        return Vector(self, self.define(choice, f"{self.mask_type}, {self.vector_type}"))

    def is_within(self, place: Size, size: Size, earlier: str | None) -> str:
        """Whether 0 <= place < size, and the earlier condition holds too."""
        holds = self.define(f"arith.cmpi ult, {self.id(place)}, {self.id(size)}")
        return self.define(f"arith.andi {earlier}, {holds}", "i1") if earlier else holds

    def stack(self, name: str, length: int) -> Memory:
        type = f"memref<{length}xf32>"
        return Memory(self, self.define("memref.alloca() alignment = 64", type, name), type)

    @contextlib.contextmanager
    def loop(
        self, name: str, stop: Size, carried: list[Vector] | None = None, step: int = 1,
        start: Size = 0,
    ) -> Iterator[Size]:  # fmt: skip
        """Gives the counter. What the body leaves in the `carried` list goes to the next turn."""
        if start == 0 and isinstance(stop, int) and 0 < stop <= step:
            yield 0
            return
        carried, counter = [] if carried is None else carried, self._new_id(name)
        head = f"scf.for {counter} = {self.id(start)} to {self.id(stop)} step {self.id(step)}"
        ids, results = [self._new_id("carried") for _ in carried], self._new_id("results")
        types = ", ".join([self.vector_type] * len(carried))
        if carried:
            first = ", ".join(f"{id} = {x.id}" for id, x in zip(ids, carried, strict=True))
            head = f"{results}:{len(ids)} = {head} iter_args({first}) -> ({types})"
        self.add(head + " {")
        carried[:] = [Vector(self, id) for id in ids]
        known, self._indent = dict(self._known), self._indent + "  "
        yield Index(self, counter)
        if carried:
            self.add(f"scf.yield {', '.join(x.id for x in carried)} : {types}")
        self._known, self._indent = known, self._indent[2:]
        self.add("}")
        carried[:] = [Vector(self, f"{results}#{n}") for n in range(len(ids))]

    @contextlib.contextmanager
    def share_of(self, name: str, count: Size, work: int) -> Iterator[Size]:
        """Loops over this workgroup's part of so many tasks, each of so much `work`."""
        self.workgroups = _MOST_WORKGROUPS
        if isinstance(count, int):
            wanted = max(1, min(count, count * work // _LEAST_WORK, _MOST_WORKGROUPS))
            self.workgroups = 1 << wanted.bit_length() - 1  # which most numbers of cores divide
        own = Index(self, self.define("stream.dispatch.workgroup.id[0]", name="workgroup"))
        start, stop = (x * count // self.workgroups for x in (own, own + 1))
        with self.loop(name, stop, start=start) as task:
            yield task

    def _new_id(self, name: str) -> str:
        self._counts[name] += 1
        return f"%{name}{'_' * bool(name)}{self._counts[name] - 1}"
