"""Makes every change of dtype explicit, so that the compiler never has to guess at eager's rules.

Eager does the arithmetic of f16 and bf16 in f32, and the torch dialect confuses the signs of
narrow integers, so an op on a narrow type is done in a wide one between two casts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from explorer.graph import Op, Value
from explorer.lowering.expansion import result_types
from explorer.recording import torch_private
from explorer.recording.geometry import SYMBOLIC_NUMBERS
from explorer.recording.shapes import schemas

aten: Any = torch.ops.aten

_WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.bool: torch.int32,
    torch.uint8: torch.int32,
    torch.int8: torch.int32,
    torch.int16: torch.int32,
}
_MASKS = ("condition", "mask")
_PROMOTED_NUMBERS = ("self", "other", "exponent", "min", "max")
# These only move or select elements, or have a rule that handles narrow dtypes itself.
_KEEP_NARROW = {
    *(aten._to_copy, aten.to, aten.clone, aten.copy, aten.cat, aten.repeat, aten.flip),
    *(aten.slice_scatter, aten.select_scatter, aten.as_strided_scatter, aten._unsafe_view),
    *(aten.index, aten.index_select, aten.gather, aten.embedding, aten.any, aten.all),
    *(aten.logical_and, aten.logical_or, aten.logical_xor, aten.logical_not),
    *(aten.nextafter, aten.masked_fill, aten.isin, aten.searchsorted, aten.bucketize),
    *(aten.upsample_bilinear2d, aten.upsample_bicubic2d, aten._int_mm, aten._weight_int8pack_mm),
}
_BITWISE = {aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor, aten.bitwise_not}


def widened(dtype: torch.dtype) -> torch.dtype:
    return _WIDER.get(dtype, dtype)


def normalizer(op: Op) -> Callable[..., Any] | None:
    """Returns a function that restates the op with explicit casts, or None if it needs none."""
    target = op.target
    if target.overloadpacket in _KEEP_NARROW or schemas.role(target) is not schemas.Role.PURE:
        return None
    if target.namespace == "quantized_decomposed" or "fake_quant" in op.name:
        return None
    if schemas.is_factory(target) or not op.results or schemas.view_variant(target):
        return None
    if torch.Tag.pointwise in target.tags:
        return functools.partial(_pointwise, target)
    if type(op.args[0]) is Value or "dtype" in op.kwargs:
        return functools.partial(_non_pointwise, target)
    return None


def _pointwise(op: Any, *args: Any, **kwargs: Any) -> Any:
    arguments = schemas.bind(op, args, kwargs)
    formal = {name: type for name, type, _, _ in schemas.parameters(op)}
    operands = {
        name: x
        for name, x in arguments.items()
        if x is not None
        and name not in _MASKS
        and ("Tensor" in formal[name] or (name in _PROMOTED_NUMBERS and "number" in formal[name]))
    }
    result = result_types()[0].dtype
    common = torch_private.promoted_dtype(list(operands.values()))
    if result != torch.bool and (result.is_floating_point or not common.is_floating_point):
        common = result
    stays_bool = common == torch.bool and op.overloadpacket in {aten.where, *_BITWISE}
    wide = common if stays_bool else widened(common)

    def converted(name: str, x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            is_scalar = x.dim() == 0 and result != torch.bool and wide.is_floating_point
            return x.to(wide) if is_scalar else x.to(common).to(wide)
        if result == torch.bool and common != wide and not isinstance(x, SYMBOLIC_NUMBERS):
            with torch_private.plain_eager():  # a comparison is made in the narrow type
                exact = torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None)
                x = exact.to(common).item()
        if "Tensor" in formal[name]:
            return torch.scalar_tensor(x, dtype=wide)
        if isinstance(x, SYMBOLIC_NUMBERS) or stays_bool:
            return x
        return float(x) if wide.is_floating_point else int(x)

    changed = {name: converted(name, x) for name, x in operands.items()}
    if all(_is_same(changed[name], x) for name, x in operands.items()):
        return NotImplemented
    if isinstance(arguments.get("alpha"), bool):
        changed["alpha"] = int(arguments["alpha"])
    return schemas.call_by_name(op, arguments | changed)


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (type(new) is type(old) and isinstance(old, int | float))


def _non_pointwise(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Widens the first operand, and those of its dtype. The others are masks or indices."""
    arguments = schemas.bind(op, args, kwargs)
    first = args[0]
    if not isinstance(first, torch.Tensor):
        return NotImplemented
    if arguments.get("dtype") is not None and "dtype" in kwargs:
        asked = arguments["dtype"]
        wide = widened(asked) if asked.is_floating_point else torch.int64
        return schemas.call_by_name(
            op, arguments | {"dtype": None, next(iter(arguments)): first.to(asked).to(wide)}
        )
    if first.dtype not in _WIDER:
        return NotImplemented

    def widen(name: str, x: Any) -> Any:
        if isinstance(x, torch.Tensor) and x.dtype == first.dtype and name not in _MASKS:
            return x.to(widened(x.dtype))
        if first.dtype == torch.bool and name == "value" and isinstance(x, int | float):
            return int(bool(x))
        return x

    return schemas.call_by_name(op, {name: widen(name, x) for name, x in arguments.items()})
