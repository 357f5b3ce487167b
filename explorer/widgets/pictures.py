"""The graph view's figure, and the line of Python that draws the same one."""

from __future__ import annotations

import fnmatch
import functools
import re
import sys
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from explorer.api.opened.mlir import open_mlir
from explorer.compiler.parsing import SEPARATOR
from explorer.compiler.passes import Pass
from explorer.drawing import Figure, FitWarning
from explorer.drawing.options import NoSuchModule
from explorer.drawing.structure.regions import with_regions_opened
from explorer.errors import ExplorerError, MlirError
from explorer.widgets.bench import Bench
from explorer.widgets.protocol import FigureSettings, GraphDocument
from explorer.widgets.subjects import Subject
from explorer.widgets.views import Has

_RECORDED_OVERLAYS = {"flops": "FLOPs", "memory": "Memory", "phase": "Phase"}
_COMPILED_OVERLAYS = {"fusion": "Fusion", "tier": "Tier"}
_MEASURED_OVERLAYS = {"time": "Time", "error": "Error", "magnitude": "Magnitude"}
FIRST_OVERLAYS = ("fusion", "flops", "memory")  # that are known only of the recorded ops
_MEASUREMENTS = {"time": "profile", "error": "verify", "magnitude": "values"}
# Half of a wide notebook, in pixels.
_PANE: dict[str, Any] = {"fit": (520, 390), "min_font": 10, "direction": "down"}
_MOST_NODES_IN_A_PANE = 30
_STILL = (630, 390)  # in points: the size of the widget

warnings.filterwarnings("ignore", category=FitWarning, module=__name__)  # the pane gives the advice


def overlays(subject: Subject) -> list[tuple[str, str]]:
    if not subject.computation:
        return [("fusion", "Fusion"), ("time", "Time")] if subject.opened else []
    compiled = _COMPILED_OVERLAYS if Has.PROGRAM in subject.has else {}
    measured = _MEASURED_OVERLAYS if subject.can_profile else {}
    return list({**compiled, **measured, **_RECORDED_OVERLAYS}.items())


def figure(bench: Bench, stage: str, theme: str, options: Mapping[str, Any]) -> Figure:
    subject, names = bench.subject, _overlay_names(options)
    measures = {"time": bench.profile, "error": bench.verification, "magnitude": bench.values}
    chosen = [measures[name]() if name in measures else name for name in names]
    options = {**_with_layout(options), "theme": theme, "overlay": chosen}
    if not (subject.computation and stage in subject.first_stages):
        found = bench.stage(stage)
        if subject.opened and _needs_program(names):
            options["dispatches"] = functools.partial(list, bench.dispatches())
        with bench.reading(f"Drawing {stage}"):
            return found.draw(bench.function_in(found), **options)
    if _needs_program(names):
        bench.dispatches()
        return bench.program().draw(**options)
    return subject.computation.draw(**options)


def before_and_after(bench: Bench, passes: Sequence[Pass], step: int, theme: str) -> dict[str, Any]:
    """A pass's dump is read as any other MLIR is, so it can be the code of one kernel."""

    def svg(texts: Sequence[str]) -> str:
        stage = open_mlir(f"\n{SEPARATOR}\n".join(texts) + "\n")
        return stage.draw(bench.function_in(stage), theme=theme, wrap=False).to_svg()

    if not 0 <= step < len(passes):
        raise ExplorerError("Nothing changed, so there is nothing to compare.")
    with bench.jobs.task(f"Drawing {passes[step].name}"):
        try:
            return {"svgs": list(map(svg, zip(*passes[step].changes, strict=True)))}
        except MlirError as error:
            reason = str(error).partition("\n")[0]
            raise ExplorerError(
                f"What this pass works on is no MLIR by itself ({reason})."
            ) from None


def _overlay_names(options: Mapping[str, Any]) -> list[str]:
    names = options.get("overlay") or []
    return [names] if isinstance(names, str) else names


def _needs_program(overlays: list[str]) -> bool:
    return any(name in _COMPILED_OVERLAYS for name in overlays)


def still(bench: Bench) -> Figure:
    """For readers with no kernel, who cannot pan: no higher than the widget, if that is legible."""
    stage = bench.subject.first_stages[-1]
    natural = figure(bench, stage, "light", {"wrap": True})
    if natural.height <= _STILL[1]:
        return natural
    fitted = figure(bench, stage, "light", {"fit": _STILL, "min_font": 9})
    return natural if fitted.advice else fitted


def _with_layout(options: Mapping[str, Any]) -> dict[str, Any]:
    """A pane can be scrolled, so only a figure that must fit a page is wrapped into columns."""
    return dict(options) if "fit" in options else {"wrap": False, **options}


def graph_document(bench: Bench, stage: str, theme: str, options: FigureSettings) -> GraphDocument:
    """With a `compact` form too, if a strip too long for the pane fits it when cut into columns."""
    try:
        strip = figure(bench, stage, theme, options)
    except NoSuchModule as error:  # it was opened in another stage, or in an earlier trace
        others = _without(options[error.option], error.path)
        return graph_document(bench, stage, theme, {**options, error.option: others})
    document = _linked(bench, stage, strip, options)
    is_too_long = strip.height / strip.min_font * _PANE["min_font"] > _PANE["fit"][1] + 30
    if is_too_long and len(strip.nodes) <= _MOST_NODES_IN_A_PANE and set(options) <= {"overlay"}:
        compact = figure(bench, stage, theme, narrow := {**options, **_PANE})
        if not compact.advice and [x.key for x in compact.nodes] == [x.key for x in strip.nodes]:
            document["compact"] = _linked(bench, stage, compact, narrow)
    return document


