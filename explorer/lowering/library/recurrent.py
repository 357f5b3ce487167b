"""Gives each layer of an LSTM or a GRU to two kernels: a matmul of all inputs, and the steps."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from explorer.graph import Op, TensorType, Value
from explorer.kernels import recurrence
from explorer.language import ceil_div
from explorer.lowering.library import tiles
from explorer.lowering.library.call import Chooser
from explorer.lowering.passes.rewriter import Results, aten, typical

_CELLS = {aten.lstm.input: recurrence.lstm_cell, aten.gru.input: recurrence.gru_cell}


def fused(new: Chooser, op: Op) -> Results | None:
    """The recorder keeps such an op whole only in f32, with no dropout, and with time first."""
    if op.target not in _CELLS or not new.target.registers:
        return None
    x, firsts, weights, has_biases, layers, _, _, is_bidirectional, _ = op.args
    firsts = firsts if op.target is aten.lstm.input else (firsts, firsts)
    (steps, batch, _), count, lasts = x.type.shape, 4 if has_biases else 2, []
    numbers = itertools.count()
    for _ in range(layers):
        outputs = []
        for backwards in (False, True)[: 1 + is_bidirectional]:
            n = next(numbers)
            for_input, for_output, *biases = weights[n * count : (n + 1) * count]
            inputs = _linear(new, x, for_input, biases[:1])
            start = [new.reshape(new.narrow(y, 0, n, 1), batch, y.type.shape[2]) for y in firsts]
            options = {"cell": _CELLS[op.target], "backwards": backwards}
            y, state = _steps(
                new, inputs, for_output, biases[1] if biases else None, start, options
            )
            outputs.append(y)
            lasts.append(
                (new.narrow(y, 0, 0 if backwards else steps - 1, 1), new.with_rank(state, 3))
            )
        x = _joined(new, outputs, 2)
    return (x, *(_joined(new, each, 0) for each in zip(*lasts, strict=True)))[: len(op.results)]


def _joined(new: Chooser, parts: Sequence[Value], dim: int) -> Value:
    return parts[0] if len(parts) == 1 else new.cat(parts, dim)


def _linear(new: Chooser, x: Value, weight: Value, bias: Sequence[Value]) -> Value:
    (steps, batch, depth), columns = x.type.shape, weight.type.shape[0]
    operands = *bias, new.reshape(x, steps * batch, depth), new.permute(weight, 1, 0)
    y = new.emit(
        aten.addmm.default if bias else aten.mm.default, *operands, shape=(steps * batch, columns)
    )
    return new.reshape(y, steps, batch, columns)


def _steps(
    new: Chooser, inputs: Value, weight: Value, bias: Value | None, start: Sequence[Value],
    options: dict[str, Any],
) -> tuple[Value, ...]:  # fmt: skip
    """Returns each step's output, and the last state."""
    (steps, batch, columns), units = inputs.type.shape, weight.type.shape[1]
    assert new.target.registers
    (registers, lanes), gates = new.target.registers, columns // units
    panels = ceil_div(units, lanes)
    padded = new.pad(new.reshape(weight, gates, units, units), gates, panels * lanes, units)
    packed = new.permute(new.reshape(padded, gates, panels, lanes, units), 1, 3, 0, 2)
    # Weights that outgrow a core's cache are better shared out among the cores, in each step.
    is_whole = 4 * weight.type.numel <= 2 * new.target.cache_bytes
    blocks = max(ceil_div(typical(batch), min((registers - 1) // gates - 1, 8)), 1 + is_whole)
    height = ceil_div(typical(batch), blocks)

    def launched(inputs: Value, output: Value, state: Value) -> tuple[Value, ...]:
        length = inputs.type.shape[0]
        types = [TensorType(x, inputs.type.dtype) for x in ((length, batch, units), (batch, units))]
        flops, work = 2 * inputs.type.numel * units, 2 * length * height * gates * units
        launch = tiles.launch(
            new.target, ceil_div(batch, height) * (1 if is_whole else panels),
            work * (panels if is_whole else 1),
        )  # fmt: skip
        return new.call_for(
            "recurrence", recurrence.recurrence, (inputs, packed, bias, output, state), types,
            (flops + 6 * inputs.type.numel, flops), MR=height, **launch, **options,
        )  # fmt: skip

    if is_whole:
        return launched(inputs, *start)
    (output, state), outputs, order = start, [], -1 if options["backwards"] else 1
    for step in range(steps)[::order]:
        y, state = launched(new.narrow(inputs, 0, step, 1), output, state)
        output = new.reshape(y, batch, units)
        outputs.append(y)
    return new.cat(outputs[::order], 0), state
