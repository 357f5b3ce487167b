"""A kernel's call under `torch.compile`, where it is one custom op and breaks no graph.

Our backend records that op as the kernel. Any other backend makes a direct call of it.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from explorer.graph import leaves, map_leaves
from explorer.language import calls
from explorer.recording import fx

# An FX graph holds only constants, so it knows a kernel by a key, and a call by its position here.
_kernels: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_calls: list[tuple[Any, tuple[Any, ...], Mapping[str, Any]]] = []
_serial_numbers = itertools.count()
_TENSOR, _SIZE = object(), object()  # in the arguments that are kept with a call


def register(kernel: Any) -> str:
    """Returns a new key for the kernel. It is a string, which Dynamo never makes dynamic."""
    torch.compiler.allow_in_graph(call)
    _kernels[key := f"{kernel.__name__}#{next(_serial_numbers)}"] = kernel
    return key


def call(key: str, /, *args: Any, **kwargs: Any) -> Any:
    def run(args: tuple[Any, ...], parameters: Mapping[str, Any]) -> Any:
        tensors = [x for x in leaves(args) if isinstance(x, torch.Tensor)]
        sizes = [x for x in leaves(args) if isinstance(x, torch.SymInt)]
        _calls.append((kernel, map_leaves(_placeholder, args), parameters))
        results = _op(len(_calls) - 1, tensors, sizes)
        with torch.no_grad():
            is_one = torch.is_tensor(calls.call_reference(kernel.definition, args, parameters))
        return results[0] if is_one else tuple(results)

    kernel = _kernels[key]
    args, parameters = kernel.bind(args, {name: _constant(x) for name, x in kwargs.items()})
    return calls.differentiable(kernel.definition, run, args, parameters)


def _constant(x: Any) -> Any:
    """Returns a symbolic number's value, and so makes Dynamo guard it."""
    if isinstance(x, torch.SymInt | torch.SymFloat):
        return int(x) if isinstance(x, torch.SymInt) else float(x)
    return x


def _placeholder(x: Any) -> Any:
    return _TENSOR if torch.is_tensor(x) else _SIZE if isinstance(x, torch.SymInt) else _constant(x)


def _filled_in(number: int, tensors: Sequence[Any], sizes: Sequence[Any]) -> tuple[Any, ...]:
    (kernel, template, parameters), rest = _calls[number], (iter(tensors), iter(sizes))
    args = map_leaves(lambda x: next(rest[x is _SIZE]) if x in (_TENSOR, _SIZE) else x, template)
    return kernel, args, parameters


def _run(number: int, tensors: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    kernel, args, parameters = _filled_in(number, tensors, sizes)
    return list(leaves(kernel.run(args, parameters)))


def _shapes(number: int, tensors: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    kernel, args, parameters = _filled_in(number, tensors, sizes)
    found = calls.call_reference(kernel.definition, args, parameters)
    return [x.new_empty(x.shape) for x in ([found] if torch.is_tensor(found) else found)]


_op = torch.library.custom_op("explorer::kernel", _run, mutates_args=())
_op.register_fake(_shapes)
fx.INLINED_OPS[torch.ops.explorer.kernel.default] = _run
