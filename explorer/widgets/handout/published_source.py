"""The Python that goes into a handout. A cell or a script also holds tokens, paths and notes, so
only what was traced is taken from it."""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Collection, Iterator

from explorer.graph import Frame
from explorer.widgets.state.workloads import Workload

WITHHELD = "…"
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class PublishedSource:
    """A traced function is there whole. Of other code there are only the lines that made ops,
    without their strings and comments. The line that asked for the trace is not there at all."""

    def __init__(self, workload: Workload) -> None:
        self.contents: list[str] = []  # each piece that was taken, in words
        self._callers = workload.callers
        stacks = {source.stack for op in workload.graph.linked_ops for source in op.sources}
        stacks.add(workload.failure.stack if workload.failure else ())
        # With no call of `trace` to go by, a stack runs up to `main`, which is no part of a model.
        self._traced = {
            frame
            for stack in stacks
            for frame in (stack if self._callers else _from_forward(stack))
        }

    def excerpt(self, file: str, frames: Collection[Frame]) -> dict[int, str]:
        """Returns the text to publish, by line number. Each frame gets a line to link to."""
        name = next(iter(frames)).place.rpartition(":")[0]
        text = _Text(file, frames)
        whole: dict[int, str] = {}
        parts: dict[int, str] = {}
        pieces: dict[str, None] = {}
        for frame in sorted(frames, key=lambda frame: frame.line):
            is_traced = frame in self._traced
            if frame in self._callers:
                continue
            if is_traced and (found := text.function(frame) or text.lambdas(frame)):
                title, lines = found
                (parts if frame.function == "<lambda>" else whole).update(lines)
                pieces[f"{title}, {_lines(lines)}"] = None
            elif frame.line not in whole and (line := text.line(frame, is_traced)):
                parts.setdefault(frame.line, line)
                pieces[f"line {frame.line}, without its strings and comments"] = None
        self.contents += [f"{name}: {piece}" for piece in pieces]
        return dict(sorted(({x.line: WITHHELD for x in frames} | parts | whole).items()))


def _from_forward(stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
    return next((stack[n:] for n, frame in enumerate(stack) if frame.function == "forward"), ())


def _lines(numbers: Collection[int]) -> str:
    first, last = min(numbers), max(numbers)
    return f"line {first}" if first == last else f"lines {first} to {last}"


def traced_text(file: str, frames: Collection[Frame]) -> dict[int, str]:
    """Returns a file's or a cell's lines by number. There are none if a model's file merely claims
    one of the frames, or if the text is no longer what was traced."""
    if not all(frame.is_witnessed for frame in frames):
        return {}
    lines = dict(enumerate((line.rstrip() for line in linecache.getlines(file)), 1))
    return lines if all(lines.get(x.line, "").strip() == x.code for x in frames) else {}


class _Text:
    """The syntax of a file or a cell, as far as `traced_text` gives it."""

    def __init__(self, file: str, frames: Collection[Frame]) -> None:
        self._lines = traced_text(file, frames)
        self._nodes = _parsed("\n".join(self._lines.values()))

    def function(self, frame: Frame) -> tuple[str, dict[int, str]] | None:
        around = [x for x in self._at(frame.line) if isinstance(x, _Function | ast.ClassDef)]
        while around and not (
            isinstance(around[-1], _Function) and around[-1].name == frame.function
        ):
            around.pop()
        if not around:
            return None
        title = ".".join(x.name for x in around)
        return title, {number: self._lines[number] for number in _span(around[-1])}

    def lambdas(self, frame: Frame) -> tuple[str, dict[int, str]] | None:
        """Returns the source of a frame's lambda, without strings if its line has several."""
        found = [x for x in self._at(frame.line) if isinstance(x, ast.Lambda)]
        if frame.function != "<lambda>" or not found:
            return None
        inner = {x for outer in found for x in ast.walk(outer.body)}
        outermost = [x for x in found if x not in inner]
        if len(outermost) == 1:
            return "a lambda", {n: _cut(self._lines[n], n, found[0]) for n in _span(found[0])}
        cuts = (_without_strings(self._lines[frame.line], frame.line, x) for x in outermost)
        return "lambdas without their strings", {frame.line: f" {WITHHELD} ".join(cuts)}

    def line(self, frame: Frame, is_traced: bool) -> str:
        """Returns a frame's code, or "" if only one of its line's statements may have made ops."""
        text, number, nodes = self._lines.get(frame.line, ""), frame.line, self._at(frame.line)
        if not self._nodes:
            if frame.function.startswith("<") or not is_traced:
                return ""
            text, number, nodes = frame.code, 1, _parsed(frame.code)
        statements = [x for x in nodes if isinstance(x, ast.stmt)]
        innermost = [x for x in statements if len(set(statements) & set(ast.walk(x))) == 1]
        if len(innermost) != 1:
            return ""
        indent = text[: len(text) - len(text.lstrip())]
        return indent + _without_strings(text, number, innermost[0]).strip()

    def _at(self, line: int) -> list[ast.stmt | ast.expr]:
        """Returns the statements and the lambdas on a line, outermost first."""
        return [node for node in self._nodes if line in _span(node)]


def _parsed(text: str) -> list[ast.stmt | ast.expr]:
    """Returns the statements and the lambdas in the text."""
    try:
        return [x for x in ast.walk(ast.parse(text)) if isinstance(x, ast.stmt | ast.Lambda)]
    except (SyntaxError, ValueError):
        return []


def _span(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _columns(node: ast.stmt | ast.expr, number: int) -> slice:
    """Returns the node's span on line `number`, in UTF-8 bytes, as `ast` counts columns."""
    start = node.col_offset if node.lineno == number else 0
    return slice(start, node.end_col_offset if node.end_lineno == number else None)


def _cut(text: str, number: int, node: ast.expr) -> str:
    return text.encode()[_columns(node, number)].decode()


def _without_strings(text: str, number: int, node: ast.stmt | ast.expr) -> str:
    """Returns the node's part of the line, without its strings or the comment."""
    data = bytearray(text.encode())
    for string in _strings(node):
        if number in _span(string):
            columns = _columns(string, number)
            data[columns] = bytes(len(data[columns]))
    code = data[_columns(node, number)].decode().partition("#")[0]
    return re.sub("\0+", f'"{WITHHELD}"', code).rstrip()


def _strings(node: ast.AST) -> Iterator[ast.expr]:
    for inner in ast.walk(node):
        if isinstance(inner, ast.JoinedStr) or (
            isinstance(inner, ast.Constant) and isinstance(inner.value, str | bytes)
        ):
            yield inner
