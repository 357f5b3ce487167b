"""What the views show, as JSON. Each line, node and row names the ops and inputs behind it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from explorer.analysis.ir.links import users
from explorer.analysis.ir.stage_text import short_name
from explorer.analysis.kernels.cost import without_views
from explorer.analysis.numerics.values import Flow
from explorer.analysis.tables import plural
from explorer.api.stage import Stage
from explorer.compiler import text_diff
from explorer.compiler.passes import Pass
from explorer.errors import ExplorerError
from explorer.graph import Graph, Op
from explorer.lowering.passes.pipeline import registered
from explorer.lowering.printer import ENTRY_POINT
from explorer.runtime.buffers import Buffer
from explorer.runtime.devices import devices
from explorer.widgets.documents import arguments, runs, variants
from explorer.widgets.documents.figures import (
    FIRST_OVERLAYS,
    graph_document,
    overlay_dependencies,
    overlays,
)
from explorer.widgets.documents.source_text import source_document
from explorer.widgets.documents.threads import threads_document
from explorer.widgets.frontend.protocol import Document, DocumentKey, Link, TextDocument, TryEdit
from explorer.widgets.frontend.synced import describe_error
from explorer.widgets.frontend.views import Feature
from explorer.widgets.state.inputs import DTYPES
from explorer.widgets.state.stamps import Depends
from explorer.widgets.state.view_state import CODE, TIMES, VALUES, VERDICT, ViewState
from explorer.widgets.state.workloads import Described, described


def make(state: ViewState, key: DocumentKey) -> Document:
    """Returns a document with its stamp. An error that this raises has the stamp too."""
    maker, depends = _MAKERS[key[0]]
    if key[0] == "graph":
        depends |= overlay_dependencies(key[3])
    try:
        return {**maker(state, *key[1:]), "stamp": state.stamp(depends)}
    except Exception as error:
        error.stamp = state.stamp(depends)  # type: ignore[attr-defined]
        raise


def overview(state: ViewState) -> Document:
    """Returns all that the browser needs to name and link a selection."""
    workload, graph = state.workload, state.workload.graph
    used_by, is_module = users(graph), isinstance(workload.model, torch.nn.Module)
    errors = workload.opened.errors if workload.opened else ()
    errors = (workload.unopened.error,) if workload.unopened else errors
    return {
        "trace": workload.serial_number,
        "title": workload.title,
        "summary": _summary_line(state),
        "unusual": _unusual(state),
        "steering": ", ".join(state.settings.steering.in_words),
        "hasSchedulePicture": "Schedule(" in state.settings.steering.schedule,
        "errors": [describe_error(x) for x in errors],
        "views": workload.views,
        "excuse": workload.excuse,
        "stages": state.stages,
        "bases": [state.basis(stage) for stage in state.stages],
        "firstStages": workload.first_stages,
        "overlays": overlays(workload),
        "firstOverlays": FIRST_OVERLAYS if workload.computation else (),
        "canRun": state.can_run,
        "refusal": workload.refusal,
        "canProfile": state.can_profile,
        "failure": workload.failure and workload.failure.describe(),
        "ops": [_op(op) for op in graph.linked_ops],
        "parameters": [
            {
                "name": graph.names[value],
                "type": str(value.type),
                "size": value.type.numel
                if value in graph.weights and workload.computation
                else None,
                "isWeight": value in graph.weights,
                "handles": used_by[graph.names[value]],
            }
            for value in graph.inputs
        ],
        "inputs": workload.call.describe(workload.model)
        if workload.model is not None and workload.call
        else [],
        "isOpened": bool(workload.opened),
        "dtypes": DTYPES,
        "mode": workload.trace.mode if workload.trace and is_module else None,
    }


def _summary_line(state: ViewState) -> str:
    """Returns the status bar's text, which names all that makes this state an unusual one."""
    workload, unusual = state.workload, _unusual(state)
    if not (count := len(workload.graph.ops)):
        return f"{workload.title}: no ops."
    hint = "" if unusual else " Click a node or a line to follow it through every view."
    return f"{workload.title}: {', '.join([plural(count, 'op'), *unusual])}.{hint}"


def _unusual(state: ViewState) -> list[str]:
    settings, is_made_up = state.compiled_as, bool(state.inputs and state.inputs.is_made_up)
    made_up = ["with made-up inputs"] * is_made_up
    return [*settings.options_in_words, *settings.steering.in_words, *made_up]


def _op(op: Op) -> Document:
    return {
        "name": op.name,
        "type": ", ".join(str(result.type) for result in op.results),
        "module": op.source.module,
        "place": op.source.place,
        "source": str(op.source),
        "tier": op.tier,
    }


def _ir(state: ViewState, stage: str, lowered: bool = False) -> TextDocument:
    """The torch stage as recorded needs no compile; `lowered` is what the compiler is given."""
    workload = state.workload
    is_first = stage in workload.first_stages and not lowered
    text = workload.first_text(stage) if is_first else described(state.stage(stage))
    return {
        **_linked(state, text),
        "canLower": stage == "torch" and Feature.PROGRAM in workload.features,
    }


