"""All that we do with upstream MLIR's Python bindings: print, run passes, and run code in its JIT.

A `Worker` runs this file in a child process: passes and JIT code can crash.
It must import nothing from explorer, or it would wait for PyTorch to load.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_C_INTERFACE = "_mlir_ciface_"
_GLOBAL = 0xDEADBEEF  # what MLIR gives as the allocation of a constant

Slot = tuple[str, int | None]  # a NumPy dtype, and a rank or None for a scalar


def run_passes(text: str, pipelines: Sequence[str]) -> list[str]:
    """The module, with locations, after each pipeline in turn."""
    from mlir import ir, passmanager

    with ir.Context() as context:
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

    with ir.Context():
        module = ir.Module.parse(text)
        return module.operation.get_asm(print_generic_op_form=generic, enable_debug_info=generic)


class Engine:
    """A module of the LLVM dialect, compiled to machine code. Its C interfaces can be called."""

    def __init__(self, text: str) -> None:
        import mlir.execution_engine
        from mlir import ir

        # memref.copy calls into this library, which lies in the environment's lib/.
        folders = Path(mlir.execution_engine.__file__).parents
        found = [str(x) for folder in folders[:4] for x in folder.glob("libmlir_c_runner_utils.*")]
        with ir.Context():
            module = ir.Module.parse(text)
            self._engine = mlir.execution_engine.ExecutionEngine(
                module, opt_level=2, shared_libs=sorted(found)[:1]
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
    texts = run_passes(text, pipelines)
    _engine(texts[-1] if texts else text)
    return texts


def call(text: str, name: str, arguments: Sequence[Any], results: Sequence[Slot]) -> list[Any]:
    """A function that returns nothing gives its arguments as it left them."""
    return _engine(text).call(name, arguments, results) or list(arguments)
