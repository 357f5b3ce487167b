"""Convolution, forward and backward, on NCHW tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from explorer.lowering.expansion import native, result_types, target_of, torch_shape
from explorer.lowering.primitives import DEPTHWISE
from explorer.lowering.rules import chunks
from explorer.lowering.rules.registry import Tensor, aten, positions, rule
from explorer.lowering.rules.windows import Ints, pad, patches_of
from explorer.recording.shapes.schemas import per_axis
from explorer.target import Fault


@rule(aten.convolution.default)
def _convolution(
    x: Tensor, weight: Tensor, bias: Tensor, stride: Ints, padding: Ints, dilation: Ints,
    transposed: bool, output_padding: Ints, groups: int,
) -> Tensor:  # fmt: skip
    rank = weight.dim() - 2
    stride, padding, dilation = (per_axis(option, rank) for option in (stride, padding, dilation))
    if transposed:
        size = torch_shape(result_types()[0])[2:]
        y = _transposed(x, weight, stride, padding, dilation, groups, size)
    else:
        y = _conv_unpadded(pad(x, padding, padding), weight, stride, dilation, groups)
    return y if bias is None else y + bias.view([-1] + [1] * rank)


def _conv_unpadded(x: Tensor, weight: Tensor, stride: Ints, dilation: Ints, groups: int) -> Tensor:
    """Convolves with no padding and no bias: directly if possible, or else by im2col and GEMM."""
    rank, kernel = len(stride), weight.shape[2:]
    if rank == 1:
        x, weight = x.unsqueeze(2), weight.unsqueeze(2)
        return _conv_unpadded(x, weight, [1, *stride], [1, *dilation], groups).squeeze(2)
    output_sizes = [
        (x.shape[2 + d] - dilation[d] * (kernel[d] - 1) - 1) // stride[d] + 1 for d in range(rank)
    ]
    shape = [x.shape[0], weight.shape[0], *output_sizes]
    is_direct = rank == 2 and not chunks.needs_split_k(math.prod(weight.shape[1:]), x.dtype)
    if is_direct and x.is_floating_point() and groups in (1, x.shape[1]):
        faults = target_of(x).faults
        for d in range(rank):
            if (
                type(output_sizes[d]) is int
                and output_sizes[d] == 1
                and Fault.UNREAD_ROWS in faults
            ):
                x = x.narrow(2 + d, 0, dilation[d] * (kernel[d] - 1) + 1)
        if groups != 1 and Fault.DEPTHWISE_RACE in faults:
            filters = weight.reshape(groups, -1, *kernel)
            grouped = [x.shape[0], *filters.shape[:2], *output_sizes]
            y = native(DEPTHWISE, x, filters, stride, dilation, shape=grouped)
            return y.flatten(1, 2)
        options = (stride, [0, 0], dilation, False, [0, 0], groups)
        return native(aten.convolution.default, x, weight, None, *options, shape=shape)
    columns = _im2col(x, kernel, stride, dilation, output_sizes, groups)
    product = columns @ weight.unflatten(0, (groups, -1)).flatten(2).mT
    return product.unflatten(1, (x.shape[0], -1)).permute(1, 0, 3, 2).reshape(shape)


def _im2col(
    x: Tensor, kernel: Ints, stride: Ints, dilation: Ints, output_sizes: Ints, groups: int
) -> Tensor:
    """Returns the input's patches, as [group, batch * output positions, channel * kernel]."""
    rank = len(kernel)
    patches = patches_of(x, kernel, stride, dilation, output_sizes).unflatten(1, (groups, -1))
    return patches.movedim(2, 2 + rank).transpose(0, 1).flatten(2 + rank).flatten(1, 1 + rank)


