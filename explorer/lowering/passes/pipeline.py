"""Runs the registered graph passes, and verifies the graph after each."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from explorer.errors import CompileError, ExplorerError
from explorer.graph import Graph
from explorer.graph.names import did_you_mean
from explorer.graph.verifier import rewrite_violations
from explorer.target import Fault, Target

# Each of these defines PASSES, which run in this order.
MODULES = [
    "explorer.lowering.passes.transposed_convolutions",
    "explorer.lowering.passes.partial_writes",
    "explorer.lowering.passes.batch_norm",
    "explorer.lowering.passes.projections",
    "explorer.lowering.library.choice",
    "explorer.lowering.passes.constants",
    "explorer.lowering.passes.fusion_limits",
    "explorer.lowering.passes.workarounds",
]


@dataclass(frozen=True)
class GraphPass:
    name: str
    apply: Callable[[Graph, Target], Graph]  # returns its argument if it changes nothing
    fault: Fault | None = None  # the bug that it works around; None for an optimization
    on_segments: bool = False  # whether it runs on lowered segments, not the recorded graph


class PassResult(NamedTuple):
    name: str
    before: Graph
    after: Graph


def registered() -> list[GraphPass]:
    return [x for module in MODULES for x in importlib.import_module(module).PASSES]


def passes_for(
    target: Target, optimize: bool, disabled: Collection[str] = ()
) -> tuple[GraphPass, ...]:
    wanted = (x for x in registered() if x.name not in disabled)
    return tuple(x for x in wanted if (x.fault in target.faults if x.fault else optimize))


def optimizations_named(names: object) -> frozenset[str]:
    """Parses `disable=`: a name, a list of names, or names separated by commas."""
    known = list(dict.fromkeys(x.name for x in registered() if not x.fault))
    given = names if isinstance(names, list | tuple | set | frozenset) else str(names).split(",")
    found = {str(x).strip().lower().replace("_", "-") for x in given} - {""}
    for name in sorted(found.difference(known)):
        near = did_you_mean(name, known)
        raise ExplorerError(
            f"disable= names {name!r}, which is no optimization.{near} There are: "
            f"{', '.join(known)}."
        )
    return frozenset(found)


def run(
    passes: Iterable[GraphPass], graph: Graph, target: Target
) -> tuple[Graph, list[PassResult]]:
    """Returns the final graph, and a result for each pass that changed something."""
    rewrites = []
    for each in passes:
        if (after := _applied(each, graph, target)) is not graph:
            if problem := next(rewrite_violations(graph, after), None):
                raise CompileError(f"The graph is not valid after the pass {each.name}: {problem}.")
            rewrites.append(PassResult(each.name, graph, after))
            graph = after
    return graph, rewrites


def _applied(each: GraphPass, graph: Graph, target: Target) -> Graph:
    """Applies one pass. A pass on segments is also applied inside each region."""
    if each.on_segments and len(graph.all_ops) > len(graph.ops):
        inner = [tuple(_applied(each, x, target) for x in op.regions) for op in graph.ops]
        if inner != [op.regions for op in graph.ops]:
            ops = (replace(op, regions=x) for op, x in zip(graph.ops, inner, strict=True))
            graph = replace(graph, ops=tuple(ops))
    return each.apply(graph, target)
