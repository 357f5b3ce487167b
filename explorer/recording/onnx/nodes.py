"""ONNX's graphs and functions as plain objects, and the text in which each node has a line."""

from __future__ import annotations

import contextlib
import functools
import graphlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from explorer.errors import ExplorerError
from explorer.graph import Frame, Scope, Source
from explorer.graph.text import printable
from explorer.recording.onnx import modules
from explorer.recording.onnx.file import opsets_of
from explorer.recording.onnx.tensors import type_name
from explorer.recording.provenance import user_frames

_SHOWN_ELEMENTS = 8


@dataclass(eq=False)
class OnnxNode:
    proto: Any
    opsets: Mapping[str, int]
    bodies: dict[str, Body]  # its subgraphs, by attribute
    frame: Frame | None = None  # its line in the text, unless it is in an op's definition
    scopes: tuple[Scope, ...] = ()

    def __post_init__(self) -> None:
        self.domain = "" if self.proto.domain == "ai.onnx" else self.proto.domain
        self.op = f"{self.domain}.{self.proto.op_type}" if self.domain else self.proto.op_type
        self.opset = self.opsets.get(self.domain, 1)
        self.is_random = self.op.startswith(("Random", "Bernoulli", "Multinomial", "Dropout"))
        self.inputs: list[str] = list(self.proto.input)
        self.outputs: list[str] = list(self.proto.output)

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        def decoded(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(decoded, value))
            return value.decode(errors="replace") if isinstance(value, bytes) else value

        return {x.name: decoded(onnx.helper.get_attribute_value(x)) for x in self.proto.attribute}

    @functools.cached_property
    def schema(self) -> Any:
        """The op's definition in this opset, or None if ONNX has none."""
        with contextlib.suppress(onnx.defs.SchemaError):
            return onnx.defs.get_schema(self.proto.op_type, self.opset, self.domain)

    @functools.cached_property
    def reads(self) -> list[str]:
        """The node's inputs, and the outer values that its subgraphs read."""
        captured = (name for body in self.bodies.values() for name in body.captured)
        return list(dict.fromkeys(filter(None, (*self.inputs, *captured))))

    @property
    def source(self) -> Source:
        """The node's line, and inside it the Python lines that PyTorch's exporter has noted."""
        noted = user_frames(modules.notes_of(self.proto).get("stack_trace", ""))
        return Source((*filter(None, [self.frame]), *noted), self.scopes)

    def bound(self, given: Mapping[str, Any]) -> OnnxNode:
        """Returns this node of a function, with the attributes that a call has `given` to it."""
        if not self.bodies and not any(x.ref_attr_name for x in self.proto.attribute):
            return self
        proto = onnx.NodeProto()
        proto.CopyFrom(self.proto)
        for node in (proto, *(x for each in proto.attribute for x in walk(each.g.node))):
            for each in [x for x in node.attribute if x.ref_attr_name]:
                if (name := each.name) and each.ref_attr_name in given:
                    each.CopyFrom(given[each.ref_attr_name])
                    each.name = name
                else:
                    node.attribute.remove(each)
        bodies = {name: body.bound(given) for name, body in self.bodies.items()}
        return OnnxNode(proto, self.opsets, bodies, self.frame, self.scopes)


