"""Locks that a forked process does not wait on for ever.

A fork copies a lock that another thread holds, and not the thread that would release it.
"""

from __future__ import annotations

import os
import weakref
from typing import Any, TypeVar

Lock = TypeVar("Lock")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def released_in_child(lock: Lock) -> Lock:
    """For a lock whose holder leaves nothing half done that the child could take for whole."""
    _locks.add(lock)
    return lock


def _release_all() -> None:
    for lock in list(_locks):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # as the standard library does for its own


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_all)
