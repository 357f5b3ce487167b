"""Python's variables and lists across run-time control flow, which SSA has to merge.

Each run-time branch or loop is a region, with a journal of the variables, list items and dict
entries that it changes. They are then restored, and set to the results of the `if` or loop op.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy

from explorer.language import ir
from explorer.language.frontend import intervals, tiles
from explorer.language.frontend.builder import NeedsConstant, Refusal
from explorer.language.frontend.tiles import Tile
from explorer.language.ir import KernelValue


@dataclass(frozen=True)
class Undefined:
    """In the place of a variable's value, why it cannot be read."""

    reason: str


UNASSIGNED = Undefined("may not have been assigned: give it a value before the branch or the loop")


@dataclass(frozen=True, eq=False)
class Variable:
    """A variable, an item of a list or an entry of a dict."""

    container: Any
    key: Any

    def __eq__(self, other: Any) -> bool:
        return self.container is other.container and self.key == other.key

    def __hash__(self) -> int:
        return hash((id(self.container), self.key))

    def get(self) -> Any:
        if isinstance(self.container, dict):
            return self.container.get(self.key, UNASSIGNED)
        return self.container[self.key]


@dataclass
class RegionWrites:
    began: int
    before: dict[Variable, Any] = field(default_factory=dict)
    after: dict[Variable, Any] = field(default_factory=dict)


class State:
    def __init__(self) -> None:
        self._clock = itertools.count()
        self._births: dict[int, tuple[int, Any]] = {}  # holds the object, so its id stays its own
        self._regions: list[RegionWrites] = []

    @property
    def is_in_region(self) -> bool:
        return bool(self._regions)

    def own(self, container: Any) -> Any:
        """Notes that the kernel has just made a list or a dict, and so may change it."""
        if type(container) in (list, dict, set):
            self._births.setdefault(id(container), (next(self._clock), container))
        return container

    def freeze(self, container: Any) -> None:
        self._births.pop(id(container), None)

    def write(self, slot: Variable, value: Any) -> None:
        birth = self._birth(slot.container)
        if self._regions and birth < self._regions[-1].began:
            self._regions[-1].before.setdefault(slot, slot.get())
        slot.container[slot.key] = value

    def require_resizable(self, container: Any) -> None:
        if self._regions and self._birth(container) < self._regions[-1].began:
            raise NeedsConstant(
                f"a {type(container).__name__} cannot grow or shrink under a run-time condition "
                "or loop. Use kl.local, or a comprehension"
            )
        self._birth(container)

    @contextlib.contextmanager
    def region(self) -> Iterator[RegionWrites]:
        """Undoes the writes inside it, and leaves their last values in the region's `after`."""
        self._regions.append(region := RegionWrites(next(self._clock)))
        try:
            yield region
        finally:
            self._regions.pop()
            for slot, value in region.before.items():
                region.after[slot], slot.container[slot.key] = slot.get(), value

    def _birth(self, container: Any) -> int:
        if id(container) not in self._births:
            raise Refusal(
                f"this {type(container).__name__} cannot be changed, because it was made outside "
                "the kernel or is chosen at run time. Copy it first"
            )
        return self._births[id(container)][0]


def is_number(x: Any) -> bool:
    return isinstance(x, Tile | bool | int | float | numpy.number | numpy.bool_)


def is_same(a: Any, b: Any) -> bool:
    if isinstance(a, Tile) and isinstance(b, Tile):
        return a.value is b.value
    return a is b or (type(a) is type(b) and type(a) in (int, float, str) and repr(a) == repr(b))


def merged(state: State, a: Any, b: Any, join: Callable[[Any, Any], Any]) -> Any:
    """Returns what stands for either of two values. `join` does so for two numbers or tiles."""
    if is_same(a, b):
        return a
    for each in (a, b):
        if isinstance(each, Undefined):
            return each
    if is_number(a) and is_number(b):
        shapes = {tiles.shape_of(a), tiles.shape_of(b)}
        with contextlib.suppress(Refusal):
            if tiles.common_shape(a, b) in shapes:
                return join(a, b)
        return Undefined(
            f"has shape {' or '.join(map(str, sorted(shapes)))}, depending on the path"
        )
    if type(a) is type(b) and isinstance(a, tuple | list) and len(a) == len(b):
        items = [merged(state, x, y, join) for x, y in zip(a, b, strict=True)]
        state.freeze(a)  # a change to either would not reach the merged list
        state.freeze(b)
        failed = next((x for x in items if isinstance(x, Undefined)), None)
        return failed or getattr(a, "_make", type(a))(items)
    return Undefined(
        f"is a {type(a).__name__} on one path and a different {type(b).__name__} on another, and "
        "only numbers, tiles and tuples of them can be chosen at run time"
    )


def numbers_in(x: Any) -> list[Any]:
    if isinstance(x, tuple | list):
        return [number for item in x for number in numbers_in(item)]
    return [x] if is_number(x) else []


def with_numbers(x: Any, replace: Callable[[Any], Any]) -> Any:
    if isinstance(x, tuple | list):
        return getattr(x, "_make", type(x))([with_numbers(item, replace) for item in x])
    return replace(x) if is_number(x) else x


def joined_type(*numbers: Any) -> KernelValue:
    """Returns a new value that can hold any of these."""
    dtype = tiles.common_dtype(*numbers)
    bounds = intervals.hull(*map(tiles.bounds_of, numbers)) if dtype == ir.INT else ir.ANY_INT
    return KernelValue(dtype, tiles.common_shape(*numbers), bounds)


def converted(numbers: Sequence[Any], types: Sequence[KernelValue]) -> list[KernelValue]:
    return [
        tiles.value_of(tiles.broadcast(Tile(tiles.value_of(x, type.dtype)), type.shape))
        for x, type in zip(numbers, types, strict=True)
    ]
