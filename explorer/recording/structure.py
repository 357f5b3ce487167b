"""Flattens nested inputs and outputs into leaves and a structure, and unflattens them."""

from __future__ import annotations

import copy
import enum
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from explorer.graph import exact
from explorer.recording import torch_private
from explorer.recording.state.accessors import ATOMS, attributes_of, write_attributes
from explorer.recording.state.scope import is_data

_OPAQUE = (
    *(torch.nn.Module, torch.optim.Optimizer, type, types.ModuleType),
    *(types.FunctionType, types.MethodType, enum.Enum),
)
_BASES = (tuple, list, dict)
_MAX_OBJECT_DEPTH = 6  # the nesting depth of objects past which only plain data is followed


@dataclass(frozen=True)
class Slot:
    """The placeholder for one leaf in a structure."""

    index: int


@dataclass(frozen=True)
class Container:
    """A pytree container or, if `context` is None, an object with tensor attributes."""

    type: type
    keys: tuple[str, ...]
    children: tuple[Any, ...]  # slots, containers and constants
    context: Any = None


def flatten(
    thing: Any,
    is_leaf: Callable[[Any], bool],
    found: list[Any],
    opens: Callable[[Any], bool] | None = None,
) -> Any:
    """Returns `thing` with a `Slot` for each leaf, and appends the leaves to `found`. An object
    that holds no leaf stays a constant, unless `opens` returns true for it."""
    opened: list[Any] = []
    seen: set[int] = set()

    def walk(thing: Any, objects: tuple[int, ...]) -> Any:
        if is_leaf(thing):
            found.append(thing)
            return Slot(len(found) - 1)
        if type(thing) in ATOMS or not (parts := _parts(thing)):
            return thing
        children, keys, context = parts
        if context is not None:
            inner = tuple(walk(child, objects) for child in children)
            return Container(type(thing), tuple(keys), inner, context)
        # Only data is followed to any depth, and only once: an object graph has endless paths.
        is_far = len(objects) >= _MAX_OBJECT_DEPTH and (
            id(thing) in seen or not is_data(type(thing))
        )
        if is_far or id(thing) in objects:
            return thing
        seen.add(id(thing))
        before = len(found) + len(opened)
        if opens and opens(thing):
            opened.append(thing)
        inner = tuple(walk(child, (*objects, id(thing))) for child in children)
        is_whole = len(found) + len(opened) == before
        return thing if is_whole else Container(type(thing), tuple(keys), inner)

    try:
        return walk(thing, ())
    finally:  # `walk` refers to itself, which would keep an old cache alive until a collection
        walk = None  # type: ignore[assignment]


def _parts(thing: Any) -> tuple[Sequence[Any], Sequence[str], Any] | None:
    """Returns the children, their keys, and the pytree context, which is None for an object."""
    if parts := torch_private.container_parts(thing):
        return parts
    if isinstance(thing, _BASES):
        base = next(x for x in _BASES if isinstance(thing, x))
        return torch_private.container_parts(base(thing))
    if isinstance(thing, _OPAQUE):
        return None
    attributes = attributes_of(thing)
    return list(attributes.values()), [f".{key}" for key in attributes], None


def objects_by_path(thing: Any, path: str) -> dict[str, Any]:
    """Returns `thing` and each object nested in it, by the path that `by_path` gives it."""
    found: dict[str, Any] = {}
    _add_objects(thing, flatten(thing, torch.is_tensor, [], is_plain_data), path, found)
    return found


def _add_objects(thing: Any, structure: Any, path: str, found: dict[str, Any]) -> None:
    found[path] = thing
    if type(structure) is Container and (parts := _parts(thing)):
        for child, key, inner in zip(parts[0], parts[1], structure.children, strict=True):
            _add_objects(child, inner, path + key, found)


def description(thing: Any) -> dict[str, Any]:
    """Returns a dict that is equal for things with equal constants at the same paths."""

    def comparable(part: Any) -> Any:
        if isinstance(part, Container):
            return part.type, part.keys
        if isinstance(part, numpy.ndarray):
            return part.dtype, part.shape, part.tobytes()
        return type(part), exact(frozen(part))

    structure = flatten(thing, torch.is_tensor, [], is_plain_data)
    return {path: comparable(part) for path, part in by_path(structure, "")}


def is_plain_data(thing: Any) -> bool:
    """Whether the object's whole state is in its attributes."""
    return _is_plain_class(type(thing))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _is_plain_class(kind: Any) -> bool:
    is_python = kind.__new__ in (object.__new__, types.SimpleNamespace.__new__)
    return is_python and is_data(kind) and not issubclass(kind, (*_OPAQUE, Iterator))


def unflatten(structure: Any, leaves: Sequence[Any]) -> Any:
    if isinstance(structure, Slot):
        return leaves[structure.index]
    if not isinstance(structure, Container):
        return structure
    children = [unflatten(child, leaves) for child in structure.children]
    if structure.context is None:
        rebuilt: Any = structure.type.__new__(structure.type)  # type: ignore[call-overload]
        names = (key[1:] for key in structure.keys)
        write_attributes(rebuilt, dict(zip(names, children, strict=True)))
        return rebuilt
    rebuilt = torch_private.rebuild_container(children, structure.context)
    return rebuilt if isinstance(rebuilt, structure.type) else structure.type(rebuilt)


def by_path(structure: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yields each container, slot and constant, with its path in Python syntax."""
    waiting = [(path, structure)]
    while waiting:
        yield (own := waiting.pop())
        if type(part := own[1]) is Container:
            waiting += zip(
                [own[0] + key for key in part.keys[::-1]], part.children[::-1], strict=True
            )


def named_tensors(result: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the tensors in a call's result, with paths such as `output[0]`."""
    tensors: list[torch.Tensor] = []
    for path, part in by_path(flatten(result, torch.is_tensor, tensors), "output"):
        if isinstance(part, Slot):
            yield path, tensors[part.index]


def frozen(constant: Any) -> Any:
    """Copies a mutable set or bytearray, so that later edits do not change the constant."""
    return copy.copy(constant) if isinstance(constant, set | bytearray) else constant
