"""Takes the cores back from PyTorch's idle threads.

After each eager op, LLVM's and Intel's OpenMP keep their threads spinning for 200 ms, so compiled
code that follows one gets only part of the cores. GNU's spins too briefly to matter.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
import time
from collections.abc import Iterator
from threading import get_native_id
from typing import Any

import torch

from explorer.recording import torch_private

_DEFAULT_SPIN_MS = 200
_THREAD_CPU_CLOCK = 6  # the low bits of the id that Linux gives such a clock
_REGION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_library = ctypes.CDLL(torch_private.NATIVE_LIBRARY)
_SPINS = hasattr(_library, "kmp_set_blocktime") and hasattr(_library, "GOMP_parallel")


class _Team(threading.local):
    """The OpenMP threads that serve the calling thread."""

    worker = 0  # the id of one, which takes part in every parallel region
    rested_at: int | None = None  # that worker's CPU time when it was last known to sleep

    def worker_time(self) -> int | None:
        with contextlib.suppress(OSError):  # it has ended
            if self.worker:
                return time.clock_gettime_ns(~self.worker << 3 | _THREAD_CPU_CLOCK)
        return None


_team = _Team()


@contextlib.contextmanager
def idle_threads_resting() -> Iterator[None]:
    """Puts the threads to sleep, unless they have not run since the last time: waking them to do
    so takes a twentieth of a short call."""
    if _team.rested_at is None or _team.rested_at != _team.worker_time():
        rest_idle_threads()
    yield
    _team.rested_at = _team.worker_time()


def rest_idle_threads() -> None:
    """Runs an empty parallel region with no spinning after it. Eager's next op spins as before."""
    if not _SPINS or (threads := torch.get_num_threads()) == 1:
        return
    if _library.kmp_get_blocktime() != _DEFAULT_SPIN_MS:
        return  # the user's own KMP_BLOCKTIME stands
    region: Any = _library.omp_get_thread_num
    ids: dict[int, int] = {}
    if sys.platform == "linux" and _team.worker_time() is None:
        region = _REGION(lambda _: ids.update({_library.omp_get_thread_num(): get_native_id()}))
    try:
        _library.kmp_set_blocktime(0)
        _library.GOMP_parallel(region, None, threads, 0)
    finally:
        _library.kmp_set_blocktime(_DEFAULT_SPIN_MS)
    _team.worker = ids.get(1, _team.worker)
