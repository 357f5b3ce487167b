"""One compile, cached in memory and on disk, and the IR that it dumps on its way."""

from __future__ import annotations

import functools
import io
import json
import re
import shlex
import threading
import time
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import cachetools

from explorer import forks
from explorer.compiler import cache, process
from explorer.compiler.listing import Listing
from explorer.compiler.mlir_tools import EMPTY, MlirModule
from explorer.compiler.passes import Pass
from explorer.compiler.scheduling import pipeline as scheduling
from explorer.compiler.toolchain import (
    SCHEDULED,
    START,
    AppliedStep,
    BinaryFormat,
    Dumps,
    Job,
    toolchain_of,
)
from explorer.errors import CompileError
from explorer.lowering.printer import HANDLE_FILE
from explorer.lowering.schedules.schedule import Placed
from explorer.recording.memory import is_out_of_memory
from explorer.target import Target
from explorer.target.model import flag_name

_REJECTION = b"rejected\n"
_CRASHES = {"SIGSEGV", "SIGABRT", "SIGILL", "SIGFPE", "SIGBUS", "SIGTRAP"}

_recent = cachetools.LRUCache[str, bytes](maxsize=256)
_lock = forks.released_in_child(threading.Lock())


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


class CompilerOutOfMemory(CompileError):
    """The compiler ran out of memory. No op is to blame, and the same compile may work later."""


@dataclass(frozen=True, eq=False)
class Binary:
    compilation: Compilation
    code: bytes  # in its `format`
    seconds: float = 0.0  # spent compiling it just now; 0 if it came from a cache
    portable: Callable[[], str] | None = None  # MLIR without our kernels, for other devices

    @property
    def format(self) -> BinaryFormat:
        return self.compilation.toolchain.binary_format

    @property
    def mlir(self) -> str:
        return self.compilation.job.module.text

    @property
    def flags(self) -> tuple[str, ...]:
        return self.compilation.job.flags


def compile_mlir(
    mlir: str, target: Target, optimize: bool, schedules: tuple[Placed, ...] = ()
) -> Binary:
    job = Job(MlirModule(mlir), target, target.flags_for(optimize), schedules=schedules)
    return Compilation(job).binary()


