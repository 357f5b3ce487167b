"""Finds and substitutes the symbolic sizes of ops and graphs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from explorer.graph.model import Graph, Op, Value
from explorer.graph.nests import leaves, map_arguments
from explorer.graph.types import Dim, Sizes, TensorType, is_symbolic, resolve


def symbols_of(op: Op) -> list[object]:
    shapes = [value.type.shape for value in (*op.operands, *op.results)]
    blanks = [x.geometry.shape for x in op.args if hasattr(x, "geometry")]
    mentioned = filter(is_symbolic, leaves((shapes, blanks, op.args, *op.kwargs.values())))
    inner = (x for region in op.regions for part in region.ops for x in symbols_of(part))
    return sorted({*inner, *(x for size in mentioned for x in size.free_symbols)}, key=str)


class Resizer:
    """Copies ops and graphs, with `convert` applied to each symbolic size."""

    def __init__(self, convert: Callable[[Dim], Dim]) -> None:
        self._convert = functools.cache(convert)
        self._values: dict[Value, Value] = {}

    @classmethod
    def to(cls, sizes: Sizes) -> Resizer:
        """Returns a resizer to concrete `sizes`. Data-dependent sizes not in it stay symbolic."""
        return cls(lambda dim: resolve(dim, sizes) if dim.free_symbols <= sizes.keys() else dim)

    def leaf(self, leaf: Any) -> Any:
        """Converts a value, or any other argument of an op."""
        if type(leaf) is Value:
            if leaf not in self._values:
                self._values[leaf] = Value(self.type(leaf.type))
            return self._values[leaf]
        if hasattr(leaf, "geometry"):
            return replace(leaf, geometry=leaf.geometry.map(self.leaf))
        return self._convert(leaf) if is_symbolic(leaf) else leaf

    def type(self, type: TensorType) -> TensorType:
        return TensorType(tuple(map(self.leaf, type.shape)), type.dtype)

    def op(self, op: Op) -> Op:
        args, kwargs = map_arguments(self.leaf, op.args, op.kwargs)
        results, regions = tuple(map(self.leaf, op.results)), tuple(map(self.graph, op.regions))
        return replace(op, args=args, kwargs=kwargs, results=results, regions=regions)

    def graph(self, graph: Graph) -> Graph:
        """Converts a recorded graph. Its conditions are dropped, being about the old sizes."""
        return Graph(
            tuple(map(self.leaf, graph.inputs)),
            tuple(map(self.op, graph.ops)),
            tuple(map(self.leaf, graph.outputs)),
            {self.leaf(value): name for value, name in graph.names.items()},
            frozenset(map(self.leaf, graph.weights)),
        )
