"""Keeps a forked child from deadlocking on a lock.

A fork copies a lock that another thread holds, and not the thread that would release it.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from explorer.errors import ExplorerError

Lock = TypeVar("Lock")

_released: weakref.WeakSet[Any] = weakref.WeakSet()
_poisoned: weakref.WeakKeyDictionary[Any, tuple[str, str]] = weakref.WeakKeyDictionary()


def released_in_child(lock: Lock) -> Lock:
    """Resets the lock in a forked child. Use it where the guarded state is always consistent."""
    _released.add(lock)
    return lock


def refuse_if_held(owner: object, attribute: str, what: str) -> None:
    """Makes the owner's lock raise in a child that was forked while the lock was held."""
    _poisoned[owner] = attribute, what


def in_child(function: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


class _PoisonedLock:
    def __init__(self, what: str) -> None:
        self._what = what

    def acquire(self, *args: object, **kwargs: object) -> NoReturn:
        raise ExplorerError(
            f"Another thread was using {self._what} when this process was forked, so its state "
            'may be half changed. Start workers with multiprocessing_context="spawn".'
        )

    __enter__ = __exit__ = acquire


def _is_held(lock: Any) -> bool:
    if not hasattr(lock, "release"):  # it was replaced after an earlier fork
        return False
    if is_free := lock.acquire(blocking=False):
        lock.release()
    return not is_free


def _reset_locks() -> None:
    for lock in filter(_is_held, list(_released)):
        lock._at_fork_reinit()  # as the standard library does for its own
    for owner, (attribute, what) in list(_poisoned.items()):
        if _is_held(getattr(owner, attribute)):
            setattr(owner, attribute, _PoisonedLock(what))


in_child(_reset_locks)
