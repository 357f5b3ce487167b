"""What `kernel.simulate` gives: a simulated call that shows itself as a table and a figure."""

from __future__ import annotations

import functools
import math
from numbers import Integral, Real
from typing import Any

import numpy
import torch

from explorer.analysis.numerics.closeness import gap, tolerance_for
from explorer.analysis.tables import Table, Tabular, plural
from explorer.drawing import THEMES, Figure
from explorer.drawing.accesses import AccessPainter
from explorer.drawing.options import require_one_of
from explorer.errors import ExplorerError
from explorer.graph import leaves, map_leaves
from explorer.language.simulator.call import SimulatedCall
from explorer.language.simulator.findings import id_of, used_axes
from explorer.pictures import themed_image

_COLUMNS = {
    **{"global_reads": "Global reads", "global_writes": "Global writes"},
    **{"shared_reads": "Shared reads", "shared_writes": "Shared writes"},
    **{"flops": "FLOPs", "barriers": "Barriers"},
}
_QUICK_WORK = 10**9  # drawing every workgroup takes a second run of them all
_LONGEST_CODE = 48


class Simulation(Tabular, SimulatedCall):
    """A run of a kernel on the host, in which every access to memory was checked and counted."""

    def draw(
        self, workgroup: Any = None, thread: Any = None, *, theme: str = "light",
        width: float = 864, height: float = 486,
    ) -> Figure:  # fmt: skip
        """Draws which workgroup touched which elements; given a workgroup, which of its threads
        did; and given a thread, what it touched. The cells are sized to fit `width` and `height`,
        which are in points."""
        require_one_of("theme", theme, THEMES)
        if not all(isinstance(x, Real) and 0 < float(x) < math.inf for x in (width, height)):
            raise ExplorerError(f"width= and height= are in points, not {width!r} and {height!r}.")
        launch = self.launch
        if workgroup is None and (thread is not None or (launch.groups == 1 < launch.threads)):
            workgroup = 0
        group = _number_of("workgroup", workgroup, launch.grid)
        picked = _number_of("thread", thread, launch.workgroup)
        if group is None:
            title, noun, counts = f"{self.name}, by workgroup", "workgroup", launch.grid
            problems = self.problems
        else:
            own, noun, counts = id_of(group, launch.grid), "thread", launch.workgroup
            who = "by thread in" if picked is None else f"thread {id_of(picked, counts)} of"
            title = f"{self.name}, {who} workgroup {own}"
            problems = [x for x in self.problems if own in (t.workgroup for t in x.threads)]
        painter = AccessPainter(THEMES[theme], noun, counts, picked)
        return painter.figure(title, self.touches(group, picked), problems, width, height)

    @functools.cached_property
    def differences(self) -> list[str]:
        """Where the results differ from the reference's. With a problem there are no results."""
        if self.problems:
            return []
        copies = map_leaves(lambda x: x.clone() if torch.is_tensor(x) else x, self.args)
        try:
            expected = list(leaves(self.call(*copies)))
        except Exception as error:
            return [f"The reference raises {type(error).__name__}: {error}"]
        found = list(leaves(self.result))
        tolerance = tolerance_for(x.dtype for x in leaves((self.args, found)) if torch.is_tensor(x))
        each = zip(self.call.ir.buffers_in("result"), found, expected, strict=True)
        gaps = (gap(buffer.name, ours, theirs, tolerance) for buffer, ours, theirs in each)
        return [f"{x.name} {x.detail} as in the reference." for x in gaps if not x.ok]

    @property
    def ok(self) -> bool:
        return not self.problems and not self.differences

    @property
    def summary(self) -> str:
        launch = self.launch
        size = f"{plural(launch.groups, 'workgroup')} of {plural(launch.threads, 'thread')}"
        found = plural(len(self.problems), "problem") if self.problems else "no problems"
        if self.differences:
            return f"{self.name} differs from its reference, with no other problems in {size}"
        return f"{self.name}: {found} in {size}"

    def table(self) -> Table:
        shown = [name for name in _COLUMNS if getattr(self.counts, name)]

        def cells(counts: Any) -> list[str]:
            return [f"{n:,}" if (n := getattr(counts, name)) else "" for name in shown]

        def code(text: str) -> str:
            return text if len(text) <= _LONGEST_CODE else f"{text[: _LONGEST_CODE - 1]}…"

        rows = [
            [x.line, code(x.code), *cells(counts)] for x, counts in self.counts_by_frame.items()
        ]
        rows += [["", "In all", *cells(self.counts)]] * bool(rows)
        remarks = [*self.differences, *map(str, self.uncoalesced)]
        notes = "\n".join(map(str, self.problems or remarks))
        columns = [">Line", "Code", *(f">{_COLUMNS[name]}" for name in shown)]
        return Table(self.summary, columns, () if self.problems else rows, notes.splitlines())

    def _repr_html_(self) -> str:
        """The figure is a PNG, which an untrusted notebook also shows."""
        if any(x.kind == "limit" for x in self.problems) or not self.launch.groups:
            return self.table().html()
        groups = [{x.workgroup for x in each.threads} for each in self.problems[:1]]
        group = groups[0].pop() if groups and len(groups[0]) == 1 else None
        figure = self.draw(0 if group is None and self.work > _QUICK_WORK else group, width=700)
        image = themed_image(figure.to_png(144), "image/png", figure.width, repr(figure)[1:-1])
        return f'{self.table().html()}<div style="margin-top:.6em">{image}</div>'


def _number_of(noun: str, given: Any, counts: tuple[int, ...]) -> int | None:
    """Numbers a workgroup or a thread that is given by its ids, or else by that number."""
    if given is None:
        return None
    is_tuple = isinstance(given, tuple | list) and len(used_axes(counts)) <= len(given) <= 3
    ids, sizes = (given, counts[: len(given)]) if is_tuple else ([given], [math.prod(counts)])
    if not all(
        isinstance(x, Integral) and 0 <= int(x) < n for x, n in zip(ids, sizes, strict=True)
    ):
        shape = "×".join(map(str, used_axes(counts)))
        raise ExplorerError(f"There is no {noun} {given!r}. There are {shape}, counted from 0.")
    return int(numpy.ravel_multi_index(tuple(ids), sizes, order="F"))
