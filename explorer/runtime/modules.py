"""Compiled modules, loaded on a device. Every call of one passes through here."""

from __future__ import annotations

import functools
import re
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import iree.runtime as iree
import torch

from explorer import forks
from explorer.compiler.compilation import Binary
from explorer.errors import DeviceError, ExplorerError
from explorer.runtime import call_log, hardware, openmp
from explorer.runtime.buffers import Buffer
from explorer.runtime.devices import Device
from explorer.runtime.interrupts import InterruptibleCalls
from explorer.runtime.session import Session, vm_instance

_WORTH_ALL_CORES_SECONDS = 0.002  # winning them takes up to a tenth of that

_loaded: weakref.WeakValueDictionary[tuple[Device, bytes], LoadedModule] = (
    weakref.WeakValueDictionary()
)

# Types that other people's modules take, and that ours never do.
_FOREIGN_ELEMENTS = {
    torch.uint16: iree.HalElementType.UINT_16,
    torch.uint32: iree.HalElementType.UINT_32,
    torch.uint64: iree.HalElementType.UINT_64,
    torch.complex64: iree.HalElementType.COMPLEX_64,
    torch.complex128: iree.HalElementType.COMPLEX_128,
}


def load(vmfb: bytes, device: Device, binary: Binary | None = None) -> LoadedModule:
    """Programs that have the same binary share one module."""
    module = _loaded.get((device, vmfb)) or _loaded.setdefault(
        (device, vmfb), LoadedModule(vmfb, device, binary)
    )
    call_log.note_modules(module.context)
    return module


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
        """If the device has a new one, the modules are loaded into that. Hold `busy`."""
        if self._session is not (session := self.device.session):
            if any(image.may_have_state for image in self.images.values()):
                raise DeviceError(
                    f"The module was loaded on {self.device.name} before this process was forked, "
                    "or before the driver crashed, and its state is lost. Load it again."
                )
            self._begin(session)
        return session

    def invoke(self, image: Image, name: str, arguments: Sequence[Any]) -> list[Any]:
        """Hold `busy`, and take the arguments from `session()`."""
        if (image, name) not in self._functions:
            module = self._modules[image.vm_module.name]
            self._functions[image, name] = self._session.lookup(module, name)
        return self._session.invoke(self.vm_context, self._functions[image, name], arguments)

    def add(self, vmfb: Any, binary: Binary | None, label: str) -> Image:
        """Bytes are copied, since they may be misaligned. A mapped file is used where it lies."""
        read = iree.VmModule.copy_buffer if isinstance(vmfb, bytes) else iree.VmModule.wrap_buffer
        try:
            image = Image(vmfb, read(vm_instance(), vmfb), binary)
        except (RuntimeError, ValueError) as error:
            raise ExplorerError(
                f"{label} is truncated, or is not a module that this version of IREE reads "
                f"({_reason(error)}). Compile it again."
            ) from None
        if reason := hardware.obstacle(vmfb, self.device):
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
                    f"{label} cannot be loaded on {self.device.name}: {_reason(error)}."
                    f"{hint if 'NOT_FOUND' in str(error) else ''}"
                ) from None
            self.images[name] = image
        return image


class LoadedModule:
    def __init__(
        self,
        vmfb: Any,
        device: Device,
        binary: Binary | None = None,
        context: Context | None = None,
        label: str = "The compiled program",
    ) -> None:
        self.vmfb, self.device, self.context = vmfb, device, context or Context(device)
        self.image = self.context.add(vmfb, binary, label)
        self._is_static = binary is not None and "?" not in binary.mlir
        self.calls = InterruptibleCalls()
        call_log.note_modules(self.context)

    def call(
        self, name: str, inputs: Sequence[Buffer], dtypes: Sequence[torch.dtype]
    ) -> list[Buffer]:
        return self.call_with_numbers(name, inputs, dtypes)

    def call_with_numbers(
        self, name: str, inputs: Sequence[Buffer | float], dtypes: Sequence[torch.dtype | None]
    ) -> list[Any]:
        """Buffers and numbers. A tensor whose dtype is not given has the one that IREE reports."""
        sizes = () if self._is_static else [getattr(x, "type", x) for x in inputs]
        invoke = functools.partial(self._invoke, name, inputs, dtypes)
        if self.calls.last_seconds > _WORTH_ALL_CORES_SECONDS:
            openmp.rest_idle_threads()
        with self.context.lock:
            return call_log.logged(
                self, name, inputs, lambda: self.calls.call((name, *sizes), invoke)
            )

    def _invoke(
        self, name: str, inputs: Sequence[Any], dtypes: Sequence[torch.dtype | None]
    ) -> list[Any]:
        try:
            with self.context.busy:
                session = self.context.session()
                arguments = [self._view(x, session) if type(x) is Buffer else x for x in inputs]
                results = self.context.invoke(self.image, name, arguments)
        except (RuntimeError, ValueError, IndexError) as error:
            raise DeviceError(
                f"The program failed on {self.device.name}: {_reason(error)}"
            ) from None
        return [
            self._result(x, i, dtypes[i] if dtypes else None, session)
            for i, x in enumerate(results)
        ]

    def _view(self, buffer: Buffer, session: Any) -> Any:
        if buffer.dtype not in _FOREIGN_ELEMENTS:
            return buffer.on(self.device)
        host = buffer.to_host()
        data = host.flatten().view(torch.uint8).numpy()
        return session.upload(data, tuple(host.shape), int(_FOREIGN_ELEMENTS[buffer.dtype]))

    def _result(self, result: Any, index: int, dtype: torch.dtype | None, session: Any) -> Any:
        if isinstance(result, int | float):
            return result
        if isinstance(result, str):
            raise ExplorerError(f"Result {index} is neither a tensor nor a number: {result}.")
        return Buffer.on_device(self.device, result, dtype or _dtype_of(result), session)


def _dtype_of(view: Any) -> torch.dtype:
    element = iree.HalElementType(view.element_type).name  # such as SINT_32
    spelled = element.lower().replace("_", "").replace("sint", "int").replace("bool8", "bool")
    dtype = vars(torch).get(spelled)
    if not isinstance(dtype, torch.dtype) or element.endswith("_4"):
        raise ExplorerError(f"A result has elements of type {element}, which PyTorch lacks.")
    return dtype


def _reason(error: Exception) -> str:
    """IREE's message, without its place in IREE's own source or its long account of the target."""
    return re.sub(r"^.*?:\d+: (?=[A-Z_]+;)|: #hal\.device\.target.*", "", str(error).strip())
