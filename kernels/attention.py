"""FlashAttention: a softmax that is computed online, so that the scores are never stored whole.

After each block of keys, what has been summed so far is scaled down to the new peak. Each vector
lane of a CPU, or thread of a GPU, has one query. So keys and values are read in their own layout,
and the softmax needs no sum across lanes.

The kernels take query, key and value as [batch, heads, length, width], and give [batch, queries,
heads, width]. `layouts` may give each as the shape, strides and offset of a view, so that a head is
read where its projection left it.

Each mask is [batch, heads, keys, queries], and is added to the scores, or has a number in `fills`,
which replaces the scores where the mask is not 0. A query whose scores are all minus infinity gives
zeros if the softmax `is_safe`, as PyTorch's attention does, and otherwise NaN, as its softmax does.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

import explorer
from explorer import language as kl
from explorer.kernels.parallel import all_reduce, copy_transposed, parallel_for, workgroup


def views_of(tensors: Sequence[Any], layouts: Any) -> list[Any]:
    if layouts is None:
        return list(tensors)
    return [x.as_strided(*layout) for x, layout in zip(tensors, layouts, strict=True)]


def _reference(
    tensors: Any, layouts: Any, masks: Any, *, scale: float, causal: bool, fills: Any, is_safe: bool
) -> Any:
    if is_safe:
        return _with_logsumexp(tensors, layouts, masks, scale=scale, causal=causal)[0]
    query, key, value = views_of(tensors, layouts)
    scores = query @ key.mT * scale
    for mask, fill in itertools.zip_longest(masks, fills):
        scores = scores + mask.mT if fill is None else scores.masked_fill(mask.mT != 0, fill)
    return (scores.softmax(-1) @ value).transpose(1, 2)


def _with_logsumexp(tensors: Any, layouts: Any, masks: Any, *, scale: float, causal: bool) -> Any:
    options = {"attn_mask": masks[0].mT if masks else None, "scale": scale}
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    result, logsumexp = attend(*views_of(tensors, layouts), 0, causal, **options)
    return result.transpose(1, 2), logsumexp


def masked(scores: Any, masks: Any, fills: Any, causal: bool, place: Sequence[Any]) -> Any:
    """Masks one key's scores. `place` has the image, the head, the key and the first query."""
    *_, key, query = place
    for mask, fill in itertools.zip_longest(masks, fills):
        at = [kl.where(n == 1, 0, i) for n, i in zip(mask.shape[:3], place, strict=False)]
        is_shared = (mask.shape[3] == 1) is True
        own = mask[*at, 0] if is_shared else kl.load(mask, (*at, query), len(scores))
        scores = scores + own if fill is None else kl.where(own != 0, fill, scores)
    if causal:
        return kl.where(
            kl.arange(len(scores)) < kl.cast(key - query, torch.int32), -math.inf, scores
        )
    return scores


def finite(peak: Any) -> Any:
    """Returns what to subtract from the scores. If all are masked, each power must be 0."""
    return kl.where(peak == -math.inf, 0.0, peak)


def outer_products(sums: Any, factors: Sequence[kl.Tensor], rows: kl.Tensor, depth: Any) -> Any:
    """Returns sums[r] + the sum over k of factors[r][k] * rows[k]."""
    for k in range(depth):
        column = kl.stack([kl.load(each, k, 1, ragged=False) for each in factors])
        sums += column * kl.load(rows, (k, 0), sums.shape[1], ragged=False)
    return sums


def dot_products(scores: kl.Tensor, rows: kl.Tensor, held: kl.Tensor, MR: int) -> None:
    """Stores rows @ held in `scores`, which has room for MR rows more."""
    for j in range(0, len(rows), MR):
        block = [rows[min(j + r, len(rows) - 1)] for r in range(MR)]
        sums = outer_products(kl.zeros(MR, held.shape[1]), block, held, rows.shape[1])
        kl.store(scores, (j, 0), sums)


def add_weighted(
    sums: kl.Tensor, rows: kl.Tensor, weights: kl.Tensor, MR: int, shrink: Any = 1.0
) -> None:
    """Makes `sums` into sums * shrink + rows.T @ weights."""
    for d in range(0, rows.shape[1], MR):
        block = [rows.T[min(d + r, rows.shape[1] - 1)] for r in range(MR)]
        so_far = kl.load(sums, (d, 0), (MR, sums.shape[1])) * shrink
        kl.store(sums, (d, 0), outer_products(so_far, block, weights, len(rows)))


