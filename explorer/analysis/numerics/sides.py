"""One of the two things that a verification compares, with each value that it computes."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from explorer.analysis.numerics.closeness import (
    Gap,
    Tolerance,
    gap,
    judged,
    judged_closely,
    tolerance_for,
)
from explorer.analysis.numerics.edit_bisection import EditHistory
from explorer.analysis.numerics.pass_history import of_user_passes
from explorer.analysis.numerics.precise import in_float64
from explorer.analysis.trials import Trial
from explorer.errors import ExplorerError
from explorer.execution.interpreter import evaluate
from explorer.execution.planner import make_plan
from explorer.graph import Graph, Kind, Op, Tier, Value

Tensors = Mapping[Value, torch.Tensor]


class Side:
    """One of the two things compared. It runs only when it is asked for values."""

    def __init__(
        self,
        call: Trial,
        is_eager: bool = False,
        history: EditHistory | None = None,
        given: list[torch.Tensor] | None = None,
    ) -> None:
        """`history` has what the playground changed in the program's IR. The outputs are `given`
        if the real call runs other code than the trial does."""
        self._given = given
        self.call, self.graph, self.is_eager, self.history = call, call.graph, is_eager, history
        self.name = "its recorded ops in eager PyTorch" if is_eager else call.executable.device.name

    def outputs(self) -> list[torch.Tensor]:
        if self.is_eager:
            return [self.values[output] for output in self.graph.outputs]
        return self._given or self.call.on_device()

    @functools.cached_property
    def values(self) -> Tensors:
        """Every value that is used. A device gives those that graph passes have not fused away."""
        if self.is_eager:
            return self._eager[0]
        return self.call.given() | self._computed(self.graph, exposes_values=True)

    def unfused_values(self) -> Tensors:
        """Returns every value that is used, from a compile in which none may be fused away."""
        plan, used = self.call.executable.plan, self.graph.used_values()
        if plan.edits and not plan.options.passes:
            raise ExplorerError(
                f"The values need another compile with the pass {plan.edits[0].name!r}, and a "
                "saved program holds no Python code. Compile the model with its passes again."
            )
        made = tuple(x for op in self.graph.ops for x in op.results if x in used)
        return self.call.given() | self._computed(replace(self.graph, outputs=made))

    def histories(self) -> Iterator[EditHistory]:
        """Yields the user's changes to the graph, and then those to the IR."""
        if not self.is_eager and self.call.executable.plan.edits:
            yield of_user_passes(self.call, self._examples(self.graph))
        if self.history:
            yield self.history

    def _examples(self, graph: Graph) -> dict[Any, int] | None:
        sizes = self._eager[1] if any(not x.type.is_static for x in graph.values()) else None
        return sizes and {symbol: max(size, 2) for symbol, size in sizes.items()}

    def _computed(self, graph: Graph, exposes_values: bool = False) -> dict[Value, Any]:
        """Compiles a part of the graph with the program's options, and returns its outputs."""
        own = self.call.executable.plan
        examples = self._examples(graph)
        schedules = tuple(replace(x, is_required=False) for x in own.options.schedules)
        options = replace(own.options, strict=False, schedules=schedules)
        # As the passes met it at first, so that they fuse and hoist the same ops.
        unsettled = tuple(replace(op, tier=None) for op in graph.ops)
        graph = replace(graph, ops=unsettled, constants=own.graph.constants & set(graph.inputs))
        plan = make_plan(graph, own.target, options, examples, exposes_values=exposes_values)
        outputs = self.call.on_device(self.call.loaded(plan))
        return dict(zip(plan.graph.outputs, outputs, strict=True))

    def end_of_wrong_fusion(self, allowed: Mapping[Value, Tolerance]) -> Op:
        """Returns the first op at which a truncated program goes wrong. Only the values that cross
        the cut are returned, so the compiler fuses what comes before it as it did."""
        ops = self.graph.ops

        def is_wrong(last: int) -> bool:
            needed = Graph((), ops[last + 1 :], self.graph.outputs).used_values()
            live = tuple(x for op in ops[: last + 1] for x in op.results if x in needed)
            found = self._computed(replace(self.graph, ops=ops[: last + 1], outputs=live))
            compared = (x for x in live if x in self.values)
            return not all(gap("", found[x], self.values[x], allowed[x]).ok for x in compared)

        return ops[bisect.bisect_left(range(len(ops) - 1), True, key=is_wrong)]

    @functools.cached_property
    def _eager(self) -> tuple[Tensors, dict[Any, int]]:
        return self.call.in_eager()

    @functools.cached_property
    def yardsticks(self) -> list[tuple[torch.Tensor, torch.Tensor]] | None:
        """Each output of the recorded ops in eager PyTorch, and the same in float64. Both runs
        have the same random numbers and the same results of Python ops."""
        (values, sizes), graph = self._eager, self.graph
        once = (x for op in graph.ops if op.kind in (Kind.RANDOM, Kind.PYTHON) for x in op.results)
        try:
            precise = in_float64(graph.ancestors(graph.outputs, once), values, graph.outputs, sizes)
        except (RuntimeError, IndexError):  # a size or an index that depends on rounding
            return None
        return [(values[x], y) for x, y in zip(graph.outputs, precise, strict=True)]

    def wrong_ops(self, tolerance: Tolerance | None) -> Iterator[tuple[Op, Gap]]:
        """Yields each op whose result is not eager's for the same operands, so that no op bears
        another's error. Ops that a graph pass has fused are judged by the result of the last."""
        known = dict(() if self.is_eager else self.values)
        for op in () if self.is_eager else self.graph.ops:
            if op.kind is Kind.PURE and all(x in known for x in op.operands):
                tensors = {operand: known[operand] for operand in op.operands}
                evaluate([op], tensors, dict(self._eager[1]))
                allowed = tolerance or tolerance_for(x.type.dtype for x in tensors)
                for result in op.results:
                    if known.setdefault(result, eager := tensors[result]) is eager:
                        continue
                    found = gap(op.name, known[result], eager, allowed)
                    if not tolerance and found.error and (not found.ok or _is_narrow_kernel(op)):
                        found = self._judged(op, result, found, eager, allowed)
                    if not found.ok:
                        yield op, found

    def _judged(
        self, op: Op, result: Value, found: Gap, eager: torch.Tensor, allowed: Tolerance
    ) -> Gap:
        actual = self.values[result]
        ops = self.graph.ancestors([result], self.values.keys() - {result})
        (precise,) = in_float64(ops, self.values, [result], self._eager[1])
        found = judged(found, (actual, eager), eager, precise, allowed)
        if found.ok and _is_narrow_kernel(op) and eager.is_floating_point():
            return judged_closely(found, actual, eager, precise)
        return found


def _is_narrow_kernel(op: Op) -> bool:
    """Returns whether a kernel of the user's gives the op's result, in a 16-bit float."""
    return op.tier is Tier.KERNEL and any(map(is_narrow, op.results[:1]))


def is_narrow(value: Value) -> bool:
    return value.type.dtype in (torch.float16, torch.bfloat16)
