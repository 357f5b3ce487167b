"""A loop over the first axis of tensors, for Scan, Loop and the recurrent layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from explorer.recording.onnx.sizes import Size, number
from explorer.recording.ops.tensor import LazyTensor, recorder_of
from explorer.recording.tracing.higher_order import record_higher_order

Tensors = Sequence[torch.Tensor]
Step = Callable[[Any, Tensors, Tensors], tuple[Tensors, Tensors]]
MAX_UNROLLED = 32  # iterations


def scan(step: Step, state: Tensors, inputs: Tensors, length: Size) -> tuple[Tensors, Tensors]:
    """Calls `step(number, state, slices)`, which returns the next state and its outputs. Returns
    the last state and the stacked outputs. A short loop is unrolled, as a trace would unroll it."""
    start = number(0)
    if (
        isinstance(length, int)
        and length
        and (type(start) is not LazyTensor or length <= MAX_UNROLLED)
    ):
        rows = []
        for n in range(length):
            state, outputs = step(number(n), state, [x[n] for x in inputs])
            rows.append(outputs)
        return state, [torch.stack(column) for column in zip(*rows, strict=True)]

    # This call only shows the outputs' types. Nothing uses its ops, so they are not in the graph.
    _, examples = step(start, state, [x.new_zeros(x.shape[1:]) for x in inputs])
    buffers = [torch.zeros(length, *x.shape, dtype=x.dtype) for x in examples]
    if isinstance(length, int) and not length:
        return state, buffers
    end, count = number(length), len(state)

    def iteration(n: torch.Tensor, *carried: torch.Tensor) -> Tensors:
        at = n.reshape(1)
        new, outputs = step(n, carried[:count], [x.index_select(0, at)[0] for x in inputs])
        pairs = zip(carried[count:], outputs, strict=True)
        return n + 1, *new, *(buffer.index_copy(0, at, x[None]) for buffer, x in pairs)

    _, *results = while_loop(lambda n, *_: n < end, iteration, [start, *state, *buffers])
    return results[:count], results[count:]


def while_loop(condition: Callable[..., Any], body: Callable[..., Any], start: Tensors) -> Tensors:
    """Records a loop whose first carried tensor is a recorded one."""
    tracer: Any = recorder_of(start[0])
    owned = tuple(x[...] for x in start)  # a constant gets its stand-in
    return record_higher_order(
        tracer, torch.ops.higher_order.while_loop, condition, body, owned, ()
    )
