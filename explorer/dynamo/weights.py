"""A model's own weights as buffers: always as they are now, and copied only where they must be."""

from __future__ import annotations

import functools
import weakref
from pathlib import Path
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from explorer.errors import ExplorerError
from explorer.recording import host, torch_private
from explorer.recording.tracing.tracer import has_same_bits, real_values
from explorer.runtime.buffers import SHARED_ALIGNMENT, Buffer
from explorer.runtime.devices import Device

_MAPPINGS = Path("/proc/self/maps")


class LiveWeight(Buffer):
    """For a computation to show. It does not keep the model alive."""

    __slots__ = ("_weight",)

    def __init__(self, weight: torch.Tensor) -> None:
        self.dtype, self._weight = weight.dtype, weakref.ref(weight)

    def to_host(self) -> torch.Tensor:
        if (weight := self._weight()) is None:
            raise ExplorerError("The model that this graph ran for is gone, with its weights.")
        return host.packed(weight.detach())

    def settled(self) -> Buffer:
        return Buffer(real_values(self.to_host()))


def buffer_for(weight: torch.Tensor, device: Device) -> Buffer:
    """A device with memory of its own keeps a copy. Only the bits can tell whether that is still
    right, since a write through `.data` or NumPy leaves no mark."""
    values = host.packed(weight.detach())
    if device.shares_memory:
        return Buffer(values)
    copies = _copies(device)
    if weight not in copies or not has_same_bits(copies[weight].to_host(), values):
        copies[weight] = Buffer(real_values(values))
    return copies[weight]


@functools.cache
def _copies(device: Device) -> Any:
    return WeakTensorKeyDictionary()


def align(weights: list[torch.Tensor]) -> None:
    """Weights that are mapped from a checkpoint lie where the CPU's kernels cannot read them, and
    would be copied for each call. They are moved, once, with all their views."""
    storages = [x.untyped_storage() for x in weights if x.is_cpu]
    misplaced = {x.data_ptr(): x for x in storages if x.data_ptr() % SHARED_ALIGNMENT}
    rows = (
        map(str.split, _MAPPINGS.read_text().splitlines())
        if misplaced and _MAPPINGS.exists()
        else ()
    )
    private_files = [
        range(*(int(end, 16) for end in span.split("-")))
        for span, access, _, _, inode, *_ in rows
        if access.endswith("p") and inode != "0"
    ]
    for address, storage in misplaced.items():
        if any(address in span for span in private_files):
            torch_private.take_memory(storage, storage.clone())
