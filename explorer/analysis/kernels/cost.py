"""The FLOPs and bytes of a graph's ops. What cannot be counted is None, never 0.

A multiply-add is two FLOPs. Any other arithmetic op on floats, even `exp`, is one.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

from explorer.graph import Op, Value, is_symbolic, map_arguments
from explorer.graph.sizes import Resizer
from explorer.lowering.library.call import LibraryCall
from explorer.recording.shapes import schemas
from explorer.recording.torch_private import OpOverload

SOFTMAX_FLOPS = 5
# FLOPs for each element of the first operand, as the usual formulas have them.
_PER_ELEMENT = {
    **{"softmax": SOFTMAX_FLOPS, "layer_norm": 7, "group_norm": 7, "batch_norm": 2, "mean": 1},
    **{"mse_loss": 3, "l1_loss": 3, "huber_loss": 3, "binary_cross_entropy": 7, "adaptive_": 1},
}
_RECURRENT = ("lstm", "gru")
_MOVES = (
    *("clone", "copy", "cat", "stack", "embedding", "index", "gather", "select", "slice", "pad"),
    *("flip", "repeat", "tril", "triu", "full", "zeros", "ones", "empty", "fill", "arange"),
    *("lift", "tensor", "view"),
)
_ADDS = ("add", "reduce", "bag")  # as in index_add
_VIEWS = ("aten.view.", "aten.permute.", "aten.expand.", "flow.tensor.reshape")


class Work(NamedTuple):
    flops: int | None
    matmul_flops: int | None  # of matmuls, convolutions and attention
    bytes: int | None  # each operand read once and each result written once

    def times(self, count: int | None) -> Work:
        return Work(*(x and (None if count is None else x * count) for x in self))


def total(amounts: Iterable[int | None]) -> int | None:
    listed = list(amounts)
    return None if None in listed else sum(filter(None, listed))


def most(amounts: Iterable[int | None]) -> int | None:
    listed = list(amounts)
    return None if None in listed else max(filter(None, listed), default=0)


def is_view(op: Op) -> bool:
    if isinstance(op.target, OpOverload):
        return schemas.role(op.target) is schemas.Role.VIEW
    return op.name.startswith(_VIEWS)  # the lowered ops of a saved program have only names


def is_pointwise(op: Op) -> bool:
    return torch.Tag.pointwise in getattr(op.target, "tags", ())


def without_views(ops: Sequence[Op]) -> Sequence[Op]:
    """Returns the ops that describe a kernel. A view does only if the kernel has nothing else."""
    return [op for op in ops if not is_view(op)] or ops


def flops(op: Op) -> int | None:
    """Returns the FLOPs of a recorded op, by the usual formulas."""
    if stated := stated_flops(op):
        return stated[0]
    if not isinstance(op.target, OpOverload) or not _is_static(op):
        return None
    if formula := flop_registry.get(op.target.overloadpacket):
        args, kwargs = map_arguments(_as_meta, op.args, op.kwargs)
        results = [_as_meta(result) for result in op.results]
        for position in op.absent:
            results.insert(position, None)
        return int(formula(*args, **kwargs, out_val=results if len(results) > 1 else results[0]))
    name = op.name.split(".")[1].strip("_")
    if "scaled_dot_product" in name:
        return _attention_flops(op, "backward" in name)
    if name in _RECURRENT:  # its matmuls
        weights = sum(x.type.numel for x in op.args[2] if len(x.type.shape) == 2)
        return int(2 * math.prod(op.args[0].type.shape[:2]) * weights)
    if is_view(op) or (set(words := name.split("_")) & set(_MOVES) and words[-1] not in _ADDS):
        return 0
    if name.startswith("nll_loss"):
        return int(op.operands[1 + ("backward" in name)].type.numel)  # one for each target
    if pool := re.match(r"(?:max|avg)_pool(\d)d", name):
        window = schemas.bind(op.target, op.args, op.kwargs)["kernel_size"]
        outputs = op.operands[0] if "backward" in name else op.results[0]
        return int(outputs.type.numel * math.prod(window) ** (int(pool[1]) // len(window)))
    if is_pointwise(op):
        return int(op.results[0].type.numel)
    each = next((count for part, count in _PER_ELEMENT.items() if part in name), None)
    if each or torch.Tag.reduction in op.target.tags:
        return int(op.operands[0].type.numel * (each or 1))
    return None


def stated_flops(op: Op, resizer: Resizer | None = None) -> tuple[int, ...] | None:
    """Returns all FLOPs and those of matmuls, if the op is one of our kernels."""
    counts = op.target.flops if type(op.target) is LibraryCall else ()
    counts = tuple(map(resizer.leaf, counts)) if resizer else counts
    return tuple(map(int, counts)) if counts and not any(map(is_symbolic, counts)) else None


def is_product(op: Op) -> bool:
    """Whether it is a matmul, a convolution, attention or a recurrent layer."""
    packet = getattr(op.target, "overloadpacket", None)
    is_recurrent = getattr(packet, "__name__", "") in _RECURRENT
    return packet in flop_registry or "scaled_dot_product" in op.name or is_recurrent


def main_op(ops: Sequence[Op], has_matmul: bool) -> Op | None:
    """Returns the op with the most FLOPs among those that a kernel computes or finishes.

    A kernel that does no matmul holds at most a matmul's bias, so any other op comes first.
    """
    own = [op for op in ops if is_product(op) == has_matmul]
    return max(reversed(own or ops), key=lambda op: flops(op) or 0, default=None)


def _attention_flops(op: Op, is_backward: bool) -> int:
    """Counts attention's two matmuls, or the five of its gradient, as PyTorch does on a GPU."""
    query, key, value = (x.type.shape for x in op.operands[is_backward:][:3])
    widths = 3 * query[-1] + 2 * value[-1] if is_backward else query[-1] + value[-1]
    return int(2 * math.prod(query[:-1]) * key[-2] * widths)


def bytes_moved(op: Op) -> int | None:
    """Returns the bytes that a recorded op would read and write as a kernel of its own."""
    if is_view(op):
        return 0
    values = {*op.operands, *op.results}
    return sum(x.type.numel * x.type.dtype.itemsize for x in values) if _is_static(op) else None


def _is_static(op: Op) -> bool:
    return all(value.type.is_static for value in (*op.operands, *op.results))


def _as_meta(leaf: Any) -> Any:
    if type(leaf) is not Value:
        return leaf
    return torch.empty(leaf.type.shape, dtype=leaf.type.dtype, device="meta")
