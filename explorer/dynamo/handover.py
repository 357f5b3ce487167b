"""Chooses the results of a training graph that autograd gets in the device's memory, with no copy.

A call's results share one allocation, which any of them keeps alive. So a result that the user may
keep is copied, unless it is a gradient that fills much of that allocation.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from explorer.runtime.buffers import Buffer

_LEAST_BYTES = 2**16  # below which a copy costs less than the check
_MOST_KEPT_ALIVE = 32  # times a gradient's own size


def handed_over(
    outputs: Sequence[Buffer], inputs: Sequence[Buffer], saved: Collection[int], is_backward: bool
) -> dict[int, torch.Tensor]:
    """Returns those tensors by position. `saved` are the outputs that only the backward pass reads.

    IREE may give one buffer as two results, or an input as a result, so those are left out.
    """
    tensors = [x.to_host() for x in outputs]
    least = max(sum(x.nbytes for x in tensors) // _MOST_KEPT_ALIVE * is_backward, _LEAST_BYTES)
    positions = range(len(tensors)) if is_backward else saved
    chosen = {n: tensors[n] for n in positions if tensors[n].nbytes >= least}
    if chosen:
        pairs = *chosen.items(), *((-1, x.to_host()) for x in inputs)
        spans = sorted((x.data_ptr(), x.nbytes, n) for n, x in pairs)
        end, furthest = 0, -1
        for start, length, position in spans:
            if start < end:
                chosen = {n: x for n, x in chosen.items() if n not in (position, furthest)}
            if start + length > end:
                end, furthest = start + length, position
    return chosen
