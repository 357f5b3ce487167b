"""Saves and reads the files of a program that was compiled from opened MLIR."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import sympy

from explorer.analysis.ir.program_ir import OpenedFile
from explorer.api.opened.unit import MlirUnit
from explorer.api.saved import folder, source_map
from explorer.api.saved.paths import FileNames, described_schedules, without_folders
from explorer.compiler.mlir_tools import MlirModule
from explorer.compiler.parsing import installed
from explorer.errors import ExplorerError
from explorer.execution.plan import Plan
from explorer.graph import Graph, Op, Source, TensorType, Value, is_symbolic
from explorer.graph.types import dtype_label
from explorer.runtime import stored

KIND = "opened"
MODULE, BINARY, _ONNX = "module.mlir", "module.vmfb", "model.onnx"


def contents(unit: MlirUnit, plan: Plan) -> folder.Contents:
    (module,), table, facts = unit.selected.ir.modules, plan.graph, unit.facts
    file_names = FileNames()
    described = {
        "file": file_names[facts.file],
        "text": without_folders(facts.text),
        "syntax": module.tools.owner,
        "optimize": plan.options.optimize,
        "flags": plan.target.flags_for(plan.options.optimize),
        "user_flags": plan.target.user_flags,
        "schedules": described_schedules(plan.options.schedules),
        "ops": [
            [op.name, len(op.sources), [_described(x) for x in op.results]] for op in table.ops
        ],
        "inputs": [[table.names[x], _described(x)] for x in table.inputs],
        "argument_names": list(facts.argument_names.items()),
        "output_names": facts.output_names,
    }
    sources = [_without_claims(x, facts.file) for op in table.ops for x in op.sources]
    return {
        folder.PROGRAM: json.dumps(described).encode(),
        folder.SOURCE_MAP: json.dumps(source_map.encode(file_names, handles=sources)).encode(),
        folder.WEIGHTS: {str(n): x for n, x in enumerate(facts.weights)},
        MODULE: module.text.encode(),
        BINARY: plan.compiled[0].binary.code,
        **({_ONNX: facts.onnx_model} if facts.onnx_model else {}),
    }


def read(files: Mapping[str, Any]) -> tuple[MlirModule, Graph, OpenedFile, dict[str, Any]]:
    """Returns the module, its table of sources, the file's facts and the compile options."""
    data = json.loads(files[folder.PROGRAM])
    sources = iter(source_map.decode(json.loads(files[folder.SOURCE_MAP]), "handles"))
    ops = tuple(
        Op(
            name,
            (),
            tuple(map(_value, results)),
            handles=(n,),
            sources=tuple(next(sources) for _ in range(count)),
        )
        for n, (name, count, results) in enumerate(data["ops"])
    )
    tensors = files[folder.WEIGHTS]
    weights = tuple(tensors[str(n)] for n in range(len(tensors)))
    names = {_value(type): name for name, type in data["inputs"]}
    inputs = tuple(names)
    table = Graph(inputs, ops, (), names, frozenset(inputs[len(inputs) - len(weights) :]))
    known = (
        dict(data["argument_names"]),
        tuple(data["output_names"]),
        weights,
        files.get(_ONNX, b""),
    )
    tools = {x.owner: x for x in installed()}
    if data["syntax"] not in tools:
        raise ExplorerError("The program is in upstream MLIR's syntax, which is not installed.")
    module = MlirModule(files[MODULE].decode(), tools[data["syntax"]])
    return module, table, OpenedFile(data["file"], data["text"], (), *known), data


def _without_claims(source: Source, own: str) -> Source:
    """Drops the code of other files' lines, so a location cannot leak a local file by saving."""
    stack = tuple(x if x.file == own else replace(x, code="") for x in source.stack)
    return replace(source, stack=stack)


def _described(value: Value) -> list[Any]:
    shape, dtype = value.type
    return [[x.name if is_symbolic(x) else x for x in shape], dtype_label(dtype)]


def _value(described: list[Any]) -> Value:
    shape = (sympy.Symbol(x) if isinstance(x, str) and x != "?" else x for x in described[0])
    return Value(TensorType(tuple(shape), stored.dtype_named(described[1])))
