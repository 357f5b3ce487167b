"""LLVM IR and assembly, by the same steps that the JIT takes in memory."""

from __future__ import annotations

import re

from explorer.compiler import llvm_tools, process
from explorer.compiler.upstream import client
from explorer.lowering.printer import HANDLE_FILE

_LINE = re.compile(rb"(\.loc\s+\d+ |!DILocation\(line: )(\d+)")
_NO_LINE = 2**31


def commands(level: int, suffix: str) -> list[list[str]]:
    """Returns the commands from the LLVM dialect to the code that has this suffix."""
    steps = [
        ["mlir-translate", "--mlir-to-llvmir"],
        ["opt", f"-O{level}", "-mcpu=native", "-S"],
        ["llc", f"-O{level}", "-mcpu=native", "-asm-verbose=false"],
    ]
    return steps[: {".ll": 2, ".s": 3}.get(suffix, 0)]


def of(text: str, level: int) -> dict[str, bytes]:
    """Returns LLVM IR and assembly, whose line tables carry each op's handle. DWARF has no line 0,
    so handles are shifted by one on the way."""
    text = re.sub(rf'("{HANDLE_FILE}":)(\d+)', lambda x: f"{x[1]}{int(x[2]) + 1}", text)
    with_lines = client.UPSTREAM.run(text, "ensure-debug-info-scope-on-llvm-func")
    translate, optimize, generate = (
        [llvm_tools.tool(name), *options] for name, *options in commands(level, ".s")
    )
    # With no triple, opt would optimize for no processor.
    about = process.output_of([optimize[0], "--version"]).decode()
    triple = [f"-mtriple={x}" for x in re.findall(r"Default target: (\S+)", about)]
    llvm = process.output_of([*optimize, *triple], process.output_of(translate, with_lines))
    files = {"module.ll": llvm, "module.s": process.output_of(generate, llvm)}
    return {name: _LINE.sub(_line_before, code) for name, code in files.items()}


def _line_before(found: re.Match[bytes]) -> bytes:
    return b"%s%d" % (found[1], (int(found[2]) - 1) % _NO_LINE)
