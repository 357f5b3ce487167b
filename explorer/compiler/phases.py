"""What a compile makes on its way to a binary: the IR after each phase, and the machine code."""

from __future__ import annotations

import functools
import io
import re
import shlex
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from explorer.compiler import binaries, cache, process, upstream
from explorer.errors import CompileError

# IREE's phases that we keep, in order. "start" is the text that the compiler is given.
IREE_PHASES = (
    *("start", "input", "dispatch-creation", "flow", "stream"),
    *("executable-sources", "executable-targets", "hal", "vm"),
)
LLVM_IR, ASSEMBLY, SPIRV = ".optimized.ll", ".s", ".spirv.mlir"
_FORMAT = "phases 1"


class Compilation:
    """A compile, run again with its dumps on when one is first asked for. Dumps do not change
    the binary. One that resumes from edited IR has the `earlier` one's phases before that."""

    def __init__(self, mlir: str, flags: Sequence[str], earlier: Compilation | None = None) -> None:
        self.mlir, self.flags, self._earlier = mlir, tuple(flags), earlier
        self.is_upstream = upstream.is_chosen(flags)
        self.phases = upstream.PHASES if self.is_upstream else IREE_PHASES
        self.first = binaries.first_phase(flags)

    def text(self, phase: str) -> str:
        """With locations."""
        if phase == self.first:
            return self.mlir
        if (other := self.that_ran(phase)) is not self:
            return other.text(phase)
        return self.mlir if phase == "start" else self._dumps.read(phase).decode()

    def that_ran(self, phase: str) -> Compilation:
        """This compile, or the earlier one if this one began after `phase`."""
        if self._earlier and self.phases.index(phase) <= self.phases.index(self.first):
            return self._earlier.that_ran(phase)
        return self

    def machine_code(self, suffix: str) -> list[str]:
        """The files of one kind, in the order of their dispatches."""
        dumps = self.that_ran("hal")._dumps
        names = [name for name in dumps.namelist() if name.endswith(suffix)]
        names.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
        return [dumps.read(name).decode(errors="replace") for name in names]

    def flags_from(self, phase: str) -> tuple[str, ...]:
        """The flags of a compile that resumes after `phase`."""
        flags = tuple(flag for flag in self.flags if not flag.startswith(binaries.RESUME))
        return flags if phase == "start" else (*flags, binaries.RESUME + phase)

    def command(self, file: str, phase: str | None = None, *extra: str) -> str:
        """A shell command that takes `file`, which holds `self.mlir`, to `phase` or to a binary."""
        if self.is_upstream:
            return upstream.command(file, self.flags, self.first, phase or self.phases[-1])
        ending = [f"--compile-to={phase}"] if phase else ["-o", f"{Path(file).stem}.vmfb"]
        return shlex.join(["iree-compile", file, *self.flags, *extra, *ending])

    @functools.cached_property
    def _dumps(self) -> zipfile.ZipFile:
        key = cache.key_for(_FORMAT, binaries.key_for(self.mlir, self.flags))
        archive = cache.read(key)
        if archive is None:
            packed = io.BytesIO()
            with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as files:
                for name, text in self._dump():
                    files.writestr(name, text)
            cache.write(key, archive := packed.getvalue())
        return zipfile.ZipFile(io.BytesIO(archive))

    def _dump(self) -> Iterator[tuple[str, str | bytes]]:
        if self.is_upstream:
            yield from upstream.lower(self.mlir, self.flags, self.first).items()
            return
        with tempfile.TemporaryDirectory(prefix="explorer-") as folder:
            dumps = [
                f"--dump-compilation-phases-to={folder}",
                f"--iree-hal-dump-executable-intermediates-to={folder}",
                "--mlir-print-debuginfo",
            ]
            outcome = process.run([*binaries.command(self.flags), *dumps], self.mlir)
            if outcome.status:
                raise CompileError(
                    f"The compiler could not write its stages to {folder}: "
                    f"{binaries.Rejected(outcome.diagnostics)}. Check that the disk has room."
                )
            for path in Path(folder).iterdir():
                if path.name.endswith((LLVM_IR, ASSEMBLY, SPIRV)):
                    yield path.name, path.read_bytes()
                elif (phase := path.stem.rpartition(".")[2]) in IREE_PHASES:
                    yield phase, path.read_bytes()
