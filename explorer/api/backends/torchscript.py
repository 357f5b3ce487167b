"""Runs a TorchScript method node by node, so that a trace knows each op's line and module.

TorchScript's own interpreter leaves no Python frames to find them in. Only calls and control
flow are walked here: every other node is still run by TorchScript.
"""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from explorer.errors import ExplorerError
from explorer.graph import Frame, Scope, Source
from explorer.graph.names import join_path
from explorer.recording import torch_private
from explorer.recording.provenance import Provenance
from explorer.recording.tracing.call import active_tracer

_TORCH = os.path.dirname(torch.__file__) + os.sep
_SCRIPTED_PLACE = re.compile(r'File "(.*)", line (\d+)')
_TRACED_PLACE = re.compile(r"^(.+)\((\d+)\): (\S+)$", re.M)
_MARKED_CODE = re.compile(r"^(.*)\n *~+ <--- HERE", re.M)


def traceable(module: Any, name: str) -> Callable[..., Any] | None:
    """Returns a traceable function for a TorchScript method, or None for any other method."""
    if isinstance(module, torch.jit.ScriptFunction) and name == "forward":
        return _Traceable(module, None, name)
    if not isinstance(module, torch.jit.ScriptModule):
        return None
    method = torch_private.script_method(torch_private.script_object(module), name)
    if method is None:
        raise ExplorerError(
            f"The TorchScript module has no method {name!r}. Mark it @torch.jit.export, or name "
            "it in torch.jit.trace_module."
        )
    if name == "forward" and torch_private.has_forward_hooks(module):
        raise ExplorerError(
            "The TorchScript module has forward hooks, which are not part of its graph. Lower the "
            "module itself, without scripting it."
        )
    return _Traceable(method, module, name)


class _Traceable:
    def __init__(self, function: Any, module: Any, name: str) -> None:
        self.__self__ = module  # as on a bound method, so that its weights are named
        self._graph, self._name = function.graph, name
        self.__signature__ = inspect.Signature(
            [_parameter(x) for x in function.schema.arguments[module is not None :]]
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        bound = self.__signature__.bind(*args, **kwargs)
        bound.apply_defaults()
        tracer = active_tracer()
        assert tracer is not None
        walker = _Walker(tracer.provenance)
        owner = [] if self.__self__ is None else [torch_private.script_object(self.__self__)]
        with torch.jit.optimized_execution(False):  # a fused kernel would bypass the trace
            return walker.call(self._graph, self._name, [*owner, *bound.args], "")


def _parameter(argument: Any) -> inspect.Parameter:
    default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
    name = re.sub(r"\W", "_", argument.name)
    return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)


