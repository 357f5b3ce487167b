"""Calls compiled code in a child process, where a crash or a hang is only an error."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from explorer.compiler import process
from explorer.compiler.compilation import Binary
from explorer.compiler.signatures import Functions, public_functions
from explorer.compiler.toolchain import START
from explorer.errors import DeviceError
from explorer.processes import Worker, WorkerPool
from explorer.runtime.buffers import Buffer
from explorer.runtime.devices import Device
from explorer.settings import limit

Argument = torch.Tensor | int | float

_sandboxes = WorkerPool(size=4)


class ChildModule(abc.ABC):
    def __init__(
        self,
        binary: Binary,
        device: Device,
        functions: Functions | None = None,
        sandbox: Hashable = None,
    ) -> None:
        """Hand-written code may corrupt memory, so it shares its process only with the modules
        that name the same `sandbox`."""
        source = binary.compilation.module(START)
        self.binary, self.device, self._sandbox = binary, device, sandbox
        self.functions = functions or public_functions(source)
        self.printed = ""  # by the latest call
        self._has_state = sandbox is not None and source.contents.has_mutable_globals

    def call(self, name: str, inputs: Sequence[Any], dtypes: Sequence[Any] = ()) -> list[Buffer]:
        results = self.invoke(name, [x.to_host() if isinstance(x, Buffer) else x for x in inputs])
        wanted = dtypes or [result.dtype for result in results]  # MLIR's integers have no sign
        return [Buffer(result.view(dtype)) for result, dtype in zip(results, wanted, strict=False)]

    @abc.abstractmethod
    def invoke(self, name: str, arguments: Sequence[Argument]) -> list[torch.Tensor]:
        """Returns the results. A function on memrefs that has none gives its memrefs instead."""

    @abc.abstractmethod
    def seconds(self, name: str, arguments: Sequence[Argument]) -> float:
        """Returns the time of a warm call, as measured inside the child."""

    @abc.abstractmethod
    def _start_worker(self) -> Worker: ...

    @contextlib.contextmanager
    def _in_sandbox(self) -> Iterator[tuple[Any, float]]:
        """Gives the sandbox's worker, and the time limit of a call.

        The worker is ended after a failure, which may have left it damaged, and after code with
        mutable globals, so that each call starts from their initial values.
        """
        pooled = _sandboxes.lend((self.device, self._sandbox), self._start_worker)
        with as_device_errors(self.device) as seconds, pooled as worker:
            is_reusable = False
            try:
                yield worker, seconds
                is_reusable = not self._has_state
            finally:
                if not is_reusable:
                    worker.close()


@contextlib.contextmanager
def as_device_errors(device: Device) -> Iterator[float]:
    """Gives the seconds that a child may take, and reports its failures as the program's."""
    try:
        with process.time_limit() as seconds:
            yield seconds
    except process.TimedOut:
        raise DeviceError(
            f"The program was stopped after {limit('EXPLORER_COMPILE_SECONDS'):g} s on "
            f"{device.name}. Look for a loop that never ends, or raise EXPLORER_COMPILE_SECONDS."
        ) from None
    except (process.Failed, RuntimeError) as failure:
        crash = getattr(failure, "crash", "")
        what = f"crashed ({crash})." if crash else f"failed: {str(failure)[-600:]}"
        raise DeviceError(f"The program, run on {device.name} in a child process, {what}") from None
