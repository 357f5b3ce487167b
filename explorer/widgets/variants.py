"""Tries what the Steer view holds, and keeps each variant with its time and verdict."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from explorer.api.diff import diff
from explorer.api.sweeps import verdict_and_time
from explorer.errors import Cancelled, ExplorerError
from explorer.runtime.devices import devices
from explorer.target import find_target, targets
from explorer.widgets.bench import Bench
from explorer.widgets.protocol import Document, TryVariant
from explorer.widgets.steering import Steering

_MOST_KEPT = 50


def tried(bench: Bench, request: TryVariant, name: str) -> Bench:
    """The bench of the variant, once it compiles. `name` is the widget's, in the notebook."""
    present = [device.name for device in devices()]
    chosen = request.target if request.target in present else find_target(request.target).name
    is_here = chosen in present
    steering = Steering("" if is_here else chosen, request.flags.strip(), request.schedule.rstrip())
    variant = replace(
        bench, device=chosen if is_here else bench.device, steering=steering, drafts=()
    )
    with steering.placing_errors():
        program = variant.program()
    verdict, seconds = _judged(variant, program)
    subject = f"{name}.computation" if bench.subject.computation else f"{name}.opened"
    plain = "" if bench.optimize else ", optimize=False"
    kept, method = bench.subject.variants, "compile" if is_here else "lower"
    kept[variant.setup] = {
        "number": kept.get(variant.setup, {}).get("number") or max(_numbers(bench), default=0) + 1,
        "typed": [chosen, steering.flags, steering.schedule],
        "isPlain": not bench.optimize,
        "stages": variant.stages,
        "verdict": verdict,
        "seconds": seconds,
        "recipe": f"{subject}.{method}({chosen!r}{plain}{steering.keywords()})",
    }
    for setup in list(kept)[:-_MOST_KEPT]:
        del kept[setup]
        bench.subject.programs.pop(setup, None)
    return variant


def _judged(bench: Bench, program: Any) -> tuple[str, float | None]:
    if bench.steering.target or not bench.subject.can_run:
        return "not run", None
    call = bench.call(program)
    with bench.jobs.between_cells(f"Checking and timing it on {bench.device}"):
        try:
            return verdict_and_time(program, call.args, call.kwargs)
        except Cancelled:
            raise
        except ExplorerError as error:
            return str(error), None


def _numbers(bench: Bench) -> list[int]:
    return [variant["number"] for variant in bench.subject.variants.values()]


def numbered(bench: Bench, number: int) -> Bench:
    for setup, variant in list(bench.subject.variants.items()):
        if variant["number"] == number:
            own = {"optimize": setup.options.optimize, "function": setup.function}
            return replace(bench, device=setup.device, steering=setup.steering, **own)  # type: ignore[arg-type]
    raise ExplorerError(f"There is no variant {number}. Try one first.")


def document(bench: Bench) -> Document:
    here = {device.name: device.description for device in devices()}
    absent = {x.name: f"{x.description} (not run)" for x in targets() if x.name not in here}
    return {
        "targets": [(name, f"{name}: {words}") for name, words in (here | absent).items()],
        "typed": [bench.steering.target or bench.device, *bench.steering[1:]],
        "variants": list(bench.subject.variants.values()),
    }


def difference(bench: Bench, first: int, second: int) -> Document:
    programs = [numbered(bench, number).program() for number in (first, second)]
    with bench.reading("Comparing the variants"):
        notes = diff(*programs).table().notes
    return {"notes": [x.partition(". See .")[0] for x in notes if x.startswith(("Disp", "Instr"))]}


def picture(bench: Bench) -> Document:
    program = bench.program()
    with bench.reading("Drawing the schedule"):
        return {"svg": program.draw_schedule().to_svg()}