@dataclass(eq=False)
class Body:
    """A graph, a subgraph or the body of a function."""

    inputs: list[str]
    outputs: list[str]
    nodes: list[OnnxNode]
    initializers: Mapping[str, Any] = field(default_factory=dict)
    declared: Mapping[str, Any] = field(default_factory=dict)  # the file's TypeProtos, by value

    @functools.cached_property
    def producers(self) -> dict[str, OnnxNode]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @functools.cached_property
    def captured(self) -> list[str]:
        own = {*self.inputs, *self.initializers, *self.producers}
        read = (*(name for node in self.nodes for name in node.reads), *self.outputs)
        return [name for name in dict.fromkeys(read) if name not in own]

    @functools.cached_property
    def schedule(self) -> list[OnnxNode]:
        """The nodes that the outputs need, each after those that it reads from."""
        makers = {
            x: [self.producers[y] for y in x.reads if y in self.producers] for x in self.nodes
        }
        needed = {self.producers[x]: None for x in self.outputs if x in self.producers}
        queue = list(needed)
        for node in queue:
            queue += (x for x in dict.fromkeys(makers[node]) if x not in needed)
            needed.update(dict.fromkeys(makers[node]))
        places = {node: n for n, node in enumerate(self.nodes)}
        if all(places[x] < places[node] for node in needed for x in makers[node]):
            return sorted(needed, key=places.__getitem__)
        try:  # ONNX asks for a topological order, but ONNX Runtime does not
            return list(graphlib.TopologicalSorter({x: makers[x] for x in needed}).static_order())
        except graphlib.CycleError as error:
            cycle = ", ".join(node.op for node in error.args[1][:8])
            raise ExplorerError(f"The ONNX graph is damaged: it has a cycle ({cycle}).") from None

    def bound(self, given: Mapping[str, Any]) -> Body:
        nodes = [node.bound(given) for node in self.nodes]
        return Body(self.inputs, self.outputs, nodes, self.initializers, self.declared)


def walk(nodes: Iterable[Any]) -> Iterator[Any]:
    """Yields each NodeProto, and those in its subgraphs."""
    for node in nodes:
        yield node
        yield from (x for each in node.attribute for x in walk(each.g.node))


class Reader:
    """Makes bodies. Given a file's name, it also prints them into `lines`, without weights."""

    def __init__(self, file: str = "") -> None:
        self.file, self.lines = file, list[str]()
        self.nodes: dict[int, str] = {}  # each node's op, by its line
        self.declarations: dict[str, int] = {}  # the line of each input and initializer
        self._weights: set[str] = set()

    def model(self, model: Any) -> tuple[Body, dict[tuple[str, ...], tuple[Any, Body]]]:
        """Returns the main graph, and each local function and its body by `function_key`."""
        opsets = opsets_of(model)
        imports = ", ".join(f'"{domain}": {version}' for domain, version in opsets.items())
        self._add("", f"<ir_version: {model.ir_version}, opset_import: [{imports}]>")
        main = self.graph(model.graph, opsets)
        functions = {function_key(x): (x, self.function(x, opsets)) for x in model.functions}
        return main, functions

    def graph(self, graph: Any, opsets: Mapping[str, int], indent: str = "", as_: str = "") -> Body:
        initializers = {x.name: x for x in graph.initializer}
        initializers |= {x.values.name: x for x in graph.sparse_initializer}
        inputs = [x for x in graph.input if x.name not in initializers]
        self._weights |= initializers.keys()
        if self.file:
            ends = (", ".join(map(_declaration, x)) for x in (inputs, graph.output))
            self._add(indent, "{}{} ({}) => ({}) {{".format(as_, _name(graph.name), *ends))
            for each in inputs:
                self.declarations.setdefault(each.name, len(self.lines))
            for each in graph.initializer:
                self._add(indent + "  ", f"initializer {_tensor(each, _name(each.name))}")
                self.declarations.setdefault(each.name, len(self.lines))
        nodes = self._nodes(graph.node, opsets, indent, graph.name)
        declared = {x.name: x.type for x in (*graph.value_info, *graph.input, *graph.output)}
        outputs = [x.name for x in graph.output]
        return Body([x.name for x in inputs], outputs, nodes, initializers, declared)

    def function(self, function: Any, opsets: Mapping[str, int]) -> Body:
        ends = (_names(x) for x in (function.input, function.output))
        self._add("", "{}.{} ({}) => ({}) {{".format(function.domain, function.name, *ends))
        nodes = self._nodes(function.node, {**opsets, **opsets_of(function)}, "", function.name)
        return Body(list(function.input), list(function.output), nodes)

    def _nodes(
        self, protos: Any, opsets: Mapping[str, int], indent: str, name: str
    ) -> list[OnnxNode]:
        nodes, inner = [], indent + "  "
        for proto, scopes in zip(protos, modules.scopes_of(protos, self._weights), strict=True):
            node = OnnxNode(proto, opsets, {}, scopes=scopes)
            if self.file:
                plain = (x for x in proto.attribute if not x.HasField("g"))
                attributes = ", ".join(f"{x.name} = {_attribute(x)}" for x in plain)
                call = f"{node.op}{f' <{attributes}>' if attributes else ''}"
                self._add(inner, f"{_names(node.outputs)} = {call} ({_names(node.inputs)})")
                node.frame = Frame.claimed(self.file, len(self.lines), name, self.lines[-1])
                self.nodes[node.frame.line] = node.op if node.domain else f"onnx.{node.op}"
            for each in (x for x in proto.attribute if x.HasField("g")):
                node.bodies[each.name] = self.graph(each.g, opsets, inner + "  ", f"{each.name} = ")
            nodes.append(node)
        self._add(indent, "}")
        return nodes

    def _add(self, indent: str, line: str) -> None:
        self.lines.append(indent + printable(line))


