"""Normalisation, softmax, attention, recurrent layers and losses."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from explorer.errors import InvalidValueError
from explorer.lowering.expansion import check
from explorer.lowering.rules.registry import RULES, Tensor, aten, positions, rule
from explorer.recording import torch_private
from explorer.recording.ops import recurrent


@rule(aten._native_batch_norm_legit_no_training.default)
def _batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, momentum: float, eps: float
) -> Tensor:
    """Applies one scale and one shift for each channel, as eager does."""
    scale = (var + eps).rsqrt() if weight is None else weight * (var + eps).rsqrt()
    shift = -mean * scale if bias is None else bias - mean * scale
    channels = [-1] + [1] * (x.dim() - 2)
    return x * scale.view(channels) + shift.view(channels), None, None


@rule(aten._softmax.default)
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    exps = (x - x.amax(dim, keepdim=True)).exp()
    return exps / exps.sum(dim, keepdim=True)


def _masked_softmax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Returns the softmax, with zeros for a fully masked row, and each row's log-sum-exp."""
    row_max = x.amax(dim, keepdim=True)
    row_max = torch.where(row_max == -math.inf, 0, row_max)
    exps = (x - row_max).exp()
    total = exps.sum(dim, keepdim=True)
    total = torch.where(total == 0, 1, total)
    return exps / total, row_max + total.log()


@rule(aten._safe_softmax.default)
def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return _masked_softmax(x.to(dtype or x.dtype), dim)[0]


def _scores(query: Tensor, key: Tensor, is_causal: bool, mask: Tensor, scale: Any) -> Tensor:
    scores = query @ key.transpose(-2, -1) * scale
    if is_causal:
        future = positions(key.shape[-2], 1, 2) > positions(query.shape[-2], 0, 2)
        scores = scores + torch.where(future, -math.inf, 0.0)
    return scores if mask is None else scores + mask


def _repeat_kv(query: Tensor, shared: Tensor) -> Tensor:
    """Repeats the keys or values for each query head, as grouped-query attention needs."""
    group = query.shape[1] // shared.shape[1]
    return shared if group == 1 else shared.repeat_interleave(group, 1)


@rule(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _attention(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0, is_causal: bool = False,
    *, attn_mask: Tensor = None, scale: float | None = None,
) -> Tensor:  # fmt: skip
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = _scores(query, _repeat_kv(query, key), is_causal, attn_mask, scale)
    weights, logsumexp = _masked_softmax(scores, -1)
    return weights @ _repeat_kv(query, value), logsumexp


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def _attention_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor,
    dropout_p: float, is_causal: bool, *, attn_mask: Tensor = None, scale: float | None = None,
) -> Tensor:  # fmt: skip
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    keys, values = _repeat_kv(query, key), _repeat_kv(query, value)
    weights = (_scores(query, keys, is_causal, attn_mask, scale) - logsumexp.unsqueeze(-1)).exp()
    mean = (gradient * output).sum(-1, keepdim=True)
    scores = weights * (gradient @ values.transpose(-2, -1) - mean) * scale

    def shared(each: Tensor) -> Tensor:
        return each.unflatten(1, (key.shape[1], -1)).sum(2)

    return scores @ keys, shared(scores.mT @ query), shared(weights.mT @ gradient)


RULES.update((op, functools.partial(recurrent.unrolled, op)) for op in recurrent.OPS.values())


@rule(aten._trilinear.default)
def _trilinear(a: Tensor, b: Tensor, c: Tensor, *lists: Any) -> Tensor:
    factors = []
    for x, dims in zip((a, b, c), lists[:3], strict=True):
        for dim in sorted(dims):
            x = x.unsqueeze(dim)
        factors.append(x)
    return (factors[0] * factors[1] * factors[2]).sum(lists[3])


@rule(aten._cdist_forward.default)
def _cdist(a: Tensor, b: Tensor, p: float, mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, dim=-1)


@rule(aten._pdist_forward.default)
def _pdist(x: Tensor, p: float = 2) -> Tensor:
    count = x.shape[0]
    rows, pairs = torch.arange(count), torch.arange(count * (count - 1) // 2)
    starts = rows * count - rows * (rows + 1) // 2  # where each row's pairs begin
    first = (pairs.unsqueeze(1) >= starts[1:]).sum(1)
    return torch.linalg.vector_norm(x[first] - x[pairs - starts[first] + first + 1], p, dim=-1)


@rule(aten._embedding_bag_forward_only.default)
def _embedding_bag(
    table: Tensor, ids: Tensor, offsets: Tensor, scale_by_frequency: bool = False, mode: int = 0,
    sparse: bool = False, weights: Tensor = None, has_end: bool = False, padding: int = -1,
) -> Tensor:  # fmt: skip
    """Computes only the first result. The others serve a backward pass, which this op never has."""
    count = offsets.shape[0] - has_end
    disordered = torch.cat([offsets[:1] != 0, offsets[1:] < offsets[:-1], offsets > ids.shape[0]])
    check(disordered, InvalidValueError, "offsets must rise from 0 to at most the number of ids")
    bags = (torch.arange(ids.shape[0]).unsqueeze(1) >= offsets[1:]).sum(1)
    bags = torch.where(ids == padding, count, bags)  # one more bag takes what is left out
    rows = aten.embedding(table, ids)
    rows = rows if weights is None else rows * weights.unsqueeze(1)
    indices, how = bags.unsqueeze(1).expand(rows.shape), ("sum", "mean", "amax")[mode]
    pooled = table.new_zeros(count + 1, table.shape[1])
    pooled = pooled.scatter_reduce(0, indices, rows, how, include_self=False)
    return pooled[:count], None, None, None


@rule(aten.binary_cross_entropy.default)
def _binary_cross_entropy(x: Tensor, target: Tensor, *options: Any) -> Tensor:
    for name, values in (("input", x), ("target", target)):
        message = f"all elements of {name} should be between 0 and 1"
        check(~((values >= 0) & (values <= 1)), InvalidValueError, message)
    return torch_private.DECOMPOSITIONS[aten.binary_cross_entropy.default](x, target, *options)


@rule(aten._assert_async.default, aten._assert_async.msg)
def _assert(condition: Tensor, message: str = "Expected Tensor with single nonzero value") -> None:
    check(~condition.bool(), InvalidValueError, message)


RULES[aten._assert_tensor_metadata.default] = lambda *args, **kwargs: None  # checked when recorded
