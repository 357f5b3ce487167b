"""Stops IREE's threads from spinning in lavapipe, where they take the cores that kernels need.

They wait for any of two semaphores, and Mesa can do that only by polling. So IREE is given a Vulkan
loader whose `vkWaitSemaphores` sleeps between polls. That function is native code, from
`sleeping_wait.mlir`, since IREE may wait for those threads while it holds Python's lock.

The driver's process runs this file, so it imports nothing of explorer.
"""

from __future__ import annotations

import ctypes
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import iree.runtime as iree
from iree.runtime import flags

SOURCE = Path(__file__).with_suffix(".mlir")
_LookUp = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
_kept: list[Any] = []  # what native code points into


def make_waits_sleep(vmfb: bytes, linker: str) -> None:
    """Takes the compiled MLIR and the path of lld. It must come before IREE opens the driver."""
    config = iree.Config("local-sync")
    native = iree.load_vm_module(iree.VmModule.copy_buffer(config.vm_instance, vmfb), config)
    loader = ctypes.CDLL("libvulkan.so.1")
    of_instance, of_device = (
        _LookUp((f"vkGet{x}ProcAddr", loader)) for x in ("Instance", "Device")
    )

    @_LookUp
    def device_function(device: int, name: bytes) -> int:
        found = of_device(device, name)
        return native.install(found) if name == b"vkWaitSemaphores" else found

    @_LookUp
    def instance_function(instance: int, name: bytes) -> int:
        is_ours = name == b"vkGetDeviceProcAddr"
        return _address(device_function) if is_ours else of_instance(instance, name)

    # The loader that IREE opens has no code: its one symbol is the address of a function above.
    with tempfile.TemporaryDirectory() as folder:
        script, library = Path(folder, "symbols.ld"), Path(folder, "libvulkan.so.1")
        script.write_text(f"vkGetInstanceProcAddr = {_address(instance_function)};")
        command = [linker, "-flavor", "gnu", "-m", "elf_x86_64", "-shared", script, "-o", library]
        subprocess.run(list(map(str, command)), check=True)
        _kept.extend((device_function, instance_function, ctypes.CDLL(str(library))))
    # The file can go, since a library that is open is found by its path.
    flags.parse_flags(f"--vulkan_libvulkan_search_path={folder}")


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
