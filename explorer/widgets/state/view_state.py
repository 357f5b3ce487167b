"""A workload on one device. Each step of compiling and measuring is done when first needed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from explorer.api.stage import Stage
from explorer.errors import ExplorerError
from explorer.graph.names import few
from explorer.widgets.frontend.protocol import Draft
from explorer.widgets.frontend.views import Feature
from explorer.widgets.notebook.jobs import Jobs
from explorer.widgets.state.inputs import Inputs
from explorer.widgets.state.steering import NO_STEERING, Steering
from explorer.widgets.state.workloads import STALE, Setup, Workload


@dataclass(frozen=True)
class ViewState:
    """Immutable, so that work in progress is not confused by a new trace or another device."""

    workload: Workload
    device: str
    optimize: bool
    jobs: Jobs
    watch: Callable[[], None]  # from now on, for changes to the model and the inputs
    drafts: Sequence[Draft] = ()  # what the Edit view holds, the latest last
    function: str = ""
    steering: Steering = NO_STEERING

    @property
    def setup(self) -> Setup:
        setup = self.workload.setup(self.device, self.optimize, self.function)
        return setup._replace(steering=self.steering)

    @property
    def stages(self) -> tuple[str, ...]:
        return self.workload.stages(self.device, self.steering)

    @property
    def target(self) -> str:
        return self.steering.target or self.device

    def function_in(self, stage: Stage) -> str | None:
        return self.function if self.function and self.function in stage.functions else None

    def program(self) -> Any:
        workload = self.workload
        if Feature.PROGRAM not in workload.features:
            raise ExplorerError(workload.excuse)
        if self.setup not in workload.programs:
            with self.jobs.task(f"Compiling for {self.target}"), workload.compiling:
                if self.setup not in workload.programs:
                    workload.programs[self.setup] = workload.compile(self.setup)
        return workload.programs[self.setup]

    def _opened(self, name: str) -> Stage | None:
        """The stage of this name, if it can be edited with no program."""
        stage = self.workload.stage
        return stage if stage and stage.name == name else None

    @contextlib.contextmanager
    def reading(self, description: str) -> Iterator[None]:
        with self.jobs.task(description), self.workload.reading:
            yield

    def dispatches(self) -> list[Any]:
        program = self.program()
        with self.reading("Finding the kernels"):
            return list(program.dispatches)

    def stage(self, name: str) -> Stage:
        known = self.stages
        if name not in known:
            raise ExplorerError(
                f"On {self.target} the stages are {', '.join(known)}, not {name!r}."
            )
        opened = self._opened(name)
        program: Any = None if opened else self.program()
        with self.reading(f"Reading {name}"):
            stage = opened or program.stages[name]
            stage.to_string()  # the first look at a stage runs the compiler
        return stage

    def basis(self, stage: str) -> str:
        """Names the text of a stage. A draft holds only while this stays the same."""
        how = f" {self.device} {self.optimize} {self.setup.function} {hash(self.steering)}"
        return f"{self.workload.serial_number} {stage}{'' if self._opened(stage) else how}"

    @property
    def draft(self) -> Draft | None:
        """The one that Run honours."""
        return next((x for x in self.drafts[::-1] if x["basis"] == self.basis(x["stage"])), None)

    def changed(self, stage: str, edited: str | None, pipeline: str) -> Stage:
        found = self.stage(stage)
        with self.jobs.task(f"Changing {stage}"):
            found = found if edited is None else found.edit(edited)
            return found.apply(pipeline) if pipeline.strip() else found

    def program_to_run(self) -> Any:
        if self.workload.refusal:  # known without a compile
            raise ExplorerError(self.workload.refusal)
        self._require_device()
        if (draft := self.draft) is None:
            return self.program()
        return self.compile_edit(self.changed(draft["stage"], draft["text"], draft["pipeline"]))

    def compile_edit(self, stage: Stage) -> Any:
        with self.jobs.task(f"Compiling the edit for {self.device}"):
            if stage.ir.program.opened and self._opened(stage.name):
                function = self.function_in(stage)
                options = {"optimize": self.optimize, "function": function, **self.steering.options}
                return stage.compile(self.device, **options)
            return stage.compile()

    def call(self, program: Any) -> Inputs:
        """The inputs, for a verdict that must not outlive them."""
        self._require_device()
        self.watch()
        return self.workload.call_for(program)

    def _require_device(self) -> None:
        if self.steering.target:
            raise ExplorerError(f"No device here runs {self.target}. Choose another under Steer.")

    def profile(self) -> Any:
        profiles, key = self.workload.profiles, self.setup
        if key not in profiles:
            self.dispatches()  # read apart, so that stages can still be read during the timing
            profiles[key] = self.measure(self.program())
        return profiles[key]

    def measure(self, program: Any) -> Any:
        call = self.call(program)
        with self.jobs.between_cells(f"Timing the kernels on {self.device}"):
            return program.profile(*call.args, **call.kwargs)

    def values(self) -> Any:
        if self.draft:
            raise ExplorerError("Edited IR gives only its outputs. Reset the edit to see values.")
        program = self.program()
        if (found := self.workload.values.get(self.setup)) is None:
            call = self.call(program)
            with self.jobs.between_cells(f"Running each op on {self.device}"):
                found = program.values(*call.args, **call.kwargs)
            self.workload.values = {self.setup: found}
        return found

    def verification(self) -> Any:
        program = self.program()
        verifications, key = self.workload.verifications, self.setup
        if key not in verifications:
            call = self.call(program)
            with self.jobs.between_cells("Comparing each op with eager"):
                verification = program.verify(*call.args, **call.kwargs)
                if stale := self.workload.stale(verification):
                    raise ExplorerError(f"{STALE} It differs in {few(stale)}. Trace it again.")
                verification.by_handle()
            verifications[key] = verification
        return verifications[key]
