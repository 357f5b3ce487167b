"""What the views show, as JSON. Each line, node and row names the ops and inputs behind it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from explorer.analysis.ir.links import users
from explorer.analysis.ir.stage_text import short_name
from explorer.analysis.tables import plural
from explorer.api.stage import Stage
from explorer.compiler import text_diff
from explorer.compiler.passes import Pass
from explorer.errors import ExplorerError
from explorer.graph import Op
from explorer.lowering.printer import ENTRY_POINT
from explorer.runtime.buffers import Buffer
from explorer.runtime.devices import devices
from explorer.widgets import arguments, runs, variants
from explorer.widgets.bench import Bench
from explorer.widgets.inputs import DTYPES
from explorer.widgets.pictures import FIRST_OVERLAYS, graph_document, overlays
from explorer.widgets.protocol import Document, DocumentKey, Link, TextDocument, TryEdit
from explorer.widgets.source_text import source_document
from explorer.widgets.subjects import Described, described
from explorer.widgets.surface import describe_error
from explorer.widgets.views import Has


def make(bench: Bench, key: DocumentKey) -> Document:
    return _MAKERS[key[0]](bench, *key[1:])


def overview(bench: Bench) -> Document:
    """All that the browser needs to name and link a selection."""
    subject, graph = bench.subject, bench.subject.graph
    used_by, is_module = users(graph), isinstance(subject.model, torch.nn.Module)
    hint = " Click a node or a line to follow it through every view." if graph.ops else ""
    errors = subject.opened.errors if subject.opened else ()
    errors = (subject.unopened.error,) if subject.unopened else errors
    return {
        "trace": subject.serial_number,
        "title": subject.title,
        "summary": f"{subject.title}: {plural(len(graph.ops), 'op')}.{hint}",
        "errors": [describe_error(x) for x in errors],
        "views": subject.views,
        "excuse": subject.excuse,
        "stages": bench.stages,
        "bases": [bench.basis(stage) for stage in bench.stages],
        "firstStages": subject.first_stages,
        "overlays": overlays(subject),
        "firstOverlays": FIRST_OVERLAYS if subject.computation else (),
        "canRun": subject.can_run and not bench.steering.target,
        "refusal": subject.refusal,
        "canProfile": subject.can_profile and not bench.steering.target,
        "failure": subject.failure and subject.failure.describe(),
        "ops": [_op(op) for op in graph.all_ops],
        "parameters": [
            {
                "name": graph.names[value],
                "type": str(value.type),
                "size": value.type.numel
                if value in graph.weights and subject.computation
                else None,
                "isWeight": value in graph.weights,
                "handles": used_by[graph.names[value]],
            }
            for value in graph.inputs
        ],
        "inputs": subject.call.describe(subject.model)
        if subject.model is not None and subject.call
        else [],
        "isOpened": bool(subject.opened),
        "dtypes": DTYPES,
        "mode": subject.trace.mode if subject.trace and is_module else None,
    }


def _op(op: Op) -> Document:
    return {
        "name": op.name,
        "type": ", ".join(str(result.type) for result in op.results),
        "module": op.source.module,
        "place": op.source.place,
        "source": str(op.source),
        "tier": op.tier,
    }


def _ir(bench: Bench, stage: str, lowered: bool = False) -> TextDocument:
    """The torch stage as recorded needs no compile; `lowered` is what the compiler is given."""
    subject = bench.subject
    is_first = stage in subject.first_stages and not lowered
    text = subject.first_text(stage) if is_first else described(bench.stage(stage))
    return {**_linked(bench, text), "canLower": stage == "torch" and Has.PROGRAM in subject.has}


def _debug(bench: Bench) -> TextDocument:
    computation = bench.subject.computation
    assert computation
    graph = bench.subject.programs.get(bench.setup, computation).graph
    return _linked(bench, Described(computation.debug_text(graph), "aten"))


def _linked(bench: Bench, described: Described) -> TextDocument:
    (text, language, purpose, command), graph = described, bench.subject.graph
    positions = {graph.names[value]: position for position, value in enumerate(graph.inputs)}
    links = {index: Link(handles=list(own)) for index, own in enumerate(text.handles) if own}
    for index, names in text.parameters.items():
        links.setdefault(index, {})["inputs"] = [positions[x] for x in names if x in positions]
    lines = str(text).rstrip("\n").split("\n")
    return TextDocument(
        lines=lines, links=links, language=language, purpose=purpose, command=command
    )


def _functions(bench: Bench, stage: str) -> Document:
    is_recorded = bench.subject.stage is None and stage in bench.subject.first_stages
    wrappers = () if bench.subject.opened else (ENTRY_POINT, f"{ENTRY_POINT}$async")
    names = [] if is_recorded else [x for x in bench.stage(stage).functions if x not in wrappers]
    return {
        "functions": [(name, short_name(name)) for name in names if f"{name}$async" not in names]
    }


def _editable(bench: Bench, stage: str) -> Document:
    if bench.subject.unopened:
        return {"text": bench.subject.unopened.text, "basis": bench.basis(stage)}
    found = bench.stage(stage)
    if found.language != "mlir":
        raise ExplorerError(f"The {stage} stage is not MLIR. Choose another stage to edit.")
    # Printing would lose the user's own names and comments.
    opened = bench.subject.opened if found is bench.subject.stage and not found.revision else None
    as_written = opened and not opened.errors and opened.text
    return {"text": as_written or found.to_string(elide=False), "basis": bench.basis(stage)}


def tried_edit(bench: Bench, edit: TryEdit) -> Document:
    before, after = bench.stage(edit.stage), bench.changed(edit.stage, edit.text, edit.pipeline)
    counts = {
        name: after.op_counts.get(name, 0) - before.op_counts.get(name, 0)
        for name in {**before.op_counts, **after.op_counts}
    }
    return {
        "text": after.to_string(),
        "diff": text_diff.unified(before.to_string(), after.to_string()),
        "steps": [each.name for each in _passes_between(before, after)],
        "counts": {name: change for name, change in counts.items() if change},
        "run": runs.run_card(bench.compile_edit(after), bench) if edit.runs else None,
    }


def passes_of_edit(bench: Bench, stage: str, text: str | None, pipeline: str) -> list[Pass]:
    return _passes_between(bench.stage(stage), bench.changed(stage, text, pipeline))


def _passes_between(before: Stage, after: Stage) -> list[Pass]:
    return [x for each in after.revisions()[len(before.revisions()) :] for x in each.passes()]


def _passes(bench: Bench, stage: str, kernel: str) -> Document:
    found = bench.stage(stage)
    has_kernels = found.ir.spec.pass_languages and Has.PROGRAM in bench.subject.has
    dispatches = bench.dispatches() if has_kernels else []
    with bench.jobs.task(f"Replaying the passes that lead to {stage}"):
        passes = found.passes(kernel or None)
        listed = [
            {"name": each.name, "diff": each.diff, "ops": (each.ops_before, each.ops_after)}
            for each in passes
        ]
    kernels = [("", "This stage"), *((dispatch.name, dispatch.name) for dispatch in dispatches)]
    return {"passes": listed, "title": passes.title, "kernels": kernels}


def _kernels(bench: Bench) -> Document:
    kernels = [
        {key: getattr(x, key) for key in ("index", "name", "handles", "flops", "bytes")}
        for x in bench.dispatches()
    ]
    with bench.reading("Finding why each kernel ends"):
        for kernel, dispatch in zip(kernels, bench.dispatches(), strict=True):
            kernel["boundary"] = str(dispatch.boundary or "")
    fallbacks = list(bench.program().fallbacks)
    return {"kernels": kernels, "device": bench.target, "fallbacks": fallbacks}


def _profile(bench: Bench) -> Document:
    profile = bench.profile()
    seconds = {row.dispatch.index: row.seconds for row in profile.rows if row.dispatch}
    kernels = [seconds.get(dispatch.index) for dispatch in bench.dispatches()]
    return {"seconds": profile.warm, "eager": profile.eager, "kernels": kernels}


def _statistics(bench: Bench) -> Document:
    subject = bench.subject
    assert subject.computation
    if subject.statistics is None:
        recording, call = subject.computation.recording, subject.call
        given: list[Any] = [None] * len(recording.signature.types)
        if call and not call.is_made_up:
            given, _ = recording.signature.match(call.args, call.kwargs)
        subject.statistics = [_summary(data) for data in (*given, *recording.state.values())]
    return {"statistics": subject.statistics}


def _summary(data: torch.Tensor | Buffer | None) -> tuple[str, str]:
    """The mean with its deviation, and the range."""
    tensor = data.to_host() if isinstance(data, Buffer) else data
    if tensor is None or tensor.device.type != "cpu" or not tensor.numel():
        return "–", ""
    values = tensor.detach().abs() if tensor.is_complex() else tensor.detach()
    values = values if values.dtype == torch.float64 else values.float()
    if unusual := int((~values.isfinite()).sum()):
        return f"✗ {unusual} NaN or infinite", ""
    deviation, mean = torch.std_mean(values, correction=0)
    return f"{mean:.2g} ± {deviation:.2g}", f"{values.min():.3g} … {values.max():.3g}"


def _value(bench: Bench, handles: list[int], inputs: list[int]) -> Document:
    """Of a selected input, or else the last of the selected ops, or else of all."""
    values, graph = bench.values(), bench.subject.graph
    with bench.reading("Drawing the value"):
        named = inputs and values.at(parameter=graph.names[graph.inputs[inputs[0]]])
        flow = named or values.of_ops(set(handles or range(len(graph.all_ops))))
        born = values.first_nan
        return {
            "facts": list(flow.facts.items()),
            "svg": flow.plot().to_svg(),
            "nan": born and {"name": born.name, "handles": [born.op.handle] if born.op else []},
        }


def _devices(bench: Bench) -> Document:
    return {"devices": [{"name": x.name, "description": x.description} for x in devices()]}


_MAKERS: dict[str, Callable[..., Document]] = {
    "source": lambda bench: source_document(bench.subject),
    "graph": graph_document,
    "ir": _ir,
    "debug": _debug,
    "editable": _editable,
    "functions": _functions,
    "arguments": lambda bench: {"arguments": arguments.describe(bench)},
    "passes": _passes,
    "kernels": _kernels,
    "profile": _profile,
    "statistics": _statistics,
    "value": _value,
    "devices": _devices,
    "steering": lambda bench, _changes: variants.document(bench),
    "variant": lambda bench, number, stage: _ir(variants.numbered(bench, number), stage),
    "difference": variants.difference,
    "schedule": variants.picture,
}
