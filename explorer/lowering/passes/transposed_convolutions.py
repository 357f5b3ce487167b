"""A transposed convolution of stride s is s × s plain ones, whose results are interleaved.

The default lowering stores each input pixel's patch and gathers from those, which is slower.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import add, sub

import torch

from explorer.graph import Dim, Graph, Op, Value, leaves
from explorer.language import ceil_div
from explorer.lowering.library import convolutions
from explorer.lowering.library.call import Chooser
from explorer.lowering.passes.pipeline import GraphPass
from explorer.lowering.passes.rewriter import Rewriter, arguments, aten, typical
from explorer.recording.shapes.schemas import per_axis
from explorer.target import Target


def _split_transposed(graph: Graph, target: Target) -> Graph:
    """Also splits the gradient of a convolution's input, which is a transposed convolution."""
    new = Chooser(graph, target)

    def rewrite(op: Op) -> Value | None:
        is_gradient = op.target is aten.convolution_backward.default and 0 not in op.absent
        if not (is_gradient or op.target is aten.convolution.default):
            return None
        x, given = op.args[0], arguments(op)
        weight, dilation = given["weight"], given["dilation"]
        if given["transposed"] == is_gradient or {*dilation} != {1}:
            return None
        if not weight.type.is_static or x.type.dtype != torch.float32:
            return None
        work = typical(x.type.numel) * math.prod(weight.type.shape[1:])
        is_large = work >= convolutions.LARGE_CONVOLUTION
        if not (is_large or (is_gradient and convolutions.uses_our_kernels(new))):
            return None
        shape = op.results[0].type.shape
        y = _unstrided(new, op, shape) or _interleaved(new, op, shape)
        if y is not None and not is_gradient and (bias := op.args[2]) is not None:
            along = new.reshape(bias, *bias.type.shape, *[1] * (len(y.type.shape) - 2))
            y = new.pointwise(aten.add.Tensor, y, along)
        return y

    return Rewriter.run(new, rewrite)  # on every target


def _unstrided(new: Rewriter, op: Op, shape: Sequence[Dim]) -> Value | None:
    """At stride 1 it is one convolution, whose weights are flipped and transposed."""
    given = arguments(op)
    weight, size = given["weight"], given["weight"].type.shape[2:]
    pairs = zip(size, per_axis(given["padding"], len(size)), strict=True)
    padding = tuple(k - 1 - p for k, p in pairs)
    is_plain = {*given["stride"], given["groups"]} == {1}
    if not (is_plain and all(type(p) is int and p >= 0 for p in padding)):
        return None
    axes, ones = tuple(range(2, len(shape))), (1,) * len(size)
    weight = new.permute(new.pointwise(aten.flip.default, weight, axes), 1, 0, *axes)
    options = ones, padding, ones, False, (0,) * len(size), 1
    return new.emit(aten.convolution.default, op.args[0], weight, None, *options, shape=shape)


def _interleaved(new: Rewriter, op: Op, shape: Sequence[Dim]) -> Value | None:
    """y[s * q + r - padding] = sum over m of x[q - m] * weight[s * m + r], along each axis.

    A phase r may have one tap fewer than another. It gets a convolution of its own, since a zero
    weight in that tap's place would turn an infinity into NaN.
    """
    x, given = op.args[0], arguments(op)
    weight, groups, (batch, channels, *image) = given["weight"], given["groups"], x.type.shape
    _, filters, *size = weight.type.shape
    rank = len(size)
    stride, padding = (per_axis(given[name], rank) for name in ("stride", "padding"))
    reach = [
        n + p - s * (m - 1) for n, p, s, m in zip(shape[2:], padding, stride, image, strict=True)
    ]
    if not all(isinstance(n, int) or n.is_Integer for n in reach):
        return None
    spans = [ceil_div(max(int(n), k), s) for n, k, s in zip(reach, size, stride, strict=True)]
    counts = [m + span - 1 for m, span in zip(image, spans, strict=True)]
    of_taps, of_phases = range(3, 3 + 2 * rank, 2), range(4, 4 + 2 * rank, 2)

    def convolved(weight: Value) -> Value:
        """Returns [batch, group, phases..., filter, q...] for phases that have the same taps."""
        taps, phases = ([weight.type.shape[d] for d in dims] for dims in (of_taps, of_phases))
        weight = new.pointwise(aten.flip.default, weight, tuple(of_taps))
        weight = new.permute(weight, 0, *of_phases, 2, 1, *of_taps)
        columns, ones = groups * math.prod(phases) * filters, (1,) * rank
        weight = new.reshape(weight, columns, channels // groups, *taps)
        options = ones, tuple(span - 1 for span in spans), ones, False, (0,) * rank, groups
        early = list(map(sub, spans, taps))  # the number of results before q = 0
        padded = batch, columns, *map(add, counts, early)
        y = new.emit(aten.convolution.default, x, weight, None, *options, shape=padded)
        for d in range(rank):
            y = new.narrow(y, 2 + d, early[d], counts[d])
        return new.reshape(y, batch, groups, *phases, filters, *counts)

    def by_taps(weight: Value, d: int) -> Value:
        if d == rank:
            return convolved(weight)
        taps, longer = divmod(size[d], stride[d])
        parts = [
            by_taps(new.narrow(new.narrow(weight, of_taps[d], 0, n), of_phases[d], *phases), d + 1)
            for n, phases in ((taps + 1, (0, longer)), (taps, (longer, stride[d] - longer)))
            if n and phases[1]
        ]
        if not taps:  # the stride is longer than the window, so the last phases are zeros
            lengths = (stride[d] if n == 2 + d else x for n, x in enumerate(parts[0].type.shape))
            return new.pad(parts[0], *lengths)
        return new.cat(parts, 2 + d) if longer else parts[0]

    pairs = [(ceil_div(k, s), s) for k, s in zip(size, stride, strict=True)]
    weight = new.pad(weight, channels, filters, *map(math.prod, pairs))
    y = by_taps(new.reshape(weight, groups, channels // groups, filters, *leaves(pairs)), 0)
    y = new.permute(y, 0, 1, 2 + rank, *(n for d in range(rank) for n in (3 + rank + d, 2 + d)))
    y = new.reshape(y, batch, shape[1], *(n * s for n, s in zip(counts, stride, strict=True)))
    for d in range(rank):
        y = new.narrow(y, 2 + d, padding[d], shape[2 + d])
    return y


PASSES = [GraphPass("split-transposed-convolutions", _split_transposed)]
