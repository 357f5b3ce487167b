"""Compiled modules, loaded on a device. Every call of one passes through here."""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Sequence
from typing import Any

import iree.runtime as iree
import torch

from explorer.compiler.compilation import Binary
from explorer.errors import DeviceError, ExplorerError
from explorer.runtime import call_log, openmp
from explorer.runtime.buffers import Buffer
from explorer.runtime.context import Context, reason_of
from explorer.runtime.devices import Device
from explorer.runtime.interrupts import InterruptibleCalls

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
        self._is_static = binary is not None and not re.search(r"\?[x,\]]", binary.mlir)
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
        call = functools.partial(self.calls.call, (name, *sizes), invoke)
        with self.context.lock:
            return call_log.logged(self.context, self.image, name, inputs, call)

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
                f"The program failed on {self.device.name}: {reason_of(error)}"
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
