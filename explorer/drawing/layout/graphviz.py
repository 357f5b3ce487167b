"""Asks Graphviz for positions, in a child process that can safely crash or be stopped."""

from __future__ import annotations

import contextlib
import contextvars
import time
from collections.abc import Iterator
from pathlib import Path

from explorer.errors import ExplorerError
from explorer.processes import ChildFailed, Worker
from explorer.settings import limit

_REMEDY = "Draw less, with a smaller depth=, with focus= on one module, or with fold=True"


_shared_start = contextvars.ContextVar[float | None]("shared_start", default=None)


@contextlib.contextmanager
def one_time_limit(spent: float = 0) -> Iterator[None]:
    """Makes the figures drawn inside share one time limit, of which `spent` seconds are used."""
    token = _shared_start.set(time.monotonic() - spent)
    try:
        yield
    finally:
        _shared_start.reset(token)


class Graphviz(Worker):
    """Serves the layouts of one figure, which share one time limit."""

    def __init__(self) -> None:
        self._seconds = limit("EXPLORER_LAYOUT_SECONDS")
        self._started = _shared_start.get()
        self._known: dict[str, dict[str, float]] = {}
        super().__init__(Path(__file__).with_name("graphviz_worker.py"))

    def positions(self, source: str, nodes: int) -> dict[str, float]:
        """Returns the x of each node of a DOT graph. `nodes` is the count for error messages."""
        self._started = self._started or time.monotonic()
        left = self._started + self._seconds - time.monotonic()
        try:
            if source not in self._known:
                self._known[source] = self.call("positions", source, timeout=left)
            return self._known[source]
        except TimeoutError:
            raise ExplorerError(
                f"The layout of {nodes} nodes did not finish in {self._seconds:g} s. {_REMEDY}; "
                "or raise EXPLORER_LAYOUT_SECONDS."
            ) from None
        except (ChildFailed, RuntimeError):
            raise ExplorerError(
                f"Graphviz stopped while laying out {nodes} nodes. Check that `import pygraphviz` "
                f"works (pip install 'pygraphviz>=2'). If it does: {_REMEDY.lower()}."
            ) from None
