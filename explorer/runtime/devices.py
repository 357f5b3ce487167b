"""Finds and opens devices. Each is opened once in a process."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from explorer.compiler import targets, upstream
from explorer.compiler.targets import Target
from explorer.errors import DeviceError
from explorer.graph.names import did_you_mean
from explorer.runtime.parking import Parking

# Names that IREE has used for its drivers and target backends.
_ALIASES = {
    **dict.fromkeys(("dylib", "dylib-llvm-aot", "llvm-cpu", "local-task", "local-sync"), "cpu"),
    "vulkan-spirv": "vulkan",
}
_VULKAN_REMEDY = "Install a Vulkan driver; with no GPU, conda-forge's mesa-lavapipe is one."


@dataclass(frozen=True, eq=False)
class Device:
    name: str
    description: str
    target: Target = field(repr=False)
    uri: str = field(repr=False)  # as IREE's own tools take it
    hal: Any = field(repr=False)
    in_use: AbstractContextManager[Any] = field(default=nullcontext(), repr=False)  # around `hal`

    @functools.cached_property
    def shares_memory(self) -> bool:
        """Whether its code can work on the host's tensors where they lie."""
        return self.uri.startswith("local-")


_opened: dict[str, Device] = {}
_lock = threading.RLock()


def devices() -> list[Device]:
    """The devices that really open here. Further Vulkan devices are `vulkan:1`, `vulkan:2`, ..."""
    found = []
    for name in _OPENERS:
        for index in range(16 if name == "vulkan" else 1):
            try:
                found.append(open_device(f"{name}:{index}" if index else name))
            except DeviceError:
                break
    return found


def open_device(wanted: str | Device | None = None) -> Device:
    """The named device and no other; with no name, the first default that works."""
    if isinstance(wanted, Device):
        return wanted
    if wanted is None:
        return _default_device()
    kind, _, index = str(wanted).strip().lower().partition(":")
    kind = _ALIASES.get(kind, kind)
    if (
        kind not in _OPENERS
        or not (index or "0").isdigit()
        or (int(index or 0) and kind != "vulkan")
    ):
        guess = did_you_mean(kind, _OPENERS)
        raise DeviceError(
            f"There is no device {wanted!r}. Choose from {', '.join(_OPENERS)}.{guess}"
        )
    name = f"{kind}:{int(index)}" if int(index or 0) else kind
    with _lock:
        if name not in _opened:
            try:
                _opened[name] = _OPENERS[kind](name, int(index or 0))
            except (ImportError, RuntimeError, ValueError) as error:
                remedy = f" {_VULKAN_REMEDY}" if kind == "vulkan" else ""
                reason = str(error).strip().partition("\n")[0]
                raise DeviceError(
                    f"The {name} device cannot be opened: {reason}.{remedy}"
                ) from None
        return _opened[name]


def _default_device() -> Device:
    listed = [name.strip() for name in os.environ.get("IREE_DEFAULT_DRIVER", "").split(",")]
    names = [name for name in listed if name]
    reasons = []
    for name in names or ("cpu", "vulkan", "vmvx"):
        try:
            return open_device(name)
        except DeviceError as error:
            reasons.append(f"  {name}: {error}")
    among = " among those in IREE_DEFAULT_DRIVER" if names else ""
    raise DeviceError("\n".join([f"No device works{among}:", *reasons]))


def _driver(name: str) -> Any:
    import iree.runtime

    return iree.runtime.get_driver(name)


def _open_cpu(name: str, index: int) -> Device:
    """With as many threads as PyTorch has now, so that one setting serves a shared server."""
    import iree.runtime.flags

    threads = torch.get_num_threads()
    if "task_topology" not in os.environ.get("IREE_PY_RUNTIME_FLAGS", ""):
        # Given a count, IREE leaves its workers unpinned, and processes spread over the cores.
        iree.runtime.flags.parse_flags(f"--task_topology_group_count={threads}")
    uri = "local-task" if threads > 1 else "local-sync"
    hal = _driver(uri).create_default_device()
    return Device(name, targets.processor_name(), targets.cpu(), uri, hal)


def _open_vmvx(name: str, index: int) -> Device:
    hal = _driver("local-sync").create_default_device()
    return Device(
        name, "IREE's reference interpreter, on the CPU", targets.vmvx(), "local-sync", hal
    )


def _open_vulkan(name: str, index: int) -> Device:
    driver = _driver("vulkan")
    listed = sorted(driver.query_available_devices(), key=lambda info: "llvmpipe" in info["name"])
    if index >= len(listed):
        raise RuntimeError(f"Vulkan lists {len(listed)} devices")
    info = listed[index]
    description = info["name"]
    target, uri = targets.vulkan(info["name"]), f"vulkan://{info['path']}"
    if "llvmpipe" not in description:
        return Device(name, description, target, uri, driver.create_device(info))
    description, parking = (
        f"{description.partition(')')[0]}), a software driver on the CPU",
        Parking(),
    )
    with parking.adopting_new_threads():
        hal = driver.create_device(info)
    return Device(name, description, target, uri, hal, parking)


def _open_mlir_jit(name: str, index: int) -> Device:
    if not upstream.version():
        raise DeviceError(f"The {name} device cannot be opened. {upstream.REMEDY}")
    return Device(name, "Upstream MLIR's JIT, on one core of the CPU", upstream.TARGET, "", None)


_OPENERS: dict[str, Callable[[str, int], Device]] = {
    "cpu": _open_cpu,
    "vulkan": _open_vulkan,
    "vmvx": _open_vmvx,
    "mlir-jit": _open_mlir_jit,
}
