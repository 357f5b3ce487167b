"""Large broadcast inputs. A graph takes one at its stored size and expands it, to avoid a copy."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace

import torch

from explorer.graph import Dim, Graph, Op, Value
from explorer.recording import torch_private
from explorer.recording.ops.pending import numbered

LARGE = 2**20  # bytes, from which a tensor is not copied at its expanded size


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a large tensor's view with size 1 on each stride-0 axis, or else the tensor."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or 0 not in tensor.stride() or tensor.nbytes < LARGE or not tensor.is_cpu:
        return tensor
    shape = tuple(n if step else 1 for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    with torch_private.plain_eager():
        return (
            tensor if shape == tensor.shape else tensor.detach().as_strided(shape, tensor.stride())
        )


def with_unexpanded_inputs(graph: Graph, shapes: Mapping[Value, tuple[Dim, ...]]) -> Graph:
    """Returns a graph that takes these inputs in smaller shapes, and begins by expanding them."""
    small = {x: Value(x.type._replace(shape=shape)) for x, shape in shapes.items()}
    first_users = {x: op for op in reversed(graph.ops) for x in op.operands}
    expand = torch.ops.aten.expand.default
    expands = (
        Op(torch_private.op_name(expand), (small[x], x.type.shape), (x,), target=expand,
           sources=first_users[x].sources if x in first_users else ())
        for x in small
    )  # fmt: skip
    return replace(
        numbered(replace(graph, ops=(*expands, *graph.ops)), itertools.count()),
        inputs=tuple(small.get(x, x) for x in graph.inputs),
        names={small.get(x, x): name for x, name in graph.names.items()},
        weights=frozenset(small.get(x, x) for x in graph.weights),
    )
