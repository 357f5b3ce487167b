"""Lowers an op with regions. Compiled code cannot raise, so the flags of the checks inside
become further results, which are checked after the op."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from explorer.graph import Graph, Kind, Op, TensorType, Value
from explorer.lowering.expansion import CannotLower
from explorer.lowering.passes.barriers import part_of
from explorer.recording.ops.control_flow import COND

aten: Any = torch.ops.aten

Lower = Callable[[Op, Collection[Value]], tuple[list[Op], dict[Value, Value]]]
_FLAG = TensorType((), torch.bool)


def lower_with_regions(op: Op, lower: Lower) -> list[Op]:
    if any(0 in x.type.shape for region in op.regions for x in region.values()):
        raise CannotLower("one of its tensors is empty")
    regions, checks = zip(*(_lowered(region, lower) for region in op.regions), strict=True)
    every = [check for own in checks for check in own]
    raised = tuple(Value(_FLAG) for _ in every)
    if not every:
        return [replace(op, regions=regions, tier=None)]
    flagged = _flagged_cond if op.target is COND else _flagged_loop
    *before, last = flagged(op, regions, checks)
    after = (check.taking([flag]) for check, flag in zip(every, raised, strict=True))
    return [*before, replace(last, results=(*op.results, *raised), tier=None), *after]


def _lowered(region: Graph, lower: Lower) -> tuple[Graph, list[Op]]:
    """Returns the lowered region without its checks, and the checks."""
    values, needed, ops = {x: x for x in region.inputs}, region.used_values(), []
    for op in region.ops:
        try:
            parts, became = lower(op.with_operands(values.__getitem__), needed)
        except CannotLower as refusal:
            raise CannotLower(f"for {op.name} inside it, {refusal}") from None
        ops += parts
        values |= became
    pure = tuple(op for op in ops if op.kind is Kind.PURE)
    outputs = tuple(values[x] for x in region.outputs)
    return Graph(region.inputs, pure, outputs), [op for op in ops if op.kind is not Kind.PURE]


def _flagged_cond(op: Op, branches: Sequence[Graph], checks: Sequence[list[Op]]) -> list[Op]:
    flagged = []
    for branch, own in zip(branches, checks, strict=True):
        clear = _false(op)
        flags = [(x.operands if x in own else clear.results)[0] for y in checks for x in y]
        flagged.append(Graph(branch.inputs, (*branch.ops, clear), (*branch.outputs, *flags)))
    return [replace(op, regions=tuple(flagged))]


def _flagged_loop(op: Op, regions: Sequence[Graph], checks: Sequence[list[Op]]) -> list[Op]:
    """Makes the loop carry the checks' flags, and exit once one is set."""
    (test, body), count, clear = regions, len(op.results), _false(op)
    if checks[0]:
        raise CannotLower("its condition has an index or a value to check")

    def with_flags(region: Graph, flags: Sequence[Value]) -> tuple[Value, ...]:
        return (*region.inputs[:count], *flags, *region.inputs[count:])

    seen, unread = ([Value(_FLAG) for _ in checks[1]] for _ in regions)
    ops, (goes_on,) = list(test.ops), test.outputs
    for flag in seen:
        choice = (flag, *clear.results, goes_on)
        ops.append(part_of(op, "aten.where.self", aten.where.self, choice, _FLAG))
        (goes_on,) = ops[-1].results
    flags = (check.operands[0] for check in checks[1])
    flagged = (
        Graph(with_flags(test, seen), (clear, *ops), (goes_on,)),
        Graph(with_flags(body, unread), body.ops, (*body.outputs, *flags)),
    )
    start = _false(op)
    operands = (*op.operands[:count], *start.results * len(seen), *op.operands[count:])
    return [start, replace(op, args=(count + len(seen), *operands), regions=flagged)]


def _false(origin: Op) -> Op:
    return part_of(origin, "aten.scalar_tensor", aten.scalar_tensor.default, (False,), _FLAG)
