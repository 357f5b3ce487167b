"""Decides which modules to open: those that were asked for, then the most informative."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from explorer.drawing.diagram.authoring import VisibilityGoal
from explorer.drawing.diagram.merging import Detail
from explorer.drawing.diagram.model import Diagram
from explorer.drawing.diagram.panels import with_callouts
from explorer.drawing.diagram.sketch import Sketcher, has_inner_structure
from explorer.drawing.diagram.topologies import find_pyramid, find_u
from explorer.drawing.options import DrawOptions, NoSuchModule
from explorer.drawing.structure import landmarks
from explorer.drawing.structure.outline import PHASE, USER_GROUP, Group, matches
from explorer.drawing.structure.vertices import Vertex

_ENOUGH = 16  # nodes, beyond which only the showcase (the sample block) is opened further
_FEW = 12  # nodes, below which a figure counts as sparse
_SMALL = 30  # ops, in a graph that is opened as far as it fits
_MAX_REGION_NODES = 44  # past this, regions start closed
_MAX_REFUSALS = 5  # groups that fail to fit, before the search stops
_MAX_NESTED_FRAMES = 10  # one inside another, unless they are asked for

_OPENING = 8  # the penalty worth paying to open a part of a residual block
_SPARSE = 20  # the same, to open anything in a sparse figure
# The price of each simplification of `Detail`, in the order in which they are tried.
_SIMPLIFICATIONS = {"drops_side_outputs": 1, "merges": 2.5, "fuses": 4, "is_terse": 6}
_SIMPLIFICATIONS |= {"fuses_sums": 8, "drops_inner_shapes": 10}
_PLAINER_START = 18  # the price of falling back to the next plainer starting detail

Penalty = Callable[[Detail], float]  # infinite for a detail that does not fit


class DetailChooser:
    def __init__(
        self,
        sketcher: Sketcher,
        options: DrawOptions,
        keys: set[str],
        goals: Sequence[VisibilityGoal],
        callouts: Sequence[Group],
    ) -> None:
        """`keys` has the key of every group, folded or not."""
        self._goals, self._callouts = goals, callouts
        self._sketcher, self._options, self._root = sketcher, options, sketcher.root
        self._groups = list(sketcher.root.descendants())
        for option in ("expand", "collapse"):
            for pattern in getattr(options, option):
                if not any(matches(key, [pattern]) or _leads_to(pattern, key) for key in keys):
                    raise NoSuchModule(option, pattern, keys)
        closed = {group for group in self._groups if _is_named(group, options.collapse)}
        self._collapsed = closed | {x for group in closed for x in group.descendants()}
        self._backbone = set(landmarks.backbone(self._root, sketcher.residuals))
        self._towers = landmarks.towers(self._root, self._backbone)

    @property
    def _is_adjusted(self) -> bool:
        return bool(self._options.expand or self._options.collapse)

    def _requested(self, needed: Iterable[Group]) -> Detail:
        """Returns what the options demand. The `needed` groups hold what the author has named."""
        depth, patterns = self._options.depth, self._options.expand
        wanted = [
            group
            for group in self._groups
            if _is_named(group, patterns)
            or group.kind == USER_GROUP
            or (depth is not None and self._level(group) < depth and not group.is_layer)
        ]
        if self._options.focus:
            wanted += [group for group in self._groups if group.path == self._options.focus]
        detail = self._opening(Detail(), wanted, is_asked=True)
        called_out = None if self._options.callouts is None else frozenset(self._callouts)
        detail = replace(detail, in_place=detail.opened, called_out=called_out)
        return self._opening(detail, [*needed, *self._callouts])

    def _level(self, group: Group) -> int:
        outer = [x for x in group.ancestors() if x.path and x.path != self._options.focus]
        return len(outer) + bool(group.path)

    def choose(self, penalty: Penalty, keeps_to_page: bool) -> Detail:
        """Returns the most informative detail that fits, or else the minimal one."""
        needed: list[Group] = []
        while True:
            detail = self._choose(self._requested(needed), penalty, keeps_to_page)
            possible = ([x for x in goal if self._collapsed.isdisjoint(x)] for goal in self._goals)
            unmet = [x for x in possible if x and not any(map(detail.opened.issuperset, x))]
            if not unmet:
                return detail
            needed += (group for goal in unmet for group in min(goal, key=len))

    def _choose(self, minimal: Detail, penalty: Penalty, keeps_to_page: bool) -> Detail:
        if self._options.depth is None and not keeps_to_page and self._is_adjusted:
            # With no page to keep to, opening one module leaves the others as they were.
            plain = replace(self._options, expand=(), collapse=())
            usual = DetailChooser(self._sketcher, plain, set(), self._goals, self._callouts).choose(
                penalty, False
            )
            opened = (usual.opened - self._collapsed) | minimal.opened
            named = {x for x in opened if matches(x.key, self._options.expand)}
            frameless = (usual.frameless | (minimal.frameless - usual.opened)) - named
            return replace(usual, opened=opened, frameless=frameless, in_place=minimal.in_place)
        if self._options.depth is not None:
            return self._simplified(minimal, penalty)[0]
        best, lowest, showcase = None, math.inf, None
        handicap = 0
        for start, block in self._starts(minimal):
            if handicap >= lowest:
                break
            detail, cost = self._simplified(start, penalty)
            if handicap + cost < lowest:
                best, lowest, showcase = detail, handicap + cost, block
            handicap += _PLAINER_START * (cost < math.inf)
        if best is None:
            return replace(minimal, drops_side_outputs=True, merges=True, fuses=True)
        return self._opened_further(best, showcase, penalty)

    def _starts(self, minimal: Detail) -> Iterator[tuple[Detail, Group | None]]:
        """Yields starting details, most informative first, each with its showcase block."""
        overview = self._opening(minimal, [*self._wrappers(), *self._towers])
        overview = replace(overview, in_place=overview.in_place.union(self._towers))
        if regions := self._regions():
            yield self._opening(overview, regions), None
        if pyramid := landmarks.pyramid(self._root):
            start = self._opening(minimal, pyramid)
            unframed = (
                start.opened
                - minimal.opened
                - {x for x in start.opened if x.label or x is pyramid[0]}
            )
            start = replace(start, frameless=start.frameless | unframed, in_place=start.opened)
            if self._has_topology(start):
                yield start, None
        adapter = self._sketcher.adapter
        if (
            adapter
            and not self._callouts
            and (blocks := [x for x in adapter.ancestors() if x.copies > 1])
        ):
            yield self._opening(overview, [adapter]), blocks[0]
            yield self._opening(overview, adapter.ancestors()), blocks[0]
        for tower in () if self._callouts else reversed([*self._towers] or [self._root]):
            yield from ((self._opening(overview, x), x[0]) for x in self._showcases(tower) if x)
        yield overview, None
        for tower in self._towers[-1:]:
            inside = [x for x in self._wrappers() if tower in x.ancestors()]
            yield self._opening(minimal, [tower, *inside]), None
        yield minimal, None

    def _opened_further(self, detail: Detail, showcase: Group | None, penalty: Penalty) -> Detail:
        is_residual = showcase and any(x in self._sketcher.residuals for x in showcase.vertices)
        refused: set[Group] = set()
        while len(refused) < _MAX_REFUSALS and (
            group := self._next_to_open(detail, showcase, refused)
        ):
            more = self._opening(detail, [group])
            count = len(self._sketcher.sketch(detail).nodes)
            has_weights = any(x.inputs for x in group.vertices) or group.is_lowered
            is_sparse = (
                (count < _FEW or self._root.size <= _SMALL) if has_weights else count < _FEW / 2
            )
            is_worth_more = is_residual and showcase in group.ancestors()
            if self._has_topology(detail) and not self._has_topology(more):
                refused.add(group)
            elif (
                is_sparse
                and (simplified := self._simplified(more, penalty))[1] < penalty(detail) + _SPARSE
            ):
                detail = simplified[0]
            elif penalty(more) <= penalty(detail) + (_OPENING if is_worth_more else 0):
                detail = more
            elif is_worth_more and penalty(terse := replace(more, is_terse=True)) <= _OPENING:
                detail = terse
            else:
                refused.add(group)
        return detail

    def _simplified(self, detail: Detail, penalty: Penalty) -> tuple[Detail, float]:
        """Returns the detail with the simplifications that pay for themselves, and its penalty
        including their price. None of them may break up a U or a pyramid."""
        best, lowest = detail, penalty(detail)
        steps, has_topology = [], lowest > 0 and self._has_topology(detail)
        for simplification, price in _SIMPLIFICATIONS.items():
            simpler = replace(detail, **{simplification: True})  # type: ignore[arg-type]
            if not has_topology or self._has_topology(simpler):
                steps.append((detail := simpler, price))
        if lowest == math.inf and penalty(detail) == math.inf:
            return best, lowest
        for step, price in steps:
            if price < lowest and price + penalty(step) < lowest:
                best, lowest = step, price + penalty(step)
        return best, lowest

    def _has_topology(self, detail: Detail) -> bool:
        main = with_callouts(self._sketcher.sketch(detail), lambda *_: True).diagram
        return bool(find_u(main) or find_pyramid(main))

    def _opening(self, detail: Detail, groups: Iterable[Group], is_asked: bool = False) -> Detail:
        fresh = {x for group in groups for x in (*group.ancestors(), group)}
        fresh -= self._collapsed | detail.opened
        lone = (_only_child(x) for x in fresh if not is_asked and x not in self._towers)
        fresh |= set(filter(None, lone)) - self._collapsed
        frameless = {group for group in fresh if self._needs_no_frame(group, is_asked)}
        return replace(detail, opened=detail.opened | fresh, frameless=detail.frameless | frameless)

    def _needs_no_frame(self, group: Group, is_asked: bool) -> bool:
        if matches(group.key, self._options.expand) or group.label or group in self._callouts:
            return False
        if group.path == self._options.focus and not group.is_layer:
            return True
        if group.kind == USER_GROUP or group.is_region or group.colour:
            return False
        if group in self._towers:  # a tower that holds little but its stack needs no frame
            return (
                len(group.children) <= 2
                and not is_asked
                and all(len(x.children) <= 2 for x in self._towers)
            )
        if self._options.shows_fusion:  # kernels cross the borders of modules
            return group.kind != PHASE
        is_half = (
            group.path.rpartition(".")[2] in ("encoder", "decoder") and group.parent is self._root
        )
        if group.is_container and (_only_child(group) or not (is_asked or is_half)):
            return True
        if group.title and any(getattr(x, "title", "") == group.title for x in group.children):
            return True
        is_inner = any(x.copies > 1 for x in group.ancestors())
        if is_inner and group.words and not (group.title or is_asked or group.children[3:]):
            return True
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
        is_most = group.size > 0.6 * whole.size and group not in self._backbone
        return is_alone and has_blocks and not group.is_layer and is_most

    def _regions(self) -> list[Group]:
        """Returns the loops, branches, blocks and functions to open; none if they are too many."""
        regions = [
            x for x in self._groups if x.is_region and len(x.ancestors()) < _MAX_NESTED_FRAMES
        ]
        calls = {x for x in regions if x.kind.startswith("@") and x.vertices[0].name[:1] != "%"}
        opened = [x for x in regions if calls.isdisjoint((x, *x.ancestors()))]
        return opened if sum(len(x.children) for x in opened) <= _MAX_REGION_NODES else []

    def _wrappers(self) -> list[Group]:
        return [x for x in self._groups if x.kind == PHASE or self._is_wrapper(x)]

    def _showcases(self, tower: Group) -> Iterator[list[Group]]:
        """Yields the blocks to draw open, best first, with the parts that hold residual sums."""
        residuals = self._sketcher.residuals
        left_closed = self._collapsed | self._backbone
        blocks = [
            group
            for group in self._groups
            if not (group.is_layer or group.is_compound or group in left_closed)
            if group.kind not in (PHASE, USER_GROUP) and group.phase == "forward"
            if tower is self._root or tower in group.ancestors()
        ]
        direct = [x for x in blocks if any(child in residuals for child in x.children)]
        holders = {x for block in direct for x in (block, *block.ancestors())}
        repeats = [x for x in blocks if x.copies > 1 and (x in holders or not holders)]
        largest = max((x.size for x in repeats), default=0)
        for block in [x for x in repeats if x.size >= largest / 3][:1]:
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

    def _next_to_open(
        self, detail: Detail, showcase: Group | None, refused: set[Group]
    ) -> Group | None:
        diagram: Diagram = self._sketcher.sketch(detail)
        count = len(diagram.nodes)
        seen = {group.kind for group in detail.opened if not group.is_container}
        repeated = {x.kind for x in self._groups if x.copies > 1 and not x.is_container}
        is_small = self._root.size <= _SMALL
        ranked, settled = [], detail.opened | refused | self._collapsed
        for number, group in enumerate(self._groups):
            is_reachable = group.parent is self._root or group.parent in detail.opened
            if group in settled or not is_reachable or (group in self._backbone and count >= _FEW):
                continue
            if len(set(group.ancestors()) - detail.frameless) >= _MAX_NESTED_FRAMES:
                continue
            is_informative = has_inner_structure(group) or (group.is_lowered and group.size > 1)
            has_room = (count < _ENOUGH or is_small) if group.is_lowered else count < _FEW
            if group.is_layer and not (has_room and is_informative):
                continue
            in_showcase = showcase in group.ancestors()
            is_one_op = group.size == 1 and (group.is_container or group.is_lowered)
            if (is_one_op and not group.is_region) or (group.is_compound and count >= _FEW):
                continue
            is_arithmetic = not (group.is_lowered or any(x.inputs for x in group.vertices))
            if is_arithmetic and count >= _FEW and not is_small:
                continue
            if self._callouts and group.copies > 1 and not group.is_layer:
                continue  # it would have to open in place
            is_new = group.kind not in seen and (group.copies > 1 or group.kind not in repeated)
            if in_showcase or count < (_ENOUGH if is_new else _FEW) or is_small:
                level = len(group.ancestors())
                is_last = group.is_layer or group in self._backbone
                ranked.append((is_last, not in_showcase, not is_new, level, number))
        return self._groups[min(ranked)[-1]] if ranked else None


def _typical(blocks: list[Group]) -> list[Group]:
    """Returns the blocks whose class repeats, and in which data branches or joins."""
    counts = collections.Counter(block.kind for block in blocks)
    return [
        block
        for block in blocks
        if counts[block.kind] > 1 and not block.is_container
        if any(isinstance(part, Vertex) and len(part.preds) > 1 for part in block.children)
    ]


def _only_child(group: Group) -> Group | None:
    child, *others = group.children
    return child if not others and isinstance(child, Group) and not child.is_layer else None


def _leads_to(pattern: str, key: str) -> bool:
    """Whether the pattern is a prefix of the key. A ModuleList never runs, so has no key."""
    return key.startswith(pattern + ".")


def _is_named(group: Group, patterns: Sequence[str]) -> bool:
    is_listed = any(_leads_to(x, group.key) and not _is_module_below(x, group) for x in patterns)
    return is_listed or matches(group.key, patterns)


def _is_module_below(pattern: str, group: Group) -> bool:
    return any(x.key == pattern or _leads_to(pattern, x.key) for x in group.ancestors())
