"""Takes nested inputs and outputs apart into leaves, and puts them together again."""

from __future__ import annotations

import copy
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from explorer.recording import torch_private

_OPAQUE = (torch.nn.Module, torch.optim.Optimizer, type, types.ModuleType, types.FunctionType)
_DEEPEST_OBJECT = 6


@dataclass(frozen=True)
class Slot:
    """The place of one leaf."""

    index: int


@dataclass(frozen=True)
class Container:
    """A container that PyTorch knows, or, with no context, an object with tensor attributes."""

    type: type
    keys: tuple[str, ...]
    children: tuple[Any, ...]  # slots, containers and constants
    context: Any = None


def take_apart(thing: Any, is_leaf: Callable[[Any], bool], found: list[Any]) -> Any:
    """`thing` with a `Slot` for each leaf. The leaves are added to `found`."""

    def walk(thing: Any, objects: tuple[int, ...]) -> Any:
        if is_leaf(thing):
            found.append(thing)
            return Slot(len(found) - 1)
        if not isinstance(thing, torch.Size) and (parts := torch_private.container_parts(thing)):
            children, keys, context = parts
            inner = tuple(walk(child, objects) for child in children)
            return Container(type(thing), tuple(keys), inner, context)
        if isinstance(thing, tuple | list | dict):
            base = next(base for base in (tuple, list, dict) if isinstance(thing, base))
            inner = walk(base(thing), objects)
            return Container(type(thing), inner.keys, inner.children, inner.context)
        if (
            hasattr(thing, "__dict__")
            and not isinstance(thing, _OPAQUE)
            and id(thing) not in objects
            and len(objects) < _DEEPEST_OBJECT
        ):
            before = len(found)
            inner = tuple(walk(value, (*objects, id(thing))) for value in vars(thing).values())
            if len(found) > before:
                return Container(type(thing), tuple(f".{key}" for key in vars(thing)), inner)
        return thing

    return walk(thing, ())


def put_together(structure: Any, leaves: Sequence[Any]) -> Any:
    if isinstance(structure, Slot):
        return leaves[structure.index]
    if not isinstance(structure, Container):
        return structure
    children = [put_together(child, leaves) for child in structure.children]
    if structure.context is None:
        rebuilt: Any = structure.type.__new__(structure.type)  # type: ignore[call-overload]
        vars(rebuilt).update(zip((key[1:] for key in structure.keys), children, strict=True))
        return rebuilt
    rebuilt = torch_private.rebuild_container(children, structure.context)
    return rebuilt if isinstance(rebuilt, structure.type) else structure.type(rebuilt)


def by_path(structure: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each container, slot and constant, under the path that Python would reach it by."""
    yield path, structure
    if isinstance(structure, Container):
        for key, child in zip(structure.keys, structure.children, strict=True):
            yield from by_path(child, path + key)


def named_tensors(result: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in what a call returned, under paths such as `output[0]`."""
    tensors: list[torch.Tensor] = []
    for path, part in by_path(take_apart(result, torch.is_tensor, tensors), "output"):
        if isinstance(part, Slot):
            yield path, tensors[part.index]


def frozen(constant: Any) -> Any:
    """A copy that later edits cannot reach, for the kinds of constant that compare by value."""
    return copy.copy(constant) if isinstance(constant, set | bytearray) else constant
