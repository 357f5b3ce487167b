"""Folds the blocks that repeat, so that one copy stands for them all."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from explorer.drawing.structure.outline import REPEAT, Group, vertices_of
from explorer.drawing.structure.plumbing import is_in_linear
from explorer.drawing.structure.similarity import BlockComparer, Similarity
from explorer.drawing.structure.vertices import Vertex

_MAX_PERIOD = 96
_MANY = 8  # parallel branches, which fold even if their constants differ


class RepeatFolder:
    """Keeps the first of each run of equal blocks. The others become its `folded_copies`."""

    def __init__(
        self,
        comparer: BlockComparer,
        expand: Sequence[str],
        fold_key: Callable[[Vertex], object],
    ) -> None:
        """Vertices that differ in their `fold_key` are not equal."""
        self._comparer, self._expand, self._fold_key = comparer, expand, fold_key
        self._numbers: dict[object, int] = {}
        self._signatures: dict[Group | Vertex, int] = {}
        self._first: dict[Vertex, Vertex] = {}

    def fold(self, root: Group) -> None:
        self._fold_children(root)
        for group in (root, *root.descendants()):
            group.vertices = [vertex for vertex in group.vertices if vertex not in self._first]
        for vertex in root.vertices:
            vertex.preds = {self._kept(x): views for x, views in vertex.preds.items()}
            vertex.carried = {self._kept(source): None for source in vertex.carried}

    def _kept(self, vertex: Vertex) -> Vertex:
        while vertex in self._first:
            vertex = self._first[vertex]
        return vertex

    def _signature(self, part: Group | Vertex) -> int:
        if part not in self._signatures:
            key: object
            if isinstance(part, Group):
                key = (part.kind, *map(self._signature, part.children))
            elif part.op or part.is_learned:
                name = part.op and ("linear" if is_in_linear(part.op, "mm", "addmm") else part.name)
                key = (name, part.type, len(part.inputs), self._fold_key(part))
            else:
                key = part
            self._signatures[part] = self._numbers.setdefault(key, len(self._numbers))
        return self._signatures[part]

    def _fold_children(self, group: Group) -> None:
        children, kept, start = group.children, [], 0
        signatures = [self._signature(child) for child in children]
        while start < len(children):
            copies = self._repeat_at(children, signatures, start)
            kept.append(self._merge(group, copies, start) if copies else children[start])
            start += sum(map(len, copies)) or 1
        group.children = kept
        for child in kept:
            if isinstance(child, Group):
                self._fold_children(child)

    def _repeat_at(
        self, children: list[Group | Vertex], signatures: list[int], start: int
    ) -> list[list[Group | Vertex]]:
        """Returns the copies of the longest repeat that starts here; empty if there is none."""
        best: list[list[Group | Vertex]] = []
        for period in range(1, min(_MAX_PERIOD, (len(children) - start) // 2) + 1):
            end = start + period
            if signatures[end] != signatures[start] or (best and period % len(best[0]) == 0):
                continue
            copies = [children[start:end]]
            while signatures[end : end + period] == signatures[start : start + period]:
                if self._is_singled_out(copy := children[end : end + period]):
                    break
                if not self._follows(copies, copy):
                    break
                copies.append(copy)
                end += period
            if len(copies) < _MANY or not _is_parallel(copies):
                copies = self._equal_ones(copies)
            is_better = len(copies) * period > sum(map(len, best))
            if is_better and len(copies) >= _min_copies(copies):
                best = copies
        follows_an_equal = start > 0 and signatures[start - 1] == signatures[start]
        return [] if best and follows_an_equal and self._is_singled_out(best[0]) else best

    def _follows(self, copies: list[list[Group | Vertex]], copy: list[Group | Vertex]) -> bool:
        """Whether the copy is like the others, and is wired to them as each earlier one was."""
        first, key = vertices_of(copies[0])[0], self._comparer.key
        if key(copy, Similarity.CONSTANTS) != key(copies[0], Similarity.CONSTANTS):
            return False
        taken, size = _edges_from_earlier_copies(copy, first), len(vertices_of(copy))
        return (
            taken == _edges_from_earlier_copies(copies[-1], first)
            if copies[1:]
            else all(n <= size for *_, n in taken)
        )

    def _equal_ones(self, copies: list[list[Group | Vertex]]) -> list[list[Group | Vertex]]:
        keys = (self._comparer.key(copy, Similarity.EXACT) for copy in copies)
        return copies[: len(list(next(itertools.groupby(keys))[1]))] if copies[1:] else copies

    def _is_singled_out(self, copy: Sequence[Group | Vertex]) -> bool:
        """Whether `expand=` names this very copy, or something in it."""
        keys = [part.key for part in copy if isinstance(part, Group)]
        return any(f"{p}.".startswith(f"{key}.") for key in keys for p in self._expand)

    def _merge(self, parent: Group, copies: list[list[Group | Vertex]], start: int) -> Group:
        first, *others = [vertices_of(copy) for copy in copies]
        is_parallel, similarity = _is_parallel(copies), self._comparer.similarity(copies)
        counts = {vertex: len(vertex.preds) for vertex in first}
        for vertices in others:
            for kept, folded in zip(first, vertices, strict=True):
                self._first[folded] = kept
                kept.folded_copies += [folded, *folded.folded_copies]
                carries = len(folded.preds) > counts[kept]  # where the first copy has a constant
                for source, views in folded.preds.items():
                    if source.index < first[0].index:
                        kept.preds.setdefault(source, views)
                    elif carries and source.index < vertices[0].index:
                        kept.carried[source] = None
        group = copies[0][0]
        if len(copies[0]) > 1 or not isinstance(group, Group):
            group = Group(f"{parent.key}#{start}", "", REPEAT, copies[0], first, parent)
            group.is_leaf = False
            for child in copies[0]:
                if isinstance(child, Group):
                    child.parent = group
        group.paths = tuple(getattr(copy[0], "path", "") if group.path else "" for copy in copies)
        group.is_parallel, group.size = is_parallel, len(first) * len(copies)
        group.difference = similarity.value if similarity else ""
        return group


def _edges_from_earlier_copies(
    copy: Sequence[Group | Vertex], first: Vertex
) -> list[tuple[int, int, int]]:
    """Returns each edge from an earlier copy as (vertex, operand, distance back)."""
    vertices = vertices_of(copy)
    start = vertices[0].index
    return [
        (vertex.index - start, operand, start - source.index)
        for vertex in vertices
        for operand, source in enumerate(vertex.preds)
        if first.index <= source.index < start
    ]


def _is_parallel(copies: list[list[Group | Vertex]]) -> bool:
    first = vertices_of(copies[0])[0]
    return not any(_edges_from_earlier_copies(copy, first) for copy in copies[1:])


def _min_copies(copies: list[list[Group | Vertex]]) -> int:
    """Returns how many copies justify a fold: two blocks of a list do, but q, k and v do not."""
    parts = copies[0]
    if len({getattr(copy[0], "path", "") for copy in copies}) == 1 and len(parts) == 1:
        if not getattr(parts[0], "path", ""):
            return 4
        return 3 if _is_parallel(copies) else 2  # the calls of one module
    if all(isinstance(part, Vertex) or part.is_layer for part in parts):
        return 4 if len(parts) < 3 else 3 if len(parts) < 6 else 2
    if all(isinstance(part, Group) and part.is_compound for part in parts):
        return 3
    paths = [part.path for copy in copies[:2] for part in copy if isinstance(part, Group)]
    is_listed = bool(paths) and all(path[-1:].isdigit() for path in paths)
    return 2 if is_listed or (len(parts) > 1 and not _is_parallel(copies)) else 3
