"""Records a whole ONNX model, on inputs of the types that it declares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from explorer import recursion
from explorer.errors import ExplorerError
from explorer.graph import Kind, Value
from explorer.graph.names import closest, few, unique
from explorer.recording.geometry import plain_number
from explorer.recording.host import as_nested
from explorer.recording.onnx import file, ops, sizes, tensors, values  # noqa: F401 (ops registers)
from explorer.recording.onnx.interpreter import Initializers, OnnxInterpreter
from explorer.recording.onnx.nodes import Body, Reader
from explorer.recording.onnx.reference import OnnxReference
from explorer.recording.tracing import arguments
from explorer.recording.tracing.arguments import Dynamic
from explorer.recording.tracing.call import active_tracer
from explorer.recording.tracing.trace import ModelFile, Recording, record

_MAX_ATTEMPTS = 100


@recursion.with_headroom
def record_onnx(given: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Recording:
    """Records a file or a `ModelProto`. With no inputs, each size left open is dynamic."""
    model, name = file.read(given)
    reader, examples, initializers = Reader(name), sizes.Examples(), Initializers()
    body, functions = reader.model(model)
    own = _in_order(body, args, kwargs) if args or kwargs else None
    examples.are_given = own is not None

    def run(**inputs: Any) -> Any:
        interpreter = OnnxInterpreter(functions, active_tracer(), initializers)
        _note_symbols(body, inputs, examples, is_declared=own is None)
        outputs = as_nested(interpreter.run(body, list(inputs.values())), values.as_tensor)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    token = sizes.EXAMPLES.set(examples)
    try:
        for _ in range(_MAX_ATTEMPTS):
            inputs = own or {x: _example(body, x, examples) for x in body.inputs}
            try:
                recording = record(run, (), inputs)
                break
            except sizes.NeedsOtherExamples as need:
                if own and any(examples.keys[x][0] is _GIVEN for x in need.examples):  # type: ignore[index]
                    raise _unfit(name) from None
                examples.learn(need)
        else:
            raise _unfit(name)
    finally:
        sizes.EXAMPLES.reset(token)
    recording.signature.positional = tuple(body.inputs)
    is_random = any(op.kind is Kind.RANDOM for op in recording.graph.ops)
    loaded = {
        name: x
        for (_, name), (proto, x) in initializers.loaded.items()
        if body.initializers.get(name) is proto
    }
    reference = None if is_random else OnnxReference(model, loaded)
    conditions = tuple(x for x in recording.graph.conditions if examples.is_needed(x.holds))
    graph = replace(
        recording.graph, names=_names(recording, initializers.names), conditions=conditions
    )
    lines = (reader.declarations.get(graph.names[x], 0) for x in graph.inputs)
    declarations = {position: line for position, line in enumerate(lines) if line}
    text, outputs = tuple(reader.lines), tuple(body.outputs)
    facts = ModelFile(name, text, reader.nodes, declarations, outputs, reference)
    return replace(recording, graph=graph, origin=None, file=facts)


_GIVEN = object()


def _unfit(name: str) -> ExplorerError:
    return ExplorerError(
        f"No dynamic sizes were found that suit every node of {name}. Give it inputs of the sizes "
        "that you need, as in explorer.open_onnx(path, x), and leave out explorer.dynamic."
    )


def _in_order(body: Body, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    given = arguments.named(body.inputs, args, kwargs)
    for name in given.keys() - set(body.inputs):
        raise ExplorerError(f"The model has no input {name!r}. {closest(name, body.inputs)}")
    if missing := [x for x in body.inputs if x not in given]:
        raise ExplorerError(
            f"The model also takes {few(missing)}. Give all of its inputs, or none."
        )

    def checked(name: str, x: Any) -> Any:
        if not body.declared[name].HasField("tensor_type"):
            return x
        dtype = tensors.dtype_of(body.declared[name].tensor_type.elem_type)
        if not arguments.is_array(x):
            return torch.tensor(x, dtype=dtype)
        if (own := arguments.as_tensor(x).dtype) != dtype:
            raise ExplorerError(f"The input {name} takes {dtype}, and was given {own}.")
        return x if isinstance(x, Dynamic) else arguments.as_tensor(x).detach().contiguous()

    return {name: checked(name, given[name]) for name in body.inputs}


def _open_sizes(body: Body, name: str) -> dict[int, Any]:
    """Returns a key for each axis that the file leaves open: its name, if it has a real one."""
    dims = enumerate(body.declared[name].tensor_type.shape.dim)
    return {
        axis: (name, axis) if (x.dim_param or "?").startswith(("unk__", "?")) else x.dim_param
        for axis, x in dims
        if not x.HasField("dim_value") or x.dim_value < 0
    }


def _example(body: Body, name: str, examples: sizes.Examples) -> Any:
    """Returns a tensor with no memory. No op is computed while an ONNX model is recorded."""
    declared = body.declared[name]
    if (kind := declared.WhichOneof("value")) != "tensor_type" or not declared.tensor_type.HasField(
        "shape"
    ):
        what = "a tensor of unknown rank" if kind == "tensor_type" else f"of the type {kind}"
        raise ExplorerError(
            f"The model's input {name} is {what.removesuffix('_type')}, so it cannot be recorded "
            "without example inputs. Pass them, as in explorer.open_onnx(path, x)."
        )
    shape, keys = [x.dim_value for x in declared.tensor_type.shape.dim], _open_sizes(body, name)
    for axis, key in keys.items():
        # Unnamed sizes on one axis are most often equal. Others must differ, or the recording
        # could rely on it. Multiples of 32 suit models that halve an image and double it again.
        rank = axis if isinstance(key, tuple) else len(examples.sizes)
        usual = 3 + 2 * rank if axis == 0 else 32 * (5 + 2 * rank)
        shape[axis] = examples.sizes.setdefault(key, usual)
    tensor = torch.empty(
        shape, dtype=tensors.dtype_of(declared.tensor_type.elem_type), device="meta"
    )
    free = {axis: key for axis, key in keys.items() if key not in examples.fixed}
    names = {axis: key for axis, key in free.items() if isinstance(key, str)}
    return Dynamic(tensor, tuple(free), None, names) if free else tensor


def _note_symbols(
    body: Body, inputs: Mapping[str, Any], examples: sizes.Examples, is_declared: bool
) -> None:
    if not is_declared:
        tracer = active_tracer()
        examples.keys |= dict.fromkeys(tracer.examples if tracer else (), (_GIVEN,))
        return
    for name, x in inputs.items():
        for axis, key in _open_sizes(body, name).items():
            if key not in examples.fixed:
                examples.keys[symbol := plain_number(x.shape[axis])] = key
                examples.may_be_one |= {symbol} if isinstance(key, str) else set()


def _names(recording: Recording, weights: Mapping[int, Any]) -> dict[Value, str]:
    """Inputs and weights have the file's names. Small constants, such as axes, have none."""
    assert recording.origin
    names = dict(zip(recording.signature.paths, recording.graph.inputs, strict=False))
    for value in recording.state:
        own, _ = weights.get(id(recording.origin.tensors.get(value)), ("constant", None))
        names[unique(own, names)] = value
    return {value: name for name, value in names.items()}
