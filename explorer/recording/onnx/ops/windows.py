"""Convolution and pooling. Unlike PyTorch, ONNX may pad the two ends of an axis differently."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from explorer.recording.onnx import sizes
from explorer.recording.onnx.nodes import OnnxNode
from explorer.recording.onnx.ops.registry import Tensor, along, converts, widened
from explorer.recording.onnx.sizes import Size

Margins = list[tuple[Size, Size]]  # before and after, for each spatial axis


class _Window:
    """A node's sliding window over the spatial axes of `x`."""

    def __init__(self, x: torch.Tensor, kernel: Sequence[int], node: OnnxNode) -> None:
        given, self.rank = node.attributes, x.dim() - 2
        if not 1 <= self.rank <= 3:
            raise NotImplementedError(f"it has {self.rank} spatial axes")
        self.sizes, self.kernel = list(x.shape[2:]), list(kernel)
        self.strides = given.get("strides") or [1] * self.rank
        self.dilations = given.get("dilations") or [1] * self.rank
        self.spans = [(k - 1) * d + 1 for k, d in zip(kernel, self.dilations, strict=True)]
        self.auto_pad = given.get("auto_pad") or "NOTSET"
        pads = (self.auto_pad == "NOTSET" and given.get("pads")) or [0] * 2 * self.rank
        self.pads: Margins = list(zip(pads[: self.rank], pads[self.rank :], strict=True))

    def split(self, totals: Sequence[Size]) -> Margins:
        """Shares each total between the two ends. SAME_UPPER puts an odd one at the end."""
        halves = [(total // 2, total - total // 2) for total in totals]
        return halves if self.auto_pad == "SAME_UPPER" else [(b, a) for a, b in halves]

    def margins(self) -> Margins:
        axes, margins = list(zip(self.sizes, self.spans, self.strides, strict=True)), self.pads
        if self.auto_pad.startswith("SAME"):
            totals = (span - 1 - ((n - 1) % step if step > 1 else 0) for n, span, step in axes)
            margins = self.split([torch.sym_max(total, 0) for total in totals])
        for (size, span, stride), pair in zip(axes, margins, strict=True):
            sizes.require_room(size + sum(pair), span, stride)
        return margins

    def overhang(self, margins: Margins) -> Margins:
        """Returns the further padding that the last window of `ceil_mode` reaches into. That
        window must start before the input ends."""
        extra = []
        axes = zip(self.sizes, self.spans, self.strides, margins, strict=True)
        for size, span, stride, (before, after) in axes:
            steps = (size + before + after - span + stride - 1) // stride
            steps = torch.sym_min(steps, (size + before - 1) // stride)
            extra.append((0, steps * stride + span - (size + before + after)))
        return extra

    def suits_pytorch_pool(self, margins: Margins) -> bool:
        pairs = zip(margins, self.kernel, strict=True)
        return _is_even(margins) and all(before <= k // 2 for (before, _), k in pairs)


def _is_even(margins: Margins) -> bool:
    return all(type(a) is type(b) is int and a == b >= 0 for a, b in margins)


def _padded(x: torch.Tensor, margins: Margins, value: float = 0) -> torch.Tensor:
    flat = [n for pair in reversed(margins) for n in pair]
    return x if sizes.are_same(flat, [0] * len(flat)) else functional.pad(x, flat, value=value)


@converts("Conv")
def convolution(
    x: Tensor, weight: Tensor, bias: Tensor = None, *, group: int = 1, node: OnnxNode,
    auto_pad: str = "", dilations: Any = (), kernel_shape: Any = (), pads: Any = (),
    strides: Any = (),
) -> Tensor:  # fmt: skip
    x = sizes.with_size(x, 1, weight.shape[1] * group)
    window = _Window(x, weight.shape[2:], node)
    if not _is_even(margins := window.margins()):
        x, margins = _padded(x, margins), [(0, 0)] * window.rank
    options = window.strides, [before for before, _ in margins], window.dilations
    return torch.convolution(x, weight, bias, *options, False, [0] * window.rank, group)


@converts("ConvTranspose")
def _transposed_convolution(
    x: Tensor, weight: Tensor, bias: Tensor = None, *, group: int = 1, node: OnnxNode,
    output_padding: Any = (), output_shape: Any = (), auto_pad: str = "", dilations: Any = (),
    kernel_shape: Any = (), pads: Any = (), strides: Any = (),
) -> Tensor:  # fmt: skip
    x = sizes.with_size(x, 1, weight.shape[0])
    window = _Window(x, weight.shape[2:], node)
    zeros, crops = [0] * window.rank, window.pads
    extra = output_padding or zeros
    axes = list(zip(window.sizes, window.strides, window.spans, extra, strict=True))
    if output_shape:
        whole = [(n - 1) * stride + span + more for n, stride, span, more in axes]
        totals = [a - b for a, b in zip(whole, output_shape[-window.rank :], strict=True)]
        crops = [x if n >= 0 else (0, n) for n, x in zip(totals, window.split(totals), strict=True)]
    elif window.auto_pad.startswith("SAME"):
        crops = window.split([max(span + more - stride, 0) for _, stride, span, more in axes])

    def convolved(bias: Tensor, padding: Sequence[int], extra: Sequence[int]) -> torch.Tensor:
        options = window.strides, padding, window.dilations, True, extra, group
        return torch.convolution(x, weight, bias, *options)

    if _is_even(crops) and all(more < stride for _, stride, _, more in axes):
        return convolved(bias, [before for before, _ in crops], extra)
    margins = [(-a, more - b) for (a, b), more in zip(crops, extra, strict=True)]
    y = _padded(convolved(None, zeros, zeros), margins)
    return y if bias is None else y + along(bias, 1, y.dim())


@converts("MaxPool")
def _max_pool(
    x: Tensor, *, kernel_shape: Sequence[int], ceil_mode: int = 0, node: OnnxNode,
    auto_pad: str = "", dilations: Any = (), pads: Any = (), strides: Any = (),
    storage_order: int = 0,
) -> Any:  # fmt: skip
    window = _Window(x, kernel_shape, node)
    margins, pool = window.margins(), getattr(functional, f"max_pool{window.rank}d")
    y = x if x.is_floating_point() else x.float()
    wants_indices = any(node.outputs[1:])
    if not window.suits_pytorch_pool(margins):
        if wants_indices:
            raise NotImplementedError("it gives indices into an unevenly padded input")
        y = _padded(y, margins, -math.inf)
        y = _padded(y, window.overhang(margins), -math.inf) if ceil_mode else y
        margins, ceil_mode = [(0, 0)] * window.rank, 0
    options = window.strides, [before for before, _ in margins], window.dilations
    y = pool(y, kernel_shape, *options, ceil_mode=bool(ceil_mode), return_indices=wants_indices)
    if not wants_indices:
        return y.to(x.dtype)
    if storage_order:
        raise NotImplementedError("its indices are in column-major order")
    planes = torch.arange(x.shape[0] * x.shape[1]).view(*x.shape[:2], *[1] * window.rank)
    return y[0].to(x.dtype), y[1] + planes * math.prod(window.sizes)


@converts("AveragePool", "LpPool")
def _summing_pool(
    x: Tensor, *, kernel_shape: Sequence[int], ceil_mode: int = 0, count_include_pad: int = 0,
    p: int = 2, node: OnnxNode, auto_pad: str = "", dilations: Any = (), pads: Any = (),
    strides: Any = (),
) -> Tensor:  # fmt: skip
    window = _Window(x, kernel_shape, node)
    margins, pool = window.margins(), getattr(functional, f"avg_pool{window.rank}d")
    is_dense = window.spans == window.kernel
    if ceil_mode and count_include_pad and not is_dense:
        raise NotImplementedError("runtimes differ on the divisor of its last window")
    fits = all(
        not isinstance(n, int) or n >= k for n, k in zip(window.sizes, kernel_shape, strict=True)
    )
    if node.op == "AveragePool" and is_dense and fits and window.suits_pytorch_pool(margins):
        padding = [before for before, _ in margins]
        return pool(
            x, kernel_shape, window.strides, padding, bool(ceil_mode), bool(count_include_pad)
        )

    def sums(values: torch.Tensor, padding: float = 0) -> torch.Tensor:
        values = _padded(values, margins, padding)
        values = _padded(values, window.overhang(margins)) if ceil_mode else values
        channels, zeros = values.shape[1], [0] * window.rank
        ones = values.new_ones(channels, 1, *kernel_shape)
        options = window.strides, zeros, window.dilations, False, zeros, channels
        return torch.convolution(values, ones, None, *options)

    if node.op == "LpPool":
        return (sums(widened(x).abs() ** p) ** (1 / p)).to(x.dtype)
    counts = sums(widened(x).new_ones(1, 1, *window.sizes), count_include_pad)
    return (sums(widened(x)) / counts).to(x.dtype)


@converts("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _global_pool(x: Tensor, *, p: int = 2, node: OnnxNode) -> Tensor:
    if not (axes := list(range(2, x.dim()))):
        raise NotImplementedError("it has no spatial axes")
    if node.op == "GlobalLpPool":
        return torch.linalg.vector_norm(x, p, axes, keepdim=True)
    return x.amax(axes, True) if node.op == "GlobalMaxPool" else x.mean(axes, True)
