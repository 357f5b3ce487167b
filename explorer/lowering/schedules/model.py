"""A schedule as data: the ops that it picks, and its steps."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from explorer.errors import ScheduleError

_MAX_UNROLL = 256
_MAX_TILE = 2**31


class Pick(NamedTuple):
    """Selects the ops that meet all given conditions. With no `op`, those with the most loops."""

    op: str | None = None
    module: str | None = None
    line: int | None = None
    file: str | None = None

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    @property
    def names_linalg_op(self) -> bool:
        return bool(self.op and self.op.startswith("linalg."))

    def __str__(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.given.items())


class ScheduleStep(NamedTuple):
    name: str
    numbers: tuple[int, ...] = ()

    @classmethod
    def checked(cls, name: str, given: Sequence[Any]) -> ScheduleStep:
        """Returns a validated step. The numbers may also come as one list."""
        given = given[0] if len(given) == 1 and isinstance(given[0], list | tuple) else given
        try:
            step = cls(name, tuple(map(operator.index, given)))
        except TypeError:
            raise ScheduleError(f"{name}() takes whole numbers, not {given!r}.", name) from None
        numbers = step.numbers
        if name == "interchange" and (not numbers or sorted(numbers) != [*range(len(numbers))]):
            raise step.error("It takes each loop's number once, as in interchange(0, 2, 1).")
        if name == "unroll" and not 0 < math.prod(numbers) <= _MAX_UNROLL:
            raise step.error(f"It takes a factor from 1 to {_MAX_UNROLL}.")
        if name in ("tile", "fuse", "parallelize") and not any(numbers):
            raise step.error(f"It takes a size for each loop, as in {name}(64, 64).")
        if not all(0 <= number < _MAX_TILE for number in numbers):
            raise step.error("Its numbers count from 0. A size of 0 leaves a loop whole.")
        return step

    def error(self, reason: str) -> ScheduleError:
        return ScheduleError(f"{self} cannot apply. {reason}", str(self))

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.numbers))})"


class NestOperand(NamedTuple):
    shape: tuple[int | None, ...]
    element: str  # such as f32
    indices: tuple[str, ...]  # for each axis, an affine expression of the loops d0, d1, ...


@dataclass(frozen=True)
class LoopNest:
    """A linalg op, as a schedule sees it."""

    name: str
    extents: tuple[int | None, ...]  # None is dynamic
    reductions: frozenset[int]
    operands: tuple[NestOperand, ...]  # the result is the last

    @property
    def has_windows(self) -> bool:
        """Whether an index adds loops, as `d2 + d5` does in a convolution."""
        return any("+" in index for operand in self.operands for index in operand.indices)

    @property
    def result_loops(self) -> list[int | None]:
        """The loop that runs along each axis of the result."""
        return [int(x[1:]) if x[1:].isdigit() else None for x in self.operands[-1].indices]

    def __str__(self) -> str:
        loops = (
            f"{extent or '?'}{' (a reduction)' * (n in self.reductions)}"
            for n, extent in enumerate(self.extents)
        )
        return f"{self.name} has the loops {', '.join(loops)}"
