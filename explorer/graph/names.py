"""Names of values and paths of modules."""

import ast
import difflib
import re
from collections.abc import Container, Iterable

_STRING = r"'(?:[^'\\]|\\.)*'" + r'|"(?:[^"\\]|\\.)*"'
_SUBSCRIPT = re.compile(rf"\[((?:{_STRING}|[^\]\['\"])+)\]")


def join_path(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def dotted(path: str) -> str:
    """Turns `batch['ids'][0]` into `batch.ids.0`. Keys are not escaped."""

    def attribute(subscript: re.Match[str]) -> str:
        try:
            return f".{ast.literal_eval(subscript[1])}"
        except (SyntaxError, ValueError):  # such as an enum, or brackets in a keyword's own name
            return subscript[0]

    return _SUBSCRIPT.sub(attribute, path)


def unique(name: str, taken: Container[str]) -> str:
    candidate, count = name, 1
    while candidate in taken:
        count += 1
        candidate = f"{name}_{count}"
    return candidate


def few(words: Iterable[str], most: int = 4) -> str:
    """Joins the first few distinct words, and counts the rest: "a, b, c, d +3"."""
    distinct = list(dict.fromkeys(filter(None, words)))
    more = f" +{len(distinct) - most}" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + more


def closest(wanted: object, known: Iterable[str]) -> str:
    """Returns a sentence that lists the closest known names, for an unknown-name error."""
    close = difflib.get_close_matches(str(wanted), sorted(known), 3, cutoff=0)
    return f"The closest names are {close}." if close else "There is none."


def did_you_mean(wanted: object, known: Iterable[str]) -> str:
    """Returns " Did you mean ...?" if the name looks like a typo, or else an empty string."""
    close = difflib.get_close_matches(str(wanted), list(known), 1)
    return f" Did you mean {close[0]!r}?" if close else ""