class _Walker:
    def __init__(self, provenance: Provenance) -> None:
        self._provenance = provenance
        self._paths: dict[int, tuple[Any, str]] = {}  # of submodules, by identity

    def call(self, graph: Any, name: str, arguments: Sequence[Any], path: str | None) -> Any:
        """Interprets a graph. `path` is the module path of its owner, or None for a function."""
        source = self._provenance.locate()
        if path is not None and arguments and torch_private.is_script_module(arguments[0]):
            self._paths[id(arguments[0])] = (arguments[0], path)
            if not source.scopes or source.module != path:
                scope = Scope(path, torch_private.script_class_name(arguments[0]))
                source = replace(source, scopes=(*source.scopes, scope))
        (result,) = self._block(graph, arguments, {}, source, name)
        return result

    def _block(
        self, block: Any, arguments: Sequence[Any], known: dict[int, Any], outer: Source, name: str
    ) -> list[Any]:
        known.update(zip((x.unique() for x in block.inputs()), arguments, strict=True))
        for node in block.nodes():
            with self._provenance.at(replace(outer, stack=(*outer.stack, *_frames(node, name)))):
                results = self._node(node, known, outer, name)
            known.update(zip((x.unique() for x in node.outputs()), results, strict=True))
        return [known[value.unique()] for value in block.outputs()]

    def _node(self, node: Any, known: dict[int, Any], outer: Source, name: str) -> Sequence[Any]:
        operands = [known[value.unique()] for value in node.inputs()]
        match node.kind():
            case "prim::Constant":
                return [None if _is_function(node.output()) else node.output().toIValue()]
            case "prim::Uninitialized":
                return [None]
            case "prim::GetAttr" if torch_private.is_script_module(operands[0]):
                attribute = operands[0].getattr(node.s("name"))
                path = join_path(self._paths[id(operands[0])][1], node.s("name"))
                self._paths[id(attribute)] = (attribute, path)
                return [attribute]
            case "prim::SetAttr":
                raise ExplorerError(
                    f"The method assigns to self.{node.s('name')}, but a backend gets a module's "
                    f"state as constants.\n{self._provenance.locate().excerpt()}\n"
                    "Return the value instead."
                )
            case "prim::CallMethod" if torch_private.is_script_module(operands[0]):
                method = torch_private.script_method(operands[0], node.s("name"))
                path = self._paths[id(operands[0])][1]
                return [self.call(method.graph, node.s("name"), operands, path)]
            case "prim::CallMethod" | "prim::CreateObject":
                raise ExplorerError(
                    "An object of a TorchScript class cannot be traced.\n"
                    f"{self._provenance.locate().excerpt()}\n"
                    "Lower the module itself, without scripting it."
                )
            case "prim::CallFunction":
                function, *inputs = node.inputs()
                graph = torch_private.graph_of_node(node, _distinct(inputs), list(node.outputs()))
                arguments = [known[value.unique()] for value in _distinct(inputs)]
                return self.call(graph, function.node().s("name"), arguments, None)
            case "prim::If":
                return self._block(list(node.blocks())[not operands[0]], (), known, outer, name)
            case "prim::Loop":
                trips, goes_on, *carried = operands
                for trip in range(trips):
                    if not goes_on:
                        break
                    body = next(node.blocks())
                    goes_on, *carried = self._block(body, (trip, *carried), known, outer, name)
                return carried
            case "prim::TupleConstruct" if not node.output().type().str().startswith("NamedTuple"):
                return [tuple(operands)]
            case "prim::ListConstruct":
                return [operands]
            case "prim::TupleUnpack" | "prim::ListUnpack":
                return operands[0]
            case "prim::TupleIndex" | "aten::__getitem__":
                return [operands[0][operands[1]]]
            case "prim::unchecked_cast":
                return operands
        return _run_natively(node, known)


def _run_natively(node: Any, known: dict[int, Any]) -> Sequence[Any]:
    """Runs one node in TorchScript, and copies back what it did to its copies of containers."""
    inputs = _distinct(list(node.inputs()))
    mutable = [
        x for x in inputs if "!" in node.schema() and type(known[x.unique()]) in (list, dict)
    ]
    outputs = list(node.outputs())
    graph = torch_private.graph_of_node(node, inputs, outputs + mutable)
    results = torch_private.as_function(graph)(*(known[value.unique()] for value in inputs))
    for value, new in zip(mutable, results[len(outputs) :], strict=True):
        old = known[value.unique()]
        old.clear()
        (old.extend if isinstance(old, list) else old.update)(new)
    return results[: len(outputs)]


def _distinct(values: Sequence[Any]) -> list[Any]:
    return list({value.unique(): value for value in values}.values())


def _is_function(value: Any) -> bool:
    return value.type().kind() == "FunctionType"


def _frames(node: Any, function: str) -> list[Frame]:
    """Returns a node's frame: a scripted node quotes its line, and a traced one has a stack."""
    text, was_loaded, _ = node.sourceRange().partition("Serialized ")
    if place := _SCRIPTED_PLACE.search(text):
        code = _MARKED_CODE.search(text)
        frames = [Frame.claimed(place[1], int(place[2]), function, code[1] if code else "")]
    else:
        make = Frame.claimed if was_loaded else Frame.witnessed
        frames = [make(file, int(n), name) for file, n, name in _TRACED_PLACE.findall(text)]
    return [frame for frame in frames if not frame.file.startswith(_TORCH)][:1]
