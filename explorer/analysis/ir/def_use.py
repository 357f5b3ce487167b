"""Follows values and buffers through MLIR ops that have no control flow of their own."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from explorer.analysis.ir import memory_effects
from explorer.analysis.ir.control_flow import name_of, named_value, rank_class
from explorer.analysis.ir.memory_effects import is_buffer
from explorer.analysis.ir.program_ir import ProgramIr
from explorer.analysis.ir.stage_text import StageOp, StageText, initialized_by, short_name
from explorer.compiler import listing
from explorer.compiler.listing import Entry
from explorer.compiler.signatures import type_of
from explorer.graph import Kind, Op, TensorType, Value

Values = tuple[Value, ...]  # all that an MLIR value may stand for

_OUTSIDE = object()  # stands for what prints and unknown functions write to
# Ops that hand their operands on, to results of another type.
_CONVERSIONS = (
    *("hal.tensor.", "torch_c.", "tensor.cast", "util.optimization_barrier"),
    *("torch.prim.ListConstruct", "flow.tensor.tie_shape"),
)
# Ops that carry no data: they allocate, or ask for a size.
_UNSHOWN = re.compile(r".*\.(empty|dim|rank|alloca?|dealloc|size\.int|Shape|get_global|assume_\w+)")
_SCALAR = re.compile(r"(?:dense<)?(-?[\d.]+(?:e[-+]\d+)?|true|false)>?(?: : .*)?", re.I)


class DefUse:
    """The def-use chains of one function and of those that it calls."""

    def __init__(self, program: ProgramIr, linked: StageText, function: Entry) -> None:
        self.ops: list[Op] = []
        self.held: dict[Any, Values] = {}  # by MLIR value
        self.memory: dict[Any, Values] = {}  # the last writes to each buffer
        self.aliases: dict[Any, Any] = {}  # the buffer that a block's argument is
        self.spellings: dict[str, str] = {}  # by printed name: a number, or the name as written
        self.linked, self._program = linked, program
        self.numbers: dict[Any, str] = {}  # the scalar constants
        operands = (x for entry in function.walk() for x in entry.operation.operands)
        self.is_scalar_code = not any(map(rank_class, operands))

    def base(self, value: Any) -> Any:
        found = memory_effects.base_of(value)
        return self.aliases.get(found, found)

    def read(self, operands: Iterable[Any]) -> Values:
        bases = (self.base(x) if is_buffer(x) else x for x in operands)
        found = (self.memory.get(x) or self.held.get(x, ()) for x in bases)
        return tuple(dict.fromkeys(value for values in found for value in values))

    def bind(self, argument: Any, operand: Any) -> None:
        """Makes a block's argument another name for a value."""
        self.held[argument] = self.read([operand])
        if is_buffer(operand):
            self.aliases[argument] = self.base(operand)

    def arguments(self, entry: Entry) -> dict[Any, str]:
        """Returns the arguments of the op's first block, with their names."""
        blocks = listing.blocks_of(entry.operation)
        names = self.argument_names(entry)
        return {x: names[x] for x in blocks[0].arguments} if blocks else {}

    def argument_names(self, entry: Entry) -> dict[Any, str]:
        arguments = [x for block in listing.blocks_of(entry.operation) for x in block.arguments]
        printed = listing.argument_names(entry.printed, entry.lines)
        opened, op = self._program.opened, self.linked.entries.get(entry)
        written = opened.argument_names.get(op.handle, ()) if opened and op else ()
        if not op or len(written) < len(printed) or self._source(op).name != op.name:
            written = printed
        triples = enumerate(zip(arguments, printed, written, strict=False))
        names = {x: (old, new or old or f"arg{n}") for n, (x, old, new) in triples}
        self.spellings.update(names.values())
        return {x: new for x, (_, new) in names.items()}

    def is_shown(self, value: Any) -> bool:
        """Whether a value is drawn. Index arithmetic is left out of code on tensors or buffers."""
        return self.is_scalar_code or str(value.type) not in ("index", "!torch.int")

    def add(self, entry: Entry) -> None:
        operation, name = entry.operation, name_of(entry)
        results, operands = list(operation.results), list(operation.operands)
        is_opened = bool(self._program.opened)
        for result in results:
            self.memory.pop(result, None)  # from an earlier call of this function
        if name == "hal.tensor.barrier":
            self.held.update((x, self.read([y])) for x, y in zip(results, operands, strict=False))
        elif _UNSHOWN.fullmatch(name) or memory_effects.is_view(operation):
            pass
        elif name.startswith(_CONVERSIONS):
            self.held.update(dict.fromkeys(results, self.read(operands)))
        elif name.endswith(("onstant", "literal")) or ".const" in name:
            self._add_constant(entry, is_opened and any(rank_class(x) == 2 for x in results))
        elif is_opened or not initialized_by(entry):
            self._add_computation(entry)

    def _add_constant(self, entry: Entry, is_shown: bool) -> None:
        operation = entry.operation
        if is_shown:
            self._append(entry, (), [])
        elif "value" in operation.attributes and not any(
            rank_class(x) == 2 for x in operation.results
        ):
            found = _SCALAR.fullmatch(str(operation.attributes["value"]))
            printed = re.match(r" *%([\w.$-]+)", entry.lines[entry.line - 1])
            if found and printed:
                number = f"{float(found[1]):g}" if "." in found[1] else found[1]
                self.numbers[operation.results[0]] = self.spellings[printed[1]] = number

    def _add_computation(self, entry: Entry) -> None:
        results = list(entry.operation.results)
        operands = [x for inner in entry.walk() for x in inner.operation.operands]
        read = self.read(operands)
        written = [self.base(x) for x in memory_effects.written_by(entry)]
        if entry.name.endswith(("call", "print")) and not results:  # these keep their order
            read, written = read + self.memory.get(_OUTSIDE, ()), [*written, _OUTSIDE]
        has_data = read or written or any(map(is_buffer, operands)) or entry.name.endswith("call")
        is_data = has_data and (not results or any(map(self.is_shown, results)))
        if self.is_scalar_code or is_data or any(map(rank_class, results)):
            self._append(entry, read, written)
        else:
            self.held.update(dict.fromkeys(results, read))

    def _append(self, entry: Entry, read: Values, written: list[Any]) -> None:
        op = self.linked.entries[entry]
        values = self.define(entry, written)
        label = {"label": text} if (text := self.label(entry, op)) else {}
        kind = Kind.PURE if values and _OUTSIDE not in written[-1:] else Kind.EFFECT
        results = values or (named_value(""),)
        self.ops.append(replace(op, args=read, results=results, kwargs=label, kind=kind))

    def define(self, entry: Entry, written: list[Any]) -> Values:
        """Returns new values for an op's results, and then for the buffers that it writes."""
        results, op = list(entry.operation.results), self.linked.entries[entry]
        source = self._source(op)  # an ONNX node knows its sizes' names
        is_declared = source.name == op.name and len(source.results) == len(results)
        made = [Value(x.type) for x in source.results] if is_declared else map(value_for, results)
        values = (*made, *map(value_for, written))
        self.held.update(zip(results, zip(values), strict=False))
        self.memory.update(zip(written, zip(values[len(results) :]), strict=True))
        return values

    def _source(self, op: Op) -> Op:
        is_own = self._program.opened and op.handles
        return self._program.graph.ops[op.handle] if is_own else Op("", (), ())

    def label(self, entry: Entry, op: StageOp) -> str:
        """Returns a kernel's or callee's name, a generic op's arithmetic, or an op's constants."""
        operation = entry.operation
        if entry.name == "flow.dispatch":
            return short_name(op.kernel or operation.attributes["entry_points"][0].value[-1])
        if "callee" in operation.attributes:
            return str(operation.attributes["callee"])
        if entry.children or entry.name.endswith("reduce"):
            inner = (x.name for x in listing.descendants(operation))
            steps = (
                x.partition(".")[2] for x in inner if x.startswith(("arith", "math", "stablehlo"))
            )
            distinct = [x for x in dict.fromkeys(steps) if x != "return"]
            return " ".join(distinct if len(distinct) <= 4 else [*distinct[:4], "..."])
        if any(rank_class(x) == 2 for x in (*operation.operands, *operation.results)):
            return ""
        predicate = re.search(r'\.(?:cmp\w*|[if]cmp|compare) +"?(\w+)', entry.lines[entry.line - 1])
        numbers = (self.numbers[x] for x in operation.operands if x in self.numbers)
        return " ".join([*(predicate.groups() if predicate else ()), *numbers])


def value_for(value: Any) -> Value:
    if value is _OUTSIDE:
        return named_value("")
    type = type_of(value)
    if type.shape is None or type.dtype is None:
        return Value(type.text)  # type: ignore[arg-type]
    shape = tuple("?" if size is None else size for size in type.shape)
    return Value(TensorType(shape, type.dtype))
