"""What flows along each edge of a graph in one call: ours beside eager's."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from explorer.analysis.ir import links
from explorer.analysis.numerics import nans
from explorer.analysis.numerics.closeness import gap
from explorer.analysis.numerics.value_plots import plot_of
from explorer.analysis.performance.charts import Plot
from explorer.analysis.tables import Rows, Table, op_names, plural, where
from explorer.errors import ExplorerError
from explorer.graph import Graph, Op, TensorType, Value
from explorer.graph.names import closest
from explorer.recording import torch_private


@dataclass(frozen=True, eq=False, repr=False)
class Flow:
    """An input, a weight, or one result of an op."""

    name: str
    op: Op | None
    ours: torch.Tensor
    eager: torch.Tensor

    @functools.cached_property
    def _statistics(self) -> tuple[int, int, tuple[float, float] | None]:
        with torch_private.plain_eager():
            numbers = self.ours.abs() if self.ours.is_complex() else self.ours
            finite = numbers[numbers.isfinite()]
            span = (float(finite.min()), float(finite.max())) if finite.numel() else None
            return int(numbers.isnan().sum()), int(numbers.isinf().sum()), span

    @property
    def nans(self) -> int:
        return self._statistics[0]

    @property
    def infinities(self) -> int:
        return self._statistics[1]

    @property
    def range(self) -> tuple[float, float] | None:
        """The least and the greatest of the finite elements, if there are any."""
        return self._statistics[2]

    @functools.cached_property
    def error(self) -> float:
        """The largest absolute difference from eager."""
        with torch_private.plain_eager():
            return gap(self.name, self.ours, self.eager, (0, 0)).error

    @property
    def facts(self) -> dict[str, str]:
        counts = ((self.nans, "NaN"), (self.infinities, "infinite"))
        return {
            "type": str(TensorType.of(self.ours)),
            "range": "{:.3g} to {:.3g}".format(*self.range) if self.range else "",
            "not finite": ", ".join(f"{count:,} {kind}" for count, kind in counts if count),
            "error": f"{self.error:.2g}" if self.op else "",
        }

    def plot(self) -> Plot:
        """Plots a histogram, and heat maps or feature maps of ours, eager's and the difference."""
        with torch_private.plain_eager():
            return plot_of(self.name, self.ours, self.eager if self.op else None)

    def __repr__(self) -> str:
        return f"<{self.name}: {', '.join(f'{x} {y}' for x, y in self.facts.items() if y)}>"


class Values(Rows[Flow]):
    """The inputs and the weights, and then each op's results, in order."""

    def __init__(
        self, graph: Graph, ours: Mapping[Value, torch.Tensor], eager: Mapping[Value, torch.Tensor]
    ) -> None:
        given = [(graph.names[x], None, x) for x in graph.inputs]
        made = [
            (f"{op_names([op])} in {where(op.sources)}", op, x)
            for op in graph.ops
            for x in op.results
        ]
        known = [(name, op, x) for name, op, x in (*given, *made) if x in ours and x in eager]
        self._graph, self._by_value = (
            graph,
            {x: Flow(name, op, ours[x], eager[x]) for name, op, x in known},
        )
        super().__init__(self._by_value.values())

    def at(self, *, parameter: str | None = None, **query: Any) -> Flow:
        """Returns an input or weight by name, or the last result of a `line`, `module` or `op`."""
        if parameter is not None:
            inputs = {flow.name: flow for flow in self if flow.op is None}
            if parameter not in inputs:
                raise ExplorerError(
                    f"No parameter is named {parameter!r}. {closest(parameter, inputs)}"
                )
            return inputs[parameter]
        return self.of_ops(links.select(self._graph, **query))

    def of_ops(self, handles: set[int]) -> Flow:
        if not (found := [flow for flow in self if flow.op and flow.op.handle in handles]):
            raise ExplorerError("No value comes from there, or none that the program keeps.")
        return next(flow for flow in found if flow.op is found[-1].op)

    @functools.cached_property
    def first_nan(self) -> Flow | None:
        """The input or result in which a NaN that reaches an output is made."""
        with torch_private.plain_eager():
            found = nans.origin(self._graph, {x: flow.ours for x, flow in self._by_value.items()})
        return None if found is None else self._by_value[found]

    def by_handle(self) -> dict[int, float]:
        """Returns the largest finite magnitude in each op's results."""
        largest: dict[int, float] = {}
        for flow in self:
            if flow.op and flow.range:
                own = max(map(math.fabs, flow.range))
                largest[flow.op.handle] = max(own, largest.get(flow.op.handle, 0.0))
        return largest

    def table(self) -> Table:
        rows = [(flow.name, *flow.facts.values()) for flow in self]
        born = []
        if self.first_nan:
            born = [f"The first NaN that reaches an output is in {self.first_nan.name}."]
        elif masked := next((flow for flow in self if flow.nans), None):
            born = [f"There is a NaN in {masked.name}, but no output has one."]
        columns = ("value", "type", ">range", ">not finite", ">error")
        return Table(plural(len(self), "value"), columns, rows, born)
