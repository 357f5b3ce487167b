"""Optimization barriers: ops that pass a value on unchanged, and are opaque to the compiler."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from explorer.graph import Graph, Op, TensorType, Value
from explorer.lowering.primitives import FENCE, HIDDEN

aten: Any = torch.ops.aten

Use = tuple[Op, int]  # an op, and the index of one of its operands
# Takes a value and the op that uses it, and returns the ops that compute what it uses instead.
Barrier = Callable[[Value, Op], list[Op]]


def inserted(graph: Graph, uses: Iterable[Use], barrier: Barrier) -> Graph:
    """Returns the graph with a barrier before each of these uses."""
    places: dict[Op, list[int]] = collections.defaultdict(list)
    for op, place in uses:
        places[op].append(place)
    ops: list[Op] = []
    for op in graph.ops:
        operands = list(op.operands) if op in places else []
        for place in sorted(places.get(op, ())):
            ops += barrier(operands[place], op)
            (operands[place],) = ops[-1].results
        ops.append(op.taking(operands) if operands else op)
    # The host waits for the device at each hidden value, so they all come before any work.
    hidden = [x for op in ops if op.target is HIDDEN for x in op.results]
    first = Graph((), tuple(ops), ()).ancestors(hidden)
    return replace(graph, ops=tuple(dict.fromkeys((*first, *ops)))) if places else graph


def fence(value: Value, origin: Op) -> list[Op]:
    """Returns a barrier that no fusion crosses."""
    return [part_of(origin, FENCE.name, FENCE, (value,), value.type)]


def plus_hidden_zero(value: Value, origin: Op) -> list[Op]:
    """Returns a barrier against constant folding, which adds an opaque zero."""
    zero = _hidden_zero(value.type.dtype, origin)
    terms = (value, *zero[-1].results)
    return [*zero, part_of(origin, "aten.add.Tensor", aten.add.Tensor, terms, value.type)]


def copy(value: Value, origin: Op) -> list[Op]:
    """Returns a copy that the compiler cannot elide: a select on an opaque, true condition."""
    zero, hidden = _hidden_zero(torch.int32, origin)
    truth = TensorType((), torch.bool)
    holds = part_of(origin, "aten.eq.Tensor", aten.eq.Tensor, zero.results + hidden.results, truth)
    other = _hidden_zero(value.type.dtype, origin)
    choices = (*holds.results, value, *other[-1].results)
    choice = part_of(origin, "aten.where.self", aten.where.self, choices, value.type)
    return [zero, hidden, holds, *other, choice]


def _hidden_zero(dtype: torch.dtype, origin: Op) -> list[Op]:
    scalar = TensorType((), dtype)
    if dtype == torch.uint8:  # the torch dialect would fold it to a signed literal, and refuse that
        wide = _hidden_zero(torch.int32, origin)
        arguments = (*wide[-1].results, dtype, False, False, None)
        return [*wide, part_of(origin, "aten.to.dtype", aten.to.dtype, arguments, scalar)]
    zero = part_of(origin, "aten.scalar_tensor", aten.scalar_tensor.default, (0,), scalar)
    return [zero, part_of(origin, HIDDEN.name, HIDDEN, zero.results, scalar)]


def part_of(origin: Op, name: str, target: Any, args: tuple[Any, ...], type: TensorType) -> Op:
    """Returns a new op that has the handles and the sources of `origin`."""
    return Op(
        name, args, (Value(type),), {}, target, handles=origin.handles, sources=origin.sources
    )
