"""Lines of MLIR, and the registers that hold a kernel's values.

A tile is split along its last axis into vectors of the target's width. On a GPU that width is 1,
so every register is a scalar, as the hardware has it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy

from explorer.language import ir
from explorer.language.ir import KernelValue

_ELEMENTS = {ir.BOOL: "i1", ir.F32: "f32", ir.F64: "f64"}


class Register(NamedTuple):
    id: str
    element: str
    lanes: int = 1  # 1 is a scalar

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)


def type_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"vector<{lanes}x{element}>"


def bits_of(element: str) -> int:
    return int(element[1:])


@functools.lru_cache(maxsize=256)
def pieces_of(shape: tuple[int, ...], lanes: int) -> list[range]:
    """Returns the flat indices of the elements in each of a tile's registers."""
    width, size = (shape or (1,))[-1], int(numpy.prod(shape))
    columns = [(start, min(start + lanes, width)) for start in range(0, width, lanes)]
    return [range(row + a, row + b) for row in range(0, size, width) for a, b in columns]


class Text:
    """The body of one function. An op without effects is printed once in each scope."""

    def __init__(self, lanes: int, is_gpu: bool) -> None:
        self.lanes, self.is_gpu, self.location = lanes, is_gpu, ""
        self.registers: dict[KernelValue, list[Register]] = {}
        self._constants: dict[str, str] = {}
        self._lines: list[str] = []
        self._known: dict[str, str] = {}
        self._numbers = itertools.count()
        self._indent = ""
        self.opaque_zero: Register | None = None  # an index that the compiler cannot fold

    def lines(self) -> list[str]:
        return [*(f"{id} = {text}" for text, id in self._constants.items()), *self._lines]

    def new_id(self, name: str = "") -> str:
        return f"%{name}{'_' * bool(name)}{next(self._numbers)}"

    def add(self, line: str) -> None:
        self._lines.append(
            self._indent + line + ("" if line.endswith(("{", ":")) else self.location)
        )

    def define(
        self, operation: str, element: str, lanes: int = 1, is_pure: bool = True
    ) -> Register:
        if not is_pure or operation not in self._known:
            self._known[operation] = self.new_id()
            self.add(f"{self._known[operation]} = {operation}")
        return Register(self._known[operation], element, lanes)

    def apply(self, name: str, *operands: Register, result: str = "") -> Register:
        """Prints an elementwise op whose syntax names only the type of its last operand."""
        ids, last = ", ".join(x.id for x in operands), operands[-1]
        return self.define(f"{name} {ids} : {last.type}", result or last.element, last.lanes)

    def convert(self, name: str, x: Register, element: str) -> Register:
        operation = f"arith.{name} {x.id} : {x.type} to {type_of(element, x.lanes)}"
        return self.define(operation, element, x.lanes)

    def select(self, condition: Register, a: Register, b: Register) -> Register:
        types = a.type if condition.lanes == 1 else f"{condition.type}, {a.type}"
        return self.define(f"arith.select {condition.id}, {a.id}, {b.id} : {types}", *a[1:])

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        known, self._indent = dict(self._known), self._indent + "  "
        yield
        self._known, self._indent = known, self._indent[2:]

    def constant(self, numbers: Any, element: str, lanes: int = 1) -> Register:
        """`numbers` is one for all lanes, or one for each."""
        each = [numbers] if type(numbers) is int else numpy.ravel(numbers).tolist()
        spelled = [_literal(x, element) for x in each]
        literal = spelled[0] if len(set(spelled)) == 1 else f"[{', '.join(spelled)}]"
        typed = f"dense<{literal}> : {type_of(element, lanes)}" if lanes > 1 else literal
        text = f"arith.constant {typed}" + f" : {element}" * (lanes == 1 and element != "i1")
        if text not in self._constants:
            is_small = lanes == 1 and literal.isdigit()
            name = f"%c{literal}" + f"_{element}" * (element != "index")
            self._constants[text] = name if is_small else self.new_id("constant")
        return Register(self._constants[text], element, lanes)

    def element_of(self, *values: KernelValue) -> str:
        """Returns a type that holds all these values. Ints are 32-bit where that is faster."""
        if values[0].dtype != ir.INT:
            return _ELEMENTS[values[0].dtype]
        fits = all(x.bounds[0] > -(2**31) and x.bounds[1] < 2**31 for x in values)
        return "i32" if fits and (self.is_gpu or any(x.size > 1 for x in values)) else "i64"

    def resized(self, x: Register, element: str) -> Register:
        """Converts between ints of two widths, or to or from `index`."""
        if x.element == element:
            return x
        if element == "index" and self.opaque_zero and x.lanes == 1:
            # IREE would make an index that is 0 or 1 straight from a bool, which SPIR-V cannot do.
            x = self.apply("arith.addi", x, self.resized(self.opaque_zero, x.element))
        if "index" in (x.element, element):
            return self.convert("index_cast", x, element)
        return self.convert(
            "extsi" if bits_of(x.element) < bits_of(element) else "trunci", x, element
        )

    def scalar(self, value: KernelValue, element: str = "") -> Register:
        return self.gather([value], [0], element or self.element_of(value))

    def all_of(self, value: KernelValue, element: str = "") -> list[Register]:
        element = element or self.element_of(value)
        return [self.gather([value], x, element) for x in pieces_of(value.shape, self.lanes)]

    def gather(
        self, values: Sequence[KernelValue], indices: Sequence[int], element: str
    ) -> Register:
        """Returns a register of these elements. The indices count through all the values."""
        if whole := self._register_of(values, indices):
            return self.resized(whole, element)
        if len(indices) > 1 and len(set(indices)) == 1 and values[0].constant is None:
            return self.broadcast(self.gather(values, indices[:1], element), len(indices))
        places = [self._place(values, index) for index in indices]
        lanes, sources = len(places), list(dict.fromkeys(x for x, _ in places))
        if all(x is None for x in sources):
            return self.constant([number for _, number in places], element, lanes)
        if len(set(places)) == 1 and lanes > 1:
            return self.broadcast(self.gather(values, indices[:1], element), lanes)
        first, last = sources[0], sources[-1]
        if first and last and len(sources) <= 2 and first.type == last.type:
            picked = [lane + first.lanes * (x != first) for x, lane in places]
            if picked == list(range(first.lanes)):
                return self.resized(first, element)
            if first.lanes > 1 and lanes > 1:
                shuffle = (
                    f"vector.shuffle {first.id}, {last.id} {picked} : {first.type}, {last.type}"
                )
                return self.resized(self.define(shuffle, first.element, lanes), element)
        scalars = [
            self.resized(self.extract(x, lane), element) if x else self.constant(lane, element)
            for x, lane in places
        ]
        return self.from_elements(scalars)

    def _register_of(
        self, values: Sequence[KernelValue], indices: Sequence[int]
    ) -> Register | None:
        """Returns the register that holds just these elements, in this order, if there is one."""
        x, lane = self._place(values, first := indices[0])
        is_run = list(indices) == list(range(first, first + len(indices)))
        return x if x and is_run and (lane, x.lanes) == (0, len(indices)) else None

    def _place(self, values: Sequence[KernelValue], index: int) -> tuple[Register | None, Any]:
        """Returns an element's register and lane, or None and the number if it is a constant."""
        for value in values:
            if index < value.size:
                break
            index -= value.size
        if value.constant is not None:
            return None, value.constant.item(index)
        width = (value.shape or (1,))[-1]
        row, column = divmod(index, width)
        piece = row * -(-width // self.lanes) + column // self.lanes
        return self.registers[value][piece], column % self.lanes

    def transposed(self, rows: list[Register]) -> list[Register]:
        """Transposes a square of n registers, by interleaving its halves log2(n) times."""
        n, type = len(rows), rows[0].type
        lanes = [lane for first in range(n) for lane in (first, first + n)]
        for _ in range(n.bit_length() - 1):
            rows = [
                self.define(f"vector.shuffle {a.id}, {b.id} {half} : {type}, {type}", *a[1:])
                for a, b in zip(rows[: n // 2], rows[n // 2 :], strict=True)
                for half in (lanes[:n], lanes[n:])
            ]
        return rows

    def broadcast(self, x: Register, lanes: int) -> Register:
        if lanes == 1:
            return x
        operation = f"vector.broadcast {x.id} : {x.type} to {type_of(x.element, lanes)}"
        return self.define(operation, x.element, lanes)

    def extract(self, x: Register, lane: int) -> Register:
        if x.lanes == 1:
            return x
        return self.define(f"vector.extract {x.id}[{lane}] : {x.element} from {x.type}", x.element)

    def from_elements(self, scalars: Sequence[Register]) -> Register:
        if len(scalars) == 1:
            return scalars[0]
        element, ids = scalars[0].element, ", ".join(x.id for x in scalars)
        operation = f"vector.from_elements {ids} : {type_of(element, len(scalars))}"
        return self.define(operation, element, len(scalars))


def _literal(number: Any, element: str) -> str:
    if element == "i1":
        return str(bool(number)).lower()
    if element[0] == "i":
        return str(int(number))
    if not numpy.isfinite(number):
        code = {"f16": ">e", "f32": ">f", "f64": ">d"}[element]
        return "0x" + struct.pack(code, number).hex().upper()
    shortest = numpy.format_float_scientific(float(number), trim="0")
    return shortest.removesuffix("e+00")
