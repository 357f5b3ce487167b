"""Reductions, scans along an axis, softmax and top-k."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from explorer.recording.geometry import plain_number
from explorer.recording.onnx import sizes
from explorer.recording.onnx.nodes import OnnxNode
from explorer.recording.onnx.ops.registry import (
    Number,
    Numbers,
    Tensor,
    along,
    axis_of,
    converts,
    widened,
)


def _product(x: torch.Tensor, axes: list[int], keepdim: bool) -> torch.Tensor:
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis, keepdim)
    return x


def _mean(x: torch.Tensor, axes: list[int], keepdim: bool) -> torch.Tensor:
    if x.is_floating_point():
        return x.mean(axes, keepdim)
    return x.sum(axes, keepdim).div(math.prod(x.shape[n] for n in axes), rounding_mode="trunc")


def _extreme(is_max: bool) -> Callable[..., torch.Tensor]:
    """ONNX gives the extreme of no elements as the type's limit, where PyTorch raises."""

    def reduce(x: torch.Tensor, axes: list[int], keepdim: bool) -> torch.Tensor:
        if all(plain_number(x.shape[axis]) != 0 for axis in axes):
            return x.amax(axes, keepdim) if is_max else x.amin(axes, keepdim)
        limits: Any = (False, True) if x.dtype == torch.bool else (-math.inf, math.inf)
        if not x.is_floating_point() and x.dtype != torch.bool:
            limits = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
        return x.new_full(x.sum(axes, keepdim).shape, limits[not is_max])

    return reduce


_REDUCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{"ReduceSum": torch.sum, "ReduceMean": _mean, "ReduceProd": _product},
    **{"ReduceMax": _extreme(True), "ReduceMin": _extreme(False)},
    "ReduceLogSumExp": torch.logsumexp,
    "ReduceL1": lambda x, *where: x.abs().sum(*where),
    "ReduceL2": lambda x, *where: (x * x).sum(*where).sqrt(),
    "ReduceLogSum": lambda x, *where: x.sum(*where).log(),
    "ReduceSumSquare": lambda x, *where: (x * x).sum(*where),
}


@converts(*_REDUCTIONS)
def _reduce(
    x: Tensor,
    axes: Numbers = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
    node: OnnxNode,
) -> Tensor:
    axes = [axis_of(n, x.dim()) for n in axes or range(0 if noop_with_empty_axes else x.dim())]
    if not axes:  # to PyTorch, no axes would mean all of them
        x, axes, keepdims = x.unsqueeze(0), [0], 0
    return _REDUCTIONS[node.op](widened(x), axes, bool(keepdims)).to(x.dtype)


@converts("ArgMax", "ArgMin")
def _position_of_extreme(
    x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0, node: OnnxNode
) -> Tensor:
    find = torch.argmax if node.op == "ArgMax" else torch.argmin
    if select_last_index:
        return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
    return find(x, axis, bool(keepdims))


@converts("CumSum", "CumProd")
def _cumulative(
    x: Tensor, axis: Number, *, exclusive: int = 0, reverse: int = 0, node: OnnxNode
) -> Tensor:
    is_sum = node.op == "CumSum"
    x = x.flip(axis) if reverse else x
    if exclusive and plain_number(x.shape[axis]) != 0:
        neutral = torch.full_like(x.narrow(axis, 0, 1), 0 if is_sum else 1)
        x = torch.cat([neutral, x], axis).narrow(axis, 0, x.shape[axis])
    y = (x.cumsum(axis) if is_sum else x.cumprod(axis)).to(x.dtype)
    return y.flip(axis) if reverse else y


def _hardmax(x: torch.Tensor, axis: int) -> torch.Tensor:
    positions = along(torch.arange(x.shape[axis]), axis, x.dim())
    return (x.argmax(axis, keepdim=True) == positions).to(x.dtype)


def log_softmax(x: torch.Tensor, axis: int) -> torch.Tensor:
    """ONNX asks for the digits of a result near 0, which PyTorch's log(1 + rest) rounds away."""
    shifted = widened(x) - x.amax(axis, keepdim=True)
    is_peak = shifted == 0
    rest = shifted.exp().masked_fill(is_peak, 0).sum(axis, True) + (is_peak.sum(axis, True) - 1)
    return (shifted - rest.log1p()).to(x.dtype)


_NORMALIZERS: dict[str, Any] = dict(Softmax=torch.softmax, LogSoftmax=log_softmax, Hardmax=_hardmax)


@converts(*_NORMALIZERS)
def _softmax(x: Tensor, *, axis: int | None = None, node: OnnxNode) -> Tensor:
    """Normalizes along `axis`, or before opset 13 over all the dimensions from `axis` on."""
    axis = axis_of(softmax_axis(node), x.dim())
    if node.opset >= 13 or axis == x.dim() - 1:
        return _NORMALIZERS[node.op](x, axis)
    return sizes.reshaped(_NORMALIZERS[node.op](sizes.flattened(x, axis), 1), x.shape)


def softmax_axis(node: OnnxNode) -> int:
    return node.attributes.get("axis", -1 if node.opset >= 13 else 1)


@converts("TopK")
def _top_k(x: Tensor, k: Number, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    """ONNX gives ties to the lower index, which only a stable sort does."""
    sizes.assume(k <= x.shape[axis], f"k is {k}, but the axis has {x.shape[axis]} elements")
    ordered = x.sort(dim=axis, descending=bool(largest), stable=True)
    return tuple(each.narrow(axis, 0, k) for each in ordered)


@converts("LpNormalization")
def _normalize(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return torch.where(norm == 0, 0, x / norm)
