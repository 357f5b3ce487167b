"""Passes and hand edits on a stage's IR, which keep its links; and the compile that follows."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from explorer.analysis.ir.stage_ir import StageIr
from explorer.compiler import listing, parsing, pipelines
from explorer.compiler.compilation import Binary, Compilation, Rejected
from explorer.compiler.listing import Entry, Listing, Mark
from explorer.compiler.mlir_tools import IREE, MlirModule
from explorer.compiler.passes import Pass
from explorer.compiler.scheduling.pipeline import without_scripts
from explorer.compiler.text_diff import aligned, hunks
from explorer.compiler.toolchain import START
from explorer.errors import CompileError, ExplorerError
from explorer.graph import Graph
from explorer.lowering.mlir_files import normalize_text
from explorer.lowering.printer import HANDLE_FILE


def applied(modules: list[MlirModule], steps: Sequence[str]) -> tuple[list[MlirModule], list[Pass]]:
    """Runs the passes, and returns the modules and those passes that changed something."""
    found = []
    texts = [_readable(module) for module in modules]
    for step in steps:
        modules = [pipelines.apply(module, step) for module in modules]
        before, texts = texts, [_readable(module) for module in modules]
        if changes := [(old, new) for old, new in zip(before, texts, strict=True) if old != new]:
            found.append(Pass(step, changes))
    return modules, found


def edited(stage: StageIr, text: str) -> list[MlirModule]:
    """Parses a stage's edited text into one module for each compiled segment."""
    originals = stage.listings if stage.modules else []
    if not isinstance(text, str):
        raise ExplorerError(f"edit() takes the stage's new text, not a {type(text).__name__}.")
    lines = _with_constants(normalize_text(text).split("\n"), stage.lines)
    parts = parsing.parts_of("\n".join(lines)) or [""]
    if len(parts) != len(originals):
        raise ExplorerError(
            f"The program has {len(originals)} compiled segments and this text has "
            f"{len(parts)}. Keep one `{parsing.SEPARATOR}` line between each two."
        )
    modules = []
    for original, own in zip(originals, parts, strict=True):
        module = parsing.checked(own, "The edited text", original.module.tools)
        modules.append(module._replace(text=_relinked(Listing(module), original)))
    return modules


def resumed(earlier: Compilation, phase: str, module: MlirModule, graph: Graph) -> Binary:
    """Compiles a module that stands in for what the `earlier` compile had after `phase`."""
    module = without_scripts(module)
    phase = earlier.toolchain.first_phase(module, phase)
    module = parsing.convert_syntax(module, IREE if phase == START else earlier.toolchain.tools)
    try:
        return Compilation(replace(earlier.job, module=module, first=phase), earlier).binary()
    except Rejected as rejection:
        if parsing.has_unknown_dialect(module):
            raise CompileError(
                "This IR has ops or types of a dialect that no compiler here knows, so it can be "
                "drawn and transformed but not run. Lower them with the dialect's own tool first."
            ) from None
        handles = map(int, re.findall(rf'{HANDLE_FILE}"?:(\d+):', rejection.diagnostics))
        places = (
            f"\n{graph.all_ops[h].source.excerpt()}" for h in handles if h < len(graph.all_ops)
        )
        raise CompileError(f"The compiler rejects this IR: {rejection}{next(places, '')}") from None


def _readable(module: MlirModule) -> str:
    return "\n".join(map(listing.elided, module.printed().split("\n")))


def _with_constants(lines: list[str], originals: Sequence[str]) -> list[str]:
    """Puts back the big constants that the text was shown without."""
    for left, right in hunks(aligned(list(map(listing.elided, originals)), lines)):
        hidden = iter(x for i in left for x in listing.BIG_CONSTANT.findall(originals[i]))
        for j in right:
            while listing.ELIDED in lines[j]:
                if (constant := next(hidden, None)) is None:
                    raise ExplorerError(
                        f"Line {j + 1} has an elided constant whose values are not known. Edit "
                        "the text of to_string(elide=False)."
                    )
                lines[j] = lines[j].replace(listing.ELIDED, constant, 1)
    return lines


def _relinked(new: Listing, old: Listing) -> str:
    """Returns the new text, in which each op has the location of the op that it replaces."""
    starts = {entry.line - 1: entry for entry in old.entries}
    marks: dict[int, frozenset[Mark]] = {}
    for left, right in hunks(aligned(old.lines, new.lines)):
        for n, j in enumerate(right):
            replaced = left[n : n + 1] if len(left) == len(right) else left
            marks[j] = frozenset(x for i in replaced if i in starts for x in starts[i].marks)

    def marks_for(entry: Entry) -> frozenset[Mark]:
        is_inner = entry.parent is not None and entry.parent.name.startswith(("linalg.", "scf."))
        return marks[entry.line - 1] or (
            marks_for(entry.parent) if entry.parent and is_inner else frozenset()
        )

    return new.with_locations(marks_for)
