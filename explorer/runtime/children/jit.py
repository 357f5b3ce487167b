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
from explorer.compiler.upstream import client
from explorer.graph.types import dtype_label
from explorer.runtime.children.module import Argument, ChildModule, as_device_errors


class JitModule(ChildModule):
    """A JIT-compiled module. With no sandbox, it runs in the process that compiled it."""

    def invoke(self, name: str, arguments: Sequence[Argument]) -> list[torch.Tensor]:
        results, self.printed = self._ask("call", name, arguments)
        return [torch.from_numpy(x) for x in results if isinstance(x, numpy.ndarray)]

    def seconds(self, name: str, arguments: Sequence[Argument]) -> float:
        return self._ask("seconds", name, arguments)[0]

    def nest_seconds(self, name: str, arguments: Sequence[Argument]) -> dict[int, float]:
        """Returns the time of each outermost loop nest, by its number. There are none to time if
        a stage after bufferization was edited."""
        own = self.binary.compilation
        toolchain, phase = own.toolchain, own.toolchain.buffer_phase
        if toolchain.phases.index(own.job.first) > toolchain.phases.index(phase):
            return {}
        module = MlirModule(with_ticks(own.listing(phase)), toolchain.tools)
        timed = Compilation(replace(own.job, module=module, first=phase)).binary()
        return self._ask("seconds", name, arguments, timed)[1]

    def _start_worker(self) -> client.UpstreamWorker:
        return client.UpstreamWorker()

    def _ask(
        self, request: str, name: str, arguments: Sequence[Argument], binary: Binary | None = None
    ) -> Any:
        parameters, results = self.functions[name]
        arrays = [
            x.numpy() if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=t.dtype).numpy()[()]
            for x, t in zip(arguments, parameters, strict=True)
        ]
        ranks = (None if type.shape is None else len(type.shape) for type in results)
        slots = [(x.dtype and dtype_label(x.dtype), n) for x, n in zip(results, ranks, strict=True)]
        message = request, (binary or self.binary).code.decode(), name, arrays, slots
        if self._sandbox is None:
            with as_device_errors(self.device):
                return client.ask(*message)
        with self._in_sandbox() as (worker, seconds):
            return worker.call(*message, timeout=seconds)
