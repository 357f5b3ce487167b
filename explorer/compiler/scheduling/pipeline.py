"""A compile with schedules: to linalg, through each step, and on from there."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from dataclasses import replace

from explorer.compiler import listing, process
from explorer.compiler.mlir_tools import MlirModule
from explorer.compiler.parsing import first_error
from explorer.compiler.toolchain import SCHEDULED, AppliedStep, Dumps, Job, toolchain_of
from explorer.errors import ScheduleError
from explorer.lowering.schedules.schedule import Placed, Script

STEPS = "steps"  # the dump that lists them


def compiled(job: Job) -> tuple[bytes, Dumps | None]:
    """Compiles as `Toolchain.compile` does, applying the job's schedules on the way."""
    toolchain = toolchain_of(job.target)
    if not has_pending_schedules(job):
        return toolchain.compile(job)
    plain = replace(job, schedules=())
    module = linalg = _linalg(plain)
    steps: list[tuple[int, AppliedStep]] = []
    for number, placed in enumerate(job.schedules):
        applied = toolchain.schedule(placed, module, job.target)
        if placed.is_required and not applied:
            raise matches_nothing(placed)
        steps += [(number, step) for step in applied]
        module = applied[-1].module if applied else module
    rest = replace(plain, module=module, first=SCHEDULED.phase)
    try:
        binary, dumps = toolchain.compile(rest)
    except process.Failed as failure:
        toolchain.compile(plain)  # if this fails too, the schedule is not to blame
        raise _first_rejected(rest, [step for _, step in steps], failure) from None
    listed = json.dumps([(number, step.name, step.module.text) for number, step in steps])
    texts = {toolchain.linalg_phase: linalg.text, SCHEDULED.phase: module.text, STEPS: listed}
    return binary, dumps and {**dumps, **{name: text.encode() for name, text in texts.items()}}


def has_pending_schedules(job: Job) -> bool:
    """Returns whether a job has schedules, and starts before the phase that applies them."""
    place = toolchain_of(job.target).phases.index
    return bool(job.schedules) and place(job.first) < place(SCHEDULED.phase)


def matches_nothing(placed: Placed) -> ScheduleError:
    if isinstance(placed.schedule, Script):
        return ScheduleError("The script changes nothing. Check what its match ops look for.")
    return placed.schedule.steps[0].error(
        f"Schedule({placed.schedule.pick}) picks no op that becomes a linalg op: each is a view, a "
        "scan or a scatter, runs on the host, or is gone after an earlier schedule."
    )


def without_scripts(module: MlirModule) -> MlirModule:
    """Removes transform scripts from a module, as they are no part of its program."""
    if "transform." not in module.text:
        return module
    parsed = module.parse()
    scripts = [
        x
        for x in listing.descendants(parsed.operation)
        if x.name.startswith("transform.") and x.parent.name == "builtin.module"
    ]
    for script in scripts:
        script.erase()
    for inner in listing.children(parsed.operation) if scripts else ():
        if inner.name == "builtin.module" and not listing.children(inner):
            inner.erase()
    text = parsed.operation.get_asm(enable_debug_info=True)
    return module._replace(text=module.tools.run(text)) if scripts else module


@functools.lru_cache(maxsize=8)  # one schedule is tried after another
def _linalg(job: Job) -> MlirModule:
    toolchain = toolchain_of(job.target)
    return job.module if job.first == toolchain.linalg_phase else toolchain.to_linalg(job)


def _first_rejected(job: Job, steps: Sequence[AppliedStep], failure: process.Failed) -> Exception:
    guilty = steps[-1]
    for step in steps[:-1]:
        try:
            toolchain_of(job.target).compile(replace(job, module=step.module))
        except process.Failed as earlier:
            guilty, failure = step, earlier
            break
    reason = f"it crashes ({failure.crash})" if failure.crash else first_error(failure)
    return ScheduleError(
        f"{guilty.name} gives IR that does not compile for {job.target.name}: {reason}.",
        guilty.name,
        guilty.line,
    )
