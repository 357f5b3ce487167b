"""Paints values on a diagram. Each node also spells its value out, so colour is never needed."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from explorer.analysis.tables import amount
from explorer.drawing.diagram.addresses import is_named, require_matches
from explorer.drawing.diagram.model import Cluster, Diagram, Legend, Node
from explorer.drawing.structure.vertices import Vertex
from explorer.drawing.themes import Theme
from explorer.errors import ExplorerError
from explorer.graph import Graph

Key = int | str
_Painted = tuple[dict[Node, tuple[str, str]], list[tuple[str, str]]]  # notes and fills; the legend


@dataclass(frozen=True)
class Overlay:
    """Numbers or words to paint on a figure, by debug handle or module path. None is unknown.

    A node that stands for several keys shows `combine` of their numbers.
    """

    title: str
    values: Mapping[Any, Any]
    unit: str = ""
    combine: Callable[[Sequence[float]], float] = sum
    remark: str = ""  # for the legend
    # The upper bound of each of up to five colours; automatic if empty.
    bounds: Sequence[float] = ()
    marked: tuple[int, ...] = ()  # the handles of ops to outline


class Painter:
    def __init__(self, overlay: Overlay, graph: Graph, theme: Theme) -> None:
        self._overlay, self._graph, self._theme = overlay, graph, theme
        self._values: dict[Any, Any] = {key: _checked(key, x) for key, x in overlay.values.items()}
        self._words = list(dict.fromkeys(x for x in self._values.values() if isinstance(x, str)))
        if self._words and any(isinstance(x, float) for x in self._values.values()):
            raise ExplorerError("An overlay's values must be all numbers or all words, not both.")
        self._paths = [key for key in self._values if isinstance(key, str)]
        known = graph.module_paths()
        handles = {handle for op in graph.ops for handle in op.handles}
        for pattern in [path for path in self._paths if path not in known]:
            require_matches("overlay", [pattern], known - {""})
            value, matched = self._values.pop(pattern), sorted(known)
            named = [x for x in matched if is_named(x, [pattern])]
            outermost = [x for x in named if x.rpartition(".")[0] not in named]
            self._values = dict.fromkeys(outermost, value) | self._values
        if self._values and not self._paths and handles.isdisjoint(self._values):
            raise ExplorerError("The overlay has no value for any op here. Is it another graph's?")
        self._keys: dict[Vertex, dict[Key, None]] = {}
        self.marked = overlay.marked

    def fold_key(self, vertex: Vertex) -> object:
        """Returns a key that must be equal for blocks to be folded together."""
        return tuple(self._values[key] for key in self._own_keys(vertex)) if self._words else None

    def _own_keys(self, vertex: Vertex) -> list[Key]:
        own, *plumbing = [self._graph.ops[position].handles for position in vertex.ops] or [()]
        keys: list[Key] = list(own)
        if not self._words:  # a mask's unknown cost would put "≥" on whichever op reads the mask
            keys += [x for handles in plumbing for x in handles if self._values.get(x) is not None]
        paths = [scope.path for scope in vertex.origin.scopes if scope.path in self._values]
        return [key for key in keys if key in self._values] + paths[-1:]

    def _node_keys(self, node: Node) -> list[Key]:
        for vertex in node.vertices:
            if vertex not in self._keys:
                found = (key for copy in vertex.all_copies for key in self._own_keys(copy))
                self._keys[vertex] = dict.fromkeys(found)
        return list({key: None for vertex in node.vertices for key in self._keys[vertex]})

    def paint(self, diagram: Diagram, has_colours: bool) -> None:
        """Adds the values as notes. Only one of several overlays `has_colours`."""
        keys = {node: self._node_keys(node) for node in diagram.nodes}
        if not self._words:
            self._move_to_titles(keys)
        shares = _shares(keys) if not self._words and self._overlay.combine is sum else ()
        anchors = [x.closed for x in diagram.clusters if x.closed]
        keys |= {node: self._node_keys(node) for node in anchors}
        values = {node: [self._values[x] for x in found] for node, found in keys.items() if found}
        if self._words:
            painted, entries = self._paint_words(values)
        else:
            painted, entries = self._paint_numbers(values, anchors)
        for node in keys:
            note, fill = painted.get(node, ("", ""))
            node.fill = (fill or self._theme.paper) if has_colours else node.fill
            if note:
                node.notes.append(f"part of {note}" if node in shares and fill else note)
                node.form, node.second_line = (
                    ("box", "") if node.form == "sign" else (node.form, node.second_line)
                )
        title, remark = self._overlay.title, self._overlay.remark
        if not self._words and any(x.style == "repeat" for x in diagram.clusters):
            remark = remark or "all copies"
        title = f"{title} ({remark})" if remark else title
        diagram.legends.append(Legend(title, tuple(entries if has_colours else ())))

    def _move_to_titles(self, keys: dict[Node, list[Key]]) -> None:
        """Moves an open module's number to its frame, since it is for the whole module."""
        titles: dict[Cluster, dict[Key, None]] = {}
        for node, found in keys.items():
            for cluster in reversed(node.clusters):
                level = cluster.module.count(".")
                own = [x for x in found if isinstance(x, str) and x.count(".") <= level]
                if cluster.module in own:
                    titles.setdefault(cluster, {}).update(dict.fromkeys(own))
                    found[:] = [key for key in found if key not in own]
        for cluster, paths in titles.items():
            _, note = self._total([self._values[path] for path in paths])
            cluster.detail = f"{cluster.detail}: {note}".removeprefix(": ")

    def _total(self, found: Sequence[Any]) -> tuple[float | None, str]:
        known = [x for x in found if x is not None]
        if not known:
            return None, "unknown"
        is_nan = any(map(math.isnan, known))  # max() would drop it
        total = math.nan if is_nan else self._overlay.combine(known)
        bound = "≥ " if len(known) < len(found) else ""
        return total, bound + quantity(total, self._overlay.unit)

    def _paint_words(self, values: Mapping[Node, list[Any]]) -> _Painted:
        palette = self._theme.categories
        colours = {word: palette[i % len(palette)] for i, word in enumerate(self._words)}
        shown, painted = set(), {}
        for node, found in values.items():
            if words := [word for word in self._words if word in found]:
                shown.update(words)
                is_said = [
                    x.label.lower() for x in node.clusters[:1]
                ] == words  # by a phase's frame
                painted[node] = "" if is_said else ", ".join(words), colours[words[-1]]
        return painted, [(colour, word) for word, colour in colours.items() if word in shown]

    def _paint_numbers(self, values: Mapping[Node, list[Any]], anchors: list[Node]) -> _Painted:
        """Returns notes, fills and the legend. `anchors` are sums, so do not set the scale."""
        painted = {}
        ramp, unit, totals = self._theme.ramp, self._overlay.unit, {}
        for node, found in values.items():
            total, note = self._total(found)
            painted[node] = note, ""
            if total is not None:
                totals[node] = total
        finite = {node: x for node, x in totals.items() if math.isfinite(x)}
        parts = [x for node, x in finite.items() if node not in anchors]
        scale = parts if len(set(parts)) > 1 else list(finite.values())
        bounds = self._overlay.bounds[: len(ramp)] or _bounds(scale, len(ramp))
        entries = {}
        for node, total in totals.items():
            level = sum(total > bound for bound in bounds[:-1])
            if not math.isfinite(total):
                level, meaning = len(ramp), "not finite"
            elif level and not total <= bounds[level] < math.inf:
                meaning = f"> {quantity(bounds[level - 1], unit)}"
            else:
                meaning = f"≤ {quantity(bounds[level], unit)}"
            painted[node] = painted[node][0], (fill := ramp[min(level, len(ramp) - 1)])
            if level not in entries or meaning.startswith(">"):
                entries[level] = fill, meaning
        return painted, [entries[level] for level in sorted(entries)]


