"""A snapshot of every object that a model can reach, to find and undo changes."""

from __future__ import annotations

import contextlib
import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from explorer.graph import exact
from explorer.recording.state import accessors
from explorer.recording.state.accessors import ATOMS, Accessor, Contents, entries, values

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "nothing"})()
_MODULE_TABLES = re.compile(r"\._(?:modules|parameters|buffers)\['(.*?)'\]")
_WHOLE = (accessors.ARRAY, *accessors.STREAMS)
_CONTAINERS = (accessors.ITEMS, accessors.ELEMENTS, accessors.TUPLE)


class Place(NamedTuple):
    owner: Any
    accessor: Accessor
    key: Any


class StateChange(NamedTuple):
    """A change from `old` to `new`. `place` is the last assignable step of its path. If that has no
    key, the object changed as a whole, as when a list grows."""

    path: str
    old: Any
    new: Any
    place: Place
    is_aliased: bool = False  # whether something else may still refer to `old`

    @property
    def is_of_tensors(self) -> bool:
        return all(issubclass(type(x), torch.Tensor) for x in (self.old, self.new))

    @property
    def is_of_rng(self) -> bool:
        return self.place.accessor is accessors.RANDOM


class Snapshot:
    def __init__(
        self,
        roots: Mapping[str, Any],
        skips: Callable[[Any], bool] | None = None,
        data_types: Iterable[type] = (),
    ) -> None:
        """Walks breadth first from the roots, so each object gets its shortest path. It does not
        enter objects that it `skips`, and always enters instances of `data_types`."""
        self.saved: dict[int, tuple[Any, dict[Accessor, Contents]]] = {}
        self._origins: dict[int, str | Place] = {}
        self._aliased: set[int] = set()
        self._by_type: dict[type, Any] = dict.fromkeys(data_types, (accessors.ATTRIBUTES,))
        self._skips, self._roots = skips, dict(roots)
        self.add(roots)

    def again(self) -> Snapshot:
        """Returns a new snapshot of the same roots."""
        return Snapshot(self._roots, self._skips)

    def add(self, roots: Mapping[str, Any]) -> None:
        origins, queue = self._origins, []
        for name, root in roots.items():
            if type(root) not in ATOMS and id(root) not in origins:
                origins[id(root)] = name
                queue.append(root)
        for thing in queue:
            is_skipped = self._skips and self._skips(thing)
            found = {} if is_skipped else self._read(thing)
            self.saved[id(thing)] = thing, found
            for accessor, contents in found.items():
                for key, part in entries(contents):
                    if type(part) in ATOMS:
                        continue
                    if id(part) in origins:
                        self._aliased.add(id(part))
                    else:
                        origins[id(part)] = Place(thing, accessor, key)
                        queue.append(part)

    def _read(self, thing: Any) -> dict[Accessor, Contents]:
        return {x: x.read(thing) for x in accessors.accessors_of(thing, self._by_type)}

    def __contains__(self, thing: object) -> bool:
        return id(thing) in self.saved

    def contents(self, thing: object) -> dict[Accessor, Contents]:
        return self.saved[id(thing)][1] if thing in self else {}

    def objects(self, kind: Any = object) -> list[Any]:
        return [thing for thing, _ in self.saved.values() if issubclass(type(thing), kind)]

    def path(self, thing: object) -> str:
        """Returns the object's path in Python syntax, such as `self.layers['first']['h']`."""
        places = []
        while isinstance(origin := self._origins[id(thing)], Place):
            places.append(origin)
            thing = origin.owner
        for owner, accessor, key in reversed(places):
            origin = _step(origin, owner, accessor, key)
        return origin

    def change_of(self, thing: object) -> StateChange:
        """Returns a `StateChange` for an object whose change only the caller can detect."""
        return StateChange(
            self.path(thing), thing, thing, Place(thing, accessors.GRADIENT, MISSING)
        )

    def changed(self) -> Iterator[tuple[Any, Accessor, Contents]]:
        """Yields each object whose own contents have changed, with the accessor and contents."""
        for thing, found in self.saved.values():
            for accessor, before in found.items():
                now = accessor.read(thing)
                if (before or now) and not _same_contents(before, now):
                    yield thing, accessor, now

    def restore(self) -> None:
        for thing, accessor, _ in list(self.changed()):
            if accessor.write:
                accessor.write(thing, self.contents(thing)[accessor])

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.restore()

    def changes(self) -> list[StateChange]:
        """Returns the changes since the snapshot. A rebuilt container is compared by content."""
        found, paired = [], set()
        queue = [
            (StateChange(self.path(x), x, x, Place(x, accessor, MISSING)), accessor, now)
            for x, accessor, now in self.changed()
        ]
        for outer, accessor, now in queue:
            for change in self._changes_within(outer, accessor, now):
                pair = id(change.old), id(change.new)
                if change.place.key is MISSING or not self._are_alike(change.old, change.new):
                    found.append(change)
                elif pair not in paired:
                    paired.add(pair)
                    queue += [(change, x, x.read(change.new)) for x in self.contents(change.old)]
        return sorted(found, key=lambda change: change.path)

    def _changes_within(
        self, outer: StateChange, accessor: Accessor, now: Contents
    ) -> Iterator[StateChange]:
        olds, news = dict(entries(self.contents(outer.old)[accessor])), dict(entries(now))
        whole = outer._replace(place=Place(outer.new, accessor, MISSING))
        if accessor in _WHOLE:
            yield from [] if _same_contents(olds, news) else [whole]
            return
        if accessor in _CONTAINERS and not _same_contents(list(olds), list(news)):
            yield whole
        for key in olds.keys() & news.keys() if accessor in _CONTAINERS else olds | news:
            old, new = olds.get(key, MISSING), news.get(key, MISSING)
            if not _same(old, new):
                is_inner = accessor.write or outer.place.key is MISSING
                place = Place(outer.new, accessor, key) if is_inner else outer.place
                path = _step(outer.path, outer.old, accessor, key)
                yield StateChange(
                    path, old, new, place, outer.is_aliased or id(old) in self._aliased
                )

    def _are_alike(self, old: Any, new: Any) -> bool:
        """Whether the two can differ only in what they hold."""
        used = self.contents(old).keys()
        if not used or type(old) is not type(new):
            return False
        if accessors.CLOSURE in used:
            return old.__code__ is new.__code__
        if accessors.ARRAY in used:
            return (old.shape, old.dtype) == (new.shape, new.dtype)
        return used <= _PLAIN

    def references(self, identities: Collection[int]) -> list[tuple[Place, Any]]:
        """Returns each place that held an object with one of these ids, and that object."""
        return [
            (Place(thing, accessor, key), part)
            for thing, found in (self.saved.values() if identities else ())
            for accessor, contents in found.items()
            for key, part in entries(contents)
            if id(part) in identities
        ]

    @contextlib.contextmanager
    def replacing(self, stand_ins: Mapping[int, Any]) -> Iterator[None]:
        """Replaces each assignable reference to an object with the stand-in for its id."""
        undo = self.references(stand_ins)
        try:
            for place, part in undo:
                assign(place, stand_ins[id(part)])
            yield
        finally:
            for place, part in undo:
                assign(place, part)


_PLAIN = {
    *(accessors.ITEMS, accessors.ELEMENTS, accessors.TUPLE, accessors.ATTRIBUTES, accessors.TYPE),
    *(accessors.METHOD, accessors.PARTIAL, accessors.REFERENCE),
}


def assign(place: Place, value: Any) -> None:
    owner, accessor, key = place
    if accessor is accessors.READ_GLOBALS:
        owner.__globals__[key] = value
    elif accessor.write and accessor is not accessors.GRADIENT:
        contents = accessor.read(owner)
        contents[key] = value
        accessor.write(owner, contents)


def _step(path: str, owner: Any, accessor: Accessor, key: Any) -> str:
    outer = owner.__name__ if accessor is accessors.MEMBERS else path
    return _MODULE_TABLES.sub(r".\1", accessor.path(outer, key))


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in ATOMS and bool(exact(a) == exact(b)))


def _same_contents(a: Contents, b: Contents) -> bool:
    if len(a) != len(b):
        return False
    sides = [(a, b)] if type(a) is list else [(a, b), (values(a), values(b))]
    return all(all(map(operator.is_, x, y)) or all(map(_same, x, y)) for x, y in sides)
