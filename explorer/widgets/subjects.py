"""The things that can be explored, behind one interface."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from explorer.analysis.numerics.verify import Verification
from explorer.api.computation import Computation
from explorer.api.program import Program
from explorer.api.stage import PURPOSES
from explorer.api.stages import stage_names
from explorer.errors import ExplorerError
from explorer.graph import Frame, Graph, Op, Tier, Value
from explorer.graph.text import graph_text
from explorer.lowering import printer
from explorer.recording import provenance
from explorer.recording.state import Snapshot, private_copy
from explorer.recording.tracing.arguments import as_tensor
from explorer.recording.tracing.trace import Recording, record
from explorer.runtime.devices import open_device
from explorer.widgets.calls import Call, made_up_call
from explorer.widgets.jobs import Jobs
from explorer.widgets.surface import describe_error

READING_VIEWS = ("source", "graph", "ir", "debug", "parameters")
COMPILING_VIEWS = ("passes", "edit", "kernels", "results")
STALE = "The model is no longer the one that was traced."
_LIBRARIES = (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))
_AS_RECORDED = "The recorded ops in MLIR's torch dialect. Weights are arguments."
_serial_numbers = itertools.count()


@dataclass(frozen=True)
class Text:
    """A stage as text, with the recorded ops behind each line."""

    text: str
    handles: Sequence[Sequence[int]]
    language: str
    purpose: str = ""
    command: str = ""
    declarations: Mapping[int, int] = field(default_factory=dict)  # line index -> input position


def text_of(stage: Any) -> Text:
    text = stage.to_string()
    return Text(text, stage._line_handles, stage.language, stage.purpose, stage.command or "")


@dataclass(frozen=True)
class Failure:
    error: Exception
    stack: tuple[Frame, ...]  # the user's lines, outermost first
    module: str
    is_from_an_op: bool  # so the message is PyTorch's or ours, and quotes nothing of the user's

    def describe(self) -> dict[str, Any]:
        described = describe_error(self.error)
        return {**described, "message": f"{self._where}. {described['message']}"}

    def describe_in_public(self) -> dict[str, Any]:
        """With no traceback and no excerpt."""
        said = f": {self.error}".partition("\n")[0] if self.is_from_an_op else ""
        return {"message": f"{self._where}. {type(self.error).__name__}{said}"}

    @property
    def _where(self) -> str:
        place = f" at {self.stack[-1].place}" if self.stack else ""
        return f"The model raised{place}{f' in {self.module}' if self.module else ''}"


class Subject:
    """This base is also the subject of a widget that has nothing to show yet."""

    title = "the lazy device"
    views: tuple[str, ...] = ()
    excuse = "No step has run on the lazy device yet."  # for a view that is not among `views`
    computation: Computation | None = None
    model: Any = None
    mode = ""
    call: Call | None = None
    failure: Failure | None = None
    callers: tuple[Frame, ...] = ()  # the line that asked for the trace
    language = "python"  # of the source
    source_text = ""  # if the source is in no file
    preferred_device: str | None = None
    is_as_given = False  # whether the user's own call of trace would give this graph and its names

    def __init__(self) -> None:
        self.serial_number = next(_serial_numbers)
        self.programs: dict[tuple[str, bool], Any] = {}
        self.profiles: dict[tuple[str, bool], Any] = {}
        self.verifications: dict[tuple[str, bool], Any] = {}
        self.statistics: list[tuple[str, str]] | None = None
        self.reading = threading.RLock()  # stages build their caches on first use
        self._compiling = threading.Lock()

    @property
    def can_run(self) -> bool:
        return "results" in self.views and self.call is not None and not self.refusal

    @property
    def refusal(self) -> str:
        """Why a graph that can be read and compiled cannot be run."""
        try:
            if self.computation:
                self.computation._recording.require_runnable()
        except ExplorerError as error:
            return str(error)
        return ""

    def stale(self, verification: Verification) -> Sequence[str]:
        """Where the user's model now differs from the traced one."""
        return verification.stale

    @property
    def can_profile(self) -> bool:
        return self.can_run and self.computation is not None

    def call_for(self, program: Any) -> Call:
        if self.call is None:
            raise ExplorerError("Running needs inputs. Write explorer.explore(program, *inputs).")
        return self.call

    def live_objects(self) -> dict[str, Any]:
        """What a cell can change under a verdict."""
        call = self.call or Call()
        origin = self.computation and self.computation._recording.origin
        return {
            "models": (self.model, origin and origin.model),
            "arguments": (call.args, call.kwargs, [as_tensor(x) for _, x in call.arrays()]),
            "weights": [x._state for x in list(self.programs.values()) if isinstance(x, Program)],
        }

    def watch_names(self, callback: Callable[[Subject, str, str], None]) -> None:
        """`callback`, a method, hears of each rename, whether a widget or a cell made it."""
        if not (computation := self.computation):
            return
        previous, names = computation._on_rename, dict(computation._names)
        listener, subject = weakref.WeakMethod(callback), weakref.ref(self)

        def on_rename(value: Value, new: str) -> None:
            if previous:
                previous(value, new)
            old, names[value] = names[value], new
            if (method := listener()) and (renamed := subject()):
                renamed.is_as_given = False
                method(renamed, old, new)

        computation._on_rename = on_rename

    @property
    def graph(self) -> Graph:
        """The ops that handles refer to."""
        return self.computation._graph if self.computation else Graph((), (), ())

    def first_stages(self) -> tuple[str, ...]:
        """Those that need no compile."""
        return ("aten", "torch") if self.computation else ()

    def stages(self, device: str) -> tuple[str, ...]:
        later = stage_names(open_device(device))[2:] if "kernels" in self.views else ()
        return (*self.first_stages(), *later)

    def first_text(self, stage: str) -> Text:
        graph = self.graph
        if stage == "aten":
            text, lines = graph_text(graph)
        else:
            listing = printer.for_reading(graph)
            text, lines = listing.text, listing.lines
        language = "aten" if stage == "aten" else "mlir"
        inputs = {position + 1: position for position in range(len(graph.inputs))}  # one a line
        purpose = PURPOSES[stage] if stage == "aten" else _AS_RECORDED
        return Text(text, _by_line(text, lines), language, purpose, declarations=inputs)

    def opened_stage(self, name: str) -> Any:
        """The stage of this name, if it can be edited with no program."""
        return None

    def editable_text(self, stage: Any) -> str:
        return stage.to_string(elide=False)

    def compile_edit(self, stage: Any, device: str, optimize: bool) -> Any:
        return stage.compile()

    def program(self, device: str, optimize: bool, jobs: Jobs) -> Any:
        if "kernels" not in self.views:
            raise ExplorerError(self.excuse)
        if (device, optimize) not in self.programs:
            with jobs.task(f"Compiling for {device}"), self._compiling:
                if (device, optimize) not in self.programs:
                    self.programs[device, optimize] = self._compile(device, optimize)
        return self.programs[device, optimize]

    def _compile(self, device: str, optimize: bool) -> Any:
        raise NotImplementedError


