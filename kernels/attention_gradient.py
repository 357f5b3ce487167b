"""The gradient of FlashAttention, on a CPU. The softmax's weights P are computed again, a block at
a time, from each query's log-sum-exp. With G for the gradient of the result O:

    slopes = P * (G Vᵀ - sum(G * O)) * scale
    for the queries: slopes K        for the keys: slopesᵀ Q        for the values: Pᵀ G
"""

from collections.abc import Sequence
from typing import Any

import torch

import explorer
from explorer import language as kl
from explorer.kernels.attention import (
    add_weighted,
    dot_products,
    masked,
    outer_products,
    views_of,
)
from explorer.kernels.parallel import copy_transposed, parallel_for


def _reference(
    tensors: Any, layouts: Any, logsumexp: Any, masks: Any, *, scale: float, causal: bool
) -> Any:
    *forward, gradient = views_of(tensors, layouts)
    gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        gradient, *forward, logsumexp, 0, causal, attn_mask=masks[0].mT if masks else None,
        scale=scale,
    )  # fmt: skip
    return tuple(x.transpose(1, 2) for x in gradients)


def add_products(out: kl.Tensor, factors: kl.Tensor, rows: kl.Tensor, MR: int, NW: int) -> None:
    """Adds factors @ rows to `out`. NW divides the length of a row."""
    for j in range(0, len(out), MR):
        for column in range(0, out.shape[1], NW):
            sums = kl.load(out, (j, column), (MR, NW))
            block = [factors[j + r] for r in range(MR)]
            kl.store(out, (j, column), outer_products(sums, block, rows[:, column:], len(rows)))


@explorer.kernel(reference=_reference, grid=lambda *inputs, workgroups: workgroups)
def attention_gradient(
    tensors: Sequence[kl.Tensor], layouts: Any, logsumexp: kl.Tensor, masks: Sequence[kl.Tensor],
    for_query: kl.Tensor, for_key: kl.Tensor, for_value: kl.Tensor,
    MR: int = 6, NR: int = 16, NW: int = 1, KEYS: int = 96, lanes: int = 8, workgroups: int = 32,
    scale: float = 1.0, causal: bool = False,
) -> None:  # fmt: skip
    """Takes query, key, value, the result and its gradient, and at most one mask, which is added.
    A task has one head of keys and all the queries that use it, so no other adds to its sums."""
    query, key, value, result, gradient = views_of(tensors, layouts)
    (images, heads, queries, width), (_, shared, keys, _) = query.shape, key.shape
    held, seeds, sums = [kl.local((kl.ceil_div(width + MR, lanes) * lanes, NR)) for _ in range(3)]
    weights, slopes = kl.local((KEYS + MR, NR)), kl.local((KEYS + MR, NR))
    tiles, group = kl.ceil_div(queries, NR), heads // shared
    for task in parallel_for(images * shared):
        image, own = task // shared, task % shared
        for j in range(keys):
            for column in range(0, width, NW):
                for out in (for_key, for_value):
                    kl.store(out, (image, j, own, column), kl.zeros(NW))
        for tile in range(group * tiles):
            head, first = own * group + tile // tiles, tile % tiles * NR
            for target, source in ((held, query), (seeds, gradient), (sums, result)):
                copy_transposed(target, source[image, head], (first, 0), (NR, width), lanes)
            total, mean = kl.load(logsumexp, (image, head, first), NR), kl.zeros(NR)
            for d in range(width):
                mean += kl.load(seeds, (d, 0), NR) * kl.load(sums, (d, 0), NR)
            for d in range(len(sums)):
                sums[d] = 0.0
            seen = min(first + NR, keys) if causal else keys
            for start in range(0, seen, KEYS):
                block = slice(start, min(start + KEYS, seen))
                own_keys = key[image, own, block]
                dot_products(weights, own_keys, held, MR)
                dot_products(slopes, value[image, own, block], seeds, MR)
                for j in range(len(own_keys)):
                    scores = kl.load(weights, (j, 0), NR) * scale
                    scores = masked(scores, masks, (), causal, (image, head, start + j, first))
                    weights[j] = powers = kl.exp(scores - total)
                    slopes[j] = powers * (kl.load(slopes, (j, 0), NR) - mean) * scale
                add_weighted(sums, own_keys, slopes, MR)
                for out, factors, rows in (
                    (for_key, slopes, query),
                    (for_value, weights, gradient),
                ):
                    own_rows = rows[image, head, first : first + NR]
                    add_products(out[image, block, own], factors, own_rows, MR, NW)
            copy_transposed(for_query[image, first:, head], sums, (0, 0), (width, NR), lanes)
