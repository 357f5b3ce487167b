"""Copies a model and all that it reaches, closures and globals included."""

from __future__ import annotations

import collections
import copy
import functools
import random
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy
import torch

from explorer.recording import torch_private
from explorer.recording.state import accessors
from explorer.recording.state.accessors import ATOMS, Accessor, Contents
from explorer.recording.state.snapshot import Snapshot

T = TypeVar("T")

_BLANK_BASES = (
    *(collections.OrderedDict, collections.defaultdict, dict, list, set, bytearray),
    *(types.SimpleNamespace, collections.deque, object),
)
_NEVER_COPIED = (type, types.ModuleType)


def private_copy(thing: T) -> T:
    """Returns a copy that can be traced or put in `eval()` without affecting the original. Its
    tensors share memory with the original's, so it must not be run in eager."""
    return Copier(thing, torch.Tensor.detach).result


class Copier:
    """Makes a deep copy. Classes cannot be copied, so the globals that their methods use stay
    shared, except for modules and optimizers."""

    def __init__(self, thing: Any, copy_data: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._copy_data = copy_data
        self._state = state = Snapshot({"": thing}, skips=lambda x: isinstance(x, _NEVER_COPIED))
        self._shared = Snapshot(
            {str(n): x for n, x in enumerate(state.objects(_NEVER_COPIED))},
            skips=lambda x: isinstance(x, torch.nn.Module | torch.optim.Optimizer),
        )
        self._copies: dict[int, Any] = {}
        self._unfilled: list[Any] = []
        with torch.inference_mode(False), torch_private.plain_eager():
            self.result = self.of(thing)
            self._fill()

    def of(self, thing: Any) -> Any:
        """Returns the copy of an object, or the object itself if it is shared."""
        if type(thing) in ATOMS or thing not in self._state:
            return thing
        if id(thing) not in self._copies:
            is_model = isinstance(thing, torch.nn.Module | torch.optim.Optimizer)
            found = self._state.contents(thing)
            is_shared = not found or (thing in self._shared and not is_model)
            self._copies[id(thing)] = thing if is_shared else self._copy_or_blank(thing, found)
        return self._copies[id(thing)]

    def _copy_or_blank(self, thing: Any, found: dict[Accessor, Contents]) -> Any:
        """Copies an immutable object. A mutable one is left blank for `_fill`, to allow cycles."""
        if accessors.TUPLE in found:
            parts = [self.of(part) for part in thing]
            if all(new is old for new, old in zip(parts, thing, strict=True)):
                return thing
            is_named = hasattr(thing, "_fields")
            return tuple.__new__(type(thing), parts) if is_named else type(thing)(parts)
        if accessors.METHOD in found:
            owner, function = map(self.of, found[accessors.METHOD])
            if function is not None:
                return types.MethodType(function, owner)
            return thing if owner is thing.__self__ else getattr(owner, thing.__name__)
        if accessors.REFERENCE in found:
            target = self.of(thing())
            return (
                thing if type(thing) is not weakref.ref or target is None else weakref.ref(target)
            )
        if accessors.RANDOM in found:
            is_global = thing is random.random.__self__ or thing is numpy.random.rand.__self__  # type: ignore[attr-defined]
            return thing if is_global else copy.deepcopy(thing)
        if found.keys() & {accessors.ARRAY, accessors.INDEX}:
            return copy.copy(thing)
        blank = self._blank(thing)
        if blank is not thing:
            self._unfilled.append(thing)
        return blank

    def _blank(self, thing: Any) -> Any:
        kind = type(thing)
        if isinstance(thing, torch.Tensor):
            return self._tensor(thing)
        if kind is functools.partial:
            return functools.partial(print)
        if kind is types.FunctionType:
            cells = [
                self._copies.setdefault(id(x), types.CellType()) for x in thing.__closure__ or ()
            ]
            namespace = thing.__globals__
            if accessors.READ_GLOBALS in self._state.contents(thing):
                if id(namespace) not in self._copies:
                    self._copies[id(namespace)] = dict(namespace)
                namespace = self._copies[id(namespace)]
            return types.FunctionType(thing.__code__, namespace, thing.__name__, None, tuple(cells))
        # Any other class that is written in C has state that we cannot see.
        base = next(base for base in _BLANK_BASES if issubclass(kind, base))
        if hasattr(kind, "__del__") or accessors.POSITION in self._state.contents(thing):
            return thing
        try:
            blank = base.__new__(kind)  # type: ignore[call-overload]
        except TypeError:
            return thing
        if base is collections.deque:
            collections.deque.__init__(blank, (), thing.maxlen)
        elif base is collections.defaultdict:
            blank.default_factory = thing.default_factory
        return blank

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if torch.nn.parameter.is_lazy(tensor):
            blank: Any = type(tensor)
            return blank(tensor.requires_grad, tensor.device, tensor.dtype)
        data = self._copy_data(tensor)
        if isinstance(tensor, torch.nn.Parameter):
            data = torch.nn.Parameter(data, requires_grad=False)
        return data.requires_grad_(True) if tensor.requires_grad else data

    def _fill(self) -> None:
        """Fills the blank copies. Sets and dicts come last: a hash may depend on attributes."""
        hashed = []
        while self._unfilled:
            thing = self._unfilled.pop()
            blank = self._copies[id(thing)]
            for accessor, saved in self._state.contents(thing).items():
                if type(saved) is dict:
                    contents: Any = [(self.of(k), self.of(x)) for k, x in saved.items()]
                else:
                    contents = [self.of(x) for x in saved]
                if accessor is accessors.ITEMS or isinstance(thing, set):
                    hashed.append((blank, accessor, type(saved), contents))
                else:
                    _write(blank, accessor, type(saved)(contents))
            if type(thing) is types.FunctionType:
                blank.__defaults__ = self.of(thing.__defaults__)
                blank.__kwdefaults__ = self.of(thing.__kwdefaults__)
        for blank, accessor, kind, contents in hashed:
            _write(blank, accessor, kind(contents))


def _write(blank: Any, accessor: Accessor, contents: Contents) -> None:
    if accessor is accessors.READ_GLOBALS:
        blank.__globals__.update(contents)
    elif accessor is accessors.PARTIAL:
        blank.__setstate__((*contents, None))
    elif accessor.write and accessor is not accessors.TYPE:
        accessor.write(blank, contents)
