"""Finds and opens devices. Each is opened once in a process."""

from __future__ import annotations

import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from explorer import forks
from explorer.compiler.toolchain import BinaryFormat, toolchain_of
from explorer.compiler.upstream import client as upstream
from explorer.errors import CompileError, DeviceError, first_line
from explorer.graph.names import did_you_mean
from explorer.runtime.drivers import other_gpus, subnormals
from explorer.runtime.drivers.session import Session
from explorer.runtime.vulkan.discovery import Discovery
from explorer.target import Target, cpu, mlir_jit, registry, vmvx, vulkan

_VULKAN_REMEDY = (
    "IREE has no Vulkan on macOS."
    if sys.platform == "darwin"
    else "Install a Vulkan driver; with no GPU, conda-forge's mesa-lavapipe is one."
) + ' To read its code, use computation.lower("vulkan").'


@dataclass(eq=False)
class Device:
    """Something on this machine that runs compiled code."""

    name: str
    description: str
    target: Target = field(repr=False)
    uri: str = field(default="", repr=False)  # as IREE's own tools take it
    _session: Any = field(default=None, repr=False)
    connect: Callable[[], Any] | None = field(default=None, repr=False)  # opens a new session

    @property
    def session(self) -> Any:
        """The session with IREE's driver. It is replaced after a fork or a crash of the driver."""
        if self.connect and not self._session.is_alive:
            with _lock:
                if not self._session.is_alive:
                    self._session = self._reconnected(self.connect)
        return self._session

    def _reconnected(self, connect: Callable[[], Any]) -> Any:
        try:
            return connect()
        except (RuntimeError, ValueError) as error:
            raise DeviceError(f"The {self.name} device cannot be opened again: {error}") from None

    @property
    def runs_vmfb(self) -> bool:
        """Whether IREE's runtime drives this device. If not, it has no session."""
        return toolchain_of(self.target).binary_format is BinaryFormat.VMFB

    def require_vmfb(self) -> None:
        if not self.runs_vmfb:
            raise DeviceError(f"{self.name} does not run IREE modules. Choose another device.")

    @functools.cached_property
    def shares_memory(self) -> bool:
        """Whether the device's code can read the host's tensors with no copy."""
        return self.uri.startswith("local-")


_opened: dict[str, Device] = {}
_lock = forks.released_in_child(threading.RLock())


def devices() -> list[Device]:
    """Returns the devices that open here. Further Vulkan devices are `vulkan:1`, `vulkan:2`, ..."""
    found = []
    for name in _OPENERS:
        for index in range(16 if name == "vulkan" else 1):
            try:
                found.append(open_device(f"{name}:{index}" if index else name))
            except DeviceError:
                break
    return found


def open_device(wanted: str | Device | None = None) -> Device:
    """Opens the named device and no other; with no name, the first default that works."""
    if isinstance(wanted, Device):
        return wanted
    if wanted is None:
        return _default_device()
    kind, _, index = str(wanted).strip().lower().partition(":")
    kind = target.name if (target := registry.named(kind)) else kind
    is_index = not index or (index.isdigit() and (kind == "vulkan" or not int(index)))
    if target and kind not in _OPENERS:
        raise _absent(kind)
    if kind not in _OPENERS or not is_index:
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
                reason = first_line(error)
                raise DeviceError(
                    f"The {name} device cannot be opened: {reason}.{remedy}"
                ) from None
        return _opened[name]


def _absent(name: str, reason: str = "") -> DeviceError:
    return DeviceError(
        f"No device here runs {name}{reason and ': '}{reason}. To read its code, use "
        f"computation.lower({name!r})."
    )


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


def _local(driver: str) -> Session:
    session = Session(driver)
    forks.in_child(session.after_fork)
    return session


def _single_threaded() -> Session:
    """Opens a session with no worker threads. A forked process, which loses them, gets one too."""
    return _local("local-sync")


def _multithreaded() -> Session | None:
    session = _local("local-task")
    try:
        subnormals.keep(session)
    except (CompileError, RuntimeError) as error:
        message = "IREE's workers could not be made to keep subnormal numbers"
        warnings.warn(f"The cpu device keeps to one thread, since {message}: {error}", stacklevel=1)
        return None
    return session


def _open_cpu(name: str, index: int) -> Device:
    """Opens the CPU with PyTorch's thread count, so that one setting serves a shared server."""
    import iree.runtime.flags

    threads = torch.get_num_threads()
    if "task_topology" not in os.environ.get("IREE_PY_RUNTIME_FLAGS", ""):
        # Given a count, IREE leaves its workers unpinned, and processes spread over the cores.
        iree.runtime.flags.parse_flags(f"--task_topology_group_count={threads}")
    session = _multithreaded() if threads > 1 else None
    uri, session = ("local-task", session) if session else ("local-sync", _single_threaded())
    return Device(name, cpu.PROCESSOR, cpu.TARGET, uri, session, _single_threaded)


def _open_vmvx(name: str, index: int) -> Device:
    description, session = vmvx.TARGET.description, _single_threaded()
    return Device(name, description, vmvx.TARGET, "local-sync", session, _single_threaded)


_vulkan = functools.cache(Discovery)


def _open_vulkan(name: str, index: int) -> Device:
    found = _vulkan().usable(index)
    gpu, uri = found.gpu, f"vulkan://{found.gpu.path}"
    kind = ", a software driver on the CPU" if gpu.kind == "cpu" else f" ({gpu.driver})"
    return Device(name, gpu.name + kind, vulkan.target_for(gpu), uri, found.session, found.connect)


def _open_other_gpu(name: str, index: int) -> Device:
    if isinstance(found := other_gpus.opened(registry.find_target(name)), str):
        raise _absent(name, found)
    target, connect, session = found
    return Device(name, f"The first {name} GPU", target, name, session, connect)


def _open_mlir_jit(name: str, index: int) -> Device:
    if not upstream.version():
        raise DeviceError(f"The {name} device cannot be opened. {upstream.REMEDY}")
    return Device(name, mlir_jit.TARGET.description, mlir_jit.TARGET)


_OPENERS: dict[str, Callable[[str, int], Device]] = {
    "cpu": _open_cpu,
    "vulkan": _open_vulkan,
    **dict.fromkeys(("metal", "cuda", "hip"), _open_other_gpu),
    "vmvx": _open_vmvx,
    "mlir-jit": _open_mlir_jit,
}
