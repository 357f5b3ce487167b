"""Lets an interrupt end the wait for a run, which itself cannot be stopped."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Hashable
from typing import TypeVar

from explorer.processes import in_thread, wait

Result = TypeVar("Result")

_QUICK_SECONDS = 0.1


class InterruptibleCalls:
    """Runs long calls in another thread, since Python handles an interrupt only between its own
    instructions. An interrupted call is left to finish. One like the last quick call runs
    directly."""

    def __init__(self) -> None:
        self.last_seconds = math.inf  # that a call took
        self._quick: Hashable = None

    def call(self, kind: Hashable, function: Callable[[], Result]) -> Result:
        is_quick, self._quick = self._quick == kind, None
        started = time.perf_counter()
        if is_quick or threading.current_thread() is not threading.main_thread():
            result = function()  # no interrupt comes to another thread
        else:
            # Not a daemon: Python would be torn down under the running call.
            result = wait(in_thread(function, "explorer run", daemon=False))
        self.last_seconds = time.perf_counter() - started
        if self.last_seconds < _QUICK_SECONDS:
            self._quick = kind
        return result
