"""Expands one op into a graph, by tracing a Python function in its place."""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from explorer.graph import Graph, Kind, Op, TensorType, Value, leaves, map_arguments
from explorer.recording import host, torch_private
from explorer.recording.geometry import Geometry, plain_number
from explorer.recording.ops.dispatch import record_op
from explorer.recording.ops.pending import Extraction, Pending, nodes_behind
from explorer.recording.ops.recorder import Arguments, Capturing, Keywords, Recorder
from explorer.recording.ops.tensor import recorder_of
from explorer.recording.shapes.symbols import Symbols
from explorer.target import Target

aten: Any = torch.ops.aten


class CannotLower(Exception):
    """The op has to run on the host. The message says why, to the user."""


@dataclass(frozen=True)
class Check:
    """An op that raises if its operand is true. Compiled code cannot raise, so it sets a flag."""

    error: type[Exception]
    message: str

    name = "explorer.check"

    def __call__(self, failed: torch.Tensor) -> None:
        if failed.item():
            raise self.error(self.message)


class _Expander(Recorder):
    is_users = False

    def __init__(self, op: Op, target: Target, symbols: Symbols | None) -> None:
        super().__init__()
        self.op, self.target, self.symbols = op, target, symbols
        self.capturing = Capturing(self)

    def dispatch(self, op: Any, args: Arguments, kwargs: Keywords) -> Any:
        if op is aten.lift_fresh.default:
            return self.own(args[0])
        with self.recording():
            return record_op(self, op, args, kwargs)

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        """Records a small constant that a decomposition made with `torch.tensor`."""
        if tensor.numel() > 16:
            raise CannotLower("its decomposition holds a table of constants")
        with torch_private.plain_eager():
            numbers = tensor.flatten().tolist()
        with self.capturing:
            scalars = [torch.scalar_tensor(number, dtype=tensor.dtype) for number in numbers]
            return torch.stack(scalars).view(tensor.shape) if tensor.dim() else scalars[0]

    def compute(self, values: Sequence[Pending]) -> list[torch.Tensor]:
        raise CannotLower("its decomposition needs the values of its operands")

    def call_now(self, target: Any, args: Arguments, kwargs: Keywords, kind: Kind) -> Any:
        raise CannotLower("its decomposition needs the values of its operands")


class _Expanding(threading.local):
    expander: _Expander


_thread = _Expanding()


def expand(
    op: Op,
    function: Callable[..., Any],
    target: Target,
    symbols: Symbols | None,
    extra: Sequence[Value] = (),
) -> Graph | None:
    """Traces `function` in the op's place, and returns its graph, or None if it declines. It is
    called with the op's arguments, after a tensor for each `extra` input."""
    expander = _thread.expander = _Expander(op, target, symbols)
    inputs: list[Pending] = []

    def tensor_for(leaf: Any) -> Any:
        if type(leaf) is not Value:
            return symbols.to_torch(leaf) if symbols else leaf
        inputs.append(Pending(leaf.type))
        return expander.wrap(inputs[-1])

    def listed(argument: Any) -> Any:
        return list(argument) if type(argument) is tuple else argument

    with torch_private.plain_eager(), warnings.catch_warnings(action="ignore"):
        args, kwargs = map_arguments(tensor_for, (*extra, *op.args), op.kwargs)
        with expander.capturing:
            found = function(*map(listed, args), **{k: listed(v) for k, v in kwargs.items()})
            if found is NotImplemented:
                return None
            flat = leaves(host.as_nested(found, lambda result: result))
            results = [x for i, x in enumerate(flat) if i not in op.absent] if op.results else []
            results = [
                _with_type(x, value.type) for x, value in zip(results, op.results, strict=True)
            ]
        outputs = [expander.value(result) for result in results]
    return Extraction(nodes_behind(outputs, expander.effects), inputs).graph(outputs)


def _with_type(result: Any, type: TensorType) -> Any:
    """Casts and reshapes a result to the op's recorded type. Decompositions may stray from it."""
    shape = torch_shape(type)
    if result is None or 0 in type.shape:
        return torch.zeros(shape, dtype=type.dtype)
    if Geometry.of(result).shape != type.shape and list(result.shape) != shape:
        if result.numel() != math.prod(shape):
            raise CannotLower("its decomposition gives another shape")
        result = result.reshape(shape)
    return result.to(type.dtype)


# For use inside a function that is being expanded


def result_types() -> list[TensorType]:
    return [result.type for result in _thread.expander.op.results]


def target_of(operand: torch.Tensor) -> Target:
    return recorder_of(operand).target


def has_f64(operand: torch.Tensor) -> bool:
    return torch.float64 in target_of(operand).dtypes


def torch_shape(type: TensorType) -> list[Any]:
    return list(map(torch_size, type.shape))


def torch_size(size: Any) -> Any:
    symbols = _thread.expander.symbols
    return symbols.to_torch(size) if symbols else size


def native(op: Any, *args: Any, shape: Sequence[Any] | None = None, dtype: Any = None) -> Any:
    """Records an op for the compiler as it is, with no decomposition. By default its result has the
    shape and the dtype of its first operand."""
    sizes = map(plain_number, args[0].shape if shape is None else shape)
    return opaque(op, args, [TensorType(tuple(sizes), dtype or args[0].dtype)])[0]


def opaque(target: Any, args: Arguments, types: Sequence[TensorType]) -> list[Any]:
    expander, geometries = _thread.expander, [Geometry.contiguous(type) for type in types]
    with torch_private.without_dispatch_modes():
        return expander.finish(expander.node(target, args, {}, Kind.PURE), geometries, geometries)


def check(failed: torch.Tensor, error: type[Exception], message: str) -> None:
    """Makes the call raise if any element of `failed` is true."""
    if failed.numel() != 0:
        assertion(Check(error, message), failed.any() if failed.dim() else failed)


def assertion(target: Callable[[torch.Tensor], None], operand: torch.Tensor) -> None:
    """Has the host call a function that may raise, once the operand is computed."""
    expander = _thread.expander
    expander.effects.append(expander.node(target, (operand,), {}, Kind.ASSERTION))
