"""Inlines the regions of ops into the graph around them, each in a frame of its own."""

from __future__ import annotations

import collections
import itertools
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from explorer.drawing.structure.plumbing import ALIAS, base_name
from explorer.graph import Block, Graph, Op, Scope, Value
from explorer.graph.names import join_path

REGION = "<region>"  # the settings of a frame's scope, whose kind is its title
_TITLES = {"cond": ("then", "else"), "while_loop": ("while", "do")}

Scopes = tuple[Scope, ...]


def with_regions_opened(graph: Graph) -> Graph:
    """Inlines all regions. An op follows its regions' ops, and takes their results as operands."""
    if not any(op.regions for op in graph.ops):
        return graph
    return replace(graph, ops=tuple(_Opener(graph).ops(graph.ops, {}, (), ())))


class _Opener:
    def __init__(self, graph: Graph) -> None:
        self._counts = collections.Counter(graph.module_paths())

    def ops(
        self, ops: Sequence[Op], given: Mapping[Value, Value], frames: Scopes, outer: Scopes
    ) -> Iterator[Op]:
        """Yields the inlined ops. `frames` replace the `outer` scopes of the enclosing op."""
        for op in ops:
            own = op.source.scopes
            shared = sum(itertools.takewhile(bool, map(operator.eq, own, outer)))
            scopes = (*frames, *own[shared:])
            sources = (replace(op.source, scopes=scopes), *op.sources[1:])
            op = op.with_operands(lambda x: given.get(x, x), sources=sources)
            if not op.regions:
                yield op
            elif isinstance(op.regions[0], Block):
                yield from self._of_mlir(op, own)
            else:
                yield from self._of_recorded(op, own)

    def _of_recorded(self, op: Op, outer: Scopes) -> Iterator[Op]:
        passed = max(len(region.inputs) for region in op.regions)
        joined = list(op.operands[: len(op.operands) - passed])
        titles = itertools.chain(_TITLES.get(base_name(op.name), ()), itertools.repeat("region"))
        for region, title in zip(op.regions, titles, strict=False):
            inputs = dict(zip(region.inputs[::-1], op.operands[::-1], strict=False))
            yield from self.ops(region.ops, inputs, self._framed(op.source.scopes, title), outer)
            joined += (inputs.get(x, x) for x in region.outputs)
        yield replace(op, args=tuple(joined), regions=())

    def _of_mlir(self, op: Op, outer: Scopes) -> Iterator[Op]:
        blocks = [x for x in op.regions if isinstance(x, Block)]
        frames = {tuple[str, ...](): op.source.scopes}
        for block in blocks:
            for depth, title in enumerate(block.titles):
                if (titles := block.titles[: depth + 1]) not in frames:
                    frames[titles] = self._framed(frames[titles[:-1]], title)
            yield from self.ops(block.entry, {}, frames[block.titles[:1]], outer)
            yield from self.ops(block.ops, {}, frames[block.titles], outer)
        if (gives := blocks[-1].gives) is None:
            joined = (x for block in blocks for x in block.outputs)
            yield replace(op, args=(*op.args[0], *joined), regions=())
        for result, values in zip(op.results, gives or (), strict=False):
            yield Op(ALIAS, values, (result,), sources=op.sources)

    def _framed(self, scopes: Scopes, title: str) -> Scopes:
        """Adds a frame's scope. Its path is its title's first word, such as "for" or "for_2"."""
        word = re.sub(r"\W+", "_", title.lstrip("@^").split(" ")[0].rpartition(".")[2])
        path = join_path(scopes[-1].path if scopes else "", word)
        self._counts[path] += 1
        suffix = f"_{self._counts[path]}" if self._counts[path] > 1 else ""
        return (*scopes, Scope(path + suffix, title, REGION))
