"""An arbitrary Python function as one opaque node of the graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from explorer.errors import ExplorerError
from explorer.graph import Kind, leaves, map_arguments
from explorer.recording import torch_private
from explorer.recording.geometry import plain_number
from explorer.recording.host import as_nested
from explorer.recording.ops.guards import same_values
from explorer.recording.ops.tensor import LazyTensor, recorder_of
from explorer.recording.shapes import inference
from explorer.recording.structure import flatten, unflatten
from explorer.recording.tracing.call import active_tracer


@dataclass(frozen=True, eq=False)
class PythonCall:
    """One call of a user's function, as a function of the tensors among its arguments."""

    function: Callable[..., Any]
    structure: Any
    name: str

    def __call__(self, *operands: Any) -> Any:
        copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in operands]
        args, kwargs = unflatten(self.structure, copies)
        results = self.function(*args, **kwargs)
        for before, after in zip(operands, copies, strict=True):
            if isinstance(before, torch.Tensor) and not same_values(before, after):
                raise ExplorerError(
                    f"{self.name} wrote to one of its arguments, which the graph cannot see. "
                    "Return the new values instead."
                )
        return as_nested(results, self._as_tensor)

    def _as_tensor(self, result: Any) -> torch.Tensor:
        if isinstance(result, torch.Tensor):
            return result.detach().clone()
        if isinstance(result, numpy.ndarray | numpy.generic):
            return torch.from_numpy(numpy.array(result, order="C"))
        if isinstance(result, bool | int | float | complex):
            return torch.tensor(result)
        raise ExplorerError(
            f"{self.name} returned a {type(result).__name__}. A Python op returns tensors, NumPy "
            "arrays or numbers, alone or in a tuple, or None."
        )


class PythonOp:
    """A function marked `@python_op`."""

    def __init__(self, function: Callable[..., Any], returns: Callable[..., Any] | None) -> None:
        functools.update_wrapper(self, function)
        self._function, self._returns = function, returns
        self._name = f"python.{getattr(function, '__name__', type(function).__name__)}"
        self.gradient: PythonOp | None = None

    def backward(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Sets the gradient: `function(*output_gradients, *args, **kwargs)` returns one
        gradient, or None, for each tensor among the arguments."""
        self.gradient = PythonOp(function, None)
        return function

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        operands: list[Any] = []
        structure = flatten((args, kwargs), _is_operand, operands)
        call = PythonCall(self._function, structure, self._name)
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in operands):
            return _Differentiable.apply(self, call, *operands)
        return self.run(call, operands)

    def run(self, call: PythonCall, operands: Any) -> Any:
        lazy = (recorder_of(x) for x in operands if type(x) is LazyTensor)
        recorder = active_tracer() or next((r for r in lazy if r.is_open), None)
        if recorder is None:
            return call(*(x.detach() if isinstance(x, torch.Tensor) else x for x in operands))
        with recorder.recording(), torch_private.without_dispatch_modes():
            operands = tuple(map(recorder.own, operands))
            if self._returns is None:
                return recorder.call_now(call, operands, {}, Kind.PYTHON)
            described, _ = map_arguments(recorder.describe, operands, {})
            results = inference.promised(self._promise(call), described, recorder.symbols)
            node = recorder.node(call, operands, {}, Kind.PYTHON)
            recorder.effects.append(node)
            return recorder.finish(node, results, [g for g in leaves(results) if g is not None])

    def _promise(self, call: PythonCall) -> Callable[..., Any]:
        def promise(*operands: Any) -> Any:
            assert self._returns is not None
            args, kwargs = unflatten(call.structure, operands)
            return self._returns(*args, **kwargs)

        return promise


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: PythonOp, call: PythonCall, *operands: Any) -> Any:
        ctx.op, ctx.call = op, call
        ctx.numbers = [None if isinstance(x, torch.Tensor) else x for x in operands]
        ctx.save_for_backward(*(x for x in operands if isinstance(x, torch.Tensor)))
        results = op.run(call, operands)
        return tuple(results) if isinstance(results, list) else results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if ctx.op.gradient is None:
            raise ExplorerError(
                f"{ctx.call.name} has no backward. Give it one with @function.backward, or call "
                "it on detached tensors."
            )
        saved = iter(ctx.saved_tensors)
        operands = [next(saved) if number is None else number for number in ctx.numbers]
        args, kwargs = unflatten(ctx.call.structure, operands)
        found = ctx.op.gradient(*gradients, *args, **kwargs)
        each = iter(found if isinstance(found, tuple | list) else [found])
        return None, None, *(next(each, None) if number is None else None for number in ctx.numbers)


def python_op(
    function: Callable[..., Any] | None = None, /, *, returns: Callable[..., Any] | None = None
) -> Any:
    """Keeps a function as one node, which is called with real tensors on each execution.

    The shapes of its results are learnt by calling it as it is recorded. To avoid that, give
    `returns`: a function of the same arguments, such as `torch.empty_like`, that is run on shapes.
    """
    if function is None:
        return functools.partial(python_op, returns=returns)
    return PythonOp(function, returns)


def _is_operand(thing: object) -> bool:
    return isinstance(thing, torch.Tensor) or plain_number(thing) is not thing
