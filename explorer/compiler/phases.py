"""What a compile makes on its way to a binary: the IR after each phase, and the machine code."""

from __future__ import annotations

import functools
import re
import shlex
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from explorer.compiler import binaries, process
from explorer.compiler.iree import dumps
from explorer.compiler.upstream import pipeline as upstream
from explorer.errors import CompileError

_BEFORE_MACHINE_CODE = "executable-targets"


class Compilation:
    """A compile's dumps. It is run again if the cache no longer has them. One that
    resumes from edited IR has the `earlier` one's phases before that."""

    def __init__(self, mlir: str, flags: Sequence[str], earlier: Compilation | None = None) -> None:
        self.mlir, self.flags, self._earlier = mlir, tuple(flags), earlier
        self.is_upstream = upstream.is_chosen(flags)
        self.phases = upstream.PHASES if self.is_upstream else dumps.IREE_PHASES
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
        files = self.that_ran("hal")._machine_code
        names = [name for name in files.namelist() if name.endswith(suffix)]
        names.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
        return [files.read(name).decode(errors="replace") for name in names]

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
        key = binaries.key_for(self.mlir, self.flags)
        return dumps.kept(key) or dumps.keep(key, self._dump())

    @functools.cached_property
    def _machine_code(self) -> zipfile.ZipFile:
        """Only the last of the compile is run again, and it gives the same binary."""
        mlir, flags = self.text(_BEFORE_MACHINE_CODE), self.flags_from(_BEFORE_MACHINE_CODE)
        key = binaries.key_for(mlir, (*flags, dumps.MACHINE_CODE))
        return dumps.kept(key) or dumps.keep(key, _dumped(mlir, flags, dumps.MACHINE_CODE))

    def _dump(self) -> Mapping[str, str | bytes]:
        if self.is_upstream:
            return upstream.lower(self.mlir, self.flags, self.first)
        return _dumped(self.mlir, self.flags, dumps.PHASES)


def _dumped(mlir: str, flags: Sequence[str], what: str) -> dict[str, bytes]:
    try:
        return dumps.compile_and_dump(binaries.command(flags), mlir, what)[1]
    except (process.Failed, OSError) as error:
        raise CompileError(
            f"The compiler could not write its stages to a temporary folder: "
            f"{binaries.Rejected(str(error))}. Check that the disk has room."
        ) from None
