"""The graph view's figure, and the line of Python that draws the same one."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from explorer.api.opened.mlir import open_mlir
from explorer.compiler.parsing import SEPARATOR
from explorer.compiler.passes import Pass
from explorer.drawing import Figure, FitWarning
from explorer.drawing.options import DrawOptions, NotInGraph
from explorer.drawing.structure.regions import with_regions_opened
from explorer.drawing.structure.vertices import AnnotatedGraph
from explorer.errors import ExplorerError, MlirError, first_line
from explorer.widgets.documents import figure_edits
from explorer.widgets.frontend.protocol import FigureSettings, GraphDocument
from explorer.widgets.frontend.views import Feature
from explorer.widgets.state.stamps import Depends
from explorer.widgets.state.view_state import TIMES, VALUES, VERDICT, ViewState
from explorer.widgets.state.workloads import Workload

_RECORDED_OVERLAYS = {"flops": "FLOPs", "memory": "Memory", "phase": "Phase"}
_COMPILED_OVERLAYS = {"fusion": "Fusion", "tier": "Tier"}
_MEASURED_OVERLAYS = {"time": "Time", "error": "Error", "magnitude": "Magnitude"}
FIRST_OVERLAYS = ("fusion", "flops", "memory")  # that are known only of the recorded ops
# Half of a wide notebook, in pixels.
_PANE: dict[str, Any] = {"fit": (520, 390), "min_font": 10, "direction": "down"}
_MOST_NODES_IN_A_PANE = 30
_GROWTH = (1, 1.25, 1.6, 2)  # of the pane's height
_STILL = (630, 390)  # in points: the size of the widget

warnings.filterwarnings("ignore", category=FitWarning, module=__name__)  # the pane gives the advice
warnings.filterwarnings(
    "ignore", "The label for", module=__name__
)  # a closed module keeps its labels


def overlays(workload: Workload) -> list[tuple[str, str]]:
    if not workload.computation:
        return [("fusion", "Fusion"), ("time", "Time")] if workload.opened else []
    compiled = _COMPILED_OVERLAYS if Feature.PROGRAM in workload.features else {}
    measured = _MEASURED_OVERLAYS if workload.can_profile else {}
    return list({**compiled, **measured, **_RECORDED_OVERLAYS}.items())


def overlay_dependencies(options: FigureSettings) -> Depends:
    """Returns the parts of the state that a figure's measured overlays depend on."""
    names, depends = options.get("overlay") or (), Depends(0)
    for name in [names] if isinstance(names, str) else names:
        depends |= {"time": TIMES, "error": VERDICT, "magnitude": VALUES}.get(name, depends)
    return depends


def figure(state: ViewState, stage: str, theme: str, options: Mapping[str, Any]) -> Figure:
    workload, names = state.workload, _overlay_names(options)
    measures = {"time": state.profile, "error": state.verification, "magnitude": state.values}
    chosen = [measures[x]() if isinstance(x, str) and x in measures else x for x in names]
    options = {**_with_layout(options), "theme": theme, "overlay": chosen}
    if not (workload.computation and stage in workload.first_stages):
        found = state.stage(stage)
        if workload.opened and _needs_program(names):
            options["dispatches"] = functools.partial(list, state.dispatches())
        with state.reading(f"Drawing {stage}"):
            return found.draw(state.function_in(found), **options)
    if _needs_program(names):
        state.dispatches()
        return state.program().draw(**options)
    return workload.computation.draw(**options)


def before_and_after(
    state: ViewState, passes: Sequence[Pass], step: int, theme: str
) -> dict[str, Any]:
    """Draws the IR before and after a pass. It may be the code of a single kernel."""

    def svg(texts: Sequence[str]) -> str:
        stage = open_mlir(f"\n{SEPARATOR}\n".join(texts) + "\n")
        return stage.draw(state.function_in(stage), theme=theme, wrap=False).to_svg()

    if not 0 <= step < len(passes):
        raise ExplorerError("Nothing changed, so there is nothing to compare.")
    with state.jobs.task(f"Drawing {passes[step].name}"):
        try:
            return {"svgs": list(map(svg, zip(*passes[step].changes, strict=True)))}
        except MlirError as error:
            reason = first_line(error)
            raise ExplorerError(
                f"What this pass works on is no MLIR by itself ({reason})."
            ) from None


def _overlay_names(options: Mapping[str, Any]) -> list[Any]:
    return DrawOptions(overlay=options.get("overlay")).overlays


def _needs_program(overlays: list[str]) -> bool:
    return any(isinstance(name, str) and name in _COMPILED_OVERLAYS for name in overlays)


