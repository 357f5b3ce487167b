"""Runs code in the JIT."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_C_INTERFACE = "_mlir_ciface_"
_GLOBAL = 0xDEADBEEF  # what MLIR gives as the allocation of a constant
_MAX_PRINTED = 2**20  # bytes that are kept of what a call prints

_ALIGNMENT = 64  # as PyTorch's; a vector that lies across two cache lines takes two loads
TICK = "explorer_tick"  # which timed code calls with a nest's number, before and after it
LEVEL = "// LLVM optimizes this at -O"  # a first line, if that is not the usual

Slot = tuple[str, int | None]  # a NumPy dtype, and a rank or None for a scalar


class Arena:
    """Memory that both processes map. A megabyte takes a tenth as long this way as by the pipe."""

    BYTES = 2**24

    def __init__(self, descriptor: int) -> None:
        self._memory, self.used = mmap.mmap(descriptor, self.BYTES), 0

    def put(self, value: Any) -> Any:
        """Copies an array in and returns its place, or returns a value that does not fit."""
        if not getattr(value, "ndim", 0) or self.used + value.nbytes > self.BYTES:
            return value
        place = value.shape, value.dtype.str, self.used
        self.used += -(-value.nbytes // _ALIGNMENT) * _ALIGNMENT
        self.get(place)[...] = value
        return place

    def get(self, sent: Any) -> Any:
        import numpy

        if not isinstance(sent, tuple):
            return sent
        shape, dtype, offset = sent
        array = numpy.ndarray(shape, dtype, self._memory, offset)
        self.used = max(self.used, offset + -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT)
        return array


_arena: Arena


def map_arena(path: str) -> None:
    global _arena
    _arena = Arena(os.open(path, os.O_RDWR | getattr(os, "O_TEMPORARY", 0)))


def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if os.name == "nt" else None)


def level_of(text: str) -> int:
    return int(text[len(LEVEL)]) if text.startswith(LEVEL) else 2


class Engine:
    """A module of the LLVM dialect, compiled to machine code. Its C interfaces can be called."""

    def __init__(self, text: str) -> None:
        import mlir.execution_engine
        from mlir import ir

        # memref.copy and the functions that print are in these, in the environment's lib/.
        folders = Path(mlir.execution_engine.__file__).parents[:4]
        found = (
            sorted(str(x) for folder in folders for x in folder.glob(f"libmlir_{name}_utils.*"))
            for name in ("c_runner", "runner")
        )
        libraries = [paths[0] for paths in found if paths]
        if "omp.parallel" in text:
            libraries += [str(x) for folder in folders for x in folder.glob("libomp.*")][:1]
        self.ticks: list[tuple[int, float]] = []
        with ir.Context():
            module = ir.Module.parse(text)
            self._engine = mlir.execution_engine.ExecutionEngine(
                module, opt_level=level_of(text), shared_libs=libraries
            )
            self._tick = ctypes.CFUNCTYPE(None, ctypes.c_int64)(
                lambda number: self.ticks.append((number, time.perf_counter()))
            )
            self._engine.register_runtime(TICK, self._tick)
            # A look-up generates the code, and raises if it needs a symbol that nothing defines.
            for function in module.body.operations:
                attributes = function.attributes
                name = attributes["sym_name"].value if "sym_name" in attributes else ""
                if name.startswith(_C_INTERFACE) and function.regions[0].blocks:
                    self._engine.lookup(name.removeprefix(_C_INTERFACE))

    def call(
        self, name: str, arguments: Sequence[Any], results: Sequence[Slot], keep: Any
    ) -> list[Any]:
        """Calls a function on contiguous NumPy arrays and scalars. `keep` copies a result out."""
        import numpy

        passed = [_argument(argument) for argument in arguments]
        fields = [(f"r{i}", _c_type(*slot)) for i, slot in enumerate(results)]
        returned = type("Results", (ctypes.Structure,), {"_fields_": fields})()
        if len(results) == 1 and results[0][1] is None:
            passed.append(ctypes.pointer(returned))
        elif results:  # a structure is returned through a first argument
            passed.insert(0, ctypes.pointer(ctypes.pointer(returned)))
        started = time.perf_counter()
        self._engine.invoke(name, *passed)
        self.seconds = time.perf_counter() - started
        values = [getattr(returned, field) for field, _ in fields]
        arrays = [
            numpy.array(value, dtype) if rank is None else keep(_viewed(value, dtype))
            for value, (dtype, rank) in zip(values, results, strict=True)
        ]
        lent = {x.ctypes.data for x in arguments if isinstance(x, numpy.ndarray)}
        owned = {x.allocated for x in values if isinstance(x, ctypes.Structure)}
        for address in owned - lent - {0, _GLOBAL}:
            _c_library().free(ctypes.c_void_p(address))
        return arrays


def _c_type(dtype: Any, rank: int | None) -> Any:
    """Returns the ctypes type of a scalar, or of a memref descriptor."""
    import numpy
    from mlir import runtime

    element = numpy.ctypeslib.as_ctypes_type(numpy.dtype(dtype))
    if rank is None:
        return element
    if rank == 0:
        return runtime.make_zero_d_memref_descriptor(element)
    return runtime.make_nd_memref_descriptor(rank, element)


def _argument(array: Any) -> Any:
    import numpy
    from mlir import runtime

    if not isinstance(array, numpy.ndarray):
        return ctypes.pointer(_c_type(array.dtype, None)(array.item()))
    return ctypes.pointer(ctypes.pointer(runtime.get_ranked_memref_descriptor(array)))


def _viewed(memref: Any, dtype: str) -> Any:
    import numpy
    from mlir import runtime

    if not hasattr(memref, "shape"):
        array = numpy.array(memref.aligned[memref.offset], dtype)
    elif 0 in memref.shape:
        array = numpy.empty(tuple(memref.shape), dtype)
    else:
        array = runtime.ranked_memref_to_numpy(ctypes.pointer(memref))
    return numpy.asarray(array.view("u1") & 1, bool) if dtype == "bool" else array


@functools.cache  # an engine that is destroyed can take a later one with it
def _engine(text: str) -> Engine:
    return Engine(text)


def link(text: str) -> None:
    """JIT-compiles a module, which raises if it cannot be linked."""
    _engine(text)


def call(text: str, name: str, arguments: Sequence[Any], results: Sequence[Slot]) -> Any:
    """Returns a call's results and what it printed. A function with no results gives its arguments
    as it left them."""
    engine, usual, arena = _engine(text), os.dup(1), _arena
    arena.used = 0
    given = [arena.get(x) if isinstance(x, tuple) else _aligned_copy(x) for x in arguments]

    def keep(array: Any) -> Any:
        return array.copy() if (sent := arena.put(array)) is array else sent

    with tempfile.TemporaryFile() as printed:
        os.dup2(printed.fileno(), 1)
        try:
            found = engine.call(name, given, results, keep) or given
        finally:
            _c_library().fflush(None)
            os.dup2(usual, 1)
            os.close(usual)
        printed.seek(0)
        return found, printed.read(_MAX_PRINTED).decode(errors="replace")


def _aligned_copy(array: Any) -> Any:
    import numpy

    if not isinstance(array, numpy.ndarray):
        return array
    room = numpy.empty(array.nbytes + _ALIGNMENT, "u1")
    copy = numpy.ndarray(array.shape, array.dtype, room, -room.ctypes.data % _ALIGNMENT)
    copy[...] = array
    return copy


def seconds(
    text: str, name: str, arguments: Sequence[Any], results: Sequence[Slot]
) -> tuple[float, dict[int, float]]:
    """Returns the median time of some calls on copies of the arguments, and of each loop nest."""
    engine, times, nests = _engine(text), list[float](), list[dict[int, float]]()
    while sum(times) < 0.2 and len(times) < 11:
        copies, engine.ticks = list(map(_aligned_copy, arguments)), []
        engine.call(name, copies, results, lambda result: None)
        times.append(engine.seconds)
        nests.append({})
        for number, now in engine.ticks:  # the tick before a nest has the number's complement
            own = max(number, ~number)
            nests[-1][own] = nests[-1].get(own, 0.0) + (now if number >= 0 else -now)
    each = {n: statistics.median(x.get(n, 0.0) for x in nests) for n in nests[0]}
    return statistics.median(times), each
