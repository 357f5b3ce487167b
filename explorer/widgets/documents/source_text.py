"""The user's Python, with the ops that each line made."""

from __future__ import annotations

import ast
import collections
import re
from collections.abc import Callable, Collection

from explorer.graph import Frame
from explorer.widgets.frontend.protocol import Link, TextDocument
from explorer.widgets.handout.published_source import WITHHELD, traced_text
from explorer.widgets.state.workloads import Workload

_CONTEXT = 2
_LINE_MAGIC = re.compile(r"get_ipython\(\)\.run_line_magic\('(\w+)', '([^\\]*)'\)$")  # as it is run


def source_document(
    workload: Workload, excerpt: Callable[[str, Collection[Frame]], dict[int, str]] | None = None
) -> TextDocument:
    """`excerpt` chooses a file's lines, given its frames. The lines that asked for the trace are
    left out where the model has lines of its own."""
    graph, callers = workload.graph, workload.callers
    frames: dict[str, dict[Frame, None]] = collections.defaultdict(dict)
    links: dict[tuple[str, int], Link] = {}

    def link_of(frame: Frame) -> Link:
        frames[frame.file][frame] = None
        empty: Link = {"place": frame.place, "handles": [], "own": []}
        return links.setdefault((frame.file, frame.line), empty)

    for handle, op in enumerate(graph.linked_ops):
        for stack in (source.stack for source in op.sources if source.stack):
            for frame in dict.fromkeys(x for x in stack if x is stack[-1] or x not in callers):
                link_of(frame)["handles"].append(handle)
            link_of(stack[-1])["own"].append(handle)
    failures = [link_of(frame) for frame in (workload.failure.stack if workload.failure else ())]

    opened, own_file, own_text, language = workload.opened, "", list[str](), "python"
    if opened:
        own_file, own_text, language = opened.file, opened.text.rstrip("\n").split("\n"), "mlir"
    elif workload.file:
        own_file, own_text, language = workload.file.name, list(workload.file.lines), "onnx"
    if any(x.code for file in frames.keys() - {own_file} for x in frames[file]):
        language = "python"
    document = TextDocument(lines=[], numbers=[], kinds={}, links={}, language=language)

    def add(text: str, number: int = 0, link: Link | None = None) -> None:
        index = len(document["lines"])
        document["lines"].append(_LINE_MAGIC.sub(r"%\1 \2", text).expandtabs(4))
        document["numbers"].append(number)
        if link:
            document["links"][index], document["kinds"][index] = link, "linked"
        if not number or any(link is failure for failure in failures):
            document["kinds"][index] = "failed" if number else "heading"

    def lines_of(file: str, its_frames: Collection[Frame]) -> dict[int, str]:
        if own_text and file == own_file:
            return dict(enumerate(own_text, 1))
        if opened and excerpt:  # that a location names a line is no reason to publish it
            return dict.fromkeys(sorted(x.line for x in its_frames), WITHHELD)
        return (excerpt or _excerpt)(file, its_frames)

    for file, its_frames in sorted(frames.items(), key=lambda x: x[0] == own_file):
        add(next(iter(its_frames)).place.rpartition(":")[0])
        previous = None
        for number, text in lines_of(file, its_frames).items():
            if previous not in (None, number - 1):
                add("⋯")
            add(text, number, links.get((file, number)))
            previous = number
    if not frames:
        add("No Python line is known for these ops")
    starts = [i for i, link in document["links"].items() if failures and link is failures[-1]]
    return {**document, "start": [*starts, *document["links"], 0][0]}


def _excerpt(file: str, its_frames: Collection[Frame]) -> dict[int, str]:
    """Returns a whole cell, or the definitions of a file that ran. Where the text cannot be had,
    it returns the frames' own lines."""
    frames = {frame.line: frame for frame in its_frames}
    if not (lines := traced_text(file, its_frames)):
        return {number: frames[number].code or WITHHELD for number in sorted(frames)}
    if any(frame.cell for frame in frames.values()):
        return lines
    try:
        statements = ast.parse("\n".join(lines.values())).body
    except (SyntaxError, ValueError):
        return lines
    shown: set[int] = set()
    for statement in statements:
        span = range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
        if any(number in span for number in frames):
            margin = 0 if isinstance(statement, ast.ClassDef | ast.FunctionDef) else _CONTEXT
            shown.update(range(span.start - margin, span.stop + margin))
    return {number: text for number, text in lines.items() if number in shown or number in frames}
