"""Matches a call's arguments to one of an opened file's functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from explorer.analysis.ir.stage_ir import which_function
from explorer.compiler.signatures import Functions
from explorer.errors import GuardError, Mismatch
from explorer.graph import Graph, TensorType, is_symbolic
from explorer.lowering.syntax import MlirType


def in_order(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Returns the arguments as tensors and numbers, in the order of the parameters' `names`."""
    rest = names[len(args) :]
    if kwargs and set(kwargs) != set(rest):
        message = f"The inputs are {', '.join(names)}, and the call names {', '.join(kwargs)}."
        raise GuardError(message, [Mismatch("structure", "", tuple(rest), tuple(kwargs))])
    given = [*args, *(kwargs[name] for name in rest if kwargs)]
    return [x if isinstance(x, int | float) else as_host_tensor(x) for x in given]


def function_for(functions: Functions, given: Sequence[Any]) -> str:
    """Returns `main` if it takes the arguments, and otherwise the only function that does."""
    names = [name for name, signature in functions.items() if takes(signature.parameters, given)]
    if "main" in names or len(names) == 1:
        return "main" if "main" in names else names[0]
    if names:
        raise which_function(names)
    offered = "".join(
        f"\n  @{name}({', '.join(type.text for type in signature.parameters)})"
        for name, signature in functions.items()
    )
    came = [TensorType.of(x) if torch.is_tensor(x) else x for x in given]
    mismatch = Mismatch("type", "", [x.parameters for x in functions.values()], came)
    raise GuardError(
        f"No function takes ({', '.join(map(str, came))}). There are:{offered}", [mismatch]
    )


def require_equal_sizes(declared: Graph, given: Sequence[Any]) -> None:
    """Raises `GuardError` if dimensions that an ONNX file names alike differ in size."""
    first: dict[Any, tuple[str, int]] = {}
    for value, tensor in zip(declared.inputs, given, strict=False):
        name = declared.names[value]
        for dim, size in zip(value.type.shape, getattr(tensor, "shape", ()), strict=False):
            other, known = first.setdefault(dim, (name, size)) if is_symbolic(dim) else ("", size)
            if known != size:
                message = f"The size {dim} is {known} in {other}, and {size} in {name}."
                raise GuardError(message, [Mismatch("size", name, known, size)])


def as_host_tensor(argument: Any) -> torch.Tensor:
    try:
        is_array = hasattr(argument, "__array__") and not torch.is_tensor(argument)
        tensor = torch.as_tensor(argument.__array__().copy() if is_array else argument)
        return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    except (TypeError, ValueError, RuntimeError):
        message = f"MLIR takes tensors and numbers, not a {type(argument).__name__}."
        raise GuardError(message, [Mismatch("type", "", torch.Tensor, type(argument))]) from None


def takes(parameters: Sequence[MlirType], arguments: Sequence[Any]) -> bool:
    def fits(type: MlirType, given: Any) -> bool:
        if isinstance(given, torch.Tensor):
            return given.dtype == type.dtype and type.admits(given.shape)
        is_scalar = type.shape is None and type.dtype is not None
        return is_scalar and (isinstance(given, int) or type.element.startswith(("f", "bf")))

    return len(arguments) == len(parameters) and all(map(fits, parameters, arguments))
