"""From a Python line, a module, a parameter or an op to the lines of a stage, and back."""

from __future__ import annotations

import difflib
import html
import os
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from explorer.analysis.fusion import users
from explorer.analysis.pages import Page
from explorer.errors import ExplorerError
from explorer.graph import Frame, Graph, Op, Source

_TOKENS = re.compile(
    r'(//.*|(?<=  )[#;] .*)|([%^][\w.$]+)|("[^"]*"|@[\w$]+)|(\b[a-z_]+(?:\.|::)[\w.]+)'
)
_COLOURS = ("#888", "#2b86c5", "#2e9e5b", "#c9681a")


def line_handles(page: Page) -> list[tuple[int, ...]]:
    """For each line, the handles of the innermost op around it that has any."""
    found: list[tuple[int, ...]] = [()] * len(page.lines)
    for op in page.ops:
        if op.handles:
            found[op.line - 1 : op.end_line] = [op.handles] * (op.end_line - op.line + 1)
    return found


def select(
    graph: Graph, line: int | None, file: Any, module: str | None, parameter: str | None, op: Any
) -> set[int]:
    """The handles of the recorded ops that meet every condition that is given."""
    chosen: list[set[int]] = []
    if line is not None or file is not None:
        chosen.append(
            {
                x.handle
                for x in graph.ops
                if any(_is_at(frame, line, file) for frame in x.source.stack)
            }
        )
    if module is not None:
        paths = {
            x.handle: {
                ".".join(s.path.split(".")[:n])
                for s in x.source.scopes
                for n in range(s.path.count(".") + 2)
            }
            for x in graph.ops
        }
        _require("module", module, set().union(*paths.values()))
        chosen.append({handle for handle, around in paths.items() if module in around})
    if parameter is not None:
        _require("parameter", parameter, graph.names.values())
        chosen.append(users(graph, [x for x, name in graph.names.items() if name == parameter]))
    if op is not None:
        chosen.append(_handles_of(graph, op))
    if not chosen:
        raise ExplorerError("lines() needs one of line=, file=, module=, parameter= and op=.")
    return set.intersection(*chosen)


def lines_taking(page: Page, graph: Graph, parameter: str) -> set[int]:
    """Those that declare the parameter or take it in."""
    lines = {op.line for op in page.ops if parameter in op.parameters}
    if page.lines[:1] == ["graph("]:
        lines.add(2 + [graph.names.get(value) for value in graph.inputs].index(parameter))
    return lines


def listing_html(lines: Sequence[str], sources_at: Callable[[int], Sequence[Source]]) -> str:
    """Numbered and coloured, with the Python line in the margin wherever it changes."""
    places = [list(dict.fromkeys(x.place for x in sources_at(n + 1))) for n in range(len(lines))]
    margins = [
        "" if not own or own == above else own[0] + f" +{len(own) - 1}" * (len(own) > 1)
        for own, above in zip(places, [None, *places], strict=False)
    ]
    width = max(map(len, margins), default=0)
    rows = [
        f'<span style="color:#888;user-select:none">{html.escape(margin.ljust(width))} {number:>4}  </span>{_coloured(line)}'
        for number, (line, margin) in enumerate(zip(lines, margins, strict=True), 1)
    ]
    style = "max-height:32em;overflow:auto;white-space:pre;line-height:1.35;margin:.5em 0"
    return '<pre style="{}">{}</pre>'.format(style, "\n".join(rows))


def _coloured(line: str) -> str:
    pieces = _TOKENS.split(line)  # plain text, then one piece for each kind of token, and so on
    colours = (None, *_COLOURS)
    return "".join(
        f'<span style="color:{colour}">{html.escape(piece)}</span>'
        if (colour := colours[i % len(colours)])
        else html.escape(piece)
        for i, piece in enumerate(pieces)
        if piece
    )


def _is_at(frame: Frame, line: int | None, file: Any) -> bool:
    name = None if file is None else os.fspath(file)
    in_file = name in (None, frame.file, frame.cell) or frame.file.endswith(f"{os.sep}{name}")
    return in_file and line in (None, frame.line)


def _handles_of(graph: Graph, op: Any) -> set[int]:
    if isinstance(op, str):
        names = {
            x.handle: {x.name, x.name.rpartition(".")[0], x.name.split(".")[:2][-1]}
            for x in graph.ops
        }
        _require("recorded op", op.replace("::", "."), set().union(*names.values()))
        return {handle for handle, own in names.items() if op.replace("::", ".") in own}
    if hasattr(op, "handles"):
        return set(op.handles)
    if isinstance(op, Op | int):
        return {op.handle if isinstance(op, Op) else op}
    raise ExplorerError(f"op= takes an op, a dispatch or an op's name, not a {type(op).__name__}.")


def _require(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        close = difflib.get_close_matches(str(name), list(known), 3, cutoff=0)
        raise ExplorerError(f"No {kind} is named {name!r}. The closest names are {close}.")
