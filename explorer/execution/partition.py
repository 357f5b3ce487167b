"""Cuts a list of ops into as few compiled segments as the host's ops allow."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from explorer.execution.plan import HostSegment
from explorer.graph import Graph, Kind, Op, Tier, Value, is_symbolic
from explorer.graph.sizes import symbols_of


def partition(
    inputs: Sequence[Value], ops: Sequence[Op], kept: Collection[Value], in_place: Collection[Op]
) -> Iterator[Graph | HostSegment]:
    """Yields the segments in order: a graph for each one to compile. `kept` values stay live.

    The ops that overwrite an input `in_place` wait until nothing is left that could raise.
    """
    numbers = _round_numbers(ops, {})
    if in_place:
        last = max((n for op, n in numbers.items() if op.tier is Tier.HOST), default=0)
        numbers = _round_numbers(ops, dict.fromkeys(in_place, last))
    rounds = [[*x] for _, x in itertools.groupby(sorted(ops, key=numbers.__getitem__), numbers.get)]
    last_use = {
        operand: n for n, group in enumerate(rounds) for op in group for operand in op.operands
    }
    carriers = _size_carriers(inputs, ops)
    for number, group in enumerate(rounds):
        if group[0].tier is Tier.HOST:
            yield HostSegment(tuple(group))
            continue
        results = dict.fromkeys(result for op in group for result in op.results)
        taken = dict.fromkeys(x for op in group for x in op.operands if x not in results)
        sized = {dim for value in taken for dim in value.type.shape}
        taken.update((carriers[s], None) for op in group for s in symbols_of(op) if s not in sized)
        order = {value: position for position, value in enumerate(inputs)}
        yield Graph(
            tuple(sorted(taken, key=lambda value: order.get(value, len(order)))),
            tuple(group),
            tuple(x for x in results if x in kept or last_use.get(x, -1) > number),
            donated={op.args[0]: op.results[0] for op in group if op in in_place},
        )


def _round_numbers(ops: Sequence[Op], not_before: Mapping[Op, int]) -> dict[Op, int]:
    """Schedules each op as early as it can run: the host's in even rounds, the device's in odd.

    Random ops keep their order, so a seed means what it does in eager. Checks and guards keep
    theirs, and come before any later Python op, which must not see what they would refuse.
    """
    ready: dict[object, int] = defaultdict(int)
    numbers = {}
    last_random = last_assertion = 0
    for op in ops:
        awaited = (ready[x] for x in (*op.operands, *symbols_of(op)) if x in ready)
        earliest = max([not_before.get(op, 0), *awaited])
        if op.kind in (Kind.RANDOM, Kind.PYTHON):
            earliest = max(earliest, last_random)
        if op.kind in (Kind.ASSERTION, Kind.PYTHON):
            earliest = max(earliest, last_assertion)
        number = earliest + (earliest % 2 == (op.tier is Tier.HOST))
        if op.kind in (Kind.RANDOM, Kind.PYTHON):
            last_random = number
        if op.kind is Kind.ASSERTION:
            last_assertion = number
        numbers[op] = number
        for result in op.results:
            ready[result] = number
            if op.kind is Kind.DATA_DEPENDENT:
                ready.update((d, number) for d in result.type.shape if is_symbolic(d))
    return numbers


def _size_carriers(inputs: Sequence[Value], ops: Sequence[Op]) -> dict[object, Value]:
    """Maps each symbol to the first value that has it as a size."""
    values = [*inputs, *(x for op in ops if op.kind is Kind.DATA_DEPENDENT for x in op.results)]
    return {
        dim: value for value in reversed(values) for dim in value.type.shape if is_symbolic(dim)
    }
