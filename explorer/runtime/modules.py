"""Compiled modules, loaded on a device. Every call of one passes through here."""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from explorer.compiler.compilation import Binary
from explorer.errors import DeviceError, ExplorerError
from explorer.runtime import call_log, openmp
from explorer.runtime.buffers import Buffer, dtype_of
from explorer.runtime.context import Context, reason_of
from explorer.runtime.devices import Device
from explorer.runtime.interrupts import InterruptibleCalls

_WORTH_ALL_CORES_SECONDS = 0.002  # winning them takes up to a tenth of that

_loaded: weakref.WeakValueDictionary[tuple[Device, bytes], LoadedModule] = (
    weakref.WeakValueDictionary()
)


def load(vmfb: bytes, device: Device, binary: Binary | None = None) -> LoadedModule:
    """Loads a binary, or returns the module of another program that has the same one."""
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
        self.binary, self.device, self.context = binary, device, context or Context(device)
        self.image = self.context.add(vmfb, binary, label)
        self._is_static = binary is not None and not re.search(r"\?[x,\]]", binary.mlir)
        self.calls = InterruptibleCalls()
        call_log.note_modules(self.context)

    def call(
        self, name: str, inputs: Sequence[Buffer | float], dtypes: Sequence[torch.dtype | None]
    ) -> list[Any]:
        """Takes and returns buffers and numbers. A result with no dtype given has IREE's own."""
        sizes = () if self._is_static else map(_magnitude, inputs)
        invoke = functools.partial(self._invoke, name, inputs, dtypes)
        is_long = self.calls.last_seconds > _WORTH_ALL_CORES_SECONDS
        call = functools.partial(self.calls.call, (name, *sizes), invoke)
        with self.context.lock, openmp.idle_threads_resting() if is_long else nullcontext():
            return call_log.logged(self.context, self.image, name, inputs, call)

    def _invoke(
        self, name: str, inputs: Sequence[Any], dtypes: Sequence[torch.dtype | None]
    ) -> list[Any]:
        try:
            with self.context.busy:
                session = self.context.session()
                arguments = [x.on(self.device) if type(x) is Buffer else x for x in inputs]
                results = self.context.invoke(self.image, name, arguments)
        except (RuntimeError, ValueError, IndexError) as error:
            raise DeviceError(
                f"The program failed on {self.device.name}: {reason_of(error)}"
            ) from None
        return [
            self._result(x, i, dtypes[i] if dtypes else None, session)
            for i, x in enumerate(results)
        ]

    def _result(self, result: Any, index: int, dtype: torch.dtype | None, session: Any) -> Any:
        if isinstance(result, int | float):
            return result
        if isinstance(result, str):
            raise ExplorerError(f"Result {index} is neither a tensor nor a number: {result}.")
        return Buffer.on_device(self.device, result, dtype or dtype_of(result), session)


def _magnitude(input: Buffer | float) -> Any:
    """Is the same for most steps of a growing cache, whose calls take about equally long."""
    return input.numel.bit_length() if isinstance(input, Buffer) else input