def _without(chosen: Any, path: str) -> Any:
    """A list of paths, a dict by path, or a dict of such lists."""
    if not isinstance(chosen, Mapping):
        return [x for x in chosen if x != path]
    kept = {key: x if isinstance(x, str) else _without(x, path) for key, x in chosen.items()}
    return {key: x for key, x in kept.items() if x and key != path}


def _patterns(paths: Sequence[str], known: Collection[str]) -> list[str]:
    """One with wildcards, if it names just these modules."""
    columns = zip(*(path.split(".") for path in paths), strict=False)
    pattern = ".".join(x[0] if len(set(x)) == 1 else "*" for x in columns)
    named = {x for x in fnmatch.filter(known, pattern) if x.count(".") == pattern.count(".")}
    return [pattern] if named == set(paths) else list(paths)


def _linked(bench: Bench, stage: str, drawn: Figure, options: FigureSettings) -> GraphDocument:
    subject = bench.subject
    is_recorded = subject.computation and stage in subject.first_stages
    recorded = subject.graph
    shown = None if is_recorded else bench.stage(stage)
    graph = with_regions_opened(shown.graph_of(bench.function_in(shown)) if shown else recorded)
    positions = {recorded.names.get(value): index for index, value in enumerate(recorded.inputs)}
    modules = graph.module_paths()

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
            "paths": _patterns(record.modules, modules) if record.key and record.module else [],
            "isCluster": is_cluster,
            "ops": list(record.ops),
            "handles": sorted(handles) or record.handles,
            "inputs": [positions[name] for name in names if name in positions],
        }

    return {
        "svg": drawn.to_svg(),
        "name": file_stem(subject),
        "smallestFont": drawn.min_font,
        "advice": drawn.advice,
        "options": options,
        "parts": [part(x, False) for x in drawn.nodes] + [part(x, True) for x in drawn.clusters],
    }


def file_stem(subject: Subject) -> str:
    return re.sub(r"[^\w-]+", "-", subject.title).strip("-") or "graph"


def recipe(widget: Any, bench: Bench, stage: str, theme: str, options: Mapping[str, Any]) -> str:
    """In terms of the notebook's own variables. It starts from the model if a fresh trace would
    give the same graph and names, and from the widget otherwise."""
    subject = bench.subject
    view = name_of(widget)
    computation, program = f"{view}.computation", f"{view}.program"
    inputs = f"*{view}.args, **{view}.kwargs"
    if subject.call and not subject.call.is_made_up:
        named = [("", x) for x in subject.call.args]
        named += [(f"{key}=", x) for key, x in subject.call.kwargs.items()]
        if all(_spelled(x) for _, x in named):
            inputs = ", ".join(f"{prefix}{_spelled(x)}" for prefix, x in named)
            if (model := _variable(subject.model)) and subject.trace and subject.trace.is_as_given:
                computation = f"explorer.trace({', '.join(filter(None, [model, inputs]))})"
                plain = "" if bench.optimize else ", optimize=False"
                method, more = (
                    "lower" if bench.steering.target else "compile",
                    bench.steering.keywords(),
                )
                program = f"{computation}.{method}({bench.target!r}{plain}{more})"
    names = _overlay_names(options)
    if not (subject.computation and stage in subject.first_stages):
        is_own = subject.opened and stage in subject.first_stages and _needs_program(names)
        drawn = program if is_own else f"{program}.stages[{stage!r}]"
        if not is_own and (function := bench.function_in(bench.stage(stage))):
            options = {**options, "function": function}
    else:
        drawn = program if _needs_program(names) else computation
    spelled = {key: repr(value) for key, value in _with_layout(options).items()}
    measured = {name: f"{program}.{method}({inputs})" for name, method in _MEASUREMENTS.items()}
    if listed := ", ".join(measured.get(name, repr(name)) for name in names):
        spelled["overlay"] = f"[{listed}]" if names[1:] else listed
    if theme != "light":
        spelled["theme"] = repr(theme)
    keywords = ", ".join(f"{key}={value}" for key, value in spelled.items())
    line = f"{drawn}.draw({keywords}).save({file_stem(subject) + '.svg'!r})"
    lacks_name = f"{view}." in line and not _variable(widget)
    return line + f"  # after {view} = explorer.explore(...)" * lacks_name


def name_of(widget: object) -> str:
    return _variable(widget) or "view"


def _spelled(argument: object) -> str | None:
    is_literal = isinstance(argument, bool | int | float | str | None)
    return repr(argument) if is_literal else _variable(argument)


def _variable(thing: object) -> str | None:
    shell = sys.modules["IPython"].get_ipython()
    variables = dict(shell.user_ns) if shell and thing is not None else {}
    # IPython's _ and _7 are results of cells, and mean something else in the next run.
    names = (x for x, value in variables.items() if value is thing and x.strip("_0123456789"))
    return next(names, None)
