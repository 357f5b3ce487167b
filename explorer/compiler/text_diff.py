"""Differences between two texts of IR, apart from the numbering of values, blocks and aliases."""

from __future__ import annotations

import difflib
import html
import re
from collections.abc import Hashable, Iterator, Sequence

from explorer.compiler.code_html import code_block, code_row
from explorer.compiler.listing import ALIAS, indentation

_NAME = re.compile(r"[%^][\w.$-]+|(?<=!dbg )!\d+")
_ALIAS_DEFINITION = re.compile(r"([#!][\w$]+) = (.*)")

# Results; and the arguments of functions, blocks, loops and captures.
_DEFINED = re.compile(r"^\s*([%^][^=(]*?) = |(%[\w.$-]+)(?=: | = )|\(([^()]*)\) in \(|^\s*(\^\w+)")
_CONTEXT = 3
_LARGEST_EXACT_MATCH = 4_000_000  # pairs of lines; beyond it, common lines are no anchors
_TINTS = {"+": "rgba(46,160,67,.2)", "-": "rgba(248,81,73,.2)", "@": "rgba(128,128,128,.15)"}

Pairs = list[tuple[int | None, int | None]]


class Diff(str):
    """A unified diff, empty if nothing changed."""

    def __repr__(self) -> str:
        return str(self) or "(no change)"

    def _repr_html_(self) -> str:
        return code_block(
            code_row("", html.escape(line), indentation(line[1:]), _TINTS.get(line[:1], "none"))
            for line in repr(self).split("\n")
        )


def unified(before: str, after: str) -> Diff:
    old, new = before.splitlines(), after.splitlines()
    pairs = aligned(old, new)
    changed = [index for index, pair in enumerate(pairs) if None in pair]
    shown = {near for index in changed for near in range(index - _CONTEXT, index + _CONTEXT + 1)}
    lines: list[str] = []
    old_line = new_line = 1
    for index, (i, j) in enumerate(pairs):
        if index in shown:
            if index == 0 or index - 1 not in shown:
                lines.append(f"@@ -{old_line} +{new_line} @@")
            if j is not None:
                lines.append(("+" if i is None else " ") + new[j])
            elif i is not None:
                lines.append("-" + old[i])
        old_line += i is not None
        new_line += j is not None
    return Diff("\n".join(lines))


def aligned(old: Sequence[str], new: Sequence[str]) -> Pairs:
    """Pairs the indices of equal lines, in order. A removed or added line is paired with None.

    Lines are matched with their names blanked, and a match stands only if each name in it refers to
    what the other does. So swapped operands are a change, and `%7` becoming `%6` is not.
    """
    partner: dict[str, str] = {}  # old name -> new name
    origin: dict[str, str] = {}

    def agree(a: str, b: str) -> bool:
        defined, agrees = _defined(a), True
        for x, y in zip(_NAME.findall(a), _NAME.findall(b), strict=True):
            if x in defined or x[0] != "%" or (x not in partner and y not in origin):
                partner[x], origin[y] = y, x
            agrees &= partner.get(x) == y
        return agrees

    pairs: Pairs = []
    added: Pairs = []  # held back, so that a run of changes lists its removals first
    for i, j in matched(_blanked(old), _blanked(new)):
        if i is not None and j is not None and agree(old[i], new[j]):
            pairs += [*added, (i, j)]
            added = []
            continue
        if i is not None:
            pairs.append((i, None))
            for name in _defined(old[i]) if j is None else ():
                partner.pop(name, None)
        if j is not None:
            added.append((None, j))
            for name in _defined(new[j]) if i is None else ():
                origin.pop(name, None)
    return pairs + added


def matched(old: Sequence[Hashable], new: Sequence[Hashable]) -> Pairs:
    """Pairs the indices of equal items, and each other item's index with None."""
    shortest = min(len(old), len(new))
    head = next((n for n in range(shortest) if old[n] != new[n]), shortest)
    tail = next((n for n in range(shortest - head) if old[~n] != new[~n]), shortest - head)
    a, b = old[head : len(old) - tail], new[head : len(new) - tail]
    matcher = difflib.SequenceMatcher(None, a, b, autojunk=len(a) * len(b) > _LARGEST_EXACT_MATCH)
    pairs: Pairs = [(n, n) for n in range(head)]
    for tag, i1, i2, j1, j2 in matcher.get_opcodes():
        left, right = range(head + i1, head + i2), range(head + j1, head + j2)
        if tag == "equal":
            pairs += zip(left, right, strict=True)
        else:
            pairs += [*((i, None) for i in left), *((None, j) for j in right)]
    return pairs + [(len(old) - n, len(new) - n) for n in range(tail, 0, -1)]


def hunks(pairs: Pairs) -> Iterator[tuple[list[int], list[int]]]:
    """Yields each matched pair, and each run of changes, as its indices on either side."""
    left: list[int] = []
    right: list[int] = []
    for i, j in pairs:
        if i is not None and j is not None:
            if left or right:
                yield left, right
                left, right = [], []
            yield [i], [j]
        else:
            left += [] if i is None else [i]
            right += [] if j is None else [j]
    if left or right:
        yield left, right


def _blanked(lines: Sequence[str]) -> list[str]:
    """Returns the lines with value names blanked, and each alias replaced by its meaning."""
    meanings: dict[str, str] = {}

    def spelled(text: str) -> str:
        return ALIAS.sub(lambda use: meanings.get(use[0], use[0]), text) if meanings else text

    blanked = []
    for line in lines:
        if alias := _ALIAS_DEFINITION.match(line):
            meanings[alias[1]] = line = f"#{hash(spelled(alias[2]))}"
        blanked.append(spelled(_NAME.sub("%", line)))
    return blanked


def _defined(line: str) -> set[str]:
    return {name for found in _DEFINED.findall(line) for name in _NAME.findall(" ".join(found))}
