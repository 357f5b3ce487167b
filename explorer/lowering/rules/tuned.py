"""Large convolutions and matrix products on the CPU, recast for our tiled kernel.

Small ones stay linalg ops, which the compiler fuses with their neighbours.
"""

from __future__ import annotations

import math

import torch

from explorer.lowering.cpu_kernels.kernel import best_tile
from explorer.lowering.cpu_kernels.tiled_product import TiledProduct
from explorer.lowering.expansion import native, target_of
from explorer.lowering.primitives import IM2COL
from explorer.lowering.rules.registry import Tensor, aten, fence
from explorer.lowering.rules.windows import Ints
from explorer.target import Registers

# In multiply-adds. Of IREE's own code, only the plain matmul comes near the processor's peak.
LARGE_CONVOLUTION = 2**21
LARGE_BATCH_OF_PRODUCTS = 2**21
LARGE_PRODUCT = 2**23
_WIDEST_FILTER = 16  # a row of it is unrolled
_FEWEST_ROWS = 4


def _registers_for(*tensors: Tensor) -> Registers | None:
    sizes = (size for x in tensors for size in x.shape)
    suits = tensors[0].dtype == torch.float32 and all(type(size) is int for size in sizes)
    return target_of(tensors[0]).registers if suits else None


def _run(product: TiledProduct, weights: Tensor, data: Tensor) -> Tensor:
    shape = (product.images, product.panels, product.rows, product.stride)
    return native(product, weights, data, shape=shape)


def convolution(
    x: Tensor,
    weight: Tensor,
    stride: Ints,
    dilation: Ints,
    groups: int,
    counts: Ints,
) -> Tensor | None:
    """Of a padded 2-d input. Seen flat, each tap of the filter is the whole image at an offset.

    The places between the end of one row and the start of the next are computed and dropped.
    """
    if not (registers := _registers_for(x, weight)):
        return None
    (filters, channels, *kernel), (height, width) = weight.shape, counts
    work = x.shape[0] * weight.numel() * height * width
    if work < LARGE_CONVOLUTION or kernel[1] > _WIDEST_FILTER or height * width < registers.lanes:
        return None
    x = _by_phase(x, [(k - 1) * d for k, d in zip(kernel, dilation, strict=True)], stride, counts)
    row_phase, column_phase, pitch = (math.prod(x.shape[d:]) for d in (3, 4, 5))
    reach = f"(i * {dilation[0]})"
    down = f"({reach} mod {stride[0]}) * {row_phase} + ({reach} floordiv {stride[0]}) * {pitch}"
    columns = range(0, kernel[1] * dilation[1], dilation[1])
    across = tuple(j % stride[1] * column_phase + j // stride[1] for j in columns)
    rows, places = filters // groups, (height - 1) * pitch + width
    product = TiledProduct(
        kind="convolution",
        images=x.shape[0] * groups,
        groups=groups,
        rows=rows,
        channels=channels,
        plane=math.prod(x.shape[2:]),
        places=places,
        stride=height * pitch,
        tile=best_tile(rows, places, registers),
        flops=2 * work,
        height=kernel[0],
        down=down,
        across=across,
    )
    return _run(product, weight, x).view(-1, filters, height, pitch)[..., :width]


def _by_phase(x: Tensor, reach: Ints, stride: Ints, counts: Ints) -> Tensor:
    """[n, c, row phase, column phase, row, column], in which a strided window steps by one."""
    sizes = [count + r // s for count, r, s in zip(counts, reach, stride, strict=True)]
    after = [size * s - have for size, s, have in zip(sizes, stride, x.shape[2:], strict=True)]
    if any(after):
        x = aten.constant_pad_nd(x, [0, after[1], 0, after[0]])
    x = x.reshape(*x.shape[:2], sizes[0], stride[0], sizes[1], stride[1]).permute(0, 1, 3, 5, 2, 4)
    return x[:, :, : reach[0] + 1, : reach[1] + 1]


def weight_gradient(
    x: Tensor, gradient: Tensor, shape: Ints, stride: Ints, dilation: Ints
) -> Tensor | None:
    """Of a 2-d convolution of the padded `x`, without groups."""
    batch, filters, *counts = gradient.shape
    if not _registers_for(x, gradient) or gradient.numel() * math.prod(shape[1:]) < LARGE_PRODUCT:
        return None
    options = tuple(stride), tuple(dilation)
    patches = native(IM2COL, fence(x), *options, shape=[*shape[1:], batch, *counts])
    columns = fence(patches).view(math.prod(shape[1:]), -1).mT
    return (gradient.transpose(0, 1).reshape(filters, -1) @ columns).reshape(shape)


def product(a: Tensor, b: Tensor) -> Tensor | None:
    """Of two matrices or two batches of them. The smaller operand is copied into panels."""
    large = LARGE_PRODUCT if a.dim() == 2 else LARGE_BATCH_OF_PRODUCTS
    if not (registers := _registers_for(a, b)) or a.numel() * b.shape[-1] < large:
        return None
    if a.numel() < b.numel():
        flipped = _product(b.mT, a.mT, registers)  # for a linear layer, b.mT is its own weight
        return None if flipped is None else flipped.mT
    return _product(a, b, registers)


def _product(a: Tensor, b: Tensor, registers: Registers) -> Tensor | None:
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    if columns < registers.lanes // 2 or rows < _FEWEST_ROWS:
        return None
    lanes, batch = registers.lanes, math.prod(a.shape[:-2])
    tile = best_tile(rows, -(-columns // lanes) * lanes, registers)
    panels = -(-columns // tile.places)
    if panels * tile.places > columns:
        b = aten.constant_pad_nd(b, [0, panels * tile.places - columns])
    product = TiledProduct(
        kind="matmul",
        images=batch,
        groups=batch,
        rows=rows,
        channels=depth,
        plane=tile.places,
        places=tile.places,
        stride=tile.places,
        tile=tile,
        flops=2 * a.numel() * columns,
        panels=panels,
    )
    result = _run(product, a, b.reshape(batch, depth, panels, tile.places).transpose(1, 2))
    return result.transpose(1, 2).reshape(*a.shape[:-1], -1)[..., :columns]
