"""Which buffers an MLIR op aliases, and which it writes."""

from __future__ import annotations

import contextlib
from typing import Any

from explorer.compiler.listing import Entry
from explorer.compiler.mlir_tools import bindings


def is_buffer(value: Any) -> bool:
    return str(value.type).startswith(("memref<", "!llvm.ptr"))


def is_view(operation: Any) -> bool:
    sides = operation.operands, operation.results
    is_alias = all(len(side) and is_buffer(side[0]) for side in sides)
    return is_alias and not operation.regions and not operation.name.endswith(("load", "call"))


def base_of(value: Any) -> Any:
    """Returns the buffer that a view aliases."""
    while (maker := getattr(value.owner, "operation", None)) is not None and is_view(maker):
        value = maker.operands[0]
    return value


def written_by(entry: Entry) -> list[Any]:
    """Returns the buffers that an op itself writes, without those that its regions write."""
    operation = entry.operation
    if not (buffers := [x for x in operation.operands if is_buffer(x)]):
        return []
    ir = bindings()
    with contextlib.suppress(ValueError):  # the op does not state its effects
        effects = ir.MemoryEffectsOpInterface(operation, operation.context).get_effects()
        written = [x.value for x in effects if x.effect == ir.MemoryEffect.Write]
        return [x for x in buffers if x in filter(None, written)]
    if entry.name == "linalg.generic":
        return buffers[-len(entry.children[-1].operation.operands) :]
    if operation.results or entry.name.endswith(("dealloc", "return", "yield", "br")):
        return []
    return buffers if entry.name.endswith("call") else buffers[-1:]


def memrefs_written(entry: Entry) -> list[Any]:
    return list(dict.fromkeys(base_of(x) for inner in entry.walk() for x in written_by(inner)))
