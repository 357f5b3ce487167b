"""Lists the layouts of a diagram that fit a length: strips, a U or two towers, with callouts."""

import functools
import itertools
import math
from collections.abc import Iterator

from explorer.drawing.diagram.model import Cluster, Diagram
from explorer.drawing.diagram.panels import Panel, towers, with_callouts
from explorer.drawing.diagram.topologies import find_pyramid, find_u
from explorer.drawing.layout import panel_placement
from explorer.drawing.layout.graphviz import Graphviz
from explorer.drawing.layout.layered import lay_out
from explorer.drawing.layout.placing import Placer
from explorer.drawing.layout.pyramid import pyramids
from explorer.drawing.layout.ranks import rank
from explorer.drawing.layout.scene import Arrangement, Scene
from explorer.drawing.layout.u_shape import u_shapes
from explorer.drawing.layout.wrapping import RankMetrics, Wrap

# Penalties, by which the layouts are ranked.
_STUB_FOR_A_SKIP = 30.0
_STRIP_FOR_A_TOPOLOGY = 24.0  # for a U or two towers that are drawn as one strip
_FURTHER_CALLOUT = 1.0
_UNEVEN = 3.0  # for a strip that is much shorter than the others
_REPEAT_IN_PLACE = 7.0
_CUT_BESIDE_A_CALLOUT = 3.0
_CUT_IN_A_CALLOUT = 5.0


