"""A workload is the thing that a widget explores: a trace, a step, a stage or an opened file."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

from explorer.analysis.ir import stage_text
from explorer.analysis.ir.program_ir import OpenedFile
from explorer.analysis.numerics.reference import changed_since_trace
from explorer.api.backends import LoweredModule
from explorer.api.computation import Computation
from explorer.api.lowered import Lowered
from explorer.api.opened.mlir import opened
from explorer.api.opened.stage import OpenedStage
from explorer.api.program import Program
from explorer.api.stage import Stage
from explorer.compiler.toolchain import ATEN, ONNX, OPENED, TORCH, stages_for
from explorer.errors import ExplorerError, MlirError
from explorer.execution.plan import Options
from explorer.graph import Frame, Graph, LinkedText, Op, Tier, Value
from explorer.graph.names import few, unique
from explorer.graph.text import graph_text
from explorer.language.calls import KernelCall
from explorer.lowering import printer
from explorer.lowering.schedules.schedule import schedules_of
from explorer.recording.tracing.arguments import as_tensor
from explorer.recording.tracing.trace import ModelFile
from explorer.runtime.devices import open_device
from explorer.settings import limit
from explorer.target import find_target
from explorer.widgets.frontend.views import VIEWS, Feature
from explorer.widgets.state.inputs import Inputs, made_up_inputs
from explorer.widgets.state.stamps import OutdatedTrace
from explorer.widgets.state.steering import NO_STEERING, Steering
from explorer.widgets.state.steps import KeptStep
from explorer.widgets.state.traced_model import Failure, TracedModel

STALE = "The model is no longer the one that was traced."
_AS_RECORDED = "The recorded ops in MLIR's torch dialect. Weights are arguments."
_STAGES = Feature.GRAPH | Feature.STAGES | Feature.TEXT
_COMPILES = _STAGES | Feature.PROGRAM


class Settings(NamedTuple):
    """How a workload is compiled."""

    device: str
    optimize: bool = True
    disable: tuple[str, ...] = ()  # graph passes, sorted
    function: str = ""
    steering: Steering = NO_STEERING

    @property
    def target(self) -> str:
        return self.steering.target or self.device

    @property
    def typed(self) -> list[str]:
        """The three fields of the Steer view."""
        return [self.target, self.steering.flags, self.steering.schedule]

    @property
    def options_in_words(self) -> list[str]:
        """The options other than the steering, where they are not the defaults."""
        without = f"without {', '.join(self.disable)}" if self.disable and self.optimize else ""
        function = self.function and f"@{self.function}"
        return [x for x in ("" if self.optimize else "plain IR", without, function) if x]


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
    call: Inputs | None = None  # the inputs that it came with
    step: int | None = None  # its number, for a step of the lazy device or of torch.compile
    unopened: Unopened | None = None
    serial_number: int = field(default_factory=itertools.count().__next__)

    def __post_init__(self) -> None:
        self.programs: dict[Settings, Any] = {}
        self.compact_figures: dict[Any, bool] = {}  # whether an unedited figure is cut into columns
        self.reading = threading.RLock()  # stages build their caches on first use
        self.compiling = threading.Lock()
        self._options = Options()  # of the user's own program, which go with every compile
        self._is_unrepeatable = False

    @property
    def views(self) -> list[str]:
        features = self.features | (Feature.KERNEL_CALLS if self.kernel_calls else self.features)
        return [view.name for view in VIEWS if view.needs in features]

    @property
    def kernel_calls(self) -> list[Op]:
        return [op for op in self.graph.ops if isinstance(op.target, KernelCall)]

    @property
    def graph(self) -> Graph:
        """The ops that handles refer to."""
        holder = self.computation or (self.stage and self.stage.ir.program)
        return holder.graph if holder else Graph((), (), ())

    @property
    def opened(self) -> OpenedFile | None:
        return self.stage.ir.program.opened if self.stage else None

    @property
    def file(self) -> ModelFile | None:
        """The ONNX file that the graph was recorded from."""
        holder = (
            self.computation.recording if self.computation else self.stage and self.stage.ir.program
        )
        return holder.file if holder else None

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
        if self.step and self.call is None:
            return (
                f"The inputs of step {self.step} were not kept, so it cannot be run. Choose a "
                "later step, or run the loop again while this widget follows it. It keeps "
                f"{limit('EXPLORER_STEP_MEGABYTES'):g} MB of inputs (EXPLORER_STEP_MEGABYTES)."
            )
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

    def changes(self, program: Any = None) -> list[str]:
        """Returns the attributes and weights in which the model differs from the traced one."""
        if not self.computation or not (recording := self.computation.recording).origin:
            return []
        state = recording.state
        if program:  # its calls may have moved its state on, in step with the model's
            state = {x: data.to_host() for x, data in zip(state, program.state, strict=True)}
        found = changed_since_trace(recording, self.computation.names, state)
        return [*dict.fromkeys((*(self.trace.changes_since() if self.trace else ()), *found))]

    def require_unchanged(self, program: Any = None) -> None:
        if changes := self.changes(program):
            remedy = "" if self.trace else " Trace it again, and explore the new trace."
            raise OutdatedTrace(f"{STALE} It differs in {few(changes)}.{remedy}")

    def live_objects(self, inputs: Inputs | None) -> dict[str, Any]:
        """Returns the objects that a cell could change, and that results depend on."""
        call, given = inputs or Inputs(), self.trace.given if self.trace else Inputs()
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
        """The names of the stages that need no compile."""
        specs = self.computation.first_stages if self.computation else ()
        own = (OPENED.name,) if self.unopened else tuple(spec.name for spec in specs)
        return (self.stage.name,) if self.stage else own + (self.blob or ())[:1]

    def stages(self, settings: Settings) -> tuple[str, ...]:
        if Feature.PROGRAM not in self.features:
            return self.first_stages
        steering = settings.steering
        target = find_target(steering.target or open_device(settings.device).target)
        later = stages_for(target, bool(schedules_of(steering.options["schedule"])))
        return (*self.first_stages, *(spec.name for spec in later))

    def first_text(self, name: str) -> Described:
        if self.unopened:
            raise self.unopened.error
        if self.stage:
            return described(self.stage)
        if self.blob and name == self.blob[0]:
            return self.blob[1]
        if name == ONNX.name and self.file:
            return Described(stage_text.of_file(self.file, self.graph), ONNX.language, ONNX.purpose)
        if name == ATEN.name:
            return Described(graph_text(self.graph), ATEN.language, ATEN.purpose)
        return Described(printer.for_reading(self.graph), TORCH.language, _AS_RECORDED)

    def add_program(self, program: Program | Lowered) -> None:
        """Adds the user's own program. A `Lowered` is one for a target that no device here runs."""
        options = self._options = program.plan.options
        device = open_device(getattr(program, "device", None)).name
        steering = Steering.of(program, is_absent=not isinstance(program, Program))
        settings = Settings(device, options.optimize, tuple(sorted(options.disabled)), "", steering)
        self.programs[settings] = program
        has_lost_passes = bool(program.plan.edits and not options.passes)
        self._is_unrepeatable = (
            getattr(program, "is_edited", False)
            or has_lost_passes
            or (Tier.KERNEL in program.plan.tiers.values() and not options.kernels.given)
        )

    def compile(self, settings: Settings) -> Any:
        options, steering = self._options, settings.steering
        if self._is_unrepeatable:
            last = next(reversed(self.programs))
            level = "optimised" if last.optimize else "with plain IR"
            raise ExplorerError(
                "Another compile would lose this program's edited IR, or the kernels or passes "
                f"that it was saved with. Go back to {last.device}, {level}, or explore the model."
            )
        own = {
            "strict": options.strict,
            "kernels": options.kernels.given,
            "disable": settings.disable,
            "passes": options.passes,
        }
        workload: Any = self.stage or self.computation
        compile = workload.lower if steering.target else workload.compile
        return compile(
            settings.target,
            optimize=settings.optimize,
            **({"function": settings.function or None} if self.stage else own),
            **steering.options,
        )


