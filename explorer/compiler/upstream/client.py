"""Reaches upstream MLIR, which is only ever loaded in a child process.

Its passes and its JIT can crash.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from explorer import forks
from explorer.compiler import process
from explorer.compiler.mlir_tools import MlirTools, bindings
from explorer.compiler.upstream.worker import engine, loops, passes, transforms
from explorer.compiler.upstream.worker.engine import Arena
from explorer.processes import Worker

REMEDY = (
    "It needs upstream MLIR's Python bindings, which only conda-forge has: "
    "conda install -c conda-forge mlir-python-bindings=19"
)
_MOST_CALLS = 1000  # after which a new process frees what the old one has kept in memory

_shared: _Upstream | None = None
_lock = forks.released_in_child(threading.Lock())


class _UpstreamTools(MlirTools):
    owner = "upstream"

    def parse(self, text: str) -> Any:
        """Its ops differ from IREE's of the same name, so they are read with no dialect loaded."""
        context = bindings().Context.__base__()
        context.allow_unregistered_dialects = True
        context.enable_multithreading(False)
        return bindings().Module.parse(self.printed(text, generic=True), context)

    @functools.lru_cache(maxsize=4)  # noqa: B019 (it is made once; one schedule follows another)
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
    with process.time_limit() as seconds, _Upstream() if alone else _shared_worker() as child:
        try:
            if function == "call":
                return child.run(seconds, *args)
            return child.call(function, *args, timeout=seconds)
        except RuntimeError as error:
            raise process.Failed(str(error)) from None


class _Upstream(Worker):
    def __init__(self) -> None:
        # The threads of a parallel loop must not spin on after it, while PyTorch wants the cores.
        settings = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "KMP_BLOCKTIME": "2"}
        # Memory that a call frees is kept for the next, which would else fault in each page anew.
        settings |= {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**27)}
        files = [str(x.__file__) for x in (passes, transforms, loops, engine)]
        super().__init__(files, process.environment() | settings)
        self._arena: Arena | None = None

    def _shared_arena(self, timeout: float) -> Arena:
        with tempfile.NamedTemporaryFile(prefix="explorer-") as file:
            file.write(bytes(Arena.BYTES))  # a full disk shows now, and not as a crash
            file.flush()
            self.call("map_arena", file.name, timeout=timeout)
            return Arena(file.fileno())

    def run(self, timeout: float, text: str, name: str, arrays: Sequence[Any], results: Any) -> Any:
        """`engine.call`, with the arrays passed through the arena."""
        self._arena = self._arena or self._shared_arena(timeout)
        self._arena.used = 0
        sent = list(map(self._arena.put, arrays))
        found, printed = self.call("call", text, name, sent, results, timeout=timeout)
        return [self._arena.get(x).copy() if isinstance(x, tuple) else x for x in found], printed


@contextlib.contextmanager
def _shared_worker() -> Iterator[_Upstream]:
    """For one caller at a time, since a call that is cancelled ends it."""
    global _shared
    with _lock:
        if _shared and (_shared.calls >= _MOST_CALLS or _shared.process.poll() is not None):
            _shared.close()
        if not (_shared and _shared.is_alive):
            _shared = _Upstream()
        yield _shared
