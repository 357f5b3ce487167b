"""A graph that is edited in place, and that can be rebuilt as it was after any of its edits."""

from __future__ import annotations

import collections
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from explorer.errors import ExplorerError
from explorer.graph import Graph, Kind, Op, Source, Value, signature
from explorer.lowering.passes.rewriter import pruned


@dataclass(eq=False, repr=False)
class EditableOp:
    """An op of a graph that is being edited. It follows the replacements of its operands."""

    op: Op
    position: float  # no smaller than those of its operands' producers; infinite until it is used

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def target(self) -> Any:
        return self.op.target

    @property
    def args(self) -> tuple[Any, ...]:
        return self.op.args

    @property
    def kwargs(self) -> Mapping[str, Any]:
        return dict(self.op.kwargs)

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.op.operands

    @property
    def results(self) -> tuple[Value, ...]:
        return self.op.results

    @property
    def result(self) -> Value:
        if len(self.results) != 1:
            raise ExplorerError(
                f"{self.name} has {len(self.results)} results. Choose one from .results"
            )
        return self.results[0]

    @property
    def key(self) -> Hashable:
        """A key that is equal for two ops only if they surely give the same results."""
        return (signature(self.op), self.operands) if self.op.kind is Kind.PURE else self

    @property
    def source(self) -> Source:
        return self.op.source

    def __repr__(self) -> str:
        return repr(self.op)


