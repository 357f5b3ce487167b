"""A subject on one device. Each step of compiling and measuring is done when first needed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from explorer.errors import ExplorerError
from explorer.widgets.calls import Call
from explorer.widgets.jobs import Jobs
from explorer.widgets.subjects import Subject


@dataclass(frozen=True)
class Bench:
    """Immutable, so that work in progress is not confused by a new trace or another device."""

    subject: Subject
    device: str
    optimize: bool
    jobs: Jobs

    def program(self) -> Any:
        return self.subject.program(self.device, self.optimize, self.jobs)

    @contextlib.contextmanager
    def reading(self, description: str) -> Iterator[None]:
        with self.jobs.task(description), self.subject.reading:
            yield

    def dispatches(self) -> list[Any]:
        program = self.program()
        with self.reading("Finding the kernels"):
            return list(program.dispatches)

    def stage(self, name: str) -> Any:
        known = self.subject.stages(self.device)
        if name not in known:
            raise ExplorerError(
                f"On {self.device} the stages are {', '.join(known)}, not {name!r}."
            )
        opened = self.subject.opened_stage(name)
        program = None if opened else self.program()
        with self.reading(f"Reading {name}"):
            stage = program.stages[name] if program else opened
            stage.to_string()  # the first look at a stage runs the compiler
        return stage

    def compile_edit(self, stage: Any) -> Any:
        with self.jobs.task(f"Compiling the edit for {self.device}"):
            return self.subject.compile_edit(stage, self.device, self.optimize)

    def call(self, program: Any) -> Call:
        return self.subject.call_for(program)

    def profile(self) -> Any:
        profiles, key = self.subject.profiles, (self.device, self.optimize)
        if key not in profiles:
            program = self.program()
            call = self.call(program)
            self.dispatches()  # read apart, so that stages can still be read during the timing
            with self.jobs.task(f"Timing the kernels on {self.device}"):
                profiles[key] = program.profile(*call.args, **call.kwargs)
        return profiles[key]

    def verification(self) -> Any:
        program = self.program()
        verifications, key = self.subject.verifications, (self.device, self.optimize)
        if key not in verifications:
            call = self.call(program)
            with self.jobs.task("Comparing each op with eager"):
                verification = program.verify(*call.args, **call.kwargs)
                verification._by_handle()
            verifications[key] = verification
        return verifications[key]