class Traced(Subject):
    """A computation, with its model and inputs if they are known."""

    views: tuple[str, ...] = (*READING_VIEWS, *COMPILING_VIEWS)
    excuse = "To trace again, give explore() the model itself, with its inputs."

    def __init__(self, computation: Computation, call: Call | None, title: str = "") -> None:
        super().__init__()
        recording = computation._recording
        kinds = {x.kind for op in recording.graph.ops for x in op.source.scopes[:1] if not x.path}
        self.computation = computation
        self.title = title or (kinds.pop() if len(kinds) == 1 else "the computation")
        self.call = call or made_up_call(recording)
        self.callers = recording.signature.source.stack
        self._options: dict[str, Any] = {}
        self._is_unrepeatable = False
        if computation._plan:
            self.add_program(Program(computation, computation._plan))

    def add_program(self, program: Program) -> None:
        options = program._plan.options
        self.programs[program.device.name, options.optimize] = program
        self._options = {"strict": options.strict, "kernels": options.kernels.given}
        self._is_unrepeatable = bool(program._inspection.history.changes) or (
            Tier.KERNEL in program._plan.tiers.values() and not options.kernels.given
        )

    def _compile(self, device: str, optimize: bool) -> Program:
        assert self.computation
        if self._is_unrepeatable:
            own, is_optimized = next(reversed(self.programs))
            raise ExplorerError(
                "Another compile would lose this program's edited IR or saved kernels. Go back to "
                f"{own}, {'optimised' if is_optimized else 'with plain IR'}, or explore the model."
            )
        return self.computation.compile(device, optimize=optimize, **self._options)


