"""Asks Graphviz for positions, in a child process that may crash or be stopped at no cost."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import threading
from types import TracebackType

from explorer.children import Child
from explorer.errors import ExplorerError
from explorer.settings import limit

# pygraphviz's wheel holds Graphviz itself, so no `dot` program is needed.
_WORKER = """
import json, sys
sys.path[:] = json.loads(sys.stdin.readline())
import pygraphviz
for line in sys.stdin:
    graph = pygraphviz.AGraph(string=json.loads(line))
    graph.layout("dot")
    print(json.dumps({x: float(x.attr["pos"].split(",")[0]) for x in graph}), flush=True)
    graph.close()
"""
_REMEDY = "Draw less, with a smaller depth=, with focus= on one module, or with fold=True"


class Graphviz:
    """Serves the layouts of one figure, which share one time limit."""

    def __enter__(self) -> Graphviz:
        self._seconds = limit("EXPLORER_LAYOUT_SECONDS")
        pipe = subprocess.PIPE
        self._child = Child(
            [sys.executable, "-S", "-c", _WORKER],
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self._is_late = threading.Event()
        self._timer = threading.Timer(min(self._seconds, threading.TIMEOUT_MAX), self._stop)
        self._timer.start()
        self._send([str(path) for path in sys.path if path])
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self._timer.cancel()
        with contextlib.suppress(OSError), self._child:
            pass

    def positions(self, source: str, nodes: int) -> dict[str, float]:
        """The x of each node of a DOT graph, which shows `nodes` nodes to the reader."""
        assert self._child.stdout
        self._send(source)
        if (answer := self._child.stdout.readline()).endswith("\n"):
            positions: dict[str, float] = json.loads(answer)
            return positions
        if self._is_late.is_set():
            raise self.too_slow(nodes)
        raise ExplorerError(
            f"Graphviz stopped while laying out {nodes} nodes. Check that `import pygraphviz` "
            f"works (pip install 'pygraphviz>=2'). If it does: {_REMEDY.lower()}."
        )

    def too_slow(self, nodes: int) -> ExplorerError:
        return ExplorerError(
            f"The layout of {nodes} nodes did not finish in {self._seconds:g} s. {_REMEDY}; "
            "or raise EXPLORER_LAYOUT_SECONDS."
        )

    def _send(self, message: object) -> None:
        assert self._child.stdin
        with contextlib.suppress(OSError):  # its death is reported when its answer is missed
            self._child.stdin.write(json.dumps(message) + "\n")
            self._child.stdin.flush()

    def _stop(self) -> None:
        self._is_late.set()
        self._child.kill()
