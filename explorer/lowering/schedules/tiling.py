"""Simulates a schedule's steps on one op: the order of its loops, and the remaining tile."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from explorer.lowering.schedules.model import LoopNest, ScheduleStep

MAX_VECTOR = 2**14  # iterations; the compiler unrolls them all


@dataclass(frozen=True)
class Tiling:
    """The state after a step. All but `order` are in the op's own order of loops."""

    order: tuple[int, ...]
    tile: tuple[int | None, ...]  # at most; None is unknown
    steps: tuple[int, ...] = ()  # of the loops that the step made; 0 where it made none
    ragged: frozenset[int] = frozenset()  # those of them whose last tile may be smaller
    remainders: frozenset[tuple[int, int]] = frozenset()  # each smaller tile's loop and size


def tilings(steps: Sequence[ScheduleStep], nest: LoopNest) -> Iterator[Tiling]:
    """Yields the state after each step. Raises at the first step that cannot apply."""
    state, count = Tiling(tuple(range(len(nest.extents))), nest.extents), len(nest.extents)
    for step in steps:
        state, numbers = replace(state, steps=(), ragged=frozenset()), step.numbers
        if step.name == "interchange":
            if len(numbers) != count:
                raise step.error(f"It names {len(numbers)} loops, and {nest}.")
            state = replace(state, order=tuple(state.order[n] for n in numbers))
        elif step.name in ("tile", "parallelize", "fuse"):
            state = _tiled(state, step, nest)
        elif step.name == "pack" and numbers[0] >= len(nest.operands) - 1:
            raise step.error(f"The inputs of {nest.name} are 0 to {len(nest.operands) - 2}.")
        elif step.name == "vectorize":
            _require_small(state, step, nest)
        yield state


def _tiled(state: Tiling, step: ScheduleStep, nest: LoopNest) -> Tiling:
    loops = nest.result_loops if step.name == "fuse" else state.order
    if any(step.numbers[len(loops) :]):
        whole = f"the result has {len(loops)} axes" if step.name == "fuse" else nest
        raise step.error(f"It has {len(step.numbers)} sizes, and {whole}.")
    named = zip(loops, step.numbers, strict=False)
    sizes = {loop: size for loop, size in named if size and loop is not None}
    if step.name == "parallelize" and nest.reductions & sizes.keys():
        raise step.error(f"Threads would race along a reduction, and {nest}. Give that one 0.")
    steps = tuple(sizes.get(loop, 0) for loop in range(len(state.tile)))
    tile = (
        min(new, old or new) if new else old for new, old in zip(steps, state.tile, strict=True)
    )
    spans = {*state.remainders, *((n, size) for n, size in enumerate(state.tile) if size)}
    left = {(n, rest) for n, size in spans if (rest := size % steps[n] if steps[n] else size)}
    split = {n for n, size in sizes.items() if size < (state.tile[n] or math.inf)}
    ragged = {n for n in split if state.tile[n] is None or n in dict(left)}
    return Tiling(state.order, tuple(tile), steps, frozenset(ragged), frozenset(left))


def _require_small(state: Tiling, step: ScheduleStep, nest: LoopNest) -> None:
    shown = "×".join(str(state.tile[loop] or "?") for loop in state.order)
    if None in state.tile:
        raise step.error(f"The tile is {shown}. Tile each dynamic loop first.")
    if math.prod(filter(None, state.tile)) > MAX_VECTOR:
        raise step.error(
            f"The tile of {nest.name} is {shown}, and a vector has at most {MAX_VECTOR:,} "
            "iterations. Tile it first to what the registers hold, as in tile(4, 64, 1)."
        )
