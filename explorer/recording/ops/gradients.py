"""Gives an op that autograd does not know the gradient of its reference."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from explorer.graph import leaves, map_leaves


def needs_gradient(args: tuple[Any, ...]) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in leaves(args))


def with_gradient(run: Any, reference: Any, args: tuple[Any, ...]) -> Any:
    """Returns `run(args)`, with the gradient of `reference(args)` if one is needed."""
    if not needs_gradient(args):
        return run(args)
    return _WithGradient.apply(run, reference, args, *filter(torch.is_tensor, leaves(args)))


class _WithGradient(torch.autograd.Function):
    """Runs the op forward, and differentiates its reference backward."""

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
