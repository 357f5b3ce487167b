"""The steps of an LSTM or a GRU, on a CPU. A step's matmul and its gates share one tile."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

import explorer
from explorer import language as kl
from explorer.kernels.attention import outer_products
from explorer.kernels.epilogue import indexable
from explorer.kernels.parallel import parallel_for

# A cell takes each gate's part from the input, its part from the last output, and the state. It
# returns the output and the new state. It serves tiles and tensors alike.


def lstm_cell(given: Sequence[Any], own: Sequence[Any], state: Any) -> tuple[Any, Any]:
    admit, keep, fresh, emit = [a + b for a, b in zip(given, own, strict=True)]
    state = keep.sigmoid() * state + admit.sigmoid() * fresh.tanh()
    return emit.sigmoid() * state.tanh(), state


def gru_cell(given: Sequence[Any], own: Sequence[Any], state: Any) -> tuple[Any, Any]:
    reset, keep = [(given[n] + own[n]).sigmoid() for n in (0, 1)]
    fresh = (given[2] + reset * own[2]).tanh()
    state = (state - fresh) * keep + fresh
    return state, state


def _reference(
    inputs: Any, packed: Any, bias: Any, output: Any, state: Any, *, cell: Any, backwards: bool
) -> Any:
    _, units, gates, _ = packed.shape
    matrix, outputs = packed.permute(1, 2, 0, 3).flatten(2)[..., :units].flatten(1), []
    for given in inputs.unbind()[:: -1 if backwards else 1]:
        own = output @ matrix if bias is None else output @ matrix + bias
        output, state = cell(given.chunk(gates, 1), own.chunk(gates, 1), state)
        outputs.append(output)
    return torch.stack(outputs[:: -1 if backwards else 1]), state


@explorer.kernel(reference=_reference, grid=lambda *inputs, workgroups: workgroups)
def recurrence(
    inputs: kl.Tensor, packed: kl.Tensor, bias: kl.Tensor | None, first_output: kl.Tensor,
    first_state: kl.Tensor, out: kl.Tensor, state: kl.Tensor, MR: int = 2, workgroups: int = 32,
    cell: Callable[..., Any] = lstm_cell, backwards: bool = False,
) -> None:  # fmt: skip
    """Takes the inputs' part of the gates as [steps, batch, gates * units], and the weights of the
    last output as [panels, units, gates, lanes]. Gives each step's output, and the last state.

    A task takes MR sequences through all steps, so it waits for no other. If there is only one
    step, each panel is a task of its own.
    """
    (steps, batch, _), (panels, units, gates, lanes) = inputs.shape, packed.shape
    blocks, turns = kl.ceil_div(batch, MR), 1 if steps == 1 else panels

    def gates_at(row: kl.Tensor, unit: Any) -> list[Any]:
        return [kl.load(row.view(gates, units), (gate, unit), lanes) for gate in range(gates)]

    for task in parallel_for(blocks * panels // turns):
        top = task % blocks * MR
        rows = [min(top + r, batch - 1) for r in range(MR)]
        for n in range(steps):
            step = steps - 1 - n if backwards else n
            before = min(step + 1, steps - 1) if backwards else max(step - 1, 0)
            outputs = [kl.where(n == 0, first_output[row], out[before, row]) for row in rows]
            for turn in range(turns):
                # Back and forth, so that a step starts with the panels that the cache still has.
                panel = task // blocks + kl.where(n % 2 == 0, turn, turns - 1 - turn)
                weights, unit = packed[panel].view(units, -1), panel * lanes
                sums = outer_products(kl.zeros(MR, gates * lanes), outputs, weights, units)
                sums_of = indexable(sums)
                for row in range(top, min(top + MR, batch)):
                    own = list(sums_of(row - top).reshape(gates, lanes))
                    if bias is not None:
                        own = [a + b for a, b in zip(own, gates_at(bias, unit), strict=True)]
                    old = kl.load(kl.where(n == 0, first_state[row], state[row]), unit, lanes)
                    output, new = cell(gates_at(inputs[step, row], unit), own, old)
                    kl.store(out, (step, row, unit), output)
                    kl.store(state, (row, unit), new)
