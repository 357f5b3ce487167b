"""One simulated call of a kernel, and all that was found in it."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from numbers import Real
from operator import attrgetter
from typing import Any

import numpy
import torch

from explorer.errors import ExplorerError, SimulationError
from explorer.graph import Frame, leaves, map_leaves
from explorer.language.calls import KernelCall
from explorer.language.simulator import stamps
from explorer.language.simulator.findings import (
    KernelProblem,
    Uncoalesced,
    WorkCounts,
    element_name,
)
from explorer.language.simulator.machine import Machine, launch_of
from explorer.language.simulator.memory import Observer, SimulatedMemory
from explorer.language.simulator.touches import Touches, TouchObserver

MAX_ELEMENTS = 2**25  # of all tensors together


class SimulatedCall:
    def __init__(self, call: KernelCall, args: Sequence[Any], work_limit: float) -> None:
        self.call, self._work_limit = call, work_limit
        self.name, self.launch = call.ir.name, launch_of(call.ir)
        _require_feasible(call, self.launch.groups, work_limit)
        self.args = map_leaves(lambda x: x.clone() if torch.is_tensor(x) else x, tuple(args))
        machine = self._run(range(self.launch.groups))
        memory, self.work = machine.memory, machine.work
        self._results = [
            (x.data, x.dtype, x.shape) for x in memory.storages.values() if x.space == "result"
        ]
        self.problems = list(self._problems(machine))
        writes = [x.writers.latest for x in memory.storages.values() if x.space == "result"]
        self.writing_threads = stamps.count_threads(numpy.concatenate(writes))
        by_line: dict[Frame, WorkCounts] = collections.defaultdict(WorkCounts)
        for stack, counts in machine.counts_by_stack():
            if counts != WorkCounts():
                by_line[stack[0]] += counts
        self.counts_by_frame = {x: by_line[x] for x in sorted(by_line, key=attrgetter("line"))}
        self.counts = sum(by_line.values(), WorkCounts())
        self.counts_by_line = {frame.line: counts for frame, counts in self.counts_by_frame.items()}
        self.counts_by_tensor = {
            x.name: sum((site.counts for site in memory.sites if site.storage is x), WorkCounts())
            for x in memory.storages.values()
            if x.space != "local"
        }
        self.uncoalesced = [
            Uncoalesced(site.stack, site.storage.name, site.is_write, x.stride, x.used / x.moved)
            for site in memory.sites
            if (x := site.coalescing).is_poor
        ]

    @property
    def result(self) -> Any:
        """The kernel's results. If it has a problem they mean nothing, and this raises."""
        if self.problems:
            listed = "\n".join(map(str, self.problems))
            raise SimulationError(f"The kernel {self.name} has no sound result.\n{listed}")
        found = tuple(torch.tensor(x).to(dtype).view(shape) for x, dtype, shape in self._results)
        return found if self.call.is_tuple else found[0]

    def touches(self, group: int | None, thread: int | None) -> list[Touches]:
        """Runs all workgroups or one again, to see who touches what. One can run alone, since
        only by a race could it depend on another."""
        observer = TouchObserver(group is not None, thread)
        groups = range(self.launch.groups) if group is None else range(group, group + 1)
        tensors = list(self._run(groups, observer).memory.storages.values())
        for result in (x for x in tensors if x.space == "result"):
            observer.of(result, is_write=True)
        found = observer.touches.values()
        return sorted(found, key=lambda x: (tensors.index(x.tensor), not x.is_write))

    def _run(self, groups: range, observer: Observer | None = None) -> Machine:
        tensors = [x for x in leaves(self.args) if torch.is_tensor(x)]
        memory = SimulatedMemory(self.call.ir, self.launch, tensors, observer)
        (machine := Machine(self.call.ir, memory, self._work_limit)).run(groups)
        return machine

    def _problems(self, machine: Machine) -> Iterator[KernelProblem]:
        """Leaves out the problems that only follow from another."""
        found = list(machine.memory.problems.values())
        racing = {(x.tensor, y) for x in found if x.other_stack for y in (x.stack, x.other_stack)}
        has_ended = any(x.kind in ("out of bounds", "divergent barrier") for x in found[:1])
        for x in found:
            if x.kind != "uninitialized" or not (has_ended or (x.tensor, x.stack) in racing):
                yield x
        if machine.is_complete:
            yield from self._unwritten(machine.memory)

    def _unwritten(self, memory: SimulatedMemory) -> Iterator[KernelProblem]:
        kernel = self.call.ir
        for n, buffer in enumerate(kernel.buffers_in("result")):
            storage = memory.storages[buffer]
            missed = storage.writers.latest == 0
            if missed.any() and kernel.is_checked:  # results start at zero, which may be right
                expected = self.call(*self.args)
                expected = expected if torch.is_tensor(expected) else expected[n]
                missed &= (expected != 0).flatten().numpy()
            if missed.any():
                element, count = storage.element_at(int(missed.argmax())), numpy.sum(missed)
                message = f"no thread writes {element_name(storage.name, element)}"
                message += f", nor {count - 1:,} more of its {storage.length:,} elements" * int(
                    count > 1
                )
                stores = (x.stack for x in memory.sites if x.storage is storage and x.is_write)
                stack = next(stores, (kernel.frame,))
                yield KernelProblem("unwritten", f"{message}.", stack, (), storage.name, element)


def _require_feasible(call: KernelCall, groups: int, work_limit: Any) -> None:
    if not isinstance(work_limit, Real) or not work_limit > 0:  # type: ignore[operator]
        raise ExplorerError(f"work_limit= must be a positive number, and is {work_limit!r}.")
    elements = sum(x.static_length or 0 for x in call.ir.buffers)
    for count, most, what in (
        (groups, stamps.MAX_WORKGROUPS, "workgroups"),
        (elements, MAX_ELEMENTS, "elements in its tensors"),
    ):
        if count > most:
            raise SimulationError(
                f"A simulation has at most {most:,} {what}, and this call of {call.ir.name} has "
                f"{count:,}. Simulate smaller inputs."
            )
