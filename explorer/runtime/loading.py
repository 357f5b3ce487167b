"""Loads a binary in the way that its device needs."""

from __future__ import annotations

from explorer.compiler.binaries import Binary
from explorer.runtime import modules
from explorer.runtime.devices import Device
from explorer.runtime.modules import LoadedModule


def load(binary: Binary, device: Device) -> LoadedModule:
    return modules.load(binary.vmfb, device)
