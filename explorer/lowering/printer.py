"""Writes a graph as MLIR in the torch dialect.

We print the text ourselves because IREE's FX importer cannot name values, call a kernel of ours,
or take a graph without FakeTensors, and because importing took longer than tracing.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from explorer.graph import Graph, LinkedText, Op, Value, is_symbolic
from explorer.graph.names import unique
from explorer.graph.text import printable
from explorer.lowering import syntax
from explorer.lowering.control_flow import print_regions
from explorer.lowering.kernel_function import KernelFunction
from explorer.lowering.launches import KernelLaunch
from explorer.lowering.library.call import LibraryCall
from explorer.lowering.operands import Operand, Operands
from explorer.lowering.primitives import Primitive
from explorer.recording.shapes import schemas
from explorer.recording.torch_private import OpOverload

ENTRY_POINT = "graph"
# A location is HANDLE_FILE:handle:position, where position counts the printed graph's `all_ops`.
HANDLE_FILE = "handle"

SelfPrinting = KernelFunction | KernelLaunch | Primitive | LibraryCall


def for_reading(graph: Graph) -> LinkedText:
    """Prints with the inputs' names, and a comment wherever the source line changes."""
    return _Function(graph, for_compiler=False).text()


def for_compiler(graph: Graph, module_attributes: str = "") -> str:
    """Prints with debug handles as locations, and nothing that depends on a name or a file."""
    text = str(_Function(graph, for_compiler=True).text())
    return f"module attributes {{{module_attributes}}} {{ {text}}}" if module_attributes else text


def is_in_dialect(op: Op) -> bool:
    """Whether the torch dialect has this op, for these types."""
    graph = Graph(tuple(dict.fromkeys(op.operands)), (), ())
    function = _Function(graph, for_compiler=False)
    return isinstance(op.target, OpOverload) and not function.call(op).startswith("torch.operator")


class _Function:
    def __init__(self, graph: Graph, for_compiler: bool) -> None:
        self._graph, self._for_compiler = graph, for_compiler
        self._kernels: dict[str, None] = {}
        self._positions = {op: position for position, op in enumerate(graph.all_ops)}
        self._handles: dict[int, tuple[int, ...]] = {}  # by the line of the body
        self._comment, self._at_load = "", set(graph.ancestors(graph.at_load))
        self._operands = Operands(graph.inputs, self._input_ids())

    def text(self) -> LinkedText:
        graph, operands = self._graph, self._operands
        for op in graph.ops:
            self._print(op)
        ids, types = map(", ".join, _columns([operands.of(value) for value in graph.outputs]))
        text = LinkedText()
        text.add(f"func.func @{ENTRY_POINT}(")
        for value in graph.inputs:
            comma = "" if value is graph.inputs[-1] else ","
            text.add(f"    {self._parameter(value)}{comma}", parameter=graph.names.get(value))
        text.add(f") -> ({types}) {{", *(f"  {line}" for line in operands.constants))
        for number, line in enumerate(operands.body, 1):
            text.add(f"  {line}", handles=self._handles.get(number, ()))
        kernels = (line for kernel in self._kernels for line in kernel.split("\n"))
        text.add(f"  return {ids} : {types}" if ids else "  return", "}", *kernels, "")
        return text

    def call(self, op: Op) -> str:
        """Returns the right-hand side of the op's line."""
        arguments = self._arguments(op)
        results = [syntax.torch_type(result.type) for result in op.results]
        for position in op.absent:
            results.insert(position, "!torch.none")
        name = f"torch.{op.name}" if isinstance(op.target, OpOverload) else op.name
        ids, types = (", ".join(column) for column in _columns(arguments))
        if op.name.startswith("aten.") and _parses(name, _columns(arguments)[1], tuple(results)):
            return _dialect_form(name, ids, types, results)
        signature = f"({types}) -> ({', '.join(results)})"
        return f"torch.operator {syntax.quoted(name)}({ids}) : {signature}"

    def _print(self, op: Op) -> None:
        operands = self._operands
        if self._for_compiler:
            operands.location = f' loc("{HANDLE_FILE}":{op.handle}:{self._positions[op]})'
        elif (comment := _comment(op) + ", once at load" * (op in self._at_load)) != self._comment:
            operands.body.append(comment)
            self._comment = comment
        if isinstance(op.target, KernelFunction):
            self._kernels[op.target.definition] = None
        elif isinstance(op.target, KernelLaunch):
            self._kernels[op.target.executable.text] = None
        elif isinstance(op.target, LibraryCall):
            self._kernels[op.target.launch(op).executable.text] = None
        if isinstance(op.target, SelfPrinting):
            ids = op.target.print_call(op, operands)
        elif op.regions:
            ids = print_regions(op, operands, self._print)
        elif self._for_compiler and _is_literal(op):
            ids = [operands.literal(op.args[0], op.results[0].type.dtype)[0]]
        else:
            defined = operands.define(self.call(op), len(op.results) + len(op.absent))
            ids = [id for position, id in enumerate(defined) if position not in op.absent]
        operands.ids.update(zip(op.results, ids, strict=True))
        self._handles[len(operands.body)] = op.handles

    def _arguments(self, op: Op) -> list[Operand]:
        if not isinstance(op.target, OpOverload):
            return [self._operands.of(argument) for argument in (*op.args, *op.kwargs.values())]
        bound = schemas.bind(op.target, op.args, op.kwargs)
        formal = schemas.parameters(op.target)
        return [self._operands.of(bound[name], type) for name, type, _, _ in formal]

    def _input_ids(self) -> list[str]:
        taken: dict[str, None] = {}
        for index, value in enumerate(self._graph.inputs):
            taken[unique(syntax.identifier(self._name(value) or f"arg{index}"), taken)] = None
        return [f"%{id}" for id in taken]

    def _parameter(self, value: Value) -> str:
        id, type = self._operands.of(value)
        name = self._name(value)
        if not name or id == f"%{name}":
            return f"{id}: {type}"
        return f"{id}: {type} {{explorer.name = {syntax.quoted(name)}}}"

    def _name(self, value: Value) -> str:
        return "" if self._for_compiler else self._graph.names.get(value, "")


def _comment(op: Op) -> str:
    phase = "" if op.source.phase == "forward" else f" ({op.source.phase})"
    return f"// {printable(str(op.source))}{phase}"


def _is_literal(op: Op) -> bool:
    return op.target is torch.ops.aten.scalar_tensor.default and not is_symbolic(op.args[0])


def _columns(operands: Sequence[Operand]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return tuple(id for id, _ in operands), tuple(type for _, type in operands)


def _dialect_form(name: str, ids: str, types: str, results: Sequence[str]) -> str:
    return f"{name} {ids} : {types}" + (f" -> {', '.join(results)}" if results else "")


@functools.lru_cache(maxsize=16384)
def _parses(name: str, types: tuple[str, ...], results: tuple[str, ...]) -> bool:
    """Whether the op parses. The dialect lags behind PyTorch, so only its parser can tell."""
    from iree.compiler import ir

    if not syntax.context().is_registered_operation(name):
        return False
    parameters = ", ".join(f"%a{i}: {type}" for i, type in enumerate(types))
    ids = ", ".join(f"%a{i}" for i in range(len(types)))
    line = _dialect_form(name, ids, ", ".join(types), results)
    defined: Any = f"%r:{len(results)} = " if results else ""
    try:
        syntax.parse(f"func.func @f({parameters}) {{\n{defined}{line}\nreturn\n}}")
    except ir.MLIRError:
        return False
    return True
