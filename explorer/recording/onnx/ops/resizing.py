"""Resize and GridSample. ONNX has more ways to place a sample than `interpolate` does, so each
axis is resized by gathering from computed coordinates."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import numpy
import torch
from torch.nn import functional

from explorer.recording.onnx import values
from explorer.recording.onnx.nodes import OnnxNode
from explorer.recording.onnx.ops.registry import Numbers, Tensor, Value, along, converts
from explorer.recording.onnx.sizes import Size, are_same, number

_ROUNDINGS: dict[str, Any] = {
    **{"floor": torch.floor, "ceil": torch.ceil},
    "round_prefer_floor": lambda x: (x - 0.5).ceil(),
    "round_prefer_ceil": lambda x: (x + 0.5).floor(),
}


@converts("Upsample")
def _upsample(x: Tensor, scales: Numbers, mode: str = "nearest") -> Tensor:
    for axis, scale in enumerate(scales):
        rounding = "floor" if scale >= 1 else "ceil"
        x = _resized(x, axis, _scaled(x.shape[axis], scale), scale, "asymmetric", mode, rounding)
    return x


@converts("Resize")
def _resize(
    x: Tensor, roi: Value = None, scales: Numbers = None, sizes: Numbers = None, *,
    mode: str = "nearest", coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor", cubic_coeff_a: float = -0.75, axes: Any = None,
    exclude_outside: int = 0, keep_aspect_ratio_policy: str = "stretch", antialias: int = 0,
    extrapolation_value: float = 0.0, node: OnnxNode,
) -> Tensor:  # fmt: skip
    if node.opset < 11:  # whose second input is the scales
        return _upsample(x, values.numbers_in(roi), mode)
    placement = coordinate_transformation_mode
    if antialias or placement == "tf_crop_and_resize" or keep_aspect_ratio_policy != "stretch":
        raise NotImplementedError("it crops, antialiases or keeps the aspect ratio")
    axes = axes or range(x.dim())
    sizes = sizes or [_scaled(x.shape[axis], y) for axis, y in zip(axes, scales, strict=True)]
    if (y := _interpolated(x, list(sizes), scales, placement, mode, nearest_mode)) is not None:
        return y
    options = placement, mode, nearest_mode, cubic_coeff_a, exclude_outside
    for axis, size, scale in zip(axes, sizes, scales or [None] * len(sizes), strict=True):
        x = _resized(x, axis, size, scale, *options)
    return x


def _interpolated(
    x: torch.Tensor, sizes: list[Size], scales: Any, placement: str, mode: str, rounding: str
) -> torch.Tensor | None:
    """Returns what PyTorch's own op gives, if the node enlarges images by whole factors as that
    does. Figures and kernels know that op."""
    shape = list(x.shape)
    if not (
        len(sizes) == x.dim() == 4 and are_same(sizes[:2], shape[:2]) and x.is_floating_point()
    ):
        return None
    if not all(isinstance(n, int) and n > 0 for n in (*sizes[2:], *shape[2:])):
        return None
    if any(new % old for old, new in zip(shape[2:], sizes[2:], strict=True)):
        return None
    if not all(float(scale).is_integer() for scale in scales or ()):
        return None
    if (mode, placement, rounding) == ("nearest", "asymmetric", "floor"):
        return functional.interpolate(x, sizes[2:])
    if mode == "linear" and placement in ("half_pixel", "pytorch_half_pixel", "align_corners"):
        corners = placement == "align_corners"
        return functional.interpolate(x, sizes[2:], mode="bilinear", align_corners=corners)
    return None


def _scaled(size: Size, scale: float) -> Size:
    if isinstance(size, int):
        return int(numpy.float32(size) * numpy.float32(scale))
    ratio = Fraction(scale).limit_denominator(4096)
    if numpy.float32(ratio) != numpy.float32(scale):
        raise values.RunTimeValue
    return size * ratio.numerator // ratio.denominator


def _resized(
    x: torch.Tensor, axis: int, size: Size, scale: float | None, placement: str, mode: str,
    rounding: str, cubic_coefficient: float = -0.75, exclude_outside: int = 0,
) -> torch.Tensor:  # fmt: skip
    old = x.shape[axis]
    if scale in (None, 1) and are_same([old], [size]):
        return x

    def gathered(at: torch.Tensor) -> torch.Tensor:
        return x.index_select(axis, at.long().clamp_min(0).minimum(number(old - 1)))

    if (mode, placement, rounding) == ("nearest", "asymmetric", "floor") and scale == int(
        scale or 0
    ):
        return gathered(torch.arange(size) // int(scale))
    at = _coordinates(old, size, scale, placement)
    if mode == "nearest":
        return gathered(_ROUNDINGS[rounding](at))
    if not x.is_floating_point():
        raise NotImplementedError("it interpolates integers")
    at = at.clamp_min(0).minimum(number(old - 1, at.dtype)) if mode == "linear" else at
    taps = [at.floor() + n for n in ((0, 1) if mode == "linear" else (-1, 0, 1, 2))]
    distances = [(at - tap).abs() for tap in taps]
    weights = [1 - d if mode == "linear" else _cubic(d, cubic_coefficient) for d in distances]
    if exclude_outside:
        weights = [w * ((n >= 0) & (n < old)) for w, n in zip(weights, taps, strict=True)]
        weights = [w / sum(weights) for w in weights]
    terms = [gathered(n) * along(w, axis, x.dim()) for w, n in zip(weights, taps, strict=True)]
    return sum(terms[1:], terms[0]).to(x.dtype)


def _coordinates(old: Size, new: Size, scale: Any, placement: str) -> torch.Tensor:
    """Returns the position in the input of each sample, in float32 as ONNX Runtime has it."""
    steps = torch.arange(new).float()
    before, after = number(old, torch.float32), number(new, torch.float32)
    scale = after / before if scale is None else torch.scalar_tensor(scale, dtype=torch.float32)
    centres = (steps + 0.5) / scale
    match placement:
        case "asymmetric":
            return steps / scale
        case "align_corners":
            return steps * (before - 1) / (after - 1).clamp_min(1)
        case "tf_half_pixel_for_nn":
            return centres
        case "half_pixel_symmetric":
            return before / 2 * (1 - after / (scale * before)) + centres - 0.5
        case "pytorch_half_pixel":
            return torch.where(after > 1, centres - 0.5, 0)
        case "half_pixel":
            return centres - 0.5
    raise ValueError(f"{placement!r} is no coordinate_transformation_mode")


def _cubic(distance: torch.Tensor, a: float) -> torch.Tensor:
    """Keys' cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return torch.where(distance <= 1, near, (((distance - 5) * distance + 8) * distance - 4) * a)


@converts("GridSample")
def _grid_sample(
    x: Tensor,
    grid: Tensor,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    if (x.dim() != 4 and (x.dim() != 5 or "cubic" in mode)) or not x.is_floating_point():
        raise NotImplementedError("PyTorch does not sample such a tensor")
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return functional.grid_sample(x, grid.to(x.dtype), mode, padding_mode, bool(align_corners))
