"""The author's edits to a widget's figure: options of `draw`, in the form that the browser has."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from explorer.drawing.options import DrawOptions, listed
from explorer.errors import ExplorerError

LOOKS = (
    "labels",
    "colors",
    "groups",
    "hide",
    "callouts",
    "style",
    "shapes",
    "batch",
    "mark_frozen",
)
EDITS = (*LOOKS, "direction", "fit", "expand", "collapse")


def checked(given: Any) -> dict[str, Any]:
    """Returns the edits as JSON, with lists for paths and with colours in hex."""
    if not isinstance(given, Mapping) or not set(given) <= set(EDITS):
        raise ExplorerError(f"edits is a dict with any of {listed(EDITS)}, not {given!r}.")
    options = DrawOptions.of(given)
    edits = {name: getattr(options, name) for name in given}
    if "labels" in edits:
        edits["labels"] = dict(zip(options.labels, given["labels"].values(), strict=True))
    if "groups" in edits:
        edits["groups"] = {name: list(paths) for name, paths in options.groups.items()}
    plain = {name: list(x) if isinstance(x, tuple) else x for name, x in edits.items()}
    return {name: x for name, x in plain.items() if x or x is False}


def without(chosen: Any, path: str) -> Any:
    """Takes a path out of a list of paths, a dict by path, or a dict of such lists."""
    if not isinstance(chosen, Mapping):
        return [x for x in chosen if x != path]
    kept = {key: x if isinstance(x, str) else without(x, path) for key, x in chosen.items()}
    return {key: x for key, x in kept.items() if x and key != path}


def patterns(paths: Sequence[str], known: Collection[str]) -> list[str]:
    """Returns as few keys as name just these paths, which are the copies of one thing."""
    if not paths[1:]:
        return list(paths)
    varies = [len(set(x)) > 1 for x in zip(*(path.split(".") for path in paths), strict=False)]

    def masked(path: str, is_tight: bool) -> str:
        parts = zip(path.split("."), varies, strict=False)
        return ".".join(
            ("?" * len(x) if is_tight else "*") if differs else x for x, differs in parts
        )

    for is_tight in (False, True):
        keys = list(dict.fromkeys(masked(path, is_tight) for path in paths))
        matched = {x for key in keys for x in fnmatch.filter(known, key)}
        if keys[0].endswith("*"):  # it is for the blocks, not for their parts
            matched = {x for x in matched if x.count(".") == keys[0].count(".") and "#" not in x}
        if matched == set(paths):
            return keys
    return list(paths)
