"""Runs the passes that `passes=` was given, before any of ours."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from explorer.errors import Cancelled, PassError
from explorer.graph import Graph, Sizes
from explorer.graph.verifier import rewrite_violations
from explorer.lowering.passes.pipeline import PassResult
from explorer.lowering.user_passes.blame import pass_error
from explorer.lowering.user_passes.driver import RewriteDriver
from explorer.lowering.user_passes.editor import GraphEditor
from explorer.lowering.user_passes.functions import Sizing
from explorer.lowering.user_passes.mutable_graph import MutableGraph
from explorer.lowering.user_passes.rewrite import Rewrite

UserPass = Rewrite | Callable[[GraphEditor], Any]


class PassEdit(NamedTuple):
    """One replacement that a pass made."""

    name: str  # of the pass
    handles: frozenset[int]  # of the ops that it replaced
    graph: Callable[[], Graph] | None = None  # as it was afterwards; a saved program has none


@dataclass
class PassOutcome:
    """What the user's passes did to one graph."""

    graph: Graph
    results: list[PassResult] = field(default_factory=list)
    edits: list[PassEdit] = field(default_factory=list)
    misses: dict[str, str] = field(default_factory=dict)  # a message, by the name of the pass


def checked(given: Any) -> tuple[UserPass, ...]:
    """Returns the passes in `passes=`, which is one or a list."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str | dict | set)
    passes = () if given is None else tuple(given) if is_list else (given,)
    for each in passes:
        if not isinstance(each, Rewrite) and (not callable(each) or inspect.isclass(each)):
            hint = " For one of MLIR's passes, use stage.apply()." * isinstance(each, str)
            raise PassError(
                f"passes= takes a list of explorer.Rewrite and of functions of a graph, and was "
                f"given {each!r}.{hint}"
            )
    return passes


def name_of(each: UserPass) -> str:
    if isinstance(each, Rewrite):
        return each.name
    function = each.func if isinstance(each, functools.partial) else each
    return getattr(function, "__name__", type(function).__name__)


def run(passes: Sequence[UserPass], graph: Graph, examples: Sizes | None) -> PassOutcome:
    sizing = Sizing(examples or {}, frozenset(x.holds for x in graph.conditions))
    outcome = PassOutcome(graph)
    for each in passes:
        name, before = name_of(each), outcome.graph
        if isinstance(each, Rewrite):
            driver = RewriteDriver(each, before, sizing)
            after, edits = _edited(before, driver, name)
            miss = f"The rewrite {name!r} matches nothing. {driver.explanation()}"
        else:
            after, edits = _edited(before, functools.partial(_call, each, sizing), name)
            miss = f"The pass {name!r} changed nothing: it replaced no value that is used."
        if not edits:
            outcome.misses.setdefault(name, miss)
            continue
        if problem := next(rewrite_violations(before, after), None):
            raise PassError(f"The graph is not valid after the pass {name!r}: {problem}.")
        outcome.graph = after
        outcome.results.append(PassResult(name, before, after))
        outcome.edits += edits
    for result in outcome.results:  # a pass may be listed twice
        outcome.misses.pop(result.name, None)
    return outcome


def _edited(
    graph: Graph, edit: Callable[[MutableGraph], None], name: str
) -> tuple[Graph, list[PassEdit]]:
    """Edits each region as a graph of its own, and then the graph around them."""
    ops, inner = [], list[PassEdit]()
    for op in graph.ops:
        regions = [_edited(x, edit, name) for x in op.regions]
        if made := [x for _, edits in regions for x in edits]:
            inner.append(PassEdit(name, frozenset(op.handles).union(*(x.handles for x in made))))
        ops.append(replace(op, regions=tuple(x for x, _ in regions)) if made else op)
    mutable = MutableGraph(replace(graph, ops=tuple(ops)))
    edit(mutable)
    steps = [frozenset().union(*(x.handles for x in inner)), *mutable.edited_handles]
    edits = (
        PassEdit(name, x, functools.partial(mutable.graph, n)) for n, x in enumerate(steps) if x
    )
    return mutable.graph(), list(edits)


def _call(function: Any, sizing: Sizing, graph: MutableGraph) -> None:
    editor, subject = GraphEditor(graph, sizing), f"The pass {name_of(function)!r}"
    try:
        returned = function(editor)
    except Cancelled:
        raise
    except Exception as error:
        raise pass_error(subject, error) from error
    if not (returned is editor or isinstance(returned, int | None)):
        raise PassError(
            f"{subject} returned a {type(returned).__name__}. A pass changes its graph in place, "
            "with graph.replace(old, new), and need not return anything."
        )
