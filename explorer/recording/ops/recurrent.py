"""Records an LSTM or a GRU as one op, so that a long sequence is as quick to record as a short one.

One that needs a gradient is unrolled, and so is a toy, whose steps are worth seeing.
"""

from __future__ import annotations

from typing import Any

import torch

from explorer.graph import Kind, TensorType, leaves, map_leaves
from explorer.recording import torch_private
from explorer.recording.geometry import Geometry
from explorer.recording.ops.recorder import Arguments, Recorder

aten: Any = torch.ops.aten

OPS = {torch.lstm: aten.lstm.input, torch.gru: aten.gru.input}
FEWEST_UNITS, FEWEST_STEPS = 32, 4


def unrolled(op: Any, *args: Any) -> Any:
    if op is aten.lstm.input:
        return torch_private.lstm_decomposition()(*args)
    return torch_private.DECOMPOSITIONS[op](*args)


def record(recorder: Recorder, op: Any, *args: Any) -> Any:
    x, state, weights, has_biases, layers, dropout, is_training, is_two_way, batch_first = args
    if x.dim() != 3 or (is_training and dropout):
        return unrolled(op, *args)
    state = state if torch.is_tensor(state) else tuple(state)
    tensors = x.transpose(0, 1) if batch_first else x, state, tuple(weights)
    if not (
        _are_plain(tensors) and _have_usual_shapes(op, tensors, has_biases, layers, is_two_way)
    ):
        return unrolled(op, *args)
    whole = *tensors, has_biases, layers, 0.0, False, is_two_way, False
    y, *lasts = _record_whole(recorder, op, whole)
    return y.transpose(0, 1) if batch_first else y, *lasts


def _are_plain(tensors: Arguments) -> bool:
    def is_plain(x: torch.Tensor) -> bool:
        if x.requires_grad and torch.is_grad_enabled():
            return False
        has_tangent = torch.autograd.forward_ad.unpack_dual(x).tangent is not None
        return x.dtype == torch.float32 and not (
            has_tangent or torch_private.wraps_other_tensors(x)
        )

    return not torch.is_autocast_enabled("cpu") and all(map(is_plain, leaves(tensors)))


def _have_usual_shapes(
    op: Any, tensors: Arguments, has_biases: bool, layers: int, is_two_way: bool
) -> bool:
    """Projections are not usual, and neither is anything that eager refuses."""
    (steps, batch, width), first = tensors[0].shape, next(iter(leaves(tensors[1:])))
    units, directions, is_lstm = first.shape[-1], 1 + is_two_way, op is aten.lstm.input
    if type(steps) is not int or type(units) is not int:
        return False
    rows = (3 + is_lstm) * units
    expected: list[Any] = [(layers * directions, batch, units)] * (1 + is_lstm)
    for depth in (width, *[directions * units] * (layers - 1)):
        expected += [(rows, depth), (rows, units), *[(rows,)] * 2 * has_biases] * directions
    is_large = steps >= FEWEST_STEPS and units >= FEWEST_UNITS
    return is_large and [tuple(x.shape) for x in leaves(tensors[1:])] == expected


def _record_whole(recorder: Recorder, op: Any, args: Arguments) -> Any:
    with recorder.recording(), torch_private.without_dispatch_modes():
        args = map_leaves(recorder.own, args)
        x, *states = (recorder.describe(each).type for each in leaves(args[:2]))
        width = states[0].shape[2] * (1 + args[7])
        types = TensorType((*x.shape[:2], width), x.dtype), *states
        results = tuple(map(Geometry.contiguous, types))
        return recorder.finish(recorder.node(op, args, {}, Kind.PURE), results, results)