def still(state: ViewState) -> Figure:
    """Draws the static figure for readers with no kernel, shrunk to fit if it stays legible."""
    stage = state.workload.first_stages[-1]
    natural = figure(state, stage, "light", {"wrap": True})
    if natural.height <= _STILL[1]:
        return natural
    fitted = figure(state, stage, "light", {"fit": _STILL, "min_font": 9})
    return natural if fitted.advice else fitted


def _with_layout(options: Mapping[str, Any]) -> dict[str, Any]:
    """Adds layout options. A pane scrolls, so only a figure that must fit a page is wrapped."""
    return dict(options) if "fit" in options else {"wrap": bool(options.get("callouts")), **options}


def graph_document(
    state: ViewState, stage: str, theme: str, options: FigureSettings
) -> GraphDocument:
    """Draws a stage's graph, and a `compact` form if cutting it into columns makes it fit."""
    try:
        strip = figure(state, stage, theme, options)
    except NotInGraph as error:  # it was named in another stage, or in an earlier trace
        others = figure_edits.without(options[error.option], error.path)
        return graph_document(state, stage, theme, {**options, error.option: others})
    document = _linked(state, stage, theme, strip, options)
    if compact := _compact(state, stage, theme, options, strip):
        document["compact"] = _linked(state, stage, theme, *compact)
    return document


def _compact(
    state: ViewState, stage: str, theme: str, options: FigureSettings, strip: Figure
) -> tuple[Figure, FigureSettings] | None:
    """An edited figure is compact if the unedited one is, and grows higher if it has to."""
    if "fit" in options or "depth" in options:
        return None
    plain = {name: x for name, x in options.items() if name not in figure_edits.LOOKS}
    known, key = state.workload.compact_figures, (state.basis(stage), repr(plain))
    width, height = _PANE["fit"]
    if plain != options:
        if key not in known:
            _compact(state, stage, theme, plain, figure(state, stage, theme, plain))
        heights = [round(height * x) for x in _GROWTH] if known[key] else []
    else:
        is_too_long = strip.height / strip.min_font * _PANE["min_font"] > height + 30
        heights = [height] * (is_too_long and len(strip.nodes) <= _MOST_NODES_IN_A_PANE)
    found = None
    for narrow in ({**_PANE, **options, "fit": (width, x)} for x in heights):
        compact = figure(state, stage, theme, narrow)
        if not compact.advice and [x.key for x in compact.nodes] == [x.key for x in strip.nodes]:
            found = compact, narrow
            break
    known.setdefault(key, found is not None)
    return found


def _linked(
    state: ViewState, stage: str, theme: str, drawn: Figure, options: FigureSettings
) -> GraphDocument:
    workload = state.workload
    is_recorded = workload.computation and stage in workload.first_stages
    recorded = workload.graph
    shown = None if is_recorded else state.stage(stage)
    graph = with_regions_opened(shown.graph_of(state.function_in(shown)) if shown else recorded)
    positions = {recorded.names.get(value): index for index, value in enumerate(recorded.inputs)}
    drawn_paths = (path for record in (*drawn.nodes, *drawn.clusters) for path in record.paths)
    known = {*graph.module_paths(), *AnnotatedGraph(graph).op_paths, *drawn_paths}

    def part(record: Any, is_cluster: bool) -> Mapping[str, object]:
        # Layers of one shape share a fill of zeros, which would link each of them to the others.
        ops = [graph.ops[x] for x in record.ops if graph.ops[x].name != "linalg.fill"]
        handles = {handle for op in ops for handle in op.handles}
        names = [graph.names.get(graph.inputs[position]) for position in record.inputs]
        return {
            "id": record.id,
            "label": record.label,
            "key": record.key,
            "module": record.module,
            "paths": figure_edits.patterns([x for x in record.paths if x], known),
            "isCluster": is_cluster,
            "ops": list(record.ops),
            "handles": sorted(handles) or record.handles,
            "inputs": [positions[name] for name in names if name in positions],
        }

    return {
        "svg": drawn.to_svg(),
        "name": file_stem(workload),
        "smallestFont": drawn.min_font,
        "advice": drawn.advice,
        "options": options,
        "call": _call(state, stage, theme, options),
        "parts": [part(x, False) for x in drawn.nodes] + [part(x, True) for x in drawn.clusters],
    }


def file_stem(workload: Workload) -> str:
    return re.sub(r"[^\w-]+", "-", workload.title).strip("-") or "graph"


def _call(state: ViewState, stage: str, theme: str, options: FigureSettings) -> str:
    """Returns the call of the widget's `draw` that gives this very figure, and saves it."""
    settings = {
        "stage": stage,
        **_with_layout(options),
        "theme": theme,
        "function": state.settings.function,
    }
    usual = {"theme": "light", "function": "", "wrap": True}
    keywords = ", ".join(f"{key}={x!r}" for key, x in settings.items() if x != usual.get(key))
    return f"draw({keywords}).save({file_stem(state.workload) + '.svg'!r})"