class Arranger:
    def __init__(self, diagram: Diagram, is_terse: bool, wraps: bool, graphviz: Graphviz) -> None:
        self._is_terse, self._wraps, self._graphviz = is_terse, wraps, graphviz
        self._metrics = functools.cache(self._measure)
        self._towers = functools.cache(towers)
        self._u, self._pyramid = functools.cache(find_u), functools.cache(find_pyramid)
        choices = (_only_repeats, _outermost, _all, _none) if wraps else (_none,)
        is_chosen = any(cluster.is_called_out for cluster in diagram.clusters)
        choices = (_chosen,) if is_chosen else choices
        panels = {_outline(x): x for x in (with_callouts(diagram, c) for c in choices)}
        self._panels = [x for x in panels.values() if is_chosen or _callouts_fit(x)]
        mains = [x.diagram for x in panels.values()] if wraps else []
        self._has_topology = any(self._u(x) or self._pyramid(x) or self._towers(x) for x in mains)

    def within(self, length: float, direction: str) -> Iterator[Arrangement]:
        """Yields the arrangements that are at most this long along the flow."""
        for further, panel in enumerate(self._panels):
            for found in self._with_callouts(panel, length, direction, ("right", "left")):
                is_in_place = any(x.closed and x.style == "repeat" for x in panel.diagram.clusters)
                penalty = found.penalty + further * _FURTHER_CALLOUT
                penalty += _REPEAT_IN_PLACE if is_in_place and self._wraps else 0
                yield Arrangement(found.width, found.height, penalty, found.scene)

    def _with_callouts(
        self, panel: Panel, length: float, direction: str, sides: tuple[str, ...]
    ) -> list[Arrangement]:
        """Returns the arrangements of a panel with its callouts on one of the `sides`."""
        inner = length - (panel_placement.FRAME[direction != "right"] if panel.cluster else 0)
        cut = _CUT_BESIDE_A_CALLOUT if panel.callouts else _CUT_IN_A_CALLOUT if panel.cluster else 0
        loss = _STRIP_FOR_A_TOPOLOGY if self._has_topology and not panel.cluster else 0
        special = self._special_layouts(panel.diagram, inner, direction)
        found = [] if direction == "right" else list(special)
        found += self._strips(panel.diagram, inner, direction, loss, cut)
        found = (
            [panel_placement.framed(x, panel.cluster) for x in found] if panel.cluster else found
        )
        callouts, half = panel.callouts, len(panel.callouts) // 2
        columns: list[tuple[list[Panel], tuple[str, ...]]]
        if direction == "right":
            columns = [(callouts, ("below",))]
        elif half and (u := self._u(panel.diagram)):
            left = [x for x in callouts if x.anchor not in u.chain[len(u.chain) // 2 :]]
            columns = [(left, ("left",)), (callouts[len(left) :][::-1], ("right",))]
        elif half and not panel.cluster:
            columns = [(callouts[:half], ("left",)), (callouts[half:], ("right",))]
        else:
            columns = [(callouts, sides)]
        for column, own in (x for x in columns if x[0]):
            column = column[::-1] if direction == "up" else column
            by_side = [self._stacked(column, length, direction, side) for side in own]
            forms = [dict(zip(own, x, strict=True)) for x in zip(*by_side, strict=True)]
            beams = [(x.anchor, x.cluster) for x in column if x.anchor and x.cluster]
            found = [
                panel_placement.with_callouts(main, form, beams)
                for main, form in itertools.product(found, forms)
            ]
        return found

    def _stacked(
        self, callouts: list[Panel], length: float, direction: str, side: str
    ) -> list[Arrangement]:
        """Returns the ways to set callouts one after another along a side."""
        if not callouts[1:]:
            return self._with_callouts(callouts[0], length, direction, (side,))
        stacks = []
        for share in (1, 1 / len(callouts)):
            ways = [self._with_callouts(x, length * share, direction, (side,)) for x in callouts]
            if all(ways):
                stacks.append(
                    panel_placement.stacked([min(x, key=lambda y: y.penalty) for x in ways], side)
                )
        return stacks

    def _special_layouts(
        self, diagram: Diagram, length: float, direction: str
    ) -> Iterator[Arrangement]:
        is_flipped = direction == "up"
        if self._wraps and (u := self._u(diagram)):
            yield from (x for x in u_shapes(diagram, u, is_flipped) if x.height <= length)
        elif self._wraps and (pyramid := self._pyramid(diagram)):
            yield from (x for x in pyramids(diagram, pyramid, is_flipped) if x.height <= length)
        elif self._wraps and (parted := self._towers(diagram)):
            *sides, across = parted
            pair = (self._metrics(side, False, True) for side in sides)
            first, second = (_strip(x, x.whole(), is_flipped, 0) for x in pair if x)
            both = panel_placement.two_towers(first, second, across, is_flipped)
            yield from [both] if both and both.height <= length else []

    def _strips(
        self, diagram: Diagram, length: float, direction: str, penalty: float, cut: float
    ) -> Iterator[Arrangement]:
        """Yields the layouts as strips. `cut` is the penalty for a second strip; more cost more."""
        is_down, is_flipped = direction != "right", direction == "up"
        for is_tight in (False, True) if self._wraps else (False,):
            if metrics := self._metrics(diagram, is_tight, is_down):
                more = penalty + _STUB_FOR_A_SKIP * is_tight
                for wrap in self._cuts(metrics, length):
                    cuts = (len(wrap.strips) - 1) ** 2 * (1 if is_down else 3)
                    is_uneven = min(map(metrics.end, wrap.strips)) < wrap.length / 3
                    yield _strip(metrics, wrap, is_flipped, more + cut * cuts + _UNEVEN * is_uneven)

    def _measure(self, diagram: Diagram, is_tight: bool, is_down: bool) -> RankMetrics | None:
        """Lays the diagram out. A tight layout stubs all long edges, and is None if it has none."""
        ranking = rank(diagram, is_tight)
        if is_tight and ranking.stubs == rank(diagram, False).stubs:
            return None
        return RankMetrics(lay_out(diagram, ranking, is_down, self._is_terse, self._graphviz))

    def _cuts(self, metrics: RankMetrics, length: float) -> list[Wrap]:
        whole = metrics.whole()
        if whole.length <= length:
            return [whole]
        wraps = (metrics.wrap(length, width_weight) for width_weight in (0.3, 3, 50) if self._wraps)
        return list(dict.fromkeys(x for x in wraps if x and x.penalty < math.inf))


def _strip(metrics: RankMetrics, wrap: Wrap, is_flipped: bool, penalty: float) -> Arrangement:
    def scene() -> Scene:
        placed = Placer(metrics, wrap).place()
        oriented = Scene(placed.width, placed.height, placed.is_down)
        oriented.paste(placed, 0, 0, is_flipped)
        return oriented

    size = metrics.layered.oriented(wrap.breadth, wrap.length)
    return Arrangement(*size, wrap.penalty + penalty, scene)


def _only_repeats(cluster: Cluster, depth: int) -> bool:
    return cluster.style == "repeat" and not depth


def _outermost(cluster: Cluster, depth: int) -> bool:
    return not depth


def _all(cluster: Cluster, depth: int) -> bool:
    return depth < 2


def _chosen(cluster: Cluster, depth: int) -> bool:
    return bool(cluster.is_called_out)


def _none(cluster: Cluster, depth: int) -> bool:
    return False


def _outline(panel: Panel) -> tuple[object, ...]:
    return panel.cluster, *map(_outline, panel.callouts)


def _callouts_fit(panel: Panel) -> bool:
    """Whether the callouts fit by default: two beside the main path, and one beside a callout."""
    most = 1 if panel.cluster else 2
    return len(panel.callouts) <= most and all(map(_callouts_fit, panel.callouts))
