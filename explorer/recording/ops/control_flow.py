"""The ops that `torch.cond` and `torch.while_loop` are recorded as."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from explorer.recording.host import Builtin

Region = Callable[..., list[Tensor]]


def _cond(then: Region, otherwise: Region, predicate: Tensor, *captured: Tensor) -> list[Tensor]:
    return (then if predicate else otherwise)(*captured)


def _while_loop(condition: Region, body: Region, count: int, *operands: Tensor) -> Sequence[Tensor]:
    """Runs the loop. The first `count` operands are loop-carried, and the rest are only read."""
    carried, captured = list(operands[:count]), operands[count:]
    while condition(*carried, *captured)[0]:
        carried = body(*carried, *captured)
    return carried


COND = Builtin("higher_order.cond", _cond)
WHILE_LOOP = Builtin("higher_order.while_loop", _while_loop)
