"""Loads a binary in the way that its format needs."""

from __future__ import annotations

from collections.abc import Hashable

from explorer.compiler.compilation import Binary
from explorer.compiler.signatures import Functions
from explorer.compiler.toolchain import BinaryFormat
from explorer.runtime import modules
from explorer.runtime.children.isolated import IsolatedModule
from explorer.runtime.children.jit import JitModule
from explorer.runtime.children.module import ChildModule
from explorer.runtime.devices import Device
from explorer.runtime.modules import LoadedModule


def load(binary: Binary, device: Device, fresh: bool = False) -> LoadedModule | ChildModule:
    """Loads a binary. A `fresh` module is not shared, so its first call can be timed."""
    if binary.format is BinaryFormat.LLVM_DIALECT:
        return JitModule(binary, device)
    return (LoadedModule if fresh else modules.load)(binary.code, device, binary)


def load_isolated(
    binary: Binary, device: Device, functions: Functions | None = None, sandbox: Hashable = None
) -> ChildModule:
    """Loads code that may crash in a child process, which is its own unless it names a sandbox."""
    kind = JitModule if binary.format is BinaryFormat.LLVM_DIALECT else IsolatedModule
    return kind(binary, device, functions, sandbox or binary.code)
