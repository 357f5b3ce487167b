"""Slow work, done off the kernel's thread so that the notebook stays usable."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from explorer.processes import cancellable, check_cancelled
from explorer.widgets.notebook import cells

# Most of these only wait for one compile, and a quick job must not have to wait behind them.
_MOST_THREADS = 32


class Jobs:
    def __init__(self, announce: Callable[[str], None]) -> None:
        """`announce` gets a description of the work in progress, or "" when there is none."""
        self._announce = announce
        self._pool = ThreadPoolExecutor(_MOST_THREADS, "explorer-widget")
        self._cancellation = threading.Event()
        self._thread = threading.local()
        self._tasks: list[str] = []
        self._lock = threading.Lock()
        cells.make_cells_wait()

    def start(self, job: Callable[[], None]) -> None:
        """Runs a job in the background. The job reports its own errors."""
        cancellation = self._cancellation

        def work() -> None:
            self._thread.is_job = True
            with cancellable(cancellation):
                job()

        self._pool.submit(work)

    def cancellable(self) -> contextlib.AbstractContextManager[None]:
        """Lets the Cancel button stop work that a cell is waiting for."""
        return cancellable(self._cancellation)

    def cancel(self) -> None:
        """Stops the jobs started so far: a child process at once, other work at its next task."""
        cancellation, self._cancellation = self._cancellation, threading.Event()
        cancellation.set()

    @contextlib.contextmanager
    def between_cells(self, description: str) -> Iterator[None]:
        """Wraps a task that runs the model. A background job first waits until no cell runs."""
        with contextlib.ExitStack() as stack:
            if hasattr(self._thread, "is_job"):
                waiting = "Waiting for the running cell" if cells.is_cell_running() else description
                with self.task(waiting):
                    stack.enter_context(cells.between(check_cancelled))
            with self.task(description):
                yield

    @contextlib.contextmanager
    def task(self, description: str) -> Iterator[None]:
        check_cancelled()
        with self._lock:
            self._tasks.append(description)
            self._announce(description)
        try:
            yield
        finally:
            with self._lock:
                self._tasks.remove(description)
                self._announce(self._tasks[-1] if self._tasks else "")
