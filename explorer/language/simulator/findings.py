"""What a simulation finds: problems, counts, and the accesses that are not coalesced."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy

from explorer.graph import Frame
from explorer.language.frontend.specialization import traceback_of
from explorer.language.simulator import stamps
from explorer.language.simulator.arithmetic import Array

Kind = Literal[
    "out of bounds", "invalid value", "race", "missing barrier", "divergent barrier",
    "uninitialized", "unwritten", "limit",
]  # fmt: skip
Stack = tuple[Frame, ...]
_MOST_RANGES = 4


class Thread(NamedTuple):
    """A thread. Each id is an int, or a tuple if the grid or the workgroup has several axes."""

    workgroup: Any
    thread: Any

    def __str__(self) -> str:
        return f"thread {self.thread} of workgroup {self.workgroup}"


@dataclass(frozen=True)
class KernelProblem:
    """A mistake in a kernel, at the first place where it showed."""

    kind: Kind
    message: str
    stack: Stack  # the kernel's line first, then those of its helper functions
    threads: tuple[Thread, ...] = ()
    tensor: str = ""
    element: tuple[int, ...] | None = None
    other_stack: Stack = ()  # of the earlier access in a race

    @property
    def line(self) -> int:
        return self.stack[-1].line

    @property
    def lines(self) -> tuple[int, ...]:
        return tuple(sorted({x[-1].line for x in (self.stack, self.other_stack) if x}))

    def __str__(self) -> str:
        lines = traceback_of((*self.other_stack, *self.stack))
        return f"{self.kind.capitalize()}: {self.message}\n{lines}"


@dataclass
class WorkCounts:
    """The work of all threads. An element counts each time that a thread reads or writes it."""

    global_reads: int = 0
    global_writes: int = 0
    shared_reads: int = 0
    shared_writes: int = 0
    global_bytes: int = 0
    shared_bytes: int = 0
    flops: int = 0
    barriers: int = 0  # one each time that a workgroup passes one

    def __add__(self, other: WorkCounts) -> WorkCounts:
        return WorkCounts(**{name: n + getattr(other, name) for name, n in vars(self).items()})


@dataclass(frozen=True)
class Uncoalesced:
    """A read or a write at which neighbouring threads are far apart in global memory."""

    stack: Stack = field(repr=False)
    tensor: str
    is_write: bool
    stride: int  # the typical distance between two neighbours, in elements
    efficiency: float  # the share of the bytes moved that the threads asked for

    @property
    def line(self) -> int:
        return self.stack[-1].line

    def __str__(self) -> str:
        return (
            f"Not coalesced: neighbouring threads {'write' if self.is_write else 'read'} elements "
            f"of {self.tensor} that are {self.stride:,} apart, and use {self.efficiency:.0%} of "
            f"the bytes moved.\n{traceback_of(self.stack)}"
        )


@dataclass(frozen=True)
class LaunchShape:
    """The workgroups and their threads. Each is numbered with axis 0 changing fastest."""

    grid: tuple[int, ...]
    workgroup: tuple[int, ...]

    @property
    def groups(self) -> int:
        return math.prod(self.grid)

    @property
    def threads(self) -> int:
        return math.prod(self.workgroup)

    def thread_of(self, stamp: Any) -> Thread:
        group, thread = stamps.group_of(int(stamp)), stamps.thread_of(int(stamp))
        return Thread(id_of(group, self.grid), id_of(thread, self.workgroup))

    def numbers_of(self, thread: Thread) -> tuple[int, ...]:
        """Returns the number of a thread's workgroup, and its own number in that."""
        pairs = zip(thread, (self.grid, self.workgroup), strict=True)
        return tuple(
            int(numpy.ravel_multi_index(numpy.atleast_1d(ids), used_axes(counts), order="F"))
            for ids, counts in pairs
        )

    def first_group_of(self, found: Array) -> tuple[tuple[Thread, ...], str]:
        """Returns the stamps' threads in the first of their workgroups, and words for them."""
        found = numpy.unique(stamps.with_epoch(found, 0) >> stamps.SITE_BITS) << stamps.SITE_BITS
        own = found[stamps.group_of(found) == stamps.group_of(found[0])]
        threads = tuple(map(self.thread_of, own))
        return threads, f"{self.listed(stamps.thread_of(own))} of workgroup {threads[0].workgroup}"

    def listed(self, numbers: Array) -> str:
        """Names threads of one workgroup, as in "threads 0 to 3, 8"."""
        runs = numpy.split(numbers, numpy.flatnonzero(numpy.diff(numbers) != 1) + 1)
        words = [
            " to ".join(str(id_of(n, self.workgroup)) for n in dict.fromkeys((run[0], run[-1])))
            for run in runs[:_MOST_RANGES]
        ]
        rest = sum(map(len, runs[_MOST_RANGES:]))
        return f"thread{'s' * (len(numbers) > 1)} {', '.join(words)}" + f" and {rest} more" * (
            rest > 0
        )


def used_axes(counts: Sequence[int]) -> tuple[int, ...]:
    """Drops the last axes while they have a size of 1."""
    return used_axes(counts[:-1]) if len(counts) > 1 and counts[-1] == 1 else tuple(counts)


def id_of(number: int, counts: Sequence[int]) -> Any:
    ids = tuple(map(int, numpy.unravel_index(number, used_axes(counts), order="F")))
    return ids if len(ids) > 1 else ids[0]


def element_name(tensor: str, element: Sequence[int]) -> str:
    return f"{tensor}[{', '.join(map(str, element)) or '()'}]"
