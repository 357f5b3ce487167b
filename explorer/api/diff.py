"""How two computations or programs differ: in ops, in kernels and in time."""

from __future__ import annotations

import collections
import re
from dataclasses import dataclass
from typing import Any

from explorer.analysis.graph_diff import Change, diff_graphs
from explorer.analysis.ir.stage_text import short_name
from explorer.analysis.performance.profile import Profile
from explorer.analysis.tables import Table, Tabular, amount, plural
from explorer.api.computation import Computation
from explorer.api.program import Program
from explorer.errors import ExplorerError
from explorer.graph import Op
from explorer.graph.names import few


@dataclass(frozen=True, eq=False, repr=False)
class Difference(Tabular):
    """From `a` to `b`. Each pair has None for a side that is not compiled, or not timed."""

    a: Computation | Program
    b: Computation | Program
    added: list[Op]
    removed: list[Op]
    changed: list[Change]  # each has .before, .after and .description
    profiles: tuple[Profile | None, ...]

    @property
    def dispatches(self) -> tuple[int | None, ...]:
        return tuple(
            len(x.dispatches) if isinstance(x, Program) else None for x in (self.a, self.b)
        )

    @property
    def seconds(self) -> tuple[float | None, ...]:
        return tuple(None if x is None else x.warm for x in self.profiles)

    def table(self) -> Table:
        rows = [
            *(("added", op.name, op.source, "") for op in self.added),
            *(("removed", op.name, op.source, "") for op in self.removed),
            *(("changed", new.name, new.source, how) for _, new, how in self.changed),
        ]
        title = (
            f"{plural(len(self.added), 'op')} added, {len(self.removed)} removed, "
            f"{len(self.changed)} changed"
        )
        return Table(title, ("", "op", "from", "how"), rows, self._notes())

    def _notes(self) -> list[str]:
        a, b = self.a, self.b
        if not (isinstance(a, Program) and isinstance(b, Program)):
            return []
        notes = [f"Device: {a.device.name} → {b.device.name}"]
        flags = [{flag for x in side.plan.compiled for flag in x.binary.flags} for side in (a, b)]
        if a.device is b.device and flags[0] != flags[1]:
            notes += [f"Flag dropped: {flag}" for flag in sorted(flags[0] - flags[1])]
            notes += [f"Flag added: {flag}" for flag in sorted(flags[1] - flags[0])]
        notes.append("Dispatches: {} → {}".format(*self.dispatches))
        kinds = [collections.Counter(_kind(x.kernel) for x in side.dispatches) for side in (a, b)]
        for label, extra in (("first", kinds[0] - kinds[1]), ("second", kinds[1] - kinds[0])):
            if extra:
                notes.append(
                    f"  only in the {label}: {few(f'{n} × {x}' for x, n in extra.most_common())}"
                )
        peaks = (amount(side.dispatches.peak_bytes, "B") for side in (a, b))
        notes.append("Temporary memory: {} → {}".format(*peaks))
        if None in self.seconds:
            return [*notes, "To time both, pass their inputs: explorer.diff(a, b, x)."]
        return [*notes, "Warm time: {} → {}".format(*(amount(x, "s") for x in self.seconds))]


def diff(
    a: Computation | Program, b: Computation | Program, /, *args: Any, **kwargs: Any
) -> Difference:
    """Given inputs, it times both programs on them. Otherwise it shows their latest profiles."""
    for side in (a, b):
        if not isinstance(side, Computation | Program):
            raise ExplorerError(
                f"diff() takes two computations or programs, not a {type(side).__name__}. "
                "Pass it through explorer.trace first."
            )
        if (args or kwargs) and not isinstance(side, Program):
            raise ExplorerError(
                "Only programs can be timed. Compile both, or leave out the inputs."
            )
    profiles = tuple(
        (x.profile(*args, **kwargs) if args or kwargs else x.latest_profile)
        if isinstance(x, Program)
        else None
        for x in (a, b)
    )
    ops = diff_graphs(a.graph, b.graph)
    return Difference(a, b, ops.added, ops.removed, ops.changed, profiles)


def _kind(kernel: str) -> str:
    """`matmul_4x16x8_f32`, wherever it stands in the program."""
    return re.sub(r"^(.*/)?(dispatch|loops)_\d+_?", "", short_name(kernel)) or "other"
