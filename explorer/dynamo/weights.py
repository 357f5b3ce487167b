"""A model's own weights as buffers: always as they are now, and copied only where they must be."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from explorer.errors import ExplorerError
from explorer.graph import TensorType
from explorer.recording import host
from explorer.recording.tracing.tracer import has_same_bits, real_values
from explorer.runtime.buffers import SHARED_ALIGNMENT, Buffer
from explorer.runtime.devices import Device
from explorer.target import Target


class LiveWeight(Buffer):
    """A weak reference to a model's weight, for a computation to show."""

    __slots__ = ("_weight",)

    def __init__(self, weight: torch.Tensor) -> None:
        self.dtype, self._weight = weight.dtype, weakref.ref(weight)

    def to_host(self) -> torch.Tensor:
        if (weight := self._weight()) is None:
            raise ExplorerError("The model that this graph ran for is gone, with its weights.")
        return host.as_contiguous(weight.detach())

    def settled(self) -> Buffer:
        return Buffer(real_values(self.to_host()))


def target_for(weights: Iterable[torch.Tensor], target: Target) -> tuple[Target, int]:
    """Returns the target for code that reads these weights in place, and the alignment that
    it assumes. A weight that is mapped from a checkpoint is seldom aligned as usual. It is never
    moved, since NumPy or the mapping's owner may be using its memory."""
    if target.unaligned and any(x.data_ptr() % SHARED_ALIGNMENT for x in weights):
        return replace(target, module_attributes=target.unaligned), 1
    return target, SHARED_ALIGNMENT


class SharedWeights:
    """Keeps the buffers that share a weight's memory, as making them anew is most of a small
    model's call. Each goes with its weight, and is replaced if the weight has moved."""

    def __init__(self, device: Device, alignment: int) -> None:
        self._device, self._alignment = device, alignment
        self._kept: dict[int, tuple[weakref.ref[torch.Tensor], object, Buffer]] = {}

    def buffer(self, index: int, weight: torch.Tensor) -> Buffer:
        kept, place = self._kept.get(index), (weight.data_ptr(), weight.shape)
        if kept and kept[0]() is weight and kept[1] == place and weight.is_contiguous():
            return kept[2]
        self._kept.pop(index, None)
        buffer = buffer_for(weight, self._device, self._alignment)
        if buffer.is_shared_by(self._device) and buffer.to_host().data_ptr() == weight.data_ptr():
            forget = functools.partial(self._kept.pop, index)
            self._kept[index] = weakref.ref(weight, forget), place, buffer
        return buffer


def buffer_for(weight: torch.Tensor, device: Device, alignment: int) -> Buffer:
    """Returns the weight's own memory if code that assumes this `alignment` can read it there, or
    else a copy that is kept. Only the bits can tell whether a copy is still right, since a write
    through `.data` or NumPy leaves no mark."""
    values = host.as_contiguous(weight.detach())
    if device.shares_memory and values.data_ptr() % alignment == 0:
        return Buffer(values, alignment)
    copies = _copies(device)
    kept = copies[weight].to_host() if weight in copies else None
    if kept is not None and device.shares_memory and TensorType.of(kept) == TensorType.of(values):
        kept.data.copy_(values)  # which takes half as long as comparing
        return Buffer(kept)
    if kept is None or not has_same_bits(kept, values):
        copies[weight] = Buffer(real_values(values))
    return copies[weight]


@functools.cache
def _copies(device: Device) -> Any:
    return WeakTensorKeyDictionary()
