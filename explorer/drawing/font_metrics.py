"""Measures text by Helvetica's metrics, so that a layout does not depend on the installed fonts."""

from __future__ import annotations

import functools
import re
import unicodedata
from pathlib import Path

from explorer.drawing import formulas

SMALL = 14.0  # the least font size, in layout units; a figure is scaled as a whole
LARGE = 15.0
LINE = 17.0
_ASCENT, _DESCENT = 0.95, 0.35  # the ems from a baseline that a formula may fill with no more room
FONTS = "Helvetica, Arial, 'Liberation Sans', sans-serif"
WIDE_FONTS = "'Noto Sans CJK SC', 'PingFang SC', 'Microsoft YaHei', " + FONTS
# Where none of those is installed, a browser scales its own font until a digit is as wide as ours.
SAME_WIDTH = "font-size-adjust: ch-width 0.556"

# Controls, line breaks, direction overrides, and what XML cannot hold.
_UNSAFE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_BREAK = re.compile(
    r"(?:(?<=[ .])(?!\d+\b(?!\.))|(?<=[\u2e80-\ud7ff]))"  # CJK text has no spaces
    f"(?![^{formulas.OPEN}]*{formulas.CLOSE})"  # a formula stays whole
)
_LONGEST_WORD = 48  # characters, past which a word is data, such as a kernel's name or a hash


def clean(text: str) -> str:
    """The text, with what would break a line or a file written as an escape."""
    text = text.replace(formulas.LINE_BREAK, " ")  # where there is room for only one line
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def is_wide(text: str) -> bool:
    return not text.isascii() and any(unicodedata.east_asian_width(c) in "WF" for c in text)


@functools.lru_cache(maxsize=4096)
def width(text: str, size: float = SMALL, bold: bool = False) -> float:
    advances = _advances(bold)
    ems = sum(
        formulas.outline(piece).width
        if is_formula
        else sum(advances.get(char) or _guess(char) for char in clean(piece))
        for piece, is_formula in formulas.pieces(text)
    )
    return ems * size * (1.08 if is_wide(text) else 1)  # such a font has wider Latin letters too


@functools.lru_cache(maxsize=4096)
def overhang(text: str, size: float = SMALL) -> tuple[float, float]:
    """Returns the room that a line's formulas need above and below that of a plain line."""
    outlines = map(formulas.outline, formulas.FORMULA.findall(text))
    ys = [y for outline in outlines for _, points in outline.segments for y in points[1::2]]
    above, below = -min(ys, default=0) - _ASCENT, max(ys, default=0) - _DESCENT
    return max(above, 0) * size, max(below, 0) * size


@functools.cache
def _advances(bold: bool) -> dict[str, float]:
    """Returns each character's width in ems. Arial and Liberation Sans have the same widths."""
    import matplotlib
    from fontTools import afmLib, agl

    file = "Helvetica-Bold.afm" if bold else "Helvetica.afm"
    font = afmLib.AFM(str(Path(matplotlib.get_data_path(), "fonts", "pdfcorefonts", file)))
    return {agl.toUnicode(glyph): font[glyph][1] / 1000 for glyph in font.chars()}


def _guess(char: str) -> float:
    category = unicodedata.category(char)
    if category in ("Mn", "Me", "Cf"):
        return 0
    return 1.25 if category == "So" else 0.75 if category == "Ll" else 1


def wrapped(text: str, limit: float, size: float = SMALL, bold: bool = False) -> list[str]:
    """Lines no wider than `limit`, unless a single word is."""
    if formulas.LINE_BREAK in text:
        typed = text.split(formulas.LINE_BREAK)
        return [line for part in typed for line in wrapped(part, limit, size, bold)]
    lines = [""]
    for word in _BREAK.split(text):
        is_whole = len(word) <= _LONGEST_WORD or formulas.OPEN in word
        for piece in [word] if is_whole else _pieces(word, limit, size, bold):
            if lines[-1] and width((lines[-1] + piece).rstrip(), size, bold) > limit:
                lines.append("")
            lines[-1] += piece
    return [line.rstrip() for line in lines]


def _pieces(word: str, limit: float, size: float, bold: bool) -> list[str]:
    parts = re.split("(?<=_)", word)
    return [x for part in parts for x in ([part] if width(part, size, bold) <= limit else part)]
