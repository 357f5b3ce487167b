"""The types of MLIR's values and functions, in PyTorch's terms."""

from __future__ import annotations

import functools
import math
import re
from typing import Any, NamedTuple

import torch

from explorer.compiler import listing
from explorer.lowering.syntax import DTYPES

_SHAPED = re.compile(r"(?:tensor|memref)<((?:[\d?]+x)*)(\w+)|!torch\.vtensor<\[(.*?)\],(\w+)")


class Type(NamedTuple):
    """A scalar has no shape, a dynamic size is None, and so is a dtype that PyTorch lacks."""

    text: str
    shape: tuple[int | None, ...] | None
    dtype: torch.dtype | None

    @property
    def numel(self) -> int | None:
        sizes = [size for size in self.shape or () if size is not None]
        return math.prod(sizes) if len(sizes) == len(self.shape or ()) else None

    @property
    def bytes(self) -> int | None:
        return None if self.numel is None or not self.dtype else self.numel * self.dtype.itemsize


class Signature(NamedTuple):
    parameters: tuple[Type, ...]
    results: tuple[Type, ...]


def type_of(value: Any) -> Type:
    return _described(str(value.type))


@functools.lru_cache(maxsize=4096)
def _described(text: str) -> Type:
    if not (found := _SHAPED.match(text)):
        return Type(text, None, DTYPES.get(text))
    sizes = re.findall(r"[\d?]+", found[1] or found[3] or "")
    shape = tuple(None if size == "?" else int(size) for size in sizes)
    return Type(text, shape, DTYPES.get(found[2] or found[4]))


def public_functions(text: str, upstream: bool = False) -> dict[str, Signature]:
    module = listing.parse(text, upstream)
    found = {}
    for function in listing.children(module.operation):
        attributes = function.attributes
        is_private = (
            "sym_visibility" in attributes and attributes["sym_visibility"].value != "public"
        )
        if function.name in ("func.func", "util.func") and not is_private:
            type = attributes["function_type"].value
            sides = (
                tuple(_described(str(x)) for x in side) for side in (type.inputs, type.results)
            )
            found[listing.symbol_of(function)] = Signature(*sides)
    return found
