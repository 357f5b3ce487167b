"""How many buffers and constants a kernel may be given. IREE's compiler does not check."""

from __future__ import annotations

import re

from explorer.compiler import process
from explorer.compiler.binaries import Binary, command
from explorer.compiler.phases import Compilation
from explorer.errors import CompileError
from explorer.target import Target

_PHASE = "executable-sources"
_LAYOUT = re.compile(r"#hal\.pipeline\.layout<(?:constants = (\d+), )?bindings = \[([^\]]*)\]")


def fits_bindings(binary: Binary, target: Target) -> bool:
    compilation = Compilation(binary.mlir, binary.flags)
    if compilation.is_upstream:
        return True
    try:
        kernels = compilation.text(_PHASE)
    except CompileError:  # the disk has no room for dumps, but a compile can do without them
        printing = [*command(binary.flags), f"--compile-to={_PHASE}"]
        kernels = process.output_of(printing, binary.mlir).decode()
    return all(
        buffers.count("#hal.pipeline.binding") <= target.max_buffers
        and int(constants or 0) <= target.max_constants
        for constants, buffers in _LAYOUT.findall(kernels)
    )
