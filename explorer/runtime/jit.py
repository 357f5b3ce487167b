"""A module in upstream MLIR's ExecutionEngine, which lives in a child process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy
import torch

from explorer.compiler.signatures import Functions
from explorer.compiler.upstream.client import ask
from explorer.graph.types import dtype_label
from explorer.runtime.child_module import Argument, ChildModule, failures_of
from explorer.runtime.devices import Device


class JitModule(ChildModule):
    def __init__(
        self, code: bytes, device: Device, functions: Functions, alone: bool = False
    ) -> None:
        """Code that may corrupt memory runs `alone`."""
        super().__init__(code, device, functions)
        self._alone = alone

    def _run(self, name: str, arguments: Sequence[Argument]) -> list[torch.Tensor]:
        found, self.printed = self._ask("call", name, arguments)
        return [torch.from_numpy(x) for x in found if isinstance(x, numpy.ndarray)]

    def seconds(self, name: str, arguments: Sequence[Argument]) -> float:
        with failures_of(self.device):
            return self._ask("seconds", name, arguments)

    def _ask(self, request: str, name: str, arguments: Sequence[Argument]) -> Any:
        parameters, results = self.functions[name]
        arrays = [
            x.numpy() if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=t.dtype).numpy()[()]
            for x, t in zip(arguments, parameters, strict=True)
        ]
        ranks = (None if type.shape is None else len(type.shape) for type in results)
        slots = [(x.dtype and dtype_label(x.dtype), n) for x, n in zip(results, ranks, strict=True)]
        return ask(request, self.vmfb.decode(), name, arrays, slots, alone=self._alone)
