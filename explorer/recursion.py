"""Raises the recursion limit, so that we go as deep into nested modules as eager PyTorch does.

Our hooks add frames to each level of a model, and from its deepest op we walk all of it again.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from explorer import forks

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_OWN_FRAMES = 500  # for recording an op and compiling it at once
_MAX_LIMIT = 2**31 - 1


class _Headroom:
    """The limit is process-wide, so the first user raises it and the last restores it."""

    def __init__(self) -> None:
        self._lock = forks.released_in_child(threading.Lock())
        self._users = self._usual = self._raised = 0

    def __enter__(self) -> None:
        with self._lock:
            if sys.getrecursionlimit() != self._raised or not self._users:
                self._usual = sys.getrecursionlimit()
                self._raised = min(2 * self._usual + _OWN_FRAMES, _MAX_LIMIT)
                sys.setrecursionlimit(self._raised)
            self._users += 1

    def __exit__(self, *error: Any) -> None:
        with self._lock, contextlib.suppress(RecursionError):
            self._users -= 1
            if not self._users and sys.getrecursionlimit() == self._raised:
                sys.setrecursionlimit(self._usual)


headroom = _Headroom()


def with_headroom(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @functools.wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with headroom:
            return function(*args, **kwargs)

    return wrapper
