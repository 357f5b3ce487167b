"""Finds the parts of a model that decide what a figure of it should open, and leave closed."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from explorer.drawing.structure import labels
from explorer.drawing.structure.outline import PHASE, Group, is_sum
from explorer.drawing.structure.plumbing import base_name
from explorer.drawing.structure.vertices import Vertex, readers_of

_BACKBONE_NAMES = ("backbone", "body", "trunk")
_MAX_ADAPTER_OPS = 12  # ops
_MIN_BLOCKS = 4  # residual ones, in a backbone
_MIN_LAYERS = 4  # with weights, that follow a backbone


def _count(vertices: Iterable[Vertex]) -> int:
    return sum(1 + len(vertex.folded_copies) for vertex in vertices)


def backbone(root: Group, residuals: Collection[Vertex]) -> list[Group]:
    """Returns the stock network that a detector or the like starts with, and all its modules."""
    total = _count([x for x in root.vertices if labels.is_weighted(x)])
    found: list[Group] = []
    for group in root.descendants():
        sums = [x for x in group.vertices if x in residuals]
        layers = _count([x for x in group.vertices if labels.is_weighted(x)])
        if group.copies > 1 or _count(sums) < _MIN_BLOCKS or total - layers < _MIN_LAYERS:
            continue
        inside = set(group.vertices)
        outside = [x for x in root.vertices if x not in inside]
        earlier = [x for x in outside if x.index < group.vertices[0].index and x.inputs and x.op]
        blocks = {x.origin.scopes[-1].kind for x in sums}
        is_shared = any(x.origin.scopes[-1].kind in blocks for x in outside if x.origin.scopes)
        attends = any("head" in x.remark for x in group.vertices)
        is_named = any(
            x.path.rpartition(".")[2] in _BACKBONE_NAMES for x in (*group.ancestors(), group)
        )
        if not (earlier or is_shared) and (is_named or not attends):
            # Of nested ones, the outermost that holds no more layers than the innermost.
            is_same = found and layers == _count(filter(labels.is_weighted, found[0].vertices))
            found = found if is_same else [group, *group.descendants()]
    return found


def pyramid(root: Group) -> list[Group]:
    """Returns the modules to open for a feature pyramid to show, its own first."""
    readers = readers_of(root.vertices)
    for neck in (root, *root.descendants()):
        own = [x for x in neck.children if isinstance(x, Vertex) and len(x.preds) == 2]
        merges = [x for x in own if any("upsample" in base_name(y.name) for y in x.preds)]
        if len(merges) < 2 or neck.copies > 1:
            continue
        taps = set()
        for vertex in (x for merge in merges for x in merge.preds if "upsample" not in x.name):
            while len(readers[vertex]) == len(vertex.preds) == 1:
                [vertex] = vertex.preds
            taps.add(vertex)
        stages = [x for x in root.descendants() if len(taps.intersection(x.vertices)) > 1]
        return [x for x in (neck, *stages) if x is not root]
    return []


def adapter(root: Group, trainable: Mapping[int, bool]) -> Group | None:
    """Returns the first module that sets two trainable layers beside a frozen one, as LoRA does."""
    if all(trainable.values()):
        return None
    for group in root.descendants():
        is_small = group.path and len(group.vertices) < _MAX_ADAPTER_OPS
        layers = filter(labels.is_weighted, group.vertices if is_small else ())
        weights = ([trainable[n] for n in x.inputs if n in trainable] for x in layers)
        if sorted(map(any, weights)) == [False, True, True] and any(map(is_sum, group.vertices)):
            return group
    return None


def towers(group: Group, closed: Collection[Group]) -> list[Group]:
    """Returns two stacks of blocks side by side, of which the second has an input of its own."""
    stacks = [
        part
        for part in group.children
        if isinstance(part, Group)
        and part.copies == 1
        and part.kind != PHASE
        and part not in closed
        if any(x.copies > 1 and not x.is_layer and x not in closed for x in part.descendants())
    ]
    if len(stacks) != 2:
        return towers(stacks[0], closed) if len(stacks) == 1 else []
    first, second = ({x for vertex in stack.vertices for x in vertex.preds} for stack in stacks)
    inputs = [
        {x for x in own - other if x.kind == "input"}
        for own, other in ((first, second), (second, first))
    ]
    return stacks if inputs[1] and (inputs[0] or second & set(stacks[0].vertices)) else []
