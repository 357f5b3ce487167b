"""The stand-in arguments of a traced call, and the changes that the call makes to them."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import torch

from explorer.errors import ExplorerError
from explorer.recording.ops.tensor import storage_of
from explorer.recording.state import Snapshot, accessors
from explorer.recording.structure import Container, Slot, by_path, flatten, is_plain_data, unflatten
from explorer.recording.tracing import arguments
from explorer.recording.tracing.arguments import Dynamic, Signature
from explorer.recording.tracing.tracer import TracedInput, Tracer
from explorer.recording.tracing.updates import argument_objects


class StandIns:
    """The arguments, rebuilt around recorded tensors. An object with no tensor is passed as is."""

    def __init__(self, tracer: Tracer, given: Mapping[str, Any]) -> None:
        self._tracer, self.given = tracer, given
        self.inputs: list[TracedInput] = []
        self.paths: list[str] = []  # of the inputs
        self.by_name: dict[str, Any] = {}
        self.size_names: dict[tuple[int, int], str] = {}  # by input and dimension
        self._named_sizes: dict[str, tuple[str, int]] = {}
        self._parts: dict[str, Any] = {}  # slots index `inputs`
        for name, argument in given.items():
            arrays: list[Any] = []
            structure = flatten(argument, arguments.is_array, arrays)
            tensors = []
            for path, part in by_path(structure, name):
                if isinstance(part, Slot):
                    part = Slot(self._add(path, arrays[part.index]))
                    tensors.append(self.inputs[part.index].stand_ins[0])
                self._parts[path] = part
            self.by_name[name] = unflatten(structure, tensors)
        objects = argument_objects(self.by_name)
        self.objects = {path: x for path, x in objects.items() if _is_callers(x)}
        # A module, an optimizer or a function is part of the model, however it is reached.
        self.models = {path: x for path, x in objects.items() if path not in self.objects}
        self._gradients = [
            (path, found, self._add_gradient(found))
            for path, found in zip(self.paths, self.inputs, strict=True)
            if found.real.is_leaf
        ]
        own = set(map(id, self.objects.values()))
        self.snapshot = Snapshot(
            self.objects,
            skips=lambda thing: id(thing) not in own,
            data_types=(
                part.type
                for part in self._parts.values()
                if isinstance(part, Container) and part.context is None
            ),
        )

    def _add(self, path: str, array: Any) -> int:
        real = arguments.as_tensor(array)
        for index, known in enumerate(self.inputs):
            if known.real is real:
                return index
        marks = array if isinstance(array, Dynamic) else Dynamic(real, ())
        for dim, name in marks.names.items():
            self.size_names[len(self.inputs), dim] = name
            first, size = self._named_sizes.setdefault(name, (path, real.shape[dim]))
            if size != real.shape[dim]:
                raise ExplorerError(
                    f"The size named {name} is {size} in {first} and {real.shape[dim]} in {path}. "
                    "Give sizes that differ different names."
                )
        self.inputs.append(self._tracer.argument(real, marks.dims, marks.container, marks.names))
        self.paths.append(path)
        return len(self.inputs) - 1

    def _add_gradient(self, found: TracedInput) -> TracedInput | None:
        if found.real.grad is None or not found.value.type.is_static:
            return None
        gradient = self._tracer.argument(found.real.grad, ())
        found.stand_ins[0].grad = gradient.stand_ins[0]
        return gradient

    def take_gradients(self) -> None:
        """Adds an argument's `.grad` as an input, if the finished call read or accumulated it."""
        for path, found, gradient in self._gradients:
            tensor, before = found.stand_ins[0], gradient and gradient.stand_ins[0]
            _, use, met = self._tracer.gradient_uses.get(id(tensor), (None, None, None))
            was_cleared = use == "__set__" and met is before
            is_written = gradient is not None and bool(gradient.storage.history)
            if is_written or (not was_cleared and (use or tensor.grad is not before)):
                self._parts[f"{path}.grad"] = gradient and Slot(len(self.inputs))
                if gradient:
                    self.inputs.append(gradient)
                    self.paths.append(f"{path}.grad")

    def is_written_argument(self, tensor: Any) -> bool:
        """Whether this is an argument written in place. A call then returns the original."""
        found = self._tracer.inputs.get(storage_of(tensor)) if self._tracer.owns(tensor) else None
        is_argument = found is not None and found.is_argument and tensor is found.stand_ins[0]
        return bool(found and is_argument and found.storage.history)

    def writes(self) -> list[tuple[Any, str, Any]]:
        """Returns each object that the call changed, with its accessor's name and new contents."""
        found = []
        for thing, accessor, now in self.snapshot.changed():
            if accessor is accessors.GRADIENT:
                before = self.snapshot.contents(thing)[accessor]
                now = {key: x for key, x in now.items() if x is not before[key]}
            found.append((thing, accessor.name, now))
        return found

    def shared(self, changed: list[str], model_state: Snapshot) -> str | None:
        """Returns the path of a changed argument that is also reachable another way, or None.

        The two would be one object in eager, and here they are two.
        """
        originals = argument_objects(self.given)
        counts = collections.Counter(map(id, originals.values()))
        by_model = {id(thing) for thing, _, _ in model_state.changed()}
        for path, thing in self.objects.items():
            original = originals.get(path)
            if not isinstance(thing, torch.Tensor) and (
                id(original) in by_model
                or (path in changed and (original in model_state or counts[id(original)] > 1))
            ):
                return path
        return None

    def describe_to(self, signature: Signature, has_updates: bool, model_state: Snapshot) -> None:
        """Adds the arguments to the signature. Call it after they have been restored."""
        for path, part in self._parts.items():
            is_own = has_updates and is_plain_data(part) and part not in model_state
            signature.expect(path, part, by_value=is_own)
        signature.types += [found.value.type for found in self.inputs]
        signature.paths += self.paths


def _is_callers(thing: Any) -> bool:
    kinds = (torch.Tensor, tuple, list, dict, set, bytearray, collections.deque)
    if isinstance(thing, kinds) or is_plain_data(thing):
        return True
    return isinstance(flatten(thing, torch.is_tensor, []), Container)
