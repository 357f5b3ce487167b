"""The one mechanism that keeps outdated results off the screen.

A widget's state has a few parts, and each part has a version string. A result carries a stamp: the
versions of the parts that it depends on. It is current while the state has those versions. The
kernel and the browser (`Store.isCurrent`) apply the same test.
"""

from __future__ import annotations

import enum
import threading
from collections.abc import Hashable, Mapping
from typing import Any

from explorer.errors import ExplorerError

Stamp = Mapping[str, str]


class OutdatedTrace(ExplorerError):
    """The user's model has changed since it was traced."""


class Depends(enum.Flag):
    """The parts of a widget's state that a result can depend on."""

    PROGRAM = enum.auto()  # the trace or step, device, level, disabled passes and steering
    DISPLAY = enum.auto()  # the names of the parameters, and the function on show
    DATA = enum.auto()  # the inputs, and the version of the model's weights
    EDIT = enum.auto()  # the edited IR that Run would use
    TIMING = enum.auto()  # the number of the latest Run, which measures everything again


def is_current(stamp: Stamp, versions: Stamp) -> bool:
    return stamp.items() <= versions.items()


class ResultCache:
    """Holds results by name and stamp, and only while they are current."""

    def __init__(self) -> None:
        self._results: dict[tuple[Hashable, frozenset[tuple[str, str]]], Any] = {}
        self._versions: Stamp = {}
        self._lock = threading.Lock()

    def get(self, name: Hashable, stamp: Stamp) -> Any:
        return self._results.get((name, frozenset(stamp.items())))

    def put(self, name: Hashable, stamp: Stamp, result: Any) -> None:
        with self._lock:
            if is_current(stamp, self._versions):
                self._results[name, frozenset(stamp.items())] = result

    def items(self) -> list[tuple[Any, Any]]:
        with self._lock:
            return [(name, result) for (name, _), result in self._results.items()]

    def advance(self, versions: Stamp) -> None:
        """Drops the results that the new state outdates."""
        with self._lock:
            self._versions = versions
            self._results = {
                key: x for key, x in self._results.items() if is_current(dict(key[1]), versions)
            }
