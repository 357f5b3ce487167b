"""Which workgroup, or which thread of one workgroup, touched each element."""

from __future__ import annotations

from dataclasses import dataclass

import numpy

from explorer.language.simulator import stamps
from explorer.language.simulator.arithmetic import Array
from explorer.language.simulator.memory import AccessSite, BufferContents


@dataclass(frozen=True, eq=False)
class Touches:
    """The reads, or the writes, of one tensor. Each array has an entry for each element."""

    tensor: BufferContents
    is_write: bool
    first: Array  # the lowest number of those that touched it; above `last` if none did
    last: Array  # the highest, or -1
    picked: Array  # whether the picked thread did


class TouchObserver:
    """Notes the workgroups, or else the threads, which are then all of one workgroup."""

    def __init__(self, by_thread: bool, picked: int | None) -> None:
        self.by_thread, self.picked = by_thread, picked
        self.touches: dict[tuple[BufferContents, bool], Touches] = {}

    def of(self, tensor: BufferContents, is_write: bool) -> Touches:
        if (key := (tensor, is_write)) not in self.touches:
            starts = stamps.MAX_WORKGROUPS, -1, False
            self.touches[key] = Touches(*key, *(numpy.full(tensor.length, x) for x in starts))
        return self.touches[key]

    def __call__(self, site: AccessSite, addresses: Array, who: Array) -> None:
        if site.storage.is_global or (self.by_thread and site.storage.space == "shared"):
            touches = self.of(site.storage, site.is_write)
            numbers = stamps.thread_of(who) if self.by_thread else stamps.group_of(who)
            numpy.minimum.at(touches.first, addresses, numbers)
            numpy.maximum.at(touches.last, addresses, numbers)
            if self.picked is not None:
                touches.picked[addresses[numbers == self.picked]] = True
