"""Folds the blocks that repeat, so that one copy stands for them all."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from explorer.drawing.structure import labels
from explorer.drawing.structure.outline import REPEAT, Group
from explorer.drawing.structure.vertices import Vertex

_LONGEST_PERIOD = 96


class RepeatFolder:
    """Keeps the first of each run of equal blocks. The others become its twins."""

    def __init__(self, expand: Sequence[str], distinction: Callable[[Vertex], object]) -> None:
        """Steps that differ in their `distinction` are not equal."""
        self._expand, self._distinction = expand, distinction
        self._numbers: dict[object, int] = {}
        self._signatures: dict[Group | Vertex, int] = {}
        self._first: dict[Vertex, Vertex] = {}

    def fold(self, root: Group) -> None:
        self._fold_children(root)
        for group in (root, *root.descendants()):
            group.vertices = [vertex for vertex in group.vertices if vertex not in self._first]
        for vertex in root.vertices:
            vertex.sources = {self._kept(source): view for source, view in vertex.sources.items()}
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
            elif part.op:
                label = labels.vertex_label(part), part.op.kwargs.get("label"), part.op.tier
                key = (label, part.type, len(part.inputs), self._distinction(part))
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
        """The copies of the repeat that starts here and covers the most, if there is one."""
        best: list[list[Group | Vertex]] = []
        for period in range(1, min(_LONGEST_PERIOD, (len(children) - start) // 2) + 1):
            end = start + period
            if signatures[end] != signatures[start] or (best and period % len(best[0]) == 0):
                continue
            copies = [children[start:end]]
            wiring = _wiring(copies[0])
            while signatures[end : end + period] == signatures[start : start + period]:
                copy = children[end : end + period]
                if self._is_singled_out(copy) or _wiring(copy) != wiring:
                    break
                copies.append(copy)
                end += period
            is_better = len(copies) * period > sum(map(len, best))
            if is_better and len(copies) >= _least_copies(copies):
                best = copies
        follows_its_like = start > 0 and signatures[start - 1] == signatures[start]
        return [] if best and follows_its_like and self._is_singled_out(best[0]) else best

    def _is_singled_out(self, copy: Sequence[Group | Vertex]) -> bool:
        """Whether `expand=` names this very copy, or something in it."""
        keys = [part.key for part in copy if isinstance(part, Group)]
        return any(f"{p}.".startswith(f"{key}.") for key in keys for p in self._expand)

    def _merge(self, parent: Group, copies: list[list[Group | Vertex]], start: int) -> Group:
        first, *others = [_vertices(copy) for copy in copies]
        is_parallel = True
        counts = {vertex: len(vertex.sources) for vertex in first}
        for vertices in others:
            for kept, twin in zip(first, vertices, strict=True):
                self._first[twin] = kept
                kept.twins += [twin, *twin.twins]
                carries = len(twin.sources) > counts[kept]  # where the first copy has a constant
                for source, view in twin.sources.items():
                    if source.index < first[0].index:
                        kept.sources.setdefault(source, view)
                    elif source.index < vertices[0].index:
                        is_parallel = False
                        if carries:
                            kept.carried[source] = None
        group = copies[0][0]
        if len(copies[0]) > 1 or not isinstance(group, Group):
            group = Group(f"{parent.key}#{start}", "", REPEAT, copies[0], first, parent)
            group.is_leaf = False
            for child in copies[0]:
                if isinstance(child, Group):
                    child.parent = group
        group.paths = tuple(getattr(copy[0], "path", "") if group.path else "" for copy in copies)
        group.is_parallel, group.weight = is_parallel, len(first) * len(copies)
        return group


def _vertices(parts: Sequence[Group | Vertex]) -> list[Vertex]:
    return [
        vertex
        for part in parts
        for vertex in (part.vertices if isinstance(part, Group) else [part])
    ]


def _wiring(parts: Sequence[Group | Vertex]) -> list[tuple[int, int]]:
    vertices = _vertices(parts)
    first = vertices[0].index
    return [
        (source.index - first, vertex.index - first)
        for vertex in vertices
        for source in vertex.sources
        if source.index >= first
    ]


def _least_copies(copies: list[list[Group | Vertex]]) -> int:
    """Two blocks of a list are worth folding; q, k and v, or two layers of an MLP, are not."""
    parts = copies[0]
    if all(isinstance(part, Vertex) or part.is_layer for part in parts):
        return 4 if len(parts) < 3 else 3 if len(parts) < 6 else 2
    if all(isinstance(part, Group) and part.is_compound for part in parts):
        return 3
    paths = [part.path for copy in copies[:2] for part in copy if isinstance(part, Group)]
    return 2 if len(parts) > 1 or all(path[-1:].isdigit() for path in paths) else 3