def _transposed(
    x: Tensor, weight: Tensor, stride: Ints, padding: Ints, dilation: Ints, groups: int, size: Ints
) -> Tensor:
    """Computes a transposed convolution. At stride 1 it is a plain one with flipped weights."""
    rank = len(stride)
    if any(step != 1 for step in stride):
        return _transposed_by_col2im(x, weight, stride, padding, dilation, groups, size)
    reach = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
    before = [r - p for r, p in zip(reach, padding, strict=True)]
    after = [
        n + r - b - have for n, r, b, have in zip(size, reach, before, x.shape[2:], strict=True)
    ]
    mirrored = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    mirrored = mirrored.flip(list(range(2, 2 + rank)))
    return _conv_unpadded(pad(x, before, after), mirrored, [1] * rank, dilation, groups)


def _transposed_by_col2im(
    x: Tensor, weight: Tensor, stride: Ints, padding: Ints, dilation: Ints, groups: int, size: Ints
) -> Tensor:
    """Computes each input pixel's patch by GEMM, and sums the patches over each output pixel.
    Dilating the input or the weights with zeros would turn an infinity's neighbours into NaN."""
    (batch, _, *image), (_, filters, *kernel), rank = x.shape, weight.shape, len(stride)
    pixels = x.unflatten(1, (groups, -1)).flatten(3).permute(1, 0, 3, 2).flatten(1, 2)
    patches = pixels @ weight.unflatten(0, (groups, -1)).flatten(3).mT.flatten(2)
    patches = patches.view(groups, batch, math.prod(image), math.prod(kernel), filters)
    pixel = tap = torch.scalar_tensor(0, dtype=torch.int64)
    is_covered = torch.scalar_tensor(True, dtype=torch.bool)
    for d in range(rank):
        place = positions(size[d], d, 2 * rank) + padding[d]
        period = stride[d] if dilation[d] == 1 else 1  # of the taps that can hit one output
        taps = positions(-(-kernel[d] // period), rank + d, 2 * rank) * period + place % period
        start = place - taps * dilation[d]
        source = start // stride[d]
        is_inside = (source >= 0) & (source < image[d]) & (taps < kernel[d])
        is_covered = is_covered & is_inside & (source * stride[d] == start)
        pixel = pixel * image[d] + torch.where(is_inside, source, 0)
        tap = tap * kernel[d] + torch.where(is_inside, taps, 0)
    terms = aten._unsafe_index(patches, [None, None, pixel, tap])
    y = torch.where(is_covered.unsqueeze(-1), terms, 0).sum(list(range(2 + rank, 2 + 2 * rank)))
    return y.movedim(-1, 2).transpose(0, 1).flatten(1, 2)


def _weight_gradient(
    x: Tensor, gradient: Tensor, shape: Ints, stride: Ints, dilation: Ints, groups: int
) -> Tensor:
    """Computes the weight gradient as one GEMM of the gradient with the padded input's im2col."""
    columns = _im2col(x, shape[2:], stride, dilation, gradient.shape[2:], groups)
    return (gradient.unflatten(1, (groups, -1)).movedim(0, 2).flatten(2) @ columns).reshape(shape)


@rule(aten.convolution_backward.default)
def _convolution_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, stride: Ints, padding: Ints,
    dilation: Ints, transposed: bool, output_padding: Ints, groups: int, mask: Sequence[bool],
) -> Tensor:  # fmt: skip
    rank = weight.dim() - 2
    stride, padding, dilation = (per_axis(option, rank) for option in (stride, padding, dilation))
    if transposed:
        for_x = _conv_unpadded(pad(gradient, padding, padding), weight, stride, dilation, groups)
        for_x = for_x[(..., *(slice(size) for size in x.shape[2:]))]
    else:
        for_x = _transposed(gradient, weight, stride, padding, dilation, groups, x.shape[2:])
    wide, narrow = (gradient, x) if transposed else (x, gradient)
    wide = pad(wide, padding, padding)
    for_weight = _weight_gradient(wide, narrow, weight.shape, stride, dilation, groups)
    return for_x, for_weight, gradient.sum([0, *range(2, 2 + rank)])
