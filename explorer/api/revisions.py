"""The programs on the way to a revised or a scheduled stage, for `verify` to run one by one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from explorer.analysis.numerics import edit_bisection
from explorer.analysis.numerics.edit_bisection import EditHistory, EditStep, changed_handles
from explorer.api.compiled import Compiled
from explorer.api.stage import Stage
from explorer.compiler.toolchain import SCHEDULED
from explorer.lowering.mlir_files import normalize_text

Compile = Callable[[Stage], Any]


def with_revisions(history: EditHistory, stage: Stage, compile: Compile) -> EditHistory:
    made = (functools.partial(_steps_to, revised, compile) for revised in stage.revisions())
    return EditHistory(history.original, (*history.changes, *made))


def of_schedules(program: Compiled, compile: Compile) -> EditHistory:
    """It starts from the same program with no schedule."""

    def unscheduled() -> Stage:
        scheduled = program.stages[SCHEDULED.name]
        assert scheduled.parent
        return scheduled.with_modules(scheduled.parent.ir.modules)

    def steps() -> list[EditStep]:
        stage, found = unscheduled(), []
        for index, segment in enumerate(program.plan.compiled):
            for number, step in segment.binary.compilation.steps():
                modules = list(stage.ir.modules)
                modules[index] = step.module
                before, stage = stage, stage.with_modules(modules)
                picked = frozenset().union(*program.plan.options.schedules[number].groups)
                changed = changed_handles(before.ir.text, stage.ir.text)
                run = functools.partial(compile, stage)
                found.append(EditStep(changed & picked or changed, run, step.name))
        return found

    return EditHistory(lambda: compile(unscheduled()), (steps,))


def _steps_to(stage: Stage, compile: Compile) -> list[EditStep]:
    """From the stage that this one is a revision of."""
    assert stage.revision
    original, passes, text = stage.revision
    if text is None:
        steps, revised = [], original
        for each in passes:
            before, revised = revised, revised.apply([each.name])
            handles = changed_handles(before.ir.text, revised.ir.text)
            steps.append(EditStep(handles, functools.partial(compile, revised), each.name))
        return steps

    def part(text_of: Callable[[], str]) -> Any:
        return compile(original.edit(text_of()))

    parts = list(edit_bisection.partial_edits(original.ir.text, normalize_text(text)))
    steps = [EditStep(handles, functools.partial(part, x)) for handles, x in parts[:-1]]
    rest = parts[-1][0] if parts else changed_handles(original.ir.text, stage.ir.text)
    return [*steps, EditStep(rest, functools.partial(compile, stage))]