def _debug(state: ViewState) -> TextDocument:
    computation = state.workload.computation
    assert computation
    return _linked(state, Described(computation.debug_text(computation.graph), "aten"))


def _linked(state: ViewState, described: Described) -> TextDocument:
    (text, language, purpose, command), graph = described, state.workload.graph
    positions = {graph.names[value]: position for position, value in enumerate(graph.inputs)}
    links = {index: Link(handles=list(own)) for index, own in enumerate(text.handles) if own}
    for link in links.values() if graph.kernel_lines else ():
        if own := [x for x in link["handles"] if len(graph.all_ops) <= x < len(graph.linked_ops)]:
            link["selects"] = own
    for index, names in text.parameters.items():
        links.setdefault(index, {})["inputs"] = [positions[x] for x in names if x in positions]
    lines = str(text).rstrip("\n").split("\n")
    return TextDocument(
        lines=lines, links=links, language=language, purpose=purpose, command=command
    )


def _functions(state: ViewState, stage: str) -> Document:
    is_recorded = state.workload.stage is None and stage in state.workload.first_stages
    wrappers = () if state.workload.opened else (ENTRY_POINT, f"{ENTRY_POINT}$async")
    names = [] if is_recorded else [x for x in state.stage(stage).functions if x not in wrappers]
    return {
        "functions": [(name, short_name(name)) for name in names if f"{name}$async" not in names]
    }


def _editable(state: ViewState, stage: str) -> Document:
    if state.workload.unopened:
        return {"text": state.workload.unopened.text, "basis": state.basis(stage)}
    found = state.stage(stage)
    if found.language != "mlir":
        raise ExplorerError(f"The {stage} stage is not MLIR. Choose another stage to edit.")
    # Printing would lose the user's own names and comments.
    opened = state.workload.opened if found is state.workload.stage and not found.revision else None
    as_written = opened and not opened.errors and opened.text
    return {"text": as_written or found.to_string(elide=False), "basis": state.basis(stage)}


def tried_edit(state: ViewState, edit: TryEdit) -> Document:
    before, after = state.stage(edit.stage), state.edited(edit.stage, edit.text, edit.pipeline)
    counts = {
        name: after.op_counts.get(name, 0) - before.op_counts.get(name, 0)
        for name in {**before.op_counts, **after.op_counts}
    }
    return {
        "text": after.to_string(),
        "diff": text_diff.unified(before.to_string(), after.to_string()),
        "steps": [each.name for each in _passes_between(before, after)],
        "counts": {name: change for name, change in counts.items() if change},
        "run": runs.run_card(state.compile_edit(after), state) if edit.runs else None,
        "stamp": state.stamp(VERDICT if edit.runs else Depends.PROGRAM),
    }


def passes_of_edit(state: ViewState, stage: str, text: str | None, pipeline: str) -> list[Pass]:
    return _passes_between(state.stage(stage), state.edited(stage, text, pipeline))


def _passes_between(before: Stage, after: Stage) -> list[Pass]:
    return [x for each in after.revisions()[len(before.revisions()) :] for x in each.passes()]


def _passes(state: ViewState, stage: str, kernel: str) -> Document:
    found = state.stage(stage)
    has_kernels = found.ir.spec.pass_languages and Feature.PROGRAM in state.workload.features
    dispatches = state.dispatches() if has_kernels else []
    with state.jobs.task(f"Replaying the passes that lead to {stage}"):
        passes = found.passes(kernel or None)
        listed = [
            {"name": each.name, "diff": each.diff, "ops": (each.ops_before, each.ops_after)}
            for each in passes
        ]
        listed += ({"name": name, "diff": "", "miss": x} for name, x in passes.misses.items())
    kernels = [("", "This stage"), *((dispatch.name, dispatch.name) for dispatch in dispatches)]
    return {"passes": listed, "title": passes.title, "kernels": kernels}


def _kernels(state: ViewState) -> Document:
    kernels = [
        {key: getattr(x, key) for key in ("index", "name", "handles", "flops", "bytes")}
        for x in state.dispatches()
    ]
    with state.reading("Finding why each kernel ends"):
        for kernel, dispatch in zip(kernels, state.dispatches(), strict=True):
            kernel["boundary"] = str(dispatch.boundary or "")
            kernel["named"] = [op.handle for op in without_views(dispatch.ops)]
    return {
        "kernels": kernels,
        "device": state.settings.target,
        "fallbacks": list(state.program().fallbacks),
        "optimizations": _optimizations(state),
    }


def _optimizations(state: ViewState) -> list[str]:
    """Returns the names that `disable=` could take for this program: the graph passes that
    changed it, and those that are off."""
    if not state.workload.computation or not state.settings.optimize:
        return []
    plan = state.program().plan
    rewrites = (*plan.rewrites, *(x for segment in plan.compiled for x in segment.rewrites))
    relevant = {*(x.name for x in rewrites), *state.settings.disable}
    return [*dict.fromkeys(x.name for x in registered() if not x.fault and x.name in relevant)]


