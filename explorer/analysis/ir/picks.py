"""Places schedules on the recorded ops that they pick."""

from __future__ import annotations

from typing import Any

from explorer.analysis.ir import links
from explorer.errors import ExplorerError, ScheduleError
from explorer.graph import Graph, Op
from explorer.graph.names import closest
from explorer.lowering.schedules.model import Pick
from explorer.lowering.schedules.schedule import Placed, schedules_of

# What a name that a user knows is recorded as.
_MATMULS = ("mm", "addmm", "linalg.matmul")
_BATCHED = ("bmm", "baddbmm", "linalg.batch_matmul")
_FAMILIES = {
    "mm": _MATMULS,
    "bmm": _BATCHED,
    **dict.fromkeys(("matmul", "linear"), (*_MATMULS, *_BATCHED)),
    **dict.fromkeys(("conv", "conv1d", "conv2d", "conv3d"), ("convolution",)),
}


def placed(given: Any, graph: Graph) -> tuple[Placed, ...]:
    """Finds the ops that each of `schedule=`'s schedules picks. With no pick, any op may match."""
    return tuple(
        Placed(x, tuple(frozenset({h}) for h in _handles(x.pick or Pick(), graph)))
        for x in schedules_of(given)
    )


def _handles(pick: Pick, graph: Graph) -> list[int]:
    ops = list(graph.all_ops)
    if conditions := pick._replace(op=None).given:
        try:
            ops = [ops[handle] for handle in sorted(links.select(graph, **conditions))]
        except ExplorerError as error:
            raise ScheduleError(f"Schedule({pick}) picks nothing. {error}") from None
    if not ops:
        raise ScheduleError(f"Schedule({pick}) picks nothing. No op comes from there.")
    if pick.op is None or pick.names_linalg_op:
        return [op.handle for op in ops]
    name = pick.op.lower().removeprefix("torch.")
    wanted = {name, *_FAMILIES.get(name.removeprefix("aten."), ())}
    if found := [op.handle for op in ops if wanted & _names(op)]:
        return found
    known = {".".join(op.name.removeprefix("torch.").split(".")[:2]) for op in ops}
    raise ScheduleError(f"Schedule({pick}) picks nothing. {closest(name, known)}")


def _names(op: Op) -> set[str]:
    """`aten.add.Tensor` is also `aten.add` and `add`."""
    parts = op.name.lower().removeprefix("torch.").split(".")
    return {".".join(parts), ".".join(parts[:2]), parts[:2][-1]}
