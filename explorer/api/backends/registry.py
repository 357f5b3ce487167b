"""Registers backends, and lowers modules to them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from explorer.api.backends import demo, torchscript
from explorer.api.backends.failures import BackendError, reported
from explorer.api.backends.lowered import Blob, LoweredModule
from explorer.api.backends.method import Method
from explorer.api.backends.nodes import DebugHandles
from explorer.errors import ExplorerError
from explorer.graph.names import did_you_mean
from explorer.recording.tracing.arguments import is_array
from explorer.recording.tracing.trace import record

_SPEC = '{"forward": {"example_inputs": (x, y)}}'


class _Backend(NamedTuple):
    preprocess: Callable[..., Mapping[str, Blob]]
    execute: Callable[[Any, list[torch.Tensor]], Any]


_backends = {"backend_with_compiler_demo": _Backend(demo.preprocess, demo.execute)}


def register_backend(
    name: str, preprocess: Callable[..., Mapping[str, Blob]], execute: Callable[..., Any]
) -> None:
    """Registers a backend for `to_backend`, replacing any of that name.

    `preprocess(graphs, generate_debug_handles)` returns a blob for each method's graph, and
    `execute(blob, inputs)` returns a tensor for each of that graph's outputs.
    """
    if not isinstance(name, str) or not name.strip():
        raise ExplorerError(f"A backend's name is a string that is not blank, not {name!r}.")
    for role, function in _Backend(preprocess, execute)._asdict().items():
        if not callable(function):
            raise ExplorerError(f"{role} must be a function, and is a {type(function).__name__}.")
    _backends[name] = _Backend(preprocess, execute)


def to_backend(name: str, module: Any, method_compile_spec: Mapping[str, Any]) -> LoweredModule:
    """Traces each method in the spec, and has the backend compile it. The module stays as it is.

    A method's entry has its `example_inputs`, and perhaps `example_kwargs`; all its other keys
    are options for the backend. A bare tuple of inputs will do too.
    """
    if not isinstance(name, str) or name not in _backends:
        raise ExplorerError(
            f"There is no backend {name!r}. Choose from {', '.join(_backends)}, or add one with "
            f"explorer.register_backend.{did_you_mean(name, _backends)}"
        )
    if not isinstance(method_compile_spec, Mapping) or not method_compile_spec:
        raise ExplorerError(f"The spec names at least one method and its inputs, as in {_SPEC}.")
    backend, handles = _backends[name], DebugHandles()
    methods = {key: _trace(module, key, entry) for key, entry in method_compile_spec.items()}
    with reported(f"{name} cannot compile {', '.join(methods)}", handles.nodes):
        blobs = backend.preprocess({key: method.graph for key, method in methods.items()}, handles)
    if (
        not isinstance(blobs, Mapping)
        or blobs.keys() != methods.keys()
        or not all(isinstance(blob, Blob) for blob in blobs.values())
    ):
        kinds = isinstance(blobs, Mapping) and {k: type(v).__name__ for k, v in blobs.items()}
        raise BackendError(
            f"{name}'s preprocess must return a dict with a str or bytes for each of "
            f"{', '.join(methods)}, and returned {kinds or repr(blobs)[:80]}."
        )
    return LoweredModule(name, backend.execute, methods, blobs, handles.nodes)


def _trace(module: Any, name: str, entry: Any) -> Method:
    function = _function(module, name)
    options = dict(entry) if isinstance(entry, Mapping) else {"example_inputs": entry}
    args, kwargs = options.pop("example_inputs", None), options.pop("example_kwargs", None)
    args = (args,) if is_array(args) else () if args is None and kwargs else args
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
        raise ExplorerError(f"{name} needs example inputs to be traced with, as in {_SPEC}.")
    return Method(name, record(function, args, kwargs or {}), options)


def _function(module: Any, name: str) -> Callable[..., Any]:
    if not isinstance(name, str) or (name != "forward" and hasattr(LoweredModule, name)):
        raise ExplorerError(f"A lowered module cannot have a method {name!r}. Rename it.")
    if scripted := torchscript.traceable(module, name):
        return scripted
    function = module if name == "forward" and callable(module) else getattr(module, name, None)
    if not callable(function):
        own = (key for key in dir(type(module)) if not hasattr(torch.nn.Module, key))
        listed = ", ".join(["forward", *(key for key in own if not key.startswith("_"))])
        known = f" Its methods are: {listed}." if isinstance(module, torch.nn.Module) else ""
        raise ExplorerError(f"{type(module).__name__} has no method {name!r}.{known}")
    return function
