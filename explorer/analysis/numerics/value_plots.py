"""One tensor as a histogram and a picture. The picture's size does not grow with the tensor's."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F

from explorer.analysis.performance import charts
from explorer.errors import ExplorerError
from explorer.graph.text import printable

_PIXELS = 128  # at most, each way
_FEATURE_MAPS = 16
_BINS = 48
_NOT_FINITE = "#111111"


def plot_of(name: str, ours: torch.Tensor, eager: torch.Tensor | None) -> charts.Plot:
    if not ours.numel():
        raise ExplorerError(f"{name} has no elements to show.")
    mine = _real(ours)
    images = {"ours" if eager is not None else "values": mine}
    if eager is not None and eager.shape == ours.shape:
        theirs = _real(eager)
        alike = (mine == theirs) | (mine.isnan() & theirs.isnan())
        images |= {"eager": theirs, "difference": (mine - theirs).masked_fill(alike, 0)}
    with charts.figure((charts.WIDTH * 0.8, 290)) as figure:
        top, bottom = figure.subfigures(2, height_ratios=(3, 2))
        panels = top.subplots(1, len(images), squeeze=False)[0]
        for axes, (title, tensor) in zip(panels, images.items(), strict=True):
            _draw_image(axes, title, tensor, tensor if title == "difference" else mine)
        _draw_histogram(bottom.subplots(), mine)
        figure.suptitle(f"{printable(name)}{_part_shown(mine)}", x=0.02, ha="left", size=10)
        return charts.plot(figure, name)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.abs() if tensor.is_complex() else tensor).double()


def _part_shown(tensor: torch.Tensor) -> str:
    if tensor.dim() == 4:
        return f": channels 0 to {min(tensor.shape[1], _FEATURE_MAPS) - 1} of the first item"
    return f", slice [{'0, ' * (tensor.dim() - 2)}:, :]" if tensor.dim() > 2 else ""


def _shrunk(matrix: torch.Tensor, most: int) -> torch.Tensor:
    """Downsamples to the element of largest magnitude, so that no outlier or NaN is lost."""
    size = [min(length, most) for length in matrix.shape]
    high, low = (F.adaptive_max_pool2d(x[None], size)[0] for x in (matrix, -matrix))
    return torch.where(high >= low, high, -low)


def _draw_image(axes: Any, title: str, tensor: torch.Tensor, scale: torch.Tensor) -> None:
    from matplotlib import colormaps

    if tensor.dim() == 4:
        maps = [_shrunk(x, _PIXELS // 4) for x in tensor[0, :_FEATURE_MAPS]]
        across = math.ceil(math.sqrt(len(maps)))
        maps += [torch.zeros_like(maps[0])] * (-len(maps) % across)
        image = torch.cat([torch.cat(maps[n : n + across], 1) for n in range(0, len(maps), across)])
        height, width = maps[0].shape
        axes.hlines(range(height, len(image), height), 0, across * width, "grey", linewidth=0.5)
        axes.vlines(range(width, across * width, width), 0, len(image), "grey", linewidth=0.5)
    else:
        image = _shrunk(torch.atleast_2d(tensor[(0,) * (tensor.dim() - 2)]), _PIXELS)
    reach = float(scale.abs().nan_to_num(0, 0).max()) or 1
    colours = colormaps["RdBu_r"].with_extremes(bad=_NOT_FINITE)
    look = {"aspect": "auto", "interpolation": "none", "extent": (0, image.shape[1], len(image), 0)}
    axes.imshow(image.numpy(), colours, vmin=-reach, vmax=reach, **look)
    axes.set(xticks=[], yticks=[])
    axes.set_title(f"{title}, {_extent(tensor)}", size=9, loc="center")


def _extent(tensor: torch.Tensor) -> str:
    finite = tensor[tensor.isfinite()]
    if not finite.numel():
        return "all NaN" if tensor.isnan().all() else "none finite"
    if largest := float(finite.abs().max()):
        return f"±{largest:.2g}"
    return "all 0" if finite.numel() == tensor.numel() else "0 or not finite"


def _draw_histogram(axes: Any, tensor: torch.Tensor) -> None:
    if (finite := tensor[tensor.isfinite()].clamp(-1e300, 1e300)).numel():
        counts, edges = torch.histogram(finite, _BINS)
        axes.stairs(counts.numpy(), edges.numpy(), fill=True, color=charts.COLOURS[0])
    else:
        axes.set(xticks=[], yticks=[])
        axes.text(0.5, 0.5, "No element is finite.", ha="center", va="center", size=9)
    axes.set_ylabel("elements", size=9)
    axes.tick_params(labelsize=9)