class Model(Traced):
    """If the model raises, this is the graph up to there."""

    def __init__(self, model: Any, call: Call, mode: str = "", first: Model | None = None) -> None:
        """`first` is the trace that the user's cell made, if this is a later one."""
        self.model, self.mode = model, mode
        self._given: Call = first._given if first else call
        callers = first.callers if first else None
        error, args, kwargs = None, call.args, call.kwargs
        self._copied: Snapshot | None = None
        if first:  # the user's own threads may be using the model
            self._copied = Snapshot({getattr(model, "__name__", "self"): model})
            model, args, kwargs = private_copy((model, args, kwargs))
            # The program knows a module or a function among its arguments by identity.
            call = Call(args, kwargs).with_arrays([x for _, x in call.arrays()])
        if mode:
            model.train(mode == "train")
        try:
            recording = record(model, args, kwargs)
        except Exception as raised:
            if not hasattr(raised, "partial_recording"):
                raise
            recording, error = raised.partial_recording, raised
        if callers is not None:
            recording = _called_from(recording, callers)
        title = getattr(model, "__name__", type(model).__name__).strip("<>")
        super().__init__(Computation(recording), call, title)
        self.views, self.is_as_given = (*Traced.views, "inputs"), callers is None and not error
        if error:
            self.failure = _failure(error, model, self.callers)
            self.views = (*READING_VIEWS, "inputs")
            self.excuse = "The model raised, so there is no whole graph to compile."

    def live_objects(self) -> dict[str, Any]:
        return {**super().live_objects(), "given": (self._given.args, self._given.kwargs)}

    def stale(self, verification: Verification) -> Sequence[str]:
        """After a click, `verify` knows only the copy, which shares no more than its weights."""
        origin = self.computation and self.computation._recording.origin
        assert origin
        ignored = (".grad", ".training") if self.mode else (".grad",)
        paths = [
            change.path
            for change in (self._copied.changes() if self._copied else ())
            if not change.is_of_rng and change.path not in origin.volatile
            if not change.path.endswith(ignored)
        ]
        return [*dict.fromkeys((*paths, *verification.stale))]

    def traced_again(
        self, wanted: Sequence[Sequence[str]], mode: str, new_names: Mapping[str, str]
    ) -> Model:
        """`new_names` has the user's names, by those that the trace gives."""
        # Always from the user's own tensors: cropping and casting lose values.
        traced = Model(self.model, self._given.changed(self.model, wanted), mode, self)
        assert traced.computation
        names = traced.computation._names
        renamed = {value: new_names.get(name, name) for value, name in names.items()}
        if len(set(renamed.values())) == len(renamed):
            names.update(renamed)
        return traced


def _by_line(text: str, lines: dict[Op, int]) -> list[tuple[int, ...]]:
    handles: list[tuple[int, ...]] = [()] * (text.count("\n") + 1)
    for op, line in lines.items():
        handles[line - 1] = (op.handle,)
    return handles


def _called_from(recording: Recording, callers: tuple[Frame, ...]) -> Recording:
    """A trace that a click began has a line of ipywidgets as its caller, in place of the user's."""
    wrong = recording.signature.source.stack

    @functools.cache
    def corrected(source: Any) -> Any:
        if source.stack[: len(wrong)] != wrong:
            return source
        return replace(source, stack=(*callers, *source.stack[len(wrong) :]))

    graph = recording.graph
    ops = tuple(replace(op, sources=tuple(map(corrected, op.sources))) for op in graph.ops)
    signature = replace(recording.signature, source=corrected(recording.signature.source))
    return replace(recording, graph=replace(graph, ops=ops), signature=signature)


def _failure(error: Exception, model: Any, callers: tuple[Frame, ...]) -> Failure:
    paths = {}
    if isinstance(model, torch.nn.Module):
        paths = {id(module): path for path, module in model.named_modules()}
    stack, module, is_from_an_op = [], "", False
    for frame, line in traceback.walk_tb(error.__traceback__):
        with contextlib.suppress(KeyError):
            module = paths[id(frame.f_locals["self"])]
        file = frame.f_code.co_filename
        if not file.startswith(tuple(library + os.sep for library in _LIBRARIES)):
            stack.append(provenance.frame_at(file, frame.f_code, line))
            is_from_an_op = False
        is_from_an_op |= frame.f_code.co_name == "__torch_dispatch__"
    return Failure(error, tuple(stack) or callers, module, is_from_an_op)
