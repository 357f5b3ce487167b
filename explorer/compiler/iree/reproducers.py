"""One kernel as a module that IREE's own tools compile and time."""

from __future__ import annotations

import re
import shlex
from pathlib import Path

from explorer.compiler.iree import driver
from explorer.compiler.mlir_tools import MlirModule
from explorer.compiler.toolchain import Job
from explorer.errors import ExplorerError
from explorer.graph.text import printable

_BENCHMARKS = "--iree-hal-dump-executable-benchmarks-to="


def of_kernel(job: Job, kernel: str, file: str) -> str:
    """Returns a module that launches the kernel as the program does, on buffers of those sizes."""
    target = job.target
    dumps = driver.run(job, _BENCHMARKS, "executable-configurations")[1] or {}
    own = re.compile(rf'hal\.executable\.export public @"?{re.escape(kernel)}"? ')
    if not (text := next((x for x in map(bytes.decode, dumps.values()) if own.search(x)), "")):
        raise ExplorerError(
            f"IREE makes no benchmark of {kernel}, since its sizes are not fixed. Trace the model "
            "with fixed sizes."
        )
    name = printable(file)
    binary = f"{Path(name).stem}.vmfb"
    compile = ["iree-compile", f"./{name}", "--iree-opt-level=O0", *target.user_flags, "-o", binary]
    compile += [x for x in target.flags if "stack-allocation" in x or "metallib" in x]
    device = "vulkan" if target.gpu else target.setting("iree-hal-target-device")
    device = "local-task" if device == "local" else device
    run = ["iree-benchmark-module", f"--module={binary}", f"--device={device}"]
    head = [f"{kernel}, for {target.name}. To time it:", shlex.join(compile), shlex.join(run)]
    return "".join(f"// {line}\n" for line in head) + MlirModule(text).printed()
