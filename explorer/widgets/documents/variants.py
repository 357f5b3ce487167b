"""Compiles, checks and times what the Steer view holds, and describes the variants tried."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from explorer.api.diff import diff
from explorer.errors import Cancelled, ExplorerError, ScheduleError
from explorer.runtime.devices import devices
from explorer.target import find_target, targets
from explorer.widgets.frontend.protocol import Document, TryVariant
from explorer.widgets.state.stamps import OutdatedTrace
from explorer.widgets.state.steering import NO_STEERING, Steering
from explorer.widgets.state.view_state import VERDICT, TriedVariant, ViewState
from explorer.widgets.state.workloads import Settings

_TAKES_EVERY_STEP = "mlir-jit"
_EXAMPLES = {  # by the family of ops that they pick, the most instructive first
    "conv": ["fuse(1, 4, 1, 16)\n.tile(0, 0, 0, 0, 1, 1)\n.vectorize()", "parallelize(1, 8)"],
    "mm": ["tile(64, 64, 128)\n.tile(4, 16, 1)\n.vectorize()", "parallelize(32, 32)"],
    "bmm": ["tile(1, 64, 64, 128)\n.tile(1, 4, 16, 1)\n.vectorize()", "parallelize(1, 32, 32)"],
}


def described(state: ViewState) -> list[Document]:
    rows: list[Document] = []
    for number, variant in state.variants.items():
        settings, is_current = variant.settings, state.is_current(variant)
        rows.append(
            {
                "number": number,
                "typed": settings.typed,
                "options": settings.options_in_words,
                "isShown": settings == state.compiled_as,
                "hasSameOptions": settings[1:4] == state.compiled_as[1:4],
                "verdict": variant.verdict if is_current else "out of date",
                "seconds": variant.seconds if is_current else None,
                "recipe": _recipe(settings, "opened" if state.workload.stage else "computation"),
            }
        )
    return rows


def _recipe(settings: Settings, attribute: str) -> str:
    """Returns the Python that compiles a variant, to follow the widget's name and a dot."""
    method = "lower" if settings.steering.target else "compile"
    keywords = [
        "" if settings.optimize else ", optimize=False",
        f", disable={list(settings.disable)!r}" if settings.disable else "",
        f", function={settings.function!r}" if settings.function else "",
        settings.steering.keywords(),
    ]
    return f"{attribute}.{method}({settings.target!r}{''.join(keywords)})"


def as_typed(state: ViewState, request: TryVariant) -> Settings:
    present = [device.name for device in devices()]
    chosen = request.target if request.target in present else find_target(request.target).name
    is_here = chosen in present
    return state.compiled_as._replace(
        device=chosen if is_here else state.settings.device,
        steering=Steering(chosen * (not is_here), request.flags.strip(), request.schedule.rstrip()),
    )


def may_replace_form(form: Sequence[str], state: ViewState, settings: Settings) -> bool:
    """Returns whether the Steer view may show these settings: they are a variant's, and what it
    holds now is blank or is listed under Variants, so that nothing typed is lost."""
    known = [x.settings for x in state.variants.values()]
    is_variant = settings.steering != NO_STEERING or settings in known
    kept = [["", ""], *(x.typed[1:] for x in known)]
    return is_variant and [form[1].strip(), form[2].rstrip()] in kept


def compiled(state: ViewState, settings: Settings) -> Any:
    with settings.steering.placing_errors():
        return state.using(settings).program()


def example(state: ViewState, target: str) -> Settings:
    """Returns a schedule that compiles for this graph, on the target if it takes one. IREE
    rewrites many ops before it tiles them, so only a compile can tell."""
    for request in _examples(target):
        try:
            compiled(state, settings := as_typed(state, request))
            return settings
        except ScheduleError as error:
            refusal = error
    raise ExplorerError(f"No example schedule applies to this program. {refusal}")


def _examples(target: str) -> Iterator[TryVariant]:
    for each in dict.fromkeys((target, _TAKES_EVERY_STEP)):
        for family, schedules in _EXAMPLES.items():
            yield from (TryVariant(each, "", f'Schedule(op="{family}")\n.{x}') for x in schedules)
    yield TryVariant(_TAKES_EVERY_STEP, "", "Schedule()\n.tile(8)")


def judged(state: ViewState, settings: Settings) -> TriedVariant:
    """Checks and times a variant. To be called between cells."""
    state = replace(state, settings=settings, drafts=())
    return TriedVariant(settings, state.stamp(VERDICT), *_verdict(state, state.program()))


def _verdict(state: ViewState, program: Any) -> tuple[str, float | None]:
    if not state.can_run:
        return "not run", None
    inputs = state.inputs_for(program)
    try:
        state.workload.require_unchanged(program)
        found = program.verify(*inputs.args, **inputs.kwargs)
        if not found.ok:
            after = f", after {found.step}" if found.step else ""
            return f"differs by {found.error:.3g}{after}", None
        verdict = "NaN" if any(x.isnan().any() for _, x in found.actual) else "verified"
        return verdict, program.time(*inputs.args, **inputs.kwargs)
    except OutdatedTrace:
        return "stale", None
    except Cancelled:
        raise
    except ExplorerError as error:
        return str(error), None


def targets_document(_: ViewState) -> Document:
    here = {device.name: device.description for device in devices()}
    absent = {x.name: f"{x.description} (not run)" for x in targets() if x.name not in here}
    return {"targets": [(name, f"{name}: {words}") for name, words in (here | absent).items()]}


def numbered(state: ViewState, number: int) -> ViewState:
    if number not in state.variants:
        raise ExplorerError(f"There is no variant {number}. Try one under Steer first.")
    return state.using(state.variants[number].settings)


def nearest_stage(state: ViewState, stage: str) -> str:
    """Returns the stage to show for a variant, which may lack the chosen one."""
    if stage in state.stages:
        return stage
    return "linalg" if stage == "scheduled" and "linalg" in state.stages else state.stages[-1]


def difference(state: ViewState, first: int, second: int) -> Document:
    programs = [numbered(state, number).program() for number in (first, second)]
    with state.reading("Comparing the variants"):
        notes = diff(*programs).table().notes
    return {"notes": [x.partition(". See .")[0] for x in notes if x.startswith(("Disp", "Instr"))]}


def picture(state: ViewState) -> Document:
    program = state.program()
    with state.reading("Drawing the schedule"):
        return {"svg": program.draw_schedule().to_svg()}
