"""Opens the regions of ops into the graph around them, each in a frame of its own."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from explorer.drawing.structure.plumbing import base_name
from explorer.graph import Graph, Op, Scope, Value
from explorer.graph.names import join_path, unique

REGION = "<region>"  # the kind of a frame's scope, whose `settings` are its title
_TITLES = {"cond": ("then", "else"), "while_loop": ("while", "do")}


def with_regions_opened(graph: Graph) -> Graph:
    """An op with regions follows their ops, and joins what they give."""
    if len(graph.all_ops) == len(graph.ops):
        return graph
    return replace(graph, ops=tuple(_opened(graph, {}, (), graph.module_paths())))


def _opened(
    graph: Graph,
    given: Mapping[Value, Value],
    frames: tuple[tuple[int, Scope], ...],
    paths: set[str],
) -> Iterator[Op]:
    """Each of the `frames` has its place among an op's scopes."""
    for op in graph.ops:
        scopes = list(op.source.scopes)
        for place, frame in frames:
            scopes.insert(place, frame)
        sources = (replace(op.source, scopes=tuple(scopes)), *op.sources[1:])
        op = op.with_operands(lambda x: given.get(x, x), sources=sources)
        if not op.regions:
            yield op
            continue
        passed = max(len(region.inputs) for region in op.regions)
        joined = list(op.operands[: len(op.operands) - passed])
        titles = itertools.chain(_TITLES.get(base_name(op.name), ()), itertools.repeat("region"))
        for region, title in zip(op.regions, titles, strict=False):
            paths.add(path := unique(join_path(op.source.module, title), paths))
            inputs = dict(zip(region.inputs[::-1], op.operands[::-1], strict=False))
            inner = len(scopes), Scope(path, REGION, title)
            yield from _opened(region, inputs, (*frames, inner), paths)
            joined += (inputs.get(x, x) for x in region.outputs)
        yield replace(op, args=tuple(joined), regions=())
