"""Checks the invariants of a graph, and of a pass's changes to one."""

from __future__ import annotations

from collections.abc import Iterator

from explorer.graph.model import Graph, Op


def violations(graph: Graph) -> Iterator[str]:
    defined, constant = set(graph.inputs), set(graph.constants)
    for op in graph.ops:
        if not defined.issuperset(op.operands):
            yield f"{op.name} takes a value that is not defined before it"
        if not defined.isdisjoint(op.results):
            yield f"{op.name} defines a value again"
        if not op.handles or list(op.handles) != sorted(set(op.handles)):
            yield f"{op.name} needs handles, in ascending order, and has {op.handles}"
        for region in op.regions:
            yield from (f"in a region of {op.name}, {found}" for found in violations(region))
        defined.update(op.results)
        if op.is_rewritable and constant.issuperset(op.operands):
            constant.update(op.results)
    if not defined.issuperset(graph.outputs):
        yield "an output is not defined"
    if not constant.issuperset(graph.at_load):
        yield "a value that is to be computed at load can change from call to call"


def rewrite_violations(before: Graph, after: Graph) -> Iterator[str]:
    yield from violations(after)
    if after.inputs != before.inputs:
        yield "the inputs have changed"
    if [x.type for x in after.outputs] != [x.type for x in before.outputs]:
        yield "the outputs' types have changed"
    if not _handles(after) <= _handles(before):
        yield "an op has a handle that is not in the original graph"
    if list(map(_identity, _fixed_ops(after))) != list(map(_identity, _fixed_ops(before))):
        yield "an op that no pass may rewrite is changed, moved or gone"


def _handles(graph: Graph) -> set[int]:
    return {handle for op in graph.all_ops for handle in op.handles}


def _fixed_ops(graph: Graph) -> Iterator[Op]:
    return (op for op in graph.ops if not op.is_rewritable)


def _identity(op: Op) -> tuple[object, ...]:
    return op.target, op.handles, op.results
