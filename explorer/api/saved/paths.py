"""Keeps the author's folders out of a saved program, which is made to be handed on."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import PureWindowsPath
from typing import Any

from explorer.lowering.schedules.schedule import Placed
from explorer.runtime import stored

_ROOT = r"(?:(?:file://|~\w*)?/(?!/)|[A-Za-z]:[/\\]|\\\\(?:\\\\)?(?=\w\w))"
# In quotes a path may hold spaces. Outside them it needs two parts, to be told from a division.
_ABSOLUTE_PATH = re.compile(
    rf"""(?<=(?<![\w)\]}}"'])["']){_ROOT}[^"'\n]+|(?<=\b[rfb]["']){_ROOT}[^"'\n]+"""
    rf"""|(?<![\w.)\]}}"'/\\*]){_ROOT}[^\s"'/\\]+[/\\][^\s"',;:)\]]*"""
)
_IN_LIBRARY = re.compile(r"(?:site|dist)-packages[/\\].*")


def without_folders(text: str) -> str:
    """Returns the text with each absolute path cut down to its file's name, or else to "…"."""

    def file_name(found: re.Match[str]) -> str:
        path = PureWindowsPath(found[0])  # which splits at both kinds of separator
        return path.name if path.suffix else "…"

    return _ABSOLUTE_PATH.sub(file_name, text)


def disguised(text: str) -> str:
    """Returns a digest for text that holds a path, so that it can be compared but not read."""
    if not _ABSOLUTE_PATH.search(text):
        return text
    return f"<a path with the digest {stored.digest(text.encode(errors='surrogatepass'))[:32]}>"


def each_string(change: Callable[[str], str], data: Any) -> Any:
    """Returns JSON data with each string changed, other than the keys."""
    if isinstance(data, dict):
        return {key: each_string(change, x) for key, x in data.items()}
    if isinstance(data, list | tuple):
        return [each_string(change, x) for x in data]
    return change(data) if isinstance(data, str) else data


def described_schedules(schedules: Sequence[Placed]) -> Any:
    return each_string(without_folders, [placed.encoded() for placed in schedules])


class FileNames(dict[str, str]):
    """Maps each source file to its saved name: "model.py", or "2/model.py" for a second one. A
    library's file keeps its path from site-packages on."""

    def __missing__(self, file: str) -> str:
        in_library = _IN_LIBRARY.search(file)
        name = in_library[0] if in_library else PureWindowsPath(file).name
        candidates = itertools.chain([name], (f"{n}/{name}" for n in itertools.count(2)))
        taken = set(self.values())
        return self.setdefault(file, next(x for x in candidates if x not in taken))
