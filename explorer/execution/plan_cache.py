"""Finds the plan of an equal graph, whether a trace or a lazy step made it, with no lowering."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Hashable
from dataclasses import replace

from explorer.execution.plan import CompiledSegment, Options, Plan, Segment
from explorer.execution.planner import make_plan
from explorer.graph import Graph, Op, Sizes, Value, fingerprint
from explorer.lowering.lifting import LiftedNumbers
from explorer.lowering.passes.pipeline import PassResult, passes_for
from explorer.target import Target

# A plan may hold the user's functions, so it is kept only while someone else keeps it.
_plans: weakref.WeakValueDictionary[Hashable, Plan] = weakref.WeakValueDictionary()


def plan_for(
    graph: Graph,
    target: Target,
    options: Options,
    examples: Sizes | None = None,
    lifted: Collection[int] = (),
) -> Plan:
    """Returns a cached or a new plan. `examples` has a size for each symbol, and `lifted` the
    handles of the ops whose numbers are inputs."""
    if options.passes:  # a function may do something else each time; its binaries are still cached
        return make_plan(graph, target, options, examples, LiftedNumbers.of(graph, lifted))
    constants = tuple((x in graph.constants, x in graph.donated) for x in graph.inputs)
    settings = target, options, passes_for(target, options.optimize), frozenset(lifted)
    key = fingerprint(graph), constants, frozenset((examples or {}).items()), settings
    if (plan := _plans.get(key)) is None:
        plan = make_plan(graph, target, options, examples, LiftedNumbers.of(graph, lifted))
    else:
        plan = _rebound(plan, graph)
    _plans[key] = plan
    return plan


def _rebound(plan: Plan, recorded: Graph) -> Plan:
    """Returns the same plan, with the values and the sources of another graph."""
    renamed = dict(zip(plan.graph.values(), recorded.values(), strict=True))

    def value(x: Value) -> Value:
        return renamed.get(x, x)

    def op(old: Op) -> Op:
        sources = tuple(dict.fromkeys(x for h in old.handles for x in recorded.all_ops[h].sources))
        results, regions = tuple(map(value, old.results)), tuple(map(graph, old.regions))
        return old.with_operands(value, results=results, sources=sources, regions=regions)

    def graph(old: Graph) -> Graph:
        inputs, outputs = (tuple(map(value, side)) for side in (old.inputs, old.outputs))
        donated = {value(x): value(y) for x, y in old.donated.items()}
        at_load = frozenset(map(value, old.at_load))
        return Graph(inputs, tuple(map(op, old.ops)), outputs, at_load=at_load, donated=donated)

    def rewrites(old: tuple[PassResult, ...]) -> tuple[PassResult, ...]:
        return tuple(PassResult(name, graph(before), graph(after)) for name, before, after in old)

    def segment(old: Segment) -> Segment:
        if not isinstance(old, CompiledSegment):
            return replace(old, ops=tuple(map(op, old.ops)))
        binary = replace(old.binary, seconds=0.0)
        return CompiledSegment(graph(old.graph), binary, rewrites(old.rewrites))

    of_lowering = plan.conditions[len(plan.graph.conditions) :]
    return replace(
        plan,
        graph=recorded,
        segments=tuple(map(segment, plan.segments)),
        values={value(old): value(new) for old, new in plan.values.items()},
        conditions=(
            *recorded.conditions,
            *(replace(x, source=recorded.ops[0].source) for x in of_lowering),
        ),
        rewrites=rewrites(plan.rewrites),
    )
