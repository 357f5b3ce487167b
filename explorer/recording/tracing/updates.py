"""Replays a traced call's changes to its arguments on the arguments of a later call."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from explorer.errors import GuardError, Mismatch
from explorer.recording.state import accessors
from explorer.recording.structure import objects_by_path, unflatten

WRITERS = {
    accessor.name: accessor.write
    for accessor in (accessors.ATTRIBUTES, accessors.ITEMS, accessors.ELEMENTS, accessors.GRADIENT)
    if accessor.write
}


@dataclass(frozen=True)
class Updates:
    """A call's changes to its arguments. `structure` is its result, then a list of (object,
    accessor name, new contents). Each slot indexes `leaves`: the path of one of the caller's own
    objects, or a position in what the recording returns."""

    structure: Any
    leaves: tuple[str | int, ...]
    changed: tuple[str, ...]  # the paths of the objects that get new contents
    paths: Mapping[int, str]  # where the returned values that are stored end up

    def targets(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        objects = argument_objects(arguments)
        counts = collections.Counter(map(id, objects.values()))
        for path in self.changed:
            if counts[id(objects[path])] > 1 and not isinstance(objects[path], torch.Tensor):
                raise GuardError(
                    f"The model changes {path}, and this call passes that object twice, which the "
                    "traced call did not. Pass a copy in one of the places.",
                    [Mismatch("aliasing", path, 1, counts[id(objects[path])])],
                )
        return objects

    def apply(self, targets: Mapping[str, Any], returned: Mapping[int, Any]) -> Any:
        """Returns the call's result, which may hold the caller's own objects."""
        leaves = [targets[x] if isinstance(x, str) else returned[x] for x in self.leaves]
        result, writes = unflatten(self.structure, leaves)
        for target, kind, contents in writes:
            if kind != accessors.GRADIENT.name or isinstance(target, torch.Tensor):
                WRITERS[kind](target, contents)
        return result


def argument_objects(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns every object in the arguments by its path, with their tensors' gradients."""
    objects = {
        path: thing
        for name, argument in arguments.items()
        for path, thing in objects_by_path(argument, name).items()
    }
    leaves = [(path, x) for path, x in objects.items() if isinstance(x, torch.Tensor) and x.is_leaf]
    return objects | {f"{path}.grad": x.grad for path, x in leaves if x.grad is not None}
