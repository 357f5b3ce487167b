"""Our own lowerings: for ops that have none, and where the compiler's would differ from eager."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from explorer.graph import Op
from explorer.lowering.expansion import CannotLower, result_types, torch_shape
from explorer.lowering.rules import (  # noqa: F401 (each registers its rules)
    arithmetic,
    convolution,
    elementary,
    indexing,
    layers,
    movement,
    pooling,
    quantization,
    reductions,
    resizing,
    sampling,
)
from explorer.lowering.rules.registry import RULES, WORKAROUNDS, aten
from explorer.recording import host, torch_private
from explorer.recording.shapes import schemas
from explorer.target import Fault, Target

# The compiler has no accurate f64 form of these, and neither do we.
_ONLY_F32 = {aten.asin, aten.acos, aten.atan, aten.erf, aten.gelu}
# Besides core ATen, only these are known to mean in the torch dialect what they mean in eager.
_ALSO_TRUSTED = {aten.to.dtype, aten.broadcast_to.default, aten.max_pool2d.default}


# Core ops that the torch dialect gets wrong or fails on, where PyTorch's decomposition works.
_DECOMPOSED = """elu leaky_relu _log_softmax _native_batch_norm_legit.no_stats col2im
    native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d"""
for _name in _DECOMPOSED.split():
    _op: Any = torch_private.find_op(f"aten.{_name}")
    RULES[_op] = torch_private.DECOMPOSITIONS[_op]


def rule_for(op: Op, target: Target) -> Callable[..., Any] | None:
    rules = [x for fault, x in WORKAROUNDS.get(op.target, {}).items() if fault in target.faults]
    own = RULES.get(op.target) or RULES.get(op.name)
    if general := own or ("_copy" in op.name and schemas.view_variant(op.target)):
        rules.append(general)

    def first_to_accept(*args: Any, **kwargs: Any) -> Any:
        results = (each(*args, **kwargs) for each in rules)
        return next((x for x in results if x is not NotImplemented), NotImplemented)

    return first_to_accept if rules else None


def is_trusted(op: Op) -> bool:
    is_core = torch.Tag.core in op.target.tags and op.target is not aten._embedding_bag.default
    return is_core or op.target in _ALSO_TRUSTED


def require_precise(op: Op, target: Target) -> None:
    packet, lacks_f64 = op.target.overloadpacket, Fault.F64_FUNCTIONS in target.faults
    if lacks_f64 and packet in _ONLY_F32 and op.results[0].type.dtype == torch.float64:
        raise CannotLower(f"the compiler has no f64 {packet.__name__}")


def for_empty_operands(op: Op) -> Callable[..., Any] | None:
    """Returns an expansion to constants for an op whose operands are all empty, or None."""
    types = [operand.type for operand in op.operands]
    if not types or not all(0 in type.shape and type.is_static for type in types):
        return None

    def constant(*args: Any, **kwargs: Any) -> Any:
        def empty(leaf: Any) -> Any:
            is_tensor = leaf in op.operands
            return torch.empty(leaf.type.shape, dtype=leaf.type.dtype) if is_tensor else leaf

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
