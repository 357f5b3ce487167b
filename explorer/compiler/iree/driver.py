"""Runs `iree-compile`, and collects what it dumps. Dumps do not change the binary."""

from __future__ import annotations

import errno
import os
import tempfile
from pathlib import Path

import torch

from explorer.compiler import process
from explorer.compiler.toolchain import SCHEDULED, START, Dumps, Job

LINALG_PHASE = "input"
PHASES = "--dump-compilation-phases-to="
_INTERMEDIATES = "--iree-hal-dump-executable-intermediates-to="
_BINARIES = "--iree-hal-dump-executable-binaries-to="
_OPTIONS = (
    *("--mlir-print-debuginfo", "--mlir-print-op-on-diagnostic=false"),
    "--mlir-print-assume-verified",  # each pass has verified its own result
)
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


def flags_of(job: Job) -> tuple[str, ...]:
    first = LINALG_PHASE if job.first == SCHEDULED.phase else job.first
    return job.flags if first == START else (*job.flags, f"--compile-from={first}")


def machine_code_flag(job: Job) -> str:
    """Returns the flag that dumps the kernels' code. For PTX and Metal, the binary is text."""
    is_text = not {"ptx", "metal"}.isdisjoint(job.target.code_stages)
    return _BINARIES if is_text else _INTERMEDIATES


def command(job: Job) -> list[str]:
    threads = ["--mlir-disable-threading"] if torch.get_num_threads() == 1 else []
    return [process.tool("iree-compile"), "-", *flags_of(job), *threads]


def run(job: Job, dump: str, last: str = "") -> tuple[bytes, Dumps | None]:
    """Returns the binary, or the IR after phase `last`, and the files that the flag `dump` writes.
    The files are None if the disk has no room for them."""
    whole = [*command(job), *_OPTIONS, *([f"--compile-to={last}"] if last else [])]
    try:
        with tempfile.TemporaryDirectory(prefix="explorer-") as folder:
            output = process.output_of([*whole, dump + folder], job.module.text)
            return output, {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    except process.Failed as failure:
        if not any(os.strerror(code) in failure.diagnostics for code in _DISK_ERRORS):
            raise
    except OSError:
        pass
    return process.output_of(whole, job.module.text), None
