"""LSTM, GRU and RNN, with a length for each sequence of a padded batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from explorer.recording.onnx import sizes
from explorer.recording.onnx.nodes import OnnxNode
from explorer.recording.onnx.ops.layers import linear
from explorer.recording.onnx.ops.loops import scan
from explorer.recording.onnx.ops.movement import reversed_within
from explorer.recording.onnx.ops.registry import Tensor, converts

State = Sequence[torch.Tensor]  # the hidden state, and an LSTM's cell
_DEFAULTS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
# Each activation's function, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    **{"sigmoid": (torch.sigmoid,), "tanh": (torch.tanh,), "relu": (torch.relu,)},
    **{"softsign": (functional.softsign,), "softplus": (functional.softplus,)},
    **{"leakyrelu": (functional.leaky_relu, 0.01), "elu": (functional.elu, 1.0)},
    "thresholdedrelu": (lambda x, a: torch.where(x > a, x, 0), 1.0),
    "affine": (lambda x, a, b: a * x + b, 1.0, 0.0),
    "scaledtanh": (lambda x, a, b: a * (b * x).tanh(), 1.0, 1.0),
    "hardsigmoid": (lambda x, a, b: (a * x + b).clamp(0, 1), 0.2, 0.5),
}


class _Cell:
    """One direction's step. It is given the input's share of the gates, with the biases."""

    def __init__(
        self,
        node: OnnxNode,
        activations: Sequence[Any],
        matrix: Tensor,
        bias: Tensor,
        peepholes: Tensor,
    ) -> None:
        self.activations, self.matrix, self.bias = activations, matrix.t(), bias
        self.peepholes, self.options = peepholes, node.attributes
        self.step: Any = {"LSTM": self._lstm, "GRU": self._gru, "RNN": self._rnn}[node.op]

    def _clipped(self, x: torch.Tensor) -> torch.Tensor:
        return x.clamp(-limit, limit) if (limit := self.options.get("clip")) else x

    def _rnn(self, gates: torch.Tensor, hidden: torch.Tensor) -> State:
        return [self.activations[0](self._clipped(gates + hidden @ self.matrix))]

    def _lstm(self, gates: torch.Tensor, hidden: torch.Tensor, cell: torch.Tensor) -> State:
        gate, squash, output = self.activations

        def opened(x: torch.Tensor, peephole: int, cell: torch.Tensor) -> torch.Tensor:
            x = x if self.peepholes is None else x + self.peepholes.chunk(3)[peephole] * cell
            return gate(self._clipped(x))

        i, o, f, c = (gates + hidden @ self.matrix).chunk(4, 1)
        i = opened(i, 0, cell)
        f = 1 - i if self.options.get("input_forget") else opened(f, 2, cell)
        cell = f * cell + i * squash(self._clipped(c))
        return [opened(o, 1, cell) * output(cell), cell]

    def _gru(self, gates: torch.Tensor, hidden: torch.Tensor) -> State:
        (gate, squash), width = self.activations, hidden.shape[1]
        both = gates[:, : 2 * width] + hidden @ self.matrix[:, : 2 * width]
        update, reset = gate(self._clipped(both)).chunk(2, 1)
        matrix, bias = self.matrix[:, 2 * width :], self.bias
        if self.options.get("linear_before_reset"):
            memory = reset * linear(hidden, matrix, bias)
        else:
            memory = linear(reset * hidden, matrix, bias)
        new = squash(self._clipped(gates[:, 2 * width :] + memory))
        return [(1 - update) * new + update * hidden]


@converts(*_DEFAULTS)
def _recurrent(
    x: Tensor, w: Tensor, r: Tensor, b: Tensor = None, lengths: Tensor = None,
    hidden: Tensor = None, cell: Tensor = None, peepholes: Tensor = None, *,
    direction: str = "forward", layout: int = 0, activations: Any = (), activation_alpha: Any = (),
    activation_beta: Any = (), hidden_size: int = 0, clip: float = 0.0, input_forget: int = 0,
    linear_before_reset: int = 0, node: OnnxNode,
) -> Any:  # fmt: skip
    x, count, width = x.transpose(0, 1) if layout else x, len(_DEFAULTS[node.op]), r.shape[2]
    functions = _activations(
        activations or _DEFAULTS[node.op] * 2, activation_alpha, activation_beta
    )
    starts = [
        x.new_zeros(r.shape[0], x.shape[1], width)
        if each is None
        else sizes.with_size(each.transpose(0, 1) if layout else each, 1, x.shape[1])
        for each in (hidden, cell)[: 1 + (node.op == "LSTM")]
    ]
    if lengths is not None:
        lengths = sizes.with_size(lengths, 0, x.shape[1])[:, None]
        is_valid = ((lengths >= 0) & (lengths <= x.shape[0])).all()
        torch._assert_async(is_valid, "a sequence's length is negative, or longer than the input")
    runs = []
    for n in range(r.shape[0]):
        bias, inner = _biases(None if b is None else b[n], node.op, width)
        peephole = None if peepholes is None else peepholes[n]
        own = _Cell(node, functions[n * count : (n + 1) * count], r[n], inner, peephole)
        is_reversed = direction == "reverse" or n == 1
        runs.append(
            _run(own, linear(x, w[n].t(), bias), [s[n] for s in starts], lengths, is_reversed)
        )
    outputs, *finals = zip(*runs, strict=True)
    y = torch.stack(outputs, 1)
    return y.permute(2, 0, 1, 3) if layout else y, *(torch.stack(each, layout) for each in finals)


def _activations(names: Sequence[str], *parameters: Sequence[float]) -> list[Callable[..., Any]]:
    """The listed alphas and betas go, in order, to the activations that take them."""
    given, found = [iter(x) for x in parameters], list[Callable[..., Any]]()
    for function, *defaults in (_ACTIVATIONS[name.lower()] for name in names):
        own = [next(each, default) for each, default in zip(given, defaults, strict=False)]
        found.append(functools.partial(lambda f, own, x: f(x, *own), function, own))
    return found


def _biases(both: Tensor, op: str, width: int) -> tuple[Tensor, Tensor]:
    """Returns the bias of all gates, and the part that a GRU adds inside its reset gate."""
    if both is None:
        return None, None
    outer, inner = both.chunk(2)
    if op != "GRU":
        return outer + inner, None
    return outer + functional.pad(inner[: 2 * width], (0, width)), inner[2 * width :]


def _run(
    cell: _Cell, gates: torch.Tensor, start: State, lengths: Tensor, is_reversed: bool
) -> State:
    """Returns the hidden state at every step, then the final states. Padding gives zeros."""

    def in_order(x: torch.Tensor) -> torch.Tensor:
        if not is_reversed:
            return x
        return x.flip(0) if lengths is None else reversed_within(x, lengths, 0)

    def step(number: Any, state: State, inputs: State) -> tuple[State, State]:
        new = cell.step(*inputs, *state)
        if lengths is None:
            return new, new[:1]
        is_live = lengths > number
        kept = [torch.where(is_live, a, b) for a, b in zip(new, state, strict=True)]
        return kept, [torch.where(is_live, new[0], 0)]

    finals, (outputs,) = scan(step, start, [in_order(gates)], gates.shape[0])
    if lengths is not None:
        finals = [torch.where(lengths > 0, x, 0) for x in finals]
    return [in_order(outputs), *finals]
