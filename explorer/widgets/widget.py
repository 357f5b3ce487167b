"""The widget that `explorer.explore` returns."""

from __future__ import annotations

import base64
import contextlib
import copy
import html
import os
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, assert_never

import traitlets
from IPython.display import display

from explorer.api.computation import Computation
from explorer.api.opened.lowered import default_device
from explorer.drawing import Figure
from explorer.drawing.layout.graphviz import one_time_limit
from explorer.errors import ExplorerError
from explorer.execution.plan import Options
from explorer.runtime.devices import open_device
from explorer.steps.log import StepRecord
from explorer.widgets import (
    arguments,
    cells,
    documents,
    edits,
    handout,
    naming,
    pictures,
    protocol,
    runs,
    selection,
    subjects,
    variants,
)
from explorer.widgets.bench import Bench
from explorer.widgets.jobs import Jobs
from explorer.widgets.selection import Selection
from explorer.widgets.steering import NO_STEERING, Steering
from explorer.widgets.steps import StepFollower
from explorer.widgets.subjects import Subject
from explorer.widgets.surface import Part, Reply, Surface, describe_error
from explorer.widgets.views import Has
from explorer.widgets.watch import Watch

_STILL_PIXELS = 1400  # the longer side of the picture for readers with no kernel
_MOST_OPS_DRAWN_AT_ONCE = 20_000


