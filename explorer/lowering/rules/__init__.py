"""Our own lowerings: for ops that have none, and where the compiler's would differ from eager."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from explorer.graph import Op
from explorer.lowering.expansion import CannotLower, result_types, torch_shape
from explorer.lowering.rules import (
    arithmetic,
    convolution,
    elementary,
    indexing,
    layers,
    movement,
    pooling,
    reductions,
    resizing,
    sampling,
)
from explorer.lowering.rules.registry import RULES, aten
from explorer.recording import host, torch_private
from explorer.recording.shapes import schemas

__all__ = [
    "arithmetic",
    "convolution",
    "elementary",
    "indexing",
    "layers",
    "movement",
    "pooling",
    "reductions",
    "resizing",
    "sampling",
]

# IREE has no f64 routines for these: it either fails to link or rounds through f32.
_ONLY_F32 = {aten.asin, aten.acos, aten.atan, aten.erf, aten.gelu}
# Besides core ATen, only these are known to mean in the torch dialect what they mean in eager.
_ALSO_TRUSTED = {aten.to.dtype, aten.broadcast_to.default, aten.max_pool2d.default}


def rule_for(op: Op) -> Callable[..., Any] | None:
    if op.target in RULES:
        return RULES[op.target]
    return schemas.view_twin(op.target) if "_copy" in op.name else None


def is_trusted(op: Op) -> bool:
    is_core = torch.Tag.core in op.target.tags and op.target is not aten._embedding_bag.default
    return is_core or op.target in _ALSO_TRUSTED


def require_precise(op: Op) -> None:
    packet = op.target.overloadpacket
    if packet in _ONLY_F32 and op.results[0].type.dtype == torch.float64:
        raise CannotLower(f"the compiler has no f64 {packet.__name__}")


def for_empty_operands(op: Op) -> Callable[..., Any] | None:
    """An op whose operands are all empty, such as a sum of nothing, gives a constant."""
    types = [operand.type for operand in op.operands]
    if not types or not all(0 in type.shape and type.is_static for type in types):
        return None

    def constant(*args: Any, **kwargs: Any) -> Any:
        def empty(leaf: Any) -> Any:
            return (
                torch.empty(leaf.type.shape, dtype=leaf.type.dtype) if leaf in op.operands else leaf
            )

        with torch_private.plain_eager():
            results = [result.flatten() for result in host.run(op, empty, {})]
            if "empty" not in op.name and any(len(r.nan_to_num().unique()) > 1 for r in results):
                return NotImplemented
            fills = [r[0].item() if len(r) and "empty" not in op.name else 0 for r in results]
        filled = [
            torch.full(torch_shape(t), x, dtype=t.dtype)
            for t, x in zip(result_types(), fills, strict=True)
        ]
        for position in op.absent:
            filled.insert(position, None)  # type: ignore[arg-type]
        return filled

    return constant
