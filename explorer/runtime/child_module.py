"""What modules that run in a child process have in common."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from explorer.compiler import process
from explorer.compiler.signatures import Functions
from explorer.errors import DeviceError
from explorer.runtime.buffers import Buffer
from explorer.runtime.devices import Device
from explorer.settings import limit

Argument = torch.Tensor | int | float


class ChildModule:
    def __init__(self, code: bytes, device: Device, functions: Functions) -> None:
        self.vmfb, self.device, self.functions = code, device, functions
        self.printed = ""  # by the latest call

    def seconds(self, name: str, arguments: Sequence[Argument]) -> float:
        """Of a warm call, without the start of the process."""
        raise NotImplementedError

    def call(self, name: str, inputs: Sequence[Any], dtypes: Sequence[Any] = ()) -> list[Buffer]:
        results = self.invoke(name, [x.to_host() if isinstance(x, Buffer) else x for x in inputs])
        wanted = dtypes or [result.dtype for result in results]  # MLIR's integers have no sign
        return [Buffer(result.view(dtype)) for result, dtype in zip(results, wanted, strict=False)]

    def invoke(self, name: str, arguments: Sequence[Argument]) -> list[torch.Tensor]:
        """A function on memrefs that returns nothing gives its memrefs as it left them."""
        with failures_of(self.device):
            return self._run(name, arguments)

    def _run(self, name: str, arguments: Sequence[Argument]) -> list[torch.Tensor]:
        raise NotImplementedError


@contextlib.contextmanager
def failures_of(device: Device) -> Iterator[None]:
    try:
        yield
    except process.TimedOut:
        raise DeviceError(
            f"The program was stopped after {limit('EXPLORER_COMPILE_SECONDS'):g} s on "
            f"{device.name}. Look for a loop that never ends, or raise EXPLORER_COMPILE_SECONDS."
        ) from None
    except process.Failed as failure:
        what = f"crashed ({failure.crash})." if failure.crash else f"failed: {str(failure)[-600:]}"
        raise DeviceError(f"The program, run on {device.name} in a child process, {what}") from None