def function_key(proto: Any) -> tuple[str, ...]:
    """Identifies a FunctionProto, or the function that a NodeProto calls."""
    return proto.domain, getattr(proto, "op_type", proto.name), proto.overload


def _name(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z_]\w*", name) else f'"{name}"'


def _names(names: Sequence[str]) -> str:
    return ", ".join(map(_name, names))


def _declaration(value: Any) -> str:
    return f"{_type(value.type)} {_name(value.name)}".strip()


def _type(proto: Any) -> str:
    kind = proto.WhichOneof("value") or ""
    if kind in ("sequence_type", "optional_type"):
        return f"{kind.removesuffix('_type')}({_type(getattr(proto, kind).elem_type)})"
    if kind != "tensor_type":
        return kind.removesuffix("_type")
    dims = proto.tensor_type.shape.dim
    sizes = ", ".join(
        str(x.dim_value) if x.HasField("dim_value") else x.dim_param or "?" for x in dims
    )
    return type_name(proto.tensor_type.elem_type) + (f"[{sizes}]" if dims else "")


def _tensor(tensor: Any, name: str = "") -> str:
    text = f"{type_name(tensor.data_type)}{list(tensor.dims) or ''} {name}".strip()
    if math.prod(tensor.dims) <= _SHOWN_ELEMENTS:
        with contextlib.suppress(ValueError, TypeError, KeyError):  # reading it will say why
            text += f" {{{', '.join(map(str, onnx.numpy_helper.to_array(tensor).flat))}}}"
    return text


def _attribute(attribute: Any) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, list):
            more = ["..."] * (len(value) > 2 * _SHOWN_ELEMENTS)
            return f"[{', '.join([*map(shown, value[: 2 * _SHOWN_ELEMENTS]), *more])}]"
        if isinstance(value, onnx.TensorProto):
            return _tensor(value)
        if isinstance(value, bytes):
            return f'"{value.decode(errors="replace")}"'
        return f"{value:.7g}" if isinstance(value, float) else str(value).strip()[:80]

    if attribute.ref_attr_name:
        return f"@{attribute.ref_attr_name}"
    return shown(onnx.helper.get_attribute_value(attribute))


def without_notes(message: Any) -> Any:
    """Clears an exporter's notes in place, since their stack traces name local folders."""
    queue = [message]
    for each in queue:
        for kind in (x for x in each.DESCRIPTOR.fields if x.message_type or x.name == "doc_string"):
            if kind.name in ("doc_string", "metadata_props"):
                each.ClearField(kind.name)
            elif not hasattr(value := getattr(each, kind.name), "DESCRIPTOR"):
                queue += value
            elif each.HasField(kind.name):
                queue.append(value)
    return message
