"""Runs a schedule in upstream MLIR's transform interpreter, one more step each time."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from explorer.compiler import process
from explorer.compiler.mlir_tools import MlirModule
from explorer.compiler.parsing import first_error
from explorer.compiler.scheduling.payload import TAG, Payload
from explorer.compiler.toolchain import AppliedStep
from explorer.compiler.upstream import client
from explorer.errors import ScheduleError
from explorer.lowering.schedules import transform_dialect
from explorer.lowering.schedules.schedule import Placed, Schedule, Script
from explorer.lowering.schedules.transform_dialect import GENERALIZED, LAST_CONSUMER, PRODUCER

_NO_MATCH = "expected to contain 1 payload op"  # from the check that follows each match
_IDLE = re.compile(r"unroll\(1\)|interchange.*")  # a sweep tries the order that there is, too
_WINDOWS = (
    " A convolution is vectorized along its rows: tile its output rows and its filter's rows to 1, "
    "use sizes that divide, and do not interchange it."
)


class _Prefix(NamedTuple):
    """The scripts that go as far as one step."""

    name: str
    scripts: list[str]
    line: int = 0
    ops: int | None = None  # that are run of each


def applied(placed: Placed, module: MlirModule) -> list[AppliedStep]:
    schedule, payload = placed.schedule, Payload(module)
    picked = payload.picked(placed)
    if schedule.pick is not None and not picked:
        return []
    text, steps = payload.tagged(_tags(schedule, payload, picked)), list[AppliedStep]()
    is_script, before = isinstance(schedule, Script), module.printed()
    for name, scripts, line, ops in _prefixes(schedule, payload, picked):
        try:
            located, after = client.ask("transformed", text, scripts, ops, TAG)
        except process.Failed as failure:
            if _NO_MATCH in str(failure) and not (placed.is_required or steps):
                return []
            has_windows = any(payload.nests[n].has_windows for n in picked)
            raise _refusal(name, line, failure, has_windows and "vectorize" in name) from None
        if is_script:  # a Schedule's own steps have been checked
            _require_sound(name, line, after, before)
        if after != before:
            steps.append(AppliedStep(name, module._replace(text=located), line))
        elif not is_script and not _IDLE.fullmatch(name):
            raise ScheduleError(f"{name} changes nothing. Leave it out.", name)
        before = after
    return steps


def _require_sound(name: str, line: int, after: str, before: str) -> None:
    """Raises if a step made a loop wrong. Loops that were so before may be meant that way."""
    if wrong := Counter(client.ask("wrong_loops", after)):
        for reason in wrong - Counter(client.ask("wrong_loops", before)):
            raise ScheduleError(f"{name}, on line {line}, cannot apply: {reason}.", name, line)


def _tags(schedule: Schedule | Script, payload: Payload, picked: list[int]) -> dict[str, list[int]]:
    tags = {f"{TAG}{number}": [number] for number in picked}
    for number in picked if LAST_CONSUMER in schedule.to_string() else ():
        if not (chain := payload.consumers(number)):
            raise ScheduleError(
                f"fuse() cannot apply. No elementwise op is the only reader of the result of "
                f"{payload.nests[number].name}, in the shape that it has. Use tile().",
                "fuse",
            )
        tags[f"{TAG}{number}.{LAST_CONSUMER}"] = chain[-1:]
        tags[f"{TAG}{number}.{PRODUCER}"] = [*payload.initializer(number), number, *chain[:-1]]
    return tags


def _for_op(script: str, number: int) -> str:
    own = transform_dialect.PICK.sub(f"{{{TAG}{number}}}", script)
    return re.sub(f"{LAST_CONSUMER}|{PRODUCER}|{GENERALIZED}", rf"{TAG}{number}.\g<0>", own)


def _prefixes(
    schedule: Schedule | Script, payload: Payload, picked: list[int]
) -> Iterator[_Prefix]:
    if isinstance(schedule, Script):
        scripts = [_for_op(schedule.text, number) for number in picked] or [schedule.text]
        try:
            ops = client.ask("script_ops", scripts[0])
        except process.Failed as failure:
            raise unreadable(failure) from None
        for count, (name, line) in enumerate(ops, 1):
            yield _Prefix(name, scripts, line, count)
        return
    for count, step in enumerate(schedule.steps, 1):
        fitted = (
            (transform_dialect.script(schedule.pick, schedule.steps[:count], payload.nests[n]), n)
            for n in picked
        )
        yield _Prefix(str(step), [_for_op(*each) for each in fitted])


def unreadable(failure: process.Failed) -> ScheduleError:
    place = re.search(r":(\d+):\d+", str(failure))
    line = int(place[1]) if place else 0
    where = f"Line {line} of the script" if line else "The script"
    return ScheduleError(f"{where} cannot be read: {first_error(failure)}.", line=line)


def _refusal(name: str, line: int, failure: process.Failed, of_windows: bool) -> ScheduleError:
    step = f"{name}, on line {line}," if line else name
    if _NO_MATCH in str(failure):
        return ScheduleError(f"{step} matches nothing.", name, line)
    said = re.search(r"Diagnostic message at loc\(.*?\): (.*?)(?:at loc\(|$)", str(failure), re.M)
    reason = f"MLIR crashes ({failure.crash})" if failure.crash else first_error(failure)
    reason = said[1].rstrip(".") if said else reason
    return ScheduleError(f"{step} cannot apply: {reason}.{_WINDOWS * of_windows}", name, line)
