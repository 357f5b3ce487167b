"""Loads a binary in the way that its device needs."""

from __future__ import annotations

from explorer.compiler.compilation import Binary
from explorer.compiler.signatures import Functions, public_functions
from explorer.compiler.toolchain import START
from explorer.runtime import modules
from explorer.runtime.child_module import ChildModule
from explorer.runtime.devices import Device
from explorer.runtime.isolated import IsolatedModule
from explorer.runtime.jit import JitModule
from explorer.runtime.modules import LoadedModule


def load(binary: Binary, device: Device, fresh: bool = False) -> LoadedModule | ChildModule:
    """A `fresh` module is shared with no other program, so its first call is a true first."""
    if device.hal is None:
        return JitModule(binary, device, _functions_of(binary))
    return (LoadedModule if fresh else modules.load)(binary.vmfb, device, binary)


def load_isolated(
    binary: Binary, device: Device, functions: Functions | None = None
) -> ChildModule:
    functions = functions or _functions_of(binary)
    if device.hal is None:
        return JitModule(binary, device, functions, alone=True)
    return IsolatedModule(binary.vmfb, device, functions)


def _functions_of(binary: Binary) -> Functions:
    return public_functions(binary.compilation.module(START))
