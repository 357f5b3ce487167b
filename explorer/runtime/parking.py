"""Keeps an idle lavapipe device from burning two cores.

IREE's queue threads wait for either of two semaphores, which lavapipe can do only by spinning.
Neither has a setting for that, so between uses we put those threads to sleep with a signal.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

_IDLE_SECONDS = 0.05
_CHECK_SECONDS = 1.0
_OTHER_THREADS = ("llvmpipe", "disk", "iree-pro")  # as parts of their names


class Parking:
    """Enter it for each use of the device. A use that does not is delayed, and never stuck: the
    handler is C's `sleep`, whose argument is the signal's number."""

    def __init__(self) -> None:
        self._threads: set[int] = set()
        self._parked: set[int] = set()
        self._users = 0
        self._last_use = time.monotonic()
        self._lock = threading.RLock()
        self._used = threading.Event()

    @contextlib.contextmanager
    def adopting_new_threads(self) -> Iterator[None]:
        if sys.platform != "linux" or not self._install_handlers():
            yield
            return
        before = _thread_ids()
        yield
        self._threads = _thread_ids() - before - {x.native_id for x in threading.enumerate()}
        threading.Thread(target=self._watch, name="explorer parking", daemon=True).start()
        atexit.register(self.__enter__)  # closing the device needs its threads

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            while self._parked:
                self._libc.tgkill(os.getpid(), self._parked.pop(), self._wake)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            self._last_use = time.monotonic()
        self._used.set()

    def _install_handlers(self) -> bool:
        self._libc = libc = ctypes.CDLL(None)
        self._park, self._wake = signal.SIGRTMIN + 5, signal.SIGRTMIN + 6
        if (
            not hasattr(libc, "tgkill")
            or signal.getsignal(self._park)
            or signal.getsignal(self._wake)
        ):
            return False
        libc.signal(self._park, libc.sleep)
        libc.signal(self._wake, libc.getpid)  # any handler ends a sleep
        return True

    def _watch(self) -> None:
        while True:
            self._used.clear()
            time.sleep(_IDLE_SECONDS)
            with self._lock:
                if not self._users and time.monotonic() - self._last_use >= _IDLE_SECONDS:
                    for thread in filter(_spins, self._threads):
                        self._put_to_sleep(thread)
            self._used.wait(_CHECK_SECONDS)

    def _put_to_sleep(self, thread: int) -> None:
        """Waits until it sleeps, since a call to wake would be lost before that."""
        self._parked.add(thread)
        self._libc.tgkill(os.getpid(), thread, self._park)
        deadline = time.monotonic() + _CHECK_SECONDS
        while _spins(thread) and time.monotonic() < deadline:
            time.sleep(0.0005)


def _thread_ids() -> set[int]:
    try:
        return set(map(int, os.listdir("/proc/self/task")))
    except OSError:
        return set()


def _spins(thread: int) -> bool:
    try:
        name, _, rest = Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(") ")
    except OSError:
        return False
    return rest.startswith("R") and not any(part in name for part in _OTHER_THREADS)
