"""Tries what the Steer view holds, and keeps each variant with its time and verdict."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from explorer.api.diff import diff
from explorer.api.sweeps import verdict_and_time
from explorer.errors import Cancelled, ExplorerError
from explorer.runtime.devices import devices
from explorer.target import find_target, targets
from explorer.widgets.frontend.protocol import Document, TryVariant
from explorer.widgets.state.steering import Steering
from explorer.widgets.state.view_state import ViewState

_MOST_KEPT = 50


def tried(state: ViewState, request: TryVariant, name: str) -> ViewState:
    """The state of the variant, once it compiles. `name` is the widget's, in the notebook."""
    present = [device.name for device in devices()]
    chosen = request.target if request.target in present else find_target(request.target).name
    is_here = chosen in present
    steering = Steering("" if is_here else chosen, request.flags.strip(), request.schedule.rstrip())
    variant = replace(
        state, device=chosen if is_here else state.device, steering=steering, drafts=()
    )
    with steering.placing_errors():
        program = variant.program()
    verdict, seconds = _judged(variant, program)
    workload = f"{name}.computation" if state.workload.computation else f"{name}.opened"
    plain = "" if state.optimize else ", optimize=False"
    kept, method = state.workload.variants, "compile" if is_here else "lower"
    kept[variant.setup] = {
        "number": kept.get(variant.setup, {}).get("number") or max(_numbers(state), default=0) + 1,
        "typed": [chosen, steering.flags, steering.schedule],
        "isPlain": not state.optimize,
        "stages": variant.stages,
        "verdict": verdict,
        "seconds": seconds,
        "recipe": f"{workload}.{method}({chosen!r}{plain}{steering.keywords()})",
    }
    for setup in list(kept)[:-_MOST_KEPT]:
        del kept[setup]
        state.workload.programs.pop(setup, None)
    return variant


def _judged(state: ViewState, program: Any) -> tuple[str, float | None]:
    if state.steering.target or not state.workload.can_run:
        return "not run", None
    call = state.call(program)
    with state.jobs.between_cells(f"Checking and timing it on {state.device}"):
        try:
            return verdict_and_time(program, call.args, call.kwargs)
        except Cancelled:
            raise
        except ExplorerError as error:
            return str(error), None


def _numbers(state: ViewState) -> list[int]:
    return [variant["number"] for variant in state.workload.variants.values()]


def numbered(state: ViewState, number: int) -> ViewState:
    for setup, variant in list(state.workload.variants.items()):
        if variant["number"] == number:
            own = {"optimize": setup.options.optimize, "function": setup.function}
            return replace(state, device=setup.device, steering=setup.steering, **own)  # type: ignore[arg-type]
    raise ExplorerError(f"There is no variant {number}. Try one first.")


def document(state: ViewState) -> Document:
    here = {device.name: device.description for device in devices()}
    absent = {x.name: f"{x.description} (not run)" for x in targets() if x.name not in here}
    return {
        "targets": [(name, f"{name}: {words}") for name, words in (here | absent).items()],
        "typed": [state.steering.target or state.device, *state.steering[1:]],
        "variants": list(state.workload.variants.values()),
    }


def difference(state: ViewState, first: int, second: int) -> Document:
    programs = [numbered(state, number).program() for number in (first, second)]
    with state.reading("Comparing the variants"):
        notes = diff(*programs).table().notes
    return {"notes": [x.partition(". See .")[0] for x in notes if x.startswith(("Disp", "Instr"))]}


def picture(state: ViewState) -> Document:
    program = state.program()
    with state.reading("Drawing the schedule"):
        return {"svg": program.draw_schedule().to_svg()}
