"""The level of detail of a diagram, and the neighbours that share a node at that level."""

import collections
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from explorer.drawing.structure import captions, labels
from explorer.drawing.structure.outline import FUSED, PHASE, Group, is_sum, vertices_of
from explorer.drawing.structure.vertices import Vertex


@dataclass(frozen=True)
class Detail:
    """How much of an outline is drawn."""

    opened: frozenset[Group] = frozenset()
    frameless: frozenset[Group] = frozenset()
    in_place: frozenset[Group] = frozenset()  # open where they are, and never in a callout
    called_out: frozenset[Group] | None = None  # the author's callouts, and then no others
    drops_side_outputs: bool = (
        False  # leaves out the outputs that only expose an intermediate result
    )
    merges: bool = False  # closed neighbours of one class share a node, though their sizes differ
    fuses: bool = False  # a layer shares a node with the norm and the activation after it
    is_terse: bool = False  # leaves out the weights and paths that nobody chose
    fuses_sums: bool = False  # a residual sum shares a node with the norm after it
    drops_inner_shapes: bool = False  # leaves out the shapes in callouts, and those of side inputs


def fused(group: Group, detail: Detail, readers: Mapping[Vertex, int]) -> list[Group | Vertex]:
    """Returns the group's children, with a layer, norm and activation fused if `detail` asks."""
    parts: list[Group | Vertex] = []
    for part in group.children:
        last = parts[-1] if parts else None
        if (
            detail.fuses_sums
            and isinstance(last, Vertex)
            and _is_add_and_norm(last, part, detail, readers)
        ):
            assert isinstance(part, Group)
            parts[-1] = Group("", part.path, FUSED, [last, part], [last, *part.vertices], group)
            parts[-1].title = f"Add & {captions.kind_label(part)}"
            parts[-1].label = last.label
            continue
        if detail.fuses and isinstance(last, Group) and not {last, part} & detail.opened:
            layers = last.children if last.kind == FUSED else [last]
            vertices = part.vertices if isinstance(part, Group) else [part]
            both = Group("", last.path, FUSED, [*layers, part], last.vertices + vertices, group)
            end, is_single = last.vertices[-1], last.copies == getattr(part, "copies", 1) == 1
            is_only_reader = readers[end] == 1 and end in vertices[0].preds
            if is_only_reader and both.is_compound and is_single and _look_alike(last, part):
                both.label = last.label
                parts[-1] = both
                continue
        parts.append(part)
    return parts


def _is_add_and_norm(
    first: Vertex, second: Group | Vertex, detail: Detail, readers: Mapping[Vertex, int]
) -> bool:
    if isinstance(second, Vertex) or second in detail.opened or second.copies > 1:
        return False
    is_norm = second.is_layer and labels.role_of(second.kind) == "norm"
    is_only_reader = readers[first] == 1 and first in second.vertices[0].preds
    return is_norm and is_only_reader and is_sum(first) and _look_alike(first, second)


def _look_alike(first: Group | Vertex, second: Group | Vertex) -> bool:
    """Whether the author's labels and colours allow two parts to share a node."""
    colours = {vertex.colour for vertex in vertices_of([first, second])}
    return len(colours) == 1 and second.label in ("", first.label)


def runs(parts: list[Group | Vertex], detail: Detail) -> Iterator[list[Group | Vertex]]:
    """Yields the runs of parts that may share a node: closed, of one class, and in a chain."""

    def follows(part: Group | Vertex, last: Group | Vertex) -> bool:
        if isinstance(part, Vertex) or isinstance(last, Vertex):
            return False
        if len({(x.kind, x.title, x.label, x.colour) for x in (part, last)}) > 1:
            return False
        if any(x in detail.opened or x.is_layer or x.is_container for x in (part, last)):
            return False
        if not skipping.isdisjoint((part, last)):
            return False
        inside = set(last.vertices)
        return part.kind != PHASE and any(not inside.isdisjoint(x.preds) for x in part.vertices)

    run, skipping = parts[:1], _ends_of_skips(parts) if detail.merges else set()
    for part in parts[1:]:
        if not (detail.merges and follows(part, run[-1])):
            yield run
            run = []
        run.append(part)
    if run:
        yield run


def _ends_of_skips(parts: list[Group | Vertex]) -> set[Group]:
    """Returns the groups at both ends of each skip connection between different classes."""
    groups = [part for part in parts if isinstance(part, Group)]
    places = {vertex: place for place, group in enumerate(groups) for vertex in group.vertices}
    far: dict[Group, set[Group]] = collections.defaultdict(set)
    for vertex, place in places.items():
        for earlier in (places.get(source, place) for source in vertex.preds):
            if place - earlier > 1 and groups[place].kind != groups[earlier].kind:
                far[groups[earlier]].add(groups[place])
    return {x for source, ends in far.items() if len(ends) == 1 for x in (source, *ends)}
