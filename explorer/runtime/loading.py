"""Loads a binary in the way that its device needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch

from explorer.compiler import signatures
from explorer.compiler.binaries import Binary
from explorer.compiler.upstream import pipeline as upstream
from explorer.runtime import modules
from explorer.runtime.buffers import Buffer
from explorer.runtime.devices import Device
from explorer.runtime.jit import JitModule
from explorer.runtime.modules import LoadedModule


class Runnable(Protocol):
    """A binary that can be called, in this process or in a child."""

    def call(
        self, name: str, inputs: Sequence[Buffer], dtypes: Sequence[torch.dtype]
    ) -> list[Buffer]: ...


def load(binary: Binary, device: Device, fresh: bool = False) -> Runnable:
    """A `fresh` module is shared with no other program, so its first call is a true first."""
    if upstream.is_chosen(binary.flags):
        return JitModule(binary.vmfb, device, signatures.public_functions(binary.mlir))
    return (LoadedModule if fresh else modules.load)(binary.vmfb, device, binary)
