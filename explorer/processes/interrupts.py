"""Holds back Ctrl-C where Python code must not be left halfway."""

from __future__ import annotations

import signal
import threading
from types import FrameType
from typing import Any, Self


class DeferredInterrupts:
    """A block in which an interrupt that comes after `defer()` is raised only as the block ends."""

    _handler: Any = None  # that is set aside meanwhile
    _arrival: tuple[int, FrameType | None] | None = None

    def __enter__(self) -> Self:
        return self

    def defer(self) -> None:
        if self._handler or threading.current_thread() is not threading.main_thread():
            return
        if callable(signal.getsignal(signal.SIGINT)):  # else it is ignored, or ends the process
            self._handler = signal.signal(signal.SIGINT, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._arrival = number, frame

    def __exit__(self, *error: Any) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            if self._arrival:
                self._handler(*self._arrival)
