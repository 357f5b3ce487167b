"""Gives the gradient of an embedding to a kernel, where IREE would scatter on one thread."""

from __future__ import annotations

from explorer.graph import Op, Value, is_symbolic
from explorer.kernels.embedding_gradient import embedding_gradient
from explorer.lowering.library import tiles
from explorer.lowering.library.call import Chooser
from explorer.lowering.passes.rewriter import aten

LARGE = 2**14  # elements of the table


def gradient(new: Chooser, op: Op) -> Value | None:
    if op.target is not aten.embedding_dense_backward.default:
        return None
    (seeds, ids, rows, padding, scales_by_frequency), table = op.args, op.results[0].type
    if scales_by_frequency or is_symbolic(padding) or not new.is_f32_on_cpu(seeds):
        return None
    if not table.is_static or table.numel < LARGE:
        return None
    return new.call(
        "embedding_gradient", embedding_gradient, (seeds, ids), table.shape, (seeds.type.numel, 0),
        W=tiles.vector_width(new.target), rows=rows, padding=padding,
        **tiles.launch(new.target, rows, table.shape[1] // 2),
    )  # fmt: skip
