"""Gives layers such as `nn.LazyLinear` their weights, as their first call would."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin

from explorer.recording import torch_private
from explorer.recording.state import Snapshot
from explorer.recording.state.copies import Copier
from explorer.recording.structure import flatten, unflatten
from explorer.recording.tracing import arguments


def unfinished(state: Snapshot) -> list[Any]:
    return [x for x in state.objects(LazyModuleMixin) if torch_private.awaits_first_call(x)]


def initialize(
    layers: Sequence[Any], model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """Initializes the layers in the model itself, so that the program has the same weights. A copy
    of the model is called, to learn what each layer is passed."""
    arrays: list[Any] = []
    structure = flatten((args, dict(kwargs)), arguments.is_array, arrays)
    given = unflatten(structure, [arguments.as_tensor(x) for x in arrays])
    copier = Copier((model, given, layers), lambda x: x.detach().clone())
    model, (args, kwargs), copies = copier.result
    first_calls: dict[Any, tuple[Any, Any]] = {}

    def note(layer: Any, _: Any, args: Any, kwargs: Any) -> None:
        first_calls.setdefault(layer, (args, kwargs))

    for layer, copy in zip(layers, copies, strict=True):
        copy.register_forward_pre_hook(functools.partial(note, layer), with_kwargs=True)
    with torch.random.fork_rng(devices=[]):
        model(*args, **kwargs)
    for layer, call in first_calls.items():
        torch_private.finish_lazy_layer(layer, *call)
