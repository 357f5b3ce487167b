"""Ops whose schemas are incomplete or misleading, rewritten as ops whose schemas are right."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from explorer.recording import torch_private
from explorer.recording.geometry import Geometry
from explorer.recording.ops import interpolate, writes
from explorer.recording.ops.recorder import Recorder
from explorer.recording.ops.tensor import storage_of
from explorer.recording.shapes import schemas

aten: Any = torch.ops.aten

REWRITES: dict[Any, Callable[..., Any]] = {}


def _rewrites(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        REWRITES.update(dict.fromkeys(ops, function))
        return function

    return register


@_rewrites(aten.copy_.default)
def _copy_(recorder: Recorder, target: Any, source: Any, non_blocking: bool = False) -> Any:
    return writes.copy(recorder, target, source)


@_rewrites(aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default)
def _fill_(recorder: Recorder, target: Any, value: Any = 0) -> Any:
    """Records a fill, which does not read the old values and may write to an expanded tensor."""
    part = target
    for dim, stride in enumerate(Geometry.of(target).strides):
        if stride == 0:
            part = aten.slice(part, dim, 0, 1)
    if not isinstance(value, torch.Tensor):
        value = recorder.call(aten.full.default, (tuple(part.shape), value), {"dtype": part.dtype})
    writes.assign(recorder, part, value)
    return target


@_rewrites(*torch_private.overloads("aten", "shallow_copy_data_"))
def _set_data(recorder: Recorder, target: Any, source: Any) -> Any:
    """Records `target.data = source`, which graphs contain from torch 2.14 on."""
    return target.set_(source)


@_rewrites(aten.native_dropout.default)
def _dropout(recorder: Recorder, x: Any, p: float, train: bool | None) -> Any:
    """Decomposes dropout as the CPU kernel does, so that only the mask is drawn on the host."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    mask = torch.empty_like(x).bernoulli_(1 - p)
    return x * (mask / (1 - p) if p < 1 else mask), mask.bool()


@_rewrites(aten.bernoulli.default)
def _bernoulli(recorder: Recorder, p: Any, **options: Any) -> Any:
    """Compares a uniform draw with each probability, as eager does, so the rest is compiled."""
    aten._assert_async(((p >= 0) & (p <= 1)).all(), "Expected p_in >= 0 && p_in <= 1 to be true")
    dtype = torch.float64 if p.dtype == torch.float64 else torch.float32
    return (p.new_empty(p.shape, dtype=dtype).uniform_(**options) < p).to(p.dtype)


@_rewrites(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)
def _normal(recorder: Recorder, mean: Any, std: Any = 1.0, **options: Any) -> Any:
    like = mean if torch.is_tensor(mean) else std
    if not torch.is_tensor(std):
        return like.new_empty(like.shape).normal_(0, std, **options) + mean
    aten._assert_async((std >= 0).all(), "normal expects all elements of std >= 0.0")
    shape = torch.broadcast_shapes(like.shape, std.shape)
    return like.new_empty(shape).normal_(**options) * std + mean


@_rewrites(aten._batch_norm_with_update.default)
def _batch_norm_with_update(recorder: Recorder, x: Any, *args: Any) -> Any:
    *tensors, momentum, eps = args
    results = _batch_norm(recorder, x, *tensors, True, momentum, eps)
    return *results, x.new_empty(0, dtype=torch.uint8)


@_rewrites(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def _batch_norm(
    recorder: Recorder, x: Any, weight: Any, bias: Any, mean: Any, var: Any, *options: Any
) -> Any:
    """Records batch norm. In training it updates the running statistics, unlike its schema."""
    training, momentum, eps = options
    if mean is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, *options)
    if not training:
        arguments = (x, weight, bias, mean, var, momentum, eps)
        return recorder.call(aten._native_batch_norm_legit_no_training.default, arguments, {})
    *results, new_mean, new_var = aten._native_batch_norm_legit_functional(
        x, weight, bias, mean, var, *options
    )
    writes.assign(recorder, mean, new_mean)
    writes.assign(recorder, var, new_var)
    return tuple(results)


REWRITES |= {x: functools.partial(interpolate.record_nearest, x) for x in interpolate.NEAREST}
REWRITES |= {
    x: functools.partial(interpolate.record_interpolation, x) for x in interpolate.INTERPOLATIONS
}
REWRITES |= {x: functools.partial(interpolate.record_gradient, x) for x in interpolate.GRADIENTS}


def _max_pool_backward(rank: int, recorder: Recorder, gradient: Any, x: Any, *args: Any) -> Any:
    """Scatters unless the indices come from the matching forward op, since the usual lowering looks
    for each index only in its own window. Eager skips an index of -1."""
    *window, chosen = args
    name = f"max_pool{rank}d_with_indices"
    result = recorder.call(getattr(aten, f"{name}_backward").default, (gradient, x, *args), {})
    forward, node = getattr(aten, name).default, recorder.value(chosen).node
    if recorder.source().phase == "backward" and (
        node is None or node.target is aten.permute.default
    ):
        return result  # autograd saved them in an earlier graph, perhaps with their channels last
    if node is not None and node.target is forward:
        pooled, *its_window = schemas.bind(forward, node.args, node.kwargs).values()
        if pooled.type.shape == Geometry.of(x).shape and _same_options(its_window, window, rank):
            return result
    indices, gradients = chosen.flatten(-rank), gradient.flatten(-rank)
    skipped = indices == -1
    flat = x.new_zeros(x.shape).flatten(-rank)
    flat = flat.scatter_add(-1, indices.masked_fill(skipped, 0), gradients.masked_fill(skipped, 0))
    return writes.assign(recorder, result, flat.view(x.shape))


