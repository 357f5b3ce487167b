"""Runs an ONNX graph node by node: under a tracer to record it, and without one on the host.

A node is taken by the first of these that can: folding, if its inputs are known; a pattern that
ends in it; its converter; the function body by which ONNX defines it; the host.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx
import torch

from explorer.errors import ExplorerError, InvalidValueError, OutOfRangeError, first_line
from explorer.graph import Scope, Source
from explorer.graph.names import join_path, unique
from explorer.recording import torch_private
from explorer.recording.geometry import Geometry
from explorer.recording.host import as_nested
from explorer.recording.onnx import evaluator, tensors, values
from explorer.recording.onnx.control_flow import CONTROL_FLOW
from explorer.recording.onnx.fallbacks import Fallbacks, NeedsHost
from explorer.recording.onnx.nodes import Body, OnnxNode, Reader, function_key
from explorer.recording.onnx.ops.registry import CONVERTERS, convert
from explorer.recording.onnx.patterns import Matcher
from explorer.recording.onnx.values import Constant, RunTimeValue, Symbolic
from explorer.recording.ops.tensor import LazyTensor
from explorer.recording.tracing import refusals
from explorer.recording.tracing.tracer import NoValues, Tracer

Functions = Mapping[tuple[str, ...], tuple[Any, Body]]
_FEW = 8  # elements. A tensor of more floats is a weight; one of fewer may be a Resize's scales.
_GROWING = ("ConstantOfShape", "Expand", "EyeLike", "OneHot", "Pad", "Range", "Tile")
_TAKE_ANY_TYPE = ("Cast", "DequantizeLinear", "Identity", "Optional", "Sequence", "Shape", "Size")
_MAX_CALL_DEPTH = 64


class Initializers:
    """The tensors that have been read from a file. Each attempt to record it shares them."""

    def __init__(self) -> None:
        self.loaded: dict[tuple[int, str], tuple[Any, torch.Tensor]] = {}  # with their protos
        self.names: dict[int, tuple[str, torch.Tensor]] = {}  # of the weights, by their ids


class OnnxInterpreter:
    def __init__(
        self,
        functions: Functions,
        tracer: Tracer | None = None,
        initializers: Initializers | None = None,
    ) -> None:
        self._functions, self._tracer = functions, tracer
        self._eager = OnnxInterpreter(functions) if tracer else self
        self._initializers = initializers or Initializers()
        self._source, self._depth, self._definitions = Source(), 0, 0
        self._calls: dict[str, None] = {}  # the paths of the calls of local functions
        self._fallbacks = Fallbacks()
        self._evaluators: dict[OnnxNode, Any] = {}

    def run(
        self,
        body: Body,
        inputs: Sequence[Any],
        outer: Mapping[str, Any] | None = None,
        caller: Source | None = None,
    ) -> list[Any]:
        """Returns a graph's outputs. A subgraph sees `outer`, and a function has a `caller`."""
        given = [*map(self._held, inputs), *[None] * len(body.inputs)]
        own = dict(zip(body.inputs, given, strict=False))
        found = collections.ChainMap(own, outer or {})  # type: ignore[arg-type]
        for node in body.schedule:
            with self._at(node, caller):
                for name in node.reads:
                    self._load(body, name, found, node)
                results = self._node(body, node, found, caller)
                if any(node.outputs[len(results) :]):
                    raise ValueError(f"it has {len(node.outputs)} outputs, not {len(results)}")
                own.update(zip(node.outputs, map(self._held, results), strict=False))
                if node.op == "Constant":
                    own[name] = self._initializer(name := node.outputs[0], own[name].tensor)
        return [self._load(body, name, found) for name in body.outputs]

    @contextlib.contextmanager
    def _at(self, node: OnnxNode, caller: Source | None) -> Iterator[None]:
        """Makes the node the source of the ops that are recorded, and of any error."""
        outer = self._source
        if self._tracer and node.frame:
            self._source = source = node.source
            if caller:
                self._source = replace(caller, stack=(*caller.stack, *source.stack))
            elif not source.scopes:
                self._source = replace(source, scopes=outer.scopes)
        try:
            with self._located(self._source):
                try:
                    yield
                except (ExplorerError, NeedsHost, RunTimeValue, MemoryError):
                    raise
                except Exception as error:  # PyTorch and NumPy raise errors of many classes
                    kind = OutOfRangeError if isinstance(error, IndexError) else InvalidValueError
                    problem = first_line(error).removesuffix(".")
                    raise kind(
                        f"The ONNX node {node.op} cannot take its inputs: {problem}."
                    ) from error
        finally:
            self._source = outer

    @contextlib.contextmanager
    def _located(self, source: Source) -> Iterator[None]:
        recorded = self._tracer.provenance.at(source) if self._tracer else contextlib.nullcontext()
        with recorded, refusals.explained(source):
            yield

    def _load(self, body: Body, name: str, found: Any, user: OnnxNode | None = None) -> Any:
        if name in body.initializers and name not in found.maps[0]:
            proto = body.initializers[name]
            # DequantizeLinear reads 4-bit weights as their values, so a wider type can hold them.
            widen = user is not None and user.op == "DequantizeLinear"
            if (key := (id(proto), name)) not in (loaded := self._initializers.loaded):
                with torch_private.plain_eager():
                    loaded[key] = proto, tensors.from_proto(proto, widen)
            found[name] = self._initializer(name, loaded[key][1])
        if name not in found:
            raise ExplorerError(f"The ONNX graph is damaged: nothing computes the value {name!r}.")
        return found[name]

    def _initializer(self, name: str, tensor: torch.Tensor) -> Constant:
        constant = Constant(tensor)
        is_data = constant.dtype not in (torch.int64, torch.int32, torch.bool)
        constant.is_weight = constant.size > (_FEW if is_data else values.SMALL)
        if constant.is_weight or (is_data and constant.size > 1):
            self._initializers.names[id(tensor)] = name, tensor
        return constant

    def _held(self, result: Any) -> Any:
        """Wraps a real tensor, and makes a recorded one contiguous, as all of ONNX's are."""
        if isinstance(result, list):
            return list(map(self._held, result))
        if type(result) is not LazyTensor:
            is_weight = id(result) in self._initializers.names
            return Constant(result, is_weight) if isinstance(result, torch.Tensor) else result
        assert self._tracer
        with self._tracer.recording(), torch_private.without_dispatch_modes():
            value = self._tracer.value(result)
            is_packed = Geometry.of(result) == Geometry.contiguous(value.type)
            return result if is_packed else self._tracer.wrap(value)

    def _node(self, body: Body, node: OnnxNode, found: Any, caller: Source | None) -> list[Any]:
        inputs = [found[name] if name else None for name in node.inputs]
        if function_key(node.proto) in self._functions:
            return self._call_function(node, inputs)
        try:
            if node.op in CONTROL_FLOW:

                def run(name: str, *given: Any) -> list[Any]:
                    return self.run(node.bodies[name], given, found, caller)

                return CONTROL_FLOW[node.op](self._tracer, node, run, *inputs)
            if self._tracer and (folded := self._folded(node, inputs)) is not None:
                return folded
            if self._tracer and (record := (matcher := Matcher(body, found)).match(node)):
                absorbed = (
                    x.frame for x in dict.fromkeys(matcher.nodes) if x.frame and x is not node
                )
                with self._located(replace(self._source, stack=(*absorbed, *self._source.stack))):
                    return [self._held(record())]
            return self._convert(node, inputs, found)
        except NeedsHost as need:
            if self._definitions:  # the op that is being defined goes to the host as a whole
                raise
            functions = [x for x, _ in self._functions.values()] if node.bodies else []
            return self._fallbacks.record(body, node, found, need, functions)

    def _folded(self, node: OnnxNode, inputs: Sequence[Any]) -> list[Any] | None:
        if node.op == "CastLike":  # which reads only the type of its second input
            inputs = [inputs[0], values.known([], [0], inputs[1].dtype)]
        given = [x for x in inputs if x is not None]
        is_small = (isinstance(x, Symbolic) or evaluator.is_embedded(x) for x in given)
        if not all(is_small) or node.is_random or node.bodies:
            return None

        def eagerly(inputs: Sequence[Any]) -> list[Any]:
            with torch_private.plain_eager():
                results = self._eager._convert(
                    node, inputs, dict(zip(node.inputs, inputs, strict=True))
                )
                return self._eager._held(results)

        if not any(isinstance(x, Symbolic) for x in given):
            results = eagerly(inputs)
            return None if node.op in _GROWING and results[0].size > values.SMALL else results
        if node.op not in values.MOVES:
            to = node.attributes.get("to")
            to = given[-1].dtype if node.op == "CastLike" else to and tensors.dtype_of(to)
            result = values.arithmetic(node.op, given, to)
            return result and [result]  # type: ignore[return-value]
        count = len(inputs) if node.op == "Concat" else 1
        if any(isinstance(x, Symbolic) for x in inputs[count:]):
            return None
        return values.moved(inputs[:count], lambda data: eagerly([*data, *inputs[count:]]))

    def _convert(
        self, node: OnnxNode, inputs: Sequence[Any], found: Mapping[str, Any]
    ) -> list[Any]:
        reason = "it has no lowering"
        dtypes = {x.dtype for x in inputs if hasattr(x, "dtype")}.difference(tensors.COMPUTABLE)
        if dtypes and not node.op.startswith(_TAKE_ANY_TYPE):
            reason = f"PyTorch only stores {dtypes.pop()}"
        else:
            try:
                if node.op in CONVERTERS:
                    return convert(node, inputs)
            except RunTimeValue:
                raise NeedsHost("its result's shape, or an axis, depends on the data") from None
            except NotImplementedError as error:
                reason = first_line(error)
            except NoValues:
                raise NeedsHost("PyTorch cannot tell its result's shape beforehand") from None
            if definition := _definition(node, inputs):
                return self._call_definition(node, definition, inputs)
        if self._tracer:
            raise NeedsHost(reason, uses_evaluator=True)
        given = {name: found[name] for name in node.reads}
        if node not in self._evaluators:
            untyped = {name: torch.empty(0, dtype=x.dtype) for name, x in given.items()}
            model = evaluator.model_of(node, untyped)
            self._evaluators[node] = evaluator.evaluator_for(node, model)
        found_results = iter(
            evaluator.evaluate(self._evaluators[node], {k: x.tensor for k, x in given.items()})
        )
        return [next(found_results) if name else None for name in node.outputs]

    def _call_definition(self, node: OnnxNode, function: Any, inputs: Sequence[Any]) -> list[Any]:
        defaults = {
            k: x.default_value for k, x in node.schema.attributes.items() if x.default_value.type
        }
        body = Reader().function(function, node.opsets)
        wanted = [own for own, name in zip(body.outputs, node.outputs, strict=False) if name]
        body = replace(
            body.bound(defaults | {x.name: x for x in node.proto.attribute}), outputs=wanted
        )
        self._definitions += 1
        try:
            results = iter(self.run(body, inputs))
        finally:
            self._definitions -= 1
        return [next(results) if name else None for name in node.outputs]

    def _call_function(self, node: OnnxNode, inputs: Sequence[Any]) -> list[Any]:
        """Runs one of the file's local functions, as a module with the function's name."""
        function, body = self._functions[function_key(node.proto)]
        if self._depth > _MAX_CALL_DEPTH:
            raise ExplorerError(
                f"The ONNX function {function.name} calls itself, which it may not."
            )
        scopes, (folder, _, name) = self._source.scopes, node.proto.name.rpartition("/")
        if folder and scopes and name.startswith(function.name):  # its module is named already
            scopes = (*scopes[:-1], replace(scopes[-1], kind=function.name))
        else:
            path = join_path(scopes[-1].path if scopes else "", name or function.name)
            self._calls[path := unique(path, self._calls)] = None
            scopes = (*scopes, Scope(path, function.name))
        given = {x.name: x for x in (*function.attribute_proto, *node.proto.attribute)}
        self._depth += 1
        try:
            return self.run(body.bound(given), inputs, None, replace(self._source, scopes=scopes))
        finally:
            self._depth -= 1


