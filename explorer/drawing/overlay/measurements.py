"""The overlays that come with explorer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from explorer.analysis.kernels import cost
from explorer.analysis.numerics.values import Values
from explorer.analysis.numerics.verify import Verification
from explorer.analysis.performance.profile import Profile
from explorer.drawing.options import listed
from explorer.drawing.overlay.painting import Overlay
from explorer.drawing.structure import labels
from explorer.drawing.structure.plumbing import base_name
from explorer.errors import ExplorerError
from explorer.graph import Graph, Op, Tier
from explorer.graph.names import few

OVERLAYS = ("fusion", "flops", "memory", "tier", "phase")
_MEASURED = {
    "time": "program.profile(x)",
    "error": "program.verify(x)",
    "diff": "explorer.diff(a, b)",
}


def as_overlay(wanted: Any, graph: Graph, dispatches: Callable[[], Any] | None) -> Overlay:
    if isinstance(wanted, str) and wanted == "memory" and dispatches:
        return _traffic(graph, dispatches())
    if isinstance(wanted, Overlay):
        return wanted
    if isinstance(wanted, Mapping):
        return Overlay("Value", wanted)
    if isinstance(wanted, str) and wanted in _NAMED:
        return _NAMED[wanted](graph)
    if isinstance(wanted, str) and wanted in _MEASURED:
        raise ExplorerError(f"That overlay must be measured: write overlay={_MEASURED[wanted]}.")
    if isinstance(wanted, Profile):
        return Overlay("Measured time", wanted.by_handle(), "s")
    if isinstance(wanted, Verification):
        return _error(wanted)
    if isinstance(wanted, Values):
        first_nan_op = wanted.first_nan and wanted.first_nan.op
        remark = "the op that makes the first NaN is outlined" if first_nan_op else ""
        decades, outlined = (
            (1, 10, 100, 1e4, math.inf),
            (first_nan_op.handle,) if first_nan_op else (),
        )
        return Overlay("Largest magnitude", wanted.by_handle(), "", max, remark, decades, outlined)
    if hasattr(wanted, "removed"):  # a diff is defined above this layer
        return _difference(wanted, graph)
    raise ExplorerError(
        f"overlay= must be one of {listed(OVERLAYS)}; "
        f"the result of {', '.join(_MEASURED.values())}; "
        f"a dict from module paths to values; or a list of these. It is {wanted!r}."
    )


def _by_op(graph: Graph, name: str, value: Callable[[Op], Any]) -> dict[int | str, Any]:
    if not all(map(labels.is_recorded, graph.ops)):
        raise ExplorerError(
            f"overlay={name!r} is known for PyTorch's ops only. Draw the program, not this stage."
        )
    return {op.handle: value(op) for op in graph.ops}


def _flops(graph: Graph) -> Overlay:
    counts = _by_op(graph, "flops", lambda op: cost.flops(op) if cost.is_product(op) else 0)
    matmuls = {handle: count for handle, count in counts.items() if count != 0}
    return Overlay("FLOPs of matmuls and convolutions", matmuls, "FLOP")


def _memory(graph: Graph) -> Overlay:
    title = "Memory that eager PyTorch reads and writes"
    return Overlay(title, _by_op(graph, "memory", cost.bytes_moved), "B")


def _traffic(graph: Graph, dispatches: Iterable[Any]) -> Overlay:
    """Returns the bytes that each kernel moves, shown at its main op, and each host op's."""
    moved = {op.handle: [cost.bytes_moved(op)] for op in graph.ops if op.tier is Tier.HOST}
    for dispatch in dispatches:
        if op := dispatch.main_op:
            moved.setdefault(op.handle, []).append(dispatch.bytes)
    totals = {handle: cost.total(each) for handle, each in moved.items()}
    return Overlay("Memory that the kernels read and write", totals, "B")


def _error(verification: Verification) -> Overlay:
    """Returns errors on a fixed scale, so that rounding stays pale even if it is the largest."""
    blamed = () if verification.ok or not verification.op else (verification.op.handle,)
    remark = "the first op to diverge is outlined" if blamed else ""
    decades = (1e-5, 1e-4, 1e-3, 1e-2, math.inf)
    errors: dict[Any, float] = verification.by_handle()
    if not errors:  # the two sides have only their modules in common
        layers = sorted(verification.by_module(), key=lambda layer: layer.relative_error)
        errors, decades = (
            {x.module: x.relative_error for x in layers},
            (1e-3, 3e-3, 1e-2, 3e-2, math.inf),
        )
    return Overlay("Relative error", errors, "", max, remark, decades, blamed)


def _tier(graph: Graph) -> Overlay:
    if graph.ops and not any(op.tier for op in graph.ops):
        raise ExplorerError(
            "Tiers depend on the device: write computation.compile().draw(overlay='tier')."
        )
    order = (Tier.COMPILED, Tier.KERNEL, Tier.HOST)
    return Overlay("Tier", {x.handle: str(t) for t in order for x in graph.ops if x.tier is t})


def _phase(graph: Graph) -> Overlay:
    return Overlay("Phase", {op.handle: op.source.phase for op in graph.ops if op.handle >= 0})


def _difference(difference: Any, graph: Graph) -> Overlay:
    """Marks the added ops on the new graph, and the removed ops on the old one."""
    is_new = graph.inputs == difference.b.graph.inputs
    if not is_new and graph.inputs != difference.a.graph.inputs:
        raise ExplorerError("A diff is drawn on one of its two sides: write b.draw(overlay=diff).")
    sides = [("removed", difference.removed), ("added", difference.added)]
    (absent, elsewhere), (present, here) = sides if is_new else sides[::-1]
    values = {(x.after if is_new else x.before).handle: "changed" for x in difference.changed}
    values |= {op.handle: present for op in here}
    names = few(base_name(op.name) for op in elsewhere)
    remark = f"{len(elsewhere)} {absent}: {names}" if elsewhere else "" if values else "none"
    return Overlay("Difference", values, remark=remark)


_NAMED = {"flops": _flops, "memory": _memory, "tier": _tier, "phase": _phase}
