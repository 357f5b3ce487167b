"""One node as a model of its own, for ONNX's shape inference and its reference evaluator."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import onnx
import torch
from onnx import helper
from onnx.reference import ReferenceEvaluator

from explorer.errors import ExplorerError, first_line
from explorer.graph import is_symbolic
from explorer.recording.geometry import plain_number
from explorer.recording.onnx import tensors, values
from explorer.recording.onnx.nodes import OnnxNode, without_notes


class ResultType(NamedTuple):
    shape: Sequence[Any] | None  # with None for a size, or for a rank, that only a call can tell
    dtype: torch.dtype


def type_proto(value: Any) -> Any:
    """Returns a value's `TypeProto`, in which a dynamic size is named by its expression."""
    if value is None:
        return onnx.TypeProto()
    if isinstance(value, list):
        return helper.make_sequence_type_proto(type_proto(value[0] if value else None))
    shape = [x if isinstance(x := plain_number(size), int) else str(x) for size in value.shape]
    return helper.make_tensor_type_proto(tensors.code_of(value.dtype), shape)


def is_embedded(value: Any) -> bool:
    """Returns whether a value becomes an initializer, so that shape inference can read it."""
    return isinstance(value, values.Constant) and value.size <= values.SMALL and not value.is_weight


def model_of(node: OnnxNode, given: Mapping[str, Any], functions: Iterable[Any] = ()) -> Any:
    """Returns a model of just this node. `given` has a value for each name that it reads."""
    if any(x is None or isinstance(x, list) for x in given.values()):
        raise ExplorerError(
            f"{node.op} is not supported for a sequence or an optional whose contents are known "
            "only at run time."
        )
    embedded = {name: x for name, x in given.items() if is_embedded(x)}
    graph = helper.make_graph(
        [node.proto],
        node.op,
        [helper.make_value_info(k, type_proto(x)) for k, x in given.items() if k not in embedded],
        [onnx.ValueInfoProto(name=name) for name in node.outputs if name],
        [onnx.numpy_helper.from_array(tensors.to_numpy(x.tensor), k) for k, x in embedded.items()],
    )
    imports = [helper.make_opsetid(*each) for each in node.opsets.items()]
    return without_notes(helper.make_model(graph, opset_imports=imports, functions=list(functions)))


def result_types(node: OnnxNode, model: Any, given: Mapping[str, Any]) -> list[ResultType]:
    try:
        outputs = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.output
    except onnx.shape_inference.InferenceError as error:
        raise ValueError(first_line(error)) from None
    dynamic = {str(size): size for x in given.values() for size in map(plain_number, x.shape)}
    types = []
    for each in outputs:
        if (kind := each.type.WhichOneof("value")) != "tensor_type":
            what = f"a {kind.removesuffix('_type')}" if kind else "a result of unknown type"
            raise ExplorerError(f"{node.op} is not supported where it gives {what} at run time.")
        types.append(declared_type(each.type, dynamic))
    if types[0].shape is None and (rank := _rank(node, *map(given.get, node.inputs))) is not None:
        return [ResultType([None] * rank, types[0].dtype)]
    if any(x.shape is None for x in types) and not node.bodies and node.op != "Squeeze":
        ranks = _with_sample_integers(model, given)
        types = [x if x.shape is not None else y or x for x, y in zip(types, ranks, strict=True)]
    return types


def _with_sample_integers(model: Any, given: Mapping[str, Any]) -> list[ResultType | None]:
    """Infers types with samples for unknown integer inputs, since any length tells the rank."""
    sample = onnx.ModelProto()
    sample.CopyFrom(model)
    for name in (x.name for x in model.graph.input):
        shape, dtype = tuple(map(plain_number, given[name].shape)), given[name].dtype
        is_small = all(type(n) is int for n in shape) and math.prod(shape) <= values.SMALL
        if is_small and dtype in (torch.int32, torch.int64):
            ones = numpy.ones(shape, helper.tensor_dtype_to_np_dtype(tensors.code_of(dtype)))
            sample.graph.initializer.append(onnx.numpy_helper.from_array(ones, name))
    outputs = (x.type for x in onnx.shape_inference.infer_shapes(sample).graph.output)
    return [
        ResultType([None] * len(x.tensor_type.shape.dim), tensors.dtype_of(x.tensor_type.elem_type))
        if x.tensor_type.HasField("shape")
        else None
        for x in outputs
    ]


def _rank(node: OnnxNode, x: Any = None, axes: Any = None, *_: Any) -> int | None:
    """Returns the result's rank from the number of axes, whose values ONNX would need to know."""
    is_reduction = node.op.startswith("Reduce")
    if not (is_reduction or node.op in ("Squeeze", "Unsqueeze")) or axes is None:
        return None
    if is_reduction and node.attributes.get("keepdims", 1):
        return len(x.shape)
    count = math.prod(axes.shape)
    return (
        len(x.shape) + (count if node.op == "Unsqueeze" else -count) if type(count) is int else None
    )


def with_known_sizes(node: OnnxNode, found: ResultType, x: Any, parts: Sequence[Any]) -> ResultType:
    """Fills in what is known of a shape that is concatenated from `parts`, of which only some
    depend on the data. `x` is the node's first input."""
    sizes: list[Any] = []
    for part in parts:
        is_known = isinstance(part, values.Constant | values.Symbolic)
        sizes += part.elements if is_known else [None] * part.shape[0]
    old = [*[1] * len(sizes), *map(plain_number, x.shape)][-len(sizes) :]
    if node.op == "Expand":
        sizes = [a if a != 1 else b for a, b in zip(old, sizes, strict=True)]
    shape = list(found.shape or sizes)
    for axis, size in enumerate(sizes, len(shape) - len(sizes)):
        if size not in (None, -1, 0):
            shape[axis] = size if is_symbolic(size) and size.free_symbols else int(size)
    return ResultType(shape, found.dtype)


def declared_type(proto: Any, dynamic: Mapping[str, Any]) -> ResultType:
    tensor = proto.tensor_type
    shape = [
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else dynamic.get(x.dim_param)
        for x in tensor.shape.dim
    ]
    return ResultType(
        shape if tensor.HasField("shape") else None, tensors.dtype_of(tensor.elem_type)
    )


def evaluator_for(node: OnnxNode, model: Any) -> ReferenceEvaluator:
    try:
        return ReferenceEvaluator(model)
    except (NotImplementedError, RuntimeError) as error:
        raise ExplorerError(
            f"The ONNX op {node.op} is not supported: explorer has no converter for it, and ONNX's "
            f"evaluator cannot run it ({first_line(error)[:80]}). Export the model with standard "
            "ops, and without a runtime's own optimizations."
        ) from None


def evaluate(evaluator: ReferenceEvaluator, inputs: Mapping[str, torch.Tensor]) -> list[Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy's, of overflows and NaNs
        results = evaluator.run(None, {name: tensors.to_numpy(x) for name, x in inputs.items()})
    return list(map(tensors.from_numpy, results))
