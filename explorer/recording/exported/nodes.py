"""A graph of a .pt2 file as an FX graph. It calls only tensor ops and arithmetic on sizes."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Callable
from typing import Any

import torch

from explorer.errors import ExplorerError
from explorer.graph import Scope, Source
from explorer.recording import fx, torch_private
from explorer.recording.provenance import modules_of, user_frames
from explorer.recording.tracing.call import active_tracer
from explorer.recording.tracing.python_op import python_op
from explorer.recording.tracing.tracer import NotARegion

_NAMESPACES = ("aten", "prims", "quantized_decomposed", "torchao", "torchvision")
_HIGHER_ORDER = ("cond", "while_loop", "wrap_with_set_grad_enabled", "wrap_with_autocast")
_ARITHMETIC = (
    "eq ne le ge lt gt neg pos mul add sub floordiv mod pow truediv and_ or_ lshift rshift"
)
_ON_SIZES = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{
        f"torch.sym_{x}": getattr(torch, f"sym_{x}")
        for x in ("not", "int", "float", "ite", "max", "min")
    },
    **{"torch._sym_sqrt": torch.sym_sqrt, "math.trunc": math.trunc},
}
_LISTS = {
    **{f"as_{x}s": f"as_{x}" for x in ("tensor", "float", "sym_int", "sym_bool", "sym_float")},
    **{"as_nested_tensors": "as_tensors", "as_float_lists": "as_floats"},
}
_KEYWORD = 2  # the file's code for a keyword argument


class NeedsTrust(Exception):
    """The file has something that only PyTorch's unsafe loader can read. The message says what."""


def source_of(node: torch.fx.Node) -> Source:
    scopes = (x for x in modules_of(node, Scope("", "")) if x.kind)
    return Source(tuple(user_frames(node.stack_trace or "")), tuple(scopes))


def name_in(argument: Any) -> str | None:
    """Returns the name of the tensor or the size that an argument is, if it is one."""
    (content,) = argument.values()
    return content.get("name") or content.get("as_name") if isinstance(content, dict) else None


def function_of(data: Any) -> Any:
    """Returns a function that interprets the serialized graph."""
    builder = _Builder(data)
    return functools.partial(fx.interpret, builder.graph, builder.regions.__getitem__, source_of)


class _Builder:
    def __init__(self, data: Any) -> None:
        self.graph, self.regions = torch.fx.Graph(), dict[str, Any]()
        self._nodes: dict[str, torch.fx.Node] = {}
        for number, argument in enumerate(data["inputs"]):
            self._bind(argument, self.graph.placeholder(f"input{number}"))
        for node in data["nodes"]:
            self._add(node)
        outputs = tuple(map(self._argument, data["outputs"]))
        self.graph.output(outputs[0] if data.get("is_single_tensor_return") else outputs)

    def _add(self, data: Any) -> None:
        target, outputs = _target(data["target"]), data["outputs"]
        given = [(x["name"], x.get("kind"), self._argument(x["arg"])) for x in data["inputs"]]
        args = tuple(x for _, kind, x in given if kind != _KEYWORD)
        node = self.graph.call_function(
            target, args, {k: x for k, kind, x in given if kind == _KEYWORD}
        )
        node.stack_trace = data["metadata"].get("stack_trace", "")
        calls = filter(None, data["metadata"].get("nn_module_stack", "").split(";"))
        fields = (re.fullmatch(r"([^,]*),(.*),([^,]*)", call) for call in calls)
        node.meta["nn_module_stack"] = {x[1]: (x[2], x[3]) for x in fields if x}
        is_tuple = data.get("is_hop_single_tensor_return") is False
        if len(outputs) == 1 and (not is_tuple or "as_tensors" in outputs[0]):
            self._bind(outputs[0], node)
        else:
            self._bind_each(outputs, node)

    def _bind_each(self, arguments: list[Any], node: torch.fx.Node) -> None:
        for index, argument in enumerate(arguments):
            self._bind(argument, self.graph.call_function(operator.getitem, (node, index)))

    def _bind(self, argument: Any, node: torch.fx.Node) -> None:
        ((tag, content),) = argument.items()
        if tag in _LISTS:
            self._bind_each([{_LISTS[tag]: item} for item in content], node)
        elif name := name_in(argument):
            self._nodes[name] = node

    def _argument(self, argument: Any) -> Any:
        ((tag, content),) = argument.items()
        if tag in _LISTS:
            return [self._argument({_LISTS[tag]: item}) for item in content]
        if tag in (codes := torch_private.exported_codes()):
            return codes[tag][content]
        match tag:
            case "as_none":
                return None
            case "as_tensor":
                return self._nodes[content["name"]]
            case "as_name":
                return self._nodes[content]
            case "as_sym_int" | "as_sym_bool" | "as_sym_float" | "as_optional_tensor":
                return self._argument(content)
            case "as_optional_tensors":
                return list(map(self._argument, content))
            case "as_float":
                return float(content)  # infinities are spelled out
            case "as_complex":
                return complex(content["real"], content["imag"])
            case "as_device":
                return torch.device("cpu")
            case "as_graph":
                self.regions[name := f"region{len(self.regions)}"] = function_of(content["graph"])
                return self.graph.create_node("get_attr", name)
            case "as_int" | "as_ints" | "as_int_lists" | "as_bool" | "as_bools":
                return content
            case "as_string" | "as_strings":
                return content
        raise NeedsTrust(f"has an argument of the kind {tag.removeprefix('as_')}")


def _with_host_fallback(op: Any) -> Callable[..., Any]:
    """Wraps a higher-order op, so that control flow which cannot be recorded becomes a Python op.
    The user cannot change an exported program."""

    def on_host(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except NotARegion:
            if (tracer := active_tracer()) is None or tracer.open_regions:
                raise
        return python_op(on_host)(*args, **kwargs)

    on_host.__name__ = op.name()
    return call


def _target(name: str) -> Any:
    if name in _ON_SIZES:
        return _ON_SIZES[name]
    namespace, _, rest = name.removeprefix("torch.ops.").partition(".")
    if namespace == "higher_order" and rest in _HIGHER_ORDER:
        return _with_host_fallback(getattr(torch.ops.higher_order, rest))
    op = torch_private.find_op(f"{namespace}.{rest}") if namespace in _NAMESPACES else None
    if namespace in _NAMESPACES and not isinstance(op, torch_private.OpOverload):
        raise ExplorerError(
            f"The program uses {namespace}.{rest}, which PyTorch does not know in this process. "
            "Import the library that defines it, then open the file."
        )
    if op is None or any("file" in x.name for x in torch_private.schema(op).arguments):
        raise NeedsTrust(f"calls {name!r}")
    return op
