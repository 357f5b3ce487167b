"""A picture of a schedule: its loops, its tiles over each operand, and what each level touches."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from explorer.analysis.performance import charts
from explorer.analysis.tables import amount
from explorer.errors import ExplorerError
from explorer.lowering.schedules.model import LoopNest, NestOperand, ScheduleStep
from explorer.lowering.schedules.tiling import tilings
from explorer.target import Registers

_LINE_POINTS = 13  # of the loop nest's text
_MOST_GRID_LINES = 64
_WHOLE = "#555b63"


class _Level(NamedTuple):
    name: str
    tile: Sequence[int]
    colour: str


def picture(
    steps: Sequence[ScheduleStep], nest: LoopNest, registers: Registers | None
) -> charts.Plot:
    if None in nest.extents:
        raise ExplorerError("A schedule is drawn to scale. Trace the model with fixed sizes.")
    levels = [_Level("the whole op", _known(nest.extents), _WHOLE)]
    for step, state in zip(steps, tilings(steps, nest), strict=True):
        if state.steps:
            colour = charts.COLOURS[(len(levels) - 1) % len(charts.COLOURS)]
            levels.append(_Level(str(step), _known(state.tile), colour))
    lines = list(_loops(steps, nest, levels))
    heights = [_LINE_POINTS * (len(lines) + 1), 170, 50 + 20 * len(levels)]
    with charts.figure((charts.WIDTH, sum(heights) + 30)) as figure:
        top, middle, bottom = figure.subfigures(3, height_ratios=heights)
        for number, (text, colour) in enumerate(lines):
            place = 1 - (number + 0.5) / (len(lines) + 1)
            indent = 0.02 + 0.01 * (len(text) - len(text.lstrip()))  # SVG drops leading spaces
            top.text(
                indent, place, text.lstrip(), color=colour, family="monospace", size=9, va="top"
            )
        names = [*(f"input {n}" for n in range(len(nest.operands) - 1)), "result"]
        panels = middle.subplots(1, len(names), squeeze=False)[0]
        for axes, name, operand in zip(panels, names, nest.operands, strict=True):
            _draw_tiles(axes, name, operand, levels)
        _draw_working_sets(bottom.subplots(), nest, levels, registers)
        title = f"Schedule of {nest.name}, {'×'.join(map(str, nest.extents))}"
        figure.suptitle(title, x=0.02, ha="left", fontweight="bold")
        return charts.plot(figure, title)


def _known(sizes: Sequence[int | None]) -> list[int]:
    return [size or 1 for size in sizes]


def _letters(nest: LoopNest) -> str:
    return "ijk" if len(nest.extents) <= 3 else "abcdefghijklmnop"


def _loops(
    steps: Sequence[ScheduleStep], nest: LoopNest, levels: Sequence[_Level]
) -> Iterator[tuple[str, str]]:
    """Yields each line of the loop nest, with its level's colour."""
    names, level, depth = _letters(nest), 0, 0
    order: Sequence[int] = range(len(nest.extents))
    for step, state in zip(steps, tilings(steps, nest), strict=True):
        order = state.order
        if state.steps:
            outer, level = levels[level].tile, level + 1
            word = "parallel for" if step.name == "parallelize" else "for"
            for loop in (n for n in order if state.steps[n]):
                head = (
                    f"{word} {names[loop]}{level} in range(0, {outer[loop]}, {state.steps[loop]}):"
                )
                yield "  " * depth + head, levels[level].colour
                depth += 1
        elif step.name == "pack":
            yield f"{'  ' * depth}copy the tile of input {step.numbers[0]}", levels[level].colour
        elif step.name == "unroll":
            yield f"{'  ' * depth}# unrolled {step.numbers[0]} times", levels[level].colour
    tile = levels[level].tile
    if any(step.name == "vectorize" for step in steps):
        sizes = "×".join(str(tile[loop]) for loop in order)
        yield f"{'  ' * depth}all {sizes} iterations at once, in vectors", "black"
    else:
        for loop in (n for n in order if tile[n] > 1):
            yield f"{'  ' * depth}for {names[loop]} in range({tile[loop]}):", "black"
            depth += 1
        yield f"{'  ' * depth}one iteration of {nest.name}", "black"
    if steps[0].name == "fuse":
        indent = "  " * len(list(filter(None, steps[0].numbers)))
        yield f"{indent}the elementwise ops that follow, on this tile", levels[1].colour


