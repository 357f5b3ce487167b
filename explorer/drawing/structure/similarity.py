"""Tells whether two parts of a graph compute the same thing, their plumbing included."""

import enum
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from explorer.drawing.structure import labels
from explorer.drawing.structure.outline import Group, vertices_of
from explorer.drawing.structure.plumbing import base_name, is_data_movement, is_in_linear
from explorer.drawing.structure.vertices import Vertex
from explorer.graph import Graph, Op, Value, exact, map_leaves
from explorer.recording.host import Blank, GeneratorRef

# A loop's iterations take one slice after another, so only the axis is compared.
_PIECES = ("select", "slice", "select_scatter", "slice_scatter")
_RESHAPES = ("view", "unsafe_view", "squeeze", "unsqueeze", "clone")
_TAKE_SIZES = ("view", "expand", "conv", "pool", "norm", "upsample", "pad", "zeros", "empty")


_ZEROS = -1  # the value number of a loop's zero state, where later iterations take a tensor


class Similarity(enum.Enum):
    """What may differ between copies. Each value is its caption."""

    EXACT = ""
    CONSTANTS = "constants differ"
    SIZES = "sizes differ"


class BlockComparer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._numbers: dict[Any, int] = {}
        self._forms: dict[tuple[int, Similarity], int] = {}
        self._known: dict[Any, int] = {}

    def similarity(self, copies: Sequence[Sequence[Group | Vertex]]) -> Similarity | None:
        """Returns the strictest similarity that holds for all the copies, or None."""
        return next((x for x in Similarity if len({self.key(c, x) for c in copies}) == 1), None)

    def key(self, parts: Sequence[Group | Vertex], similarity: Similarity) -> int:
        """Returns a number that is equal for parts with the same ops, constants and wiring."""
        if (asked := (*parts, similarity)) not in self._known:
            self._known[asked] = self._key(parts, similarity)
        return self._known[asked]

    def _key(self, parts: Sequence[Group | Vertex], similarity: Similarity) -> int:
        ops, positions = self._graph.ops, self._positions(parts)
        own, kinds = set(positions), {x.kind for x in parts if isinstance(x, Group)}
        places: dict[Value, int] = {}
        count = itertools.count()

        def place(value: Value) -> int:
            """Numbers a value. A view is numbered by its base, since equal views are shared."""
            views = []
            while value not in places and (view := self._views.get(value)) is not None:
                # Reshaping back gives the root itself, so a block may read both it and its view.
                is_followed = view in own or base_name(ops[view].name) in ("view", "unsafe_view")
                if value in self._masks or not (is_followed or self._is_shared(view, kinds)):
                    break
                views += [] if _is_reshape(ops[view]) else [(value, view)]
                value = ops[view].operands[0]
            if value not in places:
                is_mask = (
                    similarity is not Similarity.SIZES and self._masks.get(value, _ZEROS) != _ZEROS
                )
                origin = ("mask", self._masks[value]) if is_mask else ("taken", next(count))
                places[value] = self._number(*origin)
            number = places[value]
            for result, view in reversed(views):
                number = places[result] = self._number(self._form(view, similarity), number)
            return number

        read, found = {x for position in positions for x in ops[position].operands}, []
        for position in positions:
            op = ops[position]
            if not op.results or op.results[0] not in self._views:
                used = op.operands[-2:] if is_in_linear(op, "addmm") else op.operands
                found.append((self._form(position, similarity), *map(place, used)))
                places |= {x: self._number("made", next(count)) for x in op.results}
            elif op.results[0] not in read and not _is_reshape(op):
                found.append((place(op.results[0]),))
        return self._number(*found)

    @functools.cached_property
    def _views(self) -> dict[Value, int]:
        """The position of the op that makes each view."""
        return {
            op.results[0]: position
            for position, op in enumerate(self._graph.ops)
            if labels.is_recorded(op) and len(op.results) == 1
            if (is_data_movement(op.name) and len(op.operands) == 1) or is_in_linear(op, "add")
        }

    @functools.cached_property
    def _producers(self) -> Mapping[Value, Op]:
        return self._graph.producers()

    def _is_shared(self, view: int, kinds: set[str]) -> bool:
        """Whether the view is of a weight, or of an input to another block of these kinds."""
        op = self._graph.ops[view]
        blocks = {x for x in op.source.scopes if x.kind in kinds}
        value = op.operands[0]
        while value in self._views:
            value = self._producers[value].operands[0]
        root = self._producers.get(value)
        is_passed = bool(blocks) and not (root and blocks <= set(root.source.scopes))
        return is_passed or value in self._graph.weights

    def _positions(self, parts: Sequence[Group | Vertex]) -> list[int]:
        """Returns the parts' op positions, without plumbing that runs outside their modules."""
        ops, found = self._graph.ops, []
        for part in parts:
            scope = part.scope if isinstance(part, Group) and part.path else None
            for vertex in vertices_of([part]):
                for own, *plumbing in (x.ops for x in vertex.all_copies if x.ops):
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
        """A value number for each tensor that depends on no input, such as a causal mask."""
        masks: dict[Value, int] = {}
        for position, op in enumerate(self._graph.ops):
            operands = op.operands
            if op.target is not None and op.kind.name == "PURE" and masks.keys() >= set(operands):
                key = self._form(position, Similarity.EXACT), *map(masks.get, operands)
                is_zero = "zeros" in op.name or (
                    is_data_movement(op.name) and set(key[1:]) == {_ZEROS}
                )
                for index, result in enumerate(op.results):
                    masks[result] = _ZEROS if is_zero else self._number(key, index)
        return masks

    def _form(self, position: int, similarity: Similarity) -> int:
        if (position, similarity) not in self._forms:
            op = self._graph.ops[position]
            types = () if similarity is Similarity.SIZES else [x.type for x in op.results]
            is_linear = is_in_linear(op, "mm", "addmm")
            what = ["linear"] if is_linear else [op.name, _constants(op, similarity)]
            if is_linear and similarity is not Similarity.SIZES:
                what.append(op.operands[-1].type)
            form = self._number(*what, op.tier, *types)
            self._forms[position, similarity] = form
        return self._forms[position, similarity]

    def _number(self, *key: Any) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _is_reshape(op: Op) -> bool:
    """Whether the op only reshapes, which its reader's types already show."""
    return is_in_linear(op, "add") or base_name(op.name) in _RESHAPES


def _constants(op: Op, similarity: Similarity) -> Any:
    if not labels.is_recorded(op):
        return op.kwargs.get("label")
    name, args = base_name(op.name), op.args
    if name in _PIECES:
        args = args[: 3 if name.endswith("scatter") else 2]
    if similarity is Similarity.SIZES and any(word in name for word in _TAKE_SIZES):
        return None
    has_any_numbers = similarity is Similarity.CONSTANTS and name in labels.SIGNS

    def key(leaf: Any) -> Any:
        if type(leaf) is Value:
            return None if similarity is Similarity.SIZES else leaf.type
        return type(leaf) if has_any_numbers or type(leaf) in (Blank, GeneratorRef) else exact(leaf)

    return map_leaves(key, (args, *op.kwargs.items()))
