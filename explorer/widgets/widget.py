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
from explorer.lowering.passes.pipeline import optimizations_named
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
from explorer.widgets.state.stamps import ResultCache, is_current
from explorer.widgets.state.steering import NO_STEERING, Steering
from explorer.widgets.state.steps import StepFollower
from explorer.widgets.state.view_state import CODE, RUN, Services, ViewState
from explorer.widgets.state.watch import Watch
from explorer.widgets.state.workloads import Settings, Workload

_STILL_PIXELS = 1400  # the longer side of the picture for readers with no kernel
_MOST_OPS_DRAWN_AT_ONCE = 20_000
_MOST_VARIANTS = 50


class Explorer(SyncedWidget):
    """Read, set or observe `selection`, `stage`, `panes`, `device`, `optimize`, `disable`,
    `function`, `theme` and `presenting`, as with any widget."""

    selection = traitlets.Instance(Selection, allow_none=True)

    def __init__(self, workload: Workload, device: str | None = None, **traits: Any) -> None:
        self._jobs = Jobs(lambda text: setattr(self, "_activity", text))
        self._steps: StepFollower | None = None
        self._updating = threading.RLock()
        self._is_ready, self._drawing_seconds = False, 0.0
        self._watch: Watch | None = None
        self._watched: tuple[Any, ...] = ()
        if workload.failure:
            traits["panes"] = ("source", "graph")
        elif workload.unopened or workload.opened:
            traits["panes"], device = ("edit", "graph"), _device_for(workload)
        settings = next(reversed(workload.programs), None) or Settings(open_device(device).name)
        self._state = ViewState(
            Services(self._jobs, ResultCache(), self._start_watching), workload, settings
        )
        self._steerings: dict[str, Steering] = {}  # by device
        super().__init__(_steer_form=settings.typed, **traits)
        naming.keep_named(self, self._still[:8])
        self._show(workload, settings)

    @classmethod
    def following(
        cls, runner: str, earlier: Sequence[StepRecord] = (), from_one: bool = False
    ) -> Explorer:
        """Returns a widget that shows each new step. With `from_one`, it numbers them itself."""
        widget = cls(workloads.of_steps(runner), panes=("steps", "graph"))
        widget._steps = StepFollower(widget._show_step, from_one)
        for step in earlier:
            widget._steps.add(step)
        widget._steps.follow()
        widget._show_step()
        widget._steps.start()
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
        """The MLIR that is shown, if it is no recorded model."""
        return self._workload.stage

    @property
    def program(self) -> Any:
        """The program for the chosen device and level, which is compiled on first use."""
        return self._state.program()

    @property
    def error(self) -> Exception | None:
        """Why the MLIR does not parse."""
        return self._workload.unopened.error if self._workload.unopened else None

    @property
    def args(self) -> tuple[Any, ...]:
        return self._state.inputs.args if self._state.inputs else ()

    @property
    def kwargs(self) -> Mapping[str, Any]:
        return self._state.inputs.kwargs if self._state.inputs else {}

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
        state = self._state.using(self._state.settings._replace(function=function))
        theme = options.pop("theme", "light")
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
        """Returns a view, such as "graph" or "ir:linalg", as a widget linked to this one."""
        return Part(self, view)

    def save_html(self, path: str | os.PathLike[str], *, values: bool = False) -> None:
        """Writes one page that works offline, and prints what went in: the traced functions'
        source, but no other code, no weights, no outputs and no local paths. With `values`, it
        has the summaries that the Values view has shown, and that of the selection."""
        traits = {name: getattr(self, name) for name in SyncedWidget.class_own_traits(sync=True)}
        kinds, cached = ("passes", "value")[: 1 + values], self._state.services.cache.items()
        seen = [x for name, x in cached if name[0] == "seen" and x[0][0] in kinds]
        if values:
            chosen = self._selection or {}
            key = "value", list(chosen.get("handles", ())), list(chosen.get("inputs", ()))
            seen.append((key, catalog.make(self._state, key)))
        print(page.save(path, self._state, traits, seen))

    def close(self) -> None:
        if hasattr(self, "_state"):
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

    # State. Every change goes through `_update`.

    @property
    def _workload(self) -> Workload:
        return self._state.workload

    def _update(self, **changes: Any) -> None:
        """Makes the next state, from the traits and the `changes`, and drops what it outdates."""
        with self._updating, self.hold_sync():
            steering = self._steerings.get(self.device, NO_STEERING)
            settings = Settings(self.device, self.optimize, self.disable, self.function, steering)
            old = self._state
            state = replace(old, settings=settings, drafts=tuple(self._drafts), **changes)
            self._state, self._versions = state, state.stamp()
            state.services.cache.advance(self._versions)
            if not is_current(self._runs.get("stamp", {}), self._versions):
                self._runs = {}
            self._variants = variants.described(state)
            if settings.target != old.settings.target:
                self._steer_form = [settings.target, *self._steer_form[1:]]
            if not self._overview or not is_current(self._overview["stamp"], self._versions):
                self._publish(
                    with_documents=not self._overview or state.workload is not old.workload
                )

    def _use(self, settings: Settings, **changes: Any) -> None:
        """Sets the traits to these settings, in one change of state."""
        with self._updating, self.hold_sync():
            self._steerings[settings.device], self._is_ready = settings.steering, False
            if variants.may_replace_form(self._steer_form, self._state, settings):
                self._steer_form = settings.typed
            try:
                self.device, self.optimize, self.disable, self.function = settings[:4]
            finally:  # a user's observer may raise
                self._is_ready = True
                self._update(**changes)

    def steer(self, device: str, steering: Steering) -> None:
        self._use(self._state.settings._replace(device=device, steering=steering))

    @property
    def _is_quick(self) -> bool:
        """Whether the graph can be drawn while the cell waits. If not, it is drawn when shown."""
        return len(self._workload.graph.ops) <= _MOST_OPS_DRAWN_AT_ONCE

    @traitlets.validate("device")
    def _real_device(self, proposal: Any) -> str:
        return open_device(proposal["value"]).name

    @traitlets.validate("stage")
    def _known_stage(self, proposal: Any) -> str:
        if proposal["value"] not in (known := self._state.stages):
            raise ExplorerError(f"The stages are {', '.join(known)}, not {proposal['value']!r}.")
        return proposal["value"]

    @traitlets.validate("disable")
    def _known_optimizations(self, proposal: Any) -> tuple[str, ...]:
        return tuple(sorted(optimizations_named(proposal["value"] or ())))

    @traitlets.observe("device", "optimize", "disable", "function", "_drafts")
    def _on_setting(self, _: Any) -> None:
        with self._updating:
            if self._is_ready:
                self._update()

    def _start_watching(self) -> None:
        with self._updating:
            state = self._state
            watched = (state.workload, id(state.inputs), *state.workload.programs)
            if self._watch and self._watch.is_on and watched == self._watched:
                return
            if self._watch:
                self._watch.look()
                self._watch.end()
            self._watch = Watch(state.workload.live_objects(state.inputs), self._on_new_data)
            self._watched = watched

    def _on_new_data(self, **changes: Any) -> None:
        """Called when the model, its weights or the inputs have changed."""
        with self._updating:
            self._update(data_version=self._state.data_version + 1, **changes)

    def _latest_state(self) -> ViewState:
        """Returns the state after a look for changes that the watch has not yet reported."""
        with self._updating:
            if self._watch:
                self._watch.look()
            return self._state

    @traitlets.observe("selection")
    def _on_selection(self, _: Any) -> None:
        if self.selection != selection.from_browser(self._selection, self._workload.graph):
            self._selection = selection.for_browser(self.selection, self._workload.graph)

    @traitlets.observe("_selection")
    def _on_click(self, _: Any) -> None:
        self.selection = selection.from_browser(self._selection, self._workload.graph)

    def _show(self, workload: Workload, settings: Settings, keeps_selection: bool = False) -> None:
        with self._updating, self.hold_sync():
            if self._watch:
                self._watch.end()
            if not keeps_selection:
                self._selection = None
            workload.watch_names(self._on_rename)
            self._use(settings, workload=workload, inputs=workload.call)
            self._on_click(None)  # so that `selection` has the ops of this graph

    def _publish(self, with_documents: bool) -> None:
        """Sends the overview. The first documents go with it, so that they need no request."""
        with self._updating, self.hold_sync():
            state = self._state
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
            self._overview = {
                **catalog.overview(state),
                "stamp": state.stamp(CODE),
                "documents": included,
            }

    def _on_rename(self, workload: Workload, old: str, new: str) -> None:
        if workload is self._workload:
            with self._updating:
                self._update(names_version=self._state.names_version + 1)
            if self._selection and self._selection["label"] == old:
                self._selection = {**self._selection, "label": new}

    def _show_step(self) -> None:
        assert self._steps
        try:
            with self._updating, self.hold_sync():
                step, self._history = self._steps.current()
                if step and step.number != self._workload.step:
                    workload, shown = workloads.of_step(step), self.computation
                    is_same = bool(shown and shown.ran_as is step.computation.ran_as)
                    settings = self._state.settings if is_same else next(iter(workload.programs))
                    self._show(workload, settings, keeps_selection=is_same)
        except Exception as error:  # this may be a timer's thread, whose errors nobody would see
            self._problem = describe_error(error)

    def stop_following(self) -> None:
        """Stays on the latest step of the main graph, and takes no further steps."""
        assert self._steps
        self._steps.stop()
        self._steps.follow()
        self._show_step()
        self._display_still()

    def _run(self, devices: Sequence[str]) -> None:
        with self._jobs.between_cells("Starting"), self._updating:
            self._update(run_number=self._latest_state().run_number + 1)
            state = self._state
        for results in runs.side_by_side([state.on(device) for device in devices]):
            with self._updating:
                if not is_current(state.stamp(RUN), self._versions):
                    return
                self._runs = {**results, "stamp": state.stamp(RUN)}

    def _try(self, state: ViewState, settings: Settings) -> None:
        """Compiles, checks and times a variant, lists it, and shows it in every view."""
        variants.compiled(state, settings)
        with self._jobs.between_cells(f"Checking and timing it on {settings.device}"):
            latest = self._latest_state()
            variant = variants.judged(
                latest if latest.workload is state.workload else state, settings
            )
        with self._updating:
            known = self._state.variants
            same = (number for number, x in known.items() if x.settings == settings)
            listed = {**known, next(same, max(known, default=0) + 1): variant}
            for number in list(listed)[:-_MOST_VARIANTS]:
                state.workload.programs.pop(listed.pop(number).settings, None)
            self._use(settings, variants=listed)

    # For the browser

    def serve(self, request: protocol.Request, reply: Reply) -> None:
        """Answers a request: at once if it changes the workload, or else in the background."""
        if isinstance(request, protocol.Immediate):
            reply(lambda: self._answer(request))
        elif isinstance(request, protocol.Retrace) and not cells.is_cell_running():
            with cells.between(lambda: None):
                reply(lambda: self._answer(request))
        else:
            self._jobs.start(lambda: reply(lambda: self._answer(request)))

    def _answer(self, request: protocol.Request) -> object:
        state = self._state
        match request:
            case protocol.GetDocument(key):
                document = catalog.make(state, key)
                if key[0] in ("passes", "value"):  # for a handout
                    state.services.cache.put(
                        ("seen", repr(key)), document["stamp"], (key, document)
                    )
                return document
            case protocol.Export(format, stage, theme, options):
                return figures.figure(state, stage, theme, options).to_bytes(format)
            case protocol.TryEdit() if unopened := self._workload.unopened:
                self._reopen(request.text or unopened.text, unopened.file)
            case protocol.TryEdit():
                return catalog.tried_edit(state, request)
            case protocol.TryVariant():
                self._try(state, variants.as_typed(state, request))
            case protocol.TryExample(target):
                self._try(state, variants.example(state, target))
            case protocol.RemoveSteering():
                self.steer(self.device, NO_STEERING)
            case protocol.ShowVariant(number):
                settings = variants.numbered(state, number).settings
                if state.is_current(state.variants[number]):
                    self._use(settings)
                else:
                    self._try(state, settings)
            case protocol.DrawEdit(theme, stage, text, pipeline, step):
                passes = catalog.passes_of_edit(state, stage, text, pipeline)
                return figures.before_and_after(state, passes, step, theme)
            case protocol.DrawPass(theme, stage, kernel, step):
                passes = list(state.stage(stage).passes(kernel or None))
                return figures.before_and_after(state, passes, step, theme)
            case protocol.SetInputs(typed):
                self._on_new_data(inputs=arguments.as_typed(state, typed))
            case protocol.Choose(device, optimize, drafts, function, disable):
                self.device, self.optimize, self.disable = device, optimize, disable
                self._drafts, self.function = drafts, function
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
            case protocol.OpenStep(step):
                assert self._steps
                if step is None:
                    self._steps.follow()
                else:
                    self._steps.choose(step)
                self._show_step()
            case _:
                assert_never(request)
        return None

    def _reopen(self, text: str, file: str) -> None:
        workload = workloads.of_mlir(text, file, self._state.inputs)
        if workload.unopened:
            raise workload.unopened.error
        self._show(workload, self._state.on(_device_for(workload) or self.device).settings)

    def _retrace(self, request: protocol.Retrace) -> None:
        assert self._workload.trace
        with self._jobs.between_cells("Tracing"):
            workload = workloads.of_model(self._workload.trace.again(*request))
        self._jobs.cancel()
        self._show(workload, self._state.settings)
        if workload.failure:  # a view with nothing to show gives way to the line that failed
            views = workload.views
            self.panes = tuple(x if x.partition(":")[0] in views else "source" for x in self.panes)


def _device_for(workload: Workload) -> str | None:
    return default_device(*workload.stage.ir.modules) if workload.stage else None
