"""Finds the parallel branches, such as an adapter, that the author has hidden as a whole.

An edge that ran through one would look like an identity shortcut, which the model does not have.
"""

import collections
from collections.abc import Collection, Iterable, Sequence

from explorer.drawing.structure.plumbing import base_name, scales_by_a_number
from explorer.graph import Graph, Op, Value

_JOINS = ("add", "sub", "mul", "cat", "stack")
_LAYERS = ("addmm", "mm", "bmm", "convolution")


def without_hidden_branches(
    graph: Graph, plumbing: Sequence[bool], removed: Collection[int]
) -> tuple[set[int], dict[int, tuple[Value, ...]]]:
    """Returns the positions of all ops to remove, and the operands that are left to each op that
    joins such a branch. A branch takes its scale factor with it, and a join that has no other use.
    """
    gone, left = set(removed), dict[int, tuple[Value, ...]]()
    if not removed:
        return gone, left
    finder = _BranchFinder(graph, plumbing, removed)
    for position, op in enumerate(graph.ops):
        name, kept = base_name(op.name), op.operands
        if name not in _JOINS or position in removed:
            continue
        for operand in op.operands[:0:-1] if name == "sub" else op.operands[::-1]:
            others = tuple(x for x in kept if x is not operand)
            if others and (branch := finder.hidden_branch(op, operand, others)):
                kept = left[position] = others
                gone |= branch | ({position} if len(kept) == 1 else set())
    return gone, left


class _BranchFinder:
    def __init__(self, graph: Graph, plumbing: Sequence[bool], removed: Collection[int]) -> None:
        self._graph, self._plumbing, self._removed = graph, plumbing, removed
        self._makers = {x: position for position, op in enumerate(graph.ops) for x in op.results}
        self._uses = collections.Counter(x for op in graph.ops for x in op.operands)
        self._uses.update(graph.outputs)

    def hidden_branch(self, join: Op, operand: Value, others: Iterable[Value]) -> set[int]:
        """Returns the ops that serve only this operand, if they hold a hidden layer, nothing else
        of them would show, and they start from a tensor that the other operands come from too."""
        ops, branch, queue = self._graph.ops, set[int](), [operand]
        taken = collections.Counter[Value]()
        for value in queue:
            taken[value] += 1
            position = self._makers.get(value)
            if position is None or any(taken[x] < self._uses[x] for x in ops[position].results):
                continue
            if not (
                position in self._removed
                or self._plumbing[position]
                or scales_by_a_number(ops[position])
            ):
                return set()
            branch.add(position)
            queue += ops[position].operands
        if not any(x in self._removed and base_name(ops[x].name) in _LAYERS for x in branch):
            return set()
        forks = {self._viewed(x) for x in taken if self._makers.get(x) not in branch}
        return set() if forks.isdisjoint(self._sources(others, join)) else branch

    def _viewed(self, value: Value) -> Value:
        while (position := self._makers.get(value)) is not None and self._plumbing[position]:
            if not (operands := self._graph.ops[position].operands):
                break
            value = operands[0]
        return value

    def _sources(self, values: Iterable[Value], join: Op) -> set[Value]:
        """Returns the data that the values are made from within the join's module."""
        scopes, queue = join.source.scopes, list(values)
        seen = set(queue)
        for value in queue:
            op = self._graph.ops[self._makers[value]] if value in self._makers else None
            if op and op.source.scopes[: len(scopes)] == scopes:
                queue += set(op.operands) - seen
                seen.update(op.operands)
        return {x for x in map(self._viewed, seen) if x not in self._graph.weights}