def _definition(node: OnnxNode, inputs: Sequence[Any]) -> Any:
    """Returns the FunctionProto by which ONNX defines the op in simpler ones, if it has one."""
    if not (schema := node.schema):
        return None

    def newest(versions: Sequence[int]) -> int:
        return max((x for x in versions if x <= node.opset), default=min(versions))

    if schema.has_context_dependent_function:
        types = [evaluator.type_proto(x).SerializeToString() for x in inputs]
        version = newest(schema.context_dependent_function_opset_versions)
        call = version, node.proto.SerializeToString(), types
        with contextlib.suppress(ValueError):  # it has none for such inputs
            data = schema.get_context_dependent_function_with_opset_version(*call)
            return onnx.FunctionProto.FromString(data) if data else None
    elif schema.has_function:
        data = schema.get_function_with_opset_version(newest(schema.function_opset_versions))
        return onnx.FunctionProto.FromString(data)
    return None


def eager_function(model: Any) -> Callable[..., list[torch.Tensor]]:
    """Returns a function that computes the model's outputs from its inputs, with no tracer."""
    body, functions = Reader().model(model)
    run = functools.partial(OnnxInterpreter(functions).run, body)

    def call(*inputs: torch.Tensor) -> list[torch.Tensor]:
        with torch_private.plain_eager():
            return as_nested(run(inputs), values.as_tensor)

    return call
