"""A kernel's call as an op of a recorded graph."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from explorer.graph import Frame, Kind, Op, TensorType, Value, leaves, map_leaves
from explorer.language.frontend.specialization import Definition, keywords_for
from explorer.language.ir import KernelIr
from explorer.recording.geometry import Geometry
from explorer.recording.ops.recorder import Recorder

CALLED_AT = "\nIt was called at:"  # ends the error of a failed check; the call's line follows

_uses_references = contextvars.ContextVar("kernels run their references", default=False)


@contextlib.contextmanager
def references_only() -> Iterator[None]:
    """Makes each kernel that is called inside run its reference, as the eager oracle must."""
    token = _uses_references.set(True)
    try:
        yield
    finally:
        _uses_references.reset(token)


def uses_references() -> bool:
    return _uses_references.get()


def call_reference(
    definition: Definition, args: Sequence[Any], parameters: Mapping[str, Any]
) -> Any:
    with references_only():
        return definition.reference(*args, **keywords_for(definition.reference, parameters))


@dataclass(frozen=True)
class KernelCall:
    """The target of an op that runs a user's kernel. Eager PyTorch runs the reference for it."""

    definition: Definition
    parameters: Mapping[str, Any] = field(compare=False)
    ir: KernelIr = field(compare=False)
    results: tuple[TensorType, ...]
    is_tuple: bool  # whether the reference returns its tensors in a tuple
    fingerprint: str  # of the IR
    # Whether the globals that were compiled in still have their values.
    is_current: Callable[[], bool] = field(default=lambda: True, compare=False)

    @property
    def name(self) -> str:
        return f"kernel.{self.ir.name}"

    @property
    def stacks(self) -> tuple[tuple[Frame, ...], ...]:
        return self.ir.stacks

    def __call__(self, *args: Any) -> Any:
        return call_reference(self.definition, args, self.parameters)

    def record(self, recorder: Recorder, args: tuple[Any, ...]) -> Any:
        geometries = tuple(map(Geometry.contiguous, self.results))
        node = recorder.node(self, args, {}, Kind.PURE)
        return recorder.finish(node, geometries if self.is_tuple else geometries[0], geometries)


def argument_types(op: Op) -> tuple[Any, ...]:
    """Returns an op's arguments, with a type in the place of each value."""
    return map_leaves(lambda x: x.type if type(x) is Value else x, op.args)


def differentiable(
    definition: Definition, run: Any, args: tuple[Any, ...], parameters: Mapping[str, Any]
) -> Any:
    """Returns `run(args, parameters)`, with the reference's gradient if one is needed."""
    tensors = [x for x in leaves(args) if isinstance(x, torch.Tensor)]
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return run(args, parameters)
    reference = functools.partial(call_reference, definition, parameters=parameters)
    run = functools.partial(run, parameters=parameters)
    return WithGradient.apply(run, reference, args, *tensors)


class WithGradient(torch.autograd.Function):
    """Runs the kernel forward, and differentiates its reference backward."""

    @staticmethod
    def forward(ctx: Any, run: Any, reference: Any, args: tuple[Any, ...], *tensors: Any) -> Any:
        template = map_leaves(lambda x: _TENSOR if torch.is_tensor(x) else x, args)
        ctx.reference = functools.partial(_filled_in, reference, template)
        ctx.save_for_backward(*tensors)
        return _filled_in(run, template, tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        is_twice = torch.is_grad_enabled()
        with torch.enable_grad():
            # Each is a view, so that a tensor that was passed twice gets a gradient for each use.
            tensors = [x.view_as(x) for x in ctx.saved_tensors]
            results = list(
                leaves(tuple(y) if isinstance(y := ctx.reference(tensors), tuple) else y)
            )
        pairs = [(y, g) for y, g in zip(results, gradients, strict=True) if y.requires_grad]
        wanted = [x for x in tensors if x.requires_grad]
        found = iter([None] * len(wanted))
        if pairs:
            outputs, seeds = zip(*pairs, strict=True)
            options = {"allow_unused": True, "create_graph": is_twice}
            found = iter(torch.autograd.grad(outputs, wanted, seeds, **options))  # type: ignore[arg-type]
        return None, None, None, *(next(found) if x.requires_grad else None for x in tensors)


_TENSOR = object()


def _filled_in(function: Any, template: tuple[Any, ...], tensors: Sequence[Any]) -> Any:
    remaining = iter(tensors)
    return function(map_leaves(lambda x: next(remaining) if x is _TENSOR else x, template))
