"""Keeps offsets into buffers from crossing the border of a loop or a branch.

IREE packs several tensors into one buffer, and passes their offsets along with them. Two of its
bugs then lose an offset where paths meet. Its range analysis takes one that follows a large dynamic
size to be the constant on the other path. And its VM may give an offset the register of a constant
that is still in use.
"""

from __future__ import annotations

from dataclasses import replace

from explorer.graph import Graph, Op, Value
from explorer.lowering.passes.barriers import inserted, part_of
from explorer.lowering.primitives import OWN_BUFFER
from explorer.recording.ops.control_flow import COND
from explorer.target import Target


def hide_offsets(graph: Graph, target: Target) -> Graph:
    return _with_barriers(graph) if any(op.regions for op in graph.ops) else graph


def _barrier(value: Value, origin: Op) -> list[Op]:
    return [part_of(origin, OWN_BUFFER.name, OWN_BUFFER, (value,), value.type)]


def _hidden(graph: Graph) -> set[Value]:
    return {op.results[0] for op in graph.ops if op.target is OWN_BUFFER}


def _with_barriers(graph: Graph) -> Graph:
    def with_regions(op: Op) -> Op:
        first, last = map(_with_barriers, op.regions)
        first = _with_hidden_outputs(first, op) if op.target is COND else first
        return replace(op, regions=(first, _with_hidden_outputs(last, op)))

    graph = replace(graph, ops=tuple(with_regions(op) if op.regions else op for op in graph.ops))
    loops, hidden = [op for op in graph.ops if op.regions and op.target is not COND], _hidden(graph)
    carried = ((op, n) for op in loops for n in range(len(op.results)))
    return inserted(graph, ((op, n) for op, n in carried if op.operands[n] not in hidden), _barrier)


def _with_hidden_outputs(region: Graph, origin: Op) -> Graph:
    barriers = {x: _barrier(x, origin)[0] for x in region.outputs if x not in _hidden(region)}
    outputs = tuple(barriers[x].results[0] if x in barriers else x for x in region.outputs)
    return replace(region, ops=(*region.ops, *barriers.values()), outputs=outputs)
