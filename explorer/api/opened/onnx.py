"""`open_onnx`: an ONNX file as a stage, in the torch dialect that IREE imports it to."""

from __future__ import annotations

import ast
import contextlib
import copy
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sympy
import torch

from explorer.analysis.ir.control_flow import name_of
from explorer.analysis.ir.program_ir import OpenedFile
from explorer.api.opened.locations import scopes_named
from explorer.api.opened.onnx_runtime import require
from explorer.api.opened.stage import OpenedStage
from explorer.compiler import parsing
from explorer.compiler.listing import Entry, Listing, Mark
from explorer.compiler.mlir_tools import MlirModule, bindings
from explorer.errors import ExplorerError
from explorer.files import kind_of_file
from explorer.graph import Frame, Graph, Op, Scope, Source, TensorType, Value
from explorer.lowering.printer import HANDLE_FILE
from explorer.recording.provenance import user_frames

_OLDEST_OPSET = 17  # of those that IREE compiles well
_LARGEST_CONSTANT = 8  # elements; axes, pads and scales must be known to the compiler
_NODE = "node "  # starts the name that a node is imported under, before its number


def is_onnx(thing: object) -> bool:
    if not isinstance(thing, str | os.PathLike):
        return type(thing).__name__ == "ModelProto"
    return str(thing).lower().endswith(".onnx") and "\n" not in str(thing)


def open_onnx(path: Any, /) -> OpenedStage:
    """A stage, as `open_mlir` gives, of a file or a `ModelProto`. Its weights are arguments that
    a call need not pass, and its nodes are grouped by their names."""
    onnx = require("onnx")
    model, file = _model_of(onnx, path)
    try:
        weights = _weights_as_inputs(onnx, model, file.parent)
        reference = _without_notes(model)
        model = _normalized(onnx, model)
        nodes = list(_nodes_in(model.graph))
        sources = [_source_of(node) for node in nodes]
        text = _imported(model, nodes)
    except Exception as error:  # onnx and the importer raise errors of many classes
        problem = str(error).strip().partition("\n")[0][:300] or type(error).__name__
        raise ExplorerError(
            f"{file.name} cannot be imported: {problem}\nIf it has external data, keep that file "
            "beside it. Otherwise it is damaged, or uses a type that IREE lacks."
        ) from None
    graph = model.graph
    types = {
        x.name: _type_of(onnx, x.type) for x in (*graph.input, *graph.value_info, *graph.output)
    }
    read, ops = Listing(parsing.checked(text, file.name)), list[Op]()

    def marks_for(entry: Entry) -> list[Mark]:
        name = getattr(entry.operation.location, "name_str", "")
        number = int(name.removeprefix(_NODE)) if re.fullmatch(rf"{_NODE}\d+", name) else None
        claimed = Source() if number is None else sources[number]
        declared = [] if number is None else [types.get(x) for x in nodes[number].output]
        results = tuple(Value(x) for x in declared if x) if all(declared) else ()
        frame = Frame.claimed(str(file), entry.line, code=read.lines[entry.line - 1])
        found = tuple(x for x in (claimed, Source((frame,), claimed.scopes)) if x.stack)
        ops.append(Op(name_of(entry), (), results, handles=(len(ops),), sources=found))
        return [Mark(HANDLE_FILE, len(ops) - 1, len(ops) - 1)]

    module = MlirModule(read.with_locations(marks_for))
    names = {Value(types[x.name] or TensorType((), torch.float32)): x.name for x in graph.input}
    inputs = tuple(names)
    table = Graph(inputs, tuple(ops), (), names, frozenset(inputs[len(inputs) - len(weights) :]))
    outputs = tuple(x.name for x in graph.output)
    facts = OpenedFile(str(file), "\n".join(read.lines), (), {}, outputs, weights, reference)
    return OpenedStage.of([module], table, facts)


def _model_of(onnx: Any, given: Any) -> tuple[Any, Path]:
    model = onnx.ModelProto()
    if isinstance(given, onnx.ModelProto):
        model.CopyFrom(given)
        return model, Path("onnx")
    if not isinstance(given, str | os.PathLike):
        raise ExplorerError(
            f"open_onnx takes a path or a ModelProto, not a {type(given).__name__}."
        )
    path = Path(given).expanduser()
    try:
        if (kind := kind_of_file(path)) not in (None, "an ONNX model"):
            raise ExplorerError(f"{path.name} is {kind}, not an ONNX model.")
        with contextlib.suppress(require("google.protobuf.message").DecodeError):
            model.ParseFromString(path.read_bytes())
            if model.graph.output and model.opset_import:
                return model, path
    except OSError as error:
        raise ExplorerError(f"{os.fspath(given)!r} cannot be read: {error.strerror}.") from None
    problem = "is truncated or damaged. Copy or export it again" if kind else "is not an ONNX model"
    raise ExplorerError(f"{path.name} {problem}.")


