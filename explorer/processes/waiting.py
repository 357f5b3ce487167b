"""Waits that an interrupt, Cancel or a time limit can end, while another thread does the work."""

from __future__ import annotations

import contextlib
import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from explorer.errors import Cancelled
from explorer.processes.interrupts import DeferredInterrupts

Result = TypeVar("Result")

_POLL_SECONDS = 0.05  # for which an interrupt may have to wait
_cancel = contextvars.ContextVar[threading.Event | None]("cancel", default=None)


@contextlib.contextmanager
def cancellable(event: threading.Event) -> Iterator[None]:
    """Makes this thread's waits that have a timeout raise `Cancelled` once `event` is set."""
    token = _cancel.set(event)
    try:
        yield
    finally:
        _cancel.reset(token)


def check_cancelled() -> None:
    if (event := _cancel.get()) and event.is_set():
        raise Cancelled("The work was cancelled.")


def wait(future: Future[Result], timeout: float | None = None) -> Result:
    """Returns a future's result. With a `timeout`, it may raise `TimeoutError` or `Cancelled`."""
    started = time.monotonic()
    while True:
        if timeout is not None:
            check_cancelled()
            if time.monotonic() - started >= timeout:
                raise TimeoutError
        with _uninterrupted():
            try:
                future.exception(_POLL_SECONDS)
            except TimeoutError:
                continue
            return future.result()


def in_thread(function: Callable[[], Result], name: str, *, daemon: bool) -> Future[Result]:
    future: Future[Result] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    with _uninterrupted():
        threading.Thread(target=work, name=name, daemon=daemon).start()
    return future


def _uninterrupted() -> DeferredInterrupts:
    """Defers interrupts. One inside a `threading.Condition` can leave it held for ever."""
    interrupts = DeferredInterrupts()
    interrupts.defer()
    return interrupts
