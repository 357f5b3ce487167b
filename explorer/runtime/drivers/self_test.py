"""Runs a few kernels on a driver, once, to learn what it really does.

A type that fails is taken from the device's features, and a fault that can be compiled around
becomes part of its target. A driver that fails in any other way is refused.
"""

from __future__ import annotations

import importlib.metadata
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import iree.runtime as iree
import numpy
import torch

from explorer.compiler import cache
from explorer.compiler.compilation import Rejected, compile_mlir
from explorer.errors import DeviceError
from explorer.runtime.drivers.remote import RemoteSession
from explorer.target import Target, gpus, vulkan
from explorer.target.gpus import Gpu

Connect = Callable[[], RemoteSession]

_ITERATIONS = 2**20 + 1  # odd, so that the loop is not vectorized
_COMBINE = {"f": "arith.addf", "i": "arith.addi"}


@dataclass(frozen=True, eq=False)
class _Check:
    name: str
    body: str  # takes %x, of type !in, to %y, of type !out
    input: numpy.ndarray
    expected: numpy.ndarray
    features: frozenset[str] = frozenset()  # that it puts to the test
    is_dynamic: bool = False

    def is_met_by(self, result: numpy.ndarray | None) -> bool:
        return result is not None and numpy.array_equal(result, self.expected)

    def function(self) -> str:
        text = f"func.func @{self.name}(%x: !in) -> !out {{ {self.body} return %y : !out }}\n"
        takes, gives = (_type(x, self.is_dynamic) for x in (self.input, self.expected))
        return text.replace("!in", takes).replace("!out", gives)


def tested(gpu: Gpu, connect: Connect) -> Gpu:
    """Returns the GPU as its self-test found it. Raises `DeviceError` for a broken driver."""
    identity = repr(replace(gpu, features=frozenset())), *sorted(gpu.features)
    versions = importlib.metadata.version("iree-base-runtime"), Path(__file__).read_text("utf-8")
    key = cache.key_for("self-test", *identity, gpu.attribute(), *versions)
    if (kept := cache.read(key)) is None:
        cache.write(key, kept := json.dumps(_findings(gpu, connect)).encode())
    broken, faults = json.loads(kept)
    return replace(gpu, features=gpu.features - set(broken), **faults)


def with_working_types(target: Target, connect: Connect) -> Target:
    """Returns the target without the dtypes that fail, for a device that lists no features."""
    checks = [
        *_checks(),
        _compared_places(),
        _sums("long_loop", numpy.ones((1, _ITERATIONS), "i4")),
    ]
    checks = [x for x in checks if torch.from_numpy(x.input).dtype in target.dtypes]
    results = dict(zip(checks, _results(checks, target, connect), strict=True))
    return replace(target, dtypes=target.dtypes - {_dtype_of(x) for x in _failed(results)})


def _dtype_of(check: _Check) -> torch.dtype:
    return torch.from_numpy(check.expected).dtype


def _failed(results: Mapping[_Check, numpy.ndarray | None]) -> list[_Check]:
    """Returns the failed checks of optional features. Any other failure raises `DeviceError`."""
    failed = [check for check, result in results.items() if not check.is_met_by(result)]
    if fatal := next((check for check in failed if not check.features), None):
        what = "cannot run" if results[fatal] is None else "gets a wrong result in"
        raise DeviceError(f"its driver {what} the self-test's {fatal.name}")
    return failed


def _findings(gpu: Gpu, connect: Connect) -> tuple[list[str], dict[str, Any]]:
    """Returns the broken features, and values for the fields of `Gpu` that describe faults."""
    loop, places = _sums("long_loop", numpy.ones((1, _ITERATIONS), "i4")), _compared_places()
    checks = [loop, places, *(check for check in _checks() if check.features <= gpu.features)]
    results = dict(zip(checks, _results(checks, vulkan.target_for(gpu), connect), strict=True))
    faults: dict[str, Any] = {}
    again = []  # what has to work once those are compiled around
    if (counted := results[loop]) is not None and 1024 < counted[0] < _ITERATIONS:
        faults["max_loop_turns"] = int(counted[0])
        del results[loop]
        again.append(_doubled("wide_launch", numpy.ones(64 * 70_000 + 1, "i4")))
    if not places.is_met_by(results[places]):
        faults["miscompares_sign_extensions"] = True
        again.append(places)
    if again:
        patched = vulkan.target_for(replace(gpu, **faults))
        results.update(zip(again, _results(again, patched, connect), strict=True))
    return sorted({feature for check in _failed(results) for feature in check.features}), faults


