"""Records a node that cannot be compiled as one op for the host. It is not run meanwhile: ONNX
infers its types, and each size that depends on the data gets a symbol."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from explorer.errors import ExplorerError
from explorer.graph import Kind, TensorType
from explorer.recording import torch_private
from explorer.recording.geometry import Geometry
from explorer.recording.onnx import evaluator, sizes, values
from explorer.recording.onnx.evaluator import ResultType
from explorer.recording.onnx.host_node import HostNode
from explorer.recording.onnx.nodes import Body, OnnxNode
from explorer.recording.tracing.call import active_tracer
from explorer.recording.tracing.tracer import Tracer

_EXAMPLE_SIZE = 50  # one for all, since such sizes often turn out to be equal
_SHAPE_INPUTS = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0}


class NeedsHost(Exception):
    def __init__(
        self, reason: str, types: Sequence[ResultType] | None = None, uses_evaluator: bool = False
    ) -> None:
        """ONNX infers the `types` of the results if they are not given."""
        self.reason, self.types, self.uses_evaluator = reason, types, uses_evaluator


class Fallbacks:
    def __init__(self) -> None:
        # Two NonZeros of one mask must get one size, or nothing could combine their results.
        self._earlier: dict[Any, tuple[Any, list[Any]]] = {}

    def record(
        self, body: Body, node: OnnxNode, found: Mapping[str, Any], need: NeedsHost, functions: Any
    ) -> list[Any]:
        """Records the node as a host op. `found` has the values so far, by name."""
        tracer, given = active_tracer(), {name: found[name] for name in node.reads}
        assert tracer
        attributes = (x.SerializeToString() for x in node.proto.attribute)
        inputs = (_identity(given.get(name)) for name in node.inputs)
        key = node.op, *attributes, *map(bool, node.outputs), *inputs
        is_shared = not (node.bodies or node.is_random or tracer.open_regions)
        if is_shared and key in self._earlier:
            return self._earlier[key][1]
        with torch_private.plain_eager():
            model = evaluator.model_of(node, given, functions)
        if need.uses_evaluator:
            evaluator.evaluator_for(node, model)  # which refuses an op that it lacks
        count, names = len(tracer.examples), filter(None, node.outputs)
        pairs = zip(names, _types(body, node, found, model, need), strict=True)
        geometries = [Geometry.contiguous(_with_symbols(tracer, body, node, *x)) for x in pairs]
        kind = Kind.DATA_DEPENDENT if len(tracer.examples) > count else Kind.PURE
        if kind is Kind.DATA_DEPENDENT and tracer.open_regions:
            raise NeedsHost(need.reason)
        runner = "ONNX's evaluator" if need.uses_evaluator else "eager PyTorch"
        target = HostNode(f"onnx.{node.op}", model.SerializeToString(), need.reason, runner)
        operands = [values.as_tensor(given[x.name]) for x in model.graph.input]
        with tracer.recording(), torch_private.without_dispatch_modes():
            recorded = tracer.node(target, tuple(map(tracer.own, operands)), {}, kind)
            tensors = iter(tracer.finish(recorded, geometries, geometries))
        results = [next(tensors) if name else None for name in node.outputs]
        if is_shared:
            self._earlier[key] = given, results  # `given` keeps the ids in the key alive
        return results


def _identity(value: Any) -> Any:
    if isinstance(value, values.Symbolic) or evaluator.is_embedded(value):
        return str(value.elements), value.shape, value.dtype
    return id(value)


def _types(
    body: Body, node: OnnxNode, found: Mapping[str, Any], model: Any, need: NeedsHost
) -> list[ResultType]:
    if need.types:
        return [x for x, name in zip(need.types, node.outputs, strict=False) if name]
    types = evaluator.result_types(node, model, {name: found[name] for name in node.reads})
    maker = node.op in _SHAPE_INPUTS and body.producers.get(node.inputs[_SHAPE_INPUTS[node.op]])
    if maker and maker.op == "Concat":
        parts = [found[name] for name in maker.inputs]
        if all(isinstance(x.shape[0], int) for x in parts):
            return [evaluator.with_known_sizes(node, types[0], found[node.inputs[0]], parts)]
    return types


def _with_symbols(
    tracer: Tracer, body: Body, node: OnnxNode, name: str, found: ResultType
) -> TensorType:
    """Files often declare sizes that are no longer true, so those serve only as examples."""
    declared = body.declared.get(name)
    is_declared = declared is not None and declared.tensor_type.elem_type
    hints = evaluator.declared_type(declared, {}).shape if is_declared else None
    if found.shape is None and hints is None:
        raise ExplorerError(
            f"{node.op} is not supported here, because the rank of its result depends on the "
            f"data. If it does not, declare the shape of {name!r} in the file."
        )
    shape: list[Any] = [None] * len(hints or ()) if found.shape is None else list(found.shape)
    examples = sizes.EXAMPLES.get()
    for axis in [n for n, size in enumerate(shape) if size is None]:
        hint = hints[axis] if hints and len(hints) == len(shape) else None
        key = (*(x.line for x in tracer.locate().stack), name, axis)
        shape[axis] = examples.sizes.get(key, max(hint or _EXAMPLE_SIZE, 2))
        if key not in examples.fixed:
            shape[axis] = tracer.new_size(shape[axis])
            examples.keys[shape[axis]] = key
            examples.may_be_one |= {shape[axis]} if node.op.startswith("Reduce") else set()
    return TensorType(tuple(shape), found.dtype)
