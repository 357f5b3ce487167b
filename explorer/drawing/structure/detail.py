"""Decides which modules to open: those that were asked for, then those that teach the most."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from explorer.drawing.options import DrawOptions, NoSuchModule
from explorer.drawing.structure.diagram import Diagram
from explorer.drawing.structure.outline import CHOSEN, PHASE, Group, matches
from explorer.drawing.structure.sketch import Detail, Sketcher, is_intricate
from explorer.drawing.structure.vertices import Vertex

_ENOUGH = 16  # nodes, beyond which only the showcase is opened further
_FEW = 12
_SMALL = 30  # ops, in a graph that is opened as far as it fits
_MOST_IN_REGIONS = 44
_MOST_REFUSALS = 5
_MOST_FRAMES = 10  # one inside another, unless they are asked for

_OPENING = 8  # the penalty that it is worth to open a part of a residual block
_SPARSE = 20  # and to open anything in a sparse figure
# And what it is worth to do without each of these.
_ECONOMIES = {"drops_taps": 1, "merges": 2.5, "fuses": 4, "is_terse": 6}
_LESS_TELLING = 18  # and to do with the next plainer start

Penalty = Callable[[Detail], float]  # infinite for a detail that does not fit


class Chooser:
    def __init__(
        self, sketcher: Sketcher, options: DrawOptions, keys: set[str], shown: Sequence[Group]
    ) -> None:
        """`keys` are those of all the groups, folded or not. The `shown` ones must be in view."""
        self._shown = shown
        self._sketcher, self._options, self._root = sketcher, options, sketcher.root
        self._groups = list(sketcher.root.descendants())
        for option in ("expand", "collapse"):
            for pattern in getattr(options, option):
                if not any(matches(key, [pattern]) or _leads_to(pattern, key) for key in keys):
                    raise NoSuchModule(option, pattern, keys)
        closed = {group for group in self._groups if _is_named(group, options.collapse)}
        self._shut = closed | {x for group in closed for x in group.descendants()}
        self._towers = _towers(self._root)

    @property
    def _is_adjusted(self) -> bool:
        return bool(self._options.expand or self._options.collapse)

    def asked(self) -> Detail:
        """What the options demand."""
        depth, patterns = self._options.depth, self._options.expand
        wanted = [
            group
            for group in self._groups
            if _is_named(group, patterns)
            or group.kind == CHOSEN
            or (depth is not None and self._level(group) < depth and not group.is_layer)
        ]
        if self._options.focus:
            wanted += [group for group in self._groups if group.path == self._options.focus]
        detail = self._opening(Detail(), wanted, is_asked=True)
        around = (x for group in self._shown for x in group.ancestors())
        return self._opening(replace(detail, in_place=detail.opened), around)

    def _level(self, group: Group) -> int:
        outer = [x for x in group.ancestors() if x.path and x.path != self._options.focus]
        return len(outer) + bool(group.path)

    def choose(self, penalty: Penalty, keeps_to_page: bool) -> Detail:
        """The most telling detail that fits, or if none does, the least that may be drawn."""
        least = self.asked()
        if self._options.depth is None and not keeps_to_page and self._is_adjusted:
            # With no page to keep to, opening one module leaves the others as they were.
            plain = replace(self._options, expand=(), collapse=())
            usual = Chooser(self._sketcher, plain, set(), self._shown).choose(penalty, False)
            opened = (usual.opened - self._shut) | least.opened
            named = {x for x in opened if matches(x.key, self._options.expand)}
            frameless = (usual.frameless | (least.frameless - usual.opened)) - named
            return replace(usual, opened=opened, frameless=frameless, in_place=least.in_place)
        if self._options.depth is not None:
            return _tidiest(least, penalty)[0]
        best, lowest, showcase = None, math.inf, None
        for rank, (start, block) in enumerate(self._starts(least)):
            if (handicap := rank * _LESS_TELLING) >= lowest:
                break
            detail, cost = _tidiest(start, penalty)
            if handicap + cost < lowest:
                best, lowest, showcase = detail, handicap + cost, block
        if best is None:
            return replace(least, drops_taps=True, merges=True, fuses=True)
        return self._enriched(best, showcase, penalty)

    def _starts(self, least: Detail) -> Iterator[tuple[Detail, Group | None]]:
        """From the most telling to the least, each with the block that it shows open."""
        overview = self._opening(least, [*self._wrappers(), *self._towers])
        overview = replace(overview, in_place=overview.in_place.union(self._towers))
        if regions := self._regions():
            yield self._opening(overview, regions), None
        yield from ((self._opening(overview, x), x[0]) for x in self._showcases() if x)
        yield overview, None
        for tower in self._towers[-1:]:
            inside = [x for x in self._wrappers() if tower in x.ancestors()]
            yield self._opening(least, [tower, *inside]), None
        yield least, None

    def _enriched(self, detail: Detail, showcase: Group | None, penalty: Penalty) -> Detail:
        is_residual = showcase and any(x in self._sketcher.residuals for x in showcase.vertices)
        refused: set[Group] = set()
        while len(refused) < _MOST_REFUSALS and (group := self._next(detail, showcase, refused)):
            more = self._opening(detail, [group])
            is_sparse = len(self._sketcher.sketch(detail).nodes) < _FEW
            is_worth_more = is_residual and showcase in group.ancestors()
            if is_sparse and (thrifty := _tidiest(more, penalty))[1] < penalty(detail) + _SPARSE:
                detail = thrifty[0]
            elif penalty(more) <= penalty(detail) + (_OPENING if is_worth_more else 0):
                detail = more
            elif is_worth_more and penalty(terse := replace(more, is_terse=True)) <= _OPENING:
                detail = terse
            else:
                refused.add(group)
        return detail

    def _opening(self, detail: Detail, groups: Iterable[Group], is_asked: bool = False) -> Detail:
        fresh = {x for group in groups for x in (*group.ancestors(), group)}
        fresh -= self._shut | detail.opened
        fresh |= {x for group in fresh if (x := _only_child(group)) and not is_asked} - self._shut
        frameless = {group for group in fresh if self._needs_no_frame(group, is_asked)}
        return replace(detail, opened=detail.opened | fresh, frameless=detail.frameless | frameless)

    def _needs_no_frame(self, group: Group, is_asked: bool) -> bool:
        if matches(group.key, self._options.expand):
            return False
        if group.path == self._options.focus and not group.is_layer:
            return True
        if group.kind == CHOSEN or group.is_region or group in (*self._shown, *self._towers):
            return False
        if self._options.shows_fusion:  # kernels cross the borders of modules
            return group.kind != PHASE
        if group.is_container and (_only_child(group) or not is_asked):
            return True
        if group.title and any(getattr(x, "title", "") == group.title for x in group.children):
            return True
        is_unnamed = self._options.style == "paper" and not group.title and not group.is_layer
        if is_unnamed and not is_asked and group.kind != PHASE:
            return True
        is_inner = any(x.copies > 1 for x in group.ancestors())
        only_nests = all(isinstance(x, Group) and not x.is_layer for x in group.children)
        return (
            not is_asked
            and group.kind != PHASE
            and (self._is_wrapper(group) or (is_inner and only_nests))
        )

    def _is_wrapper(self, group: Group) -> bool:
        """Whether the group is most of the model, so that a frame around it would say nothing."""
        around = [x for x in group.ancestors() if x.kind == PHASE or x in self._towers]
        whole = around[-1] if around else self._root
        is_alone = group.copies == 1 and all(x.copies == 1 for x in group.ancestors())
        has_blocks = any(x.copies > 1 or not x.is_layer for x in group.descendants())
        return is_alone and has_blocks and not group.is_layer and group.weight > 0.6 * whole.weight

    def _regions(self) -> list[Group]:
        """Loops, branches, blocks and functions, but not calls. None, if they are too many."""
        regions = [x for x in self._groups if x.is_region and len(x.ancestors()) < _MOST_FRAMES]
        calls = {x for x in regions if x.kind.startswith("@") and x.vertices[0].name[:1] != "%"}
        opened = [x for x in regions if calls.isdisjoint((x, *x.ancestors()))]
        return opened if sum(len(x.children) for x in opened) <= _MOST_IN_REGIONS else []

    def _wrappers(self) -> list[Group]:
        return [x for x in self._groups if x.kind == PHASE or self._is_wrapper(x)]

    def _showcases(self) -> Iterator[list[Group]]:
        """Blocks to draw open, best first, each with the parts that hold its residual sums."""
        residuals = self._sketcher.residuals
        blocks = [
            group
            for group in self._groups
            if not (group.is_layer or group.is_compound or group in self._shut)
            if group.kind not in (PHASE, CHOSEN) and group.vertices[0].origin.phase == "forward"
            if set(self._towers[-1:]) <= set(group.ancestors())
        ]
        direct = [x for x in blocks if any(child in residuals for child in x.children)]
        holders = {x for block in direct for x in (block, *block.ancestors())}
        repeats = [x for x in blocks if x.copies > 1 and (x in holders or not holders)]
        heaviest = max((x.weight for x in repeats), default=0)
        for block in [x for x in repeats if x.weight >= heaviest / 3][:1]:
            inside = [x for x in block.descendants() if x in direct]
            if len(inside) <= 4:  # more would be a stage of several blocks, and one is enough
                yield [block, *inside]
            if inside:
                yield [block] if block in direct or len(inside) <= 4 else inside[:1]
        for block in ([x for x in direct if not self._is_wrapper(x)] or _typical(blocks))[:1]:
            if inner := [x for x in _typical(blocks) if block in x.ancestors()]:
                yield [block, inner[0]]  # DenseNet's layer, in its block
            if not repeats:
                yield [block]

    def _next(self, detail: Detail, showcase: Group | None, refused: set[Group]) -> Group | None:
        diagram: Diagram = self._sketcher.sketch(detail)
        count = len(diagram.nodes)
        seen = {group.kind for group in detail.opened if not group.is_container}
        repeated = {x.kind for x in self._groups if x.copies > 1 and not x.is_container}
        is_small = self._root.weight <= _SMALL
        ranked, settled = [], detail.opened | refused | self._shut
        for number, group in enumerate(self._groups):
            is_reachable = group.parent is self._root or group.parent in detail.opened
            if group in settled or not is_reachable:
                continue
            if len(set(group.ancestors()) - detail.frameless) >= _MOST_FRAMES:
                continue
            is_telling = is_intricate(group) or (group.is_lowered and group.weight > 1)
            has_room = (count < _ENOUGH or is_small) if group.is_lowered else count < _FEW
            if group.is_layer and not (has_room and is_telling):
                continue
            in_showcase = showcase in group.ancestors()
            is_one_op = group.weight == 1 and (group.is_container or group.is_lowered)
            if (is_one_op and not group.is_region) or (group.is_compound and count >= _FEW):
                continue
            is_arithmetic = not (group.is_lowered or any(x.inputs for x in group.vertices))
            if is_arithmetic and count >= _FEW and not is_small:
                continue
            is_new = group.kind not in seen and (group.copies > 1 or group.kind not in repeated)
            if in_showcase or count < (_ENOUGH if is_new else _FEW) or is_small:
                level = len(group.ancestors())
                ranked.append((group.is_layer, not in_showcase, not is_new, level, number))
        return self._groups[min(ranked)[-1]] if ranked else None


def _tidiest(detail: Detail, penalty: Penalty) -> tuple[Detail, float]:
    """The detail with no more economies than pay for themselves, and its penalty with theirs."""
    best, least = detail, penalty(detail)
    for economy, price in _ECONOMIES.items():
        detail = replace(detail, **{economy: True})  # type: ignore[arg-type]
        if price < least and price + penalty(detail) < least:
            best, least = detail, price + penalty(detail)
    return best, least


def _towers(group: Group) -> list[Group]:
    """Modules beside each other, each with an input of its own and a stack of blocks."""
    parts = [x for x in group.children if isinstance(x, Group)]
    towers = [
        part
        for part in parts
        if part.copies == 1 and part.kind != PHASE
        if any(source.kind == "input" for vertex in part.vertices for source in vertex.sources)
        if any(x.copies > 1 and not x.is_layer for x in part.descendants())
    ]
    inputs = [
        {x for v in tower.vertices for x in v.sources if x.kind == "input"} for tower in towers
    ]
    if len(towers) == 1:
        return _towers(towers[0])
    return towers if len(towers) == 2 and inputs[0] - inputs[1] and inputs[1] - inputs[0] else []


def _typical(blocks: list[Group]) -> list[Group]:
    """The blocks of a class that occurs often, if data branches or joins in them."""
    counts = collections.Counter(block.kind for block in blocks)
    return [
        block
        for block in blocks
        if counts[block.kind] > 1 and not block.is_container
        if any(isinstance(part, Vertex) and len(part.sources) > 1 for part in block.children)
    ]


def _only_child(group: Group) -> Group | None:
    child = group.children[0]
    is_block = len(group.children) == 1 and isinstance(child, Group) and not child.is_layer
    return child if is_block and isinstance(child, Group) else None


def _leads_to(pattern: str, key: str) -> bool:
    """A ModuleList never runs, so its path is known only as the start of its members'."""
    return key.startswith(pattern + ".")


def _is_named(group: Group, patterns: Sequence[str]) -> bool:
    is_listed = any(_leads_to(x, group.key) and not _is_module_below(x, group) for x in patterns)
    return is_listed or matches(group.key, patterns)


def _is_module_below(pattern: str, group: Group) -> bool:
    return any(x.key == pattern or _leads_to(pattern, x.key) for x in group.ancestors())
