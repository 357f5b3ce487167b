"""How many buffers and constants a kernel may be given. IREE's compiler does not check."""

from __future__ import annotations

import re

from explorer.compiler import process
from explorer.compiler.binaries import Binary, command
from explorer.compiler.phases import Compilation
from explorer.compiler.targets import Target
from explorer.errors import CompileError

_PHASE = "executable-sources"
_LAYOUT = re.compile(r"#hal\.pipeline\.layout<(?:constants = (\d+), )?bindings = \[([^\]]*)\]")
_OF_THE_RUNTIME = 32, 64
_OF_A_GPU = 16, 32  # Vulkan promises 128 bytes of constants, and drivers bind 16 buffers or more


def fits_bindings(binary: Binary, target: Target) -> bool:
    most_buffers, most_constants = _OF_A_GPU if target.device == "vulkan" else _OF_THE_RUNTIME
    compilation = Compilation(binary.mlir, binary.flags)
    if compilation.is_upstream:
        return True
    try:
        kernels = compilation.text(_PHASE)
    except CompileError:  # the disk has no room for dumps, but a compile can do without them
        printing = [*command(binary.flags), f"--compile-to={_PHASE}"]
        kernels = process.output_of(printing, binary.mlir).decode()
    return all(
        buffers.count("#hal.pipeline.binding") <= most_buffers
        and int(constants or 0) <= most_constants
        for constants, buffers in _LAYOUT.findall(kernels)
    )
