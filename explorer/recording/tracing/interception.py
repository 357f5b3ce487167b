"""Replaces real tensors with recorded stand-ins, before autograd or a direct read sees them."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, redispatch_function

from explorer.graph import swap_leaves
from explorer.recording import torch_private
from explorer.recording.ops import interpolate, recurrent, rewrites
from explorer.recording.ops.tensor import LazyTensor
from explorer.recording.shapes import dense
from explorer.recording.tracing import adam, fused_encoders, refusals
from explorer.recording.tracing.higher_order import record_higher_order
from explorer.recording.tracing.tracer import Tracer

_DIRECT_READS = {name for name, member in vars(LazyTensor).items() if callable(member)} | {
    "__array__"
}
_AUTOGRAD_ACCESS = {"__get__", "__set__", "requires_grad_", "backward", "grad", "register_hook"}
_SYMBOLS_REFUSED = ("symbolic", "SymInt", "SymFloat")
_TRANSFORMED = "custom_function_call"  # an autograd.Function, under one of torch.func's transforms
_OLD_QUANTIZED = ("quantized_lstm", "quantized_gru")
_RUN_USER_CODE = {"backward", "grad"}


class Interception(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in _OLD_QUANTIZED or getattr(function, "__module__", "") == "torch._ops.quantized":
            raise dense.not_dense("quantized")  # its packed weights would fail less clearly
        if name == fused_encoders.LEFT_ALIGNED:
            return True  # Python would read the mask here, so the graph makes that check itself
        if name.startswith("as_strided"):
            self._tracer.depends_on_layout = True
        touches_data = name in _DIRECT_READS or getattr(function, "__self__", None) is _DATA
        for_autograd = not touches_data and (torch.is_grad_enabled() or name in _AUTOGRAD_ACCESS)
        args, kwargs = swap_leaves(lambda x: self._stand_in(x, for_autograd), (args, kwargs or {}))
        if getattr(function, "__self__", None) is _GRADIENT:
            self._tracer.gradient_uses.setdefault(id(args[0]), (args[0], name, args[0].grad))
        if isinstance(function, torch_private.HigherOrderOperator) and name != _TRANSFORMED:
            with self:  # for the functions that it is given
                return record_higher_order(self._tracer, function, *args, **kwargs)
        if name in _DIRECT_READS and args and type(args[0]) is LazyTensor:
            function = getattr(LazyTensor, name)
        if name in ("lstm", "gru") and function in recurrent.OPS and _is_padded(args):
            function = functools.partial(recurrent.record, self._tracer, recurrent.OPS[function])
        elif function is torch.nn.functional.one_hot:
            function = rewrites.one_hot
        elif name == "linalg_pinv" and torch.is_autocast_enabled("cpu"):
            function = functools.partial(_narrowed, function)
        elif name == "addcdiv_" and torch.is_tensor(kwargs.get("value")):
            function = adam.addcdiv_
        elif name == "max_pool1d":
            function = rewrites.max_pool1d
        elif name == "_pad_packed_sequence":
            function = rewrites.pad_packed_sequence
        elif self._tracer.symbols and function is torch.nn.functional.interpolate:
            with self:  # so that the op which it chooses comes here too
                return redispatch_function(function, types, args, kwargs)
        elif self._tracer.symbols and not kwargs:
            function = interpolate.for_dynamic_sizes(name, args) or function
        if name in _RUN_USER_CODE:
            return function(*args, **kwargs)
        try:
            return self._call(function, args, kwargs)
        except (RuntimeError, TypeError) as error:
            if refusals.NO_MEMORY.search(str(error)):  # C++ code reads counts straight from memory
                args, kwargs = swap_leaves(self._real_counts, (args, kwargs))
            elif self._tracer.symbols and any(word in str(error) for word in _SYMBOLS_REFUSED):
                args, kwargs = swap_leaves(_with_fixed_size, (args, kwargs))
            else:
                raise
            return function(*args, **kwargs)

    def _stand_in(self, thing: Any, for_autograd: bool) -> Any:
        if isinstance(thing, torch.Generator):
            self._tracer.seeds.find(thing)
        if not isinstance(thing, torch.Tensor) or self._tracer.owns(thing):
            return thing
        if torch_private.wraps_other_tensors(thing):  # they reach the dispatcher one by one
            return thing
        with self._tracer.recording(), torch_private.without_dispatch_modes():
            stand_in = self._tracer.own(thing)
        return thing if for_autograd and self._tracer.keeps_own_gradient(thing) else stand_in

    def _real_counts(self, thing: Any) -> Any:
        is_counts = self._tracer.owns(thing) and thing.dtype in (torch.int32, torch.int64)
        return self._tracer.observe(thing) if is_counts else thing

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        symbols = self._tracer.symbols
        with symbols.asked_by_torch() if symbols else contextlib.nullcontext():
            return function(*args, **kwargs)


_DATA, _GRADIENT = torch.Tensor.data, torch.Tensor.grad


def _is_padded(args: tuple[Any, ...]) -> bool:
    """Whether a recurrent layer's call is the one on a plain tensor, not on a packed sequence."""
    return len(args) == 9 and isinstance(args[3], bool)


def _narrowed(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Casts the result as autocast would, for an op whose eager kernel ends in a matmul."""
    y = function(*args, **kwargs)
    return y.to(torch.get_autocast_dtype("cpu")) if y.dtype == torch.float32 else y


def _with_fixed_size(thing: Any) -> Any:
    if type(thing) is LazyTensor:
        shape = [int(size) for size in thing.shape]
        return torch.zeros(shape, dtype=thing.dtype).copy_(thing)
    if isinstance(thing, torch.Size):
        return torch.Size(map(int, thing))
    if isinstance(thing, torch.SymInt | torch.SymFloat):
        return int(thing) if isinstance(thing, torch.SymInt) else float(thing)
    return thing
