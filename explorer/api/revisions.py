"""Rebuilds the programs on the way to an edited or scheduled stage, for `verify` to bisect."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from explorer.analysis.ir import edits
from explorer.analysis.numerics import edit_bisection
from explorer.analysis.numerics.edit_bisection import EditHistory, EditStep, changed_handles
from explorer.api.compiled import Compiled
from explorer.api.stage import Stage
from explorer.compiler.toolchain import SCHEDULED
from explorer.execution.plan import CompiledSegment, Plan
from explorer.execution.run import Executable
from explorer.lowering.mlir_files import normalize_text

Compile = Callable[[Stage], Executable]


def resumed_plan(plan: Plan, stage: Stage) -> Plan:
    """Returns the plan with the binaries that the stage's modules compile to."""
    modules, phase, graph = iter(stage.ir.modules), stage.ir.spec.phase, stage.ir.program.graph
    segments = (
        replace(x, binary=edits.resumed(x.binary.compilation, phase, next(modules), graph))
        if isinstance(x, CompiledSegment)
        else x
        for x in plan.segments
    )
    return replace(plan, segments=tuple(segments))


def _compile(stage: Stage) -> Executable:
    return stage.compile().executable


def with_revisions(history: EditHistory, stage: Stage, compile: Compile = _compile) -> EditHistory:
    """Returns the history, followed by each pass and edit that led to the stage."""
    made = (functools.partial(_steps_to, revised, compile) for revised in stage.revisions())
    return EditHistory(history.original, (*history.changes, *made))


def of_schedules(program: Compiled) -> EditHistory:
    """Returns the history that leads from the unscheduled program through each schedule step."""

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
                run = functools.partial(_compile, stage)
                found.append(EditStep(changed & picked or changed, run, step.name))
        return found

    return EditHistory(lambda: _compile(unscheduled()), (steps,))


def _steps_to(stage: Stage, compile: Compile) -> list[EditStep]:
    """Returns the steps to a stage from the one that it is a revision of."""
    assert stage.revision
    original, passes, text = stage.revision
    if text is None:
        steps, revised = [], original
        for each in passes:
            before, revised = revised, revised.apply([each.name])
            handles = changed_handles(before.ir.text, revised.ir.text)
            steps.append(EditStep(handles, functools.partial(compile, revised), each.name))
        return steps

    def part(text_of: Callable[[], str]) -> Executable:
        return compile(original.edit(text_of()))

    parts = list(edit_bisection.partial_edits(original.ir.text, normalize_text(text)))
    steps = [EditStep(handles, functools.partial(part, x)) for handles, x in parts[:-1]]
    rest = parts[-1][0] if parts else changed_handles(original.ir.text, stage.ir.text)
    return [*steps, EditStep(rest, functools.partial(compile, stage))]
