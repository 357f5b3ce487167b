"""A stage as a graph: the ops that compute or move tensors, across all of a program's parts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from explorer.analysis.ir.program_ir import ProgramIr, SegmentIr
from explorer.analysis.ir.stage_text import StageOp, StageText, started_by
from explorer.compiler import listing
from explorer.compiler.listing import Entry, Listing
from explorer.compiler.signatures import type_of
from explorer.graph import Graph, Op, TensorType, Value

# Ops that hand their operands on, to results of another type.
_CONVERSIONS = (
    *("hal.tensor.", "torch_c.", "tensor.cast", "memref.cast", "util.optimization_barrier"),
    *("torch.prim.ListConstruct", "flow.tensor.tie_shape"),
)
_CONTROL_FLOW = ("scf.if", "scf.for", "scf.while")
_VIEWS = ("memref.subview", "memref.expand_shape", "memref.collapse_shape", "memref.re")
_UNSHOWN = (
    *("tensor.empty", "tensor.dim", "memref.dim", "memref.alloc", "memref.dealloc"),
    *("arith.constant", "memref.get_global", "torch.vtensor.literal"),
)


def graph_of(program: ProgramIr, listings: Sequence[Listing], linked: StageText) -> Graph:
    """`listings` has one for each segment, and `linked` is made from them."""
    flow = _Dataflow(program)
    texts = iter(listings)
    for part in program.parts:
        if isinstance(part, SegmentIr):
            flow.add_segment(part, next(texts), linked)
            continue
        for op in part.ops:
            operands = tuple(map(flow.current, op.operands))
            flow.ops.append(replace(linked.entries[op], args=operands, results=op.results))
    outputs = tuple(map(flow.current, program.outputs or flow.returned))
    made = {result for op in flow.ops for result in op.results}
    used = [*(operand for op in flow.ops for operand in op.operands), *outputs]
    inputs = tuple(x for x in dict.fromkeys([*program.names, *used]) if x not in made)
    names = {x: flow.names.get(x, f"input{index}") for index, x in enumerate(inputs)}
    return Graph(inputs, tuple(flow.ops), outputs, names, program.weights)


class _Dataflow:
    def __init__(self, program: ProgramIr) -> None:
        self.ops: list[Op] = []
        self.names = dict(program.names)
        self._argument_names = program.argument_names
        self.returned: list[Value] = []
        self._computed: dict[Value, Value] = {}  # what stands for each output of a unit
        self._held: dict[Any, tuple[Value, ...]] = {}  # by MLIR value; a buffer's changes

    def current(self, value: Value) -> Value:
        return self._computed.get(value, value)

    def add_segment(self, segment: SegmentIr, text: Listing, linked: StageText) -> None:
        function = text.function(segment.function)
        if function is None or not function.children:
            return
        self._held = {}
        for index, argument in enumerate(listing.body_of(function.operation).arguments):
            if index < len(segment.graph.inputs):
                self._held[argument] = (self.current(segment.graph.inputs[index]),)
            elif not str(argument.type).startswith("!hal.fence"):
                self._held[argument] = (value := _value(argument),)
                self.names[value] = self._argument_names.get(index, f"arg{index}")
        has_tensors = any(
            _is_shaped(x) for entry in function.walk() for x in entry.operation.operands
        )
        *body, last = function.children
        for entry in body:
            self._add(entry, linked, has_tensors)
        returned = [self._read([operand]) for operand in last.operation.operands]
        self.returned = [values[0] for values in returned if values]
        pairs = zip(segment.graph.outputs, returned, strict=False)
        self._computed.update((output, values[0]) for output, values in pairs if values)

    def _add(self, entry: Entry, linked: StageText, has_tensors: bool) -> None:
        operation, op = entry.operation, linked.entries[entry]
        results = list(operation.results)
        if entry.name == "hal.tensor.barrier":
            self._held.update(
                (x, self._read([y])) for x, y in zip(results, operation.operands, strict=False)
            )
        elif entry.name.startswith(_CONVERSIONS):
            self._held.update(dict.fromkeys(results, self._read(list(operation.operands))))
        elif not entry.name.startswith((*_UNSHOWN, *_VIEWS)) and not started_by(entry):
            read = self._read([x for inner in entry.walk() for x in inner.operation.operands])
            written = [x for x in results if _is_shaped(x) or not has_tensors]
            written += memrefs_written(entry)
            regions = self._regions(entry, linked, has_tensors) if results else ()
            values = tuple(map(_value, written))
            self._held.update((x, (value,)) for x, value in zip(written, values, strict=True))
            if values:
                label = {"label": text} if (text := _label(entry, op)) else {}
                self.ops.append(
                    replace(op, args=read, results=values, kwargs=label, regions=regions)
                )

    def _regions(self, entry: Entry, linked: StageText, has_tensors: bool) -> tuple[Graph, ...]:
        """Of control flow. A region's inputs are its arguments, then what it reads from outside."""
        found, outer = [], self.ops
        for region in entry.operation.regions if entry.name in _CONTROL_FLOW else ():
            for block in region.blocks:
                own = {x.operation for x in block.operations}
                arguments = {x: (_value(x),) for x in block.arguments}
                self.ops = []
                self._held.update(arguments)
                for inner in (x for x in entry.children if x.operation in own):
                    self._add(inner, linked, has_tensors)
                outputs = self._read(list(list(block.operations)[-1].operands))
                made = {result for op in self.ops for result in op.results}
                read = (*self._read(list(arguments)), *(x for y in self.ops for x in y.operands))
                inputs = tuple(x for x in dict.fromkeys((*read, *outputs)) if x not in made)
                found.append(Graph(inputs, tuple(self.ops), outputs))
        self.ops = outer
        return tuple(found)

    def _read(self, operands: Sequence[Any]) -> tuple[Value, ...]:
        held = (self._held.get(_base(operand), ()) for operand in operands)
        return tuple(dict.fromkeys(value for values in held for value in values))


