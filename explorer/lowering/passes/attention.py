"""Gives attention to our fused kernel, which reads each head where its projection left it."""

from __future__ import annotations

import math

import torch

from explorer.graph import Graph, Op, Value, is_symbolic
from explorer.lowering.cpu_kernels.attention import KEYS_IN_BLOCK, FusedAttention, Heads
from explorer.lowering.cpu_kernels.code import steps_over
from explorer.lowering.cpu_kernels.kernel import best_tile
from explorer.lowering.passes.pipeline import GraphPass
from explorer.lowering.passes.rewriter import (
    RESHAPES,
    Rewriter,
    arguments,
    aten,
    permutation,
    typical,
)
from explorer.target import Target

WIDE = 128  # heads times their width, from which a model is more than a toy
LARGE = 2**19  # multiply-adds
_STACK_FLOATS = 16 * 1024
_SWAP = (0, 2, 1, 3)


def _fuse_attention(graph: Graph, target: Target) -> Graph:
    new = Rewriter(graph)

    def rewrite(op: Op) -> Value | None:
        if op.target is aten._scaled_dot_product_flash_attention_for_cpu.default:
            return _fused(new, op, target) if new.gives_only_first(op) else None
        maker = new.maker(op.args[0]) if permutation(op) == _SWAP else None
        is_undone = maker and permutation(maker) == _SWAP and maker not in originals
        return new.permute(op.args[0], *_SWAP) if is_undone else None

    originals = set(graph.ops)
    return new.run(rewrite) if target.registers else graph


def _fused(new: Rewriter, op: Op, target: Target) -> Value | None:
    given, tensors, registers = arguments(op), op.args[:3], target.registers
    (batch, heads, queries, width), dtype = op.results[0].type.shape, op.results[0].type.dtype
    _, shared, keys, depth = tensors[1].type.shape
    if not registers or dtype == torch.float64 or given["dropout_p"]:
        return None
    if any(map(is_symbolic, (heads, shared, depth, width, given["scale"]))):
        return None
    if any(x.type.shape[0] != batch for x in tensors) or tensors[2].type.shape[1] != shared:
        return None
    vectors = _STACK_FLOATS // (depth + width + KEYS_IN_BLOCK + 24) // registers.lanes
    if not vectors or (heads * depth < WIDE and typical(op.args[0].type.numel * keys) < LARGE):
        return None
    places = steps_over(typical(queries), registers.lanes) * registers.lanes
    tile = best_tile(math.gcd(width, KEYS_IN_BLOCK) * 3, places, registers, 8, min(vectors, 4))
    operands, layouts = zip(*(_where_it_lies(new, x) for x in tensors), strict=True)
    scale = depth**-0.5 if given["scale"] is None else given["scale"]
    kernel = FusedAttention(layouts, scale, bool(given["is_causal"]), tile)  # type: ignore[arg-type]
    if (mask := given["attn_mask"]) is not None:
        mask = new.reshape(mask, *[1] * (4 - len(mask.type.shape)), *mask.type.shape)
        operands += (new.permute(mask, 0, 1, 3, 2),)
    floats = (new.cast(x, torch.float32) for x in operands)
    y = new.emit(kernel, *floats, shape=(batch, queries, heads, width))
    return new.permute(new.cast(y, dtype), *_SWAP)


def _where_it_lies(new: Rewriter, x: Value) -> tuple[Value, Heads]:
    batch, heads, length, width = x.type.shape
    if not (swap := new.maker(x)) or permutation(swap) != _SWAP:
        return x, Heads(heads)
    part = swap.args[0]
    while (maker := new.maker(part)) and maker.target in RESHAPES:
        part = maker.args[0]
    if (
        maker
        and part.type.shape[-1] == heads * width
        and (start := _start(maker, part)) is not None
    ):
        whole = maker.args[0]
        if not is_symbolic(all := whole.type.shape[-1]) and all % width == start % width == 0:
            by_head = new.reshape(whole, batch, length, all // width, width)
            return by_head, Heads(heads, start // width, is_interleaved=True)
    return swap.args[0], Heads(heads, is_interleaved=True)


def _start(op: Op, part: Value) -> int | None:
    """If the op cuts the part out of its operand's last dimension."""
    if op.target not in (aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default):
        return None
    given, rank = arguments(op), len(part.type.shape)
    if given["dim"] % rank != rank - 1 or given.get("step", 1) != 1:
        return None
    earlier = sum(x.type.shape[-1] for x in op.results[: op.results.index(part)])
    start = given.get("start") or earlier
    return start if type(start) is int and start >= 0 else None


PASSES = [GraphPass("fuse-attention", _fuse_attention)]
