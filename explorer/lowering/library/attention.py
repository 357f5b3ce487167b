"""Gives attention to our fused kernel, which reads each head where its projection left it."""

from __future__ import annotations

import math
from typing import Any

import torch

from explorer.graph import Op, Value, is_symbolic
from explorer.kernels import attention
from explorer.language import ceil_div
from explorer.lowering.library import tiles
from explorer.lowering.library.broadcasts import unexpanded
from explorer.lowering.library.call import Chooser
from explorer.lowering.library.strides import where_it_lies
from explorer.lowering.passes.rewriter import arguments, aten, permutation, typical
from explorer.target import Target

WIDE = 128  # heads times their width, from which a model is more than a toy
LARGE = 2**19  # multiply-adds
_KEYS_IN_BLOCK = 96
_CACHED_FLOATS = 16 * 1024  # for a CPU's queries, scores and sums
_WIDEST_HEAD = 128  # that fits a GPU thread's registers
_FEW_QUERIES = 4


def merged_permutes(new: Chooser, op: Op) -> Value | None:
    """The kernel's result is in the order that the next op most often asks for."""
    maker = new.maker(op.args[0]) if (order := permutation(op)) else None
    source = new.maker(maker.args[0]) if maker and permutation(maker) else None
    source = (
        new.maker(source.args[0]) if source and source.target is aten._to_copy.default else source
    )
    is_ours = source and source.name == "explorer.fused_attention"
    return new.permute(op.args[0], *order) if order and is_ours else None


def fused(new: Chooser, op: Op) -> Value | None:
    if op.target is not aten._scaled_dot_product_flash_attention_for_cpu.default:
        return None
    given, tensors = arguments(op), op.args[:3]
    (batch, heads, queries, width), dtype = op.results[0].type.shape, op.results[0].type.dtype
    _, shared, keys, depth = tensors[1].type.shape
    if dtype == torch.float64 or given["dropout_p"] or not new.gives_only_first(op):
        return None
    if any(map(is_symbolic, (heads, shared, depth, width, given["scale"]))):
        return None
    if any(x.type.shape[0] != batch for x in tensors) or tensors[2].type.shape[1] != shared:
        return None
    if heads * depth < WIDE and typical(op.args[0].type.numel * keys) < LARGE:
        return None
    choose = _for_gpu if new.target.gpu else _for_cpu
    if not (options := choose(new.target, batch * heads, queries, keys, depth, width)):
        return None
    bases, views = zip(*(where_it_lies(new, x) for x in tensors), strict=True)
    if (mask := given["attn_mask"]) is not None:
        mask = new.with_rank(unexpanded(new, mask), 4)
        mask = new.cast(new.permute(mask, 0, 1, 3, 2), torch.float32)
    if new.target.gpu:
        steps = [n for x in views for n in (*x.strides[:3], x.offset, depth, width)]
        options["alignment"] = next(n for n in (4, 2, 1) if all(x % n == 0 for x in steps))
    floats = tuple(new.cast(x, torch.float32) for x in bases)
    layouts = tuple((x.shape, x.strides, x.offset) for x in views)
    scores = batch * heads * queries * keys  # as PyTorch counts them, though causality skips half
    y = new.call(
        "fused_attention", attention.gpu_attention if new.target.gpu else attention.cpu_attention,
        (floats, layouts, mask), (batch, queries, heads, width),
        (scores * (2 * (depth + width) + 5), scores * 2 * (depth + width)),
        scale=depth**-0.5 if given["scale"] is None else given["scale"],
        causal=bool(given["is_causal"]), **options,
    )  # fmt: skip
    return new.permute(new.cast(y, dtype), 0, 2, 1, 3)


def _for_cpu(target: Target, heads: Any, queries: Any, keys: Any, depth: int, width: int) -> Any:
    assert target.registers
    lanes = target.registers.lanes
    if not (vectors := _CACHED_FLOATS // (depth + width + _KEYS_IN_BLOCK + 24) // lanes):
        return None
    rows, columns = math.gcd(width, _KEYS_IN_BLOCK) * 3, max(typical(queries), lanes)
    tile = tiles.cpu_tile(rows, columns, target.registers, min(vectors, 4))
    work = (keys * tile.columns // lanes + tile.columns) * (depth + width)
    launch = tiles.launch(target, heads * ceil_div(queries, tile.columns), work)
    return {"MR": tile.rows, "NR": tile.columns, "KEYS": _KEYS_IN_BLOCK, "lanes": lanes, **launch}


def _for_gpu(target: Target, heads: Any, queries: Any, keys: Any, depth: int, width: int) -> Any:
    assert target.gpu
    if max(depth, width) > _WIDEST_HEAD:
        return None
    count = max(target.gpu.subgroup_size, 2) if target.gpu.is_software else 64
    if typical(queries) > _FEW_QUERIES:
        return {"threads": (count, 1)}
    fitting = target.gpu.max_shared_bytes // (4 * (width + 2))  # threads whose sums can be merged
    return {"threads": (1, min(count, 2 ** int(math.log2(fitting)))), "KEYS": 1}
