"""Gives `cat` to a kernel. IREE joins only along the first axis, so it would transpose each part
there and back."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from explorer.graph import Dim, Op, Value, is_symbolic
from explorer.kernels.concatenate import concatenate
from explorer.lowering.library import tiles
from explorer.lowering.library.call import Chooser
from explorer.lowering.passes.rewriter import arguments, aten, typical

LARGE = 2**13  # elements
_MOST_PARTS = 5  # which leaves bindings for an epilogue


def along_inner_axis(new: Chooser, op: Op) -> Value | None:
    """Serves a KV cache, and the gradients of a projection that was split."""
    if op.target is not aten.cat.default or not new.is_f32_on_cpu(*op.operands):
        return None
    shape = op.results[0].type.shape
    axis = arguments(op)["dim"] % len(shape)
    rows = math.prod(shape[:axis])
    if rows == 1 or typical(math.prod(shape)) < LARGE or len(op.operands) > _MOST_PARTS:
        return None
    parts = [new.reshape(x, rows, math.prod(x.type.shape[axis:])) for x in op.operands]
    return along_rows(new, parts)


def along_rows(new: Chooser, parts: Sequence[Value]) -> Value | None:
    """Joins along the last axis, unless the parts are too narrow for vectors."""
    (*image, _), widest = parts[0].type.shape, tiles.vector_width(new.target)
    width = math.gcd(*(_known_factor(x.type.shape[-1]) for x in parts), widest)
    if width < min(4, widest) or parts[0].type.dtype != torch.float32:
        return None

    def join(parts: Sequence[Value]) -> Value:
        shape = *image, sum(x.type.shape[-1] for x in parts)
        launch = tiles.launch(new.target, math.prod(image), 4 * typical(shape[-1]) // width, (8, 8))
        args = tuple(parts), ()
        return new.call("concatenate", concatenate, args, shape, (0, 0), W=width, **launch)

    while len(parts) > _MOST_PARTS:  # joins that begin alike, as a dense block's do, share these
        parts = join(parts[:_MOST_PARTS]), *parts[_MOST_PARTS:]
    return join(parts)


def _known_factor(size: Dim) -> int:
    factor = size.as_content_primitive()[0] if is_symbolic(size) else size
    return int(factor) if factor == int(factor) else 1
