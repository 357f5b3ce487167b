"""Reaches upstream MLIR, which is only ever loaded in a child process.

Its passes and its JIT can crash.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from explorer import forks
from explorer.compiler import process
from explorer.compiler.mlir_tools import MlirTools, bindings
from explorer.compiler.upstream import worker
from explorer.processes import Worker

REMEDY = (
    "It needs upstream MLIR's Python bindings, which only conda-forge has: "
    "conda install -c conda-forge mlir-python-bindings=19"
)
_MOST_CALLS = 1000  # after which a new process frees what the old one has kept in memory

_shared: Worker | None = None
_lock = forks.released_in_child(threading.Lock())


class _UpstreamTools(MlirTools):
    owner = "upstream"

    def parse(self, text: str) -> Any:
        """Its ops differ from IREE's of the same name, so they are read with no dialect loaded."""
        context = bindings().Context.__base__()
        context.allow_unregistered_dialects = True
        context.enable_multithreading(False)
        return bindings().Module.parse(self.printed(text, generic=True), context)

    def printed(self, text: str, generic: bool = False) -> str:
        return ask("printed", text, generic)

    def run(self, text: str | bytes, pipeline: str = "", strict: bool = False) -> str:
        return ask("run_passes", text, [pipeline], strict)[0]


UPSTREAM = _UpstreamTools()


@functools.cache
def version() -> str:
    """Tells one installation from another. Empty if there is none."""
    spec = importlib.util.find_spec("mlir")
    folders = spec.submodule_search_locations if spec else None
    found = (x for folder in folders or () for x in Path(folder).glob("_mlir_libs/*PythonCAPI*"))
    return " ".join(sorted(path.name for path in found))


def ask(function: str, *args: Any, alone: bool = False) -> Any:
    """Calls a function of `worker`. Raises `process.Failed`.

    Code that may corrupt memory runs `alone`, in a process that serves nothing else.
    """
    with process.time_limit() as seconds, _new_worker() if alone else _shared_worker() as child:
        try:
            return child.call(function, *args, timeout=seconds)
        except RuntimeError as error:
            raise process.Failed(str(error)) from None


def _new_worker() -> Worker:
    return Worker(worker.__file__, process.environment())


@contextlib.contextmanager
def _shared_worker() -> Iterator[Worker]:
    """For one caller at a time, since a call that is cancelled ends it."""
    global _shared
    with _lock:
        if _shared and (_shared.calls >= _MOST_CALLS or _shared.process.poll() is not None):
            _shared.close()
        if not (_shared and _shared.is_alive):
            _shared = _new_worker()
        yield _shared
