"""How two computations or programs differ: in ops, schedule, kernels, assembly and time."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from explorer.analysis.graph_diff import Change, diff_graphs
from explorer.analysis.ir.stage_text import short_name
from explorer.analysis.performance.instruction_sets import REGISTER
from explorer.analysis.performance.profile import Profile
from explorer.analysis.tables import Table, Tabular, amount, plural
from explorer.api.compiled import Compiled
from explorer.api.computation import Computation
from explorer.api.stage import Stage
from explorer.compiler.text_diff import Diff, unified
from explorer.errors import ExplorerError
from explorer.graph import Op
from explorer.graph.names import few
from explorer.lowering.schedules.schedule import Script


@dataclass(frozen=True, eq=False, repr=False)
class Difference(Tabular):
    """The changes from `a` to `b`. A pair has None for a side that is not compiled or timed."""

    a: Any
    b: Any
    added: list[Op]
    removed: list[Op]
    changed: list[Change]  # each has .before, .after and .description
    profiles: tuple[Profile | None, ...]

    @property
    def dispatches(self) -> tuple[int | None, ...]:
        return tuple(
            len(x.dispatches) if isinstance(x, Compiled) else None for x in (self.a, self.b)
        )

    @property
    def schedule(self) -> Diff:
        """The diff of the two schedules, with one step to a line."""
        return unified(*map(_steps, self._compiled))

    @functools.cached_property
    def assembly(self) -> Diff:
        """The diff of the kernels' last stage, ignoring the names of registers and labels."""
        return unified(*("\n".join(_normalized_lines(_code(x))) for x in self._compiled))

    @functools.cached_property
    def instructions(self) -> dict[str, tuple[int, int]]:
        """Both counts of each instruction whose count differs, largest change first."""
        first, second = (collections.Counter(_code(x).op_counts) for x in self._compiled)
        names = sorted(first | second, key=lambda name: (-abs(first[name] - second[name]), name))
        return {
            x: (first[x], second[x]) for x in names if first[x] != second[x] and x != "function"
        }

    @property
    def _compiled(self) -> tuple[Compiled, Compiled]:
        if not (isinstance(self.a, Compiled) and isinstance(self.b, Compiled)):
            raise ExplorerError("A computation has no code. Compile or lower both sides first.")
        return self.a, self.b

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
        if not (isinstance(a, Compiled) and isinstance(b, Compiled)):
            return []
        names = [getattr(side, "device", side.target).name for side in (a, b)]
        notes = [f"{'Device' if hasattr(a, 'device') else 'Target'}: {names[0]} → {names[1]}"]
        if self.schedule:
            notes += ["Schedule:", *(f"  {x}" for x in self.schedule.split("\n") if x[:2] != "@@")]
        flags = [{flag for x in side.plan.compiled for flag in x.binary.flags} for side in (a, b)]
        if names[0] == names[1]:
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
        if a.target.code_stages and b.target.code_stages and self.instructions:
            mix = few((f"{name} {x} → {y}" for name, (x, y) in self.instructions.items()), 6)
            notes.append(f"Instructions: {mix}. See .instructions and .assembly.")
        if not (hasattr(a, "profile") and hasattr(b, "profile")):
            return notes
        if None in self.seconds:
            return [*notes, "To time both, pass their inputs: explorer.diff(a, b, x)."]
        return [*notes, "Warm time: {} → {}".format(*(amount(x, "s") for x in self.seconds))]


def diff(a: Any, b: Any, /, *args: Any, **kwargs: Any) -> Difference:
    """Compares two computations or programs. Given inputs, it also times both programs."""
    for side in (a, b):
        if not isinstance(side, Computation | Compiled):
            raise ExplorerError(
                f"diff() takes two computations or programs, not a {type(side).__name__}. "
                "Pass it through explorer.trace first."
            )
        if (args or kwargs) and not hasattr(side, "profile"):
            raise ExplorerError(
                "Only programs can be timed. Compile both, or leave out the inputs."
            )
    profiles = tuple(
        x.profile(*args, **kwargs) if args or kwargs else getattr(x, "latest_profile", None)
        for x in (a, b)
    )
    ops = diff_graphs(a.graph, b.graph)
    return Difference(a, b, ops.added, ops.removed, ops.changed, profiles)


def _steps(side: Compiled) -> str:
    scripts = (
        x.text if isinstance(x, Script) else repr(x).replace(").", ")\n.") for x in side.schedules
    )
    return "\n".join(scripts)


def _code(side: Compiled) -> Stage:
    return list(side.stages.values())[-1]


def _normalized_lines(stage: Stage) -> Iterator[str]:
    """Yields the lines without comments, labels or register numbers. Register kinds are kept."""
    for line in stage.to_string().split("\n"):
        line = re.sub(r"\s+(?:#|//|;) .*", "", line)
        line = REGISTER.sub(lambda found: re.sub(r"(?<=%)[re]\w+|\d+", "", found[0]), line)
        yield re.sub(r"(\.L[A-Za-z]+|\$L__BB|%)[\d_]+", r"\1", line)


def _kind(kernel: str) -> str:
    """Returns a kernel's name without its number, such as `matmul_4x16x8_f32`."""
    return re.sub(r"^(.*/)?(dispatch|loops)_\d+_?", "", short_name(kernel)) or "other"
