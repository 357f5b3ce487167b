"""Keeps workers alive between calls, so that a call does not pay for starting a process."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import cachetools

from explorer import forks
from explorer.processes.worker import Worker

AnyWorker = TypeVar("AnyWorker", bound=Worker)

_MAX_CALLS = 1000  # after which a new process frees what the old one has kept in memory


class _IdleWorkers(cachetools.LRUCache[Hashable, Any]):
    def popitem(self) -> tuple[Hashable, Any]:
        key, worker = super().popitem()
        worker.close()
        return key, worker


class WorkerPool:
    """Holds up to `size` idle workers, one for each key, and closes the least recently used."""

    def __init__(self, size: int) -> None:
        self._idle = _IdleWorkers(size)
        self._lock = forks.released_in_child(threading.Lock())

    @contextlib.contextmanager
    def lend(self, key: Hashable, start: Callable[[], AnyWorker]) -> Iterator[AnyWorker]:
        """Gives the key's worker to this caller alone, and starts one if it is busy or dead."""
        with self._lock:
            worker = self._idle.pop(key, None)
        if worker and (worker.calls >= _MAX_CALLS or worker.process.poll() is not None):
            worker.close()
        if not (worker and worker.is_alive):
            worker = start()
        try:
            yield worker
        finally:
            with self._lock:
                if worker.is_alive and self._idle.setdefault(key, worker) is not worker:
                    worker.close()
