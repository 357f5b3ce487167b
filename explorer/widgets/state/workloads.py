"""What a widget shows: a trace, a stage, or both a trace and a backend's blob."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

from explorer.analysis.ir.program_ir import OpenedFile
from explorer.analysis.numerics.verify import Verification
from explorer.analysis.performance.profile import Profile
from explorer.api.backends import LoweredModule
from explorer.api.computation import Computation
from explorer.api.opened.mlir import opened
from explorer.api.opened.stage import OpenedStage
from explorer.api.program import Program
from explorer.api.stage import Stage
from explorer.compiler.toolchain import ATEN, OPENED, TORCH, stages_for
from explorer.errors import ExplorerError, MlirError
from explorer.execution.plan import Options
from explorer.graph import Frame, Graph, LinkedText, Tier, Value
from explorer.graph.names import unique
from explorer.graph.text import graph_text
from explorer.lowering import printer
from explorer.lowering.schedules.schedule import schedules_of
from explorer.recording.tracing.arguments import as_tensor
from explorer.runtime.devices import open_device
from explorer.target import find_target
from explorer.widgets.frontend.views import VIEWS, Feature
from explorer.widgets.state.inputs import Inputs, made_up_inputs
from explorer.widgets.state.steering import NO_STEERING, Steering
from explorer.widgets.state.traced_model import Failure, TracedModel

STALE = "The model is no longer the one that was traced."
_AS_RECORDED = "The recorded ops in MLIR's torch dialect. Weights are arguments."
_STAGES = Feature.GRAPH | Feature.STAGES | Feature.TEXT
_COMPILES = _STAGES | Feature.PROGRAM


class Setup(NamedTuple):
    """All that a program depends on, besides its workload."""

    device: str
    options: Options
    function: str = ""
    steering: Steering = NO_STEERING


class Described(NamedTuple):
    text: LinkedText
    language: str
    purpose: str = ""
    command: str = ""


def described(stage: Stage) -> Described:
    text = stage.ir.text
    elided = LinkedText(stage.to_string().split("\n"), text.handles, text.parameters)
    return Described(elided, stage.language, stage.purpose, stage.command)


class Unopened(NamedTuple):
    """MLIR that does not parse."""

    text: str
    file: str
    error: MlirError


@dataclass(eq=False)
class Workload:
    """As it is by default, it is that of a widget that has nothing to show yet."""

    title: str = ""
    features: Feature = Feature.STEPS
    excuse: str = ""  # for a view that it cannot fill
    computation: Computation | None = None
    stage: Stage | None = None  # in place of a computation
    blob: tuple[str, Described] | None = None  # a further stage, with its name
    trace: TracedModel | None = None
    call: Inputs | None = None
    unopened: Unopened | None = None
    serial_number: int = field(default_factory=itertools.count().__next__)

    def __post_init__(self) -> None:
        self.programs: dict[Setup, Any] = {}
        self.profiles: dict[Setup, Profile] = {}
        self.verifications: dict[Setup, Verification] = {}
        self.variants: dict[Setup, dict[str, Any]] = {}  # as the Variants view shows them
        self.values: dict[Setup, Any] = {}  # of the latest setup only, since they are large
        self.statistics: list[tuple[str, str]] | None = None
        self.compact_figures: dict[Any, bool] = {}  # whether an unedited figure is cut into columns
        self.reading = threading.RLock()  # stages build their caches on first use
        self.compiling = threading.Lock()
        self._setups: dict[tuple[str, bool], Setup] = {}
        self._options = Options()  # but for the level, those of every compile
        self._is_unrepeatable = False

    @property
    def views(self) -> list[str]:
        return [view.name for view in VIEWS if view.needs in self.features]

    @property
    def graph(self) -> Graph:
        """The ops that handles refer to."""
        holder = self.computation or (self.stage and self.stage.ir.program)
        return holder.graph if holder else Graph((), (), ())

    @property
    def opened(self) -> OpenedFile | None:
        return self.stage.ir.program.opened if self.stage else None

    @property
    def callers(self) -> tuple[Frame, ...]:
        """The line that asked for the trace."""
        if self.computation:
            return self.computation.recording.signature.source.stack
        return self.stage.ir.program.callers if self.stage else ()

    @property
    def model(self) -> Any:
        return self.trace and self.trace.model

    @property
    def failure(self) -> Failure | None:
        return self.trace.failure if self.trace else None

    @property
    def refusal(self) -> str:
        """Why a graph that can be read and compiled cannot be run."""
        reason = self.computation and self.computation.recording.refusal
        return f"This program cannot be run, because {reason}." if reason else ""

    @property
    def can_run(self) -> bool:
        return (
            Feature.PROGRAM in self.features and bool(self.call or self.stage) and not self.refusal
        )

    @property
    def can_profile(self) -> bool:
        return self.can_run and bool(self.computation or self.opened)

    def call_for(self, program: Any) -> Inputs:
        if self.call is None and not self.stage:
            raise ExplorerError("Running needs inputs. Write explorer.explore(program, *inputs).")
        return self.call or Inputs(tuple(program.example_inputs()), is_made_up=True)

    def stale(self, verification: Verification) -> Sequence[str]:
        """Where the user's model now differs from the traced one."""
        changes = self.trace.changes_since() if self.trace else ()
        return [*dict.fromkeys((*changes, *verification.stale))]

    def live_objects(self) -> dict[str, Any]:
        """What a cell can change under a verdict."""
        call, given = self.call or Inputs(), self.trace.given if self.trace else Inputs()
        origin = self.computation and self.computation.recording.origin
        return {
            "models": (self.model, origin and origin.model),
            "arguments": (call.args, call.kwargs, [as_tensor(x) for _, x in call.arrays()]),
            "given": (given.args, given.kwargs),
            "weights": [x.state for x in list(self.programs.values()) if isinstance(x, Program)],
        }

    def watch_names(self, callback: Callable[[Workload, str, str], None]) -> None:
        """`callback`, a method, hears of each rename, whether a widget or a cell made it."""
        listener, workload = weakref.WeakMethod(callback), weakref.ref(self)

        def on_rename(value: Value, old: str, new: str) -> None:
            if (method := listener()) and (renamed := workload()):
                method(renamed, old, new)

        if self.computation:
            self.computation.on_rename.append(on_rename)

    # Stages and programs

    @functools.cached_property
    def first_stages(self) -> tuple[str, ...]:
        """Those that need no compile."""
        own = (ATEN.name, TORCH.name) if self.computation else (OPENED.name,) * bool(self.unopened)
        return (self.stage.name,) if self.stage else own + (self.blob or ())[:1]

    def stages(self, device: str, steering: Steering) -> tuple[str, ...]:
        if Feature.PROGRAM not in self.features:
            return self.first_stages
        target = find_target(steering.target or open_device(device).target)
        later = stages_for(target, bool(schedules_of(steering.options["schedule"])))
        return (*self.first_stages, *(spec.name for spec in later))

    def first_text(self, name: str) -> Described:
        if self.unopened:
            raise self.unopened.error
        if self.stage:
            return described(self.stage)
        if self.blob and name == self.blob[0]:
            return self.blob[1]
        if name == ATEN.name:
            return Described(graph_text(self.graph), ATEN.language, ATEN.purpose)
        return Described(printer.for_reading(self.graph), TORCH.language, _AS_RECORDED)

    def setup(self, device: str, optimize: bool, function: str = "") -> Setup:
        if (device, optimize) not in self._setups:
            target, usual = open_device(device).target, self._options
            options = Options.checked(
                target, optimize, usual.strict, usual.kernels.given, usual.disabled, usual.passes
            )
            self._setups[device, optimize] = Setup(device, options)
        is_chosen = self.stage and self.opened and function in self.stage.functions
        return self._setups[device, optimize]._replace(function=function if is_chosen else "")

    def add_program(self, program: Program) -> None:
        device, options = program.device.name, program.plan.options
        setup = self._setups[device, options.optimize] = Setup(device, options)
        setup = setup._replace(steering=Steering.of(program))
        self.programs[setup], self._options = program, options
        has_lost_passes = bool(program.plan.edits and not options.passes)
        self._is_unrepeatable = (
            program.is_edited
            or has_lost_passes
            or (Tier.KERNEL in program.plan.tiers.values() and not options.kernels.given)
        )

    def compile(self, setup: Setup) -> Any:
        device, options, function, steering = setup
        if self._is_unrepeatable:
            last = next(reversed(self.programs))
            level = "optimised" if last.options.optimize else "with plain IR"
            raise ExplorerError(
                "Another compile would lose this program's edited IR, or the kernels or passes "
                f"that it was saved with. Go back to {last.device}, {level}, or explore the model."
            )
        own = {
            "strict": options.strict,
            "kernels": options.kernels.given,
            "disable": options.disabled,
            "passes": options.passes,
        }
        workload: Any = self.stage or self.computation
        compile = workload.lower if steering.target else workload.compile
        return compile(
            steering.target or device,
            optimize=options.optimize,
            **({"function": function or None} if self.stage else own),
            **steering.options,
        )