def _profile(state: ViewState) -> Document:
    profile = state.profile()
    rows = {row.dispatch.index: row for row in profile.rows if row.dispatch}
    timed = [rows.get(dispatch.index) for dispatch in state.dispatches()]
    facts = "seconds", "eager", "flops", "bytes"  # a dynamic program's work is that of this call
    kernels = [{fact: getattr(row, fact) for fact in facts} if row else {} for row in timed]
    return {"seconds": profile.warm, "eager": profile.eager, "kernels": kernels}


def _roofline(state: ViewState) -> Document:
    profile = state.profile()
    with state.jobs.between_cells(f"Measuring the roofs of {state.settings.device}"):
        return {"svg": profile.roofline(narrow=True).to_svg()}


def _statistics(state: ViewState) -> Document:
    """Returns a summary of each input and traced weight, and where the model now differs."""
    workload, inputs = state.workload, state.inputs
    assert workload.computation
    recording = workload.computation.recording
    with state.jobs.between_cells("Reading the weights"):
        state.services.watch()
        given: list[Any] = [None] * len(recording.signature.types)
        if inputs and not inputs.is_made_up:
            given, _ = recording.signature.match(inputs.args, inputs.kwargs)
        return {
            "statistics": [_summary(data) for data in (*given, *recording.state.values())],
            "changes": workload.changes(),
        }


def _summary(data: torch.Tensor | Buffer | None) -> tuple[str, str]:
    """Formats a tensor's mean with its deviation, and its range."""
    tensor = data.to_host() if isinstance(data, Buffer) else data
    if tensor is None or tensor.device.type != "cpu" or not tensor.numel():
        return "–", ""
    values = tensor.detach().abs() if tensor.is_complex() else tensor.detach()
    values = values if values.dtype == torch.float64 else values.float()
    if unusual := int((~values.isfinite()).sum()):
        return f"✗ {unusual:,} NaN or infinite", ""
    deviation, mean = torch.std_mean(values, correction=0)
    spread = f"{_rounded(mean, 2)} ± {_rounded(deviation, 2)}"
    return spread, f"{_rounded(values.min(), 3)} … {_rounded(values.max(), 3)}"


def _rounded(number: torch.Tensor, digits: int) -> str:
    """Writes 473 and not 4.7e+02, so that the range of token ids is exact."""
    return f"{number:.0f}" if 10 ** (digits - 1) <= abs(number) < 1e6 else f"{number:.{digits}g}"


def _value(state: ViewState, handles: list[int], inputs: list[int]) -> Document:
    """Describes the value of a selected input, or else of the last selected op, or of all ops."""
    values, graph = state.values(), state.workload.graph
    with state.reading("Drawing the value"):
        named = inputs and values.at(parameter=graph.names[graph.inputs[inputs[0]]])
        flow = named or values.of_ops(set(handles or range(len(graph.all_ops))))
        return {
            "facts": [("step", state.workload.step), *flow.facts.items()],
            "isMadeUp": bool(state.inputs and state.inputs.is_made_up),
            "svg": flow.plot().to_svg(),
            "nan": values.first_nan and _link_to(values.first_nan, graph),
            "hasNans": flow.nans > 0,
        }


def _link_to(flow: Flow, graph: Graph) -> Document:
    if flow.op:
        return {"name": flow.name, "handles": [flow.op.handle]}
    position = [graph.names[value] for value in graph.inputs].index(flow.name)
    return {"name": flow.name, "handles": users(graph)[flow.name], "inputs": [position]}


def _devices(state: ViewState) -> Document:
    return {"devices": [{"name": x.name, "description": x.description} for x in devices()]}


def _variant(state: ViewState, number: int, stage: str) -> Document:
    own = variants.numbered(state, number)
    return {**_ir(own, stage := variants.nearest_stage(own, stage)), "stage": stage}


# The function that makes each kind of document, and what the document depends on.
_MAKERS: dict[str, tuple[Callable[..., Document], Depends]] = {
    "source": (lambda state: source_document(state.workload), CODE),
    "graph": (graph_document, CODE),
    "ir": (_ir, CODE),
    "debug": (_debug, CODE),
    "editable": (_editable, CODE),
    "functions": (_functions, CODE),
    "arguments": (lambda state: {"arguments": arguments.describe(state)}, CODE | Depends.DATA),
    "passes": (_passes, CODE),
    "kernels": (_kernels, CODE),
    "profile": (_profile, TIMES),
    "roofline": (_roofline, TIMES),
    "statistics": (_statistics, CODE | Depends.DATA),
    "value": (_value, VALUES),
    "threads": (threads_document, VERDICT),
    "devices": (_devices, Depends(0)),
    "targets": (variants.targets_document, Depends(0)),
    "variant": (_variant, CODE),
    "difference": (variants.difference, CODE),
    "schedule": (variants.picture, CODE),
}
