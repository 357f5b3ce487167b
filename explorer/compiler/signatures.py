"""The types of MLIR's values and functions."""

from __future__ import annotations

from typing import Any, NamedTuple

from explorer.compiler import listing
from explorer.compiler.mlir_tools import MlirModule
from explorer.lowering.syntax import MlirType


class FunctionType(NamedTuple):
    parameters: tuple[MlirType, ...]
    results: tuple[MlirType, ...]


Functions = dict[str, FunctionType]  # by name


def type_of(value: Any) -> MlirType:
    return MlirType.parse(str(value.type))


def public_functions(module: MlirModule) -> Functions:
    found, parsed = {}, module.parse()
    for function in listing.children(parsed.operation):
        attributes = function.attributes
        if function.name in ("func.func", "util.func") and listing.is_public(function):
            type = attributes["function_type"].value
            sides = (tuple(MlirType.parse(str(x)) for x in s) for s in (type.inputs, type.results))
            found[listing.symbol_of(function)] = FunctionType(*sides)
    return found
