"""Runs recorded ops in float64, to tell which of two results that differ is the nearer to exact."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from explorer.graph import Graph, Op, Sizes, Value, map_arguments
from explorer.recording import host, torch_private


def in_float64(
    ops: Sequence[Op], given: Mapping[Value, torch.Tensor], wanted: Sequence[Value], sizes: Sizes
) -> list[torch.Tensor]:
    """Returns the `wanted` values. Each one that the ops do not compute is taken from `given`."""
    known: dict[Value, torch.Tensor] = {}

    def fetch(leaf: Any) -> Any:
        if type(leaf) is not Value:
            return leaf
        return known[leaf] if leaf in known else given[leaf].to(_widened(leaf.type.dtype))

    def fetch_as_recorded(leaf: Any) -> Any:
        return fetch(leaf).to(leaf.type.dtype) if type(leaf) is Value else leaf

    with torch_private.plain_eager():
        for op, dead in Graph((), tuple(ops), ()).last_uses().items():
            results = _try_widened(op, fetch, sizes) or host.run(op, fetch_as_recorded, sizes)
            for value, result in zip(op.results, results, strict=False):
                known[value] = result.to(_widened(result.dtype))
            for value in set(dead).difference(wanted):
                known.pop(value, None)
        return [fetch(value) for value in wanted]


def _try_widened(op: Op, fetch: Any, sizes: Sizes) -> list[torch.Tensor] | None:
    """Returns None for an op that reads bits, or that has no kernel for float64."""
    if op.target is torch.ops.aten.view.dtype:
        return None
    try:
        return host.run(_widened_op(op), fetch, sizes)
    except (RuntimeError, AssertionError, TypeError):
        return None


def _widened_op(op: Op) -> Op:
    args, kwargs = map_arguments(_widened, op.args, op.kwargs)
    regions = tuple(replace(x, ops=tuple(map(_widened_op, x.ops))) for x in op.regions)
    return replace(op, args=args, kwargs=kwargs, regions=regions)


def _widened(leaf: Any) -> Any:
    """Returns the widest dtype of the same kind. Anything but a dtype stays as it is."""
    if not isinstance(leaf, torch.dtype) or leaf.itemsize == 1:  # float8 is rounding on purpose
        return leaf
    return (
        torch.float64 if leaf.is_floating_point else torch.complex128 if leaf.is_complex else leaf
    )
