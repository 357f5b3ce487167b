"""A module in upstream MLIR's ExecutionEngine, which lives in a child process."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy
import torch

from explorer.compiler.compilation import Binary, Compilation
from explorer.compiler.loop_nests import with_ticks
from explorer.compiler.mlir_tools import MlirModule
from explorer.compiler.signatures import Functions
from explorer.compiler.upstream.client import ask
from explorer.graph.types import dtype_label
from explorer.runtime.child_module import Argument, ChildModule, failures_of
from explorer.runtime.devices import Device


class JitModule(ChildModule):
    def __init__(
        self, binary: Binary, device: Device, functions: Functions, alone: bool = False
    ) -> None:
        """Code that may corrupt memory runs `alone`."""
        super().__init__(binary.vmfb, device, functions)
        self._compilation, self._alone = binary.compilation, alone

    def _run(self, name: str, arguments: Sequence[Argument]) -> list[torch.Tensor]:
        found, self.printed = self._ask("call", name, arguments)
        return [torch.from_numpy(x) for x in found if isinstance(x, numpy.ndarray)]

    def seconds(self, name: str, arguments: Sequence[Argument]) -> float:
        with failures_of(self.device):
            return self._ask("seconds", name, arguments)[0]

    def nest_seconds(self, name: str, arguments: Sequence[Argument]) -> dict[int, float]:
        """Of each outermost nest of loops, by its number. None is known after a later edit."""
        own, toolchain = self._compilation, self._compilation.toolchain
        phase = toolchain.buffer_phase
        if toolchain.phases.index(own.job.first) > toolchain.phases.index(phase):
            return {}
        module = MlirModule(with_ticks(own.listing(phase)), toolchain.tools)
        binary = Compilation(replace(own.job, module=module, first=phase)).binary()
        timed = JitModule(binary, self.device, self.functions, self._alone)
        with failures_of(self.device):
            return timed._ask("seconds", name, arguments)[1]

    def _ask(self, request: str, name: str, arguments: Sequence[Argument]) -> Any:
        parameters, results = self.functions[name]
        arrays = [
            x.numpy() if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=t.dtype).numpy()[()]
            for x, t in zip(arguments, parameters, strict=True)
        ]
        ranks = (None if type.shape is None else len(type.shape) for type in results)
        slots = [(x.dtype and dtype_label(x.dtype), n) for x, n in zip(results, ranks, strict=True)]
        return ask(request, self.vmfb.decode(), name, arrays, slots, alone=self._alone)
