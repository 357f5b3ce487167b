"""Who accessed an element, and when: one int for each, so that races are found by array ops.

From the top, a stamp has the workgroup, the number of barriers that it has passed, the thread, and
the site. Sites count from 1, so that 0 stands for no access.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy

from explorer.language.simulator.arithmetic import Array

SITE_BITS, _THREAD_BITS, _EPOCH_BITS = 12, 10, 20
_EPOCH, _GROUP = SITE_BITS + _THREAD_BITS, SITE_BITS + _THREAD_BITS + _EPOCH_BITS
MAX_WORKGROUPS = 1 << 63 - _GROUP


def stamp(group: Any, epoch: Any, thread: Any) -> Any:
    return with_epoch(group << _GROUP | thread << SITE_BITS, epoch)


def with_epoch(stamps: Any, epoch: Any) -> Any:
    field = (1 << _EPOCH_BITS) - 1 << _EPOCH
    return stamps & ~field | epoch << _EPOCH & field


def group_of(stamps: Any) -> Any:
    return stamps >> _GROUP


def epoch_of(stamps: Any) -> Any:
    return stamps >> _EPOCH & (1 << _EPOCH_BITS) - 1


def thread_of(stamps: Any) -> Any:
    return stamps >> SITE_BITS & (1 << _THREAD_BITS) - 1


def site_of(stamps: Any) -> Any:
    return stamps & (1 << SITE_BITS) - 1


def count_threads(stamps: Array) -> int:
    return len(numpy.unique(with_epoch(stamps[stamps != 0], 0) >> SITE_BITS))


def _in_other_groups(a: Array, b: Array) -> Array:
    return a ^ b >= 1 << _GROUP


def _between_the_same_barriers(a: Array, b: Array) -> Array:
    """Returns where the stamps are of two threads of a workgroup, with no barrier in between."""
    difference = a ^ b
    return (difference >= 1 << SITE_BITS) & (difference < 1 << _EPOCH)


class Accessors:
    """Enough of each element's readers, or writers, to find one that any later access races with.

    It has the latest, one of another workgroup, and one of another thread since the last barrier.
    """

    def __init__(self, length: int, has_groups: bool, has_threads: bool) -> None:
        self.latest = numpy.zeros(length, "i8")
        tests = [_in_other_groups] * has_groups + [_between_the_same_barriers] * has_threads
        self.rivals = {test: numpy.zeros(length, "i8") for test in tests}
        self.is_empty = True

    def add(self, addresses: Array, stamps: Array) -> None:
        earlier, self.is_empty = self.latest[addresses], False
        self.latest[addresses] = stamps
        latest = self.latest[addresses]
        for are_rivals, kept in self.rivals.items():
            for others in (earlier, stamps):
                if (found := are_rivals(others, latest) & (others != 0)).any():
                    kept[addresses[found]] = others[found]

    def unordered(self, addresses: Array, stamps: Array) -> Iterator[tuple[Array, Array]]:
        """Yields where the accesses race with an earlier one, and the stamps of the earlier."""
        for are_rivals, kept in () if self.is_empty else self.rivals.items():
            for earlier in (self.latest[addresses], kept[addresses]):
                if (found := are_rivals(earlier, stamps) & (earlier != 0)).any():
                    yield found, earlier
