"""Gives attention to our fused kernel, which reads each head where its projection left it."""

from __future__ import annotations

import math

import torch

from explorer.graph import Graph, Op, Value, is_symbolic
from explorer.lowering.cpu_kernels.attention import KEYS_IN_BLOCK, FusedAttention
from explorer.lowering.cpu_kernels.code import steps_over
from explorer.lowering.cpu_kernels.kernel import best_tile
from explorer.lowering.passes.broadcasts import unexpanded
from explorer.lowering.passes.pipeline import GraphPass
from explorer.lowering.passes.rewriter import (
    Rewriter,
    arguments,
    aten,
    permutation,
    typical,
)
from explorer.lowering.passes.strides import where_it_lies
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
        # The kernel's result is in the order that the next op most often asks for.
        maker = new.maker(op.args[0]) if (order := permutation(op)) else None
        is_ours = maker and permutation(maker) and maker not in originals
        return new.permute(op.args[0], *order) if order and is_ours else None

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
    bases, views = zip(*(where_it_lies(new, x) for x in tensors), strict=True)
    scale = depth**-0.5 if given["scale"] is None else given["scale"]
    kernel = FusedAttention(scale, bool(given["is_causal"]), tile)
    if (mask := given["attn_mask"]) is not None:
        mask = new.with_rank(unexpanded(new, mask), 4)
        mask = new.cast(new.permute(mask, 0, 1, 3, 2), torch.float32)
    floats = tuple(new.cast(x, torch.float32) for x in bases)
    layouts = tuple((x.shape, x.strides, x.offset) for x in views)
    y = new.emit(kernel, floats, layouts, mask, shape=(batch, queries, heads, width))
    return new.permute(new.cast(y, dtype), *_SWAP)


PASSES = [GraphPass("fuse-attention", _fuse_attention)]
