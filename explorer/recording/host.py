"""Runs one op of a graph in eager PyTorch."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from explorer.graph import Graph, Op, Sizes, TensorType, Value, leaves, map_arguments, resolve
from explorer.recording import memory
from explorer.recording.geometry import Geometry


@dataclass(frozen=True)
class Blank:
    """An operand whose values do not matter, only its layout: the tensor that `normal_` fills."""

    geometry: Geometry

    def __repr__(self) -> str:
        return f"blank {self.geometry.type}"


class GeneratorRef:
    """A reference to a graph's random generator. It is weak until `keep` is called."""

    def __init__(self, generator: torch.Generator) -> None:
        self.find: Callable[[], Any] = weakref.ref(generator)

    def keep(self, generator: torch.Generator) -> None:
        self.find = lambda: generator

    def __repr__(self) -> str:
        return "generator"


def generators_of(ops: Sequence[Op]) -> list[torch.Generator]:
    """Returns the default generator, and each other one that the ops draw from."""
    constants = (x for op in ops for x in leaves((op.args, *op.kwargs.values())))
    found = {x.find() for x in constants if type(x) is GeneratorRef}
    return [torch.default_generator, *(x for x in found if x is not None)]


def as_contiguous(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor in the form of a graph's values: contiguous, at storage offset 0."""
    if tensor.layout != torch.strided:
        return tensor
    if tensor.is_conj() or tensor.is_neg() or not tensor.is_contiguous():
        tensor = tensor.resolve_conj().resolve_neg().contiguous()
    return tensor.clone() if tensor.storage_offset() else tensor


def with_dim_order(tensor: torch.Tensor, order: Sequence[int] | None) -> torch.Tensor:
    """Returns a copy with this dim order in memory, or the tensor itself if `order` is None."""
    if order is None:
        return tensor
    return torch.empty_permuted(tensor.shape, tuple(order), dtype=tensor.dtype, device="cpu").copy_(
        tensor
    )


def run(op: Any, fetch: Callable[[Any], Any], sizes: Sizes) -> list[torch.Tensor]:
    """Returns the op's results. `fetch` maps an operand to its tensor, and a constant to itself."""
    results = leaves(as_nested(call(op, fetch, sizes), lambda result: result))
    try:
        return [
            as_contiguous(x) for i, x in enumerate(results) if i not in op.absent and x is not None
        ]
    except RuntimeError as error:
        memory.raise_if_out_of_memory(error, _result_types(op), op.source)
        raise


def call(op: Any, fetch: Callable[[Any], Any], sizes: Sizes) -> Any:
    def realize(leaf: Any) -> Any:
        if type(leaf) is Blank:
            layout = leaf.geometry.map(lambda dim: resolve(dim, sizes))
            return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype)
        if type(leaf) is GeneratorRef:
            return leaf.find()
        return resolve(fetch(leaf), sizes)

    try:
        args, kwargs = map_arguments(realize, op.args, op.kwargs)
        regions = (functools.partial(_run_region, region, sizes) for region in op.regions)
        return op.target(*regions, *args, **kwargs)
    except (RuntimeError, MemoryError) as error:
        memory.raise_if_out_of_memory(error, _result_types(op), op.source)
        raise


def _run_region(region: Graph, sizes: Sizes, *given: torch.Tensor) -> list[torch.Tensor]:
    tensors = dict(zip(region.inputs, given, strict=True))
    for op in region.ops:
        results = run(op, lambda x: tensors[x] if type(x) is Value else x, sizes)
        tensors.update(zip(op.results, results, strict=True))
    return [tensors[value] for value in region.outputs]


def _result_types(op: Any) -> Sequence[TensorType]:
    return [value.type for value in op.results] if type(op) is Op else op.types


def as_nested(results: Any, convert: Callable[[Any], Any]) -> Any:
    """Maps `convert` over an op's results, keeping their lists and tuples."""
    if isinstance(results, tuple | list) and type(results) is not Geometry:
        converted = [as_nested(result, convert) for result in results]
        return converted if isinstance(results, list) else tuple(converted)
    return None if results is None else convert(results)


@dataclass(frozen=True)
class Builtin:
    """An op that is not PyTorch's. If it has regions, `function` takes them first, as callables."""

    name: str
    function: Callable[..., Any]

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)
