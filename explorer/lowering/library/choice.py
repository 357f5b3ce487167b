"""The choice of every kernel, as a table. Each line is a pass, which `disable=` can name."""

from __future__ import annotations

from collections.abc import Callable

from explorer.graph import Graph, Op, Value
from explorer.lowering.library import (
    attention,
    concatenation,
    convolutions,
    embedding,
    matmuls,
    norms,
    recurrent,
    rotary,
    training,
    written_attention,
)
from explorer.lowering.library.call import Chooser
from explorer.lowering.library.channels_last import channels_last
from explorer.lowering.library.epilogues import fuse_epilogues
from explorer.lowering.passes.pipeline import GraphPass
from explorer.lowering.passes.rewriter import Results
from explorer.target import Target

Choice = Callable[[Chooser, Op], Value | Results | None]

_LIVE = matmuls.with_live_weights, convolutions.with_live_weights
CHOICES: dict[str, tuple[Choice, ...]] = {
    "fuse-recurrence": (recurrent.fused,),
    "fuse-rotary": (rotary.fused,),
    "fuse-attention": (
        *(attention.fused, written_attention.fused),
        *(attention.gradient, attention.merged_permutes),
    ),
    "fuse-layer-norm": (norms.layer_norm, norms.layer_norm_gradient),
    "fuse-rms-norm": (norms.rms_norm,),
    "reduce-rows": (norms.reduction,),
    "winograd": (convolutions.by_winograd,),
    "pack-weights": (
        matmuls.with_packed_weights,
        matmuls.of_integers,
        convolutions.with_packed_weights,
    ),
    "row-products": (matmuls.with_few_rows,),
    "tile-matmuls": _LIVE,
    "weight-gradients": (training.weight_gradient, embedding.gradient),
    "fuse-batch-norm": (training.batch_norm_forward, training.batch_norm_backward),
}


def _choosing(name: str, choices: tuple[Choice, ...], on_segments: bool = False) -> GraphPass:
    def apply(graph: Graph, target: Target) -> Graph:
        new = Chooser(graph, target)

        def rewrite(op: Op) -> Value | Results | None:
            # A dynamic reshape needs its lowering rule, and on a segment those have run.
            if on_segments and not all(x.type.is_static for x in op.operands):
                return None
            return next((y for choice in choices if (y := choice(new, op)) is not None), None)

        return new.run(rewrite)

    return GraphPass(name, apply, on_segments=on_segments)


PASSES = [
    *(_choosing(name, choices) for name, choices in CHOICES.items()),
    GraphPass("channels-last", channels_last),
    _choosing("concatenate", (concatenation.along_inner_axis,)),
    GraphPass("fuse-epilogues", fuse_epilogues),
    # Lowering makes more matmuls, as of a gradient, and those in a loop's body are met only here.
    _choosing("tile-matmuls", _LIVE, on_segments=True),
]
