"""The control-flow graph of a kernel's LLVM IR."""

from __future__ import annotations

import collections
import itertools
import re
from dataclasses import replace

from explorer.analysis.ir.control_flow import branch_label, in_reverse_postorder, named_value
from explorer.analysis.ir.stage_text import StageOp, StageText
from explorer.analysis.tables import plural
from explorer.graph import Graph, Kind, Op
from explorer.graph.names import few

_NAME = r'"[^"]*"|[\w.$-]+'
_LABEL = re.compile(rf"({_NAME}):")
_TARGET = re.compile(rf"label %({_NAME})")
_INCOMING = re.compile(rf"\[ ([^\[\]]+), %({_NAME}) \]")


def graph_of(text: StageText, first: int, last: int) -> Graph:
    """Returns a graph with one op for each basic block. An edge shows what it gives to phis."""
    blocks: dict[str, list[int]] = {}
    name = "entry"
    for number in range(first + 1, last):
        name = label[1] if (label := _LABEL.match(text.lines[number - 1])) else name
        blocks.setdefault(name, []).append(number)
    code = {name: "\n".join(text.lines[n - 1] for n in lines) for name, lines in blocks.items()}
    targets = {name: _TARGET.findall(code[name]) for name in blocks}
    edges = {}
    for name, target in [(source, x) for source in blocks for x in targets[source]]:
        # A phi calls an entry block that has no label by a number.
        given = (
            x
            for x, origin in _INCOMING.findall(code[target])
            if name == (origin if origin in blocks else "entry")
        )
        edges[name, target] = named_value(few((x for x in given if len(x) < 12), 2))
    by_line = {op.line: op for op in text.ops if op.name != "function"}
    ops: list[Op] = []
    for name in in_reverse_postorder(targets):
        own = [by_line[n] for n in blocks[name] if n in by_line]
        counts = collections.Counter(_instruction(text.lines[op.line - 1], op) for op in own)
        common = ", ".join(f"{count} {kind}" for kind, count in counts.most_common(3))
        branch = branch_label([f"%{x}" for x in targets[name]])
        ops.append(
            replace(
                own[0],
                name=f"%{name}",
                args=tuple(value for (_, target), value in edges.items() if target == name),
                results=tuple(value for (source, _), value in edges.items() if source == name),
                kwargs={
                    "label": f"{plural(len(own), 'instruction')}: {common}; {branch}".rstrip("; ")
                },
                kind=Kind.EFFECT,
                handles=tuple(sorted({*itertools.chain(*(op.handles for op in own))})),
                sources=(),
                end_line=own[-1].line,
            )
        )
    return Graph((), tuple(ops), ())


def _instruction(line: str, op: StageOp) -> str:
    intrinsic = re.search(r"@llvm\.(\w+)", line)
    return intrinsic[1] if intrinsic else op.name
