"""Gives attention to our fused kernel, which reads each head where its projection left it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from explorer.graph import Dim, Op, TensorType, Value, is_symbolic
from explorer.kernels import attention
from explorer.kernels.attention_gradient import attention_gradient
from explorer.language import ceil_div
from explorer.lowering.library import tiles
from explorer.lowering.library.broadcasts import unexpanded
from explorer.lowering.library.call import Chooser
from explorer.lowering.library.strides import in_place
from explorer.lowering.passes.rewriter import Results, arguments, aten, permutation, typical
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


def fused(new: Chooser, op: Op) -> Value | Results | None:
    if op.target is not aten._scaled_dot_product_flash_attention_for_cpu.default:
        return None
    if not (options := _options(op)) or not (new.target.registers or new.gives_only_first(op)):
        return None
    return attend(new, op.args[:3], _masks(new, op), not new.gives_only_first(op), **options)


def gradient(new: Chooser, op: Op) -> Results | None:
    if op.target is not aten._scaled_dot_product_flash_attention_for_cpu_backward.default:
        return None
    seeds, query, key, value, result, logsumexp = op.args[:6]
    if not (options := _options(op)) or not new.is_f32_on_cpu(*op.operands):
        return None
    (batch, heads, queries, width), (_, shared, keys, _) = query.type.shape, key.type.shape
    if not _suits(query, key, value) or value.type.shape[3] != width:
        return None
    if not (tile := _cpu_tile(new.target, queries, width, 3 * width + 2 * _KEYS_IN_BLOCK, 1.5)):
        return None
    tile["NW"] = max(n for n in range(1, tile["NR"] + 1) if width % n == 0)
    flops = 10 * batch * heads * queries * keys * width
    types = [x.type._replace(shape=_heads_inside(x.type.shape)) for x in (query, key, value)]
    args = *in_place(new, (query, key, value, result, seeds)), logsumexp, _masks(new, op)
    gradients = new.call_for(
        "attention_gradient", attention_gradient, args, types, (flops, flops), **options, **tile,
        **tiles.launch(new.target, batch * shared, heads // shared * queries * keys * width),
    )  # fmt: skip
    return tuple(new.permute(x, 0, 2, 1, 3) for x in gradients)


def _options(op: Op) -> dict[str, Any] | None:
    given = arguments(op)
    depth = given["query"].type.shape[3]
    if given["dropout_p"] or is_symbolic(depth) or is_symbolic(given["scale"]):
        return None
    scale = depth**-0.5 if given["scale"] is None else given["scale"]
    return {"scale": scale, "causal": bool(given["is_causal"])}


def _masks(new: Chooser, op: Op) -> tuple[Value, ...]:
    mask = arguments(op)["attn_mask"]
    return () if mask is None else (as_mask(new, mask),)


def as_mask(new: Chooser, mask: Value) -> Value:
    """Returns a tensor that broadcasts to the scores in the form that the kernels take."""
    mask = new.with_rank(unexpanded(new, mask), 4)
    return new.cast(new.permute(mask, 0, 1, 3, 2), torch.float32)


def _heads_inside(shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
    return shape[0], shape[2], shape[1], shape[3]


def _suits(query: Value, key: Value, value: Value) -> bool:
    (batch, heads, _, depth), (_, shared, keys, _) = query.type.shape, key.type.shape
    if query.type.dtype == torch.float64:
        return False
    if any(map(is_symbolic, (heads, shared, depth, value.type.shape[3]))):
        return False
    if key.type.shape[0] != batch or value.type.shape[:2] != (batch, shared):
        return False
    return heads * depth >= WIDE or typical(query.type.numel * keys) >= LARGE


def attend(
    new: Chooser, tensors: Sequence[Value], masks: tuple[Value, ...], is_training: bool = False,
    **parameters: Any,
) -> Results | None:  # fmt: skip
    """Takes query, key and value. Returns the result, and in training the log-sum-exp too."""
    if not _suits(*tensors):
        return None
    (batch, heads, queries, depth), dtype = tensors[0].type.shape, tensors[0].type.dtype
    keys, width = tensors[2].type.shape[2:]
    kernel, choose = attention.cpu_attention, _for_cpu
    if new.target.gpu:
        kernel, choose = attention.gpu_attention, _for_gpu
    elif is_training:
        kernel = attention.training_attention
    elif queries in (1, 2) and max(depth, width) <= 2 * _WIDEST_HEAD:
        kernel, choose = attention.decode_attention, _for_decoding
    if not (options := choose(new.target, batch * heads, queries, keys, depth, width)):
        return None
    bases, layouts = in_place(new, tensors)
    if new.target.gpu:
        steps = [n for _, strides, offset in layouts for n in (*strides[:3], offset, depth, width)]
        options["alignment"] = next(n for n in (4, 2, 1) if all(x % n == 0 for x in steps))
    scores = batch * heads * queries * keys  # as PyTorch counts them, though causality skips half
    flops = scores * (2 * (depth + width) + 5), scores * 2 * (depth + width)
    shapes = [(batch, queries, heads, width), (batch, heads, queries)][: 1 + is_training]
    y, *others = new.call_for(
        "fused_attention", kernel,
        (tuple(new.cast(x, torch.float32) for x in bases), layouts, masks),
        [TensorType(shape, torch.float32) for shape in shapes], flops, **options, **parameters,
    )  # fmt: skip
    return new.permute(new.cast(y, dtype), 0, 2, 1, 3), *others


def _cpu_tile(target: Target, queries: Any, width: int, floats: int, room: float = 1) -> Any:
    """Each query of a tile takes so many `floats` of the stack."""
    assert target.registers
    lanes = target.registers.lanes
    if not (vectors := int(_CACHED_FLOATS * room) // (floats + 24) // lanes):
        return None
    rows, columns = math.gcd(width, _KEYS_IN_BLOCK) * 3, max(typical(queries), lanes)
    tile = tiles.cpu_tile(rows, columns, target.registers, min(vectors, 4))
    return {"MR": tile.rows, "NR": tile.columns, "KEYS": _KEYS_IN_BLOCK, "lanes": lanes}


def _for_cpu(target: Target, heads: Any, queries: Any, keys: Any, depth: int, width: int) -> Any:
    if not (tile := _cpu_tile(target, queries, width, depth + width + _KEYS_IN_BLOCK)):
        return None
    work = (keys * tile["NR"] // tile["lanes"] + tile["NR"]) * (depth + width)
    return tile | tiles.launch(target, heads * ceil_div(queries, tile["NR"]), work)


def _for_decoding(
    target: Target, heads: Any, queries: Any, keys: Any, depth: int, width: int
) -> Any:
    lanes = tiles.vector_width(target)
    work = keys * (16 + 4 * (depth + width) // lanes)  # waiting for memory counts too
    return {"KEYS": _KEYS_IN_BLOCK, "lanes": lanes, **tiles.launch(target, heads * queries, work)}


def _for_gpu(target: Target, heads: Any, queries: Any, keys: Any, depth: int, width: int) -> Any:
    assert target.gpu
    if max(depth, width) > _WIDEST_HEAD:
        return None
    count = max(target.gpu.subgroup_size, 2) if target.gpu.is_software else 64
    if typical(queries) > _FEW_QUERIES:
        return {"threads": (count, 1)}
    fitting = target.gpu.max_shared_bytes // (4 * (width + 2))  # threads whose sums can be merged
    return {"threads": (1, min(count, 2 ** int(math.log2(fitting)))), "KEYS": 1}
