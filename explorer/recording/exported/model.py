"""The program of a .pt2 file as a module: its calling convention, its weights and its guards."""

from __future__ import annotations

import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from explorer.errors import GuardError, Mismatch
from explorer.recording import torch_private
from explorer.recording.exported import formulas
from explorer.recording.exported.nodes import NeedsTrust, function_of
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
        self.examples = examples
        self.dynamic_dims = [
            [dim for dim, size in enumerate(meta["sizes"]) if "as_expr" in size]
            for meta in call.types.values()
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
        given = (spec["arg"].get("as_tensor") for kind, spec in self.inputs if kind == "user_input")
        self.types = {x["name"]: graph["tensor_values"][x["name"]] for x in given if x}
        self._ranges, self._guards = program["range_constraints"], program.get("guards_code", ())
        self._function = function_of(graph)

    def run(self, held: Mapping[str, Any], arguments: Mapping[str, Any]) -> Any:
        _require(arguments.keys() == set(self.names), "the arguments", self.names, list(arguments))
        pairs = zip(self.names, self._structures, strict=True)
        given = iter([x for name, spec in pairs for x in _flattened(arguments[name], spec)])
        values, tensors = [], dict(held)
        for kind, spec in self.inputs:
            values.append(held[spec[_HELD[kind]]] if kind in _HELD else next(given))
            if kind == "constant_input":
                ((tag, constant),) = spec["value"].items()
                constant = None if tag == "as_none" else constant
                _require(values[-1] == constant, spec["name"], constant, values[-1])
            elif kind == "user_input" and "as_tensor" in spec["arg"]:
                tensors[spec["arg"]["as_tensor"]["name"]] = values[-1]
        self._require_sizes({name: tensors[name] for name in self.types}, arguments)
        results = []
        for (kind, spec), value in zip(self._outputs, self._function(*values), strict=True):
            if kind in _WRITTEN:
                tensors[spec[_WRITTEN[kind]]].detach().copy_(value)
            else:
                results.append(value)
        return _rebuilt(iter(results), self._result)

    def _require_sizes(self, tensors: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
        """The graph holds only for the sizes that it was exported for."""
        variables: dict[str, Any] = {"L": arguments}
        wanted = []
        for name, tensor in tensors.items():
            meta = self.types[name]
            dtype = torch_private.exported_codes()["as_scalar_type"][meta["dtype"]]
            came = (tensor.dtype, tensor.dim()) if torch.is_tensor(tensor) else tensor
            _require(
                came == (dtype, len(meta["sizes"])),
                f"the dtype and rank of {name}",
                (dtype, len(meta["sizes"])),
                came,
            )
            for dim, (size, actual) in enumerate(zip(meta["sizes"], tensor.shape, strict=True)):
                formula = size["as_expr"]["expr_str"] if "as_expr" in size else str(size["as_int"])
                wanted.append((f"dimension {dim} of {name}", formula, actual))
                if (symbol := formulas.symbol_in(formula)) and symbol not in variables:
                    variables[symbol] = actual
                    self._require_in_range(wanted[-1][0], self._ranges.get(symbol, {}), actual)
        for what, formula, actual in wanted:
            expected = formulas.evaluate(formula, variables)
            _require(expected == actual, what, expected, actual)
        for guard in self._guards:
            _require(formulas.evaluate(guard, variables), guard, True, False)

    def _require_in_range(self, what: str, bounds: Mapping[str, Any], size: Any) -> None:
        """PyTorch says 2 where it has merely not considered smaller sizes."""
        low, high = bounds.get("min_val") or 0, bounds.get("max_val")
        _require(low <= 2 or size >= low, what, f"at least {low}", size)
        _require(high is None or size <= high, what, f"at most {high}", size)


def _require(holds: Any, what: str, expected: Any, actual: Any) -> None:
    if not holds:
        raise GuardError(
            f"The program was exported with {what} as {expected}, and this call has {actual}. "
            "Pass such inputs, or export it again, with dynamic_shapes= for sizes that vary.",
            [Mismatch("size", what, expected, actual)],
        )


def _keys(spec: Any) -> Sequence[Any] | None:
    """Of a container that is like a dict."""
    context = json.loads(spec["context"]) if spec["context"][:1] == "[" else None
    if not context or len(context) != len(spec["children_spec"]):
        return None
    return context if all(isinstance(key, str | int) for key in context) else None


def _flattened(thing: Any, spec: Any) -> Iterator[Any]:
    if spec["type"] is None:
        yield thing
        return
    keys, specs = _keys(spec), spec["children_spec"]
    if keys and isinstance(thing, Mapping) and thing.keys() == set(keys):
        parts: Sequence[Any] = [thing[key] for key in keys]
    else:
        parts = (torch_private.container_parts(thing) or [()])[0]
    is_alike = len(parts) == len(specs) and not (
        keys and type(thing) is dict and thing.keys() != set(keys)
    )
    _require(is_alike, "an argument", f"a {spec['type']} of {keys or len(specs)}", f"{thing!r:.60}")
    for part, inner in zip(parts, specs, strict=True):
        yield from _flattened(part, inner)


def _rebuilt(results: Iterator[Any], spec: Any) -> Any:
    """A class that has not been imported becomes a dict or a tuple."""
    if spec["type"] is None:
        return next(results)
    parts, kind = (
        [_rebuilt(results, x) for x in spec["children_spec"]],
        torch_private.container_class(spec["type"]),
    )
    if keys := _keys(spec):
        fields = dict(zip(keys, parts, strict=True))
        return kind(**fields) if kind and kind is not dict and issubclass(kind, dict) else fields
    return parts if kind is list else {} if kind is dict else tuple(parts)
