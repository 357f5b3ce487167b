"""The programs on the way through a user's passes, for `verify` to run one by one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from explorer.analysis.numerics.edit_bisection import EditHistory, EditStep
from explorer.analysis.trials import Trial
from explorer.execution.planner import make_plan
from explorer.execution.run import Executable
from explorer.graph import Graph, Sizes


def of_user_passes(call: Trial, examples: Sizes | None) -> EditHistory:
    """Returns a history that starts with no user's pass, and has a step for each replacement."""
    own = call.executable.plan
    options = replace(own.options, strict=False, passes=(), schedules=())

    def compiled(rewritten: Callable[[], Graph]) -> Executable:
        return call.loaded(make_plan(own.graph, own.target, options, examples, start=rewritten()))

    def steps() -> list[EditStep]:
        if all(x.graph for x in own.edits):
            runs = (functools.partial(compiled, x.graph) for x in own.edits if x.graph)
            return [EditStep(x.handles, y, x.name) for x, y in zip(own.edits, runs, strict=True)]
        handles = frozenset[int]().union(*(x.handles for x in own.edits))
        names = " or ".join(dict.fromkeys(x.name for x in own.edits))
        return [EditStep(handles, lambda: call.executable, names)]

    return EditHistory(lambda: compiled(lambda: own.graph), (steps,) if own.edits else ())
