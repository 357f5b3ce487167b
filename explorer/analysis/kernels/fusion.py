"""Which lowered ops went into which kernel launch.

Locations alone mislead in four ways. An op that the compiler shares, such as a constant or the
zero fill of two matmuls, keeps its first user's location, and passes it to whatever it is fused
into. Of two ops that compute the same, one is dropped. A pattern that is raised to one op, such as
a softmax, keeps only its last op's location. And a reshape of an op's result has that op's
location, which it passes to the kernel that reads the result.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from explorer.analysis.kernels.cost import is_view
from explorer.compiler import listing
from explorer.compiler.listing import Mark, marks_of, positions_in
from explorer.graph import Graph, Value, signature

_SHARED = (
    *("arith.constant", "tensor.empty", "linalg.fill", "linalg.index", "tensor.dim"),
    *("tensor.expand_shape", "tensor.collapse_shape", "tensor.cast"),
    *("iree_tensor_ext.", "flow.", "util."),
)
_SCALAR = ("arith.", "math.")
_ROTATE_HALF = {"tensor.extract", "arith.negf", "arith.select"}  # IREE's form of rotary embedding
_RAISED = ("linalg.softmax", "iree_linalg_ext.")


@dataclass(frozen=True)
class Region:
    """A dispatch just after fusion, before those with the same code are merged."""

    marks: frozenset[Mark]
    steps: tuple[set[int], ...]  # for each op in it, the positions that its location names
    is_raised: bool
    computed: set[int]  # the positions that its scalar arithmetic names, which is sure evidence

    @classmethod
    def of(cls, dispatch: Any) -> Region:
        body = [
            x
            for x in listing.descendants(dispatch)
            if not x.name.startswith(_SHARED) and x.parent.name != "linalg.fill"
        ]
        steps = tuple(positions_in(marks_of(x.location)) for x in body)
        names = {x.name for x in body}
        is_raised = names >= _ROTATE_HALF or any(name.startswith(_RAISED) for name in names)
        pairs = zip(body, steps, strict=True)
        computed = set().union(*(step for x, step in pairs if x.name.startswith(_SCALAR)))
        return cls(marks_of(dispatch.location), steps, is_raised, computed)

    @functools.cached_property
    def positions(self) -> set[int]:
        return set().union(*self.steps) or positions_in(self.marks)


def duplicates(graph: Graph) -> list[set[int]]:
    """Returns, for each op, the positions of all that compute the same from the same values."""
    first: dict[Value, Value] = {}
    classes: dict[Any, set[int]] = collections.defaultdict(set)
    found = []
    for position, op in enumerate(graph.all_ops):
        operands = tuple(first.get(x, x) for x in op.operands)
        alike = classes[(signature(op), operands) if op.target else position]
        alike.add(position)
        first.update(zip(op.results, graph.all_ops[min(alike)].results, strict=True))
        found.append(alike)
    return found


def members(
    graph: Graph, regions: Sequence[Region], copied: set[int], ready_made: set[int]
) -> list[set[int]]:
    """Returns the positions of the ops in each region. Outside all regions are the ops that are
    `copied`, and those whose kernels came `ready_made`."""
    elsewhere = copied | ready_made
    named: dict[int, set[int]] = collections.defaultdict(set)
    for index, region in enumerate(regions):
        for position in region.positions:
            named[position].add(index)
    constant = _constant_ops(graph)
    givers, escaping = _givers(graph, named, constant), set(graph.outputs)
    of_constants = {index for index, x in enumerate(regions) if x.positions <= constant}
    found: list[set[int]] = [set() for _ in regions]
    wanted_by: dict[Value, set[int]] = collections.defaultdict(set)
    for position, alike in reversed(list(enumerate(duplicates(graph)))):
        op = graph.all_ops[position]
        takers = set().union(*(wanted_by[result] for result in op.results))
        if holders := set().union(*(named[twin] for twin in alike)):
            sure = {x for x in holders if regions[x].computed & alike}
            if position in constant:  # its location is also on the equal numbers of other ops
                holders &= takers | of_constants | sure
            else:  # as is that of whichever op first used a number
                own = {x for x in holders if regions[x].positions <= alike | constant}
                if sure:
                    holders = sure | {x for x in own if not regions[x].computed}
                if takers and len(alike) == 1 and escaping.isdisjoint(op.results):
                    # Regions are in order, so none that follows the op's last user computes it.
                    holders = {x for x in holders if x <= max(takers)} | sure
                holders = holders & (takers | givers[position] | own) or holders
                if position in ready_made and not is_view(op):
                    holders -= takers - sure - own
            owners = counted = holders if len(alike) == 1 else (holders & takers or holders)
        else:
            owners = set() if position in elsewhere and not is_view(op) else takers
            counted = {index for index in owners if regions[index].is_raised and not is_view(op)}
        for index in counted:
            found[index].add(position)
        if not owners and position not in elsewhere:
            owners = takers  # the compiler folded it away
        if position in elsewhere or not owners or not (counted or escaping.isdisjoint(op.results)):
            escaping.update(op.operands)
        for operand in op.operands:
            wanted_by[operand] |= owners
    return list(_without_foreign_views(graph, found))


def _without_foreign_views(graph: Graph, regions: Iterable[set[int]]) -> Iterator[set[int]]:
    """Drops each view that only reshapes the result of a recorded op that another kernel does."""
    ops = graph.all_ops
    computed = {handle for op in ops if not is_view(op) for handle in op.handles}
    for positions in regions:
        here = {handle for n in positions if not is_view(ops[n]) for handle in ops[n].handles}
        foreign = (n for n in positions if computed.intersection(ops[n].handles) - here)
        yield positions.difference(foreign) if here else positions


def _givers(graph: Graph, named: Mapping[int, set[int]], constant: set[int]) -> list[set[int]]:
    """Returns, for each op, the regions that make its operands, constants aside."""
    made_by: dict[Value, set[int]] = collections.defaultdict(set)
    found: list[set[int]] = []
    for position, op in enumerate(graph.all_ops):
        found.append(set().union(*(made_by[x] for x in op.operands)))
        if position not in constant:
            made_by.update(dict.fromkeys(op.results, named.get(position) or found[-1]))
    return found


def _constant_ops(graph: Graph) -> set[int]:
    """Returns the positions of the ops that depend on no input and are not returned."""
    varying, found = {*graph.inputs, *graph.outputs}, set()
    for position, op in enumerate(graph.all_ops):
        if varying.isdisjoint((*op.operands, *op.results)):
            found.add(position)
        else:
            varying.update(op.results)
    return found


def pair(
    wanted: Sequence[tuple[frozenset[Mark], str]], offered: Sequence[tuple[frozenset[Mark], str]]
) -> list[int | None]:
    """Returns, for each launch at one stage, the index of the same launch at another.

    Each is known by its location and, where the stage tells it, its kernel. A shared constant puts
    one mark on many, so the location that is most alike wins. Launches that agree in both are in
    the same order, and the last also serves for copies that the compiler made.
    """
    by_mark: dict[Any, list[int]] = collections.defaultdict(list)
    for index, (marks, _) in enumerate(offered):
        for key in (marks, *marks):
            by_mark[key].append(index)
    taken: set[int | None] = set()
    found: list[int | None] = []

    def fitting(indices: Iterable[int], kernel: str) -> list[int]:
        names = ((i, offered[i][1]) for i in indices)
        return [i for i, name in names if kernel.startswith(name) or name.startswith(kernel)]

    for marks, kernel in wanted:
        if not (candidates := fitting(by_mark[marks], kernel)):
            near = fitting(sorted({i for mark in marks for i in by_mark[mark]}), kernel)
            likeness = {i: len(marks & offered[i][0]) / len(marks | offered[i][0]) for i in near}
            best = max(likeness.values(), default=0)
            candidates = [i for i in near if likeness[i] == best]
        last = candidates[-1] if candidates else None
        taken.add(choice := next((i for i in candidates if i not in taken), last))
        found.append(choice)
    return found
