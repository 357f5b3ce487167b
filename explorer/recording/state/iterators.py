"""Undoes a trace's reads from iterators, by chaining the items read in front of each one."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from explorer.recording.state import accessors
from explorer.recording.state.snapshot import Snapshot, assign


class _Tape:
    def __init__(self, iterator: Iterator[Any]) -> None:
        self.iterator, self.taken = iterator, list[Any]()

    def __iter__(self) -> _Tape:
        return self

    def __next__(self) -> Any:
        self.taken.append(next(self.iterator))
        return self.taken[-1]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.iterator, name)


class Tapes:
    """Wraps each iterator that a model can reach, to note the items that a trace takes."""

    def __init__(self, state: Snapshot) -> None:
        found = (x for x in state.objects() if accessors.POSITION in state.contents(x))
        self._state, self._tapes = state, {id(iterator): _Tape(iterator) for iterator in found}

    def inserted(self) -> contextlib.AbstractContextManager[None]:
        return self._state.replacing(self._tapes)

    def paths_read(self) -> list[str]:
        return [self._state.path(tape.iterator) for tape in self._tapes.values() if tape.taken]

    def rewind(self) -> None:
        read = {key: tape for key, tape in self._tapes.items() if tape.taken}
        rewound = {key: itertools.chain(tape.taken, tape.iterator) for key, tape in read.items()}
        for place, iterator in self._state.references(rewound):
            assign(place, rewound[id(iterator)])
