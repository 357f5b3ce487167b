"""IREE's context: the modules on one device that can call each other."""

import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import iree.runtime as iree

from explorer import forks
from explorer.compiler.compilation import Binary
from explorer.errors import DeviceError, ExplorerError
from explorer.runtime import hardware
from explorer.runtime.devices import Device
from explorer.runtime.drivers.session import Session, vm_instance


@dataclass(frozen=True, eq=False)
class Image:
    """One module's code."""

    vmfb: Any  # bytes, or a mapped file
    vm_module: Any
    binary: Binary | None  # if we compiled it, and so could compile it for another device

    @property
    def may_have_state(self) -> bool:
        return self.binary is None or " mutable " in self.binary.mlir


class Context:
    """Modules on one device, each of which may call those that were added before it."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.images: dict[str, Image] = {}
        self.lock = forks.released_in_child(threading.RLock())  # it serves one call at a time
        # This one is held also by a call whose caller was interrupted.
        self.busy = forks.released_in_child(threading.Lock())
        self._begin(device.session)

    def _begin(self, session: Any) -> None:
        self.vm_context = session.new_context()
        self._modules = {name: self._register(x, session) for name, x in self.images.items()}
        self._functions: dict[tuple[Image, str], Any] = {}
        self._session = session

    def _register(self, image: Image, session: Any) -> Any:
        code = image.vm_module if isinstance(session, Session) else bytes(image.vmfb)
        return session.register(self.vm_context, code)

    def session(self) -> Any:
        """Returns the device's session, reloading the modules if it is new. Hold `busy`."""
        if self._session is not (session := self.device.session):
            if any(image.may_have_state for image in self.images.values()):
                raise DeviceError(
                    f"The module was loaded on {self.device.name} before this process was forked, "
                    "or before the driver crashed, and its state is lost. Load it again."
                )
            self._begin(session)
        return session

    def invoke(self, image: Image, name: str, arguments: Sequence[Any]) -> list[Any]:
        """Calls a function. Hold `busy`, and make the arguments in `session()`."""
        if (image, name) not in self._functions:
            module = self._modules[image.vm_module.name]
            self._functions[image, name] = self._session.lookup(module, name)
        return self._session.invoke(self.vm_context, self._functions[image, name], arguments)

    def add(self, vmfb: Any, binary: Binary | None, label: str) -> Image:
        """Loads a module. Bytes are copied, as they may be misaligned; a mapped file is not."""
        read = iree.VmModule.copy_buffer if isinstance(vmfb, bytes) else iree.VmModule.wrap_buffer
        try:
            image = Image(vmfb, read(vm_instance(), vmfb), binary)
        except (RuntimeError, ValueError) as error:
            raise ExplorerError(
                f"{label} is truncated, or is not a module that this version of IREE reads "
                f"({reason_of(error)}). Compile it again."
            ) from None
        if reason := hardware.incompatibility(vmfb, self.device):
            raise DeviceError(f"{label} {reason}. Choose another device, or compile it again.")
        name = image.vm_module.name
        with self.lock:
            present = ", ".join(["hal", *self.images])
            if name == "hal" or name in self.images:
                raise ExplorerError(
                    f"The context already has a module named {name!r}; its modules are: {present}. "
                    "Name this one otherwise (module @name { ... }), or give it its own context."
                )
            try:
                with self.busy:
                    self._modules[name] = self._register(image, self.session())
            except (RuntimeError, ValueError) as error:
                hint = f" Load what it calls first; the context's modules are: {present}."
                raise DeviceError(
                    f"{label} cannot be loaded on {self.device.name}: {reason_of(error)}."
                    f"{hint if 'NOT_FOUND' in str(error) else ''}"
                ) from None
            self.images[name] = image
        return image


def reason_of(error: Exception) -> str:
    """Returns IREE's message, without its C source location or its long target description."""
    return re.sub(r"^.*?:\d+: (?=[A-Z_]+;)|: #hal\.device\.target.*", "", str(error).strip())
