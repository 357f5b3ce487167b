"""Prints kernel IR in MLIR's arith, math, vector, memref, scf and gpu dialects."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy
import torch

from explorer.language import ir
from explorer.language.codegen import accesses
from explorer.language.codegen.accesses import AccessPrinter, MemRef
from explorer.language.codegen.dot_products import print_dot
from explorer.language.codegen.remainder import exact_remainder
from explorer.language.codegen.text import Register, Text, pieces_of
from explorer.language.ir import KernelBlock, KernelBuffer, KernelOp, KernelValue

STATUS_WORDS = 3  # for each check: whether it failed, and the two numbers for its message

_ON_FLOATS = {
    **{name: f"arith.{name}f" for name in ("add", "sub", "mul", "div", "rem", "neg")},
    **{name: f"math.{name}" for name in ir.FLOAT_FUNCTIONS},
    **{name: f"arith.cmpf o{name}," for name in ("lt", "le", "eq")},
    **{"ne": "arith.cmpf une,", "abs": "math.absf"},
}
_ON_INTS = {
    **{name: f"arith.{name}i" for name in ("add", "sub", "mul", "and", "or", "xor", "shl")},
    **{name: f"arith.{name}si" for name in ("div", "rem", "min", "max", "shr")},
    **{"lt": "arith.cmpi slt,", "le": "arith.cmpi sle,"},
    **{"eq": "arith.cmpi eq,", "ne": "arith.cmpi ne,"},
}


class BodyPrinter:
    def __init__(self, text: Text, location_of: Callable[[KernelOp], str] = lambda op: "") -> None:
        self.text, self.location_of = text, location_of
        self.memrefs: dict[KernelBuffer, MemRef] = {}
        self.status = self.failed = MemRef("", "")  # `failed` is this thread's own flag
        self.checks: list[object] = []  # the attributes of each, which copies of an op share

    def ops(self, ops: Iterable[KernelOp]) -> None:
        for op in ops:
            self.text.location = self.location_of(op)
            printer = (
                self._elementwise if op.name in ir.ELEMENTWISE else getattr(self, f"_{op.name}")
            )
            if (registers := printer(op)) is not None:
                self.text.registers[op.results[0]] = registers

    # Values

    def _from_index(self, op: KernelOp, id: str) -> list[Register]:
        return [self.text.resized(Register(id, "index"), self.text.element_of(op.results[0]))]

    def _size(self, op: KernelOp) -> list[Register]:
        return self._from_index(op, f"%size{op.attributes['index']}")

    def _workgroup_id(self, op: KernelOp) -> list[Register]:
        operation = f"stream.dispatch.workgroup.id[{op.attributes['axis']}] : index"
        return self._from_index(op, self.text.define(operation, "index").id)

    def _thread_id(self, op: KernelOp) -> list[Register]:
        operation = f"gpu.thread_id {'xyz'[op.attributes['axis']]}"
        return self._from_index(op, self.text.define(operation, "index").id)

    def _shuffle(self, op: KernelOp) -> list[Register]:
        text, (result,), indices = self.text, op.results, op.attributes["indices"].ravel().tolist()
        pieces, element = pieces_of(result.shape, text.lanes), text.element_of(result)
        is_square = text.lanes > 1 and result.shape in {
            (n, n) for n in (4, 8, 16) if n <= text.lanes
        }
        transposed = (
            is_square and numpy.arange(result.size).reshape(result.shape).T.ravel().tolist()
        )
        if indices == transposed and op.operands[0].shape == result.shape:
            return text.transposed(text.all_of(op.operands[0], element))
        return [text.gather(op.operands, indices[x.start : x.stop], element) for x in pieces]

    def _elementwise(self, op: KernelOp) -> list[Register]:
        text, (result,), is_select = self.text, op.results, op.name == "select"
        numbers = op.operands[is_select:]
        element = text.element_of(*numbers, *(x for x in [result] if x.dtype == numbers[0].dtype))
        if op.name in ("shl", "shr") and numbers[1].bounds[1] > 31:
            element = "i64"
        sources = [
            numpy.broadcast_to(numpy.arange(x.size).reshape(x.shape), result.shape).ravel().tolist()
            if result.shape
            else [0]
            for x in op.operands
        ]
        elements, registers = ["i1"] * is_select + [element] * len(numbers), []
        for piece in pieces_of(result.shape, text.lanes):
            operands = [
                text.gather([x], indices[piece.start : piece.stop], own)
                for x, indices, own in zip(op.operands, sources, elements, strict=True)
            ]
            registers.append(text.resized(self._applied(op, operands), text.element_of(result)))
        return registers

    def _applied(self, op: KernelOp, operands: Sequence[Register]) -> Register:
        text, name, x = self.text, op.name, operands[0]
        result = "i1" if name in ir.COMPARISONS else ""
        if name == "select":
            return text.select(*operands)
        if name == "fma":
            if x.lanes > 1 or text.is_gpu:
                return text.apply("vector.fma" if x.lanes > 1 else "math.fma", *operands)
            return text.apply("arith.addf", text.apply("arith.mulf", *operands[:2]), operands[2])
        if name == "rem" and x.element[0] == "f" and text.is_gpu:
            pairs = ([text.extract(each, n) for each in operands] for n in range(x.lanes))
            return text.from_elements([exact_remainder(text, a, b) for a, b in pairs])
        if x.element[0] == "f":
            return text.apply(_ON_FLOATS[name], *operands, result=result)
        if name in ("neg", "abs"):
            negated = text.apply("arith.subi", text.constant(0, *x[1:]), x)
            return negated if name == "neg" else text.apply("arith.maxsi", x, negated)
        if name in ("div", "rem") and all(each.bounds[0] >= 0 for each in op.operands):
            return text.apply(f"arith.{name}ui", *operands)
        return text.apply(_ON_INTS[name], *operands, result=result)

    def _cast(self, op: KernelOp) -> list[Register]:
        text, old, new = self.text, op.operands[0].dtype, op.results[0].dtype
        element, registers = text.element_of(op.results[0]), text.all_of(op.operands[0])
        if old == new:
            return [text.resized(x, element) for x in registers]
        if old.is_floating_point:
            name = "fptosi" if new == ir.INT else "extf" if new == ir.F64 else "truncf"
        else:
            name = "sitofp" if old == ir.INT else "extui" if new == ir.INT else "uitofp"
        return [text.convert(name, x, element) for x in registers]

    def _round_to(self, op: KernelOp) -> list[Register]:
        text, dtype = self.text, op.attributes["dtype"]
        narrowed = (accesses.narrow(text, x, dtype) for x in text.all_of(op.operands[0]))
        if text.is_gpu and dtype == torch.float16:  # a driver would fold the two conversions
            zero = text.convert("sitofp", text.resized(Register("%start", "index"), "i32"), "f16")
            narrowed = (text.apply("arith.subf", x, zero) for x in narrowed)
        return [accesses.widen(text, x, dtype, "f32") for x in narrowed]

    def _dot(self, op: KernelOp) -> list[Register]:
        return print_dot(self.text, op)

    # Effects

    def _load(self, op: KernelOp) -> list[Register]:
        return AccessPrinter(self.text, self.memrefs, op).load()

    def _store(self, op: KernelOp) -> None:
        AccessPrinter(self.text, self.memrefs, op).store()

    def _prefetch(self, op: KernelOp) -> None:
        if not self.text.is_gpu:
            memref, at = (
                self.memrefs[op.attributes["buffer"]],
                self.text.scalar(op.operands[0], "index"),
            )
            self.text.add(
                f"memref.prefetch {memref.at(at)}, read, locality<2>, data : {memref.type}"
            )

    def _barrier(self, op: KernelOp) -> None:
        if self.text.is_gpu:
            self.text.add("gpu.barrier")

    def _check(self, op: KernelOp) -> None:
        text, (holds, *details) = self.text, op.operands
        first = STATUS_WORDS * [id(x) for x in self.checks].index(id(op.attributes["fault"]))
        failed = text.apply("arith.xori", text.scalar(holds), text.constant(True, "i1"))
        text.add(f"scf.if {failed.id} {{")
        with text.scope():
            one = text.constant(1, "i32")
            for n, word in enumerate([one, *map(self._saturated, details)], first):
                self._put(word, self.status, n)
            if self.failed.id:
                self._put(one, self.failed, 0)
        text.add("}")

    def _saturated(self, value: KernelValue) -> Register:
        text, x = self.text, self.text.scalar(value)
        for name, limit in (("maxsi", -(2**31)), ("minsi", 2**31 - 1)):
            x = text.apply(f"arith.{name}", x, text.constant(limit, x.element))
        return text.resized(x, "i32")

    def _put(self, x: Register, memref: MemRef, index: int) -> None:
        at = self.text.constant(index, "index")
        self.text.add(f"memref.store {x.id}, {memref.at(at)} : {memref.type}")

    # Control flow

    def _registers(
        self, values: Sequence[KernelValue], like: Sequence[KernelValue]
    ) -> list[Register]:
        """Returns the values' registers, with the types of the values that they are passed to."""
        pairs = zip(values, like, strict=True)
        return [x for value, to in pairs for x in self.text.all_of(value, self.text.element_of(to))]

    def _bind(self, values: Sequence[KernelValue], name: str = "") -> list[Register]:
        """Gives new registers to a block's arguments or an op's results."""
        text = self.text
        for value in values:
            pieces, element = pieces_of(value.shape, text.lanes), text.element_of(value)
            text.registers[value] = [Register(text.new_id(name), element, len(x)) for x in pieces]
        return [x for value in values for x in text.registers[value]]

    def _block(
        self, op: KernelOp, block: KernelBlock, first: Callable[[], list[Register]] = list
    ) -> None:
        self.ops(block.ops)
        self.text.location = self.location_of(op)
        if yielded := [*first(), *self._registers(block.yields, op.results)]:
            self.text.add(f"scf.yield {_ids(yielded)} : {_types(yielded)}")

    def _if(self, op: KernelOp) -> None:
        text, results = self.text, self._bind(op.results)
        head = f"scf.if {text.scalar(op.operands[0]).id}"
        text.add(f"{_ids(results)} = {head} -> ({_types(results)}) {{" if results else f"{head} {{")
        for n, block in enumerate(op.blocks[: 1 + bool(results or op.blocks[1].ops)]):
            if n:
                text.add("} else {")
            with text.scope():
                self._block(op, block)
        text.add("}")

    def _for(self, op: KernelOp) -> None:
        text, (block,), (start, stop, *initial) = self.text, op.blocks, op.operands
        past = KernelValue(ir.INT, bounds=(0, stop.bounds[1] + op.attributes["step"]))
        element = text.element_of(start, stop, past)
        counter = Register(text.new_id("i"), element)
        bounds = text.scalar(start, element), text.scalar(stop, element)
        step = text.constant(op.attributes["step"], element)
        text.registers[block.arguments[0]] = [counter]
        first = self._registers(initial, op.results)
        with self._unless_empty(op, bounds, first):
            if "until" in op.attributes:
                return self._while(op, (counter, *bounds, step))
            results, carried = self._bind(op.results), self._bind(block.arguments[1:], "carried")
            head = f"scf.for {counter.id} = {bounds[0].id} to {bounds[1].id} step {step.id}"
            if results:
                head += f" iter_args({_pairs(carried, first)}) -> ({_types(results)})"
                head = f"{_ids(results)} = {head}"
            text.add(f"{head} : {element} {{")
            with text.scope():
                self._block(op, block)
            text.add("}")

    @contextlib.contextmanager
    def _unless_empty(
        self, op: KernelOp, bounds: Sequence[Register], first: Sequence[Register]
    ) -> Iterator[None]:
        """Puts a branch around a GPU's loop that may have no iteration. Lavapipe runs the body
        once with no thread active, and can crash on a load there."""
        text, (start, stop, *_) = self.text, op.operands
        if not text.is_gpu or start.bounds[1] < stop.bounds[0]:
            yield
            return
        head = f"scf.if {text.apply('arith.cmpi slt,', *bounds, result='i1').id}"
        outer, bound = self._bind(op.results), {x: text.registers[x] for x in op.results}
        text.add(f"{_ids(outer)} = {head} -> ({_types(outer)}) {{" if outer else f"{head} {{")
        with text.scope():
            yield
            if inner := [x for value in op.results for x in text.registers[value]]:
                text.add(f"scf.yield {_ids(inner)} : {_types(inner)}")
        text.registers.update(bound)
        if outer:
            text.add("} else {")
            text.add(f"  scf.yield {_ids(first)} : {_types(first)}")
        text.add("}")

    def _while(self, op: KernelOp, count: Sequence[Register] = ()) -> None:
        """`count` has the counter, start, stop and step of a `for` that may end early."""
        text, (block,), counter = self.text, op.blocks, list(count[:1])
        carried = block.arguments[len(counter) :]
        first = [*count[1:2], *self._registers(op.operands[2 * len(counter) :], op.results)]
        results = [*(x._replace(id=text.new_id()) for x in counter), *self._bind(op.results)]
        tested = [*(x._replace(id=text.new_id()) for x in counter), *self._bind(carried, "carried")]
        types = _types(results)
        text.add(
            f"{_ids(results)} = scf.while ({_pairs(tested, first)}) : ({types}) -> ({types}) {{"
        )
        with text.scope():
            is_over = text.scalar(carried[op.attributes["until"]])
            tests = [text.apply("arith.xori", is_over, text.constant(True, "i1"))]
            if counter:
                tests.append(text.apply("arith.cmpi slt,", tested[0], count[2], result="i1"))
            if self.failed.id and not op.contains("barrier"):
                # After a failed check, the loop may wait for a value that never comes.
                at = text.constant(0, "index")
                flag = text.define(
                    f"memref.load {self.failed.at(at)} : {self.failed.type}",
                    "i32",
                    is_pure=False,
                )
                tests.append(
                    text.apply("arith.cmpi eq,", flag, text.constant(0, "i32"), result="i1")
                )
            while len(tests) > 1:
                tests.append(text.apply("arith.andi", tests.pop(), tests.pop()))
            text.add(f"scf.condition({tests[0].id}) {_ids(tested)} : {types}")
        text.add("} do {")
        arguments = [*counter, *self._bind(carried, "carried")]
        text.add(f"^body({', '.join(f'{x.id}: {x.type}' for x in arguments)}):")
        with text.scope():
            self._block(op, block, lambda: [text.apply("arith.addi", x, count[3]) for x in counter])
        text.add("}")


def _ids(registers: Sequence[Register]) -> str:
    return ", ".join(x.id for x in registers)


def _types(registers: Sequence[Register]) -> str:
    return ", ".join(x.type for x in registers)


def _pairs(names: Sequence[Register], values: Sequence[Register]) -> str:
    return ", ".join(f"{x.id} = {y.id}" for x, y in zip(names, values, strict=True))
