"""The immutable description of what a widget shows. Every document is computed from one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from explorer.api.stage import Stage
from explorer.errors import ExplorerError
from explorer.widgets.frontend.protocol import Draft
from explorer.widgets.frontend.views import Feature
from explorer.widgets.notebook.jobs import Jobs
from explorer.widgets.state.inputs import Inputs
from explorer.widgets.state.stamps import Depends, ResultCache, Stamp
from explorer.widgets.state.steering import NO_STEERING
from explorer.widgets.state.workloads import Settings, Workload

# What each kind of result depends on.
CODE = Depends.PROGRAM | Depends.DISPLAY
VERDICT = Depends.PROGRAM | Depends.DATA
VALUES = CODE | Depends.DATA | Depends.EDIT
TIMES = VERDICT | Depends.TIMING
RUN = TIMES | Depends.EDIT
EVERYTHING = RUN | CODE


class Services(NamedTuple):
    """What all the states of one widget share."""

    jobs: Jobs
    cache: ResultCache
    watch: Callable[[], None]  # starts watching for changes to the model and the inputs


class TriedVariant(NamedTuple):
    """Settings that were tried under Steer. They outlive a new trace, but the verdict does not."""

    settings: Settings
    stamp: Stamp
    verdict: str  # "verified", "NaN", "not run", "stale", or what went wrong
    seconds: float | None = None


@dataclass(frozen=True)
class ViewState:
    """A change makes a new state, so work in progress keeps the one that it started with.
    Compiling and measuring are done when first needed."""

    services: Services
    workload: Workload
    settings: Settings
    inputs: Inputs | None = None
    drafts: Sequence[Draft] = ()  # what the Edit view holds, the latest last
    variants: Mapping[int, TriedVariant] = field(default_factory=dict)  # by number
    data_version: int = 0  # counts changes to the model, its weights and the inputs
    names_version: int = 0
    run_number: int = 0

    def stamp(self, depends: Depends = EVERYTHING) -> Stamp:
        """Returns the versions of these parts of the state; by default, of all."""
        versions = {
            Depends.PROGRAM: f"{self.workload.serial_number} {hash(self.compiled_as):x}",
            Depends.DISPLAY: f"{self.names_version} {self.settings.function}",
            Depends.DATA: str(self.data_version),
            Depends.EDIT: self.draft["id"] if self.draft else "",
            Depends.TIMING: str(self.run_number),
        }
        return {str(part.name).lower(): versions[part] for part in depends}

    def using(self, settings: Settings) -> ViewState:
        return replace(self, settings=settings)

    def on(self, device: str) -> ViewState:
        """Returns this state on another device, without the steering, which is for one device."""
        if device == self.settings.device:
            return self
        return self.using(self.settings._replace(device=device, steering=NO_STEERING))

    def is_current(self, variant: TriedVariant) -> bool:
        return variant.stamp == self.using(variant.settings).stamp(VERDICT)

    @property
    def jobs(self) -> Jobs:
        return self.services.jobs

    @property
    def compiled_as(self) -> Settings:
        """The settings, without a function that is chosen only to be drawn."""
        stage = self.workload.opened and self.workload.stage
        return self.settings._replace(function=(stage and self.function_in(stage)) or "")

    @property
    def stages(self) -> tuple[str, ...]:
        return self.workload.stages(self.settings)

    def function_in(self, stage: Stage) -> str | None:
        function = self.settings.function
        return function if function and function in stage.functions else None

    # Code

    def program(self) -> Any:
        workload, settings = self.workload, self.compiled_as
        if Feature.PROGRAM not in workload.features:
            raise ExplorerError(workload.excuse)
        if settings not in workload.programs:
            with self.jobs.task(f"Compiling for {settings.target}"), workload.compiling:
                if settings not in workload.programs:
                    workload.programs[settings] = workload.compile(settings)
        return workload.programs[settings]

    def _opened(self, name: str) -> Stage | None:
        """Returns the stage of this name if the user opened it, so that it needs no compile."""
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
        if name not in (known := self.stages):
            raise ExplorerError(
                f"On {self.settings.target} the stages are {', '.join(known)}, not {name!r}."
            )
        opened = self._opened(name)
        program: Any = None if opened else self.program()
        with self.reading(f"Reading {name}"):
            stage = opened or program.stages[name]
            stage.to_string()  # the first look at a stage runs the compiler
        return stage

    # Edited IR

    def basis(self, stage: str) -> str:
        """Returns a key for the text of a stage. A draft applies only to the text it began from."""
        settings = "" if self._opened(stage) else f" {hash(self.compiled_as):x}"
        return f"{self.workload.serial_number} {stage}{settings}"

    @property
    def draft(self) -> Draft | None:
        """The edit that Run uses: the latest one of a stage that is on show."""
        return next((x for x in self.drafts[::-1] if x["basis"] == self.basis(x["stage"])), None)

    def edited(self, stage: str, text: str | None, pipeline: str) -> Stage:
        found = self.stage(stage)
        with self.jobs.task(f"Changing {stage}"):
            found = found if text is None else found.edit(text)
            return found.apply(pipeline) if pipeline.strip() else found

    def compile_edit(self, stage: Stage) -> Any:
        settings = self.settings
        with self.jobs.task(f"Compiling the edit for {settings.device}"):
            if stage.ir.program.opened and self._opened(stage.name):
                options = {"optimize": settings.optimize, "function": self.function_in(stage)}
                return stage.compile(settings.device, **options, **settings.steering.options)
            return stage.compile()

    # Running

    @property
    def can_run(self) -> bool:
        return self.workload.can_run and not self.settings.steering.target

    @property
    def can_profile(self) -> bool:
        return self.can_run and self.workload.can_profile

    def _require_runnable(self) -> None:
        if self.workload.refusal:
            raise ExplorerError(self.workload.refusal)
        if target := self.settings.steering.target:
            raise ExplorerError(f"No device here runs {target}. Choose another target under Steer.")

    def program_to_run(self) -> Any:
        self._require_runnable()
        if (draft := self.draft) is None:
            return self.program()
        return self.compile_edit(self.edited(draft["stage"], draft["text"], draft["pipeline"]))

    def inputs_for(self, program: Any) -> Inputs:
        """Returns the inputs to run on. From now on, a change to them or the model is noticed."""
        self._require_runnable()
        if self.inputs is None and not self.workload.stage:
            raise ExplorerError("Running needs inputs. Write explorer.explore(program, *inputs).")
        self.services.watch()
        return self.inputs or Inputs(tuple(program.example_inputs()), is_made_up=True)

    def profile(self) -> Any:
        self._require_runnable()
        self.dispatches()  # read first, so that stages can still be read during the timing
        task = f"Timing the kernels on {self.settings.device}"
        return self._cached("profile", TIMES, task, lambda x, args, kw: x.profile(*args, **kw))

    @property
    def known_profile(self) -> Any:
        return self.services.cache.get("profile", self.stamp(TIMES))

    def values(self) -> Any:
        if self.draft:
            raise ExplorerError("Edited IR gives only its outputs. Reset the edit to see values.")

        def compute(program: Any, args: Any, kwargs: Any) -> Any:
            self.workload.require_unchanged(program)
            return program.values(*args, **kwargs)

        return self._cached("values", VALUES, f"Running each op on {self.settings.device}", compute)

    def verification(self) -> Any:
        def compute(program: Any, args: Any, kwargs: Any) -> Any:
            self.workload.require_unchanged(program)
            verification = program.verify(*args, **kwargs)
            verification.by_handle()  # runs each op, which must happen between cells
            return verification

        return self._cached("verification", VERDICT, "Comparing each op with eager", compute)

    def _cached(self, name: str, depends: Depends, task: str, compute: Callable[..., Any]) -> Any:
        """Calls `compute(program, args, kwargs)` between cells, unless its result is cached."""
        cache, stamp = self.services.cache, self.stamp(depends)
        if (result := cache.get(name, stamp)) is None:
            self._require_runnable()
            program = self.program()
            with self.jobs.between_cells(task):
                inputs = self.inputs_for(program)
                if (result := cache.get(name, stamp)) is None:  # another job may have been first
                    result = compute(program, inputs.args, inputs.kwargs)
                    cache.put(name, stamp, result)
        return result