def of_steps(runner: str) -> Workload:
    return Workload(runner, excuse=f"No step has run through {runner} yet.")


def of_computation(computation: Computation, call: Inputs | None, title: str = "") -> Workload:
    recording = computation.recording
    kinds = {x.kind for op in recording.graph.ops for x in op.source.scopes[:1] if not x.path}
    workload = Workload(
        title or (kinds.pop() if len(kinds) == 1 else "the computation"),
        _COMPILES | Feature.TRACE,
        "To trace again, give explore() the model itself, with its inputs.",
        computation,
        call=call or made_up_inputs(recording),
    )
    if computation.ran_as:
        workload.add_program(Program(computation, computation.ran_as))
    return workload


def of_model(trace: TracedModel) -> Workload:
    title = getattr(trace.model, "__name__", type(trace.model).__name__).strip("<>")
    features = Feature.TRACE | Feature.INPUTS | (Feature.GRAPH if trace.failure else _COMPILES)
    excuse = "The model raised, so there is no whole graph to compile."
    return Workload(title, features, excuse, trace.computation, trace=trace, call=trace.call)


def of_backend(module: LoweredModule) -> Workload:
    method = "forward" if "forward" in module.blobs else next(iter(module.blobs))
    name = unique(module.backend.replace(":", " "), (ATEN.name, TORCH.name))
    purpose = f"The blob that the {module.backend} backend made of {method}()."
    return Workload(
        module.backend,
        Feature.GRAPH | Feature.TRACE,
        "This module was lowered to a backend of its own, so IREE does not compile it.",
        module.computations[method],
        blob=(name, Described(module.blob_text(method), "mlir", purpose)),
    )


def of_stage(stage: Stage, call: Inputs | None) -> Workload:
    """A stage of a program, perhaps edited, without the others."""
    excuse = "This view needs the whole program. Give that to explore(), in place of its stage."
    return Workload(stage.name, _STAGES, excuse, stage=stage, call=call)


def of_opened(stage: OpenedStage, call: Inputs | None) -> Workload:
    excuse = "This view is for a PyTorch model, and a file was opened instead."
    title = PurePath(stage.facts.file).name
    return Workload(title, _COMPILES | Feature.INPUTS, excuse, stage=stage, call=call)


def of_mlir(given: str | bytes, file: str, call: Inputs | None) -> Workload:
    """Text that does not parse can still be mended in the editor."""
    try:
        return of_opened(opened(given, file), call)
    except MlirError as error:
        if isinstance(given, bytes):
            raise
        excuse, unopened = "Mend the MLIR, and press Apply.", Unopened(given, file, error)
        return Workload(PurePath(file).name, Feature.TEXT, excuse, call=call, unopened=unopened)
