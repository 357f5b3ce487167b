"""Compiles MLIR text to an IREE module, through a cache in memory and one on disk."""

from __future__ import annotations

import collections
import functools
import importlib.metadata
import re
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from explorer import forks
from explorer.compiler import cache, process
from explorer.compiler.iree import dumps
from explorer.compiler.upstream import pipeline as upstream
from explorer.errors import CompileError
from explorer.lowering.printer import HANDLE_FILE
from explorer.recording.memory import is_exhaustion
from explorer.target import Target, cpu

RESUME = dumps.RESUME
_KEPT_IN_MEMORY = 256
_REJECTION = b"rejected\n"
_CRASHES = {"SIGSEGV", "SIGABRT", "SIGILL", "SIGFPE", "SIGBUS", "SIGTRAP"}

_recent: collections.OrderedDict[str, Binary] = collections.OrderedDict()
_lock = forks.released_in_child(threading.Lock())


@dataclass(frozen=True)
class Binary:
    key: str
    vmfb: bytes  # for mlir-jit, the text of the module in the LLVM dialect
    mlir: str
    flags: tuple[str, ...]
    seconds: float = 0.0  # spent compiling it just now; 0 if it came from a cache


class Rejected(CompileError):
    """The compiler refused this input or crashed on it, and would do so again."""

    def __init__(self, diagnostics: str) -> None:
        errors = re.findall(r"error: (.*)", diagnostics)
        self.summary = (errors[0] if errors else diagnostics.strip().partition("\n")[0])[:200]
        first_error = re.search(r"^.*error: .*$", diagnostics, re.M)
        where = rf"{HANDLE_FILE}\"?:\d+:(\d+)"
        located = re.findall(where, first_error[0] if first_error else "") or re.findall(
            where, diagnostics
        )
        self.positions = [int(position) for position in dict.fromkeys(located)]  # of blamed ops
        self.diagnostics = diagnostics
        super().__init__(self.summary)


def command(flags: Sequence[str]) -> list[str]:
    threads = ["--mlir-disable-threading"] if torch.get_num_threads() == 1 else []
    return [process.tool("iree-compile"), "-", *flags, *threads]


def first_phase(flags: Sequence[str]) -> str:
    """The phase whose IR the compiler is given."""
    return next((x.removeprefix(RESUME) for x in flags if x.startswith(RESUME)), "start")


def compile_mlir(mlir: str, target: Target, optimize: bool) -> Binary:
    return compile_with(mlir, target.flags_for(optimize))


def key_for(mlir: str, flags: Sequence[str]) -> str:
    hardware = cpu.TARGET.host if any(flag.endswith("=host") for flag in flags) else ""
    route = upstream.identity(flags) if upstream.is_chosen(flags) else ()
    return cache.key_for(_compiler_version(), hardware, *flags, *route, mlir)


def compile_with(mlir: str, flags: tuple[str, ...]) -> Binary:
    key = key_for(mlir, flags)
    with _lock:
        if key in _recent:
            _recent.move_to_end(key)
            return _recent[key]
    seconds = 0.0
    payload = cache.read(key)
    if payload is None:
        started = time.perf_counter()
        payload = _run_compiler(mlir, flags)
        seconds = time.perf_counter() - started
        if not payload.startswith(_REJECTION) or _compiler_works(flags):
            cache.write(key, payload)
        else:
            why = Rejected(payload.removeprefix(_REJECTION).decode())
            package = "mlir-python-bindings" if upstream.is_chosen(flags) else "iree-base-compiler"
            raise CompileError(
                f"The compiler fails even on an empty program: {why}. Reinstall {package}."
            )
    if payload.startswith(_REJECTION):
        raise Rejected(payload.removeprefix(_REJECTION).decode())
    binary = Binary(key, payload, mlir, flags)
    with _lock:
        _recent[key] = binary
        if len(_recent) > _KEPT_IN_MEMORY:
            _recent.popitem(last=False)
    return replace(binary, seconds=seconds)


def _run_compiler(mlir: str, flags: Sequence[str]) -> bytes:
    try:
        if upstream.is_chosen(flags):
            return upstream.lower(mlir, flags, first_phase(flags)).get("llvm", mlir).encode()
        return dumps.compile_and_keep(command(flags), mlir, key_for(mlir, flags))
    except process.Failed as failure:
        if failure.crash and is_exhaustion(failure.diagnostics):  # no fault of an op's
            raise CompileError(
                "The compiler ran out of memory. Free some, or try a smaller model."
            ) from None
        if failure.crash and failure.crash not in _CRASHES:
            raise CompileError(
                f"The compiler was killed ({failure.crash}), perhaps for want of memory. Try "
                "again, or try a smaller model."
            ) from None
        crash = f"the compiler crashed ({failure.crash})\n" if failure.crash else ""
        return _REJECTION + (crash + failure.diagnostics[:20_000]).encode()


def _compiler_works(flags: Sequence[str]) -> bool:
    """A broken installation must not be remembered as the fault of an op."""
    whole = [flag for flag in flags if not flag.startswith(RESUME)]
    return not _run_compiler("func.func @empty() { return }", whole).startswith(_REJECTION)


@functools.cache
def _compiler_version() -> str:
    return importlib.metadata.version("iree-base-compiler")
