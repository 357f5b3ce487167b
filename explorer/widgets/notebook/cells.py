"""Keeps the work that a click asks for apart from the notebook's cells.

Some kernels deliver a widget's messages while a cell runs, and in all a cell can begin during a
job. A trace or a check runs on a copy of the model, but it also puts back the random state and
the globals that it finds changed, which would undo the cell's own work.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from IPython import get_ipython
from IPython.core.interactiveshell import InteractiveShell

_PAUSE_SECONDS = 0.1
_RUNS_A_CELL = InteractiveShell.run_cell_async.__code__
_work_lock = threading.RLock()


def is_cell_running() -> bool:
    """Returns whether a cell runs on another thread. Stacks show cells older than any widget."""
    stacks = (x for thread, x in sys._current_frames().items() if thread != threading.get_ident())
    return any(frame.f_code is _RUNS_A_CELL for x in stacks for frame, _ in traceback.walk_stack(x))


def make_cells_wait() -> None:
    """Makes each later cell wait for the work that is being done `between` cells."""
    if shell := get_ipython():
        shell.events.register("pre_run_cell", _wait)


def _wait(_: Any) -> None:
    with _work_lock:
        pass


@contextlib.contextmanager
def between(while_waiting: Callable[[], None]) -> Iterator[None]:
    """Waits until no cell runs, and holds new ones back. `while_waiting` may raise to give up."""
    while True:
        with _work_lock:
            if not is_cell_running():
                yield
                return
        while_waiting()
        time.sleep(_PAUSE_SECONDS)
