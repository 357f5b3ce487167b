"""Results as tables, for a terminal and for a notebook."""

from __future__ import annotations

import html
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, overload

from explorer.compiler.code_html import CODE_STYLE
from explorer.graph import Op, Source
from explorer.graph.names import few
from explorer.graph.text import printable

T = TypeVar("T")
UNKNOWN = "?"
_ROWS_IN_TEXT = 60
_JARGON = re.compile(r"^(?:native|safe|unsafe)_|_legit.*|_with_indices$|_for_cpu|flash_")


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str] = ()  # one that starts with ">" is aligned right
    rows: Sequence[Sequence[object]] = ()
    notes: Sequence[str] = ()  # one that is indented is code

    def text(self) -> str:
        cells = [[name.lstrip(">") for name in self.columns]] if self.rows else []
        cells += [[printable(str(cell)) for cell in row] for row in self.rows[:_ROWS_IN_TEXT]]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        formats = [
            f"{'>' if x[:1] == '>' else '<'}{n}" for x, n in zip(self.columns, widths, strict=False)
        ]
        lines = ["  ".join(map(format, row, formats)).rstrip() for row in cells]
        if len(self.rows) > _ROWS_IN_TEXT:
            lines.append(f"... and {len(self.rows) - _ROWS_IN_TEXT} more")
        return "\n".join([self.title, *lines, *self.notes])

    def html(self) -> str:
        def row(tag: str, cells: Iterable[object]) -> str:
            styles = ("right;white-space:nowrap" if x[:1] == ">" else "left" for x in self.columns)
            return "<tr>{}</tr>".format(
                "".join(
                    f'<{tag} style="padding:.25em .6em;text-align:{style}">{escaped(cell)}</{tag}>'
                    for cell, style in zip(cells, styles, strict=True)
                )
            )

        head = row("th", (name.lstrip(">") for name in self.columns))
        body = "".join(row("td", cells) for cells in self.rows)
        table = (
            '<div style="max-height:28em;overflow:auto"><table style="margin:.4em 0;'
            f'table-layout:auto"><thead>{head}</thead><tbody>{body}</tbody></table></div>'
        )
        notes = "".join(
            f'<div style="{CODE_STYLE if x[:1] == " " else ""}">{escaped(x)}</div>'
            for x in self.notes
        )
        return f"<div><b>{escaped(self.title)}</b>{table if self.rows else ''}{notes}</div>"


def escaped(text: object) -> str:
    """Escapes text for HTML, and the `$` in kernels' names, which MathJax takes for math."""
    return html.escape(str(text)).replace("$", "<span>$</span>")


class Tabular:
    def table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.table().text()

    def _repr_html_(self) -> str:
        return self.table().html()


class Rows(Tabular, Sequence[T], Generic[T]):
    """A list that shows itself as a table."""

    def __init__(self, items: Iterable[T]) -> None:
        self._items = list(items)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __len__(self) -> int:
        return len(self._items)


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith(('s', 'h')) else 's'}"


def amount(number: float | None, unit: str = "") -> str:
    """Formats a number with three digits and an SI prefix."""
    if number is None:
        return UNKNOWN
    number = float(f"{number:.3g}")
    power = min(max(math.floor(math.log10(number) / 3), -3), 4) if number > 0 else 0
    prefix = ("n", "µ", "m", "", "k", "M", "G", "T")[power + 3]
    return f"{number / 1000**power:.3g} {prefix}{unit}".rstrip()


def op_names(ops: Iterable[Op], most: int = 4) -> str:
    """Lists ops by their short names: `aten._native_batch_norm_legit_no_training` is
    `batch_norm`."""
    names = (op.name.split(".")[:2][-1].strip("_") for op in ops)
    return few((_JARGON.sub("", name) for name in names), most)


def where(sources: Sequence[Source]) -> str:
    """Lists the sources' modules, or their lines where they are in no module."""
    return few(module_label(source.module) or source.place for source in sources)


def module_label(path: str) -> str:
    """Writes a Sequential's child as `[0]`, as figures do, so that it is not taken for a count."""
    return f"[{path}]" if path.isdigit() else path
