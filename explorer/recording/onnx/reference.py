"""What `verify` compares an ONNX model with: ONNX Runtime, computing the nodes as they are."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from explorer.errors import ExplorerError, first_line
from explorer.recording.host import as_nested
from explorer.recording.onnx import require, tensors, values
from explorer.recording.tracing import arguments
from explorer.recording.tracing.tracer import real_values

# For each product of integers, the positions of its operands, each with that of its zero point.
_INTEGER_PRODUCTS = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), ((0, 2), (1, 3))),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv"), ((0, 2), (3, 5))),
}


class OnnxReference:
    def __init__(self, model: Any, weights: Mapping[str, torch.Tensor]) -> None:
        """Those of the `weights` that are large become further inputs of the `model`, so that
        they are not held once more, and so that it stays under protobuf's limit of 2 GB."""
        graph, self._weights = model.graph, dict[str, torch.Tensor]()
        for each in graph.initializer:
            weight = weights.get(each.name)
            is_large = weight is not None and weight.numel() > values.SMALL
            if (
                is_large
                and tensors.has_dtype(each.data_type)
                and each.data_type < TensorProto.BFLOAT16
            ):
                self._weights[each.name] = weights[each.name]
                if each.name not in (x.name for x in graph.input):
                    graph.input.append(
                        helper.make_tensor_value_info(each.name, each.data_type, each.dims)
                    )
        for position in reversed(range(len(graph.initializer))):
            if graph.initializer[position].name in self._weights:
                del graph.initializer[position]
        self._model = model.SerializeToString()

    def __call__(self, inputs: Mapping[str, Any]) -> tuple[str, list[Any]]:
        return run(self._model, {**inputs, **self._weights})


def run(serialized: bytes, inputs: Mapping[str, Any]) -> tuple[str, list[Any]]:
    """Returns what computed the outputs, and those. ONNX's own evaluator stands in where ONNX
    Runtime cannot load the model, as with a newer opset or a type that it has no kernel for."""
    runtime, model = require("onnxruntime"), onnx.load_from_string(serialized)
    arrays = {name: _as_numpy(x) for name, x in inputs.items()}
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        unsigned = _with_unsigned_products(model).SerializeToString()
        session = runtime.InferenceSession(unsigned, options, ["CPUExecutionProvider"])
        return "ONNX Runtime", as_nested(session.run(None, arrays), tensors.from_numpy)
    except Exception as error:  # its errors share no class
        with contextlib.suppress(Exception):
            results = ReferenceEvaluator(onnx.load_from_string(serialized)).run(None, arrays)
            return "ONNX's evaluator", as_nested(results, tensors.from_numpy)
        raise ExplorerError(f"ONNX Runtime cannot run this model: {first_line(error)}") from None


def _as_numpy(given: Any) -> Any:
    if isinstance(given, list | tuple):
        return list(map(_as_numpy, given))
    return None if given is None else tensors.to_numpy(real_values(arguments.as_tensor(given)))


def _with_unsigned_products(model: Any) -> Any:
    """Without VNNI, ONNX Runtime adds products of uint8 and int8 in 16 bits, which saturate. It
    is exact for two uint8 operands, so int8 ones and their zero points are moved up by 128."""
    if any(
        node.op_type in _INTEGER_PRODUCTS for graph in _graphs(model.graph) for node in graph.node
    ):
        typed = _graphs(onnx.shape_inference.infer_shapes(model).graph)
        signed = {name for graph in typed for name in _signed_values(graph)}
        for graph in _graphs(model.graph)[::-1]:
            nodes = [x for node in graph.node for x in _unsigned(node, signed)]
            graph.CopyFrom(_with_nodes(graph, nodes))
    return model


def _with_nodes(graph: Any, nodes: list[Any]) -> Any:
    copy = onnx.GraphProto()
    copy.CopyFrom(graph)
    copy.ClearField("node")
    copy.node.extend(nodes)
    return copy


def _graphs(graph: Any) -> list[Any]:
    inner = (x.g for node in graph.node for x in node.attribute if x.HasField("g"))
    return [graph, *(x for each in inner for x in _graphs(each))]


def _signed_values(graph: Any) -> set[str]:
    typed = (*graph.input, *graph.value_info, *graph.output)
    codes = {x.name: x.type.tensor_type.elem_type for x in typed}
    codes |= {x.name: x.data_type for x in graph.initializer}
    return {name for name, code in codes.items() if code == TensorProto.INT8}


def _unsigned(node: Any, signed: set[str]) -> list[Any]:
    """Returns the nodes that take this one's place."""
    before, after = list[Any](), list[Any]()
    prefix = f"{node.output[0]}/unsigned" if node.output else ""

    def shifted(name: str, to: str, amount: int, nodes: list[Any]) -> str:
        code = TensorProto.UINT8 if amount > 0 else TensorProto.INT8
        step = helper.make_tensor("", TensorProto.INT32, [], [amount])
        nodes.append(helper.make_node("Constant", [], [f"{to}/step"], value=step))
        if name:  # otherwise it is a zero point that was left out
            nodes.append(helper.make_node("Cast", [name], [f"{to}/wide"], to=TensorProto.INT32))
            nodes.append(helper.make_node("Add", [f"{to}/wide", f"{to}/step"], [f"{to}/sum"]))
        nodes.append(helper.make_node("Cast", [nodes[-1].output[0]], [to], to=code))
        return to

    for pair in _INTEGER_PRODUCTS.get(node.op_type, ()):
        if node.input[pair[0]] in signed:
            node.input.extend([""] * (pair[1] + 1 - len(node.input)))
            for n in pair:
                node.input[n] = shifted(node.input[n], f"{prefix}{n}", 128, before)
    if node.op_type in ("QLinearMatMul", "QLinearConv") and node.input[7] in signed:
        node.input[7] = shifted(node.input[7], f"{prefix}7", 128, before)
        shifted(prefix, node.output[0], -128, after)
        node.output[0] = prefix
    return [*before, node, *after]
