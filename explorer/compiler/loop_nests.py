"""Finds a module's outermost loop nests, which count as kernels where none is outlined."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from explorer.compiler.listing import Entry, Listing
from explorer.compiler.mlir_tools import MlirModule
from explorer.compiler.upstream.worker.engine import TICK

LOOPS = ("scf.for", "scf.forall", "scf.parallel", "affine.for")


def is_linalg(name: str) -> bool:
    return name.startswith("linalg.") and name not in ("linalg.yield", "linalg.index")


@functools.lru_cache(maxsize=4)
def generalized(module: MlirModule) -> MlirModule:
    """Returns the module with named linalg ops made generic, so that they state their loops."""
    return module._replace(text=module.tools.run(module.text, "linalg-generalize-named-ops"))


def outermost(entry: Entry) -> Iterator[Entry]:
    if is_linalg(entry.name) or entry.name in LOOPS:
        yield entry
    else:
        yield from (nest for child in entry.children for nest in outermost(child))


def with_ticks(text: Listing) -> str:
    """Returns the text with a call of the JIT's timer before and after each loop nest."""
    lines, declaration = list(text.lines), "(i64) attributes {llvm.emit_c_interface}"
    for number, nest in enumerate(outermost(text.root)):
        before, after = (
            f"%{name}{number} = arith.constant {value} : i64\n"
            f"func.call @{TICK}(%{name}{number}) : (i64) -> ()"
            for name, value in (("tick", ~number), ("tock", number))
        )
        lines[nest.line - 1] = f"{before}\n{lines[nest.line - 1]}"
        lines[nest.end_line - 1] += f"\n{after}"
    lines[text.root.line - 1] += f"\nfunc.func private @{TICK}{declaration}"
    return "\n".join(lines)
