"""What the user's own callable gives for a program's next call. It runs on a copy of itself."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from explorer import recursion
from explorer.analysis.numerics.closeness import gap, tolerance_for
from explorer.analysis.trials import Trial, same_rng
from explorer.graph import Value
from explorer.language.calls import references_only
from explorer.recording import torch_private
from explorer.recording.ops.tensor import LazyTensor
from explorer.recording.shapes.dense import is_dense
from explorer.recording.state import Snapshot, StateChange, accessors
from explorer.recording.state.copies import Copier
from explorer.recording.structure import (
    Container,
    Slot,
    by_path,
    flatten,
    objects_by_path,
    unflatten,
)
from explorer.recording.tracing import arguments
from explorer.recording.tracing.call import split
from explorer.recording.tracing.origin import Origin
from explorer.recording.tracing.trace import ModelFile, Recording
from explorer.recording.tracing.tracer import real_values
from explorer.recording.tracing.updates import argument_objects


@dataclass(frozen=True)
class Reference:
    outputs: list[Any]  # for each output of the graph, whatever the model has in its place
    constants: dict[str, tuple[Any, Any]]  # the program's and the model's, where they differ
    stale: tuple[str, ...]  # what has changed in the model since it was traced
    advanced: tuple[str, ...]  # likewise, but of the things that its own calls change
    runtime: str = ""  # what ran an ONNX file; empty for a model in eager PyTorch


def file_reference(file: ModelFile, given: Mapping[str, Any]) -> Reference | None:
    """Runs an ONNX file in another runtime, unless it draws random numbers or was not kept."""
    if file.reference is None:
        return None
    outputs: list[Any] = []
    with torch_private.plain_eager():
        runtime, results = file.reference(given)
    flatten(results, torch.is_tensor, outputs)
    return Reference(outputs, {}, (), (), runtime)


@recursion.with_headroom
def reference(recording: Recording, call: Trial, given: Mapping[str, Any]) -> Reference:
    """Calls a copy of the model. The copy gets any state that only the program has advanced."""
    origin, inputs = recording.origin, recording.graph.inputs
    assert origin is not None
    ours = dict(zip(inputs, call.given().values(), strict=True))
    changes, present, moved, edited = _compared_with_trace(recording, ours)
    written = [inputs[target] for target in recording.writes.values()]
    copier = Copier((origin.model, _as_traced(recording, given)), _Clones())
    model, named = copier.result
    tensors = {value: copier.of(tensor) for value, tensor in present.items()}
    tensors |= _argument_tensors(recording, named)
    state = Snapshot({"model": model, "arguments": named})
    positional, keywords = split(named, origin.positional)
    with call.same_rng(), state.restoring(), _kept([present[x] for x in written if x in present]):
        for value in set(written) & present.keys() - set(moved):
            tensors[value].detach().copy_(ours[value])
        try:
            with origin.traced_modes(), references_only():
                result = model(*positional, **keywords)
        except Exception as error:
            error.add_note("verify() called the model itself, in eager PyTorch.")
            raise
        found = {**argument_objects(named), **objects_by_path(result, "output")}
        after = tensors | _following({x: tensors[x] for x in present}, state.changes())
        paths = recording.paths("output")
        returned = [i for i, x in enumerate(recording.returned) if type(x) is Value]
        outputs = [*(found.get(paths.get(i, "")) for i in returned), *map(after.get, written)]
        return Reference(
            [real_values(x) if isinstance(x, torch.Tensor) else x for x in outputs],
            dict(_other_constants(recording.result, found)),
            *_differences(origin, changes, [call.graph.names[x] for x in edited]),
        )


def changed_since_trace(
    recording: Recording, names: Mapping[Value, str], state: Mapping[Value, torch.Tensor]
) -> tuple[str, ...]:
    """Returns the attributes and weights in which the user's model now differs from the traced
    one. `state` holds a program's present weights. Nothing is run."""
    if recording.origin is None or recording.is_meta:
        return ()
    changes, _, _, edited = _compared_with_trace(recording, state)
    return _differences(recording.origin, changes, [names[x] for x in edited])[0]


def _compared_with_trace(
    recording: Recording, ours: Mapping[Value, torch.Tensor]
) -> tuple[list[StateChange], dict[Value, Any], list[Value], list[Value]]:
    """Returns the changes to the model's objects, its present tensors, those that have new values,
    and those of them whose values the program's own writes do not explain."""
    assert recording.origin is not None
    changes = recording.origin.state.changes()
    present = _following(recording.origin.tensors, changes)
    written = {recording.graph.inputs[target] for target in recording.writes.values()}
    with torch_private.plain_eager():
        moved = [x for x in present if not _is_close(present[x], recording.state[x], (0, 0))]
        edited = [x for x in moved if x not in written or not _is_close(present[x], ours[x])]
    return changes, present, moved, edited


