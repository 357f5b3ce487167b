"""A stage as a graph: the ops that compute or move tensors, across all of a program's parts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from explorer.analysis.ir.segment_ir import Build, Unit
from explorer.analysis.ir.stage_text import Page, StageOp, started_by
from explorer.compiler import listing
from explorer.compiler.listing import Entry, Listing
from explorer.compiler.signatures import type_of
from explorer.graph import Graph, Op, TensorType, Value

# Ops that hand their operands on, to results of another type.
_CONVERSIONS = (
    *("hal.tensor.", "torch_c.", "tensor.cast", "memref.cast", "util.optimization_barrier"),
    *("torch.prim.ListConstruct", "flow.tensor.tie_shape"),
)
_VIEWS = ("memref.subview", "memref.expand_shape", "memref.collapse_shape", "memref.re")
_UNSHOWN = (
    *("tensor.empty", "tensor.dim", "memref.dim", "memref.alloc", "memref.dealloc"),
    *("arith.constant", "memref.get_global", "torch.vtensor.literal"),
)


def graph_of(build: Build, listings: Sequence[Listing], page: Page) -> Graph:
    """`listings` has one for each unit, and `page` is made from them."""
    flow = _Dataflow(build)
    texts = iter(listings)
    for part in build.parts:
        if isinstance(part, Unit):
            flow.add_unit(part, next(texts), page)
            continue
        for op in part.ops:
            operands = tuple(map(flow.current, op.operands))
            flow.ops.append(replace(page.entries[op], args=operands, results=op.results))
    outputs = tuple(map(flow.current, build.outputs or flow.returned))
    made = {result for op in flow.ops for result in op.results}
    used = [*(operand for op in flow.ops for operand in op.operands), *outputs]
    inputs = tuple(x for x in dict.fromkeys([*build.names, *used]) if x not in made)
    names = {x: flow.names.get(x, f"input{index}") for index, x in enumerate(inputs)}
    return Graph(inputs, tuple(flow.ops), outputs, names, build.weights)


class _Dataflow:
    def __init__(self, build: Build) -> None:
        self.ops: list[Op] = []
        self.names = dict(build.names)
        self._argument_names = build.argument_names
        self.returned: list[Value] = []
        self._computed: dict[Value, Value] = {}  # what stands for each output of a unit
        self._held: dict[Any, tuple[Value, ...]] = {}  # by MLIR value; a buffer's changes

    def current(self, value: Value) -> Value:
        return self._computed.get(value, value)

    def add_unit(self, unit: Unit, text: Listing, page: Page) -> None:
        function = text.function(unit.function)
        if function is None or not function.children:
            return
        self._held = {}
        for index, argument in enumerate(listing.body_of(function.operation).arguments):
            if index < len(unit.graph.inputs):
                self._held[argument] = (self.current(unit.graph.inputs[index]),)
            elif not str(argument.type).startswith("!hal.fence"):
                self._held[argument] = (value := _value(argument),)
                self.names[value] = self._argument_names.get(index, f"arg{index}")
        has_tensors = any(
            _is_shaped(x) for entry in function.walk() for x in entry.operation.operands
        )
        *body, last = function.children
        for entry in body:
            self._add(entry, page.entries[entry], has_tensors)
        returned = [self._read([operand]) for operand in last.operation.operands]
        self.returned = [values[0] for values in returned if values]
        pairs = zip(unit.graph.outputs, returned, strict=False)
        self._computed.update((output, values[0]) for output, values in pairs if values)

    def _add(self, entry: Entry, op: StageOp, has_tensors: bool) -> None:
        operation = entry.operation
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
            values = tuple(map(_value, written))
            self._held.update((x, (value,)) for x, value in zip(written, values, strict=True))
            if values:
                label = {"label": text} if (text := _label(entry, op)) else {}
                self.ops.append(replace(op, args=read, results=values, kwargs=label))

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
    return " ".join(distinct[:4]) + " ..." * (len(distinct) > 4)


def short_name(kernel: str) -> str:
    """Without the name of the function, which all kernels share."""
    return kernel.replace("graph$async_", "").removesuffix("_dispatch_tensor_store").lstrip("_")
