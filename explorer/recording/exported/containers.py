"""The containers in which a .pt2 program takes its arguments and returns its results."""

from __future__ import annotations

import collections
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from explorer.recording import torch_private
from explorer.recording.exported.guards import require

_NAMEDTUPLE = "collections.namedtuple"


class Containers:
    """Flattens and unflattens by the file's tree specs: a type, a context and children."""

    def __init__(self, namedtuples: Mapping[str, Any]) -> None:
        """`namedtuples` has each one's fields. One whose class is not imported gets a stand-in."""
        self._namedtuples: dict[str, Any] = {
            name: _namedtuple(name, tuple(found["field_names"]))
            for name, found in namedtuples.items()
        }

    def flatten(self, thing: Any, spec: Any) -> Iterator[Any]:
        if spec["type"] is None:
            yield thing
            return
        keys, specs = self._keys(spec), spec["children_spec"]
        if keys and (fields := _fields_of(thing)) is not None:
            parts: Sequence[Any] = [fields[x] for x in keys] if fields.keys() == set(keys) else ()
        elif isinstance(thing, tuple | list):
            parts = thing
        else:
            parts = (torch_private.container_parts(thing) or [()])[0]
        wanted = f"a {spec['type']} of {keys or len(specs)}"
        require(len(parts) == len(specs), "an argument", wanted, thing)
        for part, inner in zip(parts, specs, strict=True):
            yield from self.flatten(part, inner)

    def unflatten(self, leaves: Iterator[Any], spec: Any) -> Any:
        """Rebuilds a container. One whose class is not imported becomes a dict or a tuple."""
        if spec["type"] is None:
            return next(leaves)
        parts = [self.unflatten(leaves, x) for x in spec["children_spec"]]
        if spec["type"] == _NAMEDTUPLE:
            return self._namedtuples[spec["context"]](*parts)
        if unflatten := torch_private.container_unflattener(spec["type"]):
            return unflatten(parts, json.loads(spec["context"]))
        keys = self._keys(spec)
        return dict(zip(keys, parts, strict=True)) if keys else tuple(parts)

    def _keys(self, spec: Any) -> Sequence[Any]:
        """Returns the names of a container's children, if they have any."""
        if spec["type"] == _NAMEDTUPLE:
            return self._namedtuples[spec["context"]]._fields
        context = spec["context"]
        if isinstance(context, dict):  # a defaultdict's
            keys = context.get("dict_context", ())
        else:
            keys = json.loads(context) if str(context).startswith("[") else ()
        if keys and isinstance(keys[0], list):  # a dataclass lists its None fields separately
            keys = keys[0]
        is_named = all(isinstance(key, str | int) for key in keys)
        return keys if is_named and len(keys) == len(spec["children_spec"]) else ()


def _fields_of(thing: Any) -> Mapping[Any, Any] | None:
    if isinstance(thing, Mapping):
        return thing
    if dataclasses.is_dataclass(thing):
        fields = {x.name: getattr(thing, x.name) for x in dataclasses.fields(thing)}
        return {name: value for name, value in fields.items() if value is not None}
    return thing._asdict() if hasattr(thing, "_asdict") else None


def _namedtuple(name: str, fields: tuple[str, ...]) -> Any:
    imported = torch_private.container_class(name)
    if getattr(imported, "_fields", None) == fields:
        return imported
    short = name.rpartition(".")[2]
    short = short if short.isidentifier() else "Fields"
    return type(short, (collections.namedtuple(short, fields),), {"is_stand_in": True})
