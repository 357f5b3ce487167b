"""The arguments of an opened file's function, as the Inputs view shows and changes them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import torch

from explorer.api.examples import random_inputs
from explorer.api.opened import calls
from explorer.compiler.signatures import public_functions
from explorer.errors import ExplorerError
from explorer.lowering.syntax import MlirType
from explorer.widgets.state.inputs import Inputs, changed_array
from explorer.widgets.state.view_state import ViewState

_MOST_VALUES_SHOWN = 16


def describe(state: ViewState) -> list[dict[str, str]]:
    found = []
    with contextlib.suppress(ExplorerError):  # there is no one function to call
        for name, type, given in _present(state):
            tensor = torch.as_tensor(given)
            found.append(
                {
                    "name": name,
                    "type": type.text,
                    "shape": ", ".join(map(str, tensor.shape)),
                    "values": _spelled(tensor),
                }
            )
    return found


def as_typed(state: ViewState, typed: Sequence[Sequence[str]]) -> Inputs:
    """Values are repeated to fill the shape. With none, the old ones are."""
    arguments = []
    for (name, type, old), (shape, values) in zip(_present(state), typed, strict=True):
        tensor = torch.as_tensor(old, dtype=type.dtype)
        if values.strip() and values != _spelled(tensor):
            tensor = _parsed(name, values, tensor.dtype)
        tensor = changed_array(name, tensor, shape, str(tensor.dtype).removeprefix("torch."))
        if not (type.admits(tensor.shape) if type.shape is not None else tensor.dim() == 0):
            raise ExplorerError(f"{name} is a {type.text}, so its shape cannot be [{shape}].")
        arguments.append(tensor.item() if type.shape is None else tensor)
    return Inputs(tuple(arguments))


def _present(state: ViewState) -> list[tuple[str, MlirType, Any]]:
    stage: Any = state.workload.stage
    function = state.function_in(stage) or stage.ir.default_function()
    graph, signatures = (
        stage.graph_of(function),
        public_functions(stage.only(function).ir.modules[0]),
    )
    names = [graph.names[x] for x in graph.inputs if x not in graph.weights]
    types = next(iter(signatures.values())).parameters[: len(names)] if signatures else ()
    call = state.inputs
    given = calls.in_order(names, call.args, call.kwargs) if call else []
    return list(
        zip(
            names,
            types,
            given if calls.takes(types, given) else random_inputs(types),
            strict=False,
        )
    )


def _spelled(tensor: torch.Tensor) -> str:
    values = tensor.flatten().tolist() if tensor.numel() <= _MOST_VALUES_SHOWN else []
    return ", ".join(f"{x:.4g}" if isinstance(x, float) else str(x) for x in values)


def _parsed(name: str, text: str, dtype: torch.dtype) -> torch.Tensor:
    words = re.findall(r"[^\s,;\[\]()]+", text.lower().replace("true", "1").replace("false", "0"))
    try:
        return torch.tensor(
            [(float if dtype.is_floating_point else int)(x) for x in words], dtype=dtype
        )
    except (ValueError, RuntimeError, OverflowError):
        raise ExplorerError(
            f"The values of {name} are numbers that fit its type, not {text!r}."
        ) from None
