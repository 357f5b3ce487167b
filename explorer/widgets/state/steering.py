"""What the Steer view holds: a target, flags and a schedule, as they were typed."""

from __future__ import annotations

import ast
import contextlib
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from explorer.errors import ScheduleError
from explorer.lowering.schedules.schedule import Schedule, Script

_STEPS = ("tile", "interchange", "fuse", "pack", "unroll", "vectorize", "parallelize")
_EXAMPLE = 'Write Schedule(op="aten.mm").tile(64, 64), a list of such, or a transform script.'


class Steering(NamedTuple):
    target: str = ""  # one that no device here runs; else the widget's device decides
    flags: str = ""
    schedule: str = ""

    @classmethod
    def of(cls, compiled: Any, is_absent: bool = False) -> Steering:
        own, target = compiled.schedules, compiled.target.name * is_absent
        texts = (repr(x).replace(").", ")\n.", -isinstance(x, Schedule)) for x in own)
        text = own[0].text if [type(x) for x in own] == [Script] else ",\n".join(texts)
        return cls(target, shlex.join(compiled.flags), text)

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments for `compile` and `lower`."""
        return {"flags": self.flags, "schedule": _ScheduleReader(self.schedule).schedules}

    @property
    def in_words(self) -> list[str]:
        steered = " and ".join(
            x for x, on in (("a schedule", self.schedule), ("flags", self.flags)) if on
        )
        return [
            x for x in (self.target and f"for {self.target}", steered and f"with {steered}") if x
        ]

    @contextlib.contextmanager
    def placing_errors(self) -> Iterator[None]:
        """An error at a step gets the line that the step was typed on."""
        reader = _ScheduleReader(self.schedule)
        try:
            yield
        except ScheduleError as error:
            lines = (
                line for step, line in reader.steps if error.step and step.startswith(error.step)
            )
            error.line = error.line or next(lines, 1)
            raise

    def keywords(self) -> str:
        """The options as Python source, to follow the first argument of a call."""
        schedules = _spelled(self.options["schedule"]).replace("Schedule(", "explorer.Schedule(")
        flags = f", flags={shlex.split(self.flags)!r}" if self.flags.strip() else ""
        return flags + (f", schedule={schedules}" if schedules else "")


NO_STEERING = Steering()


def _spelled(schedules: list[Schedule | Script]) -> str:
    return repr(schedules[0] if len(schedules) == 1 else schedules) if schedules else ""


class _ScheduleReader:
    """It evaluates nothing but literals and a schedule's own methods."""

    def __init__(self, text: str) -> None:
        self.steps: list[tuple[str, int]] = []
        self.schedules: list[Schedule | Script] = []
        if "transform." in text and "Schedule(" not in text and text.lstrip()[0] not in "['\"":
            self.schedules = [Script(text)]
            return
        try:
            (listed,) = ast.parse(f"[{text}\n]").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            line = min(getattr(error, "lineno", 0) or 1, text.count("\n") + 1)
            raise ScheduleError(f"Line {line} is not Python. {_EXAMPLE}", line=line) from None
        self.schedules = self._list(getattr(listed, "value", listed))

    def _list(self, node: ast.AST) -> list[Schedule | Script]:
        if isinstance(node, ast.List):
            return [x for each in node.elts for x in self._list(each)]
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return [Script(node.value)]
        return [self._schedule(node)]

    def _schedule(self, node: Any) -> Schedule:
        function = node.func if isinstance(node, ast.Call) else node
        name, line = (
            getattr(function, "attr", getattr(function, "id", "")),
            function.end_lineno or 1,
        )
        if not isinstance(node, ast.Call) or name not in ("Schedule", *_STEPS):
            known = f"The steps are {', '.join(_STEPS)}." if hasattr(function, "attr") else _EXAMPLE
            raise ScheduleError(f"Line {line} has no step that is known. {known}", line=line)
        is_first = name == "Schedule"
        make = (
            Schedule
            if is_first
            else getattr(self._schedule(getattr(function, "value", function)), name)
        )
        try:
            keywords = {str(x.arg): ast.literal_eval(x.value) for x in node.keywords}
            schedule = make(*map(ast.literal_eval, node.args), **keywords)
        except (TypeError, ValueError):
            usage = "names" if is_first else "numbers, written out"
            raise ScheduleError(f"On line {line}, {name}() takes {usage}.", line=line) from None
        except ScheduleError as error:
            raise ScheduleError(str(error), error.step, line) from None
        self.steps += [(str(step), line) for step in schedule.steps[-1:]]
        return schedule
