"""Runs the lazy device's graphs, finding a repeated step's plan without building any MLIR."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from explorer.execution.plan import Options, Plan
from explorer.execution.planner import make_plan, warn_of_fallbacks
from explorer.execution.run import Run
from explorer.execution.tiers import LiftedNumbers
from explorer.graph import Graph, Sizes, Tier, exact, fingerprint, map_leaves
from explorer.lazy.generalize import generalized
from explorer.lazy.reporting import Metrics
from explorer.lowering import lifting
from explorer.runtime.buffers import Buffer
from explorer.runtime.devices import Device

_GRAPHS_KEPT = 512

HostResults = Mapping[int, Any]


class Failure(Exception):
    """The op with this handle raised `error`. With no handle, no op is to blame."""

    def __init__(self, error: Exception, handle: int | None, host_results: HostResults) -> None:
        self.error, self.handle, self.host_results = error, handle, host_results


@dataclass
class _Family:
    """The graphs that differ only in numbers that can be passed in, and the plan that serves them.

    An op's numbers are compiled in until they are seen to change.
    """

    numbers: dict[int, Any]
    lifted: set[int]
    plan: Plan | None = None
    vectors: LiftedNumbers = field(default_factory=LiftedNumbers)
    sizes: Sizes = field(default_factory=dict)


class Executor:
    def __init__(self, device: Device, options: Options, metrics: Metrics) -> None:
        self.device, self._options, self._metrics = device, options, metrics
        self.generalizes = (
            False  # compile with dynamic shapes, so that a new size reuses the binary
        )
        self._families: collections.OrderedDict[Any, _Family] = collections.OrderedDict()
        self._warned: set[Any] = set()

    def execute(
        self, graph: Graph, inputs: Sequence[Any], known: HostResults
    ) -> tuple[Plan, list[Buffer], HostResults]:
        family = self._family_of(graph)
        is_new = family.plan is None
        plan = family.plan = family.plan or self._plan(graph, family)
        warn_of_fallbacks(plan, graph, self._warned)
        buffers = [
            x if isinstance(x, Buffer) else Buffer(x)
            for x in (*inputs, *self._vectors(family, graph))
        ]
        run = Run(plan, buffers, family.sizes, graph, known)
        try:
            outputs = run.execute()
        except Exception as error:
            raise Failure(error, run.failed, run.host_results) from None
        self._count(plan, graph, compiled=is_new and any(s.binary.seconds for s in plan.compiled))
        return plan, outputs, run.host_results

    def _family_of(self, graph: Graph) -> _Family:
        ops = [op for op in graph.ops if self._options.kernels.for_op(op) is None]
        numbers = {
            op.handle: map_leaves(exact, found) for op in ops if (found := lifting.numbers(op))
        }
        masked = tuple(lifting.masked(op) if op.handle in numbers else op for op in graph.ops)
        key = fingerprint(replace(graph, ops=masked))
        family = self._families.pop(key, None)
        if family is None:
            # An optimizer's step size changes with its step count or its scheduler.
            family = _Family(numbers, {h for h in numbers if _is_hyperparameter(graph, h)})
        elif changed := {
            h for h in numbers.keys() - family.lifted if numbers[h] != family.numbers[h]
        }:
            family = _Family(numbers, family.lifted | changed)
        self._families[key] = family
        if len(self._families) > _GRAPHS_KEPT:
            self._families.popitem(last=False)
        return family

    def _plan(self, graph: Graph, family: _Family) -> Plan:
        family.vectors = LiftedNumbers.of(graph, family.lifted)
        if self.generalizes and (general := generalized(graph)):
            lenient = replace(self._options, strict=False)
            plan = make_plan(general[0], self.device, lenient, general[1], family.vectors)
            if not plan.fallbacks:
                family.sizes = general[1]
                return plan
        return make_plan(graph, self.device, self._options, lifted=family.vectors)

    def _vectors(self, family: _Family, graph: Graph) -> list[torch.Tensor]:
        return family.vectors.gather(graph) if family.lifted else []

    def _count(self, plan: Plan, graph: Graph, compiled: bool) -> None:
        metrics = self._metrics
        metrics.executions += 1
        metrics.compiles += compiled
        metrics.cache_hits += bool(plan.compiled) and not compiled
        for handle in plan.fallbacks:
            metrics.fallbacks[graph.ops[handle].name] += 1
        for handle, tier in plan.tiers.items():
            if tier is Tier.KERNEL:
                metrics.kernels[graph.ops[handle].name] += 1


def _is_hyperparameter(graph: Graph, handle: int) -> bool:
    op = graph.ops[handle]
    return op.source.phase == "optimizer" and any(type(n) is float for n in lifting.numbers(op))
