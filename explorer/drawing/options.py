"""The options of `draw`, and their validation."""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

from explorer.drawing import formulas
from explorer.drawing.themes import THEMES
from explorer.errors import ExplorerError

_MIN_SIDE = 36


@dataclass(frozen=True)
class Page:
    """A page, in points. A figure may be shorter than its page unless the page `is_exact`."""

    width: float
    height: float
    min_font: float
    max_font: float
    is_exact: bool
    name: str


PAGES = {
    "slide": Page(960, 540, 16, 20, True, "a slide"),
    "column": Page(234, 648, 7, 8.5, False, "a column"),
    "page": Page(468, 648, 8, 10, False, "a page"),
}


@dataclass(frozen=True)
class DrawOptions:
    fit: Any = None
    min_font: float | None = None
    direction: str | None = None
    wrap: bool = True
    depth: int | None = None
    expand: Any = ()
    collapse: Any = ()
    focus: str | None = None
    fold: bool = True
    plumbing: bool = False
    overlay: Any = None
    highlight: Any = ()
    theme: str = "light"
    title: str = ""
    style: str = "code"
    labels: Mapping[str, str] = field(default_factory=dict)
    colors: Mapping[str, str] = field(default_factory=dict)
    hide: Any = ()
    groups: Mapping[str, Any] = field(default_factory=dict)
    callouts: Any = None
    shapes: bool = True
    batch: bool = True
    mark_frozen: bool | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> DrawOptions:
        known = [x.name for x in fields(cls)]
        for name in given:
            if name not in known:
                raise ExplorerError(
                    f"draw() has no option {name!r}. Its options are {listed(known)}."
                )
        plain: dict[str, Any] = {x: _paths(x, given.get(x)) for x in ("expand", "collapse", "hide")}
        marks = _several("highlight", given.get("highlight"), (str, Integral), "a path or a handle")
        for option, convert in (("labels", _text), ("colors", _colour), ("groups", _paths)):
            chosen = given.get(option) or {}
            if isinstance(chosen, Mapping):  # an edge may also be given as a pair
                chosen = {" -> ".join(k) if _is_pair(k) else k: x for k, x in chosen.items()}
            is_dict = isinstance(chosen, Mapping) and all(isinstance(x, str) for x in chosen)
            _require(option, chosen, is_dict, "a dict whose keys are strings")
            plain[option] = {key: convert(option, value) for key, value in chosen.items()}
        for name, members in plain["groups"].items():
            _text("groups", name)
            if not members:
                raise ExplorerError(f"groups= has nothing in {name!r}. List what it should hold.")
        if isinstance(title := given.get("title"), str):
            plain["title"] = formulas.marked("title", title)
        if (callouts := given.get("callouts")) is not None:
            plain["callouts"] = None if callouts is True else _paths("callouts", callouts or ())
        return cls(**{**given, **plain, "highlight": marks})

    def __post_init__(self) -> None:
        require_one_of("theme", self.theme, THEMES)
        require_one_of("direction", self.direction or "down", ("down", "right", "up"))
        require_one_of("style", self.style, ("code", "paper"))
        _require("depth", self.depth, _is_count(self.depth), "a whole number, 0 or more")
        _require("min_font", self.min_font, _is_size(self.min_font), "a size in points")
        _require("focus", self.focus, isinstance(self.focus, str), "one module's path")
        _require("title", self.title, isinstance(self.title, str), "a string")
        for name in ("shapes", "batch", "mark_frozen"):
            _require(name, value := getattr(self, name), isinstance(value, bool), "True or False")
        if self.callouts and not self.wrap:
            raise ExplorerError("wrap=False draws one strip, with no callouts. Leave it out.")
        is_pair = isinstance(self.fit, tuple | list) and len(self.fit) == 2
        is_known = isinstance(self.fit, str) and self.fit in PAGES
        wanted = f"{listed(PAGES)}, or (width, height) in points"
        _require("fit", self.fit, is_known or (is_pair and all(map(_is_size, self.fit))), wanted)

        if is_pair and min(self.fit) < _MIN_SIDE:
            raise ExplorerError(f"fit={self.fit!r} is too small. It is in points, 72 to the inch.")

    @property
    def is_authored(self) -> bool:
        return any((self.labels, self.colors, self.hide, self.groups, self.callouts))

    def unedited(self) -> DrawOptions:
        """Returns the options without the author's edits, or keys that refer to those."""

        def unedited(keys: Iterable[str]) -> list[str]:
            return [key for key in keys if key not in self.groups and "#" not in key]

        plain = replace(self, labels={}, colors={}, groups={}, hide=(), callouts=None)
        return replace(plain, expand=unedited(self.expand), collapse=unedited(self.collapse))

    @property
    def overlays(self) -> list[Any]:
        several = self.overlay if isinstance(self.overlay, list | tuple) else [self.overlay]
        return [overlay for overlay in several if overlay is not None]

    @property
    def shows_fusion(self) -> bool:
        return any(isinstance(x, str) and x == "fusion" for x in self.overlays)

    @property
    def page(self) -> Page | None:
        if self.fit is None:
            return None
        if isinstance(self.fit, str):
            page = PAGES[self.fit]
        else:
            width, height = map(float, self.fit)
            least = min(16, max(7, min(width / 60, height / 34)))  # as on a slide of that size
            page = Page(width, height, round(least), least * 1.45, True, f"{width:g}×{height:g} pt")
        min_font = self.min_font or page.min_font
        return replace(page, min_font=min_font, max_font=max(min_font, page.max_font))


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


