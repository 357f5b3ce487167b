"""Records `interpolate`, whose result depends on layouts that PyTorch's ops do not mention."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from explorer.errors import ExplorerError
from explorer.graph import Kind, TensorType
from explorer.recording import torch_private
from explorer.recording.geometry import Geometry, plain_number
from explorer.recording.ops.recorder import Recorder

aten: Any = torch.ops.aten

_NEAREST_MODES = ("upsample_nearest", "_upsample_nearest_exact")
NEAREST = [getattr(aten, f"{mode}{rank}d").default for mode in _NEAREST_MODES for rank in (2, 3)]
INTERPOLATIONS = [aten.upsample_bilinear2d.default, aten.upsample_bicubic2d.default]
GRADIENTS = [
    getattr(aten, f"{mode}_backward").default
    for mode in (
        *(f"{mode}{rank}d" for mode in _NEAREST_MODES for rank in (1, 2, 3)),
        *(f"upsample_{mode}" for mode in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
        *(f"_upsample_{mode}2d_aa" for mode in ("bilinear", "bicubic", "lanczos")),
    )
]


def for_dynamic_sizes(name: str, args: Sequence[Any]) -> Callable[..., Any] | None:
    """Returns a replacement for an `upsample_*.vec` call, which takes only static sizes."""
    if not name.lstrip("_").startswith("upsample_"):
        return None
    packet: Any = getattr(aten, name.removesuffix(".vec"), None)
    if not hasattr(packet, "vec") or len(args) != len(torch_private.schema(packet.vec).arguments):
        return None
    is_that_form = isinstance(args[-1], list | tuple | None) and (args[1] is None) != (not args[-1])
    return functools.partial(_resize, packet.default) if is_that_form else None


def _resize(op: Any, x: Any, size: Any, *options: Any) -> Any:
    *align_corners, factors = options
    if size is None:
        size = [
            n * int(factor) if factor == int(factor) else torch.sym_int(n * factor)
            for n, factor in zip(x.shape[2:], factors, strict=True)
        ]
    return op(x, size, *align_corners, *factors or ())


def record_nearest(op: Any, recorder: Recorder, x: Any, size: Sequence[Any], *factors: Any) -> Any:
    """Records nearest upsampling. Eager picks other pixels for an NHWC image of more than three
    channels. A graph's values have no layout, so the op gets the factors that pick those."""
    if x.dim() == len(size) + 2 and Geometry.of(x).shape[1] not in (1, 2, 3):
        given = [*factors, *[None] * (len(size) - len(factors))]
        is_exact = "exact" in op.name()
        if not is_exact and any(factor and 1 < factor < 3 and factor != 2 for factor in given):
            recorder.depends_on_layout = True
        if _is_channels_last(x):
            factors = tuple(
                _factor(n, m, factor, is_exact, x.dtype)
                for n, m, factor in zip(x.shape[2:], size, given, strict=True)
            )
    return recorder.call(op, (x, size, *factors), {})


def _is_channels_last(x: Any) -> bool:
    geometry = Geometry.of(x)
    order = geometry.memory_order()
    moves = [d for d in order or () if geometry.shape[d] != 1]
    return bool(order) and moves == [d for d in (0, *range(2, x.dim()), 1) if d in moves]


def _factor(source: Any, result: Any, factor: Any, is_exact: bool, dtype: torch.dtype) -> Any:
    if factor and not is_exact and 1 < factor < 3 and result in (source, 2 * source):
        return None
    if dtype == torch.float64 and (factor or (type(source) is type(result) is int and result)):
        step = 1 / factor if factor else source / result
        with torch_private.plain_eager():
            return 1 / torch.tensor(step, dtype=torch.float32).item()
    return factor


def record_interpolation(
    op: Any, recorder: Recorder, x: Any, size: Sequence[Any], *options: Any
) -> Any:
    """Records bilinear or bicubic upsampling. Refuses the one case that eager gets wrong."""
    y = recorder.call(op, (x, size, *options), {})
    has_many_bytes = x.dtype == torch.uint8 and x.shape[1] > 4
    if has_many_bytes and size[1] == 1 and size[0] not in (1, x.shape[2]):
        recorder.depends_on_layout = True
        if not _is_channels_last(x):
            raise ExplorerError(
                "PyTorch gives every row the values of the first when it resizes a contiguous "
                "uint8 image of more than four channels to a width of 1. Resize x.float(), or "
                f"a channels-last image.\n{recorder.source().excerpt()}"
            )
    return y


def record_gradient(op: Any, recorder: Recorder, gradient: Any, *args: Any) -> Any:
    """Records an upsampling's backward op, whose shape PyTorch infers only for static sizes."""
    size, shape = (tuple(map(plain_number, sizes)) for sizes in args[:2])
    type = TensorType(shape, gradient.dtype)
    if recorder.symbols is None or Geometry.of(gradient).shape != (*shape[:2], *size):
        return recorder.call(op, (gradient, *args), {})
    node = recorder.node(op, (gradient, *args), {}, Kind.PURE)
    return recorder.finish(node, Geometry.contiguous(type), [Geometry.contiguous(type)])
