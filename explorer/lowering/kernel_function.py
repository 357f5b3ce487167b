"""A function of an MLIR kernel: what it takes, whether it fits an op, and its call."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from explorer.errors import CompileError, ExplorerError
from explorer.graph import Op, TensorType, Value
from explorer.lowering import syntax
from explorer.lowering.operands import Operands
from explorer.lowering.syntax import MlirType
from explorer.recording.shapes import schemas

_NEW_TENSORS = ("tensor.empty", "linalg.fill")
_WRITE_NOTHING = (
    *("arith.", "math.", "func.call", "tensor.empty", "tensor.cast", "tensor.pad"),
    *("tensor.collapse_shape", "tensor.expand_shape", "tensor.extract_slice"),
)


@dataclass(frozen=True)
class KernelFunction:
    """One function of an MLIR kernel, as the target of a lowered op."""

    name: str
    symbol: str
    definition: str  # with the functions that it calls
    parameters: tuple[MlirType, ...]
    results: tuple[MlirType, ...]
    arguments: tuple[str, ...]  # the op's argument that each takes, if not simply the next tensor
    requires: tuple[tuple[str, Any], ...]  # values that the op's other arguments must have
    flattens: bool  # leading dimensions that it has no room for are merged into one
    may_overwrite: bool  # whether the compiler might put a result in an argument's memory

    def print_call(self, op: Op, operands: Operands) -> list[str]:
        def cast(id: str, source: str, target: str) -> str:
            operation = f"tensor.cast {id} : {source} to {target}"
            return id if source == target else operands.define(operation)[0]

        ids = []
        for argument, parameter in zip(op.args, self.parameters, strict=True):
            if type(argument) is Value:
                id = operands.to_builtin(operands.ids[argument], argument.type)
                ids.append(cast(id, syntax.builtin_type(argument.type), parameter.text))
            else:
                is_float = parameter.element.startswith("f")
                number = syntax.float_literal(float(argument)) if is_float else int(argument)
                ids.append(operands.constant("c", f"arith.constant {number} : {parameter.text}"))
        takes, gives = (", ".join(p.text for p in side) for side in (self.parameters, self.results))
        call = f"func.call @{self.symbol}({', '.join(ids)}) : ({takes}) -> ({gives})"
        ids = operands.define(call, len(self.results))
        return [
            operands.from_builtin(cast(id, given.text, syntax.builtin_type(x.type)), x.type)
            for id, given, x in zip(ids, self.results, op.results, strict=True)
        ]


def functions_in(text: str, label: str) -> tuple[KernelFunction, ...]:
    """The public functions of a module, renamed so that they cannot clash with others."""
    from iree.compiler import ir

    try:
        module = syntax.parse(text)
    except ir.MLIRError as error:
        first = error.error_diagnostics[0]
        line = int(next(iter(re.findall(r":(\d+):\d+", str(first.location))), 0))
        shown = "".join(text.split("\n")[line - 1 : line]).strip()
        raise CompileError(f"{label}, line {line}: {first.message}\n    {shown}") from None
    suffix = hashlib.sha256(str(module).encode()).hexdigest()[:6]
    public = {}
    with module.context:
        for function in module.body.operations:
            name = ir.SymbolTable.get_symbol_name(function).value
            is_public = "sym_visibility" not in function.attributes
            if function.operation.name == "func.func" and is_public:
                public[name] = function
            symbol = f"{syntax.identifier(name)}_{suffix}"
            ir.SymbolTable.replace_all_symbol_uses(name, symbol, module.operation)
            ir.SymbolTable.set_symbol_name(function, symbol)
            function.attributes["sym_visibility"] = ir.StringAttr.get("private")
    if not public:
        raise ExplorerError(f"{label} has no public func.func to use as a kernel.")
    definition = "\n".join(
        f.operation.get_asm(use_local_scope=True) for f in module.body.operations
    )
    overwrites = any(map(_may_overwrite, _ops_in(module.operation)))
    return tuple(_describe(name, suffix, f, definition, overwrites) for name, f in public.items())


def _ops_in(operation: Any) -> Iterator[Any]:
    for region in operation.regions:
        for block in region.blocks:
            for child in block.operations:
                yield child.operation
                yield from _ops_in(child)


def _may_overwrite(op: Any) -> bool:
    """Unless the op is known to write no tensor, or only one that was made for it."""
    if not any(str(result.type).startswith("tensor<") for result in op.results):
        return False
    if op.name.startswith("linalg."):
        destinations = list(op.operands)[-len(op.results) :]
        return not all(getattr(x.owner, "name", "") in _NEW_TENSORS for x in destinations)
    return not op.name.startswith(_WRITE_NOTHING)


def _describe(
    name: str, suffix: str, function: Any, definition: str, may_overwrite: bool
) -> KernelFunction:
    attributes = function.attributes
    given: Any = (
        function.arg_attrs if "arg_attrs" in attributes else [()] * len(function.type.inputs)
    )
    arguments = [x["explorer.argument"].value if "explorer.argument" in x else "" for x in given]
    requires = attributes["explorer.requires"] if "explorer.requires" in attributes else ()  # noqa: SIM401
    return KernelFunction(
        f"kernel.{name}",
        f"{syntax.identifier(name)}_{suffix}",
        definition,
        tuple(map(_builtin, function.type.inputs)),
        tuple(map(_builtin, function.type.results)),
        tuple(arguments),
        tuple((each.name, each.attr.value) for each in requires),
        "explorer.flatten" in attributes,
        may_overwrite,
    )


def _builtin(type: Any) -> MlirType:
    if str(type).startswith("!torch"):
        raise ExplorerError(f"A kernel takes builtin types such as tensor<?xf32>, not {type}.")
    return MlirType.parse(str(type))


def _accepts(parameter: MlirType, type: TensorType) -> bool:
    element = syntax.signless(type.dtype) if type.dtype in syntax.ELEMENT_TYPES else None
    return parameter.element == element and parameter.admits(type.shape)


def fit(function: KernelFunction, op: Op) -> tuple[list[Any], list[TensorType]] | str:
    """The kernel's arguments and result types for this op, or why it cannot take the op."""
    bound = schemas.bind(op.target, op.args, op.kwargs)
    tensors = list(op.operands)
    for name, wanted in function.requires:
        rank = len(tensors[0].type.shape) if tensors and name == "dim" and wanted < 0 else 0
        if bound.get(name) != wanted and (not rank or bound.get(name) != wanted + rank):
            return f"it needs {name}={wanted}"
    arguments: list[Any] = []
    for parameter, name in zip(function.parameters, function.arguments, strict=True):
        argument = bound.get(name) if name else tensors and tensors[0]
        if type(argument) is Value and _accepts(
            parameter, merged(argument.type, parameter, function)
        ):
            tensors.remove(argument)
        elif parameter.shape is not None or not isinstance(argument, int | float):
            given = argument.type if type(argument) is Value else "nothing"
            return f"it takes {parameter.text} where the op has {given}"
        arguments.append(argument)
    if tensors:
        return f"it has no parameter for an operand of {tensors[0].type}"
    types = [
        merged(v.type, r, function) for v, r in zip(op.results, function.results, strict=False)
    ]
    if len(types) < len(function.results) or not all(map(_accepts, function.results, types)):
        return f"its results are not those of the op, {', '.join(str(v.type) for v in op.results)}"
    return arguments, types


def merged(type: TensorType, parameter: MlirType, function: KernelFunction) -> TensorType:
    if not function.flattens or parameter.shape is None or len(parameter.shape) < 2:
        return type
    split = max(0, len(type.shape) - len(parameter.shape) + 1)
    leading = TensorType(type.shape[:split], torch.bool).numel
    return TensorType((leading, *type.shape[split:]), type.dtype)
