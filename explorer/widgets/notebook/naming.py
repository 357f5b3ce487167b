"""Finds a Python expression that means one widget, for the lines of code that it offers."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from IPython import get_ipython

from explorer.errors import ExplorerError

_widgets: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def keep_named(widget: Any, key: str) -> None:
    """Keeps the widget's `_name` right as cells bind and rebind variables."""
    _widgets[key] = widget
    widget._name = _expression(key, widget)
    if shell := get_ipython():
        shell.events.register("post_run_cell", _after_cell)


def find(key: str) -> Any:
    if (widget := _widgets.get(key)) is None:
        raise ExplorerError(
            f"The widget {key!r} is gone, as its cell was run again or the kernel was restarted. "
            "Write view = explorer.explore(...), and use view in this line."
        )
    return widget


def _after_cell(_: Any) -> None:
    for key, widget in list(_widgets.items()):
        widget._name = _expression(key, widget)


def _expression(key: str, widget: object) -> str:
    package = _variable(sys.modules["explorer"]) or '__import__("explorer")'
    return _variable(widget) or f"{package}.Explorer.find({key!r})"


def _variable(thing: object) -> str | None:
    variables = dict(shell.user_ns) if (shell := get_ipython()) else {}
    # IPython's _ and _7 are results of cells, and mean something else in the next run.
    names = (x for x, value in variables.items() if value is thing and x.strip("_0123456789"))
    return next(names, None)
