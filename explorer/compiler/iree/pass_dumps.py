"""Reads the passes that changed something from what IREE's tools print after each."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Iterator, Sequence

from explorer.compiler import listing, process
from explorer.compiler.mlir_tools import IREE, bindings
from explorer.compiler.passes import Pass

_PRINT_CHANGES = (
    *("--mlir-print-ir-after-all", "--mlir-print-ir-after-change", "--mlir-disable-threading"),
    *("--mlir-print-assume-verified", "--mlir-elide-elementsattrs-if-larger=64"),
)
_HEADER = re.compile(
    r"^(?:// -----// IR Dump After .*?: ([\w-]+).*|\*\*\* IR Dump After (.*?) on (.*) \*\*\*)\n",
    re.M,
)
_OP_HEAD = re.compile(r" *([\w.]+)(?: (?:public|private|internal))?( @[^\s(]+)?")


def in_module(command: Sequence[str], text: str) -> list[Pass]:
    local = IREE.parse(text).operation.get_asm(use_local_scope=True, large_elements_limit=64)
    return _spliced_passes(local.strip(), _log([*command, "--mlir-print-local-scope"], text))


def in_kernel(command: Sequence[str], text: str, kernel: str) -> dict[str, list[Pass]]:
    """Returns the passes on one kernel, by the language they work in: mlir, llvm and machine."""
    module = IREE.parse(text)
    for top in listing.children(module.operation):
        if any(listing.symbol_of(x) == kernel for x in listing.descendants(top)):
            bindings().SymbolTable.set_visibility(top, "public")  # or it would be pruned
        elif top.name != "util.global":
            top.erase()
    text = module.operation.get_asm()
    options = ["--mlir-print-ir-module-scope", "--compile-to=hal"]
    options += ["--print-changed=quiet", f"--filter-print-funcs={kernel}"]
    found: dict[str, list[Pass]] = {"mlir": [], "llvm": [], "machine": []}
    latest = {"mlir": text.strip()}
    for name, is_mlir, dump in _dumps(_log([*command, *options], text)):
        language = "mlir" if is_mlir else "machine" if dump.startswith("# Machine") else "llvm"
        if language == "llvm":
            if not dump.startswith(("define", "; Function")):
                continue  # a dump of one loop; the next of the function holds its change
            dump = re.sub(r",? !dbg !\d+", "", dump)
        elif is_mlir and "hal.executable.binary" in dump:
            break
        before = latest.get(language, latest.get("llvm", dump))
        if dump != before:
            found[language].append(Pass(name, [(before, dump)], is_mlir))
        latest[language] = dump
    return found


def _log(command: Sequence[str], text: str) -> str:
    try:
        return process.run([*command, *_PRINT_CHANGES, "-o", os.devnull], text)[1]
    except process.Failed as failure:
        raise process.Failed(failure.diagnostics[-2000:], failure.status) from None


def _dumps(log: str) -> Iterator[tuple[str, bool, str]]:
    """Yields each pass's name, whether it is one of MLIR's, and the IR after it."""
    headers = list(_HEADER.finditer(log))
    for header, following in zip(headers, [*headers[1:], None], strict=False):
        dump = log[header.end() : following.start() if following else len(log)].strip()
        name = header[1] or re.sub(r".*\((.*)\)$", r"\1", header[2])
        yield name, bool(header[1]), dump


def _spliced_passes(module: str, log: str) -> list[Pass]:
    """Returns the passes in a log of per-op dumps, by splicing each dump into the module. Printing
    the whole module after each pass on each function would take many compiles' time."""
    lines = module.split("\n")
    passes: list[Pass] = []
    merged: dict[tuple[str, int], Pass] = {}  # the runs of a nested pipeline on many ops are one
    runs: collections.Counter[tuple[str, str]] = collections.Counter()
    for name, _, dump in _dumps(log):
        new = dump.split("\n")
        first, last = _place_of(new, lines)
        depth = listing.indentation(lines[first])
        before = "\n".join(line[depth:] for line in lines[first : last + 1])
        if before == dump:
            continue
        lines[first : last + 1] = [line and " " * depth + line for line in new] if depth else new
        if depth == 0:
            merged.clear()
            runs.clear()
        head = _OP_HEAD.match(new[0])
        runs[key := (name, head[0] if head else "")] += 1
        if (name, runs[key]) not in merged:
            passes.append(merged.setdefault((name, runs[key]), Pass(name)))
        merged[name, runs[key]].changes.append((before, dump))
    return passes


def _place_of(dump: list[str], lines: list[str]) -> tuple[int, int]:
    """Returns the line range of the dumped op: the one of that name, or the most alike."""
    head = _OP_HEAD.match(dump[0])
    starts = [
        index
        for index, line in enumerate(lines)
        if head
        and head[1] in line
        and (own := _OP_HEAD.match(line))
        and own.groups() == head.groups()
    ]
    places = [(start, listing.end_of_op(lines, start)) for start in starts]
    if len(places) < 2:
        return places[0] if places else (0, len(lines) - 1)
    new = set(map(str.strip, dump))

    def likeness(place: tuple[int, int]) -> float:
        old = set(map(str.strip, lines[place[0] : place[1] + 1]))
        return len(old & new) / len(old | new)

    return max(places, key=likeness)