def _same_options(ours: Sequence[Any], theirs: Sequence[Any], rank: int) -> bool:
    return [schemas.per_axis(x, rank) for x in ours] == [schemas.per_axis(x, rank) for x in theirs]


REWRITES[aten.max_pool2d_with_indices_backward.default] = functools.partial(_max_pool_backward, 2)
REWRITES[aten.max_pool3d_with_indices_backward.default] = functools.partial(_max_pool_backward, 3)


@_rewrites(aten.as_strided_copy.default)
def _as_strided_copy(recorder: Recorder, x: Any, *layout: Any) -> Any:
    return aten.as_strided(x, *layout).clone(memory_format=torch.contiguous_format)


@_rewrites(aten.as_strided_scatter.default)
def _as_strided_scatter(recorder: Recorder, x: Any, source: Any, *layout: Any) -> Any:
    """Records the scatter on a copy of the whole storage, since its offsets address the storage."""
    storage = storage_of(x)
    copy = recorder.wrap(storage.value, storage.root)
    storage_of(copy).is_slice_of_larger = storage.is_slice_of_larger
    if Geometry.of(x) != storage.root:
        copy = aten.as_strided(copy, x.shape, x.stride(), x.storage_offset())
    part = aten.as_strided(copy, *layout)
    if source.shape != part.shape:
        raise RuntimeError(
            "expected src to have a size equal to the slice of self. "
            f"src size = {list(source.shape)}, slice size = {list(part.shape)}"
        )
    part.copy_(source)
    return copy


@_rewrites(aten._pack_padded_sequence.default)
def _pack_padded_sequence(recorder: Recorder, x: Any, lengths: Any, batch_first: bool) -> Any:
    """Returns the batch sizes as a real tensor, because PyTorch reads them straight from memory."""
    counts = recorder.observe(lengths)
    steps = x.transpose(0, 1) if batch_first else x
    with torch_private.plain_eager():
        indices = torch.arange(int(steps.shape[0]) * len(counts)).view(-1, len(counts))
        _, sizes = aten._pack_padded_sequence(indices, counts, False)
        listed = sizes.tolist()
    return torch.cat([steps[i, :size] for i, size in enumerate(listed)]), sizes


def pad_packed_sequence(
    data: Any, sizes: Any, batch_first: bool, padding: float, length: int
) -> Any:
    """Pads by a gather. PyTorch's kernel writes straight to memory, so it gives only indices."""
    counts = sizes.tolist()
    with torch_private.plain_eager():
        rows = torch.arange(sum(counts))
        indices, lengths = aten._pad_packed_sequence(
            rows, torch.tensor(counts), batch_first, -1, length
        )
    return torch.cat([data, data.new_full((1, *data.shape[1:]), padding)])[indices], lengths


def max_pool1d(input: Any, *args: Any, return_indices: bool = False, **kwargs: Any) -> Any:
    """Records the variant with indices, since the other needs static sizes. That variant accepts
    integers, so for those eager is called to raise its error."""
    if not input.is_floating_point() and input.numel():
        with torch_private.plain_eager():
            torch.max_pool1d(torch.zeros(1, 1, dtype=input.dtype, device="cpu"), 1)
    pooled = torch.nn.functional.max_pool1d_with_indices(input, *args, **kwargs)[0]
    return pooled if pooled.requires_grad else pooled.contiguous()  # as eager's kernels lay it out


def one_hot(input: Any, num_classes: Any = -1) -> Any:
    """Records `one_hot` with the range check that PyTorch omits for tensor subclasses."""
    rows = torch_private.run_composite(aten.one_hot.default, input.contiguous(), num_classes)
    within = (input >= 0) & (input < rows.shape[-1])
    aten._assert_async(within.all(), "one_hot: a class is out of range")
    return rows


REWRITES[aten.one_hot.default] = lambda recorder, *args: one_hot(*args)


@_rewrites(aten.is_same_size.default)
def _is_same_size(recorder: Recorder, a: Any, b: Any) -> bool:
    return bool(a.shape == b.shape)


@_rewrites(aten._has_same_storage_numel.default)
def _has_same_storage(recorder: Recorder, a: Any, b: Any) -> bool:
    return bool(storage_of(a).root.span == storage_of(b).root.span)


@_rewrites(aten._new_zeros_with_same_feature_meta.default)
def _zeros_with_same_layout(recorder: Recorder, x: Any, like: Any, **options: int) -> Any:
    """Returns zeros in the layout of `like`, after any batch dimensions, for forward-mode AD."""
    batch, span = x.shape[: options.get("self_num_batch_dims", 0)], storage_of(like).root.span
    zeros = like.new_zeros(*batch, recorder.symbols.to_torch(span) if recorder.symbols else span)
    layout = (*batch, *like.shape), (*zeros.stride()[:-1], *like.stride()), like.storage_offset()
    return zeros.as_strided(*layout)


@_rewrites(aten.is_pinned.default)
def _is_pinned(recorder: Recorder, *args: Any) -> bool:
    return False


@_rewrites(aten.is_set_to.default)
def _is_set_to(recorder: Recorder, a: Any, b: Any) -> bool:
    return storage_of(a) is storage_of(b) and Geometry.of(a) == Geometry.of(b)


@_rewrites(aten._fused_sdp_choice.default)
def _attention_choice(recorder: Recorder, *args: Any, **kwargs: Any) -> int:
    return int(torch.nn.attention.SDPBackend.MATH.value)
