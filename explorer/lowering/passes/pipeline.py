"""Runs the registered passes, and verifies what each gives."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from explorer.errors import CompileError
from explorer.graph import Graph
from explorer.graph.verifier import rewrite_violations
from explorer.target import Fault, Target

# Each of these defines PASSES, which run in this order.
MODULES = [
    "explorer.lowering.passes.row_products",
    "explorer.lowering.passes.workarounds",
]


@dataclass(frozen=True)
class GraphPass:
    name: str
    apply: Callable[[Graph, Target], Graph]  # gives the same graph if it changes nothing
    fault: Fault | None = None  # that it works around; a pass with none is an optimization
    on_segments: bool = False  # it takes each segment's lowered ops, and not the recorded graph


class Rewrite(NamedTuple):
    name: str
    before: Graph
    after: Graph


def passes_for(target: Target, optimize: bool) -> tuple[GraphPass, ...]:
    registered = (x for module in MODULES for x in importlib.import_module(module).PASSES)
    return tuple(x for x in registered if (x.fault in target.faults if x.fault else optimize))


def run(passes: Iterable[GraphPass], graph: Graph, target: Target) -> tuple[Graph, list[Rewrite]]:
    """The last graph, and what each pass that changed something did."""
    rewrites = []
    for each in passes:
        if (after := _applied(each, graph, target)) is not graph:
            if problem := next(rewrite_violations(graph, after), None):
                raise CompileError(f"The graph is not valid after the pass {each.name}: {problem}.")
            rewrites.append(Rewrite(each.name, graph, after))
            graph = after
    return graph, rewrites


def _applied(each: GraphPass, graph: Graph, target: Target) -> Graph:
    """A segment's pass is applied to each region too."""
    if each.on_segments and len(graph.all_ops) > len(graph.ops):
        inner = [tuple(_applied(each, x, target) for x in op.regions) for op in graph.ops]
        if inner != [op.regions for op in graph.ops]:
            ops = (replace(op, regions=x) for op, x in zip(graph.ops, inner, strict=True))
            graph = replace(graph, ops=tuple(ops))
    return each.apply(graph, target)
