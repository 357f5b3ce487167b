"""Emits the branches and the loops whose course is known only when the kernel runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from explorer.errors import InvalidValueError
from explorer.language import ir
from explorer.language.frontend import functions, state, tiles
from explorer.language.frontend.builder import NeedsConstant, Refusal, builder
from explorer.language.frontend.state import UNASSIGNED, State, Undefined, Variable
from explorer.language.frontend.tiles import Tile, value_of
from explorer.language.ir import KernelBlock, KernelValue


def condition_of(x: Any) -> Any:
    """Returns a bool, or a scalar that is true or false at run time."""
    if tiles.shape_of(x):
        raise Refusal(
            f"a tile of shape {x.shape} is neither true nor false. Use kl.where, & and |, or "
            "kl.any and kl.all"
        )
    return tiles.truth(x)


def branch(
    variables: State,
    condition: Any,
    *arms: Callable[[], Any],
    is_dead: Callable[[Variable], bool] = lambda slot: False,
) -> Any:
    """Runs one of two functions, and returns its result.

    `is_dead` says, at the end of an arm, that an unassigned slot will not be read on that path.
    """
    if not isinstance(condition := condition_of(condition), Tile):
        return arms[not condition]()
    blocks, regions, values, stack = [KernelBlock(), KernelBlock()], [], [], builder().stack
    for block, arm in zip(blocks, arms, strict=True):
        with builder().inside(block), variables.region() as region:
            values.append(arm())
        regions.append(region)
    builder().stack = stack  # the op belongs to the test's line, not to an arm's last
    results: list[KernelValue] = []

    def join(*numbers: Any) -> Tile:
        results.append(state.joined_type(*numbers))
        for block, number in zip(blocks, numbers, strict=True):
            with builder().inside(block):
                block.yields += state.converted([number], results[-1:])
        return Tile(results[-1])

    changes = {}
    for slot in {**regions[0].after, **regions[1].after}:
        both = [region.after.get(slot, slot.get()) for region in regions]
        for n, region in enumerate(regions):
            if both[n] is UNASSIGNED and _with_writes(region, is_dead, slot):
                both[n] = state.with_numbers(both[1 - n], _placeholder)
        changes[slot] = state.merged(variables, both[0], both[1], join)
    value = state.merged(variables, values[0], values[1], join)
    builder().emit("if", [condition.value], results, blocks)
    for slot, new in changes.items():
        variables.write(slot, new)
    if isinstance(value, Undefined):
        raise Refusal(f"the result {value.reason}")
    return value


def _with_writes(
    region: state.RegionWrites, ask: Callable[[Variable], bool], slot: Variable
) -> bool:
    """Asks a question about the state at the end of a region."""
    for each, value in region.after.items():
        each.container[each.key] = value
    answer = ask(slot)
    for each, value in region.before.items():
        each.container[each.key] = value
    return answer


def _placeholder(x: Any) -> Any:
    """Returns a constant that adds nothing to the type or the bounds of `x` when they merge."""
    if not isinstance(x, Tile):
        return x
    return Tile(ir.constant(x.value.bounds[0] if x.dtype == ir.INT else 0, x.dtype))


@dataclass(frozen=True, eq=False)
class Range:
    """A `range` whose bounds may be known only at run time."""

    start: Any
    stop: Any
    step: Any = 1

    @classmethod
    def of(cls, *bounds: Any) -> Range:
        for bound in bounds:
            if tiles.shape_of(bound) or tiles.dtype_of(bound).is_floating_point:
                raise Refusal("range takes ints. Use // to divide, or kl.ceil_div to round up")
        return cls(0, bounds[0]) if len(bounds) == 1 else cls(*bounds)

    @property
    def length(self) -> Any:
        tiles.check(self.step != 0, InvalidValueError, "the step of a range must not be zero")
        step = tiles.select(self.step == 0, 1, self.step)
        if tiles.bounds_of(step)[0] > 0:
            return functions.ceil_div(tiles.elementwise("max", self.stop - self.start, 0), step)
        return tiles.elementwise("max", -((self.start - self.stop) // step), 0)

    def reversed(self) -> Range:
        last = self.start + (self.length - 1) * self.step
        return Range(last, self.start - self.step, -self.step)

    def __iter__(self) -> Any:
        return iter(range(self.start, self.stop, self.step))


class Unroll(Exception):
    """The body needs its loop's counter, or a value that it carries, at compile time."""


