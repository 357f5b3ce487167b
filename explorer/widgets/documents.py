"""What the views show, as JSON. Each line, node and row names the ops and inputs behind it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from explorer.analysis.tables import plural
from explorer.compiler import text_diff
from explorer.errors import ExplorerError
from explorer.graph import Op
from explorer.runtime.buffers import Buffer
from explorer.runtime.devices import devices
from explorer.widgets import runs
from explorer.widgets.bench import Bench
from explorer.widgets.calls import DTYPES
from explorer.widgets.pictures import graph_document, overlays
from explorer.widgets.selection import users
from explorer.widgets.source_text import source_document
from explorer.widgets.subjects import Text, text_of

Document = dict[str, Any]


def make(bench: Bench, kind: str, *values: Any) -> Document:
    return _MAKERS[kind](bench, *values)


def overview(bench: Bench) -> Document:
    """All that the browser needs to name and link a selection."""
    subject, graph = bench.subject, bench.subject.graph
    is_module = isinstance(subject.model, torch.nn.Module)
    hint = " Click a node or a line to follow it through every view." if graph.ops else ""
    return {
        "trace": subject.serial_number,
        "title": subject.title,
        "summary": f"{subject.title}: {plural(len(graph.ops), 'op')}.{hint}",
        "views": list(subject.views),
        "excuse": subject.excuse,
        "stages": subject.stages(bench.device),
        "bases": [bench.basis(stage) for stage in subject.stages(bench.device)],
        "firstStages": subject.first_stages(),
        "overlays": overlays(subject),
        "canRun": subject.can_run,
        "refusal": subject.refusal,
        "canProfile": subject.can_profile,
        "failure": subject.failure and subject.failure.describe(),
        "ops": [_op(op) for op in graph.ops],
        "parameters": [
            {
                "name": graph.names.get(value, ""),
                "type": str(value.type),
                "size": value.type.numel
                if value in graph.weights and subject.computation
                else None,
                "isWeight": value in graph.weights,
                "handles": handles,
            }
            for value, handles in zip(graph.inputs, users(graph), strict=True)
        ],
        "inputs": subject.call.describe(subject.model)
        if subject.model is not None and subject.call
        else [],
        "dtypes": DTYPES,
        "mode": subject.mode if is_module else None,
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


def _source(bench: Bench) -> Document:
    return source_document(bench.subject)


def _ir(bench: Bench, stage: str, lowered: bool = False) -> Document:
    """The torch stage as recorded needs no compile; `lowered` is what the compiler is given."""
    subject = bench.subject
    is_first = stage in subject.first_stages() and not lowered
    document = _linked(subject.first_text(stage) if is_first else text_of(bench.stage(stage)))
    return {**document, "canLower": stage == "torch" and "kernels" in subject.views}


def _linked(text: Text) -> Document:
    lines = text.text.rstrip("\n").split("\n")
    links: dict[int, Document] = {
        index: {"handles": list(handles)} for index, handles in enumerate(text.handles) if handles
    }
    links |= {index: {"inputs": [position]} for index, position in text.declarations.items()}
    return {
        "lines": lines,
        "links": links,
        "language": text.language,
        "purpose": text.purpose,
        "command": text.command,
    }


def _debug(bench: Bench) -> Document:
    """The string quotes the first two stages, and then lists the names."""
    subject = bench.subject
    assert subject.computation
    graph = subject.graph
    program = subject.programs.get((bench.device, bench.optimize))
    whole = (program or subject.computation).debug_string()
    lines = whole.split("\n")
    handles: list[Sequence[int]] = [()] * len(lines)
    declarations: dict[int, int] = {}
    for stage, heading in (("aten", "JIT Graph:"), ("torch", "MLIR:")):
        text, start = subject.first_text(stage), lines.index(heading) + 1
        handles[start : start + len(text.handles)] = text.handles
        declarations |= {start + index: position for index, position in text.declarations.items()}
    start = lines.index("Parameter names:") + 1
    declarations |= {start + position: position for position in range(len(graph.inputs))}
    return _linked(Text(whole, handles, "aten", declarations=declarations))


def _editable(bench: Bench, stage: str) -> Document:
    found = bench.stage(stage)
    if found.language != "mlir":
        raise ExplorerError(f"The {stage} stage is not MLIR. Choose another stage to edit.")
    return {"text": bench.subject.editable_text(found), "basis": bench.basis(stage)}


def experiment(bench: Bench, stage: str, edited: str | None, pipeline: str, run: bool) -> Document:
    before, after = bench.stage(stage), bench.changed(stage, edited, pipeline)
    counts = {
        name: after.op_counts.get(name, 0) - before.op_counts.get(name, 0)
        for name in {**before.op_counts, **after.op_counts}
    }
    tried = {
        "text": after.to_string(),
        "diff": text_diff.unified(before.to_string(), after.to_string()),
        "counts": {name: change for name, change in counts.items() if change},
    }
    if run:
        program = bench.compile_edit(after)
        tried["run"] = runs.run_card(program, bench)
    return tried


def _passes(bench: Bench, stage: str, kernel: str) -> Document:
    found = bench.stage(stage)
    has_kernels = stage in ("hal", "llvm", "asm", "spirv") and "kernels" in bench.subject.views
    dispatches = bench.dispatches() if has_kernels and bench.device != "mlir-jit" else []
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
    fallbacks = list(getattr(bench.program(), "fallbacks", ()))
    return {"kernels": kernels, "device": bench.device, "fallbacks": fallbacks}


def _profile(bench: Bench) -> Document:
    profile = bench.profile()
    seconds = {row.dispatch.index: row.seconds for row in profile.rows if row.dispatch}
    kernels = [seconds.get(dispatch.index) for dispatch in bench.dispatches()]
    return {"seconds": profile.warm, "eager": profile.eager, "kernels": kernels}


def _statistics(bench: Bench) -> Document:
    subject = bench.subject
    assert subject.computation
    if subject.statistics is None:
        recording, call = subject.computation._recording, subject.call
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


def _devices(bench: Bench) -> Document:
    return {"devices": [{"name": x.name, "description": x.description} for x in devices()]}


_MAKERS: dict[str, Callable[..., Document]] = {
    "source": _source,
    "graph": graph_document,
    "ir": _ir,
    "debug": _debug,
    "editable": _editable,
    "passes": _passes,
    "kernels": _kernels,
    "profile": _profile,
    "statistics": _statistics,
    "devices": _devices,
}
