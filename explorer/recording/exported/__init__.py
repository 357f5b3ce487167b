"""Programs of `torch.export`, in memory and in .pt2 files, as models that can be traced."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from explorer.recording.exported.archive import read_pt2
from explorer.recording.structure import flatten, unflatten
from explorer.recording.tracing.arguments import dynamic


def is_exported(thing: object) -> bool:
    is_path = isinstance(thing, str | os.PathLike)
    return (
        str(thing).lower().endswith(".pt2")
        if is_path
        else type(thing).__name__ == "ExportedProgram"
    )


def as_call(exported: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    """Returns the model, args and kwargs to trace. With no arguments given, they are the exported
    examples, with their dynamic sizes marked."""
    if isinstance(exported, str | os.PathLike):
        model: Any = read_pt2(exported)
        examples, free = model.examples, model.dynamic_dims
    else:
        model, examples = exported.module(), exported.example_inputs
        given = set(map(str, exported.graph_signature.user_inputs))
        nodes = exported.graph.find_nodes(op="placeholder")
        fakes = (node.meta.get("val") for node in nodes if node.name in given)
        shapes = (x.shape for x in fakes if torch.is_tensor(x))
        free = [[d for d, n in enumerate(x) if isinstance(n, torch.SymInt)] for x in shapes]
    if args or kwargs or not examples:
        return model, args, kwargs
    tensors: list[torch.Tensor] = []
    structure = flatten(examples, torch.is_tensor, tensors)
    marked = [dynamic(x, *dims) if dims else x for x, dims in zip(tensors, free, strict=True)]
    return model, *unflatten(structure, marked)
