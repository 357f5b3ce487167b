"""Keeps the channels of a CNN's activations last, from the forward pass to the backward one.

A graph's inputs and results are contiguous, so each would be transposed twice. Instead the forward
graph ends in a permute, the backward one begins with the opposite, and `channels-last` drops both.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from explorer.dynamo.result_views import SplitGraph
from explorer.lowering.library.convolutions import LARGE_CONVOLUTION
from explorer.lowering.passes.rewriter import aten, typical
from explorer.recording import torch_private
from explorer.recording.geometry import plain_number

TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_KEEP_LAYOUT = ("getitem", "batch_norm", "pool2d", "aten.cat.")
_READ_STRIDES = ("as_strided", "aten.view.dtype", "aten.view_as_")


def among_results(split: SplitGraph) -> set[int]:
    """Returns the positions of the saved results that our convolutions leave with channels last."""
    nodes = split.computed.nodes
    convolutions = [x for x in nodes if x.target is aten.convolution.default]
    if all(_multiply_adds(x) < LARGE_CONVOLUTION for x in convolutions):
        return set()
    if any(word in str(x.target) for x in nodes for word in _READ_STRIDES):
        return set()
    images = set(convolutions)
    for node in filter(_keeps_layout, nodes):
        if not images.isdisjoint(node.all_input_nodes):
            images.add(node)
    results: Any = split.computed.output_node().args[0]
    return {n for n in split.saved if results[n] in images and _rank(results[n]) == 4}


def is_among_inputs(node: Node, given: torch.Tensor) -> bool:
    """Whether a backward graph's input is a saved activation whose channels are last."""
    is_last = given.is_contiguous(memory_format=torch.channels_last) and not given.is_contiguous()
    return is_last and torch_private.aot_input(node) is None


def _multiply_adds(convolution: Any) -> int:
    result, weight = convolution.meta["val"], convolution.args[1].meta["val"]
    return typical(plain_number(result.numel() * math.prod(weight.shape[1:])))


def _keeps_layout(node: Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or any(word in str(node.target) for word in _KEEP_LAYOUT)


def _rank(node: Node) -> int:
    return getattr(node.meta.get("val"), "ndim", 0)
