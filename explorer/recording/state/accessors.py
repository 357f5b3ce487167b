"""Accessors read and write what one object holds: its items, attributes, closure and so on."""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import io
import itertools
import operator
import pickle
import random
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from explorer.recording.state.scope import is_data, is_users_module

Contents = Any  # a new dict or list

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, torch.Size, torch.dtype}
    | {torch.device, *(kind for kind in numpy.sctypeDict.values() if kind is not numpy.void)}
)


@dataclass(frozen=True, eq=False)
class Accessor:
    name: str
    read: Callable[[Any], Contents]
    write: Callable[[Any, Contents], None] | None  # None if it is read-only
    step: str = "{path}"  # the format of a child's path

    def path(self, outer: str, key: Any) -> str:
        return self.step.format(
            path=outer, key=key, shown=repr(key) if type(key) in ATOMS else "..."
        ).lstrip(".")


def entries(contents: Contents) -> Iterable[tuple[Any, Any]]:
    return contents.items() if type(contents) is dict else enumerate(contents)


def values(contents: Contents) -> Iterable[Any]:
    return contents.values() if type(contents) is dict else contents


def code_within(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_within(constant)


# Containers. A subclass may forbid or intercept writes, so those of the built-in base are used.


def _dict_type(mapping: Any) -> Any:
    return collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict


def _write_items(mapping: Any, items: dict[Any, Any]) -> None:
    base = _dict_type(mapping)
    for key in base.keys(mapping) - items.keys():
        base.__delitem__(mapping, key)
    if not all(map(operator.is_, base.keys(mapping), items)):
        base.clear(mapping)  # only if the order needs it, since another thread may be reading
    for key, value in items.items():
        base.__setitem__(mapping, key, value)


def _write_elements(container: Any, elements: list[Any]) -> None:
    base: Any = next(base for base in _COLLECTIONS if isinstance(container, base))
    base.clear(container)
    (set.update if base is set else base.extend)(container, elements)


_COLLECTIONS = (list, collections.deque, set, bytearray)
ITEMS = Accessor("items", lambda x: dict(_dict_type(x).items(x)), _write_items, "{path}[{shown}]")
ELEMENTS = Accessor("elements", list, _write_elements, "{path}[{key}]")
TUPLE = Accessor("tuple", list, None, "{path}[{key}]")

# Objects


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def attributes_of(thing: Any) -> dict[str, Any]:
    found = dict(vars(thing)) if _has_dict(thing) else {}
    for name, slot in _slots(type(thing)).items():  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(thing)
    return found


def _has_dict(thing: Any) -> bool:
    try:
        return isinstance(object.__getattribute__(thing, "__dict__"), dict)
    except AttributeError:
        return False


def write_attributes(thing: Any, attributes: dict[str, Any]) -> None:
    slots = _slots(type(thing))  # type: ignore[arg-type]
    for name, slot in slots.items():
        with contextlib.suppress(AttributeError):
            slot.__set__(thing, attributes[name]) if name in attributes else slot.__delete__(thing)
    if _has_dict(thing):
        _write_items(vars(thing), {k: v for k, v in attributes.items() if k not in slots})


def _read_class(kind: type) -> dict[str, Any]:
    """Returns a class's members, without dunder data such as `__dict__` and `__doc__`."""
    return {k: x for k, x in vars(kind).items() if not k.startswith("__") or callable(x)}


def _write_class(kind: type, members: dict[str, Any]) -> None:
    for name in _read_class(kind).keys() - members.keys():
        delattr(kind, name)
    for name, member in members.items():
        if name not in vars(kind) or vars(kind)[name] is not member:
            setattr(kind, name, member)


def _write_type(thing: Any, kinds: list[type]) -> None:
    object.__setattr__(thing, "__class__", kinds[0])


ATTRIBUTES = Accessor("attributes", attributes_of, write_attributes, "{path}.{key}")
TYPE = Accessor("type", lambda thing: [type(thing)], _write_type, "type({path})")
MEMBERS = Accessor("members", _read_class, _write_class, "{path}.{key}")
BASES = Accessor("bases", lambda kind: list(kind.__bases__), None)

# Functions


@functools.lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the globals that the code assigns, and those that it only reads."""
    uses = [x for inner in code_within(code) for x in dis.get_instructions(inner)]
    assigned = {x.argval for x in uses if x.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")}
    read = {x.argval for x in uses if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return tuple(sorted(assigned)), tuple(sorted(read - assigned))


def _read_globals(which: int, function: Any) -> dict[str, Any]:
    known = function.__globals__
    return {name: known[name] for name in _global_names(function.__code__)[which] if name in known}


def _write_globals(function: Any, variables: dict[str, Any]) -> None:
    for name in set(_global_names(function.__code__)[0]) - variables.keys():
        function.__globals__.pop(name, None)
    function.__globals__.update(variables)


def _cells(function: Any) -> Iterator[tuple[str, Any]]:
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


def _read_closure(function: Any) -> dict[str, Any]:
    found = {}
    for name, cell in _cells(function):
        with contextlib.suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return found


def _write_closure(function: Any, variables: dict[str, Any]) -> None:
    for name, cell in _cells(function):
        if name in variables:
            cell.cell_contents = variables[name]
        else:
            del cell.cell_contents


def _read_parts(*names: str) -> Callable[[Any], Contents]:
    return lambda thing: [getattr(thing, name, None) for name in names]


ASSIGNED_GLOBALS = Accessor("globals", functools.partial(_read_globals, 0), _write_globals, "{key}")
READ_GLOBALS = Accessor("globals", functools.partial(_read_globals, 1), None, "{key}")
CLOSURE = Accessor("closure", _read_closure, _write_closure, "{key}")
DEFAULTS = Accessor(
    "defaults", _read_parts("__defaults__", "__kwdefaults__"), None, "{path}.defaults"
)
METHOD = Accessor("method", _read_parts("__self__", "__func__"), None)
PARTIAL = Accessor("partial", _read_parts("func", "args", "keywords"), None)
DESCRIPTOR = Accessor("descriptor", _read_parts("__func__", "func", "fget", "fset"), None)
REFERENCE = Accessor("reference", lambda reference: [reference()], None)

# Numbers


def _read_gradient(tensor: torch.Tensor) -> dict[str, Any]:
    return {"requires_grad": tensor.requires_grad, "grad": tensor.grad} if tensor.is_leaf else {}


def _write_gradient(tensor: torch.Tensor, facts: dict[str, Any]) -> None:
    if "requires_grad" in facts and tensor.is_leaf:
        tensor.requires_grad_(facts["requires_grad"])
    if "grad" in facts and (tensor.requires_grad or facts["grad"] is None):
        tensor.grad = facts["grad"]


def _write_array(array: numpy.ndarray, data: list[bytes]) -> None:
    array[...] = numpy.frombuffer(data[0], array.dtype).reshape(array.shape)


def _read_generator(generator: Any) -> list[bytes]:
    if generator is random or isinstance(generator, random.Random):
        return [pickle.dumps(generator.getstate())]
    if isinstance(generator, numpy.random.Generator):
        return [pickle.dumps(generator.bit_generator.state)]
    return [pickle.dumps(generator.get_state(legacy=False))]


def _write_generator(generator: Any, data: list[bytes]) -> None:
    state = pickle.loads(data[0])
    if generator is random or isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


GRADIENT = Accessor("gradient", _read_gradient, _write_gradient, "{path}.{key}")
ARRAY = Accessor("array", lambda array: [array.tobytes()], _write_array)
RANDOM = Accessor("random", _read_generator, _write_generator)

# Iterators


def _read_position(iterator: Any) -> list[Any]:
    """Returns a fingerprint that changes when most kinds of iterator advance."""
    frame = getattr(iterator, "gi_frame", None)
    parts = [frame.f_lasti, *frame.f_locals.values()] if frame else attributes_of(iterator).values()
    count = repr(iterator) if isinstance(iterator, itertools.count) else ""
    return [count, operator.length_hint(iterator), *(x for x in parts if type(x) in ATOMS)]


def _write_index(iterator: Any, state: list[Any]) -> None:
    if state:
        iterator.__setstate__(state[0])


POSITION = Accessor("position", _read_position, None)
INDEX = Accessor("position", lambda iterator: list(iterator.__reduce__()[2:]), _write_index)
STREAMS = (RANDOM, POSITION, INDEX)

_BY_BASE: dict[Any, tuple[Accessor, ...]] = {
    torch.Tensor: (GRADIENT, ATTRIBUTES),
    (types.MethodType, types.BuiltinMethodType): (METHOD,),
    functools.partial: (PARTIAL, ATTRIBUTES),
    (staticmethod, classmethod, property, functools.cached_property): (DESCRIPTOR,),
    weakref.ref: (REFERENCE,),
    random.SystemRandom: (),
    (random.Random, numpy.random.RandomState, numpy.random.Generator): (RANDOM,),
    (type(iter([])), type(iter(()))): (INDEX,),
}
_CONTAINERS: dict[Any, Accessor] = {dict: ITEMS, _COLLECTIONS: ELEMENTS, (tuple, frozenset): TUPLE}


def accessors_of(thing: Any, by_type: dict[type, tuple[Accessor, ...]]) -> tuple[Accessor, ...]:
    """Returns the accessors for an object's contents. `by_type` is a cache."""
    kind = type(thing)
    if (known := by_type.get(kind)) is not None:
        return known
    if kind is types.FunctionType:
        if is_users_module(thing.__globals__.get("__name__")):
            return (CLOSURE, DEFAULTS, ATTRIBUTES, ASSIGNED_GLOBALS, READ_GLOBALS)
        return (CLOSURE, DEFAULTS, ATTRIBUTES) if thing.__closure__ else ()
    if issubclass(kind, type):
        is_own = is_users_module(thing.__module__) and is_data(thing)
        return (MEMBERS, BASES) if is_own else ()
    if issubclass(kind, types.ModuleType):
        if thing is random or thing is numpy.random:
            return (RANDOM,)
        return (ATTRIBUTES,) if is_users_module(thing.__name__) else ()
    if kind is numpy.ndarray:
        return (ARRAY,) if thing.flags.writeable and not thing.dtype.hasobject else ()
    return by_type.setdefault(kind, _accessors_of_instances(kind))


def _accessors_of_instances(kind: type) -> tuple[Accessor, ...]:
    for base, accessors in _BY_BASE.items():
        if issubclass(kind, base):
            return accessors
    if issubclass(kind, Iterator) and not is_users_module(kind.__module__):
        return () if issubclass(kind, io.IOBase) else (POSITION,)
    found = [accessor for base, accessor in _CONTAINERS.items() if issubclass(kind, base)]
    return (*found, ATTRIBUTES, TYPE) if is_data(kind) else tuple(found)
