"""Pooling, forward and backward."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from explorer.lowering.expansion import native, result_types, torch_shape
from explorer.lowering.primitives import neutral_element
from explorer.lowering.rules.registry import RULES, Tensor, aten, fence, positions, rule
from explorer.lowering.rules.windows import Ints, pad, patches_of
from explorer.recording.shapes.schemas import per_axis

_FEW_TAPS = 9  # a window of up to this many elements is unrolled


class _Windows:
    """The windows of a pooling op over the last dimensions of `x`."""

    def __init__(
        self,
        x: Tensor,
        output_sizes: Ints,
        kernel: Any,
        stride: Any,
        padding: Any,
        dilation: Any = 1,
    ) -> None:
        self.rank = rank = len(output_sizes)
        self.output_sizes, self.sizes = output_sizes, x.shape[-rank:]
        self.kernel, self.stride = per_axis(kernel, rank), per_axis(stride or kernel, rank)
        self.padding, self.dilation = per_axis(padding, rank), per_axis(dilation, rank)
        self.dims = list(range(-rank, 0))

    def patches(self, x: Tensor, fill: Any) -> Tensor:
        return patches_of(
            self.padded(x, fill), self.kernel, self.stride, self.dilation, self.output_sizes
        )

    def taps(self, x: Tensor, fill: Any) -> Iterator[Tensor]:
        """Yields, for each offset in the window, the element that every window has there."""
        x = self.padded(x, fill)
        for tap in itertools.product(*map(range, self.kernel)):
            axes = zip(tap, self.dilation, self.stride, self.output_sizes, strict=True)
            yield x[(..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes))]

    @property
    def tile_the_input(self) -> bool:
        """Whether the windows tile the input with no overlap or gap, apart from a remainder."""
        axes = zip(self.output_sizes, self.kernel, self.sizes, strict=True)
        touch = self.kernel == self.stride and not any(self.padding) and max(self.dilation) == 1
        return all(n * k <= size for n, k, size in axes) and touch

    def padded(self, x: Tensor, fill: Any) -> Tensor:
        axes = zip(self.output_sizes, self.stride, self.kernel, self.dilation, strict=True)
        needed = [(n - 1) * s + (k - 1) * d + 1 for n, s, k, d in axes]
        after = [needed[d] - self.padding[d] - self.sizes[d] for d in range(self.rank)]
        return pad(x, self.padding, after, fill)

    def flat_indices(self) -> Tensor:
        """Returns the flat input index of each element of each window; -1 for padding."""
        return self.patches(torch.arange(math.prod(self.sizes)).view(self.sizes), -1)

    def covering(self) -> Iterator[tuple[list[Tensor], Tensor]]:
        """Yields, for each input position, a window that may cover it and whether it does."""
        options = [list(self._covering(d)) for d in range(self.rank)]
        for choice in itertools.product(*options):
            windows, holds = zip(*choice, strict=True)
            yield list(windows), functools.reduce(torch.logical_and, holds)

    def _covering(self, d: int) -> Iterator[tuple[Tensor, Tensor]]:
        place = positions(self.sizes[d], d, self.rank) + self.padding[d]
        reach = (self.kernel[d] - 1) * self.dilation[d] + 1
        for back in range(-(-reach // self.stride[d])):
            window = place // self.stride[d] - back
            exists = (window >= 0) & (window < self.output_sizes[d])
            holds = exists & (place - window * self.stride[d] < reach)
            yield window.clamp(0, self.output_sizes[d] - 1), holds

    def at(self, pooled: Tensor, window: list[Tensor]) -> Tensor:
        return aten._unsafe_index(pooled, [None] * (pooled.dim() - self.rank) + window)


def _lowest(x: Tensor) -> Any:
    return neutral_element("amax", x.dtype)


def _max_pool(
    rank: int, x: Tensor, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False,
) -> Tensor:  # fmt: skip
    shape = torch_shape(result_types()[0])
    windows = _Windows(x, shape[-rank:], kernel, stride, padding, dilation)
    patches = windows.patches(x, _lowest(x))
    if rank == 2 and x.dim() == 4 and x.is_floating_point():
        options = (windows.kernel, windows.stride, [0, 0], windows.dilation, False)
        padded = windows.padded(x, _lowest(x))
        values = native(aten.max_pool2d.default, padded, *options, shape=shape)
    else:
        values = patches.amax(windows.dims)
    if math.prod(windows.kernel) <= _FEW_TAPS and result_types()[0].is_static:
        return values, _argmax_tap_by_tap(x, values, windows)
    return values, _argmax_indices(values, patches, windows.flat_indices(), rank)


def _argmax_tap_by_tap(x: Tensor, values: Tensor, windows: _Windows) -> Tensor:
    """Computes the same as `_argmax_indices`, in one elementwise pass."""
    own = torch.arange(math.prod(windows.sizes), dtype=torch.int32).view(windows.sizes)
    taps = zip(windows.taps(x, _lowest(x)), windows.taps(own, -1), strict=True)
    chosen = torch.full(values.shape, -1, dtype=torch.int32)
    for tap, place in taps:
        chosen = torch.where(((tap == values) & (chosen < 0)) | (tap != tap), place, chosen)
    return chosen.long()


def _argmax_indices(values: Tensor, patches: Tensor, flat_indices: Tensor, rank: int) -> Tensor:
    """Returns the index of each maximum. As in eager, it is the first tie or the last NaN."""
    dims = list(range(-rank, 0))
    found = (patches == values[(..., *[None] * rank)]) & (flat_indices >= 0)
    first = torch.where(found, flat_indices, torch.iinfo(torch.int32).max).amin(dims)
    return torch.where(
        values.isnan(), torch.where(patches.isnan(), flat_indices, 0).amax(dims), first
    )


def _max_pool_backward(
    rank: int, gradient: Tensor, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any,
    ceil_mode: bool, chosen: Tensor,
) -> Tensor:  # fmt: skip
    windows = _Windows(x, gradient.shape[-rank:], kernel, stride, padding, dilation)
    if result_types()[0].is_static and windows.tile_the_input:
        return _max_pool_backward_tiled(gradient, chosen, windows)
    own = torch.arange(math.prod(windows.sizes)).view(windows.sizes)
    terms = (
        torch.where(holds & (windows.at(chosen, window) == own), windows.at(gradient, window), 0)
        for window, holds in windows.covering()
    )
    return functools.reduce(torch.add, terms)


def _max_pool_backward_tiled(gradient: Tensor, chosen: Tensor, windows: _Windows) -> Tensor:
    """Serves windows that do not overlap. Its innermost loop is too short to vectorize, so fences
    keep other work from fusing into it."""
    rank, lead = windows.rank, gradient.shape[: -windows.rank]
    spaced = [*lead, *(n for count in windows.output_sizes for n in (count, 1))]
    own: Tensor = sum(
        (positions(count, 2 * d, 2 * rank) * size + positions(size, 2 * d + 1, 2 * rank))
        * math.prod(windows.sizes[d + 1 :])
        for d, (count, size) in enumerate(zip(windows.output_sizes, windows.kernel, strict=True))
    )
    covered = [
        count * size for count, size in zip(windows.output_sizes, windows.kernel, strict=True)
    ]
    is_chosen = fence(chosen.int()).reshape(spaced) == own.int()
    spread = torch.where(is_chosen, gradient.reshape(spaced), 0).reshape(*lead, *covered)
    left_over = [size - n for size, n in zip(windows.sizes, covered, strict=True)]
    return pad(fence(spread), [0] * rank, left_over)


def _divisors(windows: _Windows, count_include_pad: bool, divisor: int | None) -> Any:
    if divisor:
        return divisor
    total = 1
    for d, size in enumerate(windows.sizes):
        padding, margin = windows.padding[d], windows.padding[d] if count_include_pad else 0
        start = positions(windows.output_sizes[d], d, windows.rank) * windows.stride[d] - padding
        end = (start + windows.kernel[d]).clamp_max(size + margin)
        total = total * (end - start.clamp_min(-margin))
    return total


def _average_pool(
    rank: int, x: Tensor, kernel: Any, stride: Any = (), padding: Any = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor: int | None = None,
) -> Tensor:  # fmt: skip
    windows = _Windows(x, torch_shape(result_types()[0])[-rank:], kernel, stride, padding)
    totals = windows.patches(x, 0).sum(windows.dims)
    rounding = None if x.is_floating_point() else "trunc"
    return totals.div(_divisors(windows, count_include_pad, divisor), rounding_mode=rounding)


def _average_pool_backward(
    rank: int, gradient: Tensor, x: Tensor, kernel: Any, stride: Any, padding: Any, ceil_mode: bool,
    count_include_pad: bool, divisor: int | None,
) -> Tensor:  # fmt: skip
    windows = _Windows(x, gradient.shape[-rank:], kernel, stride, padding)
    share = gradient / _divisors(windows, count_include_pad, divisor)
    terms = (
        torch.where(holds, windows.at(share, window), 0) for window, holds in windows.covering()
    )
    return functools.reduce(torch.add, terms)


def _adaptive_members(size: Any, count: Any) -> Tensor:
    """Returns a [count, size] mask of the positions that each adaptive window covers."""
    window, place = positions(count, 0, 2), positions(size, 1, 2)
    return (place >= window * size // count) & (place * count < (window + 1) * size)


def _adaptive_average(x: Tensor, sizes: Ints, output_sizes: Ints, backward: bool) -> Tensor:
    for dim, (size, count) in enumerate(zip(sizes, output_sizes, strict=True), -len(sizes)):
        members = _adaptive_members(size, count)
        lengths = members.sum(1)
        x = x.movedim(dim, -1)
        if backward:
            x = torch.where(members, (x / lengths).unsqueeze(-1), 0).sum(-2)
        elif statically_known_true(size % count == 0):
            x = x.unflatten(-1, (count, size // count)).mean(-1)
        else:
            x = torch.where(members, x.unsqueeze(-2), 0).sum(-1) / lengths
        x = x.movedim(-1, dim)
    return x


@rule(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def _adaptive_average_pool(x: Tensor, output_sizes: Ints) -> Tensor:
    return _adaptive_average(x, x.shape[-len(output_sizes) :], output_sizes, backward=False)


def _adaptive_average_backward(rank: int, gradient: Tensor, x: Tensor) -> Tensor:
    return _adaptive_average(gradient, x.shape[-rank:], gradient.shape[-rank:], backward=True)


@rule(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _adaptive_max_pool(x: Tensor, output_sizes: Ints) -> Tensor:
    rank = len(output_sizes)
    flat_indices = torch.arange(math.prod(x.shape[-rank:])).view(x.shape[-rank:])
    indices = []
    for d, (size, count) in enumerate(zip(x.shape[-rank:], output_sizes, strict=True)):
        window = positions(count, d, 2 * rank)
        last = ((window + 1) * size - 1) // count  # a short window repeats its last element
        steps = positions(torch.sym_min(size, size // count + 2), rank + d, 2 * rank)
        indices.append(torch.minimum(window * size // count + steps, last))
    patches = aten._unsafe_index(x, [None] * (x.dim() - rank) + indices)
    values = patches.amax(list(range(-rank, 0)))
    return values, _argmax_indices(values, patches, aten._unsafe_index(flat_indices, indices), rank)


def _adaptive_max_backward(rank: int, gradient: Tensor, x: Tensor, chosen: Tensor) -> Tensor:
    flat = torch.zeros_like(x).flatten(-rank)
    return flat.scatter_add(-1, chosen.flatten(-rank), gradient.flatten(-rank))


for _rank in (2, 3):
    _by_name: dict[str, Callable[..., Any]] = {
        f"max_pool{_rank}d_with_indices": _max_pool,
        f"max_pool{_rank}d_with_indices_backward": _max_pool_backward,
        f"avg_pool{_rank}d": _average_pool,
        f"avg_pool{_rank}d_backward": _average_pool_backward,
        f"_adaptive_avg_pool{_rank}d_backward": _adaptive_average_backward,
        f"adaptive_max_pool{_rank}d_backward": _adaptive_max_backward,
    }
    for _name, _function in _by_name.items():
        RULES[getattr(aten, _name).default] = functools.partial(_function, _rank)
