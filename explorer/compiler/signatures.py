"""The types of MLIR's values and functions."""

from __future__ import annotations

from typing import Any, NamedTuple

from explorer.compiler import listing
from explorer.compiler.mlir_tools import MlirModule, bindings
from explorer.lowering.syntax import MlirType


class FunctionType(NamedTuple):
    parameters: tuple[MlirType, ...]
    results: tuple[MlirType, ...]


Functions = dict[str, FunctionType]  # by name


def type_of(value: Any) -> MlirType:
    return _described(value.type)


def public_functions(module: MlirModule) -> Functions:
    parsed = module.parse()
    public = (x for x in _functions_in(parsed) if listing.is_public(x))
    types = {listing.symbol_of(x): x.attributes["function_type"].value for x in public}
    return {
        name: FunctionType(*(tuple(map(_described, x)) for x in (type.inputs, type.results)))
        for name, type in types.items()
    }


def with_entry_point(module: MlirModule, name: str) -> MlirModule:
    """Returns the module with only this function public, and with what it does not use removed."""
    parsed = module.parse()
    for function in _functions_in(parsed):
        if (is_entry := listing.symbol_of(function) == name) != listing.is_public(function):
            word = "public" if is_entry else "private"
            function.attributes["sym_visibility"] = bindings().StringAttr.get(word, parsed.context)
    text = parsed.operation.get_asm(enable_debug_info=True)
    return module._replace(text=module.tools.run(text, "symbol-dce"))


def _functions_in(parsed: Any) -> list[Any]:
    return [x for x in listing.children(parsed.operation) if x.name in ("func.func", "util.func")]


def _described(type: Any) -> MlirType:
    ir = bindings()
    if not isinstance(type, ir.RankedTensorType | ir.MemRefType):
        return MlirType.parse(str(type))  # a scalar, or a torch type, which has no Python class
    shape = tuple(None if type.is_dynamic_size(size) else size for size in type.shape)
    return MlirType(str(type), str(type.element_type), shape)
