"""Finds the first edit, pass or step of a schedule that changed a value, and the op that it was of.

Edited IR gives only its outputs, and its text says little: `cse` rewrites many ops and changes no
value. So the changes are made again a few ops at a time, in the graph's order, and run.
"""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from explorer.analysis.ir.stage_text import StageText
from explorer.compiler import listing
from explorer.compiler.text_diff import aligned, hunks, matched
from explorer.errors import Cancelled, ExplorerError

Outputs = Sequence[torch.Tensor]
Executable = Any  # whatever the caller knows how to run
BY_HAND = "the edit"


@dataclass(frozen=True)
class EditStep:
    """A program on the way from the original to the edited one."""

    handles: frozenset[int]  # of the ops whose text differs from the step before
    compile: Callable[[], Executable]
    name: str = BY_HAND  # or that of a pass, or of a schedule's step


class GuiltyEdit(NamedTuple):
    handles: frozenset[int]
    name: str  # of several, if the IR between them does not run


@dataclass(frozen=True)
class EditHistory:
    """Each edit is a list of steps, of which the last is the whole edit."""

    original: Callable[[], Executable]
    changes: tuple[Callable[[], Sequence[EditStep]], ...] = ()

    def culprits(
        self, run: Callable[[Executable], Outputs], differ: Callable[[Outputs, Outputs], bool]
    ) -> list[GuiltyEdit]:
        """Returns, for each change that alters the outputs, the first ops whose edit does so."""
        if not self.changes:
            return []
        found: list[GuiltyEdit] = []
        original = before = run(self.original())
        for change in self.changes:
            trials = _Trials(change(), run)
            start, last = 0, len(trials.steps) - 1
            after = None
            while (
                start <= last
                and (after := trials.outputs(last)) is not None
                and differ(before, after)
            ):
                culprit, start, outputs = trials.first_to_differ(before, start, differ)
                if differ(original, outputs):
                    found.append(culprit)
                    break
                found, before = [], outputs  # it took an earlier edit back
            before = before if after is None else after
        return found


class _Trials:
    def __init__(self, steps: Sequence[EditStep], run: Callable[[Executable], Outputs]) -> None:
        self.steps, self._run = steps, run
        self.outputs = functools.cache(self._outputs)

    def _outputs(self, index: int) -> Outputs | None:
        """Returns a step's outputs, or None if that part of the edit does not run by itself."""
        try:
            return self._run(self.steps[index].compile())
        except Cancelled:
            raise
        except ExplorerError:
            return None

    def first_to_differ(
        self, before: Outputs, start: int, differ: Callable[[Outputs, Outputs], bool]
    ) -> tuple[GuiltyEdit, int, Outputs]:
        """Bisects to the first step that differs, given that the last does. Also returns the index
        of the step after it, and its outputs."""

        def next_to_run(index: int) -> tuple[int, Outputs]:
            while (outputs := self.outputs(index)) is None:
                index += 1
            return index, outputs

        first = bisect.bisect_left(
            range(len(self.steps) - 1), True, start, key=lambda n: differ(before, next_to_run(n)[1])
        )
        last, outputs = next_to_run(first)
        steps = self.steps[first : last + 1]
        handles = frozenset().union(*(step.handles for step in steps))
        return (
            GuiltyEdit(handles, " or ".join(dict.fromkeys(x.name for x in steps))),
            last + 1,
            outputs,
        )


def changed_handles(before: StageText, after: StageText) -> frozenset[int]:
    old, new = before.handles, after.handles
    pairs = aligned(before.lines, after.lines)
    removed = (handle for i, j in pairs if j is None and i is not None for handle in old[i])
    added = (handle for i, j in pairs if i is None and j is not None for handle in new[j])
    return frozenset((*removed, *added))


def partial_edits(
    linked: StageText, text: str
) -> Iterator[tuple[frozenset[int], Callable[[], str]]]:
    """Yields, for each op that `text` changes, its handles and the stage as edited up to it."""
    old, new = list(map(listing.elided, linked.lines)), text.split("\n")
    handles = linked.handles
    pairs = aligned(old, list(map(listing.elided, new)))
    changed = {i for i, j in pairs if j is None}  # more than renumbered

    def owners(index: int) -> frozenset[int]:
        """A constant or an alias belongs to the first op that uses it."""
        if not handles[index] and (name := re.match(r"\s*([%#][\w.$-]+) = ", old[index])):
            use = re.compile(rf"{re.escape(name[1])}(?![\w.$-])")
            later = range(index + 1, len(old))
            index = next((n for n in later if handles[n] and use.search(old[n])), index)
        return frozenset(handles[index])

    pieces: list[tuple[frozenset[int], list[str], list[str]]] = []
    edited: set[frozenset[int]] = set()
    position = 0
    for left, right in hunks(matched(old, list(map(listing.elided, new)))):
        is_line_for_line = len(left) == len(right)
        for i, j in zip(left, right, strict=True) if is_line_for_line else ():
            own = frozenset() if old[i] == listing.elided(new[j]) else owners(i)
            pieces.append((own, [linked.lines[i]], [new[j]]))
            if i in changed:
                edited.add(own)
        if not is_line_for_line:
            own = frozenset().union(*map(owners, left or [min(position, len(old) - 1)]))
            pieces.append((own, [linked.lines[i] for i in left], [new[j] for j in right]))
            edited.add(own)
        position += len(left)

    def up_to(handle: int) -> str:
        chosen = (b if min(own, default=-1) <= handle else a for own, a, b in pieces)
        return "\n".join(line for lines in chosen for line in lines)

    for first in sorted({min(own) for own in edited if own}):
        group = frozenset().union(*(own for own in edited if own and min(own) == first))
        yield group, functools.partial(up_to, first)
