"""Gathers and scatters. IREE does not check indices, so each is checked and then clamped.

All of them end in `_unsafe_index` or `scatter_rows`, which trust their indices.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from explorer.errors import OutOfRangeError
from explorer.lowering.dtypes import widened
from explorer.lowering.expansion import CannotLower, check, native, result_types, torch_shape
from explorer.lowering.primitives import GATHER_ROWS, SCATTER_ROWS, SEARCH, neutral_element
from explorer.lowering.rules.registry import Tensor, along, aten, fence, positions, rule


def in_range(index: Tensor, size: Any, wraps: bool = False) -> Tensor:
    """Checks the index and clamps it into range. With `wraps`, negatives count from the end."""
    if size == 0:
        raise CannotLower("it indexes an empty dimension")
    index = index.long()
    lowest = -size if wraps else 0
    bounds = f" for a dimension of size {size}" if isinstance(size, int) else ""
    check((index < lowest) | (index >= size), OutOfRangeError, f"index out of range{bounds}")
    if wraps:
        index = torch.where(index < 0, index + size, index)
    return torch.where(index < size, index, 0).clamp_min(0)


def _is_mask(index: Tensor) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _checked(x: Tensor, indices: list[Tensor]) -> list[Tensor]:
    return [i if i is None else in_range(i, x.shape[d], wraps=True) for d, i in enumerate(indices)]


class _Rows:
    """Advanced indexing restated on a matrix: the indexed dimensions become its rows."""

    def __init__(self, x: Tensor, indices: list[Tensor]) -> None:
        indexed = [d for d, index in enumerate(indices) if index is not None]
        others = [d for d in range(x.dim()) if d not in indexed]
        self.order = indexed + others
        self.moved = x.permute(self.order)
        rest = list(self.moved.shape[len(indexed) :])
        self.matrix = self.moved.reshape(math.prod(x.shape[d] for d in indexed), math.prod(rest))
        rows = functools.reduce(
            lambda total, d: total * x.shape[d] + indices[d], indexed[1:], indices[indexed[0]]
        )
        self.rows = rows.long().reshape(-1)
        self.picked_shape = [*rows.shape, *rest]
        # Adjacent indexed dimensions stay where they were; separated ones move to the front.
        start = indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0
        self.from_front = list(range(rows.dim())), list(range(start, start + rows.dim()))


@rule(aten._unsafe_index.Tensor)
def _gather(x: Tensor, indices: list[Tensor]) -> Tensor:
    view = _Rows(x, indices)
    shape = (view.rows.shape[0], view.matrix.shape[1])
    picked = native(GATHER_ROWS, view.matrix, view.rows, shape=shape)
    return picked.reshape(view.picked_shape).movedim(*view.from_front)


def _with_leading_dims(x: Tensor, indices: list[Tensor]) -> list[Tensor]:
    """Rewrites `x[:, :, i]` as `x[a, b, i]`, so that the scatter needs no transpose."""
    *leading, index = indices
    if index is None or len(indices) == x.dim() or any(each is not None for each in leading):
        return indices
    rank = len(leading) + index.dim()
    return [*(positions(x.shape[d], d, rank) for d in range(len(leading))), index]


def scatter_rows(x: Tensor, indices: list[Tensor], values: Tensor, combine: str) -> Tensor:
    view = _Rows(x, _with_leading_dims(x, indices))
    if view.rows.numel() == 0:
        return x
    shape = torch.empty(view.picked_shape).movedim(*view.from_front).shape
    values = values.reshape(values.shape[max(0, values.dim() - len(shape)) :])
    updates = values.to(x.dtype).expand(shape).movedim(*view.from_front[::-1])
    updates = updates.reshape(view.rows.shape[0], view.matrix.shape[1])
    written = native(SCATTER_ROWS, view.matrix, view.rows, updates, combine)
    return written.view(view.moved.shape).permute([view.order.index(d) for d in range(x.dim())])


@rule(aten.index.Tensor)
def _index(x: Tensor, indices: list[Tensor]) -> Tensor:
    return aten._unsafe_index(x, _checked(x, indices))


# PyTorch's decompositions hand the user's indices to `_unsafe_index_put`, so it is checked too.
@rule(aten.index_put.default, aten._index_put_impl.default, aten._unsafe_index_put.default)
def _index_put(
    x: Tensor, indices: list[Tensor], values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    given = [(d, index) for d, index in enumerate(indices) if index is not None]
    if not any(_is_mask(index) for _, index in given):
        return scatter_rows(x, _checked(x, indices), values, "sum" if accumulate else "replace")
    dim, mask = given[0]
    trailing = x.dim() - dim - mask.dim()
    if len(given) > 1 or math.prod(values.shape[: max(0, values.dim() - trailing)]) != 1:
        raise CannotLower("the number of values that it writes depends on a mask")
    if list(mask.shape) != list(x.shape[dim : dim + mask.dim()]):
        raise CannotLower("its mask does not fit")
    values = values.reshape(values.shape[max(0, values.dim() - trailing) :]).to(x.dtype)
    return torch.where(
        mask.bool().view(*mask.shape, *[1] * trailing), x + values if accumulate else values, x
    )


@rule(aten.embedding.default)
def _embedding(table: Tensor, ids: Tensor, *options: Any) -> Tensor:
    return aten._unsafe_index(table, [in_range(ids, table.shape[0])])


def _slices(x: Tensor, dim: int, index: Tensor) -> list[Tensor]:
    """Expands the index of `index_select` or `index_add` to advanced indices."""
    return [None] * (dim % x.dim()) + [in_range(index.reshape(-1), x.shape[dim])]


@rule(aten.index_select.default)
def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    x = torch.atleast_1d(x)
    return aten._unsafe_index(x, _slices(x, dim, index))


@rule(aten.take.default)
def _take(x: Tensor, index: Tensor) -> Tensor:
    return x.reshape(-1)[index.reshape(-1)]


@rule(aten.put.default)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.reshape(-1).index_put((index.reshape(-1),), source.reshape(-1), accumulate)


def _along(x: Tensor, dim: int, index: Tensor) -> list[Tensor]:
    """Expands the index of `gather` or `scatter` to advanced indices."""
    return [
        in_range(index, x.shape[d]) if d == dim % x.dim() else positions(size, d, x.dim())
        for d, size in enumerate(index.shape)
    ]


@rule(aten.gather.default)
def _gather_along(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    x, index = torch.atleast_1d(x, index)
    return aten._unsafe_index(x, _along(x, dim, index))


def _scatter_along(x: Tensor, dim: int, index: Tensor, source: Any, combine: str) -> Tensor:
    if index.numel() == 0:
        return x
    x, index = torch.atleast_1d(x, index)
    if isinstance(source, torch.Tensor):
        source = torch.atleast_1d(source)[tuple(slice(size) for size in index.shape)]
    else:
        source = torch.scalar_tensor(source, dtype=x.dtype)
    return scatter_rows(x, _along(x, dim, index), source, combine)


@rule(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter_op(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str = "") -> Tensor:
    combine = {"": "replace", "add": "sum", "multiply": "prod"}[reduce]
    return _scatter_along(x, dim, index, source, combine)


@rule(aten.scatter_add.default)
def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scatter_along(x, dim, index, source, "sum")


@rule(aten.scatter_reduce.two)
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if not include_self:
        neutral = neutral_element("sum" if reduce == "mean" else reduce, x.dtype)
        x = _scatter_along(x, dim, index, neutral, "replace")
    if reduce != "mean":
        return _scatter_along(x, dim, index, source, reduce)
    counts = _scatter_along(torch.full_like(x, int(include_self)), dim, index, 1, "sum")
    counts, total = counts.clamp_min(1), _scatter_along(x, dim, index, source, "sum")
    return total / counts if x.is_floating_point() else total // counts


@rule(aten.index_reduce.default)
def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: Any
) -> Tensor:
    source = torch.atleast_1d(source)
    spread = along(index, dim, source.dim()).expand(source.shape)
    return _scatter_reduce(x, dim, spread, source, reduce, **options)


def _write_slices(x: Tensor, dim: int, index: Tensor, source: Tensor, combine: str) -> Tensor:
    x = torch.atleast_1d(x)
    return scatter_rows(x, _slices(x, dim, index), source, combine)


@rule(aten.index_add.default)
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    return _write_slices(x, dim, index, source if alpha == 1 else source * alpha, "sum")


@rule(aten.index_copy.default)
def _index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _write_slices(x, dim, index, source, "replace")


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """Accepts negative indices, unlike `index_add` and `index_copy`."""
    x = torch.atleast_1d(x)
    value = value if isinstance(value, torch.Tensor) else torch.scalar_tensor(value, dtype=x.dtype)
    return _index_put(x, [None] * (dim % x.dim()) + [index.reshape(-1)], value)


@rule(aten.max_unpool2d.default, aten.max_unpool3d.default)
def _unpool(x: Tensor, indices: Tensor, size: list[Any], *window: Any) -> Tensor:
    x, indices = x.flatten(-len(size)), indices.flatten(-len(size))
    return x.new_zeros(*x.shape[:-1], math.prod(size)).scatter(-1, indices, x)


@rule(aten.masked_scatter.default)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = torch_shape(result_types()[0])
    mask = mask.expand(shape).reshape(-1)
    indices = in_range(torch.where(mask, mask.cumsum(0) - 1, 0), source.numel())
    return torch.where(
        mask, aten._unsafe_index(source.reshape(-1), [indices]), x.expand(shape).reshape(-1)
    )


@rule(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _searchsorted(
    sequence: Tensor, x: Any, *, right: bool = False, sorter: Tensor = None, **options: Any
) -> Tensor:
    """Uses eager's exact binary search, so that NaNs and unsorted input give the same result."""
    if sequence.numel() == 0:
        return torch.zeros(torch_shape(result_types()[0]))
    dtype = torch.result_type(sequence, x)
    x = x if isinstance(x, torch.Tensor) else torch.scalar_tensor(x, dtype=dtype)
    if sorter is not None:
        sequence = sequence.gather(-1, sorter)
    rows = math.prod(sequence.shape[:-1])
    columns = x.shape[-1] if sequence.dim() > 1 else x.numel()
    sequence = sequence.to(dtype).to(widened(dtype)).reshape(rows, sequence.shape[-1])
    x = x.to(dtype).to(widened(dtype)).reshape(rows, columns)
    is_right = right or options.get("side") == "right"
    return native(SEARCH, fence(sequence), x, is_right, shape=x.shape, dtype=torch.int32)


@rule(aten.bucketize.Tensor, aten.bucketize.Scalar)
def _bucketize(x: Any, boundaries: Tensor, **options: Any) -> Tensor:
    return _searchsorted(boundaries, x, **options)


@rule(aten.embedding_dense_backward.default)
def _embedding_gradient(
    gradient: Tensor, ids: Tensor, count: Any, padding: Any, scale_by_frequency: bool
) -> Tensor:
    """Skips the padding index and any id that is out of range, as eager does."""
    ids = ids.reshape(-1).long()
    rows = gradient.reshape(ids.shape[0], gradient.shape[-1])
    is_used = (ids >= 0) & (ids < count) & (ids != padding)
    ids = torch.where(is_used, ids, 0)
    if scale_by_frequency:
        uses = scatter_rows(rows.new_zeros(count), [ids], is_used, "sum")
        rows = rows / aten._unsafe_index(uses, [ids]).unsqueeze(1)
    rows = torch.where(is_used.unsqueeze(1), rows, 0)
    return scatter_rows(rows.new_zeros(count, rows.shape[1]), [ids], rows, "sum")
