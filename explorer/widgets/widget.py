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
from explorer.api.opened.unit import default_device
from explorer.drawing import Figure
from explorer.drawing.layout.graphviz import one_time_limit
from explorer.errors import ExplorerError
from explorer.execution.plan import Options
from explorer.runtime.devices import open_device
from explorer.steps.log import StepRecord
from explorer.widgets import selection
from explorer.widgets.documents import arguments, catalog, figure_edits, figures, runs, variants
from explorer.widgets.frontend import protocol
from explorer.widgets.frontend.synced import Part, Reply, SyncedWidget, describe_error
from explorer.widgets.frontend.views import Feature
from explorer.widgets.handout import page
from explorer.widgets.notebook import cells, naming
from explorer.widgets.notebook.jobs import Jobs
from explorer.widgets.selection import Selection
from explorer.widgets.state import workloads
from explorer.widgets.state.steering import NO_STEERING, Steering
from explorer.widgets.state.steps import StepFollower
from explorer.widgets.state.view_state import ViewState
from explorer.widgets.state.watch import Watch
from explorer.widgets.state.workloads import Workload

_STILL_PIXELS = 1400  # the longer side of the picture for readers with no kernel
_MOST_OPS_DRAWN_AT_ONCE = 20_000


class Explorer(SyncedWidget):
    """Read, set or observe `selection`, `stage`, `panes`, `device`, `optimize`, `function`,
    `theme` and `presenting`, as with any widget."""

    selection = traitlets.Instance(Selection, allow_none=True)

    def __init__(self, workload: Workload, device: str | None = None, **traits: Any) -> None:
        self._workload = workload
        self._steps = StepFollower(self._show_step) if Feature.STEPS in workload.features else None
        self._jobs = Jobs(lambda text: setattr(self, "_activity", text))
        self._publishing = threading.RLock()
        self._seen: list[tuple[protocol.DocumentKey, protocol.Document]] = []
        self._is_ready, self._drawing_seconds = False, 0.0
        self._watch: Watch | None = None
        self._watched: tuple[Any, ...] = ()
        self._epoch = 0  # a result is shown only in the epoch in which its run began
        unchosen = device, Options(), "", NO_STEERING
        device, options, _, self._steering = next(reversed(workload.programs), unchosen)
        if workload.failure:
            traits["panes"] = ("source", "graph")
        elif workload.unopened or (workload.opened and not workload.opened.onnx_model):
            traits["panes"], device = ("edit", "graph"), _device_for(workload)
        super().__init__(device=open_device(device).name, optimize=options.optimize, **traits)
        self._is_ready = True
        naming.keep_named(self, self._still[:8])
        self._show(workload, self._steering)
        if self._steps:
            self._show_step()
            self._steps.start()

    @classmethod
    def following(cls, runner: str, earlier: Sequence[StepRecord] = ()) -> Explorer:
        widget = cls(workloads.of_steps(runner), panes=("steps", "graph"))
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
        return self._workload.computation

    @property
    def opened(self) -> Any:
        """The MLIR or ONNX that is shown, if it is no PyTorch model."""
        return self._workload.stage

    @property
    def program(self) -> Any:
        """For the chosen device and level. It is compiled now if it has not been."""
        return self._state.program()

    @property
    def error(self) -> Exception | None:
        """Why the MLIR does not parse."""
        return self._workload.unopened.error if self._workload.unopened else None

    @property
    def args(self) -> tuple[Any, ...]:
        return self._workload.call.args if self._workload.call else ()

    @property
    def kwargs(self) -> Mapping[str, Any]:
        return self._workload.call.kwargs if self._workload.call else {}

    @property
    def edits(self) -> dict[str, Any]:
        """The author's changes to the figure, as options of `draw`. Setting them is one edit."""
        return copy.deepcopy(self._edits[-1])

    @edits.setter
    def edits(self, given: Mapping[str, Any]) -> None:
        checked = figure_edits.checked(given)
        figures.figure(self._state, self.stage, "light", checked)  # a wrong name raises here
        self._edits = (*self._edits, checked)

    def undo(self) -> None:
        """Takes back the last edit to the figure."""
        self._edits = self._edits[:-1] or self._edits

    def draw(self, stage: str = "", function: str = "", **options: Any) -> Figure:
        """Draws the graph that the widget holds, by default at the chosen stage. It takes the
        options of `Computation.draw`, and also the overlays "time", "error" and "magnitude"."""
        state, theme = replace(self._state, function=function), options.pop("theme", "light")
        with self._jobs.cancellable():
            return figures.figure(state, stage or self.stage, theme, {"wrap": True, **options})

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
        graph = self._workload.graph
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
        traits = {name: getattr(self, name) for name in SyncedWidget.class_own_traits(sync=True)}
        seen = [(key, document) for key, document in self._seen if values or key[0] != "value"]
        if values:
            chosen = self._selection or {}
            key = "value", list(chosen.get("handles", ())), list(chosen.get("inputs", ()))
            seen.append((key, catalog.make(self._state, key)))
        print(page.save(path, self._state, traits, seen))

    def close(self) -> None:
        if getattr(self, "_is_ready", False):
            self._jobs.cancel()
            if self._steps:
                self._steps.stop()
        super().close()

    def __repr__(self) -> str:
        return f"Explorer of {self._workload.title}. Run the cell to use it."

    def _ipython_display_(self) -> None:
        """A widget with no kernel shows nothing, not even a fallback, so a picture follows it."""
        data, metadata = self._repr_mimebundle_() or ({}, {})
        display(data, metadata=metadata, raw=True)
        self._display_still()

    def _display_still(self) -> None:
        if not self._is_quick or Feature.GRAPH not in self._workload.features:
            return
        try:
            with one_time_limit(spent=self._drawing_seconds):
                figure = figures.still(self._state)
            dpi = min(144, 72 * _STILL_PIXELS / max(figure.width, figure.height))
            png = base64.b64encode(figure.to_png(dpi=dpi)).decode()
        except (ExplorerError, IndexError):  # the live widget says why there is no graph
            return
        caption = f"The graph of {self._workload.title}"
        image = (
            f'<img class="explorer-still-{self._still}" alt="{html.escape(caption)}" '
            f'width="{round(figure.width * min(dpi, 96) / 72)}" src="data:image/png;base64,{png}">'
        )
        display({"text/html": image, "image/png": png, "text/plain": caption}, raw=True)

    # State

    @property
    def _state(self) -> ViewState:
        return ViewState(
            self._workload,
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
        return len(self._workload.graph.ops) <= _MOST_OPS_DRAWN_AT_ONCE

    @traitlets.validate("device")
    def _real_device(self, proposal: Any) -> str:
        return open_device(proposal["value"]).name

    @traitlets.validate("stage")
    def _known_stage(self, proposal: Any) -> str:
        if proposal["value"] not in (known := self._workload.stages(self.device, self._steering)):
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
        if self._state.draft != replace(self._state, drafts=change["old"]).draft:
            self._drop_results()

    def _start_watching(self) -> None:
        with self._publishing:
            watched = (self._workload, *self._workload.programs)
            if self._watch and self._watch.is_on and watched == self._watched:
                return
            if self._watch:
                self._watch.look()
                self._watch.end()
            self._watch, self._watched = (
                Watch(self._workload.live_objects(), self._on_change),
                watched,
            )

    def _on_change(self) -> None:
        """A cell has changed the model, its weights or the inputs."""
        with self._publishing, self.hold_sync():
            workload = self._workload
            self._changes += 1
            for variant in workload.variants.values():
                variant.update(verdict="out of date" if variant["seconds"] else variant["verdict"])
            self._drop_results()
            if workload.verifications or workload.statistics or workload.values:
                workload.verifications, workload.statistics, workload.values = {}, None, {}
                self._publish()

    def _drop_results(self) -> None:
        with self._publishing:
            self._epoch += 1
            self._runs = {}

    @traitlets.observe("selection")
    def _on_selection(self, _: Any) -> None:
        if self.selection != selection.from_browser(self._selection, self._workload.graph):
            self._selection = selection.for_browser(self.selection, self._workload.graph)

    @traitlets.observe("_selection")
    def _on_click(self, _: Any) -> None:
        self.selection = selection.from_browser(self._selection, self._workload.graph)

    def _show(self, workload: Workload, steering: Steering = NO_STEERING) -> None:
        with self._publishing, self.hold_sync():
            if self._watch:
                self._watch.end()
            self._workload, self._drafts, self._selection = workload, (), None
            self._steering = steering
            self._drop_results()
            workload.watch_names(self._on_rename)
            self._publish(with_documents=True)

    def _publish(self, with_documents: bool = False) -> None:
        """Makes every view ask again. The first documents go along, to need no kernel."""
        with self._publishing, self.hold_sync():
            state, self._seen = self._state, []
            first, stages = state.workload.first_stages, state.stages
            if stages and self.stage not in stages:
                self.stage = stages[-1] if self.stage else first[-1]
            included = []
            if with_documents and self.stage in first and Feature.GRAPH in state.workload.features:
                themes = ("light", "dark") if self.theme == "auto" else (self.theme,)
                requests: list[tuple[Any, ...]] = [("source",), ("ir", self.stage)]
                requests += [("graph", self.stage, x, {}) for x in themes if self._is_quick]
                started = time.monotonic()
                with one_time_limit():
                    for request in requests:
                        with contextlib.suppress(ExplorerError):  # the pane will ask, and be told
                            included.append((request, catalog.make(state, request)))
                self._drawing_seconds = time.monotonic() - started
            revision = self._overview.get("revision", 0) + 1
            self._overview = {
                **catalog.overview(state),
                "revision": revision,
                "documents": included,
            }

    def _on_rename(self, workload: Workload, old: str, new: str) -> None:
        if workload is self._workload:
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
                    workload = workloads.of_computation(computation, None, "step")
                    workload.features |= Feature.STEPS
                    self.device, options, *_ = next(iter(workload.programs))
                    self.optimize = options.optimize
                    self._show(workload)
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
            epoch, states = self._epoch, [replace(self._state, device=x) for x in devices]
        for results in runs.side_by_side(states):
            with self._publishing:
                if epoch != self._epoch:
                    return
                self._runs = results

    # For the browser

    def serve(self, request: protocol.Request, reply: Reply) -> None:
        """What changes the workload is done at once and in order; the rest in the background."""
        if isinstance(request, protocol.Immediate):
            reply(lambda: self._answer(request))
        elif isinstance(request, protocol.Retrace) and not cells.is_one_running():
            with cells.between(lambda: None):
                reply(lambda: self._answer(request))
        else:
            self._jobs.start(lambda: reply(lambda: self._answer(request)))

    def _answer(self, request: protocol.Request) -> object:
        state, seen = self._state, self._seen
        match request:
            case protocol.GetDocument(key):
                document = catalog.make(state, key)
                seen += [(key, document)] if key[0] in ("passes", "value") else []
                return document
            case protocol.Export(format, stage, theme, options):
                return figures.figure(state, stage, theme, options).to_bytes(format)
            case protocol.TryEdit() if unopened := self._workload.unopened:
                self._reopen(request.text or unopened.text, unopened.file)
            case protocol.TryEdit():
                return catalog.tried_edit(state, request)
            case protocol.TryVariant():
                variant = variants.tried(state, request, self._name)
                if variant.workload is self._workload:
                    self.steer(variant.device, variant.steering)
            case protocol.DrawEdit(theme, stage, text, pipeline, step):
                passes = catalog.passes_of_edit(state, stage, text, pipeline)
                return figures.before_and_after(state, passes, step, theme)
            case protocol.DrawPass(theme, stage, kernel, step):
                passes = list(state.stage(stage).passes(kernel or None))
                return figures.before_and_after(state, passes, step, theme)
            case protocol.SetInputs(typed):
                self._workload.call = arguments.as_typed(state, typed)
                self._workload.profiles.clear()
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
        workload = workloads.of_mlir(text, file, self._workload.call)
        if workload.unopened:
            raise workload.unopened.error
        self.device = _device_for(workload) or self.device
        self._show(workload)

    def _retrace(self, request: protocol.Retrace) -> None:
        assert self._workload.trace
        with self._jobs.between_cells("Tracing"):
            workload = workloads.of_model(self._workload.trace.again(*request))
        self._jobs.cancel()
        self._show(workload)
        if workload.failure:  # a view with nothing to show gives way to the line that failed
            views = workload.views
            self.panes = tuple(x if x.partition(":")[0] in views else "source" for x in self.panes)


def _device_for(workload: Workload) -> str | None:
    return default_device(*workload.stage.ir.modules) if workload.stage else None
