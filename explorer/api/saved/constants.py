"""Python constants and symbolic sizes as JSON, exactly: 1, 1.0 and True stay apart.

A tuple is an array. What JSON lacks is an object whose first key says what it is.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from typing import Any

import numpy
import sympy
import torch

from explorer.api.saved import classes
from explorer.graph import is_symbolic
from explorer.graph.types import dtype_label
from explorer.recording import torch_private
from explorer.runtime.stored import dtype_named

_MAX_DEPTH = 40
_COLLECTIONS: dict[str, Any] = {x.__name__.lower(): x for x in (list, set, frozenset, torch.Size)}
_COLLECTION_TAGS = {kind: tag for tag, kind in _COLLECTIONS.items()}


class Unsavable(Exception):
    """Something has no saved form. The message names its kind."""


def class_name(kind: type, with_modules: bool = True) -> dict[str, str]:
    return {"class": kind.__name__} | ({"module": kind.__module__} if with_modules else {})


def encode(thing: Any, with_modules: bool = True, depth: int = 0) -> Any:
    """Returns a constant as JSON data. Without modules, classes are known by name alone."""

    def inner(part: Any) -> Any:
        return encode(part, with_modules, depth + 1)

    kind = type(thing)
    if depth > _MAX_DEPTH:
        raise Unsavable(f"a {kind.__name__} that contains itself")
    if thing is None or kind in (bool, int, str):
        return thing
    if kind is float:
        return thing if math.isfinite(thing) else {"float": repr(thing)}
    if kind is tuple:
        return [inner(item) for item in thing]
    if kind in _COLLECTION_TAGS:
        items = [inner(item) for item in thing]
        return {
            _COLLECTION_TAGS[kind]: sorted(items, key=repr) if "set" in kind.__name__ else items
        }
    if kind is dict:
        return {"dict": inner(tuple(thing.items()))}
    if kind is complex:
        return {"complex": inner((thing.real, thing.imag))}
    if kind is bytes:
        return {"bytes": thing.hex()}
    if kind in (slice, range):
        return {kind.__name__: inner((thing.start, thing.stop, thing.step))}
    if thing is ...:
        return {"ellipsis": None}
    if kind is torch.dtype:
        return {"dtype": dtype_label(thing)}
    if kind in (torch.layout, torch.memory_format):
        return {"layout": str(thing).removeprefix("torch.")}
    if kind is torch.device:
        return {"device": str(thing)}
    if isinstance(thing, numpy.generic | numpy.ndarray) and thing.dtype.kind in "biufc":
        shape = thing.shape if isinstance(thing, numpy.ndarray) else None
        return {"numpy": inner((thing.dtype.name, shape, tuple(thing.ravel().tolist())))}
    if isinstance(thing, type):
        return {"type": class_name(thing, with_modules)}
    if is_symbolic(thing):
        return _encode_expression(thing)
    if isinstance(thing, enum.Enum):
        return {"enum": [class_name(kind, with_modules), thing.name, inner(thing.value)]}
    if classes.is_plain_object(thing):
        return {"object": [class_name(kind, with_modules), inner(dict(vars(thing)))]}
    raise Unsavable(f"a {kind.__name__}")


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(decode(item) for item in data)
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode(content))
    return _DECODERS[tag](content)


def _encode_expression(expression: Any) -> Any:
    if expression.is_Symbol:
        return {"symbol": expression.name}
    if expression.is_Rational:
        return {"rational": [expression.p, expression.q]}
    if expression.is_Float:
        return {"real": float(expression)}
    name = type(expression).__name__
    # PyTorch has functions of its own, some of which share a name with sympy's.
    for tag, functions in _function_tables().items():
        if functions.get(name) is type(expression):
            return {tag: [name, *map(_encode_expression, expression.args)]}
    raise Unsavable(f"a size computed with {name}")


def _function_tables() -> dict[str, dict[str, Any]]:
    constants = {type(x).__name__: type(x) for x in (sympy.true, sympy.false)}
    return {"sympy": vars(sympy) | constants, "torch_sympy": torch_private.size_functions()}


def _expression(tag: str, content: list[Any]) -> Any:
    """Builds a size expression from expressions only, since sympy would evaluate a string."""
    function, arguments = _function_tables()[tag][content[0]], decode(content[1:])
    if not issubclass(function, sympy.Basic) or not all(map(is_symbolic, arguments)):
        raise ValueError(f"{content[0]} is not a function of sizes")
    return function(*arguments)


def _array(content: list[Any]) -> Any:
    dtype, shape, numbers = decode(content)
    array = numpy.array(numbers, dtype)
    return array[0] if shape is None else array.reshape(shape)


def _layout(name: str) -> Any:
    layout = vars(torch)[name]
    if not isinstance(layout, torch.layout | torch.memory_format):
        raise ValueError(f"{name} is not a layout")
    return layout


def _member(content: list[Any]) -> Any:
    described, name, value = content
    found = classes.imported(described)
    if found and issubclass(found, enum.Enum) and name in found.__members__:
        return found[name]
    make: Any = enum.Enum
    return make(described["class"], {name: decode(value)}, module=described.get("module"))[name]


def _object(content: list[Any]) -> Any:
    kind: Any = classes.for_object(content[0])
    thing = kind.__new__(kind)
    vars(thing).update(decode(content[1]))
    return thing


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "dict": lambda items: dict(decode(items)),
    "complex": lambda parts: complex(*decode(parts)),
    "bytes": bytes.fromhex,
    "slice": lambda bounds: slice(*decode(bounds)),
    "range": lambda bounds: range(*bounds),
    "ellipsis": lambda _: ...,
    "dtype": dtype_named,
    "layout": _layout,
    "device": torch.device,
    "numpy": _array,
    "type": lambda described: classes.imported(described) or classes.stand_in(described),
    "enum": _member,
    "object": _object,
    "symbol": lambda name: sympy.Symbol(name, integer=True, nonnegative=True),
    "rational": lambda parts: sympy.Rational(int(parts[0]), int(parts[1])),
    "real": lambda number: sympy.Float(float(number)),
    "sympy": lambda content: _expression("sympy", content),
    "torch_sympy": lambda content: _expression("torch_sympy", content),
}
