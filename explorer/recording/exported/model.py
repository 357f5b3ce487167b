"""The program of a .pt2 file as a module: its calling convention, its weights and its guards."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping
from typing import Any

import torch

from explorer.errors import GuardError
from explorer.recording import torch_private
from explorer.recording.exported.containers import Containers
from explorer.recording.exported.guards import Guards, require
from explorer.recording.exported.nodes import NeedsTrust, function_of, name_in
from explorer.recording.tracing.arguments import named

_HELD = {
    "parameter": "parameter_name",
    "buffer": "buffer_name",
    "tensor_constant": "tensor_constant_name",
}
_WRITTEN = {
    "buffer_mutation": "buffer_name",
    "parameter_mutation": "parameter_name",
    "user_input_mutation": "user_input_name",
}


class ExportedModel(torch.nn.Module):
    def __init__(self, program: Any, tensors: Mapping[str, torch.Tensor], examples: Any) -> None:
        super().__init__()
        self._call = call = _Interpreted(program)
        parameters, buffers = torch_private.own_tensors(self)  # whose names may have dots
        for kind, spec in call.inputs:
            if kind == "parameter":
                parameters[spec[_HELD[kind]]] = torch.nn.Parameter(
                    tensors[spec[_HELD[kind]]], False
                )
            elif kind in _HELD:
                buffers[spec[_HELD[kind]]] = tensors[spec[_HELD[kind]]]
        either = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.__signature__ = inspect.Signature([inspect.Parameter(x, either) for x in call.names])
        self.examples = examples and call.in_own_containers(examples)
        self.dynamic_dims = [
            [dim for dim, size in enumerate(meta["sizes"]) if "as_expr" in size]
            for meta in call.types
        ]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        parameters, buffers = torch_private.own_tensors(self)
        return self._call.run(parameters | buffers, named(self._call.names, args, kwargs))


class _Interpreted:
    def __init__(self, program: Any) -> None:
        module, graph = program["graph_module"], program["graph_module"]["graph"]
        outermost = module["module_call_graph"][0]["signature"]
        self.inputs, self._outputs = (
            [next(iter(spec.items())) for spec in module["signature"][side]]
            for side in ("input_specs", "output_specs")
        )
        known = {*_HELD, *_WRITTEN, "user_input", "constant_input", "user_output"}
        for kind in {kind for kind, _ in (*self.inputs, *self._outputs)} - known:
            raise NeedsTrust(f"has an input or an output of the kind {kind}")
        self._given, self._result = (json.loads(outermost[x])[1] for x in ("in_spec", "out_spec"))
        by_position, by_keyword = self._given["children_spec"]
        count, keywords = len(by_position["children_spec"]), json.loads(by_keyword["context"])
        positional = outermost.get("forward_arg_names") or [f"input{n}" for n in range(count)]
        self.names = [*positional[:count], *keywords]
        self._structures = [*by_position["children_spec"], *by_keyword["children_spec"]]
        self._containers = Containers(module.get("treespec_namedtuple_fields", {}))
        self._guards, self._function = Guards(program), function_of(graph)
        given = (spec["arg"].get("as_tensor") for kind, spec in self.inputs if kind == "user_input")
        self.types = [graph["tensor_values"][x["name"]] for x in given if x]

    def in_own_containers(self, examples: Any) -> Any:
        """Rebuilds the examples in the program's containers, or returns None if they differ."""
        try:
            leaves = self._containers.flatten(examples, self._given)
            return self._containers.unflatten(leaves, self._given)
        except GuardError:
            return None

    def run(self, held: Mapping[str, Any], arguments: Mapping[str, Any]) -> Any:
        require(arguments.keys() == set(self.names), "the arguments", self.names, list(arguments))
        pairs = zip(self.names, self._structures, strict=True)
        flat = [x for name, spec in pairs for x in self._containers.flatten(arguments[name], spec)]
        values, inputs, given = [], {}, iter(flat)
        for kind, spec in self.inputs:
            values.append(held[spec[_HELD[kind]]] if kind in _HELD else next(given))
            if kind == "constant_input":
                ((tag, constant),) = spec["value"].items()
                constant = None if tag == "as_none" else constant
                require(values[-1] == constant, spec["name"], constant, values[-1])
            elif kind == "user_input" and (name := name_in(spec["arg"])):
                inputs[name] = values[-1]
        self._guards.check(inputs, {"flat_args": flat, **arguments})
        results, tensors = [], {**held, **inputs}
        for (kind, spec), value in zip(self._outputs, self._function(*values), strict=True):
            if kind in _WRITTEN:
                tensors[spec[_WRITTEN[kind]]].detach().copy_(value)
            else:
                results.append(value)
        return self._containers.unflatten(iter(results), self._result)
