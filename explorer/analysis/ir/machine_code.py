"""LLVM IR and assembly without their debug tables, linked through those tables to the source.

A location `"handle":HANDLE:POSITION` reaches the line table as line HANDLE, column POSITION.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from explorer.analysis.ir.segment_ir import Build, Unit
from explorer.analysis.ir.stage_text import Page, stage_op

Line = tuple[str, str, tuple[int, int] | None]  # text, the instruction's name, line and column

_LLVM_FUNCTION = re.compile(r'^define [^\n]*?@"?([^"(]+)"?\(.*?^}', re.M | re.S)
_LLVM_LOCATION = re.compile(
    r"^(!\d+) = (?:distinct )?!DILocation\(line: (\d+)(?:, column: (\d+))?", re.M
)
_LLVM_INSTRUCTION = re.compile(r"  (?:%\S+ = )?(?:tail |musttail )?([a-z]\w*)")
_ASM_FUNCTION = re.compile(r'^"?([^\s".][^\s"]*)"?:\n.*?^\.Lfunc_end', re.M | re.S)
_ASM_NOISE = re.compile(r"\s*\.(?:loc|file|cfi_\w+)\b|\.L(?:tmp|func_)")


def add_machine_code(page: Page, build: Build, unit: Unit, text: str, language: str) -> None:
    """The kernels, then any functions that they call. IREE links in many that none does."""
    pattern = _LLVM_FUNCTION if language == "llvm" else _ASM_FUNCTION
    functions = {found[1]: found[0] for found in pattern.finditer(text)}
    kernels = {launch.kernel for launch in unit.launches}
    shown = [name for name in functions if name in kernels]
    for name in shown:  # grows as callees are found
        mentioned = set(re.findall(r"[A-Za-z_][\w.$]*", functions[name]))
        shown += [x for x in functions if x in mentioned and x not in shown]
    places = {
        id: (int(line), int(column or 0)) for id, line, column in _LLVM_LOCATION.findall(text)
    }
    for name in shown:
        body = functions[name].split("\n")
        lines = list(_llvm_lines(body, places) if language == "llvm" else _asm_lines(body))
        first = len(page.lines) + 1
        kernel = build.prefix_of(unit) + name if name in kernels else ""
        if kernel:
            page.kernels[kernel] = (first, first + len(lines) - 1)
            everything = unit.handles(unit.in_kernel(name, ()))
            page.ops.append(
                stage_op(build.graph, "function", *page.kernels[kernel], everything, kernel=kernel)
            )
        by_place: dict[tuple[int, int] | None, tuple[int, ...]] = {}
        for number, (line, instruction, place) in enumerate(lines, first):
            page.lines.append(line)
            if instruction:
                if place not in by_place:
                    is_ours = place and unit.handles(place[1:]) == place[:1]
                    named = place[1:] if place and is_ours else ()
                    by_place[place] = unit.handles(unit.in_kernel(name, named)) if kernel else ()
                op = stage_op(
                    build.graph, instruction, number, number, by_place[place], kernel=kernel
                )
                page.ops.append(op)
        page.lines.append("")


def _llvm_lines(body: list[str], places: dict[str, tuple[int, int]]) -> Iterator[Line]:
    for line in body:
        id, instruction = re.search(r"!dbg (!\d+)", line), _LLVM_INSTRUCTION.match(line)
        clean = re.sub(r",? ![\w.]+ !\d+", "", line)
        yield clean, instruction[1] if instruction else "", places.get(id[1]) if id else None


def _asm_lines(body: list[str]) -> Iterator[Line]:
    place = None
    for line in body:
        if found := re.match(r"\s*\.loc\s+\d+ (\d+) (\d+)", line):
            place = (int(found[1]), int(found[2]))
        elif not _ASM_NOISE.match(line):
            instruction = re.match(r"\t([a-z][\w.]*)", line)
            yield line.expandtabs(8), instruction[1] if instruction else "", place