def _shares(keys: Mapping[Node, list[Key]]) -> set[Node]:
    """Returns the nodes that share a key, as do the nodes that one op lowers to in a stage."""
    counts = collections.Counter(key for found in keys.values() for key in found)
    return {node for node, found in keys.items() if any(counts[key] > 1 for key in found)}


def _bounds(values: Sequence[float], count: int) -> list[float]:
    """Returns each colour's upper bound. The scale is logarithmic if a few values dominate."""
    if not values:
        return []
    if min(values) == (high := max(values)):
        return [high]
    low, least = min(0, *values), min((x for x in values if x > 0), default=0)
    if low >= 0 and high > 1000 * statistics.median(x for x in values if x > 0):
        return [least * (high / least) ** (i / count) for i in range(1, count)] + [high]
    return [low + (high - low) * i / count for i in range(1, count)] + [high]


def quantity(value: float, unit: str) -> str:
    if unit in ("s", "B", "FLOP") and 0 < value < math.inf:
        return amount(value, unit)
    return f"{value:.3g} {unit}".strip().replace("nan", "NaN")


def _checked(key: object, value: Any) -> str | float | None:
    if not isinstance(key, str | Integral):
        raise ExplorerError(f"An overlay's keys are module paths or debug handles, not {key!r}.")
    if value is None or isinstance(value, str):
        return value
    try:
        return float(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError):
        raise ExplorerError(
            f"The overlay's value for {key!r} must be one number or a word, "
            f"and is a {type(value).__name__}."
        ) from None
