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
from explorer.compiler.iree import spirv_limits, spirv_races, spirv_scalars, spirv_sign_extensions

# IREE's phases that we keep, in order. "start" is the text that the compiler is given.
IREE_PHASES = (
    *("start", "input", "dispatch-creation", "flow", "stream"),
    *("executable-sources", "executable-targets", "hal", "vm"),
)
LLVM_IR, ASSEMBLY, SPIRV = ".optimized.ll", ".s", ".spirv.mlir"
PHASES = "--dump-compilation-phases-to="
MACHINE_CODE = "--iree-hal-dump-executable-intermediates-to="
RESUME = "--compile-from="
_KERNELS = "executable-targets"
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
            return _compile_only(command, mlir)
        raise
    keep(key, files)
    return binary


def _compile_only(command: Sequence[str], mlir: str) -> bytes:
    if _is_for_vulkan(command) and not any(flag.startswith(RESUME) for flag in command):
        kernels = process.output_of([*command, f"--compile-to={_KERNELS}", _BRIEF], mlir)
        command, mlir = _from(_KERNELS, command), _mended(kernels.decode())
    return process.output_of([*command, _BRIEF], mlir)


def compile_and_dump(
    command: Sequence[str], mlir: str, what: str
) -> tuple[bytes, dict[str, bytes]]:
    """`what` is `PHASES` or `MACHINE_CODE`."""
    try:
        binary, files = _compile_and_dump(command, mlir, what)
    except process.Failed as failure:
        if not _is_for_vulkan(command) or not spirv_scalars.would_help(str(failure)):
            raise
        early = [*command, f"--compile-to={spirv_scalars.PHASE}"]
        configured, files = _compile_and_dump(early, mlir, what)
        scalar = spirv_scalars.unvectorized(configured.decode())
        binary, later = _compile_and_dump(_from(spirv_scalars.PHASE, command), scalar, what)
        files |= {phase: later[phase] for phase in (_KERNELS, "hal", "vm")}
    if _is_for_vulkan(command) and _KERNELS in files:
        fitted = _mended(files[_KERNELS].decode())
        if fitted.encode() != files[_KERNELS]:
            binary, later = _compile_and_dump(_from(_KERNELS, command), fitted, what)
            files |= {_KERNELS: fitted.encode(), "hal": later["hal"], "vm": later["vm"]}
    return binary, files


def _is_for_vulkan(command: Sequence[str]) -> bool:
    return any("vulkan-spirv" in flag for flag in command)


def _mended(kernels: str) -> str:
    if complaint := spirv_limits.overlong_loop(kernels):
        raise process.Failed(f"error: {complaint}")
    kernels = spirv_races.with_barriers(spirv_races.without_twin_threads(kernels))
    kernels = spirv_sign_extensions.hidden(kernels)
    return spirv_limits.within_workgroup_limit(kernels)


def _from(phase: str, command: Sequence[str]) -> list[str]:
    return [*(flag for flag in command if not flag.startswith(RESUME)), RESUME + phase]


def _compile_and_dump(
    command: Sequence[str], mlir: str, what: str
) -> tuple[bytes, dict[str, bytes]]:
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
