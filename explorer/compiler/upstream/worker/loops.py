"""Finds the loops that a transform has made wrong. MLIR's own transforms do not look for these."""

from __future__ import annotations

from typing import Any

_WRITES = ("tensor.insert_slice", "tensor.insert", "vector.transfer_write")
_PLACING = (*_WRITES, "tensor.parallel_insert_slice", "scf.for")
_RACE = "threads would write the same tile, as along a reduction"
_RESTART = (
    "each iteration along the reduction would start its accumulator again. Fuse with a size of 0 "
    "for the reduction, and then tile that"
)


def wrong_loops(text: str) -> list[str]:
    """Returns what is wrong, for each loop of the module that cannot give the right result."""
    from mlir import ir

    def check(op: Any) -> Any:
        if op.name == "scf.forall" and op.results and _has_race(op):
            found.append(_RACE)
        if op.name == "scf.for" and op.results and _drops_iterations(op):
            found.append(_RESTART)
        return ir.WalkResult.ADVANCE

    found: list[str] = []
    with ir.Context():
        ir.Module.parse(text).operation.walk(check)
    return found


def _has_race(forall: Any) -> bool:
    """Returns whether threads of an scf.forall write the same tile, as along a reduction."""
    counters = list(forall.regions[0].blocks[0].arguments)[: -len(forall.results)]
    return not all(map(_places_a_result, counters))


def _drops_iterations(loop: Any) -> bool:
    """Returns whether each iteration of an scf.for overwrites the last one's tile unread.

    That happens when the op that starts an accumulator is fused into the loop of a reduction.
    """
    counter, *carried = loop.regions[0].blocks[0].arguments
    return not (_runs_once(loop) or _places_a_result(counter) or any(map(_is_read, carried)))


def _runs_once(loop: Any) -> bool:
    makers = [getattr(x.owner, "operation", None) for x in list(loop.operands)[:3]]
    if not all(op is not None and op.name == "arith.constant" for op in makers):
        return False
    start, stop, step = (op.attributes["value"].value for op in makers)  # type: ignore[union-attr]
    return start + step >= stop


def _places_a_result(index: Any) -> bool:
    return any(
        use.owner.operation.name in _PLACING
        or any(str(x.type) == "index" and _places_a_result(x) for x in use.owner.results)
        for use in index.uses
    )


def _is_read(tensor: Any) -> bool:
    return any(_reads(use.owner.operation, use.operand_number) for use in tensor.uses)


def _reads(op: Any, position: int) -> bool:
    """Returns whether the op, or one that its result reaches, reads this operand's elements."""
    if op.name in ("scf.for", "scf.forall") or (op.name.startswith("linalg.") and len(op.regions)):
        # Their last operands and the last arguments of their block correspond.
        inner = list(op.regions[0].blocks[0].arguments)[position - len(op.operands)]
        return _is_read(inner) if op.name.startswith("scf.") else any(True for _ in inner.uses)
    is_destination = position == 1 and op.name in (*_WRITES, "tensor.parallel_insert_slice")
    if is_destination or op.name in ("tensor.extract_slice", "tensor.cast"):
        return any(map(_is_read, op.results))
    return op.name not in ("tensor.dim", "scf.yield")
