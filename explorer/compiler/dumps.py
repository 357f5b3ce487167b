"""Keeps what IREE dumps on its way to a binary. Dumps do not change the binary.

Those of the phases cost little, so every compile makes them. To dump assembly IREE generates
the code twice, so machine code waits until it is asked for.
"""

from __future__ import annotations

import io
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from explorer.compiler import cache, process

# IREE's phases that we keep, in order. "start" is the text that the compiler is given.
IREE_PHASES = (
    *("start", "input", "dispatch-creation", "flow", "stream"),
    *("executable-sources", "executable-targets", "hal", "vm"),
)
LLVM_IR, ASSEMBLY, SPIRV = ".optimized.ll", ".s", ".spirv.mlir"
PHASES = "--dump-compilation-phases-to="
MACHINE_CODE = "--iree-hal-dump-executable-intermediates-to="
_FORMAT = "phases 2"
_BRIEF = "--mlir-print-op-on-diagnostic=false"
_NO_SECOND_CHECK = "--mlir-print-assume-verified"  # each pass has verified its own result
_DISK_TROUBLE = ("No space left", "Disk quota", "File too large", "IO failure")


def compile_and_keep(command: Sequence[str], mlir: str, key: str) -> bytes:
    """The binary. Its dumps go to the cache, unless the disk has no room for them."""
    try:
        binary, files = compile_and_dump(command, mlir, PHASES)
    except (process.Failed, OSError) as error:
        if isinstance(error, OSError) or any(words in str(error) for words in _DISK_TROUBLE):
            return process.output_of([*command, _BRIEF], mlir)
        raise
    keep(key, files)
    return binary


def compile_and_dump(
    command: Sequence[str], mlir: str, what: str
) -> tuple[bytes, dict[str, bytes]]:
    """`what` is `PHASES` or `MACHINE_CODE`."""
    with tempfile.TemporaryDirectory(prefix="explorer-") as folder:
        flags = [what + folder, "--mlir-print-debuginfo", _NO_SECOND_CHECK, _BRIEF]
        binary, files = process.output_of([*command, *flags], mlir), {}
        for path in Path(folder).iterdir():
            if path.name.endswith((LLVM_IR, ASSEMBLY, SPIRV)):
                files[path.name] = path.read_bytes()
            elif (phase := path.stem.rpartition(".")[2]) in IREE_PHASES:
                files[phase] = path.read_bytes()
        return binary, files


def keep(key: str, files: Mapping[str, str | bytes]) -> zipfile.ZipFile:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    cache.write(cache.key_for(_FORMAT, key), packed.getvalue())
    return zipfile.ZipFile(packed)


def kept(key: str) -> zipfile.ZipFile | None:
    archive = cache.read(cache.key_for(_FORMAT, key))
    return None if archive is None else zipfile.ZipFile(io.BytesIO(archive))
