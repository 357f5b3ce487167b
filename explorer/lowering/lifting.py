"""Turns a number that changes from step to step, such as a learning rate, into an input."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from explorer.graph import Graph, Op, TensorType, Value
from explorer.lowering.dtypes import widened
from explorer.lowering.expansion import result_types
from explorer.recording.shapes import schemas

aten: Any = torch.ops.aten


def _slice(x: Any, dim: int, start: Any, end: Any, step: int) -> Any:
    size = x.shape[dim]
    first = 0 if start is None else torch.where(start < 0, start + size, start).clamp(0, size)
    return x.index_select(dim, first + step * torch.arange(result_types()[0].shape[dim]))


def _select(x: Any, dim: int, index: Any) -> Any:
    return x.index_select(dim, (index % x.shape[dim]).view(1)).squeeze(dim)


def _add(a: Any, b: Any, alpha: Any) -> Any:
    return a + _times(b, alpha)


def _subtract(a: Any, b: Any, alpha: Any) -> Any:
    return a - _times(b, alpha)


def _filled(size: Any, value: Any, *options: Any) -> Any:
    return value.expand(size)


# For each op: the parameters that may be lifted, and the op in terms of tensors for them.
_FORMS: dict[Any, tuple[tuple[str, ...], Any]] = {
    op: (names, form)
    for ops, names, form in [
        ((aten.add.Tensor, aten.add.Scalar), ("other", "alpha"), _add),
        ((aten.sub.Tensor, aten.sub.Scalar), ("other", "alpha"), _subtract),
        ((aten.rsub.Scalar,), ("other", "alpha"), lambda a, b, alpha: _subtract(b, a, alpha)),
        ((aten.mul.Tensor, aten.mul.Scalar), ("other",), lambda a, b: a * b),
        ((aten.div.Tensor, aten.div.Scalar), ("other",), lambda a, b: a / b),
        ((aten.addcmul.default,), ("value",), lambda a, b, c, value: a + value * b * c),
        ((aten.addcdiv.default,), ("value",), lambda a, b, c, value: a + value * b / c),
        ((aten.lerp.Scalar,), ("weight",), torch.lerp),
        ((aten.clamp.default,), ("min", "max"), torch.clamp),
        ((aten.full.default,), ("fill_value",), _filled),
        ((aten.slice.Tensor,), ("start", "end"), _slice),
        ((aten.select.int,), ("index",), _select),
    ]
    for op in ops
}


def _times(x: Any, alpha: Any) -> Any:
    return x * alpha if isinstance(alpha, torch.Tensor) or alpha != 1 else x


def is_flag(op: Op) -> bool:
    """Whether the op fills a tensor with a Python bool, such as a loop's stopping condition."""
    return op.target is aten.full.default and type(op.args[1]) is bool


def _liftable_arguments(op: Op) -> Iterator[tuple[int | str, str]]:
    """Yields the position or keyword, and the name, of each number that could be lifted."""
    if op.target in _FORMS and (op.results[0].type.dtype != torch.bool or is_flag(op)):
        for position, (name, *_) in enumerate(schemas.parameters(op.target)):
            place = position if position < len(op.args) else name
            number = op.args[position] if position < len(op.args) else op.kwargs.get(name)
            if name in _FORMS[op.target][0] and (type(number) in (int, float) or is_flag(op)):
                yield place, name


def places(op: Op) -> list[int | str]:
    """Returns the position or keyword of each number that could be lifted."""
    return [place for place, _ in _liftable_arguments(op)]


def numbers(op: Op) -> tuple[Any, ...]:
    return tuple(op.args[p] if isinstance(p, int) else op.kwargs[p] for p in places(op))


def number_dtype(op: Op) -> torch.dtype:
    """Returns the dtype in which eager would use the op's numbers."""
    dtype = op.results[0].type.dtype
    is_index = schemas.role(op.target) is schemas.Role.VIEW
    return widened(dtype) if dtype.is_floating_point and not is_index else torch.int64


def lifted_form(op: Op, offset: int) -> Callable[..., Any]:
    """Returns the op as a function that also takes a vector, with its numbers at `offset`."""
    names: Sequence[str] = [name for _, name in _liftable_arguments(op)]

    def form(vector: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = schemas.bind(op.target, args, kwargs)
        if vector.is_floating_point():
            arguments = {
                k: x.to(vector.dtype) if torch.is_tensor(x) else x for k, x in arguments.items()
            }
        arguments.update({name: vector[offset + i] for i, name in enumerate(names)})
        return _FORMS[op.target][1](*arguments.values())

    return form


@dataclass(frozen=True)
class LiftedNumbers:
    """The ops whose numbers are passed in, and where each op's numbers are."""

    vectors: Mapping[torch.dtype, Value] = field(default_factory=dict)
    offsets: Mapping[int, int] = field(default_factory=dict)  # by handle

    @classmethod
    def of(cls, graph: Graph, handles: Collection[int]) -> LiftedNumbers:
        lengths: dict[torch.dtype, int] = {}
        offsets = {}
        for handle in sorted(handles):
            dtype = number_dtype(graph.ops[handle])
            offsets[handle] = lengths.get(dtype, 0)
            lengths[dtype] = offsets[handle] + len(numbers(graph.ops[handle]))
        return cls({dtype: Value(TensorType((n,), dtype)) for dtype, n in lengths.items()}, offsets)

    def gather(self, graph: Graph) -> list[torch.Tensor]:
        """Returns the input vectors for a graph that differs from the plan only in numbers."""
        found: dict[torch.dtype, list[Any]] = {dtype: [] for dtype in self.vectors}
        for handle in self.offsets:
            found[number_dtype(graph.ops[handle])] += numbers(graph.ops[handle])
        return [torch.tensor(listed, dtype=dtype) for dtype, listed in found.items()]
