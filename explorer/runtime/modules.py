"""A compiled module, loaded on a device."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import iree.runtime as iree
import torch

from explorer.errors import DeviceError
from explorer.runtime.buffers import Buffer
from explorer.runtime.devices import Device

_loaded: weakref.WeakValueDictionary[tuple[Device, bytes], LoadedModule] = (
    weakref.WeakValueDictionary()
)


@functools.cache
def vm_instance() -> Any:
    return iree.VmInstance()


def load(vmfb: bytes, device: Device) -> LoadedModule:
    """Programs that have the same binary share one module."""
    return _loaded.get((device, vmfb)) or _loaded.setdefault(
        (device, vmfb), LoadedModule(vmfb, device)
    )


class LoadedModule:
    def __init__(self, vmfb: bytes, device: Device) -> None:
        self.vmfb, self.device = vmfb, device
        self._lock = threading.Lock()  # a context serves one call at a time
        try:
            self._module = iree.VmModule.copy_buffer(vm_instance(), vmfb)
            hal = iree.create_hal_module(vm_instance(), device.hal)
            self._context = iree.VmContext(vm_instance(), [hal, self._module])
        except (RuntimeError, ValueError) as error:
            raise DeviceError(f"{device.name} cannot load the compiled program: {error}") from None

    def call(
        self, name: str, inputs: Sequence[Buffer], dtypes: Sequence[torch.dtype]
    ) -> list[Buffer]:
        arguments, results = iree.VmVariantList(len(inputs)), iree.VmVariantList(len(dtypes))
        for buffer in inputs:
            arguments.push_ref(buffer.on(self.device))
        try:
            with self._lock:
                self._context.invoke(self._module.lookup_function(name), arguments, results)
        except (RuntimeError, ValueError, IndexError) as error:
            raise DeviceError(f"The program failed on {self.device.name}: {error}") from None
        return [
            Buffer.on_device(self.device, results.get_as_object(i, iree.HalBufferView), dtype)
            for i, dtype in enumerate(dtypes)
        ]
