"""Finds where the NaNs in a graph's outputs were made. A NaN that is masked out is not blamed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from explorer.execution.interpreter import evaluate
from explorer.graph import Graph, Kind, Op, Value

Masks = dict[Value, torch.Tensor]


def origin(graph: Graph, values: Mapping[Value, torch.Tensor]) -> Value | None:
    """Returns the first input or result that makes a NaN which reaches an output."""
    nans = {x: mask for x, tensor in values.items() if (mask := tensor.isnan()).any()}
    if not (with_nans := [x for x in graph.outputs if x in nans]):
        return None
    tracker = _Tracker(graph.ancestors(with_nans), values, nans)
    for value in graph.inputs:
        if value in nans and tracker.reaches({value: nans[value]}, with_nans):
            return value
    for op in tracker.ops:
        for value, made in tracker.made_by(op).items():
            if made.any() and tracker.reaches({value: made}, with_nans):
                return value
    return with_nans[0]


class _Tracker:
    """Follows NaNs element by element, by running each op with some of them replaced by ones."""

    def __init__(self, ops: list[Op], values: Mapping[Value, torch.Tensor], nans: Masks) -> None:
        self.ops = [op for op in ops if any(x in nans for x in op.results)]
        self._values, self._nans = values, nans
        self._sizes: dict[Any, int] = {}
        for value, tensor in values.items():
            value.type.admits(tensor, self._sizes)

    def made_by(self, op: Op) -> Masks:
        """Returns the NaNs in an op's results that none in its operands explains."""
        own = {x: self._nans[x] for x in op.results if x in self._nans}
        if not any(x in self._nans for x in op.operands):
            return own
        anyway = self._rerun(op, {})
        return {x: mask & anyway[x] for x, mask in own.items()} if anyway else {}

    def reaches(self, tracked: Masks, outputs: list[Value]) -> bool:
        for op in self.ops:
            if any(x in tracked for x in op.operands):
                passed, anyway = self._rerun(op, tracked), self._rerun(op, {})
                for x in (x for x in op.results if x in self._nans):
                    mask = self._nans[x] & (passed[x] & ~anyway[x] if passed and anyway else True)
                    tracked |= {x: mask} if mask.any() else {}
        return any(x in tracked for x in outputs)

    def _rerun(self, op: Op, kept: Masks) -> Masks | None:
        """Returns where the op's results are NaN if its operands have only the `kept` NaNs."""
        if op.kind is not Kind.PURE or not all(x in self._values for x in op.operands):
            return None
        tensors = {x: self._values[x] for x in op.operands}
        for x in tensors.keys() & self._nans.keys():
            others = self._nans[x] & ~kept[x] if x in kept else self._nans[x]
            tensors[x] = tensors[x].masked_fill(others, 1)
        try:
            evaluate([op], tensors, dict(self._sizes))
        except (RuntimeError, IndexError):  # such as a matrix that the ones make singular
            return None
        return {x: tensors[x].isnan() for x in op.results}
