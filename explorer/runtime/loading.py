"""Loads a binary in the way that its device needs."""

from __future__ import annotations

from explorer.compiler import signatures, upstream
from explorer.compiler.binaries import Binary
from explorer.runtime import modules
from explorer.runtime.devices import Device
from explorer.runtime.jit import JitModule
from explorer.runtime.modules import LoadedModule


def load(binary: Binary, device: Device, fresh: bool = False) -> LoadedModule:
    """A `fresh` module is shared with no other program, so its first call is a true first."""
    if upstream.is_chosen(binary.flags):
        return JitModule(binary.vmfb, device, signatures.public_functions(binary.mlir))
    return (LoadedModule if fresh else modules.load)(binary.vmfb, device, binary)
