"""Math in the author's text, such as `$\\mu$`.

Labels are joined, counted and wrapped as plain strings, so a formula travels inside its string
between two noncharacters. A dollar sign in a name from the model therefore stays a dollar sign.
"""

from __future__ import annotations

import functools
import html
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from explorer.errors import ExplorerError
from explorer.pictures import MATPLOTLIB_LOCK

OPEN, CLOSE, LINE_BREAK = "\ufdd0", "\ufdd1", "\ufdd2"
FORMULA = re.compile(f"{OPEN}([^{CLOSE}]*){CLOSE}")
# As in Pandoc's Markdown, so that "$5 or $6" is text.
_TYPED = re.compile(r"\\\$|\$(?!\s)((?:\\.|[^$\\\n])+)(?<!\s)\$(?!\d)|\r?\n")
# Matches a formula, and the control character that \nu or the like becomes in a non-raw string.
_MEANT = re.compile(r"\\\$|\$(?! |\n(?![a-zA-Z]))(?:\\.|[^$\\])+(?<!\s)\$(?!\d)")
_ESCAPE = re.compile(r"[\a\b\f\v\t]|\r(?!\n)|\n[a-zA-Z]")
_EM = 100  # the size at which outlines are made
_ENLARGED = 1.1  # the math font's letters are smaller than Helvetica's
_ACCENTS = {"^": "\u0302", "~": "\u0303", "¯": "\u0304", "―": "\u0304"}
_ACCENTS |= {"→": "\u20d7", "˙": "\u0307", "¨": "\u0308"}


class Outline(NamedTuple):
    """A typeset formula, in ems from the start of its baseline, with y pointing down."""

    width: float
    segments: tuple[tuple[str, tuple[float, ...]], ...]  # SVG's commands, with their coordinates


class TextSpan(NamedTuple):
    """A piece of a line, for formats whose text stays editable."""

    text: str
    level: int = 0  # 1 for a superscript, -1 for a subscript
    is_italic: bool = False


def marked(option: str, typed: str) -> str:
    """Returns the author's text with its formulas checked and marked, and its line breaks kept."""

    def mark(found: re.Match[str]) -> str:
        if found[1] is None:
            return "$" if found[0] == r"\$" else LINE_BREAK
        try:
            outline(found[1])
        except ValueError as error:
            reason = re.sub(r"^\w+Exception: |\s*\(at char.*", "", str(error).splitlines()[-1])
            raise ExplorerError(
                f"{option}= has the formula {found[0]}, which cannot be typeset ({reason}). "
                r'Write LaTeX in a raw string, as in r"$\beta$", and a plain dollar sign as \$.'
            ) from None
        return f"{OPEN}{found[1]}{CLOSE}"

    if control := next((x[0] for x in _MEANT.finditer(typed) if _ESCAPE.search(x[0])), None):
        raise ExplorerError(
            f"{option}= has {control!r}, in which Python has read a backslash as an escape. "
            r'Write LaTeX in a raw string, as in r"$\beta$".'
        )
    return _TYPED.sub(mark, typed)


def as_typed(text: str) -> str:
    return FORMULA.sub(r"$\1$", text).replace(LINE_BREAK, "\n")


def pieces(text: str) -> list[tuple[str, bool]]:
    """Splits a line into text and formulas. Each piece comes with whether it is a formula."""
    return [(x, bool(number % 2)) for number, x in enumerate(FORMULA.split(text)) if x]


@functools.lru_cache(maxsize=512)
def outline(formula: str) -> Outline:
    """Typesets a formula with Matplotlib's mathtext, whose fonts come with it."""
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import TextPath, text_to_path

    font, source = FontProperties(size=_EM, math_fontfamily="stix"), f"${formula}$"
    with MATPLOTLIB_LOCK:
        width, *_ = text_to_path.get_text_width_height_descent(source, font, ismath=True)
        if not text_to_path.get_glyphs_mathtext(font, source)[0]:
            raise ValueError("it has no symbol")
        path, scale = TextPath((0, 0), source, prop=font, usetex=False), _ENLARGED / _EM
    commands = {path.MOVETO: "M", path.LINETO: "L", path.CURVE3: "Q", path.CURVE4: "C"}
    segments = [
        (commands[code], tuple(float(x) * scale * (-1) ** n for n, x in enumerate(points)))
        if code in commands
        else ("Z", ())
        for points, code in path.iter_segments(simplify=False)
    ]
    return Outline(width * scale, tuple(segments))


def spans(text: str) -> list[TextSpan]:
    """Returns a line as Unicode text with raised and lowered pieces. A fraction becomes a/b."""
    found: list[TextSpan] = []
    for piece, is_formula in pieces(text):
        if is_formula:
            from latex2mathml.converter import convert_to_element

            found += _spans(convert_to_element(piece), 0)
        else:
            found.append(TextSpan(piece))
    return [span for span in found if span.text]


def as_html(text: str) -> str:
    """Returns a line in the HTML that both Graphviz and draw.io take in a label."""

    def written(span: TextSpan) -> str:
        tags = ["i"] * span.is_italic + {0: [], 1: ["sup"], -1: ["sub"]}[span.level]
        return functools.reduce(lambda x, tag: f"<{tag}>{x}</{tag}>", tags, html.escape(span.text))

    return "".join(map(written, spans(text)))


def _spans(element: Any, level: int) -> Iterator[TextSpan]:
    tag, children = element.tag, list(element)

    def bracketed(child: Any) -> list[TextSpan]:
        inner = list(_spans(child, level))
        return [TextSpan("(", level), *inner, TextSpan(")", level)] if inner[1:] else inner

    def script(child: Any, own: int) -> list[TextSpan]:
        if not level:
            return list(_spans(child, own))
        return [TextSpan("^" if own > 0 else "_", level), *bracketed(child)]

    if tag == "mspace":
        yield TextSpan("" if element.get("width", "").startswith(("-", "neg")) else " ", level)
    elif not children:
        text = _text(element)
        is_italic = tag == "mi" and len(text) == 1 and text.isalpha() and text < "\u2100"
        is_spaced = not level and (text in tuple("=+−<>≤≥≈∼~×→←∈⊙⊕⊗") or text.isalpha() > is_italic)
        is_word = is_spaced and text.isalpha()
        if is_spaced and tag == "mo" and not is_word:
            text = f" {text} "
        elif (is_word and len(text) > 1 and tag != "mtext") or (text == "," and not level):
            text += "\u2009"
        yield TextSpan(text, level, is_italic and element.get("mathvariant") != "normal")
    elif tag == "mfrac":
        yield from (*bracketed(children[0]), TextSpan("/", level), *bracketed(children[1]))
    elif tag in ("msqrt", "mroot"):
        yield from script(children[1], 1) if tag == "mroot" else ()
        yield from (TextSpan("√", level), *bracketed(children[0]))
    elif tag == "mover" and (accent := _ACCENTS.get(_text(children[1]))):
        yield from (x._replace(text=x.text + accent) for x in _spans(children[0], level))
    elif tag in ("msub", "munder", "msup", "mover", "msubsup", "munderover"):
        yield from _spans(children[0], level)
        levels = (1,) if tag in ("msup", "mover") else (-1, 1)
        for child, own in zip(children[1:], levels, strict=False):
            yield from script(child, own)
    else:
        for child in children:
            yield from _spans(child, level)


def _text(element: Any) -> str:
    return html.unescape(element.text or "")