def attend_on_cpu(
    views: Sequence[kl.Tensor], masking: Sequence[Any], out: kl.Tensor, logsumexp: kl.Tensor | None,
    tile: Sequence[int], scale: float, is_safe: bool,
) -> None:  # fmt: skip
    """A task has NR queries of one head, and goes through KEYS keys at a time, MR in registers."""
    (query, key, value), (masks, fills, causal), (MR, NR, KEYS, lanes) = views, masking, tile
    (images, heads, queries, depth), keys, width = query.shape, key.shape[2], value.shape[3]
    held = kl.local((kl.ceil_div(depth, lanes) * lanes, NR))  # the queries, transposed
    scores, sums = kl.local((KEYS + MR, NR)), kl.local((kl.ceil_div(width + MR, lanes) * lanes, NR))
    tiles = kl.ceil_div(queries, NR)
    for task in parallel_for(images * heads * tiles):
        image, head, first = task // (tiles * heads), task // tiles % heads, task % tiles * NR
        shared_head = head // (heads // key.shape[1])
        copy_transposed(held, query[image, head], (first, 0), (NR, depth), lanes)
        for d in range(len(sums)):
            sums[d] = 0.0
        peak, total = kl.full(NR, -math.inf), kl.zeros(NR)
        seen = min(first + NR, keys) if causal else keys
        for start in range(0, seen, KEYS):
            count, earlier = min(seen - start, KEYS), peak
            dot_products(scores, key[image, shared_head, start : start + count], held, MR)
            for j in range(count):
                row = kl.load(scores, (j, 0), NR) * scale
                scores[j] = row = masked(row, masks, fills, causal, (image, head, start + j, first))
                peak = kl.where(peak < row, row, peak)
            shrink = kl.exp(earlier - finite(peak))
            total *= shrink
            for j in range(count):
                scores[j] = powers = kl.exp(kl.load(scores, (j, 0), NR) - finite(peak))
                total += powers
            add_weighted(sums, value[image, shared_head, start : start + count], scores, MR, shrink)
        total = kl.where(total == 0, 1.0, total) if is_safe else total
        for d in range(width):
            sums[d] = kl.load(sums, (d, 0), NR) * (1 / total)
        copy_transposed(out[image, first:, head], sums, (0, 0), (width, NR), lanes)
        if logsumexp is not None:
            kl.store(logsumexp, (image, head, first), finite(peak) + kl.log(total))


@explorer.kernel(reference=_reference, grid=lambda *inputs, workgroups: workgroups)
def cpu_attention(
    tensors: Sequence[kl.Tensor], layouts: Any, masks: Sequence[kl.Tensor], out: kl.Tensor,
    MR: int = 6, NR: int = 16, KEYS: int = 96, lanes: int = 8, workgroups: int = 32,
    scale: float = 1.0, causal: bool = False, fills: Sequence[float | None] = (),
    is_safe: bool = True,
) -> None:  # fmt: skip
    views, tile = views_of(tensors, layouts), (MR, NR, KEYS, lanes)
    attend_on_cpu(views, (masks, fills, causal), out, None, tile, scale, is_safe)


@explorer.kernel(reference=_with_logsumexp, grid=lambda *inputs, workgroups: workgroups)
def training_attention(
    tensors: Sequence[kl.Tensor], layouts: Any, masks: Sequence[kl.Tensor], out: kl.Tensor,
    logsumexp: kl.Tensor, MR: int = 6, NR: int = 16, KEYS: int = 96, lanes: int = 8,
    workgroups: int = 32, scale: float = 1.0, causal: bool = False,
) -> None:  # fmt: skip
    """Also gives the log-sum-exp of each query's scores, which the gradient needs."""
    views, tile = views_of(tensors, layouts), (MR, NR, KEYS, lanes)
    attend_on_cpu(views, (masks, (), causal), out, logsumexp, tile, scale, True)


