"""A kernel's memory, with the checks and the counts of each access."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from explorer.errors import ExplorerError
from explorer.language import ir
from explorer.language.frontend.functions import widened
from explorer.language.ir import KernelBuffer, KernelIr
from explorer.language.simulator import stamps
from explorer.language.simulator.arithmetic import Array, narrowed
from explorer.language.simulator.coalescing import Coalescing
from explorer.language.simulator.findings import (
    KernelProblem,
    LaunchShape,
    Stack,
    WorkCounts,
    element_name,
)
from explorer.language.simulator.stamps import Accessors

_NEVER_WRITTEN = -1  # in the place of an origin


class BufferContents:
    """The elements of a buffer, widened. Shared and local memory have a copy for each owner."""

    def __init__(self, buffer: KernelBuffer, name: str, shape: tuple[int, ...]) -> None:
        self.name, self.shape, self.length = name, shape, math.prod(shape)
        self.space, self.dtype = buffer.space, buffer.dtype
        self.is_global = buffer.space in ("input", "result")
        self.origins: Array | None = None  # of the garbage in each element

    def fill(self, tensor: torch.Tensor) -> None:
        self.data = tensor.to("cpu", widened(self.dtype), copy=True).contiguous().numpy().ravel()

    def allocate(self, copies: int, launch: LaunchShape, is_zeroed: bool) -> None:
        length = copies * self.length
        self.data = numpy.zeros(length, ir.NUMPY_DTYPES[widened(self.dtype)])
        self.origins = None if is_zeroed else numpy.full(length, _NEVER_WRITTEN)
        rivals = self.is_global and launch.groups > 1, self.space != "local" and launch.threads > 1
        self.readers, self.writers = Accessors(length, *rivals), Accessors(length, *rivals)

    def element_at(self, address: int) -> tuple[int, ...]:
        return tuple(map(int, numpy.unravel_index(address % self.length, self.shape)))


@dataclass(eq=False)
class AccessSite:
    """The reads, or the writes, of one tensor on one line."""

    number: int
    stack: Stack
    storage: BufferContents
    is_write: bool
    elements: int = 0
    coalescing: Coalescing = field(default_factory=Coalescing)

    @property
    def verb(self) -> str:
        return "writes" if self.is_write else "reads"

    @property
    def counts(self) -> WorkCounts:
        if self.storage.space == "local":
            return WorkCounts()
        space, size = "global" if self.storage.is_global else "shared", self.storage.dtype.itemsize
        return WorkCounts(
            **{f"{space}_{self.verb}": self.elements, f"{space}_bytes": self.elements * size}
        )


Observer = Callable[[AccessSite, Array, Array], None]  # is given each access's addresses and stamps


class SimulatedMemory:
    def __init__(
        self, kernel: KernelIr, launch: LaunchShape, inputs: Sequence[torch.Tensor],
        observer: Observer | None = None,
    ) -> None:  # fmt: skip
        self.launch, self.observer = launch, observer
        self.problems: dict[Hashable, KernelProblem] = {}
        self.sites: list[AccessSite] = []
        self._sites: dict[Hashable, AccessSite] = {}
        self.storages: dict[KernelBuffer, BufferContents] = {}
        names, seen = [x.name for x in kernel.buffers], collections.Counter[str]()
        for buffer in kernel.buffers:
            name = buffer.name + f"[{seen[buffer.name]}]" * (names.count(buffer.name) > 1)
            seen[buffer.name] += 1
            self.storages[buffer] = BufferContents(
                buffer, name, tuple(x.bounds[0] for x in buffer.shape)
            )
        for buffer, tensor in zip(kernel.buffers_in("input"), inputs, strict=True):
            self.storages[buffer].fill(tensor)
        for buffer in kernel.buffers_in("result"):
            self.storages[buffer].allocate(1, launch, is_zeroed=kernel.is_checked)

    def start_batch(self, groups: int) -> None:
        """Gives new shared and local memory to this many workgroups."""
        threads = numpy.arange(groups * self.launch.threads)
        self._owners = {"shared": threads // self.launch.threads, "local": threads}
        for storage in self.storages.values():
            if not storage.is_global:
                storage.allocate(int(self._owners[storage.space][-1]) + 1, self.launch, False)

    def site(self, stack: Stack, buffer: KernelBuffer, is_write: bool) -> AccessSite:
        if (key := (stack, buffer, is_write)) not in self._sites:
            if (number := len(self.sites) + 1) >> stamps.SITE_BITS:
                raise ExplorerError(f"At most {number - 1:,} accessing lines are simulated.")
            self.sites.append(AccessSite(number, stack, self.storages[buffer], is_write))
            self._sites[key] = self.sites[-1]
        return self._sites[key]

    def outside(self, site: AccessSite, addresses: Array, mask: Array, who: Array) -> Array | None:
        """Reports the addresses that are not in the buffer, and returns which threads have one."""
        storage = site.storage
        if addresses.min() >= 0 and addresses.max() < storage.length:
            return None
        bad = ((addresses < 0) | (addresses >= storage.length)) & mask
        addresses, bad, _ = (
            x.reshape(-1, len(who)) for x in numpy.broadcast_arrays(addresses, bad, who)
        )
        if not (failed := bad.any(0)).any():
            return None
        threads, named = self.launch.first_group_of(who[failed])
        first = addresses.T[bad.T][0]
        message = (
            f"offset {first:,} is outside {storage.name}, which has {storage.length:,} elements, "
            f"in a {site.verb[:-1]} by {named}."
        )
        problem = KernelProblem("out of bounds", message, site.stack, threads, storage.name)
        self.problems.setdefault(("outside", site), problem)
        return failed

    def read(
        self, site: AccessSite, addresses: Array, mask: Array, who: Array
    ) -> tuple[Array, Array | None]:
        """Returns the elements, and the origins of any garbage. Both hold only under the mask."""
        storage, addresses = site.storage, self._in_own_copy(site, addresses)
        site.elements += _count(addresses, mask, who)
        if not storage.length:
            return numpy.zeros(addresses.shape, storage.data.dtype), None
        values = storage.data.take(addresses, mode="clip")
        can_race = storage.space != "input" and storage.readers.rivals
        if can_race or self.observer:
            taken, own = _selected(mask, addresses, who | site.number)
            if self.observer:
                self.observer(site, taken % storage.length, own)
            if can_race:
                self._report_races(site, storage.writers, taken, own)
                storage.readers.add(taken, own)
        if storage.origins is None:
            return values, None
        if not (origins := storage.origins.take(addresses, mode="clip") * mask).any():
            return values, None
        this_read = stamps.with_epoch(who | site.number, addresses % storage.length)
        return values, numpy.where(origins == _NEVER_WRITTEN, this_read, origins)

    def write(
        self, site: AccessSite, addresses: Array, mask: Array, who: Array, values: Array,
        origins: Array | None,
    ) -> None:  # fmt: skip
        storage, addresses = site.storage, self._in_own_copy(site, addresses)
        parts = addresses, who | site.number, narrowed(values, storage.dtype)
        taken, own, values, *garbage = _selected(mask, *parts, *[origins] * (origins is not None))
        site.elements += len(taken)
        if self.observer and len(taken):
            self.observer(site, taken % storage.length, own)
        if garbage and storage.is_global:
            self.report_garbage(garbage.pop(), site.stack, f"is written to {storage.name}")
        if storage.origins is not None:
            storage.origins[taken] = garbage[0] if garbage else 0
        old, storage.data[taken] = storage.data[taken], values
        # Two threads may write the same value, as overlapping tiles do.
        differs = _bits(old) != _bits(values)
        self._report_races(site, storage.writers, taken[differs], own[differs])
        storage.writers.add(taken, own)
        self._report_races(site, storage.readers, taken, own)
        if (lost := _bits(storage.data[taken]) != _bits(values)).any():
            self._report_races(site, storage.writers, taken[lost], own[lost])

    def _in_own_copy(self, site: AccessSite, addresses: Array) -> Array:
        storage = site.storage
        if storage.is_global:
            return addresses
        return addresses + self._owners[storage.space] * storage.length

    def _report_races(
        self, site: AccessSite, others: Accessors, addresses: Array, own: Array
    ) -> None:
        for found, earlier in others.unordered(addresses, own):
            _, firsts = numpy.unique(stamps.site_of(earlier[found]), return_index=True)
            for n in numpy.flatnonzero(found)[firsts]:
                self._report_race(site, addresses[n], earlier[n], own[n])

    def _report_race(self, site: AccessSite, address: int, earlier: int, later: int) -> None:
        other, element = self.sites[stamps.site_of(earlier) - 1], site.storage.element_at(address)
        first, second = threads = self.launch.thread_of(earlier), self.launch.thread_of(later)
        kind: Any = "race"
        if first.workgroup != second.workgroup:
            advice = "Workgroups run in any order, and no barrier joins them."
        elif other.stack == site.stack and _has_other_writer(site, address, later):
            advice = "Give each thread an element of its own."
        elif other.stack == site.stack:
            kind = "missing barrier"
            advice = "Read into a variable, and put kl.barrier() between the read and the write."
        else:
            kind, advice = "missing barrier", "No kl.barrier() comes between the two."
        message = (
            f"{first} {other.verb} {element_name(site.storage.name, element)} on line "
            f"{other.stack[-1].line}, and {second} {site.verb} it on line {site.stack[-1].line}. "
            + advice
        )
        key = "race", site.storage, frozenset((other.stack, site.stack))
        problem = KernelProblem(
            kind, message, site.stack, threads, site.storage.name, element, other.stack
        )
        self.problems.setdefault(key, problem)

    def report_garbage(self, origins: Array, stack: Stack, use: str) -> None:
        """Reports the reads of uninitialized memory that a result, a branch or an index needs."""
        origins = origins[origins != 0]
        for number in numpy.unique(stamps.site_of(origins)):
            site, own = self.sites[number - 1], origins[stamps.site_of(origins) == number]
            if ("garbage", site) in self.problems:
                continue
            threads, named = self.launch.first_group_of(own)
            first = own[stamps.with_epoch(own, 0).argmin()]
            name, element = site.storage.name, site.storage.element_at(stamps.epoch_of(first))
            message = (
                f"nothing has written {element_name(name, element)} when it is read on line "
                f"{site.stack[-1].line}. Such reads are made by {named}, and what they give {use} "
                f"on line {stack[-1].line}."
            )
            problem = KernelProblem("uninitialized", message, site.stack, threads, name, element)
            self.problems["garbage", site] = problem


def _has_other_writer(site: AccessSite, address: int, stamp: int) -> bool:
    unordered = site.storage.writers.unordered(numpy.array([address]), numpy.array([stamp]))
    return site.is_write and any(unordered)


def _selected(mask: Array, *arrays: Any) -> list[Array]:
    """Returns the arrays' elements under the mask, each as a flat array."""
    is_whole = mask.all()
    mask, *spread = numpy.broadcast_arrays(mask, *arrays)
    return [x.ravel() if is_whole else x[mask] for x in spread]


def _count(addresses: Array, mask: Array, who: Array) -> int:
    return int(numpy.count_nonzero(mask)) * (
        addresses.size // addresses.shape[-1] * len(who) // mask.size
    )


def _bits(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")
