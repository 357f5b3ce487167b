"""Routes the edges between two ranks at right angles, and finds the room that they need."""

from __future__ import annotations

import collections
from dataclasses import dataclass

from explorer.drawing import font_metrics
from explorer.drawing.layout.layered import (
    BESIDE,
    PAD,
    PORT,
    SIDE_ENTRY,
    TRACK,
    LayeredGraph,
    Link,
    RankSlot,
)

ARROW = 14.0  # the straight end of an edge, with its head


@dataclass(frozen=True)
class RankGap:
    """What lies between a rank and the next. Offsets count from the end of the first."""

    arrivals: dict[Link, float]  # the x at which each link reaches the next rank
    sideways: frozenset[Link]  # the links that enter a sign from its side
    tracks: dict[RankSlot, float]  # the offset at which each source's links turn
    closing: float  # taken by the frames that end here
    head: float  # taken by those frames and by shape labels
    length: float

    @property
    def sources(self) -> list[RankSlot]:
        return sorted({source: None for source, _ in self.arrivals}, key=lambda slot: slot.x)


def route_gap(layered: LayeredGraph, rank: int) -> RankGap:
    row, links = layered.rows[rank], layered.links[rank]
    following = layered.rows[rank + 1] if layered.rows[rank + 1 :] else []
    arrivals, sideways = _arrivals(links, following)
    closing = PAD * max(sum(layered.last_ranks[x] == rank for x in slot.clusters) for slot in row)
    shapes = max(layered.shape_room(slot)[1] for slot in row)
    head = closing + (shapes + (3 if layered.is_down else 2 * BESIDE) if shapes else 0)
    numbers = _track_numbers(arrivals)
    first = head + (2 if shapes else TRACK if closing or any(x.node for x in row) else 3)
    spread = max(slot.spread for slot in row)
    tracks = {x: first + spread + (TRACK + 2 * spread) * number for x, number in numbers.items()}
    is_entered = any(slot.node for slot in following)
    if tracks:
        length = max(tracks.values()) + spread + (ARROW if is_entered else PAD)
    elif any(slot.node for slot in row):
        length = max(head + 3, closing + (font_metrics.LINE if is_entered and links else PAD + 2))
    else:
        length = head + (7 if is_entered else 3)
    return RankGap(arrivals, sideways, tracks, closing, head, length if following else head)


def _arrivals(links: list[Link], row: list[RankSlot]) -> tuple[dict[Link, float], frozenset[Link]]:
    entering = collections.defaultdict(list)
    for source, target in links:
        entering[target].append(source)
    arrivals: dict[Link, float] = {}
    sideways = set()
    for target, sources in entering.items():
        sources.sort(key=lambda source: source.x)
        nearest = min(sources, key=lambda source: abs(source.x - target.x))
        if target.node and target.node.form != "sign":
            places = _ports(target, sources, nearest)
        else:
            places = [target.x] * len(sources)
            free_sides = {-1: not target.stub_in, 1: not target.stub_out}
            for end, side in ((0, -1), (-1, 1)):
                source = sources[end]
                if source is nearest or not any(free_sides.values()):
                    continue
                if free_sides[side] and _is_open(source.x, side, target, row):
                    places[end] = source.x
                else:
                    side = side if free_sides[side] else -side
                    places[end] = target.x + side * (target.breadth / 2 + SIDE_ENTRY)
                free_sides[side] = False
                sideways.add((source, target))
        arrivals |= {(source, target): x for source, x in zip(sources, places, strict=True)}
    return arrivals, frozenset(sideways)


def _is_open(x: float, side: int, sign: RankSlot, row: list[RankSlot]) -> bool:
    """Whether a line can come down at `x` and reach the sign from the side."""
    if side * (x - sign.x) < sign.breadth / 2 + ARROW:
        return False
    low, high = sorted((x, sign.x))
    margins = ((slot, BESIDE + PAD * len(set(slot.clusters) - set(sign.clusters))) for slot in row)
    return all(
        slot is sign or slot.x + slot.right + margin < low or slot.x - slot.left - margin > high
        for slot, margin in margins
    )


def _ports(target: RankSlot, sources: list[RankSlot], nearest: RankSlot) -> list[float]:
    """Returns points on a node's top, in the order of its sources, and below them if possible."""
    reach = max(0, target.breadth / 2 - PORT)
    if len(sources) == 1:
        return [nearest.x if abs(nearest.x - target.x) <= min(reach, PORT) else target.x]
    low, high = target.x - reach, target.x + reach
    apart = min(PORT, 2 * reach / (len(sources) - 1))
    if nearest.x == target.x:  # the line that is straight stays so, if the others have room
        before = sources.index(nearest)
        most = max(before, len(sources) - 1 - before)
        apart = min(apart, reach / most) if reach / most >= 7 else apart
    places: list[float] = []
    for number, source in enumerate(sources):
        least = places[-1] + apart if places else low
        places.append(min(max(source.x, least), high - apart * (len(sources) - 1 - number)))
    return places


def _track_numbers(arrivals: dict[Link, float]) -> dict[RankSlot, int]:
    """Assigns tracks, so that the sources' sideways runs do not touch and cross least."""
    ends: dict[RankSlot, list[float]] = {}
    for (source, _), x in arrivals.items():
        if x != source.x:
            ends.setdefault(source, []).append(x)
    waiting = sorted(ends, key=lambda slot: -slot.x if max(ends[slot]) > slot.x else slot.x - 1e6)
    spans = {slot: (min(slot.x, *xs), max(slot.x, *xs)) for slot, xs in ends.items()}

    def is_free(slot: RankSlot) -> bool:
        """Whether the line can take a track: any line that it would land on has left already."""
        others = (other for other in waiting if other is not slot)
        return all(abs(other.x - x) > 4 for other in others for x in ends[slot])

    numbers: dict[RankSlot, int] = {}
    while waiting:
        slot = next(filter(is_free, waiting), waiting[0])
        waiting.remove(slot)
        low, high = spans[slot]
        touched = (
            n for x, n in numbers.items() if spans[x][0] < high + 5 and low < spans[x][1] + 5
        )
        numbers[slot] = max(touched, default=-1) + 1
    return numbers