def _checks() -> list[_Check]:
    """Returns checks on whole numbers, so results are exact, with sizes that end mid-word."""
    ramp = numpy.arange(35) - 17
    matrix = numpy.arange(64 * 64, dtype="f4").reshape(64, 64) % 7
    matmul = (
        "%zeros = arith.constant dense<0.0> : !out "
        "%y = linalg.matmul ins(%x, %x : !in, !in) outs(%zeros : !out) -> !out"
    )
    sign = "%zeros = arith.constant dense<0.0> : !in %y = arith.cmpf ogt, %x, %zeros : !in"
    return [
        _sums("row_sums", matrix.reshape(16, 256)),
        _Check("matmul", matmul, matrix, matrix @ matrix),
        _Check("bools", sign, ramp.astype("f4"), ramp > 0, gpus.BYTES),
        _doubled("i8", ramp.astype("i1"), gpus.BYTES),
        _doubled("i16", (ramp * 300).astype("i2"), gpus.SHORTS),
        _doubled("i64", ramp.astype("i8") * (2**40 + 1), gpus.LONGS),
        _doubled("f16", ramp.astype("f2"), gpus.HALVES),
        _doubled("f64", ramp.astype("f8") * (2**40 + 1), gpus.DOUBLES),
    ]


def _compared_places() -> _Check:
    """Checks sign-extended comparisons. The size is dynamic, or IREE would narrow them."""
    body = """%y = linalg.generic {
        indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]
      } outs(%x : !in) {
      ^bb0(%old: i32):
        %index = linalg.index 0 : index
        %place = arith.index_cast %index : index to i64
        %four = arith.constant 4 : i64
        %is_past = arith.cmpi sge, %place, %four : i64
        %flag = arith.extui %is_past : i1 to i32
        %new = arith.addi %old, %flag : i32
        linalg.yield %new : i32
      } -> !out"""
    x = numpy.arange(9, dtype="i4")
    return _Check("compared_places", body, x, x + (x >= 4), is_dynamic=True)


def _sums(name: str, x: numpy.ndarray) -> _Check:
    zero = "0.0" if x.dtype.kind == "f" else "0"
    body = (
        f"%zeros = arith.constant dense<{zero}> : !out %y = linalg.reduce "
        f"{{ {_COMBINE[x.dtype.kind]} }} ins(%x : !in) outs(%zeros : !out) dimensions = [1]"
    )
    return _Check(name, body, x, x.sum(1, dtype=x.dtype))


def _doubled(name: str, x: numpy.ndarray, features: frozenset[str] = frozenset()) -> _Check:
    return _Check(name, f"%y = {_COMBINE[x.dtype.kind]} %x, %x : !in", x, x + x, features)


def _type(x: numpy.ndarray, is_dynamic: bool) -> str:
    element = "i1" if x.dtype == bool else f"{x.dtype.kind}{8 * x.itemsize}"
    sizes = ["?" if is_dynamic else str(size) for size in x.shape]
    return f"tensor<{'x'.join(sizes)}x{element}>"


def _results(
    checks: Sequence[_Check], target: Target, connect: Connect
) -> list[numpy.ndarray | None]:
    """Runs the checks, giving None for one that fails. After a failure each is run alone, as the
    driver may have crashed."""
    with closing(connect()) as session:
        try:
            mlir = "".join(check.function() for check in checks)
            vmfb = compile_mlir(mlir, target, optimize=False).code
            module = session.register(context := session.new_context(), vmfb)
            results: list[numpy.ndarray | None] = []
            for check in checks:
                x, function = check.input, session.lookup(module, check.name)
                kind = "FLOAT" if x.dtype.kind == "f" else "INT"
                element = int(iree.HalElementType[f"{kind}_{8 * x.itemsize}"])
                view = session.upload(x.ravel().view("u1"), x.shape, element)
                (result,) = session.invoke(context, function, [view])
                results.append(session.download(result, check.expected.dtype))
            return results
        except (Rejected, DeviceError, RuntimeError):
            if len(checks) == 1:
                return [None]
    return [_results([check], target, connect)[0] for check in checks]