class MutableGraph:
    def __init__(self, graph: Graph) -> None:
        self.original, self.outputs = graph, graph.outputs
        self._is_output = set(graph.outputs).__contains__
        self.nodes = [EditableOp(op, position) for position, op in enumerate(graph.ops)]
        self.producers = {x: node for node in self.nodes for x in node.results}
        # Only live nodes count as users. The inner dicts are ordered sets.
        self.users: dict[Value, dict[EditableOp, None]] = collections.defaultdict(dict)
        self._live = set(self.nodes)
        for node in self.nodes:
            for operand in node.operands:
                self.users[operand][node] = None
        self._history = [(node, node.op, node.position) for node in self.nodes]
        self._edits: list[tuple[int, tuple[Value, ...]]] = []  # the history's length, the outputs
        self.edited_handles: list[frozenset[int]] = []  # of the ops that each edit replaced

    def is_live(self, node: EditableOp) -> bool:
        return node in self._live

    def is_used(self, value: Value) -> bool:
        return bool(self.users[value]) or self._is_output(value)

    def insert(self, graph: Graph, operands: Sequence[Value]) -> dict[Value, Value]:
        """Adds a copy of the graph's ops, which stay dead until a replacement uses them. Returns
        the copy of each of its values."""
        values = dict(zip(graph.inputs, operands, strict=True))
        for op in graph.ops:
            values.update((x, Value(x.type)) for x in op.results)
            results = tuple(values[x] for x in op.results)
            node = EditableOp(op.with_operands(values.__getitem__, results=results), math.inf)
            self.nodes.append(node)
            self.producers.update(dict.fromkeys(results, node))
        return values

    def effect_in_the_way(self, old: Iterable[Value], needed: Iterable[Value]) -> EditableOp | None:
        """Returns an op that cannot move, and would have to for `needed` to be ready at `old`."""
        start = min(map(self._position, old))
        late = (x for x in self._ancestors(needed, start) if x.position > start)
        return next((x for x in late if not x.op.is_rewritable), None)

    def replace(self, pairs: Sequence[tuple[Value, Value]], origins: Iterable[Op] = ()) -> None:
        """Makes the users of each old value take the new one, but for those that the new one is
        computed from. New ops stand for the `origins`, and for the ops that are left unused."""
        origins, fresh = list(origins), list[EditableOp]()
        for old, new in pairs:
            start = self._position(old)
            late = self._ancestors([new], start)
            users = [x for x in self.users[old] if x not in late]
            if old is new or not (users or self._is_output(old)):
                continue
            fresh += (x for x in late if x.position == math.inf)
            origins += (x.op for x in ([self.producers[old]] if old in self.producers else users))
            for node in late:
                self._update(node, node.op, start)
            self._redirect(users, old, new)
            self._revive(new)
            origins += self._bury(old)
            self._merge_sources(old, new)
        if origins:
            for node in fresh:
                self._update(node, _standing_for(node.op, origins), node.position)
            self._edits.append((len(self._history), self.outputs))
            self.edited_handles.append(frozenset(h for op in origins for h in op.handles))

    def graph(self, edits: int | None = None) -> Graph:
        """Returns the graph after so many edits, by default all."""
        if not (made := self._edits[:edits]):
            return self.original
        length, outputs = made[-1]
        states = {node: (op, position) for node, op, position in self._history[:length]}
        ops = [op for op, _ in sorted(states.values(), key=lambda state: state[1])]
        return pruned(replace(self.original, ops=_operands_first(ops), outputs=outputs))

    def _position(self, value: Value) -> float:
        return self.producers[value].position if value in self.producers else -1

    def _ancestors(self, values: Iterable[Value], start: float) -> dict[EditableOp, None]:
        """Returns the producers of the values, and their ancestors, from position `start` on."""
        found: dict[EditableOp, None] = {}
        queue = list(values)
        for value in queue:
            node = self.producers.get(value)
            if node and node.position >= start and node not in found:
                found[node] = None
                queue += node.operands
        return found

    def _update(self, node: EditableOp, op: Op, position: float) -> None:
        node.op, node.position = op, position
        self._history.append((node, op, position))

    def _redirect(self, users: Sequence[EditableOp], old: Value, new: Value) -> None:
        def swap(value: Value) -> Value:
            return new if value is old else value

        for node in users:
            self._update(node, node.op.with_operands(swap), node.position)
            del self.users[old][node]
            self.users[new][node] = None
        if self._is_output(old):
            self.outputs = tuple(map(swap, self.outputs))
            self._is_output = set(self.outputs).__contains__

    def _revive(self, value: Value) -> None:
        queue = [value]
        for each in queue:
            if (node := self.producers.get(each)) and node not in self._live:
                self._live.add(node)
                queue += node.operands
                for operand in node.operands:
                    self.users[operand][node] = None

    def _bury(self, value: Value) -> list[Op]:
        """Marks as dead the ops that only this value needed, and returns them."""
        queue, dead = [value], []
        for each in queue:
            node = self.producers.get(each)
            is_removable = node and node in self._live and node.op.kind is Kind.PURE
            if node and is_removable and not any(map(self.is_used, node.results)):
                self._live.remove(node)
                dead.append(node.op)
                queue += node.operands
                for operand in node.operands:
                    self.users[operand].pop(node, None)
        return dead

    def _merge_sources(self, old: Value, new: Value) -> None:
        """An op that takes the place of its duplicate stands for both."""
        first, second = self.producers.get(new), self.producers.get(old)
        if first and second and first.op.is_rewritable and first.op.handle < second.op.handle:
            is_same = first.operands == second.operands
            if is_same and signature(first.op) == signature(second.op):
                self._update(first, _standing_for(first.op, [first.op, second.op]), first.position)


def _standing_for(op: Op, origins: Sequence[Op]) -> Op:
    """Returns the op with the handles and the sources of the `origins`."""
    handles = tuple(sorted({handle for x in origins for handle in x.handles}))
    in_order = sorted(origins, key=lambda x: x.handle)
    sources = tuple(dict.fromkeys(source for x in in_order for source in x.sources))
    regions = (replace(x, ops=tuple(_standing_for(y, origins) for y in x.ops)) for x in op.regions)
    return replace(op, handles=handles, sources=sources, regions=tuple(regions))


def _operands_first(ops: Sequence[Op]) -> tuple[Op, ...]:
    """Sorts the ops topologically, moving as few as it can."""
    producers = {x: op for op in ops for x in op.results}
    done: dict[Op, None] = {}
    stack = list(reversed(ops))
    while stack:
        needed = (producers[x] for x in reversed(stack[-1].operands) if x in producers)
        if waiting := [op for op in needed if op not in done]:
            stack += waiting
        else:
            done[stack.pop()] = None
    return tuple(done)
