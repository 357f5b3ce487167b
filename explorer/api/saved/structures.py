"""The nested result of a program as JSON, to be rebuilt with or without the model's classes."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from explorer.api.saved import classes, constants
from explorer.api.saved.constants import Unsavable
from explorer.recording.structure import Container, Slot, flatten, unflatten

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "list": list, "deque": collections.deque}
_BASES: dict[str, type] = {**_SEQUENCES, "dict": dict, "namedtuple": tuple}


def encode(structure: Any) -> Any:
    if isinstance(structure, Slot):
        return {"slot": structure.index}
    if not isinstance(structure, Container):
        return {"constant": constants.encode(structure)}
    cls = structure.type
    kind, items = _items(structure)
    fields = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    return {
        "container": kind,
        **constants.class_name(cls),
        "fields": fields or getattr(cls, "saved_fields", []),
        "keys": [constants.encode(key) for key in items],
        "children": [encode(child) for child in items.values()],
    }


def _items(container: Container) -> tuple[str, dict[Any, Any]]:
    """Returns a container's kind, and its children under the keys that a user indexes by."""
    cls: Any = container.type
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "namedtuple", dict(zip(cls._fields, container.children, strict=True))
    for kind, base in _SEQUENCES.items():
        if issubclass(cls, base):
            return kind, dict(enumerate(container.children))
    # How PyTorch describes any other container is its own affair, so we look at an instance.
    markers = _markers(len(container.children))
    slots = tuple(map(Slot, range(len(markers))))
    sample = unflatten(replace(container, children=slots), markers)
    if not isinstance(sample, dict) and not hasattr(sample, "__dict__"):
        raise Unsavable(f"a {cls.__name__}")
    kind, items = ("dict", sample) if isinstance(sample, dict) else ("object", vars(sample))
    children = dict(zip(map(id, markers), container.children, strict=True))
    return kind, {key: children.get(id(item), item) for key, item in items.items()}


def decode(data: Any) -> Any:
    if "slot" in data:
        return Slot(data["slot"])
    if "constant" in data:
        return constants.decode(data["constant"])
    kind, keys = data["container"], constants.decode(data["keys"])
    children = tuple(decode(child) for child in data["children"])
    if kind == "object":
        return Container(classes.for_object(data), tuple(f".{key}" for key in keys), children)
    found = classes.imported(data)
    if found and issubclass(found, _BASES[kind]):
        with contextlib.suppress(Exception):  # it may not be the class that it was
            return _container(found, kind, keys, children)
    return _container(_stand_in(data, keys), kind, keys, children)


def _stand_in(data: Any, keys: Sequence[Any]) -> type:
    if data["container"] == "namedtuple":
        return collections.namedtuple(data["class"], keys, rename=True, module=data["module"])
    if data["container"] == "dict" and data["fields"]:
        return classes.stand_in(data, classes.Record, saved_fields=tuple(data["fields"]))
    return classes.stand_in(data, _BASES[data["container"]])


def _container(cls: Any, kind: str, keys: Sequence[Any], children: Sequence[Any]) -> Container:
    markers = _markers(len(keys))
    items = dict(zip(keys, markers, strict=True))
    if kind in _SEQUENCES:
        sample = _SEQUENCES[kind](markers)
    elif kind == "namedtuple" or dataclasses.is_dataclass(cls):
        sample = cls(**items)
    else:
        sample = cls(None, items) if cls is collections.defaultdict else cls(items)
    found: list[Any] = []
    shallow = flatten(sample, torch.is_tensor, found)
    if list(map(id, found)) != list(map(id, markers)) or len(shallow.children) != len(markers):
        raise ValueError(f"{cls.__name__} does not hold what it is given")
    return replace(shallow, type=cls, children=tuple(children))


def _markers(count: int) -> list[torch.Tensor]:
    return [torch.zeros(()) for _ in range(count)]
