"""Takes an opened file's weights out of a handout. A traced model's weights are arguments, but a
file may hold them as constants, which then appear at every stage."""

from __future__ import annotations

import re
from typing import Any

NOTICE = (
    "The file's tensor constants are left out. Scalars are not, and the compiler may have made "
    "scalars of a constant of a few elements."
)
_OPEN, _CLOSE = "(?:<|&lt;)", "(?:>|&gt;)"  # a figure's text is escaped
# A short list of small integers is a shape, a permutation or the like.
_AXES = rf"(?:[][,\s]+-?\d{{1,5}}){{0,16}}[]\s]*{_CLOSE}\s?:\s?\w+{_OPEN}\w*x(?:i32|i64|index)"
_IN_MLIR = re.compile(
    rf"""
      (?<=dense){_OPEN}(?!{_AXES})(?:\[|"0x|&quot;0x)[^<>]*?(?:{_CLOSE}|\Z)
    | (?<=sparse){_OPEN}[^<>]*?{_CLOSE}
    | (?<=array){_OPEN}(?:b?f\d+):[^<>]*?{_CLOSE}
    """,
    re.VERBOSE,
)
_BLOB = re.compile(r'"0x[0-9A-Fa-f]{16,}"')  # of a dialect resource
_IN_MACHINE_CODE = re.compile(
    r"""
      (?<=[\]>]\ )[\[<](?:(?:half|bfloat|float|double|i8|i16)\ [^,\]>]+,\ )+[^\]>]+[\]>]  # LLVM
    | (?<=\]\ )c"[^"]*\\[^"]{16,}"
    | (?<=\.long[\t\ ]).+ | (?<=\.word[\t\ ]).+ | (?<=\.short[\t\ ]).+ | (?<=\.hword[\t\ ]).+
    | (?<=\.quad[\t\ ])[-\d].+ | (?<=\.xword[\t\ ])[-\d].+ | (?<=\.ascii[\t\ ]).+
    | (?<==\ )\[-?\d\.\d+E[-+]\d+,.+  # a remark on a vector load
    """,
    re.VERBOSE,
)


def are_in(text: str) -> bool:
    return bool(_IN_MLIR.search(text) or _BLOB.search(text))


def left_out(part: Any) -> Any:
    """Returns a document, or any part of one, with "…" for each constant. No line is removed."""
    if isinstance(part, dict):  # a constant may span several lines
        return {
            key: left_out("\n".join(value)).split("\n") if key == "lines" else left_out(value)
            for key, value in part.items()
        }
    if isinstance(part, list | tuple):
        return [left_out(item) for item in part]
    if isinstance(part, str):
        return _IN_MACHINE_CODE.sub("…", _BLOB.sub('"…"', _IN_MLIR.sub(_emptied, part)))
    return part


def _emptied(match: re.Match[str]) -> str:
    brackets = ("&lt;", "&gt;") if match[0].startswith("&") else ("<", ">")
    return ("…" + "\n" * match[0].count("\n")).join(brackets)
