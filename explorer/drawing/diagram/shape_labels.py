"""Formats tensor shapes as the author wants: with named sizes, without the batch, or not at all."""

from typing import Any

import sympy

from explorer.drawing.options import DrawOptions
from explorer.drawing.structure.labels import shape_text
from explorer.drawing.structure.vertices import AnnotatedGraph
from explorer.graph import TensorType, is_symbolic
from explorer.graph.types import EdgeLabel

_BATCH_NAMES = ("b", "batch", "batch_size", "bs")


class ShapeWriter:
    def __init__(self, annotated: AnnotatedGraph, options: DrawOptions) -> None:
        graph, self._options = annotated.graph, options
        self._names = {
            size: sympy.Symbol(name)
            for (position, axis), name in reversed(list(annotated.size_names.items()))
            if is_symbolic(size := graph.inputs[position].type.shape[axis])
        }
        data = (self._sizes(x.type) for x in graph.inputs if x not in graph.weights)
        named = [x.name for x in self._names.values() if x.name.lower() in _BATCH_NAMES]
        self._is_batch_named = bool(named)
        self._batch = named[0] if named else next((x[0] for x in data if x[1:]), "")

    def __call__(self, type: Any) -> str:
        if isinstance(type, EdgeLabel):
            return str(type)
        sizes = self._sizes(type) if self._options.shapes else [""]
        if not self._options.batch and self._batch in sizes[: None if self._is_batch_named else 1]:
            sizes.remove(self._batch)
        elif not self._options.batch and self._batch and sizes[0] == "1" and sizes[1:]:
            del sizes[0]  # it is broadcast over the batch, as in a table of positions
        return "×".join(sizes) if sizes else "scalar"

    def _sizes(self, type: Any) -> list[str]:
        if isinstance(type, TensorType) and self._names:
            shape = (x.xreplace(self._names) if is_symbolic(x) else x for x in type.shape)
            type = type._replace(shape=tuple(shape))
        return shape_text(type).split("×")
