"""Lines of a stage for reading: numbered, with the Python line in the margin."""

from __future__ import annotations

import html
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from explorer.analysis.tables import plural
from explorer.compiler.code_html import code_block, code_row
from explorer.compiler.listing import ALIAS, indentation
from explorer.graph import Source
from explorer.graph.names import few
from explorer.graph.text import printable

_LINES_SHOWN = 400
_TOKENS = re.compile(
    r'(//.*|(?<=  )[#;] .*)|([%^][\w.$]+)|("[^"]*"|@[\w$]+)|(\b[a-z_]+(?:\.|::)[\w.]+)'
)
_COLOURS = (None, "#888", "#2b86c5", "#2e9e5b", "#c9681a")  # plain text, then each kind of token


@dataclass(frozen=True, repr=False)
class Excerpt:
    """Numbered lines of a stage. `str()` gives all, and a notebook shows the first few hundred."""

    _lines: Sequence[tuple[int, str]]
    _sources_at: Callable[[int], Sequence[Source]]

    def __repr__(self) -> str:
        return "\n".join(margin + line for margin, line in self._rows(self._lines)) or "(no lines)"

    def _repr_html_(self) -> str:
        rows = self._rows(self._lines[:_LINES_SHOWN])
        block = code_block(code_row(margin, _coloured(x), indentation(x)) for margin, x in rows)
        hidden = len(self._lines) - _LINES_SHOWN
        rest = f"print() shows {plural(hidden, 'more line')}." if hidden > 0 else ""
        return block + rest if self._lines else repr(self)

    def _rows(self, lines: Sequence[tuple[int, str]]) -> Iterator[tuple[str, str]]:
        """A margin names the Python line wherever that changes."""
        places = [self._place(number) for number, _ in lines]
        width = max(map(len, places), default=0)
        digits = max((len(str(number)) for number, _ in lines), default=0)
        for (number, line), place, above in zip(lines, places, ["", *places], strict=False):
            shown = "" if place == above else place
            yield f"{shown:{width}} {number:>{digits}}  ", line

    def _place(self, number: int) -> str:
        places = (printable(x.place) for x in self._sources_at(number))
        return few(places, 1)


def excerpt_of(
    lines: Sequence[str],
    chosen: Sequence[int],
    sources_at: Callable[[int], Sequence[Source]],
) -> Excerpt:
    """Returns the chosen lines, after the definitions of the aliases that they use."""
    body = textwrap.dedent("\n".join(lines[number - 1] for number in chosen))
    used, aliases = set(ALIAS.findall(body)), []
    for number, line in reversed(list(enumerate(lines, 1))):  # one may use those above it
        name, is_definition, meaning = line.partition(" = ")
        if is_definition and name in used and number not in chosen:
            used.update(ALIAS.findall(meaning))
            aliases.append((number, line))
    return Excerpt([*aliases[::-1], *zip(chosen, body.split("\n"), strict=False)], sources_at)


def _coloured(line: str) -> str:
    return "".join(
        f'<span style="color:{colour}">{html.escape(piece)}</span>'
        if (colour := _COLOURS[i % len(_COLOURS)])
        else html.escape(piece)
        for i, piece in enumerate(_TOKENS.split(line))
        if piece
    )
