"""Runs a program for the results view, leaving its state, the inputs and the seed as they were."""

from __future__ import annotations

import contextlib
import copy
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from explorer.errors import Cancelled
from explorer.graph import TensorType
from explorer.graph.names import few
from explorer.recording.structure import named_tensors
from explorer.widgets.frontend.protocol import Agreement, Results, RunCard
from explorer.widgets.state.inputs import Inputs
from explorer.widgets.state.view_state import ViewState
from explorer.widgets.state.workloads import STALE

_OUTPUTS_SHOWN = 12
_EDGE = 3  # values shown at each end of a dimension


def side_by_side(states: Sequence[ViewState]) -> Iterator[Results]:
    """Runs each state's program, and yields the results view's content as it grows."""
    cards: list[RunCard] = []
    results = Results(runs=cards)
    programs = []
    for state in states:
        programs.append(program := state.program_to_run())
        cards.append(run_card(program, state))
        cards[-1]["options"] += [f"edited {state.draft['stage']}"] if state.draft else []
        yield copy.deepcopy(results)
        if state.can_profile:
            add_times(cards[-1], state, program)
            yield copy.deepcopy(results)
    if len(states) == 2:
        first, second = ("edited " * bool(x.draft) + x.settings.device for x in states)
        call = states[0].inputs_for(programs[0])
        with states[0].jobs.between_cells(f"Comparing {first} with {second}"):
            compared = programs[1].compare(programs[0], *call.args, **call.kwargs)
        yield {**results, "comparison": agreement(compared, first, second)}


def run_card(program: Any, state: ViewState) -> RunCard:
    """Runs the program, and returns a card of its outputs and their error against eager."""
    device, call, jobs = program.device, state.inputs_for(program), state.jobs
    with jobs.between_cells(f"Running on {device.name}"):
        started = time.perf_counter()
        result = program.dry_run(*call.args, **call.kwargs)
        seconds = time.perf_counter() - started
    outputs = list(named_tensors(result))
    card: RunCard = {
        "device": device.name,
        "description": device.description,
        "times": {"This call": seconds},
        "outputs": [
            {"name": name, "type": str(TensorType.of(tensor)), "values": preview(tensor)}
            for name, tensor in outputs[:_OUTPUTS_SHOWN]
        ],
        "printed": program.printed,
        "notes": _notes(state, program, call, len(outputs)),
        "failures": {},
        "options": [*state.compiled_as.options_in_words, *state.settings.steering.in_words],
        "agreement": None,
    }
    if not outputs and card["printed"]:  # there is nothing to compare
        return card
    with noting_failure(card, "Not checked"):
        with jobs.between_cells(f"Checking the result of {device.name}"):
            verification = program.verify(*call.args, **call.kwargs)
            stale = [*dict.fromkeys((*state.workload.changes(program), *verification.stale))]
        verdict = agreement(verification, verification.labels[1])
        card["agreement"] = _outdated(verdict, stale) if stale else verdict
    return card


def add_times(card: RunCard, state: ViewState, program: Any) -> None:
    with noting_failure(card, "Not profiled"):
        if state.draft:  # it runs in a child process, so only its kernels can be timed
            what = "Warm call" if state.workload.opened else "Kernels alone"
            inputs = state.inputs_for(program)
            with state.jobs.between_cells(f"Timing the edit on {state.settings.device}"):
                card["times"] = {what: program.profile(*inputs.args, **inputs.kwargs).warm}
            return
        profile = state.profile()
        card["times"] = {
            "Warm call": profile.warm,
            "Eager": profile.eager,
            "First call": profile.first_call,
            "Compile": profile.compile or None,
        }


def agreement(verification: Any, reference: str, checked: str = "") -> Agreement:
    if verification.ok:
        verb = f"{checked} matches" if checked else "Matches"
        detail = f"Largest error: {verification.error:.2g}"
        if spoiled := _not_finite(verification):
            op = verification.op
            return {
                "ok": True,
                "isWarning": True,
                "summary": f"{verb} {reference}, but {spoiled}.",
                "detail": verification.finding,
                "handles": [op.handle] if op else [],
            }
        return {"ok": True, "summary": f"{verb} {reference}.", "detail": detail, "handles": []}
    summary, _, detail = str(verification).partition("\n")
    handles = [verification.op.handle] if verification.op else []
    return {"ok": False, "summary": summary, "detail": detail, "handles": handles}


def _not_finite(verification: Any) -> str:
    """Describes the first output that has NaNs or is all infinite, since agreement on those says
    little about the program."""
    for label, tensor in verification.actual:
        name = f"the {label}"
        if not tensor.numel():
            continue
        if nans := int(tensor.isnan().sum()):
            share = (
                "all NaN"
                if nans == tensor.numel()
                else f"NaN in {nans:,} of {tensor.numel():,} places"
            )
            return f"{name} is {share}"
        if tensor.isinf().all():
            return f"{name} is all infinite"
    return ""


def _outdated(agreement: Agreement, stale: Sequence[str]) -> Agreement:
    """Marks a verdict as stale, since the model has changed after it was traced."""
    blamed = agreement["handles"]
    detail = f"It differs in {few(stale)}." + (f"\n{agreement['detail']}" if blamed else "")
    return {"ok": False, "isStale": True, "summary": STALE, "detail": detail, "handles": blamed}


@contextlib.contextmanager
def noting_failure(card: RunCard, heading: str) -> Iterator[None]:
    """Shows an error on the card, so that the outputs which it already has are kept."""
    try:
        yield
    except Cancelled:
        raise
    except Exception as error:
        card["failures"] = {**card["failures"], heading: str(error)}


def preview(tensor: torch.Tensor) -> str:
    """Formats the corners of the first matrix in the tensor."""
    if not tensor.numel():
        return ""
    leading = max(0, tensor.dim() - 2)
    matrix = torch.atleast_2d(tensor[(0,) * leading])

    def shown(size: int) -> list[int | None]:
        return [*range(size)] if size <= 2 * _EDGE else [*range(_EDGE), None, size - 1]

    def cell(row: int | None, column: int | None) -> str:
        if row is None or column is None:
            return "…"
        value = matrix[row, column].item()
        return f"{value:.4g}" if isinstance(value, float | complex) else str(value)

    rows = [[cell(r, c) for c in shown(matrix.shape[1])] for r in shown(matrix.shape[0])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    return "\n".join([f"[{'0, ' * leading}:, :]", *lines] if leading else lines)


def _notes(state: ViewState, program: Any, call: Inputs, outputs: int) -> list[str]:
    notes = [f"The inputs are those of step {state.workload.step}."] if state.workload.step else []
    if call.is_made_up:
        remedy = "Give your own to explore()" if hasattr(program, "computation") else "See Inputs"
        notes += [f"The inputs are made up. {remedy}."] if call.args or call.kwargs else []
    if reason := program.recording.single_use:
        notes.append(f"The program stands for one call only, because {reason}.".partition("\n")[0])
    if fallbacks := program.fallbacks:
        listed = ", ".join(f"{name} ×{count}" for name, count in fallbacks.items())
        notes.append(f"Eager PyTorch ran these on the host: {listed}.")
    if outputs > _OUTPUTS_SHOWN:
        notes.append(f"These are the first {_OUTPUTS_SHOWN} of {outputs} outputs.")
    return notes
