"""The error after each module, between two programs that need share no op."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from explorer.analysis.tables import Rows, Table
from explorer.graph import Graph, Op, Scope, Source, Value

Tensors = Mapping[Value, torch.Tensor]


@dataclass(frozen=True)
class LayerError:
    """The error in what one call of a module returns, including that of earlier modules."""

    module: str
    kind: str
    source: Source
    error: float  # the largest absolute difference
    relative_error: float  # the norm of the difference, over the norm of the second side

    @property
    def decibels(self) -> float:
        """The ratio of signal to noise."""
        if not 0 < self.relative_error < math.inf:
            return math.inf if self.relative_error == 0 else -math.inf
        return -20 * math.log10(self.relative_error)


class LayerErrors(Rows[LayerError]):
    def table(self) -> Table:
        rows = [
            (x.module, x.kind, f"{x.error:.3g}", f"{x.relative_error:.3g}", f"{x.decibels:.1f}")
            for x in self
        ]
        columns = ("module", "class", ">largest error", ">relative", ">signal to noise, dB")
        return Table("Error after each module, in order", columns, rows)


def layer_errors(ours: tuple[Graph, Tensors], theirs: tuple[Graph, Tensors]) -> LayerErrors:
    """Compares each module's results. Calls are paired in order, and results by size."""
    others = collections.defaultdict(list)
    for scope, _, results in _calls(*theirs):
        others[scope.path].append(results)
    found = []
    for scope, op, results in _calls(*ours):
        expected = others[scope.path].pop(0) if others[scope.path] else []
        pairs = ((x, y) for x in results for y in expected if x.numel() == y.numel())
        if pair := next(pairs, None):
            actual, wanted = (x.flatten().double() for x in pair)
            gap = (actual - wanted).masked_fill(actual == wanted, 0).nan_to_num(math.inf, math.inf)
            relative = gap.norm() / wanted.nan_to_num(0, 0, 0).norm() if gap.any() else 0.0
            errors = float(gap.abs().max()), float(relative)
            found.append(LayerError(scope.path, scope.kind, op.source, *errors))
    return LayerErrors(found)


def _calls(graph: Graph, tensors: Tensors) -> Iterator[tuple[Scope, Op, list[torch.Tensor]]]:
    """Yields each call of a module as it ends, its last op, and its float results, last first."""
    last_uses = {x: position for position, op in enumerate(graph.ops) for x in op.operands}
    last_uses |= dict.fromkeys(graph.outputs, len(graph.ops))
    starts: list[int] = []
    nests = [op.source.scopes if op.source.phase == "forward" else () for op in graph.ops]
    for position, (scopes, following) in enumerate(itertools.pairwise([*nests, ()])):
        starts += [position] * (len(scopes) - len(starts))
        while starts and scopes[: len(starts)] != following[: len(starts)]:
            made = [x for part in graph.ops[starts.pop() : position + 1] for x in part.results]
            leaving = (x for x in made[::-1] if x in tensors and last_uses.get(x, -1) > position)
            floats = [
                tensors[x] for x in leaving if x.type.dtype.is_floating_point and tensors[x].numel()
            ]
            if scopes[len(starts)].path:
                yield scopes[len(starts)], graph.ops[position], floats
