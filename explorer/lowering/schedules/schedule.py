"""The two forms of a schedule, `Schedule` and `Script`, and their placement on a graph's ops."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from explorer.errors import ScheduleError
from explorer.graph import Graph
from explorer.lowering.mlir_files import normalize_text, read_mlir
from explorer.lowering.schedules import transform_dialect
from explorer.lowering.schedules.model import Pick, ScheduleStep


@dataclass(unsafe_hash=True, init=False, repr=False)
class Schedule:
    """The order in which an op's loops run. Each method gives a new schedule.

    It picks ops by `op`, `module`, `line` and `file`, or else those with the most loops. Sizes
    go with the op's loops in order: for a matmul, rows, columns and the reduction.
    """

    pick: Pick
    steps: tuple[ScheduleStep, ...]

    def __init__(
        self,
        op: str | None = None,
        *,
        module: str | None = None,
        line: int | None = None,
        file: str | os.PathLike[str] | None = None,
    ) -> None:
        if not (isinstance(op, str | None) and isinstance(module, str | None)):
            raise ScheduleError('op= and module= are names, such as "aten.mm" and "fc1".')
        if not isinstance(line, int | None):
            raise ScheduleError(f"line= is a line's number, not {line!r}.")
        name = op and op.strip().replace("::", ".")
        self.pick, self.steps = Pick(name, module, line, os.fspath(file) if file else None), ()

    def tile(self, *sizes: int) -> Schedule:
        """Splits each loop in two: over tiles of this size, and within one. 0 leaves it whole."""
        return self._then("tile", sizes)

    def interchange(self, *order: int) -> Schedule:
        """Reorders the loops within the tile. The sizes of later steps follow the new order."""
        return self._then("interchange", order)

    def fuse(self, *sizes: int) -> Schedule:
        """Tiles the result, and runs the elementwise ops that follow on each tile as it is made."""
        return self._then("fuse", sizes)

    def pack(self, operand: int) -> Schedule:
        """Copies the current tile of an input, counted from 0, into a contiguous buffer."""
        return self._then("pack", [operand])

    def unroll(self, factor: int) -> Schedule:
        """Repeats the body of the innermost loop that `tile` made."""
        return self._then("unroll", [factor])

    def vectorize(self) -> Schedule:
        """Computes the whole tile with vector instructions."""
        return self._then("vectorize", ())

    def parallelize(self, *sizes: int) -> Schedule:
        """Tiles as `tile` does, and distributes the tiles over threads."""
        return self._then("parallelize", sizes)

    def to_string(self) -> str:
        """Returns a script of MLIR's transform dialect, which `schedule=` takes too."""
        return transform_dialect.script(self.pick, self.steps)

    def _then(self, name: str, numbers: Any) -> Schedule:
        step, earlier = ScheduleStep.checked(name, numbers), [x.name for x in self.steps]
        if name in ("pack", "unroll") and len(step.numbers) != 1:
            raise step.error("It takes one number.")
        if name == "fuse" and earlier:
            raise step.error("It makes the outermost loops, so put it first.")
        if "vectorize" in earlier and name != "unroll":
            raise step.error("vectorize() leaves no loops within the tile, so put it before that.")
        longer = copy.copy(self)
        longer.steps = (*self.steps, step)
        longer.to_string()  # which refuses what no op could allow
        return longer

    def __str__(self) -> str:
        return self.to_string()

    def __repr__(self) -> str:
        return ".".join([f"Schedule({self.pick})", *map(str, self.steps)])


@dataclass(frozen=True, repr=False)
class Script:
    """Text in the transform dialect."""

    text: str

    @property
    def pick(self) -> Pick | None:
        return transform_dialect.pick_in(self.text)

    def to_string(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return repr(self.text)


def schedules_of(given: Any) -> list[Schedule | Script]:
    """Converts a Schedule, a script, a script's file, or a list of these, to a list."""
    if given is None or isinstance(given, list | tuple):
        return [x for each in given or () for x in schedules_of(each)]
    if isinstance(given, Schedule | Script):
        return [given] if isinstance(given, Script) or given.steps else []
    if isinstance(given, str) and ("\n" in given or "{" in given):
        return [Script(normalize_text(given))]
    if isinstance(given, str | os.PathLike):
        return [Script(read_mlir(given)[0])]
    raise ScheduleError(
        "schedule= takes an explorer.Schedule, a script of the transform dialect, its file, or a "
        f"list of these, not a {type(given).__name__}."
    )


@dataclass(frozen=True)
class Placed:
    """A schedule bound to ops. `groups` has a set for each picked op: its handle or, within a
    segment, the positions of its lowered ops."""

    schedule: Schedule | Script
    groups: tuple[frozenset[int], ...]
    is_required: bool = True  # if not, it may match nothing here

    def in_segment(self, graph: Graph) -> Placed:
        positions: dict[int, set[int]] = {}
        for position, op in enumerate(graph.all_ops):
            for handle in op.handles:
                positions.setdefault(handle, set()).add(position)
        groups = (frozenset(n for h in x for n in positions.get(h, ())) for x in self.groups)
        return replace(self, groups=tuple(filter(None, groups)))

    def encoded(self) -> dict[str, Any]:
        """Returns data that JSON can store."""
        own = self.schedule
        form = {"script": own.text} if isinstance(own, Script) else vars(own)
        return {**form, "groups": list(map(sorted, self.groups)), "required": self.is_required}

    @classmethod
    def decoded(cls, data: Mapping[str, Any]) -> Placed:
        groups = tuple(map(frozenset, data["groups"]))
        if "script" in data:
            return cls(Script(data["script"]), groups, data["required"])
        schedule = Schedule(**Pick(*data["pick"]).given)
        for name, numbers in data["steps"]:
            schedule = getattr(schedule, name.lstrip("_"))(*numbers)
        return cls(schedule, groups, data["required"])
