"""Joins the front end's ES modules into the one that anywidget loads, so that nobody needs Node.

The modules share one scope afterwards, so their top-level names must differ.
"""

from __future__ import annotations

import functools
import json
import re
from pathlib import Path

from explorer.widgets.frontend.views import VIEWS

_STATIC = Path(__file__).parents[1] / "static"
_IMPORT = re.compile(r'^import \{[^}]*\} from "(.+)";\n', re.M)


@functools.cache
def script() -> str:
    """Defines `render` and `offlineModel`, and exports nothing."""
    styles = "".join(sheet.read_text("utf-8") for sheet in sorted(_STATIC.glob("*.css")))
    modules: dict[Path, str] = {}
    _add(_STATIC / "app.js", modules)
    entries = []
    for view in VIEWS:
        file, class_name = view.script.split()
        _add(_STATIC / "views" / file, modules)
        purpose = json.dumps(view.purpose)
        entries.append(
            f"{json.dumps(view.name)}: [{json.dumps(view.title)}, {class_name}, {purpose}]"
        )
    constants = f"const STYLE_SHEET = {json.dumps(styles)}, VIEWS = {{{', '.join(entries)}}};"
    return "\n".join([*modules.values(), constants])


def _add(path: Path, modules: dict[Path, str]) -> None:
    if path not in modules:
        text = path.read_text("utf-8")
        for imported in _IMPORT.findall(text):
            _add((path.parent / imported).resolve(), modules)
        modules[path] = re.sub(r"^export ", "", _IMPORT.sub("", text), flags=re.M)
