"""Tells whether two stretches of a graph compute alike, their plumbing included."""

import enum
import functools
from collections.abc import Sequence
from typing import Any

from explorer.drawing.structure import labels
from explorer.drawing.structure.outline import Group, vertices_of
from explorer.drawing.structure.plumbing import base_name
from explorer.drawing.structure.vertices import Vertex
from explorer.graph import Graph, Op, Value, exact, map_leaves
from explorer.recording.host import Blank, GeneratorRef

# The turns of a loop take one piece after another, so only the axis counts.
_PIECES = ("select", "slice", "select_scatter", "slice_scatter")
_TAKE_SIZES = ("view", "expand", "conv", "pool", "norm", "upsample", "pad", "zeros", "empty")


class Likeness(enum.Enum):
    """What may differ. Each value is the words for it."""

    EXACT = ""
    CONSTANTS = "constants differ"
    SIZES = "sizes differ"


class Comparer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._numbers: dict[Any, int] = {}
        self._forms: dict[tuple[int, Likeness], int] = {}
        self._known: dict[Any, int] = {}

    def likeness(self, copies: Sequence[Sequence[Group | Vertex]]) -> Likeness | None:
        """The closest that holds for them all, if any does."""
        return next((x for x in Likeness if len({self.key(c, x) for c in copies}) == 1), None)

    def key(self, parts: Sequence[Group | Vertex], likeness: Likeness) -> int:
        """Equal for stretches with the same ops, on the same constants, wired alike."""
        if (asked := (*parts, likeness)) not in self._known:
            self._known[asked] = self._key(parts, likeness)
        return self._known[asked]

    def _key(self, parts: Sequence[Group | Vertex], likeness: Likeness) -> int:
        places: dict[Value, Any] = {}
        ops = []
        for position in self._positions(parts):
            op = self._graph.ops[position]
            for x in op.operands:
                if x not in places:
                    is_mask = likeness is not Likeness.SIZES and x in self._masks
                    places[x] = ("mask", self._masks[x]) if is_mask else ("taken", len(places))
            ops.append((self._form(position, likeness), *(places[x] for x in op.operands)))
            for x in op.results:
                places[x] = len(places)
        return self._number(*ops)

    def _positions(self, parts: Sequence[Group | Vertex]) -> list[int]:
        """Plumbing that merely leads up to a module is not that module's."""
        ops, found = self._graph.ops, []
        for part in parts:
            scope = part.scope if isinstance(part, Group) and part.path else None
            for vertex in vertices_of([part]):
                for own, *plumbing in (x.ops for x in (vertex, *vertex.twins) if x.ops):
                    found.append(own)
                    found += (
                        x
                        for x in (plumbing if labels.is_recorded(ops[own]) else ())
                        if not self._masks.keys() >= set(ops[x].results)
                        if scope is None or scope in ops[x].source.scopes
                    )
        is_recorded = not found or labels.is_recorded(ops[found[0]])
        return sorted(found) if is_recorded else found

    @functools.cached_property
    def _masks(self) -> dict[Value, int]:
        """A value number for each tensor that is made of nothing, such as a causal mask."""
        masks: dict[Value, int] = {}
        for position, op in enumerate(self._graph.ops):
            operands = op.operands
            if op.target is not None and op.kind.name == "PURE" and masks.keys() >= set(operands):
                key = self._form(position, Likeness.EXACT), *map(masks.get, operands)
                masks.update((x, self._number(key, i)) for i, x in enumerate(op.results))
        return masks

    def _form(self, position: int, likeness: Likeness) -> int:
        if (position, likeness) not in self._forms:
            op = self._graph.ops[position]
            types = () if likeness is Likeness.SIZES else [x.type for x in op.results]
            form = self._number(op.name, op.tier, _constants(op, likeness), *types)
            self._forms[position, likeness] = form
        return self._forms[position, likeness]

    def _number(self, *key: Any) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _constants(op: Op, likeness: Likeness) -> Any:
    if not labels.is_recorded(op):
        return op.kwargs.get("label")
    name, args = base_name(op.name), op.args
    if name in _PIECES:
        args = args[: 3 if name.endswith("scatter") else 2]
    if likeness is Likeness.SIZES and any(word in name for word in _TAKE_SIZES):
        return None
    has_any_numbers = likeness is Likeness.CONSTANTS and name in labels.SIGNS

    def key(leaf: Any) -> Any:
        if type(leaf) is Value:
            return None if likeness is Likeness.SIZES else leaf.type
        return type(leaf) if has_any_numbers or type(leaf) in (Blank, GeneratorRef) else exact(leaf)

    return map_leaves(key, (args, *op.kwargs.items()))