def _weights_as_inputs(onnx: Any, model: Any, folder: Path) -> tuple[torch.Tensor, ...]:
    """So that the MLIR stays small. The rest of any external data is read into the model."""
    graph, weights = model.graph, []
    initializers, initialized = list(graph.initializer), {x.name for x in graph.initializer}
    inputs = [x for x in graph.input if x.name not in initialized]
    constants = []
    for each in initializers:
        dtype = _dtype_of(onnx, each.data_type)
        is_small = torch.Size(each.dims).numel() <= _LARGEST_CONSTANT
        if dtype is None or dtype == torch.int64 or is_small:
            constants.append(each)
            continue
        data = onnx.numpy_helper.to_array(each, str(folder)).tobytes()
        weights.append(torch.frombuffer(bytearray(data), dtype=dtype).view(*each.dims))
        inputs.append(onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims))
    for field, kept in (("input", inputs), ("initializer", constants)):
        graph.ClearField(field)
        getattr(graph, field).extend(kept)
    model.ir_version = max(model.ir_version, 4)  # before which each constant had to be an input
    onnx.load_external_data_for_model(model, str(folder))
    return tuple(weights)


def _without_notes(model: Any) -> bytes:
    """Serializes the model less its exporter's notes, whose stack traces name local folders."""
    queue = [bare := copy.deepcopy(model)]
    for message in queue:
        for field, value in message.ListFields():
            if field.name in ("doc_string", "metadata_props"):
                message.ClearField(field.name)
            elif field.message_type:
                queue += [value] if hasattr(value, "ListFields") else value
    return bare.SerializeToString()


def _normalized(onnx: Any, model: Any) -> Any:
    """With no functions, in an opset that IREE knows, and with a type for each value."""
    if model.functions:
        model = require("onnx.inliner").inline_local_functions(model)
    if any(x.domain in ("", "ai.onnx") and x.version < _OLDEST_OPSET for x in model.opset_import):
        with contextlib.suppress(RuntimeError):  # most ops compile as they are
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def _nodes_in(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        yield from (x for each in node.attribute if each.HasField("g") for x in _nodes_in(each.g))


def _imported(model: Any, nodes: list[Any]) -> str:
    from iree.compiler.extras import onnx_importer

    model.graph.name = "main"
    for number, node in enumerate(nodes):
        node.name = f"{_NODE}{number}"
    info = onnx_importer.ModelInfo(model)
    module = info.create_module(bindings().Context()).operation
    onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
    return module.get_asm(enable_debug_info=True)


def _source_of(node: Any) -> Source:
    """PyTorch's exporter notes a node's modules and lines. Other names are paths with slashes."""
    notes = {x.key.removeprefix("pkg.torch.onnx."): x.value for x in node.metadata_props}
    stack = tuple(user_frames(notes.get("stack_trace", "")))
    with contextlib.suppress(KeyError, ValueError, SyntaxError, TypeError):
        paths, kinds = (ast.literal_eval(notes[x])[:-1] for x in ("name_scopes", "class_hierarchy"))
        pairs = zip(paths, kinds, strict=True)
        return Source(
            stack, tuple(Scope(str(x), str(kind).rpartition(".")[2]) for x, kind in pairs)
        )
    return Source(stack, scopes_named(node.name.split("/")[:-1]))


def _type_of(onnx: Any, type: Any) -> TensorType | None:
    def size(dim: Any) -> Any:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        is_named = dim.dim_param and not dim.dim_param.startswith(("unk__", "?"))
        return sympy.Symbol(dim.dim_param) if is_named else "?"

    tensor = type.tensor_type
    dtype = _dtype_of(onnx, tensor.elem_type) if tensor.HasField("shape") else None
    return TensorType(tuple(map(size, tensor.shape.dim)), dtype) if dtype else None


def _dtype_of(onnx: Any, code: int) -> torch.dtype | None:
    name = onnx.TensorProto.DataType.Name(code).lower()
    dtype = (
        vars(torch).get(name) if "4" not in name.removesuffix("64") and "int2" not in name else None
    )
    return dtype if isinstance(dtype, torch.dtype) else None