class ModelCopy:
    """A copy of the user's model and of a call's arguments, which can be called again and again."""

    @recursion.with_headroom
    def __init__(self, recording: Recording, given: Mapping[str, Any]) -> None:
        origin = recording.origin
        assert origin is not None
        present = _following(origin.tensors, origin.state.changes())
        copier = Copier((origin.model, _as_traced(recording, given)), _Clones())
        self.model, self._named = copier.result
        copies = {x: copier.of(tensor) for x, tensor in present.items()}
        copies |= _argument_tensors(recording, self._named)
        written = [recording.graph.inputs[target] for target in recording.writes.values()]
        self._written = [own[x] for own in (present, copies) for x in written if x in own]
        self._origin, self._graph = origin, recording.graph
        self._state = Snapshot({"model": self.model, "arguments": self._named})

    @contextlib.contextmanager
    def restoring(self) -> Iterator[tuple[Any, Any]]:
        """Yields the positional and keyword arguments, and undoes what a call with them changes."""
        origin = self._origin
        with (
            same_rng(self._graph),
            self._state.restoring(),
            _kept(self._written),
            origin.traced_modes(),
        ):
            yield split(self._named, origin.positional)


def _following(
    tensors: Mapping[Value, torch.Tensor], changes: list[StateChange]
) -> dict[Value, Any]:
    """Returns the tensors that the model now holds in the places of these."""
    successors = {id(change.old): change.new for change in changes if change.is_of_tensors}
    return {value: successors.get(id(tensor), tensor) for value, tensor in tensors.items()}


def _differences(
    origin: Origin, changes: list[StateChange], weights: list[str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    paths = [change.path for change in changes if not change.is_of_rng and not change.is_of_tensors]
    own = {path for path in paths if path in origin.volatile or path.endswith(".grad")}
    return (*sorted(set(paths) - own, key=lambda x: (len(x), x)), *weights), tuple(sorted(own))


def _as_traced(recording: Recording, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments in the traced order, with tensors where the trace had tensors."""
    assert recording.origin is not None
    signature = recording.signature

    def convert(path: str, part: Any, arrays: list[Any]) -> Any:
        if isinstance(part, Slot):
            return arguments.as_tensor(arrays[part.index])
        if isinstance(expected := signature.expected.get(path), Slot):
            return torch.tensor(part, dtype=signature.types[expected.index].dtype)
        if not isinstance(part, Container):
            return part
        pairs = zip(part.keys, part.children, strict=True)
        children = tuple(convert(path + key, child, arrays) for key, child in pairs)
        return unflatten(Container(part.type, part.keys, children, part.context), [])

    converted = {}
    for name in recording.origin.names:
        arrays: list[Any] = []
        converted[name] = convert(name, flatten(given[name], arguments.is_array, arrays), arrays)
    return converted


def _argument_tensors(recording: Recording, named: Mapping[str, Any]) -> dict[Value, Any]:
    objects, inputs = argument_objects(named), recording.graph.inputs
    return {x: objects[path] for x, path in zip(inputs, recording.signature.paths, strict=False)}


def _other_constants(result: Any, found: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for path, part in by_path(result, "output"):
        theirs = found.get(path)
        if isinstance(part, Container):
            keys = getattr(flatten(theirs, torch.is_tensor, [], lambda _: True), "keys", ())
            if type(theirs) is not part.type or keys != part.keys:
                yield path, (_outline(part.type, part.keys), _outline(type(theirs), keys))
        elif type(part) in accessors.ATOMS and repr(part) != repr(theirs):
            yield path, (repr(part)[:40], repr(theirs)[:40])


def _outline(kind: type, keys: Any) -> str:
    return f"a {kind.__name__} with {', '.join(keys) or 'no items'}"


def _is_close(tensor: torch.Tensor, other: torch.Tensor, tolerance: Any = None) -> bool:
    if tensor.is_meta:
        return False
    return gap("", real_values(tensor), other, tolerance or tolerance_for([other.dtype])).ok


class _Clones:
    """Copies of tensors, which share memory with each other as the originals do."""

    def __init__(self) -> None:
        self._storages: dict[int, Any] = {}

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        if not is_dense(tensor) or torch_private.is_wrapper_class(type(tensor)):
            return tensor.detach().clone()
        is_plain = tensor.is_cpu and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if not is_plain or tensor.is_conj() or tensor.is_neg():
            return real_values(tensor)
        key = torch_private.storage_identity(tensor)
        if key not in self._storages:
            self._storages[key] = tensor.untyped_storage().clone()
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(self._storages[key], *layout)


@contextlib.contextmanager
def _kept(tensors: list[torch.Tensor]) -> Iterator[None]:
    """Restores tensors on exit. A copied model can still reach some originals, such as globals."""
    saved = [(x, x.detach().clone()) for x in tensors if type(x) is not LazyTensor]
    try:
        yield
    finally:
        for tensor, values in saved:
            if not _is_close(tensor, values, (0, 0)):
                tensor.data.copy_(values)