def of_steps(runner: str) -> Workload:
    return Workload(runner, excuse=f"No step has run through {runner} yet.")


def of_step(step: KeptStep) -> Workload:
    workload = _of_recording(step.computation, step.inputs)
    workload.title, workload.step = f"step {step.number}", step.number
    workload.features |= Feature.STEPS
    return workload


def of_computation(computation: Computation, call: Inputs | None) -> Workload:
    return _of_recording(computation, call or made_up_inputs(computation.recording))


def _of_recording(computation: Computation, call: Inputs | None) -> Workload:
    recording = computation.recording
    kinds = {x.kind for op in recording.graph.ops for x in op.source.scopes[:1] if not x.path}
    title = kinds.pop() if len(kinds) == 1 else "the computation"
    workload = Workload(
        recording.file.name if recording.file else title,
        _COMPILES | Feature.TRACE,
        "To trace again, give explore() the model itself, with its inputs.",
        computation,
        call=call,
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
    """Makes a workload of one stage of a program, which may have been edited."""
    excuse = "This view needs the whole program. Give that to explore(), in place of its stage."
    return Workload(stage.name, _STAGES, excuse, stage=stage, call=call)


def of_opened(stage: OpenedStage, call: Inputs | None) -> Workload:
    excuse = "This view is for a PyTorch model, and a file was opened instead."
    title = PurePath(stage.facts.file).name
    return Workload(title, _COMPILES | Feature.INPUTS, excuse, stage=stage, call=call)


def of_mlir(given: str | bytes, file: str, call: Inputs | None) -> Workload:
    """Makes a workload of MLIR. Text that does not parse is kept for the editor to mend."""
    try:
        return of_opened(opened(given, file), call)
    except MlirError as error:
        if isinstance(given, bytes):
            raise
        excuse, unopened = "Mend the MLIR, and press Apply.", Unopened(given, file, error)
        return Workload(PurePath(file).name, Feature.TEXT, excuse, call=call, unopened=unopened)