@explorer.kernel(reference=_reference, grid=lambda *inputs, workgroups: workgroups)
def decode_attention(
    tensors: Sequence[kl.Tensor], layouts: Any, masks: Sequence[kl.Tensor], out: kl.Tensor,
    KEYS: int = 96, lanes: int = 8, workgroups: int = 32, scale: float = 1.0, causal: bool = False,
    fills: Sequence[float | None] = (), is_safe: bool = True,
) -> None:  # fmt: skip
    """For a CPU and too few queries to fill its lanes. A task has one query, and its vectors run
    along the head's width, and along the keys for the softmax."""
    query, key, value = views_of(tensors, layouts)
    (images, heads, queries, depth), keys, width = query.shape, key.shape[2], value.shape[3]
    scores = kl.local(KEYS)
    for task in parallel_for(images * heads * queries):
        image, head, own = task // (queries * heads), task // queries % heads, task % queries
        shared_head, held = head // (heads // key.shape[1]), query[image, head, own]
        peak, total, sums = kl.full(1, -math.inf), kl.zeros(lanes), kl.zeros(width)
        seen = min(own + 1, keys) if causal else keys
        for start in range(0, seen, KEYS):
            block, peaks = scores[: min(seen - start, KEYS)], kl.full(lanes, -math.inf)
            for j in range(len(block)):
                terms = kl.load(held, 0, depth) * kl.load(
                    key, (image, shared_head, start + j, 0), depth
                )
                score = kl.sum(terms, 0, True) * scale
                block[j] = masked(score, masks, fills, False, (image, head, start + j, own))[0]
            for j in range(0, len(block), lanes):
                peaks = kl.maximum(peaks, kl.load(block, j, lanes, -math.inf))
            earlier, peak = peak, kl.maximum(peak, kl.max(peaks, 0, True))
            shrink = kl.exp(earlier - finite(peak))
            total, sums = total * shrink, sums * shrink
            for j in range(0, len(block), lanes):
                powers = kl.exp(kl.load(block, j, lanes, -math.inf) - finite(peak))
                kl.store(block, j, powers)
                total += powers
            for j in range(len(block)):
                sums += block[j] * kl.load(value, (image, shared_head, start + j, 0), width)
        divisor = kl.sum(total)
        divisor = kl.where(divisor == 0, 1.0, divisor) if is_safe else divisor
        kl.store(out, (image, own, head, 0), sums / divisor)


def _gpu_grid(tensors: Any, layouts: Any, masks: Any, *, threads: tuple[int, int]) -> Any:
    images, heads, queries, _ = views_of(tensors, layouts)[0].shape
    return kl.ceil_div(queries, threads[0]), heads, images


@explorer.kernel(reference=_reference, grid=_gpu_grid, workgroup=workgroup)
def gpu_attention(
    tensors: Sequence[kl.Tensor], layouts: Any, masks: Sequence[kl.Tensor], out: kl.Tensor,
    KEYS: int = 2, threads: tuple[int, int] = (64, 1), alignment: int = 1,
    scale: float = 1.0, causal: bool = False, fills: Sequence[float | None] = (),
    is_safe: bool = True,
) -> None:  # fmt: skip
    """A thread keeps one query and its sums in registers, and takes KEYS keys at a time. With few
    queries, as in decoding, the threads along axis 1 share the keys and merge at the end."""
    query, key, value = views_of(tensors, layouts)
    (_, heads, queries, depth), keys, width = query.shape, key.shape[2], value.shape[3]
    for each in (*tensors, out):
        kl.assume_aligned(each, alignment)
    first, head, image = kl.workgroup_id(0) * threads[0], kl.workgroup_id(1), kl.workgroup_id(2)
    own, shared_head = first + kl.thread_id(0), head // (heads // key.shape[1])
    held = kl.load(query, (image, head, min(own, queries - 1), 0), depth)
    peak, total, sums = kl.full(1, -math.inf), kl.zeros(1), kl.zeros(width)
    seen = min(first + threads[0], keys) if causal else keys
    for start in range(kl.thread_id(1) * KEYS, seen, threads[1] * KEYS):
        block, scores, earlier = [min(start + j, seen - 1) for j in range(KEYS)], [], peak
        for j, at in enumerate(block):
            score = kl.sum(held * kl.load(key, (image, shared_head, at, 0), depth), 0, True) * scale
            score = masked(score, masks, fills, causal, (image, head, at, own))
            scores.append(kl.where(start + j < seen, score, -math.inf))
            peak = kl.where(peak < scores[j], scores[j], peak)
        shrink = kl.exp(earlier - finite(peak))
        total, sums = total * shrink, sums * shrink
        for j, at in enumerate(block):
            power, row = (
                kl.exp(scores[j] - finite(peak)),
                kl.load(value, (image, shared_head, at, 0), width),
            )
            total, sums = total + power, sums + power * kl.where(start + j < seen, row, 0.0)
    shrink = kl.exp(peak - finite(all_reduce(kl.maximum, peak, 1)))
    total = all_reduce(operator.add, total * shrink, 1)
    if is_safe:
        sums = all_reduce(operator.add, sums * shrink, 1) / kl.where(total == 0, 1.0, total)
    else:
        sums = kl.where(total == 0, math.nan, all_reduce(operator.add, sums * shrink, 1) / total)
    if own < queries and kl.thread_id(1) == 0:
        kl.store(out, (image, own, head, 0), sums)
