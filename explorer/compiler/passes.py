"""The passes that changed something in one phase, or in the code generation of one kernel."""

from __future__ import annotations

import collections
import functools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from explorer.compiler import binaries, listing, process
from explorer.compiler.phases import Compilation
from explorer.compiler.text_diff import Diff, unified
from explorer.compiler.upstream import pipeline as upstream
from explorer.compiler.upstream.client import ask

_PRINT_CHANGES = (
    *("--mlir-print-ir-after-all", "--mlir-print-ir-after-change", "--mlir-disable-threading"),
    *("--mlir-print-assume-verified", "--mlir-elide-elementsattrs-if-larger=64"),
)
_HEADER = re.compile(
    r"^(?:// -----// IR Dump After .*?: ([\w-]+).*|\*\*\* IR Dump After (.*?) on (.*) \*\*\*)\n",
    re.M,
)
# Dumps of a pass in mid-pipeline need not verify, and are too many to parse, so lines are counted.
_MLIR_OP = re.compile(r'^ *(?:%[\w$.:, %-]+ = |"?\w+\.[\w.]+|(?:return|module|call)\b)', re.M)
_INSTRUCTION = re.compile(r"^(?:\d+B)?[ \t]+(?!successors:|liveins:|fi#|cp#)[^\s;]", re.M)
_OP_HEAD = re.compile(r" *([\w.]+)(?: (?:public|private|internal))?( @[^\s(]+)?")


@dataclass(frozen=True, eq=False)
class Pass:
    """One pass, with the functions or the module that it changed."""

    name: str
    changes: list[tuple[str, str]] = field(default_factory=list)  # texts before and after
    _is_mlir: bool = True

    @property
    def before(self) -> str:
        return "\n".join(before for before, _ in self.changes)

    @property
    def after(self) -> str:
        return "\n".join(after for _, after in self.changes)

    @functools.cached_property
    def diff(self) -> Diff:
        return Diff("\n".join(filter(None, (unified(*change) for change in self.changes))))

    @functools.cached_property
    def ops_before(self) -> int:
        return _count(self.before, self._is_mlir)

    @functools.cached_property
    def ops_after(self) -> int:
        return _count(self.after, self._is_mlir)

    @property
    def op_change(self) -> int:
        return self.ops_after - self.ops_before

    def __repr__(self) -> str:
        return f"{self.name}: {self.op_change:+} ops\n{self.diff}"

    def _repr_html_(self) -> str:
        return Diff(f"@@ {self!r}")._repr_html_()


def _count(text: str, is_mlir: bool) -> int:
    return len((_MLIR_OP if is_mlir else _INSTRUCTION).findall(text))


def between(compilation: Compilation, first: str, last: str) -> list[Pass]:
    """The passes that take the IR of one phase to that of a later one."""
    if compilation.is_upstream:
        return _upstream_passes(compilation, first, last)
    text = compilation.text(first)
    options = [f"--compile-to={last}", "--mlir-print-local-scope"]
    log = _log([*binaries.command(compilation.flags_from(first)), *options], text)
    return _in_pieces(_local_text(text), log)


def in_kernel(compilation: Compilation, kernel: str) -> dict[str, list[Pass]]:
    """The passes on one kernel, by the language that they work in: mlir, llvm and machine."""
    module = listing.parse(compilation.text("executable-sources"))
    for top in listing.children(module.operation):
        if any(listing.symbol_of(x) == kernel for x in listing.descendants(top)):
            listing.bindings().SymbolTable.set_visibility(top, "public")  # or it would be pruned
        elif top.name != "util.global":
            top.erase()
    text = module.operation.get_asm()
    options = ["--mlir-print-ir-module-scope", "--compile-to=hal"]
    options += ["--print-changed=quiet", f"--filter-print-funcs={kernel}"]
    flags = compilation.flags_from("executable-sources")
    found: dict[str, list[Pass]] = {"mlir": [], "llvm": [], "machine": []}
    latest = {"mlir": text.strip()}
    for name, is_mlir, dump in _dumps(_log([*binaries.command(flags), *options], text)):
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


def _upstream_passes(compilation: Compilation, first: str, last: str) -> list[Pass]:
    text = compilation.text(first)
    if first == "start":
        pipeline = f"--pass-pipeline=builtin.module({','.join(upstream.TO_LINALG)})"
        log = _log([process.tool("iree-opt"), pipeline, "--mlir-print-local-scope"], text)
        return _in_pieces(_local_text(text), log)
    names = upstream.passes_to(last, compilation.flags, text)
    located = [text, *ask("run_passes", text, names)]
    texts = [listing.plain_text(x, upstream=True) for x in located]
    steps = zip(names, texts, texts[1:], strict=False)
    return [Pass(name.partition("{")[0], [(a, b)]) for name, a, b in steps if a != b]


def _log(command: Sequence[str], text: str) -> str:
    try:
        return process.run([*command, *_PRINT_CHANGES, "-o", os.devnull], text)[1]
    except process.Failed as failure:
        raise binaries.Rejected(failure.diagnostics[-20_000:]) from None


def _local_text(text: str) -> str:
    module = listing.parse(text)
    return module.operation.get_asm(use_local_scope=True, large_elements_limit=64).strip()


def _dumps(log: str) -> Iterator[tuple[str, bool, str]]:
    """Each pass's name, whether it is one of MLIR's, and the IR after it."""
    headers = list(_HEADER.finditer(log))
    for header, following in zip(headers, [*headers[1:], None], strict=False):
        dump = log[header.end() : following.start() if following else len(log)].strip()
        name = header[1] or re.sub(r".*\((.*)\)$", r"\1", header[2])
        yield name, bool(header[1]), dump


def _in_pieces(module: str, log: str) -> list[Pass]:
    """To print the whole module after each pass on each function would take many compiles' time.
    So each dump is of one op only, and we keep the module up to date by splicing them in."""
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
        runs[turn := (name, head[0] if head else "")] += 1
        if (name, runs[turn]) not in merged:
            passes.append(merged.setdefault((name, runs[turn]), Pass(name)))
        merged[name, runs[turn]].changes.append((before, dump))
    return passes


def _place_of(dump: list[str], lines: list[str]) -> tuple[int, int]:
    """The lines of the op that was dumped: the one of that name, or the most alike of several."""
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