def for_loop(
    variables: State, span: Range, body: Callable[[Any], None], assigned: Iterable[Variable],
    until: Variable, is_dead: Callable[[Variable], bool], can_unroll: bool,
) -> None:  # fmt: skip
    """Runs `body` for each number. It ends early once the slot `until` is true."""
    start, stop, step = span.start, span.stop, span.step
    is_plain = not isinstance(step, Tile) and step > 0
    if not is_plain:
        start, stop, step = 0, span.length, 1
    (low, latest), high = tiles.bounds_of(start), tiles.bounds_of(stop)[1] - 1
    if low > high:
        return
    counter = KernelValue(
        ir.INT, bounds=(low, high - (high - low) % step if low == latest else high)
    )

    def iteration() -> None:
        number = tiles.wrap(counter)
        body(number if is_plain else span.start + number * span.step)

    loop = _Loop(variables, [counter], iteration, until, is_dead, can_unroll)
    loop.emit("for", [value_of(start, ir.INT), value_of(stop, ir.INT)], assigned, step=step)


def while_loop(
    variables: State, body: Callable[[], None], assigned: Iterable[Variable], until: Variable,
    is_dead: Callable[[Variable], bool], can_unroll: bool,
) -> None:  # fmt: skip
    """Runs `body` until the slot `until` is true."""
    _Loop(variables, [], body, until, is_dead, can_unroll).emit("while", [], [until, *assigned])


@dataclass
class _Loop:
    """Compiles the body again until it is known which slots it carries, and with what types."""

    variables: State
    counter: Sequence[KernelValue]
    body: Callable[[], None]
    until: Variable
    is_dead: Callable[[Variable], bool]
    can_unroll: bool

    def emit(
        self,
        name: str,
        bounds: Sequence[KernelValue],
        assigned: Iterable[Variable],
        **attributes: Any,
    ) -> None:
        self.initial = {slot: slot.get() for slot in assigned}
        heads = {x: state.with_numbers(y, _carrier) for x, y in self.initial.items()}
        buffers, cost, stack = len(builder().buffers), builder().cost, builder().stack
        while True:
            block, after = self._compiled(heads)
            builder().stack = stack
            if self._settles(heads, after):
                break
            del builder().buffers[buffers:]
            builder().cost = cost
        initial, results = list[KernelValue](), list[KernelValue]()
        for slot, head in heads.items():
            types = [x.value for x in state.numbers_in(head)]
            if slot == self.until:
                attributes["until"] = len(initial)
            if types:
                initial += state.converted(state.numbers_in(self.initial[slot]), types)
                with builder().inside(block):
                    block.yields += state.converted(state.numbers_in(after[slot]), types)
        ends = {x: state.with_numbers(y, _carrier) for x, y in heads.items()}
        results += (x.value for end in ends.values() for x in state.numbers_in(end))
        builder().emit(name, [*bounds, *initial], results, [block], **attributes)
        for slot, end in ends.items():
            self.variables.write(slot, end)

    def _compiled(self, heads: dict[Variable, Any]) -> tuple[KernelBlock, dict[Variable, Any]]:
        carried = [x.value for head in heads.values() for x in state.numbers_in(head)]
        block = KernelBlock([*self.counter, *carried])
        try:
            with builder().inside(block), self.variables.region() as region:
                for slot, head in heads.items():
                    self.variables.write(slot, head)
                self.body()
        except NeedsConstant as need:
            is_ours = need.value is None or builder().depends_on(need.value, block.arguments)
            if self.can_unroll and is_ours:
                raise Unroll(need) from None
            raise
        return block, region.after

    def _settles(self, heads: dict[Variable, Any], after: dict[Variable, Any]) -> bool:
        """Widens the heads to hold what the body leaves, and returns whether they already did."""
        is_settled = True

        def join(head: Any, end: Any) -> Any:
            nonlocal is_settled
            wider = _carrier(Tile(state.joined_type(head, end)))
            if isinstance(head, Tile) and (head.dtype, head.shape) == (wider.dtype, wider.shape):
                return head
            is_settled = False
            return wider

        for slot, end in after.items():
            if slot not in heads:
                if state.is_same(end, slot.get()):
                    continue
                heads[slot] = self.initial[slot] = slot.get()
                is_settled &= isinstance(slot.get(), Undefined)
                heads[slot] = state.with_numbers(heads[slot], _carrier)
            if heads[slot] is UNASSIGNED and not isinstance(end, Undefined) and self.is_dead(slot):
                self.initial[slot] = state.with_numbers(end, _placeholder)
                heads[slot], is_settled = state.with_numbers(end, _carrier), False
            head = state.merged(self.variables, heads[slot], end, join)
            if isinstance(head, Undefined) and not isinstance(heads[slot], Undefined):
                is_settled = False
            heads[slot] = head
        return is_settled


def _carrier(x: Any) -> Tile:
    """Returns a new value of the same type, of which nothing else is known."""
    return Tile(replace(state.joined_type(x), bounds=ir.ANY_INT))
