"""Reaches upstream MLIR, which is only ever loaded in a child process.

Its passes and its JIT can crash.
"""

from __future__ import annotations

import functools
import importlib.util
import tempfile
import threading
from pathlib import Path
from typing import Any

import torch

from explorer import forks
from explorer.compiler import process
from explorer.compiler.mlir_tools import MlirTools, bindings
from explorer.compiler.upstream.worker import engine, loops, passes, transforms
from explorer.compiler.upstream.worker.engine import Arena
from explorer.processes import Worker, WorkerPool

REMEDY = (
    "It needs upstream MLIR's Python bindings, which only conda-forge has: "
    "conda install -c conda-forge mlir-python-bindings=19"
)

_shared = WorkerPool(size=1)
_lock = forks.released_in_child(threading.Lock())  # one caller at a time, so one process serves


class _UpstreamTools(MlirTools):
    owner = "upstream"

    def parse(self, text: str) -> Any:
        """Parses the generic form with no dialect loaded, as ops differ from IREE's namesakes."""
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
    """Returns a string that identifies the installed bindings, or "" if there are none."""
    spec = importlib.util.find_spec("mlir")
    folders = spec.submodule_search_locations if spec else None
    found = (x for folder in folders or () for x in Path(folder).glob("_mlir_libs/*PythonCAPI*"))
    return " ".join(sorted(path.name for path in found))


def ask(function: str, *args: Any) -> Any:
    """Calls a function of the `worker` package in the shared process. Raises `process.Failed`."""
    with process.time_limit() as seconds, _lock, _shared.lend(None, UpstreamWorker) as worker:
        try:
            return worker.call(function, *args, timeout=seconds)
        except RuntimeError as error:
            raise process.Failed(str(error)) from None


class UpstreamWorker(Worker):
    def __init__(self) -> None:
        # The threads of a parallel loop must not spin on after it, while PyTorch wants the cores.
        settings = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "KMP_BLOCKTIME": "2"}
        # Memory that a call frees is kept for the next, which would else fault in each page anew.
        settings |= {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**27)}
        files = [str(x.__file__) for x in (passes, transforms, loops, engine)]
        super().__init__(files, process.environment() | settings)
        self._arena: Arena | None = None

    def call(self, function: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Calls a function. The arrays of `engine.call` pass through shared memory."""
        if function != "call":
            return super().call(function, *arguments, timeout=timeout)
        text, name, arrays, slots = arguments
        arena = self._arena = self._arena or self._map_arena(timeout)
        arena.used = 0
        sent = list(map(arena.put, arrays))
        results, printed = super().call(function, text, name, sent, slots, timeout=timeout)
        return [arena.get(x).copy() if isinstance(x, tuple) else x for x in results], printed

    def _map_arena(self, timeout: float | None) -> Arena:
        with tempfile.NamedTemporaryFile(prefix="explorer-") as file:
            file.write(bytes(Arena.BYTES))  # a full disk shows now, and not as a crash
            file.flush()
            self.call("map_arena", file.name, timeout=timeout)
            return Arena(file.fileno())
