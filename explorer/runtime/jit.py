"""A module in upstream MLIR's ExecutionEngine, which lives in a child process."""

from __future__ import annotations

from collections.abc import Sequence

import numpy
import torch

from explorer.compiler.signatures import Signature
from explorer.compiler.upstream.client import ask
from explorer.graph.types import dtype_label
from explorer.runtime.child_module import Argument, ChildModule


class JitModule(ChildModule):
    def _run(self, name: str, arguments: Sequence[Argument]) -> list[torch.Tensor]:
        return call_in_engine(self.vmfb, name, self.functions[name], arguments)


def call_in_engine(
    code: bytes, name: str, signature: Signature, arguments: Sequence[Argument], alone: bool = False
) -> list[torch.Tensor]:
    arrays = [
        x.numpy() if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=type.dtype).numpy()[()]
        for x, type in zip(arguments, signature.parameters, strict=True)
    ]
    slots = [
        (type.dtype and dtype_label(type.dtype), None if type.shape is None else len(type.shape))
        for type in signature.results
    ]
    results = ask("call", code.decode(), name, arrays, slots, alone=alone)
    return [torch.from_numpy(x) for x in results if isinstance(x, numpy.ndarray)]
