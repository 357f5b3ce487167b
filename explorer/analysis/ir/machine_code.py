"""LLVM IR and assembly without their debug tables, linked through those tables to the source.

A location `"handle":HANDLE:POSITION` reaches the line table as line HANDLE, column POSITION.
In a user's kernel, the column is 0 and the line is the number of one of the kernel's own.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from explorer.analysis.ir.program_ir import ProgramIr, SegmentIr
from explorer.analysis.ir.stage_text import StageText

Line = tuple[str, str, tuple[int, int] | None]  # text, the instruction's name, line and column

_LLVM_FUNCTION = re.compile(r'^define [^\n]*?@"?([^"(]+)"?\(.*?^}', re.M | re.S)
_LLVM_LOCATION = re.compile(
    r"^(!\d+) = (?:distinct )?!DILocation\(line: (\d+)(?:, column: (\d+))?", re.M
)
_LLVM_INSTRUCTION = re.compile(r"  (?:%\S+ = )?(?:tail |musttail )?([a-z]\w*)")
_ASM_FUNCTION = re.compile(
    r'^"?([^\s".][^\s"]*)"?:(?: +[#;/][^\n]*)?\n.*?^\.Lfunc_end', re.M | re.S
)
_FUNCTIONS = {
    "llvm": _LLVM_FUNCTION,
    **dict.fromkeys(("asm", "amdgpu"), _ASM_FUNCTION),
    "ptx": re.compile(
        r"^(?:\.\w+ )?\.(?:entry|func)(?: +\([^)]*\))? ([^\s(]+)\([^;{]*\{.*?^}", re.M | re.S
    ),
    "metal": re.compile(r"^\w[\w<>: ]*? (\w+)\([^\n]*\n\{.*?^}", re.M | re.S),
}
_ASM_NOISE = re.compile(r"\s*\.(?:loc|file|cfi_\w+)\b|\.L(?:tmp|func_)")


def add_machine_code(
    linked: StageText, program: ProgramIr, segment: SegmentIr, text: str, language: str
) -> None:
    """Adds the kernels and the functions that they call, and skips the rest of IREE's library."""
    kernels = {launch.kernel for launch in segment.launches}
    respelled = {re.sub(r"\W", "_", kernel): kernel for kernel in kernels}  # as C needs it
    functions = {respelled.get(x[1], x[1]): x[0] for x in _FUNCTIONS[language].finditer(text)}
    if not segment.compilation.toolchain.outlines_kernels:  # its functions hold all their loops
        kernels = {name for name in functions if not name.startswith("_mlir_")}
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
        first = len(linked.lines) + 1
        kernel = program.prefix_of(segment) + name if name in kernels else ""
        linked.add(*(line for line, _, _ in lines), "")
        if kernel:
            linked.kernels[kernel] = (first, first + len(lines) - 1)
            everything = segment.handles(segment.in_kernel(name, ()))
            linked.add_op(
                program.graph, "function", *linked.kernels[kernel], everything, kernel=kernel
            )
        by_place: dict[tuple[int, int] | None, tuple[int, ...]] = {}
        for number, (_, instruction, place) in enumerate(lines, first):
            if instruction:
                if place not in by_place:
                    is_ours = place and segment.handles(place[1:])[:1] == place[:1]
                    named = segment.in_kernel(name, place[1:] if place and is_ours else ())
                    numbers = place[:1] if place and not place[1] else ()
                    own = segment.line_handles(program.graph, named, numbers)
                    by_place[place] = (*segment.handles(named), *own) if kernel else ()
                linked.add_op(
                    program.graph, instruction, number, number, by_place[place], kernel=kernel
                )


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
            instruction = re.match(r"\t(?:@\S+ +)?([a-z][\w.]*)", line)
            yield line.expandtabs(8), instruction[1] if instruction else "", place
