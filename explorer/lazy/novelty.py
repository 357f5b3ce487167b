"""Says how a step's graph differs from the one before it."""

from __future__ import annotations

import weakref
from collections.abc import Iterator

import cachetools

from explorer.analysis.graph_diff import diff_graphs
from explorer.analysis.tables import plural
from explorer.execution.plan import Plan
from explorer.graph import Graph, Op, Source
from explorer.graph.names import few
from explorer.lazy.encoding import EncodedGraph

_PLACES_KEPT = 16
_MAX_CHANGES_LISTED = 3


class Novelty:
    def __init__(self) -> None:
        self._known: weakref.WeakSet[Plan] = weakref.WeakSet()
        self._by_line = cachetools.LRUCache[tuple[str, int], EncodedGraph](_PLACES_KEPT)
        self._latest: EncodedGraph | None = None

    def of(self, step: EncodedGraph, plan: Plan, cut_at: Source) -> list[str]:
        """Returns how a graph differs from the last one that was cut at the same line."""
        place = cut_at.file, cut_at.line
        earlier = self._by_line.get(place) or self._latest
        self._by_line[place] = self._latest = step
        if plan in self._known:
            return []
        self._known.add(plan)
        changes = _changes(earlier.graph if earlier else None, step.graph)
        return [*changes, *_dynamic_sizes(step.graph, plan)]


def _dynamic_sizes(graph: Graph, plan: Plan) -> Iterator[str]:
    pairs = zip(graph.inputs, plan.graph.inputs, strict=False)
    free = [f"{graph.names[x]} {y.type}" for x, y in pairs if not y.type.is_static]
    if any(not x.type.is_static for x in plan.graph.inputs):
        listed = f" ({few(free, 2)})" if free else ""
        yield f"its sizes are dynamic{listed}, so steps that differ only in those reuse it"


def _changes(before: Graph | None, after: Graph) -> list[str]:
    if before is None:
        return ["the first graph"]
    ops = diff_graphs(before, after)
    if 2 * len(ops.added) > len(after.ops) and 2 * len(ops.removed) > len(before.ops):
        return [f"a new graph of {plural(len(after.ops), 'op')}"]
    types = {before.names[x]: x.type for x in before.inputs}
    is_same_code = not ops.added and not ops.removed
    resized = [
        f"input {name} {types[name]} → {x.type}"
        for x in after.inputs
        if types.get(name := after.names[x], x.type) != x.type
        and (is_same_code or x in after.weights)
    ]
    changed = [f"{new.name} at {new.source}: {how}" for _, new, how in ops.changed]
    found = [
        *_listed("added", ops.added),
        *_listed("removed", ops.removed),
        *resized[:_MAX_CHANGES_LISTED],
    ]
    told = 1 if resized else _MAX_CHANGES_LISTED  # the rest follow from the inputs
    found += changed[:told]
    if len(changed) > told:
        found.append(f"{plural(len(changed) - told, 'more op')} changed")
    if not found and len(before.outputs) != len(after.outputs):
        counts = f"{len(before.outputs)} → {len(after.outputs)}"
        found.append(f"{counts} tensors are still alive, and so are outputs")
    return found or ["the same ops, with other inputs, outputs or options"]


def _listed(verb: str, ops: list[Op]) -> Iterator[str]:
    if ops:
        names = few((op.name.split(".")[:2][-1] for op in ops), _MAX_CHANGES_LISTED)
        places = few((op.source.place for op in ops), 2)
        yield f"{plural(len(ops), 'op')} {verb} ({names}) at {places}"