def _is_shaped(value: Any) -> bool:
    return type_of(value).shape is not None


def _value(value: Any) -> Value:
    type = type_of(value)
    if type.shape is None or type.dtype is None:
        return Value(type.text)  # type: ignore[arg-type]
    return Value(
        TensorType(tuple("?" if size is None else size for size in type.shape), type.dtype)
    )


def memrefs_written(entry: Entry) -> list[Any]:
    return list(dict.fromkeys(map(_base, _buffers_written(entry))))


def _base(value: Any) -> Any:
    """The memref that a view looks into."""
    maker = getattr(value.owner, "operation", None)
    return _base(maker.operands[0]) if maker and maker.name.startswith(_VIEWS) else value


def _buffers_written(entry: Entry) -> Iterator[Any]:
    for inner in entry.walk():
        buffers = [x for x in inner.operation.operands if str(x.type).startswith("memref")]
        if inner.name.endswith((".store", ".transfer_write", ".copy")):
            yield from buffers[-1:]
        elif inner.name == "linalg.generic" and buffers:
            yield from buffers[-len(inner.children[-1].operation.operands) :]
        elif inner.name.startswith("linalg."):
            yield from buffers[-1:]


def _label(entry: Entry, op: StageOp) -> str:
    """A kernel's name, or what a generic op computes."""
    if op.kernel and not entry.children:
        return short_name(op.kernel)
    steps = [x.name.partition(".")[2] for x in entry.walk() if x.name.startswith(("arith", "math"))]
    distinct = list(dict.fromkeys(steps)) if entry.children else []
    return " ".join(distinct if len(distinct) <= 4 else [*distinct[:4], "..."])


def short_name(kernel: str) -> str:
    """Without the name of the function, which all kernels share."""
    return kernel.replace("graph$async_", "").removesuffix("_dispatch_tensor_store").lstrip("_")