class Explorer(Surface):
    """Read, set or observe `selection`, `stage`, `panes`, `device`, `optimize`, `function`,
    `theme` and `presenting`, as with any widget."""

    selection = traitlets.Instance(Selection, allow_none=True)

    def __init__(self, subject: Subject, device: str | None = None, **traits: Any) -> None:
        self._shown = subject
        self._steps = StepFollower(self._show_step) if Has.STEPS in subject.has else None
        self._jobs = Jobs(lambda text: setattr(self, "_activity", text))
        self._publishing = threading.RLock()
        self._seen: list[tuple[protocol.DocumentKey, protocol.Document]] = []
        self._is_ready, self._drawing_seconds = False, 0.0
        self._watch: Watch | None = None
        self._watched: tuple[Any, ...] = ()
        self._epoch = 0  # a result is shown only in the epoch in which its run began
        unchosen = device, Options(), "", NO_STEERING
        device, options, _, self._steering = next(reversed(subject.programs), unchosen)
        if subject.failure:
            traits["panes"] = ("source", "graph")
        elif subject.unopened or (subject.opened and not subject.opened.onnx_model):
            traits["panes"], device = ("edit", "graph"), _device_for(subject)
        super().__init__(device=open_device(device).name, optimize=options.optimize, **traits)
        self._is_ready = True
        naming.keep_named(self, self._still[:8])
        self._show(subject, self._steering)
        if self._steps:
            self._show_step()
            self._steps.start()

    @classmethod
    def following(cls, runner: str, earlier: Sequence[StepRecord] = ()) -> Explorer:
        widget = cls(subjects.of_steps(runner), panes=("steps", "graph"))
        assert widget._steps
        for step in earlier:
            widget._steps.add(step)
        widget._show_step()
        return widget

    # For Python

    @staticmethod
    def find(key: str) -> Explorer:
        """Returns a widget that is in no variable, by the key in the line of Python it offers."""
        return naming.find(key)

    @property
    def computation(self) -> Computation | None:
        return self._shown.computation

    @property
    def opened(self) -> Any:
        """The MLIR or ONNX that is shown, if it is no PyTorch model."""
        return self._shown.stage

    @property
    def program(self) -> Any:
        """For the chosen device and level. It is compiled now if it has not been."""
        return self._bench.program()

    @property
    def error(self) -> Exception | None:
        """Why the MLIR does not parse."""
        return self._shown.unopened.error if self._shown.unopened else None

    @property
    def args(self) -> tuple[Any, ...]:
        return self._shown.call.args if self._shown.call else ()

    @property
    def kwargs(self) -> Mapping[str, Any]:
        return self._shown.call.kwargs if self._shown.call else {}

    @property
    def edits(self) -> dict[str, Any]:
        """The author's changes to the figure, as options of `draw`. Setting them is one edit."""
        return copy.deepcopy(self._edits[-1])

    @edits.setter
    def edits(self, given: Mapping[str, Any]) -> None:
        checked = edits.checked(given)
        pictures.figure(self._bench, self.stage, "light", checked)  # a wrong name raises here
        self._edits = (*self._edits, checked)

    def undo(self) -> None:
        """Takes back the last edit to the figure."""
        self._edits = self._edits[:-1] or self._edits

    def draw(self, stage: str = "", function: str = "", **options: Any) -> Figure:
        """Draws the graph that the widget holds, by default at the chosen stage. It takes the
        options of `Computation.draw`, and also the overlays "time", "error" and "magnitude"."""
        bench, theme = replace(self._bench, function=function), options.pop("theme", "light")
        with self._jobs.cancellable():
            return pictures.figure(bench, stage or self.stage, theme, {"wrap": True, **options})

    def select(
        self,
        *,
        line: int | None = None,
        file: str | None = None,
        module: str | None = None,
        parameter: str | None = None,
        op: Any = None,
    ) -> None:
        """Selects a source line, a module, a parameter, or an op (by name or handle, or an op,
        dispatch or profile row itself). With no argument it clears the selection."""
        graph = self._shown.graph
        given = [x for x in (line, module, parameter, op) if x is not None]
        if len(given) > 1 or (file is not None and line is None):
            raise ExplorerError(
                "select() takes one of line= (with file=), module=, parameter=, op=."
            )
        if line is not None:
            self.selection = selection.of_line(graph, line, file)
        elif module is not None:
            self.selection = selection.of_module(graph, module)
        elif parameter is not None:
            self.selection = selection.of_parameter(graph, parameter)
        else:
            self.selection = None if op is None else selection.of_op(graph, op)

    def run(self, *devices: str) -> None:
        """Does what the run button does, and waits for it. Two devices are shown side by side."""
        if len(devices) > 2:
            raise ExplorerError(f"run() shows one device or two, not {len(devices)}.")
        with self._jobs.cancellable():
            self._run([open_device(name).name for name in devices or [self.device]])

    def part(self, view: str) -> Part:
        """One view as a widget of its own, such as "graph" or "ir:linalg", linked to this one."""
        return Part(self, view)

    def save_html(self, path: str | os.PathLike[str], *, values: bool = False) -> None:
        """Writes one page that works offline, and prints what went in: the traced functions'
        source, but no other code, no weights, no outputs and no local paths. With `values`, it
        has the summaries that the Values view has shown, and that of the selection."""
        state = {name: getattr(self, name) for name in Surface.class_own_traits(sync=True)}
        seen = [(key, document) for key, document in self._seen if values or key[0] != "value"]
        if values:
            chosen = self._selection or {}
            key = "value", list(chosen.get("handles", ())), list(chosen.get("inputs", ()))
            seen.append((key, documents.make(self._bench, key)))
        print(handout.save(path, self._bench, state, seen))

    def close(self) -> None:
        if getattr(self, "_is_ready", False):
            self._jobs.cancel()
            if self._steps:
                self._steps.stop()
        super().close()

    def __repr__(self) -> str:
        return f"Explorer of {self._shown.title}. Run the cell to use it."

    def _ipython_display_(self) -> None:
        """A widget with no kernel shows nothing, not even a fallback, so a picture follows it."""
        data, metadata = self._repr_mimebundle_() or ({}, {})
        display(data, metadata=metadata, raw=True)
        self._display_still()

    def _display_still(self) -> None:
        if not self._is_quick or Has.GRAPH not in self._shown.has:
            return
        try:
            with one_time_limit(spent=self._drawing_seconds):
                figure = pictures.still(self._bench)
            dpi = min(144, 72 * _STILL_PIXELS / max(figure.width, figure.height))
            png = base64.b64encode(figure.to_png(dpi=dpi)).decode()
        except (ExplorerError, IndexError):  # the live widget says why there is no graph
            return
        caption = f"The graph of {self._shown.title}"
        image = (
            f'<img class="explorer-still-{self._still}" alt="{html.escape(caption)}" '
            f'width="{round(figure.width * min(dpi, 96) / 72)}" src="data:image/png;base64,{png}">'
        )
        display({"text/html": image, "image/png": png, "text/plain": caption}, raw=True)

    # State

    @property
    def _bench(self) -> Bench:
        return Bench(
            self._shown,
            self.device,
            self.optimize,
            self._jobs,
            self._start_watching,
            tuple(self._drafts),
            self.function,
            self._steering,
        )

    def steer(self, device: str, steering: Steering) -> None:
        with self._publishing, self.hold_sync():
            self.device = device  # which forgets the steering, as it may not suit that device
            self._steering = steering
            self._drop_results()
            self._publish()

    @property
    def _is_quick(self) -> bool:
        """Whether the graph can be drawn while the cell waits. If not, it is drawn when shown."""
        return len(self._shown.graph.ops) <= _MOST_OPS_DRAWN_AT_ONCE

    @traitlets.validate("device")
    def _real_device(self, proposal: Any) -> str:
        return open_device(proposal["value"]).name

    @traitlets.validate("stage")
    def _known_stage(self, proposal: Any) -> str:
        if proposal["value"] not in (known := self._shown.stages(self.device, self._steering)):
            raise ExplorerError(f"The stages are {', '.join(known)}, not {proposal['value']!r}.")
        return proposal["value"]

    @traitlets.observe("device", "optimize", "function")
    def _on_target(self, change: Any) -> None:
        if self._is_ready:
            self._steering = NO_STEERING if change["name"] == "device" else self._steering
            self._drop_results()
            self._publish()

    @traitlets.observe("_drafts")
    def _on_edit(self, change: Any) -> None:
        if self._bench.draft != replace(self._bench, drafts=change["old"]).draft:
            self._drop_results()

    def _start_watching(self) -> None:
        with self._publishing:
            watched = (self._shown, *self._shown.programs)
            if self._watch and self._watch.is_on and watched == self._watched:
                return
            if self._watch:
                self._watch.look()
                self._watch.end()
            self._watch, self._watched = Watch(self._shown.live_objects(), self._on_change), watched

    def _on_change(self) -> None:
        """A cell has changed the model, its weights or the inputs."""
        with self._publishing, self.hold_sync():
            subject = self._shown
            self._changes += 1
            for variant in subject.variants.values():
                variant.update(verdict="out of date" if variant["seconds"] else variant["verdict"])
            self._drop_results()
            if subject.verifications or subject.statistics or subject.values:
                subject.verifications, subject.statistics, subject.values = {}, None, {}
                self._publish()

    def _drop_results(self) -> None:
        with self._publishing:
            self._epoch += 1
            self._runs = {}

    @traitlets.observe("selection")
    def _on_selection(self, _: Any) -> None:
        if self.selection != selection.from_browser(self._selection, self._shown.graph):
            self._selection = selection.for_browser(self.selection, self._shown.graph)

    @traitlets.observe("_selection")
    def _on_click(self, _: Any) -> None:
        self.selection = selection.from_browser(self._selection, self._shown.graph)

    def _show(self, subject: Subject, steering: Steering = NO_STEERING) -> None:
        with self._publishing, self.hold_sync():
            if self._watch:
                self._watch.end()
            self._shown, self._drafts, self._selection = subject, (), None
            self._steering = steering
            self._drop_results()
            subject.watch_names(self._on_rename)
            self._publish(with_documents=True)

    def _publish(self, with_documents: bool = False) -> None:
        """Makes every view ask again. The first documents go along, to need no kernel."""
        with self._publishing, self.hold_sync():
            bench, self._seen = self._bench, []
            first, stages = bench.subject.first_stages, bench.stages
            if stages and self.stage not in stages:
                self.stage = stages[-1] if self.stage else first[-1]
            included = []
            if with_documents and self.stage in first and Has.GRAPH in bench.subject.has:
                themes = ("light", "dark") if self.theme == "auto" else (self.theme,)
                requests: list[tuple[Any, ...]] = [("source",), ("ir", self.stage)]
                requests += [("graph", self.stage, x, {}) for x in themes if self._is_quick]
                started = time.monotonic()
                with one_time_limit():
                    for request in requests:
                        with contextlib.suppress(ExplorerError):  # the pane will ask, and be told
                            included.append((request, documents.make(bench, request)))
                self._drawing_seconds = time.monotonic() - started
            revision = self._subject.get("revision", 0) + 1
            self._subject = {
                **documents.overview(bench),
                "revision": revision,
                "documents": included,
            }

    def _on_rename(self, subject: Subject, old: str, new: str) -> None:
        if subject is self._shown:
            self._publish()
            if self._selection and self._selection["label"] == old:
                self._selection = {**self._selection, "label": new}

    def _show_step(self) -> None:
        assert self._steps
        try:
            with self._publishing:
                computation, self._history = self._steps.current()
                shown = self.computation
                if computation and (not shown or computation.ran_as is not shown.ran_as):
                    subject = subjects.of_computation(computation, None, "step")
                    subject.has |= Has.STEPS
                    self.device, options, *_ = next(iter(subject.programs))
                    self.optimize = options.optimize
                    self._show(subject)
        except Exception as error:  # this may be a timer's thread, whose errors nobody would see
            self._problem = describe_error(error)

    def stop_following(self) -> None:
        """Stays on the largest graph of those that ran."""
        assert self._steps
        self._steps.stop()
        self._steps.choose_largest()
        self._show_step()
        self._display_still()

    def _run(self, devices: Sequence[str]) -> None:
        with self._jobs.between_cells("Starting"), self._publishing:
            if self._watch:
                self._watch.look()  # or an earlier change would be held against this run
            epoch, benches = self._epoch, [replace(self._bench, device=x) for x in devices]
        for results in runs.side_by_side(benches):
            with self._publishing:
                if epoch != self._epoch:
                    return
                self._runs = results

    # For the browser

    def serve(self, request: protocol.Request, reply: Reply) -> None:
        """What changes the subject is done at once and in order; the rest in the background."""
        if isinstance(request, protocol.Immediate):
            reply(lambda: self._answer(request))
        elif isinstance(request, protocol.Retrace) and not cells.is_one_running():
            with cells.between(lambda: None):
                reply(lambda: self._answer(request))
        else:
            self._jobs.start(lambda: reply(lambda: self._answer(request)))

    def _answer(self, request: protocol.Request) -> object:
        bench, seen = self._bench, self._seen
        match request:
            case protocol.GetDocument(key):
                document = documents.make(bench, key)
                seen += [(key, document)] if key[0] in ("passes", "value") else []
                return document
            case protocol.Export(format, stage, theme, options):
                return pictures.figure(bench, stage, theme, options).to_bytes(format)
            case protocol.TryEdit() if unopened := self._shown.unopened:
                self._reopen(request.text or unopened.text, unopened.file)
            case protocol.TryEdit():
                return documents.tried_edit(bench, request)
            case protocol.TryVariant():
                variant = variants.tried(bench, request, self._name)
                if variant.subject is self._shown:
                    self.steer(variant.device, variant.steering)
            case protocol.DrawEdit(theme, stage, text, pipeline, step):
                passes = documents.passes_of_edit(bench, stage, text, pipeline)
                return pictures.before_and_after(bench, passes, step, theme)
            case protocol.DrawPass(theme, stage, kernel, step):
                passes = list(bench.stage(stage).passes(kernel or None))
                return pictures.before_and_after(bench, passes, step, theme)
            case protocol.SetInputs(typed):
                self._shown.call = arguments.as_typed(bench, typed)
                self._shown.profiles.clear()
                self._on_change()
                self._publish()
            case protocol.Choose():
                self.device, self.optimize, self._drafts, self.function = request
            case protocol.RunOn(devices):
                self._run(devices)
            case protocol.Cancel():
                self._jobs.cancel()
            case protocol.Rename(position, name):
                assert self.computation
                old = self.computation.parameters[position].name
                self.computation.set_parameter_name(old, name)
            case protocol.Retrace():
                self._retrace(request)
            case protocol.OpenStep(number):
                assert self._steps
                self._steps.choose(number)
                self._show_step()
            case _:
                assert_never(request)
        return None

    def _reopen(self, text: str, file: str) -> None:
        subject = subjects.of_mlir(text, file, self._shown.call)
        if subject.unopened:
            raise subject.unopened.error
        self.device = _device_for(subject) or self.device
        self._show(subject)

    def _retrace(self, request: protocol.Retrace) -> None:
        assert self._shown.trace
        with self._jobs.between_cells("Tracing"):
            subject = subjects.of_model(self._shown.trace.again(*request))
        self._jobs.cancel()
        self._show(subject)
        if subject.failure:  # a view with nothing to show gives way to the line that failed
            views = subject.views
            self.panes = tuple(x if x.partition(":")[0] in views else "source" for x in self.panes)


def _device_for(subject: Subject) -> str | None:
    return default_device(*subject.stage.ir.modules) if subject.stage else None
