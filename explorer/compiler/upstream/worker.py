"""All that we do with upstream MLIR's Python bindings: print, run passes, and run code in its JIT.

A `Worker` runs this file in a child process: passes and JIT code can crash.
It must import nothing from explorer, or it would wait for PyTorch to load.
"""

from __future__ import annotations

import ctypes
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_C_INTERFACE = "_mlir_ciface_"
_GLOBAL = 0xDEADBEEF  # what MLIR gives as the allocation of a constant
_MOST_PRINTED = 2**20  # bytes that are kept of what a call prints

Slot = tuple[str, int | None]  # a NumPy dtype, and a rank or None for a scalar


def run_passes(text: str | bytes, pipelines: Sequence[str], strict: bool = False) -> list[str]:
    """The module, with locations, after each pipeline in turn."""
    from mlir import ir, passmanager

    with ir.Context() as context:
        context.allow_unregistered_dialects = not strict
        context.enable_multithreading(False)
        module = ir.Module.parse(text)
        texts = []
        for pipeline in pipelines:
            passmanager.PassManager.parse(f"builtin.module({pipeline})").run(module.operation)
            texts.append(module.operation.get_asm(enable_debug_info=True))
        return texts


def printed(text: str, generic: bool) -> str:
    """Without locations; or with them, in the generic form that every MLIR can read."""
    from mlir import ir

    with ir.Context() as context:
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(text)
        return module.operation.get_asm(print_generic_op_form=generic, enable_debug_info=generic)


def with_c_interfaces(text: str) -> str:
    """As `llvm-request-c-wrappers`, but not for declarations: `printF32` has no such interface."""
    from mlir import ir

    with ir.Context():
        module = ir.Module.parse(text)
        for function in module.body.operations:
            if function.operation.name == "func.func" and function.regions[0].blocks:
                function.attributes["llvm.emit_c_interface"] = ir.UnitAttr.get()
        return module.operation.get_asm(enable_debug_info=True)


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
        with ir.Context():
            module = ir.Module.parse(text)
            self._engine = mlir.execution_engine.ExecutionEngine(
                module, opt_level=2, shared_libs=[paths[0] for paths in found if paths]
            )
            # A look-up generates the code, and raises if it needs a symbol that nothing defines.
            for function in module.body.operations:
                attributes = function.attributes
                name = attributes["sym_name"].value if "sym_name" in attributes else ""
                if name.startswith(_C_INTERFACE) and function.regions[0].blocks:
                    self._engine.lookup(name.removeprefix(_C_INTERFACE))

    def call(self, name: str, arguments: Sequence[Any], results: Sequence[Slot]) -> list[Any]:
        """Arguments are contiguous NumPy arrays, or NumPy scalars."""
        import numpy

        passed = [_argument(argument) for argument in arguments]
        fields = [(f"r{i}", _c_type(*slot)) for i, slot in enumerate(results)]
        returned = type("Results", (ctypes.Structure,), {"_fields_": fields})()
        if len(results) == 1 and results[0][1] is None:
            passed.append(ctypes.pointer(returned))
        elif results:  # a structure is returned through a first argument
            passed.insert(0, ctypes.pointer(ctypes.pointer(returned)))
        self._engine.invoke(name, *passed)
        values = [getattr(returned, field) for field, _ in fields]
        arrays = [
            numpy.array(value, dtype) if rank is None else _copied(value, dtype)
            for value, (dtype, rank) in zip(values, results, strict=True)
        ]
        lent = {x.ctypes.data for x in arguments if isinstance(x, numpy.ndarray)}
        owned = {x.allocated for x in values if isinstance(x, ctypes.Structure)}
        for address in owned - lent - {0, _GLOBAL}:
            ctypes.CDLL(None).free(ctypes.c_void_p(address))
        return arrays


def _c_type(dtype: Any, rank: int | None) -> Any:
    """A scalar, or the descriptor of a memref."""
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


def _copied(memref: Any, dtype: str) -> Any:
    import numpy
    from mlir import runtime

    if not hasattr(memref, "shape"):
        array = numpy.array(memref.aligned[memref.offset], dtype)
    elif 0 in memref.shape:
        array = numpy.empty(tuple(memref.shape), dtype)
    else:
        array = runtime.ranked_memref_to_numpy(ctypes.pointer(memref)).copy()
    return numpy.asarray(array.view("u1") & 1, bool) if dtype == "bool" else array


@functools.cache  # an engine that is destroyed can take a later one with it
def _engine(text: str) -> Engine:
    return Engine(text)


def lower_and_link(text: str, pipelines: Sequence[str]) -> list[str]:
    """`run_passes`, and proof that the JIT takes the outcome."""
    texts = run_passes(text, pipelines, strict=True)
    _engine(texts[-1] if texts else text)
    return texts


def call(text: str, name: str, arguments: Sequence[Any], results: Sequence[Slot]) -> Any:
    """The results, and what was printed. A function that returns nothing gives its arguments as
    it left them."""
    engine, usual = _engine(text), os.dup(1)
    with tempfile.TemporaryFile() as printed:
        os.dup2(printed.fileno(), 1)
        try:
            found = engine.call(name, arguments, results) or list(arguments)
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(usual, 1)
            os.close(usual)
        printed.seek(0)
        return found, printed.read(_MOST_PRINTED).decode(errors="replace")


def seconds(text: str, name: str, arguments: Sequence[Any], results: Sequence[Slot]) -> float:
    """The median of some calls, each on new copies of the arguments."""
    engine, times = _engine(text), list[float]()
    while sum(times) < 0.2 and len(times) < 50:
        copies = [x.copy() for x in arguments]
        started = time.perf_counter()
        engine.call(name, copies, results)
        times.append(time.perf_counter() - started)
    return statistics.median(times)
