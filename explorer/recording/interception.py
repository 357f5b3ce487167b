"""Puts stand-ins in the place of real tensors, before autograd or a direct read can see them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from explorer.graph import leaves
from explorer.recording import torch_private
from explorer.recording.tensor import LazyTensor
from explorer.recording.tracer import Tracer

_DIRECT_READS = {name for name, member in vars(LazyTensor).items() if callable(member)} | {
    "__array__"
}
_AUTOGRAD_ACCESS = {"__get__", "__set__", "requires_grad_", "backward", "grad", "register_hook"}
# Their C++ code takes counts straight from the memory of one-dimensional int64 operands.
_NEED_REAL_COUNTS = {
    "tensor_split",
    "_pad_packed_sequence",
    "lstm",
    "gru",
    "rnn_tanh",
    "rnn_relu",
}
_RUN_USER_CODE = {"backward", "grad"}


class Interception(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        touches_data = name in _DIRECT_READS or getattr(function, "__self__", None) is _DATA
        for_autograd = not touches_data and (torch.is_grad_enabled() or name in _AUTOGRAD_ACCESS)
        args, kwargs = _swap(lambda x: self._stand_in(x, for_autograd), (args, kwargs or {}))
        if name in _DIRECT_READS and args and type(args[0]) is LazyTensor:
            function = getattr(LazyTensor, name)
        elif name in _NEED_REAL_COUNTS:
            args, kwargs = _swap(self._real_counts, (args, kwargs))
        elif name == "ctc_loss":
            args, kwargs = _with_listed_lengths(args, kwargs)
        if function is torch.lstm and isinstance(args[1], tuple | list):
            function = torch_private.lstm_decomposition()
        if self._tracer.symbols is None or name in _RUN_USER_CODE:
            return function(*args, **kwargs)
        return self._call_with_symbols(function, args, kwargs)

    def _stand_in(self, thing: Any, for_autograd: bool) -> Any:
        if not isinstance(thing, torch.Tensor) or self._tracer.owns(thing):
            return thing
        with self._tracer.recording(), torch_private.without_dispatch_modes():
            stand_in = self._tracer.own(thing)
        return thing if for_autograd and self._tracer.keeps_own_gradient(thing) else stand_in

    def _real_counts(self, thing: Any) -> Any:
        is_counts = self._tracer.owns(thing) and thing.dtype == torch.int64 and thing.dim() <= 1
        return self._tracer.observe(thing) if is_counts else thing

    def _call_with_symbols(self, function: Any, args: Any, kwargs: Any) -> Any:
        symbols = self._tracer.symbols
        assert symbols is not None
        symbols.inside_torch, was = True, symbols.inside_torch
        try:
            return function(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            if not any(word in str(error) for word in ("symbolic", "SymInt", "SymFloat")):
                raise
            # This part of PyTorch cannot take symbolic sizes, so they become fixed here.
            args, kwargs = _swap(_with_fixed_size, (args, kwargs))
            return function(*args, **kwargs)
        finally:
            symbols.inside_torch = was


_DATA = torch.Tensor.data


def _swap(function: Callable[[Any], Any], nest: Any) -> Any:
    if type(nest) in (tuple, list):
        return type(nest)([_swap(function, item) for item in nest])
    if type(nest) is dict:
        return {key: _swap(function, item) for key, item in nest.items()}
    return function(nest)


def _with_listed_lengths(args: Any, kwargs: Any) -> Any:
    def listed(lengths: Any) -> Any:
        return list(leaves(lengths.tolist())) if isinstance(lengths, torch.Tensor) else lengths

    keywords = {key: listed(x) if key.endswith("_lengths") else x for key, x in kwargs.items()}
    return (*args[:2], *map(listed, args[2:4]), *args[4:]), keywords


def _with_fixed_size(thing: Any) -> Any:
    if type(thing) is LazyTensor:
        shape = [int(size) for size in thing.shape]
        return torch.zeros(shape, dtype=thing.dtype).copy_(thing)
    if isinstance(thing, torch.Size):
        return torch.Size(map(int, thing))
    if isinstance(thing, torch.SymInt | torch.SymFloat):
        return int(thing) if isinstance(thing, torch.SymInt) else float(thing)
    return thing
