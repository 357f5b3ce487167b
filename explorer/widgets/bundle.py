"""Joins the front end's ES modules into the one that anywidget loads, so that nobody needs Node.

The modules share one scope afterwards, so their top-level names must differ.
"""

from __future__ import annotations

import functools
import json
import re
from pathlib import Path

_STATIC = Path(__file__).with_name("static")
_IMPORT = re.compile(r'^import \{[^}]*\} from "(.+)";\n', re.M)


@functools.cache
def script() -> str:
    """Defines `render` and `offlineModel`, and exports nothing."""
    styles = "".join(sheet.read_text("utf-8") for sheet in sorted(_STATIC.glob("*.css")))
    modules: dict[Path, str] = {}
    _add(_STATIC / "app.js", modules)
    return "\n".join([f"const STYLE_SHEET = {json.dumps(styles)};", *modules.values()])


def _add(path: Path, modules: dict[Path, str]) -> None:
    if path not in modules:
        text = path.read_text("utf-8")
        for imported in _IMPORT.findall(text):
            _add((path.parent / imported).resolve(), modules)
        modules[path] = re.sub(r"^export ", "", _IMPORT.sub("", text), flags=re.M)