class Compilation:
    """A job's binary and dumps, which are made again if the cache has lost them. When it resumes
    from edited IR, the phases before that come from the `earlier` compilation."""

    def __init__(self, job: Job, earlier: Compilation | None = None) -> None:
        self.job, self.toolchain, self._earlier = job, toolchain_of(job.target), earlier
        self._phases = " ".join(x for x in self.toolchain.phases if x != SCHEDULED.phase)
        self._listings: dict[str, Listing] = {}
        self._archives: dict[str, zipfile.ZipFile] = {}

    @functools.cached_property
    def key(self) -> str:
        job, is_pending = self.job, scheduling.has_pending_schedules(self.job)
        steps = [repr(x.encoded()) + x.schedule.to_string() for x in job.schedules if is_pending]
        return cache.key_for(*self.toolchain.identity(job), *steps, job.module.text)

    def binary(self) -> Binary:
        with _lock:
            payload = _recent.get(self.key)
        seconds, started = 0.0, time.perf_counter()
        if payload is None and (payload := cache.read(self.key)) is None:
            payload, seconds = self._compile(), time.perf_counter() - started
            cache.write(self.key, payload)
        if payload.startswith(_REJECTION):
            raise Rejected(payload.removeprefix(_REJECTION).decode())
        with _lock:
            _recent[self.key] = payload
        return Binary(self, payload, seconds)

    def module(self, phase: str) -> MlirModule:
        if phase == self.job.first:
            return self.job.module
        if self._earlier and self._came_before(phase):
            return self._earlier.module(phase)
        return MlirModule(self._dump(phase), self.toolchain.tools)

    def steps(self) -> list[tuple[int, AppliedStep]]:
        """Returns the IR after each step of the schedules, with its schedule's number."""
        if not scheduling.has_pending_schedules(self.job):
            return self._earlier.steps() if self._earlier else []
        listed, tools = json.loads(self._dump(scheduling.STEPS)), self.toolchain.tools
        return [(n, AppliedStep(name, MlirModule(text, tools))) for n, name, text in listed]

    def _dump(self, name: str) -> str:
        dumps = self._dumps(self._phases, lambda: scheduling.compiled(self.job)[1])
        return dumps.read(name).decode()

    def listing(self, phase: str, suffix: str = "") -> Listing:
        """Returns the listing of a phase, or of the machine code that has this suffix."""
        if (key := suffix or phase) not in self._listings:
            module = MlirModule(self.machine_code(suffix)) if suffix else self.module(phase)
            self._listings.setdefault(key, Listing(module))  # threads agree on one
        return self._listings[key]

    def machine_code(self, suffix: str) -> str:
        """Returns the files that have this suffix, joined in the order of their dispatches.

        Only the end of the compile is run again for them, and it gives the same kernels.
        """
        job = self.job_after(self.toolchain.codegen_phase)
        files = self._dumps("machine code", lambda: self.toolchain.machine_code(job))
        names = [name for name in files.namelist() if name.endswith(suffix)]
        names.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
        return "\n".join(files.read(name).decode(errors="replace") for name in names)

    def passes(self, first: str, last: str) -> list[Pass]:
        """Returns the passes between two phases, leaving out the kernels' code generation."""
        if self._earlier and (last == self.job.first or self._came_before(last)):
            return self._earlier.passes(first, last)
        if last == SCHEDULED.phase:
            steps = [step for _, step in self.steps()]
            texts = [x.printed() for x in (self.module(first), *(step.module for step in steps))]
            return [
                Pass(x.name, [(a, b)]) for x, a, b in zip(steps, texts, texts[1:], strict=False)
            ]
        toolchain, spans = self.toolchain, [(first, last)]
        place, outlined = toolchain.phases.index, toolchain.outlining_phase
        if toolchain.outlines_kernels and place(first) < place(outlined) < place(last):
            spans = [(first, outlined), (toolchain.codegen_phase, last)]
        return [x for a, b in spans for x in toolchain.passes(self.job_after(a), b)]

    def kernel_passes(self, kernel: str) -> Mapping[str, list[Pass]]:
        return self.toolchain.kernel_passes(self.job_after(self.toolchain.outlining_phase), kernel)

    def kernel_reproducer(self, kernel: str, file: str) -> str:
        job = self.job_after(self.toolchain.buffer_phase)
        return self.toolchain.kernel_reproducer(job, kernel, file)

    def fits_bindings(self) -> bool:
        return self.toolchain.fits_bindings(self.job, self.module)

    def job_after(self, phase: str) -> Job:
        return replace(self.job, module=self.module(phase), first=phase)

    def _came_before(self, phase: str) -> bool:
        return self.toolchain.phases.index(phase) < self.toolchain.phases.index(self.job.first)

    def _compile(self) -> bytes:
        try:
            binary, dumps = scheduling.compiled(self.job)
        except process.Failed as failure:
            return _REJECTION + self._diagnostics(failure).encode()
        if dumps is not None:
            self._keep(self._phases, dumps)
        return binary

    def _diagnostics(self, failure: process.Failed) -> str:
        """Returns the diagnostics to cache as a rejection. Raises unless the input is at fault."""
        if failure.crash and is_out_of_memory(failure.diagnostics):
            raise CompilerOutOfMemory(
                "The compiler ran out of memory. Free some, or try a smaller model."
            ) from None
        if failure.crash and failure.crash not in _CRASHES:
            raise CompilerOutOfMemory(
                f"The compiler was killed ({failure.crash}), perhaps for want of memory. Try "
                "again, or try a smaller model."
            ) from None
        crash = f"the compiler crashed ({failure.crash})\n" if failure.crash else ""
        message = crash + failure.diagnostics[:20_000]
        try:
            self.toolchain.compile(replace(self.job, module=EMPTY, first=START))
        except process.Failed:
            raise CompileError(
                f"The compiler fails even on an empty program: {Rejected(message)}. "
                f"Reinstall {self.toolchain.package}."
            ) from None
        if self.job.target.user_flags and self._compiles_without_flags():
            raise CompileError(
                f"With {shlex.join(self.job.target.user_flags)}, the compiler rejects what it "
                f"takes without: {Rejected(message)}."
            )
        return message

    def _compiles_without_flags(self) -> bool:
        job, given = self.job, self.job.target.user_flags
        target, names = replace(job.target, user_flags=()), set(map(flag_name, given))
        restored = (flag for flag in target.flags_for(False) if flag_name(flag) in names)
        flags = (*(flag for flag in job.flags if flag not in given), *restored)
        try:
            return bool(self.toolchain.compile(replace(job, target=target, flags=flags)))
        except process.Failed:
            return False

    def _dumps(self, kind: str, make: Callable[[], Dumps | None]) -> zipfile.ZipFile:
        if kind not in self._archives:
            if (archive := cache.read(cache.key_for(kind, self.key))) is None:
                if (dumps := make()) is None:
                    raise CompileError(
                        "The compiler could not write its stages to a temporary folder. Check "
                        "that the disk has room."
                    )
                archive = self._keep(kind, dumps)
            self._archives[kind] = zipfile.ZipFile(io.BytesIO(archive))
        return self._archives[kind]

    def _keep(self, kind: str, dumps: Dumps) -> bytes:
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, text in dumps.items():
                archive.writestr(name, text)
        cache.write(cache.key_for(kind, self.key), packed.getvalue())
        return packed.getvalue()
