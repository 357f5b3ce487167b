"""Buffer donation: finds the writes to an input that can be done in place, with no copy."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from explorer.graph import Op, Tier, Value
from explorer.lowering.passes.workarounds import OVERWRITING
from explorer.lowering.primitives import RESHAPE

aten: Any = torch.ops.aten

_SAME_MEMORY = (*OVERWRITING, aten.view.default, RESHAPE)


def in_place_ops(
    ops: Sequence[Op], outputs: Sequence[Value], donated: Mapping[Value, Value]
) -> set[Op]:
    """Returns the lowered ops that may overwrite a donated input, as nothing else reads it.

    No host op may depend on one of them: if it raised, the input would be left half written.
    """
    if not donated:
        return set()
    uses = collections.Counter((*outputs, *(x for op in ops for x in op.operands)))
    producers = {result: op for op in ops for result in op.results}
    for_host: set[Value] = set()
    for op in reversed(ops):
        if op.tier is Tier.HOST or not for_host.isdisjoint(op.results):
            for_host.update(op.operands)
    found: set[Op] = set()
    for input, value in donated.items():
        chain: list[Op] = []
        while (maker := producers.get(value)) and maker.target in _SAME_MEMORY:
            chain.append(maker)
            value = maker.args[0]
        writes = [op for op in chain if op.target in OVERWRITING]
        if value is input and writes and input not in for_host:
            up_to_last_write = chain[chain.index(writes[0]) :]
            if all(uses[op.args[0]] == 1 for op in up_to_last_write):
                found.update(up_to_last_write)
    return found