def require_one_of(option: str, value: object, known: Collection[str]) -> None:
    is_known = isinstance(value, str) and value in known
    _require(option, value or repr(value), is_known, f"one of {listed(known)}")


class NotInGraph(ExplorerError):
    """An option has a key, `path`, that matches nothing."""

    def __init__(self, option: str, path: str, reason: str) -> None:
        super().__init__(f"{option}= names {path!r}, but {reason}")
        self.option, self.path = option, path


class NoSuchModule(NotInGraph):
    def __init__(
        self, option: str, path: str, known: Collection[str], is_any_name: bool = False
    ) -> None:
        close = difflib.get_close_matches(path, sorted(known), 4, cutoff=0)
        hint = f"The closest paths are {listed(close)}." if close else "This graph has no modules."
        other = ", and nothing in the figure has that name" if is_any_name else ""
        super().__init__(option, path, f"no op ran in such a module{other}. {hint}")


class NoSuchEdge(NotInGraph):
    def __init__(self, option: str, path: str) -> None:
        remedy = "Name the two ends of one arrow, its source first, or write * for either."
        super().__init__(option, path, f"no edge goes from the first to the second. {remedy}")


def _require(option: str, value: object, is_valid: bool, wanted: str) -> None:
    if value is not None and not is_valid:
        raise ExplorerError(f"{option}= must be {wanted}, and is {value!r}.")


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _is_size(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


def _paths(option: str, value: Any) -> tuple[str, ...]:
    return _several(option, value, str, "a module's path")


def _text(option: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ExplorerError(f"Each of {option}= must be some text, and one is {value!r}.")
    return formulas.marked(option, value)


def _is_pair(key: Any) -> bool:
    return isinstance(key, tuple) and len(key) == 2 and all(isinstance(x, str) for x in key)


def _colour(option: str, value: Any) -> str:
    from matplotlib import colors

    try:
        colour = colors.to_rgba(value.strip().lower() if isinstance(value, str) else value)
    except (ValueError, TypeError):
        raise ExplorerError(
            f'{option}= has {value!r}, which is no colour. Write one as "#cde" or "lightblue".'
        ) from None
    if colour[3] < 1:
        raise ExplorerError(
            f'{option}= has {value!r}, which is transparent. Write a solid colour, such as "white".'
        )
    return colors.to_hex(colour)


def _several(option: str, value: Any, types: Any, wanted: str) -> tuple[Any, ...]:
    if value is None:
        return ()
    items = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    is_valid = not isinstance(value, Mapping) and all(isinstance(x, types) for x in items)
    _require(option, value, is_valid, f"{wanted} or a list of them")
    return items
