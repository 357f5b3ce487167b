"""A module in upstream MLIR's ExecutionEngine."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from explorer.compiler import signatures
from explorer.compiler.binaries import Binary
from explorer.compiler.upstream_worker import Engine, Slot
from explorer.runtime.buffers import Buffer
from explorer.runtime.devices import Device
from explorer.runtime.modules import LoadedModule


class JitModule(LoadedModule):
    def __init__(self, binary: Binary, device: Device) -> None:
        self.vmfb, self.device, self._binary = binary.vmfb, device, binary

    @functools.cached_property
    def _engine(self) -> Engine:
        return Engine(self.vmfb.decode())

    @functools.cached_property
    def _signatures(self) -> dict[str, signatures.Signature]:
        return signatures.public_functions(self._binary.mlir)

    def call(
        self, name: str, inputs: Sequence[Buffer], dtypes: Sequence[torch.dtype]
    ) -> list[Buffer]:
        arrays = [buffer.to_host().numpy() for buffer in inputs]
        results = slots(self._signatures[name].results, dtypes)
        return [Buffer(torch.from_numpy(x)) for x in self._engine.call(name, arrays, results)]


def slots(results: Sequence[signatures.Type], dtypes: Sequence[Any]) -> list[Slot]:
    return [
        (str(dtype).removeprefix("torch."), None if type.shape is None else len(type.shape))
        for type, dtype in zip(results, dtypes, strict=True)
    ]
