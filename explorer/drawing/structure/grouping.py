"""Gathers the members of an author's group, so that one frame can go around them."""

import itertools
from collections.abc import Callable, Sequence

from explorer.drawing.structure.outline import USER_GROUP
from explorer.drawing.structure.vertices import Vertex
from explorer.graph import Scope


def grouped(
    vertices: Sequence[Vertex], name: str, level_of: Callable[[Vertex], int | None]
) -> list[Vertex]:
    """Returns the vertices, reordered, with a scope of this name around the members.

    `level_of` gives a member's number of scopes outside the group. Members in blocks that stand
    beside each other get a frame in each block.
    """
    for vertex in vertices:  # inputs and outputs lack the scope of the model itself
        vertex.scopes = tuple(scope for scope in vertex.scopes if scope.path)
    levels = {vertex: level for vertex in vertices if (level := level_of(vertex)) is not None}
    homes = {vertex: (vertex.origin.phase, vertex.scopes[:n]) for vertex, n in levels.items()}
    parents = sorted(dict.fromkeys(homes.values()), key=lambda home: len(home[1]))
    if all(a[0] == b[0] and a[1] == b[1][: len(a[1])] for a, b in itertools.pairwise(parents)):
        homes = dict.fromkeys(homes, parents[0]) if parents else {}
    ordered = list(vertices)
    for home in dict.fromkeys(homes.values()):
        parent = home[1]
        members = dict.fromkeys(vertex for vertex in levels if homes[vertex] == home)
        start, end = ordered.index(next(iter(members))), ordered.index(next(reversed(members))) + 1
        before, inside, after = _gathered(ordered[start:end], members, len(parent))
        ordered[start:end] = [*before, *inside, *after]
        for vertex in inside:
            if vertex in members or vertex.scopes == parent:
                vertex.is_named = True
                own = vertex.scopes[levels.get(vertex, len(parent)) :]
                vertex.scopes = (*parent, Scope(name, USER_GROUP), *own)
    return ordered


def _gathered(
    stretch: list[Vertex], members: dict[Vertex, None], level: int
) -> tuple[list[Vertex], list[Vertex], list[Vertex]]:
    """Splits a run into what can go before, among and after the members. Modules stay whole."""

    def unit(vertex: Vertex) -> object:
        return vertex if vertex in members else vertex.scopes[level : level + 1] or vertex

    units = [list(run) for _, run in itertools.groupby(stretch, unit)]
    below, above = set(members), set(members)
    for run in units:
        below.update(run if any(not below.isdisjoint(x.preds) for x in run) else ())
    for run in reversed(units):
        if not above.isdisjoint(run):
            above.update(run, *(x.preds for x in run))
    return (
        [x for x in stretch if x not in below],
        [x for x in stretch if x in below and x in above],
        [x for x in stretch if x in below and x not in above],
    )
