"""Explains a call that does not fit an ONNX file, in the file's own names for its sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from explorer.errors import GuardError
from explorer.graph import TensorType
from explorer.graph.names import closest
from explorer.recording.tracing.trace import Recording


def explained(error: GuardError, recording: Recording, given: Mapping[str, Any]) -> GuardError:
    """Restates a guard's failure in the file's terms. `given` has the arguments by name."""
    assert recording.file
    signature = recording.signature
    names = {signature.types[n].shape[axis]: x for (n, axis), x in recording.size_names.items()}

    def spelled(type: Any) -> str:
        if not isinstance(type, TensorType):
            return "nothing" if type is None else str(type)
        shape = (x if isinstance(x, int) else names.get(x, "?") for x in type.shape)
        return str(TensorType(tuple(shape), type.dtype))

    lines = [
        f"  {x.path}: there is no such input. {closest(x.path, signature.positional)}"
        if x.expected is None
        else f"  {x.path}: expected {spelled(x.expected)}, got {spelled(x.actual)}"
        for x in error.mismatches
    ]
    head = f"The call does not fit the inputs of {recording.file.name}, as it was opened:"
    clashes = dict.fromkeys(_clashes(recording, given))
    return GuardError("\n".join((head, *lines, *clashes)), error.mismatches, signature.source)


def _clashes(recording: Recording, given: Mapping[str, Any]) -> Iterator[str]:
    first: dict[str, tuple[str, int]] = {}
    for (position, axis), name in sorted(recording.size_names.items()):
        path = recording.signature.paths[position]
        if axis < len(shape := getattr(given.get(path), "shape", ())):
            other, size = first.setdefault(name, (path, shape[axis]))
            if size != shape[axis]:
                yield f"The size {name} is {size} in {other}, and {shape[axis]} in {path}."