def _footprint(operand: NestOperand, tile: Sequence[int]) -> list[int]:
    """Returns how far each index, such as d2 * 2 + d5, reaches within one tile."""
    terms = (re.findall(r"d(\d+)(?: \* (\d+))?", index) for index in operand.indices)
    return [1 + sum((tile[int(loop)] - 1) * int(step or 1) for loop, step in x) for x in terms]


def _draw_tiles(axes: Any, name: str, operand: NestOperand, levels: Sequence[_Level]) -> None:
    """Draws an operand's last two axes, with each level's tiles inside the first tile above it."""
    sizes = [[1, 1, *_footprint(operand, level.tile)][-2:] for level in levels]
    axes.set(xlim=(0, sizes[0][1]), ylim=(sizes[0][0], 0), xticks=[], yticks=[])
    axes.set_box_aspect(min(max(sizes[0][0] / sizes[0][1], 1 / 3), 3))
    axes.set_title(
        f"{name}: {'×'.join(map(str, operand.shape)) or 'a number'}", size=9, loc="center"
    )
    for level, (rows, columns), (height, width) in zip(levels[1:], sizes, sizes[1:], strict=False):
        look = {"color": level.colour, "linewidth": 0.5}
        if max(rows // height, columns // width) <= _MOST_GRID_LINES:
            axes.hlines(range(height, rows, height), 0, columns, alpha=0.5, **look)
            axes.vlines(range(width, columns, width), 0, rows, alpha=0.5, **look)
        for colour, alpha in (("white", 1), (level.colour, 0.3)):  # or the levels' tints would mix
            axes.fill_between([0, width], 0, height, facecolor=colour, alpha=alpha, linewidth=0)
        axes.plot(
            [0, width, width, 0, 0], [0, 0, height, height, 0], color=level.colour, clip_on=False
        )
        if height * width * 400 < math.prod(sizes[0]):  # it would be lost in the corner
            axes.plot(width / 2, height / 2, "s", color=level.colour, markersize=4, clip_on=False)
    tiles = ("×".join(map(str, _footprint(operand, level.tile))) for level in levels[1:])
    axes.set_xlabel("\n".join(tiles) if len(operand.shape) > 2 else " → ".join(tiles), size=9)


def _draw_working_sets(
    axes: Any, nest: LoopNest, levels: Sequence[_Level], registers: Registers | None
) -> None:
    def working_set(tile: Sequence[int]) -> int:
        bits = (int(re.sub(r"\D", "", x.element) or 64) for x in nest.operands)
        counts = (math.prod(_footprint(x, tile)) for x in nest.operands)
        return sum(count * -(-each // 8) for count, each in zip(counts, bits, strict=True))

    sizes, found = [working_set(level.tile) for level in levels], torch.cpu.get_capabilities()
    stores = {name: found.get(f"{name.lower()}_cache_size") for name in ("L1d", "L2", "L3")}
    stores["registers"] = registers and registers.number * registers.lanes * 4
    known = {name: size for name, size in stores.items() if size}
    bars = axes.barh(range(len(levels)), sizes, 0.6, color=[x.colour for x in levels], log=True)
    box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    axes.bar_label(bars, [amount(size, "B") for size in sizes], padding=4, size=9, bbox=box)
    for size in known.values():
        axes.axvline(size, color="black", linewidth=0.8, linestyle="--")
    extremes = [*sizes, *known.values()]
    axes.set_xlim(min(extremes) / 4, max(extremes) * 5)
    axes.set_xticks([*known.values()], [f"{x}\n{amount(known[x], 'B')}" for x in known], size=9)
    axes.set_yticks(range(len(levels)), [level.name for level in levels], size=9)
    axes.invert_yaxis()
    axes.minorticks_off()
    axes.grid(False)
    axes.set_title("Working set of each level, and this machine's caches", size=10)
