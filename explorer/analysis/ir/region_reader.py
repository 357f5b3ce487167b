"""Reads MLIR's loops, conditionals, calls and branches into ops whose regions are graphs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from explorer.analysis.ir import control_flow
from explorer.analysis.ir.control_flow import BlockOps, blocks_in, ends_with, name_of, named_value
from explorer.analysis.ir.def_use import DefUse, Values, value_for
from explorer.compiler.listing import Entry
from explorer.compiler.signatures import type_of
from explorer.graph import Block, Kind, Op, Value

Memory = dict[Any, Values]

_MOST_CALLED_LINES = 20_000  # calls that call twice would otherwise double with each level
_MOST_NESTED = 120
_MOST_OPS_WITH_ALL_EDGES = 60  # beyond these, blocks of scalar code show only what branches pass


class RegionReader:
    def __init__(self, chains: DefUse, callees: Mapping[str, Entry]) -> None:
        self._chains, self._callees = chains, callees
        self._open: list[Entry] = []
        self._called_lines = 0

    def function_body(self, function: Entry) -> list[Values]:
        """Reads a function's ops, and returns the values that it returns."""
        (region, *_), chains = blocks_in(function) or [[]], self._chains
        if len(region) < 2:
            self._add_all(function, region[0].entries if region else ())
            return [chains.read([x]) for block in region for x in block.yielded]
        blocks, returned = self._cfg(function, region)
        results = tuple(Value(values[0].type) for values in returned)
        blocks[-1] = replace(blocks[-1], gives=tuple(returned))
        self._append(function, (), blocks, results)
        return list(zip(results))

    def add_definition(self, function: Entry, name: str) -> None:
        """Adds a function in a frame, from its arguments to its return."""
        chains, start = self._chains, len(self._chains.ops)
        names = {x: n for x, n in chains.arguments(function).items() if "fence" not in str(x.type)}
        entry = [self._argument(function, self._fresh(x), name, ()) for x, name in names.items()]
        if returned := _union(self.function_body(function)):
            chains.ops.append(self._node(function, "return", returned, ()))
        block = self._block(start, (f"@{name}" if function.parent else name,), entry, gives=())
        self._append(function, (), [block], ())

    def _add_all(self, owner: Entry, entries: Iterable[Entry]) -> None:
        self._open.append(owner)
        for entry in entries:
            attributes = entry.operation.attributes
            callee = getattr(attributes["callee"], "value", "") if "callee" in attributes else ""
            if isinstance(callee, str) and self._can_enter(self._callees.get(callee)):
                self._add_call(entry, self._callees[callee])
            elif entry.children and not control_flow.has_elementwise_body(entry):
                self._add_regions(entry)
            else:
                self._chains.add(entry)
        self._open.pop()

    def _can_enter(self, callee: Entry | None) -> bool:
        has_room = self._called_lines < _MOST_CALLED_LINES and len(self._open) < _MOST_NESTED
        return callee is not None and callee not in self._open and has_room

    def _add_call(self, call: Entry, callee: Entry) -> None:
        chains, start, before = self._chains, len(self._chains.ops), dict(self._chains.memory)
        self._called_lines += callee.end_line - callee.line
        for argument, operand in zip(
            chains.arguments(callee), call.operation.operands, strict=False
        ):
            chains.bind(argument, operand)
        returned = self.function_body(callee)
        self._finish(call, before, [self._block(start, (f"@{callee.symbol}",))], returned)

    def _add_regions(self, entry: Entry) -> None:
        regions, operands = blocks_in(entry), list(entry.operation.operands)
        first = regions[0][0]
        arguments, is_simple = list(first.block.arguments), all(len(x) == 1 for x in regions)
        leads = [type_of(x) for x in (*arguments[:1], *first.yielded[:1])]
        tests = first.yielded and leads[-1].element == "i1" and len(arguments) == len(operands)
        counts = arguments and leads[0].text in ("index", "i32", "i64", "!torch.int")
        if is_simple and len(regions) == 2 and tests and ends_with(arguments, operands):
            self._add_while(entry, first, regions[1][0])
        elif is_simple and len(regions) == 1 and counts:
            self._add_for(entry, first)
        else:
            self._add_branches(entry, regions)

    def _add_for(self, loop: Entry, body: BlockOps) -> None:
        """Adds a counted loop, whose arguments are induction variables and then carried values."""
        chains, start, before = self._chains, len(self._chains.ops), dict(self._chains.memory)
        names, operands = chains.arguments(loop), list(loop.operation.operands)
        arguments, results = list(names), list(loop.operation.results)
        count = len(results) if ends_with(arguments[1:], results) else 0
        carried, title = (
            arguments[len(arguments) - count :],
            control_flow.header(loop, chains.spellings),
        )
        bounds = chains.read(operands[: len(operands) - count])
        counters = [x for x in arguments[: len(arguments) - count] if chains.is_shown(x) or bounds]
        entry = [self._argument(loop, self._fresh(x), names[x], bounds) for x in counters]
        given = (
            body.yielded[len(body.yielded) - count :] if ends_with(body.yielded, carried) else []
        )
        starts = self._enter(carried, operands[len(operands) - count :], given)
        self._add_all(loop, [*body.entries, *_inside(body.terminator)])
        entry += self._carried(loop, names, starts, dict(zip(carried, given, strict=False)))
        returned = [chains.read([x]) for x in given] if len(given) == len(results) else None
        self._finish(loop, before, [self._block(start, (title,), entry)], returned)

    def _add_while(self, loop: Entry, test: BlockOps, body: BlockOps) -> None:
        """Adds a while loop. Its test yields a flag and, in some dialects, the body's arguments."""
        chains, start, before = self._chains, len(self._chains.ops), dict(self._chains.memory)
        names, title = chains.argument_names(loop), name_of(loop)
        carried, own = list(test.block.arguments), list(body.block.arguments)
        passed = test.yielded[1:] or carried
        twins = dict(zip(own, passed, strict=False))
        starts = self._enter(
            carried, loop.operation.operands, [twins.get(x, x) for x in body.yielded]
        )
        self._add_all(loop, test.entries)
        first = self._block(start, (title, "condition"), outputs=chains.read(test.yielded))
        for argument, value in twins.items():
            chains.bind(argument, value)
        self._add_all(loop, body.entries)
        entry = self._carried(loop, names, starts, dict(zip(carried, body.yielded, strict=False)))
        arguments = (x for op in entry for x in op.results)
        first = replace(first, entry=tuple(entry), inputs=_union([arguments, first.inputs]))
        # A value that the test only hands on leaves the loop as the body last made it.
        last = dict(zip(carried, body.yielded, strict=False))
        returned = [chains.read([last.get(x, x)]) for x in passed]
        self._finish(loop, before, [first, self._block(start, (title,))], returned)

    def _add_branches(self, entry: Entry, regions: list[list[BlockOps]]) -> None:
        """Adds an op of which any one region may run, or none."""
        chains, start, before = self._chains, len(self._chains.ops), dict(self._chains.memory)
        names, blocks, ends = chains.argument_names(entry), [], []
        operands = [x for x in entry.operation.operands if str(x.type) != "index"]
        titles = control_flow.branch_titles(name_of(entry), len(regions))
        for region, title in zip(regions, titles, strict=False):
            chains.memory = dict(before)
            arguments = [x for x in region[0].block.arguments if str(x.type) != "index"]
            sources = [chains.read([x]) for x in operands] + [()] * len(arguments)
            pairs = zip(arguments, sources, strict=False)
            parameters = [
                self._argument(entry, self._fresh(x), names[x], given) for x, given in pairs
            ]
            if region[1:]:
                inner, returned = self._cfg(entry, region)
                blocks += [self._block(start, (title,), parameters, _union(returned))]
                blocks += [replace(x, titles=(title, *x.titles)) for x in inner]
            else:
                self._add_all(entry, [*region[0].entries, *_inside(region[0].terminator)])
                blocks.append(
                    self._block(start, (title,), parameters, chains.read(region[0].yielded))
                )
            ends.append(chains.memory)
        chains.memory = _merged(ends)
        is_passed = any(block.entry for block in blocks)
        self._finish(
            entry, before, blocks, None, () if is_passed else chains.read(entry.operation.operands)
        )

    def _cfg(self, owner: Entry, region: list[BlockOps]) -> tuple[list[Block], list[Values]]:
        """Returns a region's basic blocks, joined by their branches, and the returned values."""
        chains, start, names = (
            self._chains,
            len(self._chains.ops),
            self._chains.argument_names(owner),
        )
        numbers = {each.block: n for n, each in enumerate(region)}
        targets = {n: [numbers[x] for x in each.block.successors] for n, each in enumerate(region)}
        taken = {n: [named_value("") for _ in targets[n]] for n in targets}
        arriving: dict[int, dict[Value, int]] = {n: {} for n in targets}
        for n in targets:
            for target, value in zip(targets[n], taken[n], strict=True):
                arriving[target][value] = n
        is_large = chains.is_scalar_code and owner.end_line - owner.line > _MOST_OPS_WITH_ALL_EDGES
        blocks, returns, ends = [], list[Values](), dict[int, Memory]()
        for n in control_flow.in_reverse_postorder(targets):
            block, entries, last, operands = region[n]
            chains.memory = _merged(
                [ends[x] for x in arriving[n].values() if x in ends] or [chains.memory]
            )
            if arguments := list(block.arguments) if n else []:
                values = tuple(map(self._fresh, arguments))
                spelled = ", ".join(f"%{names[x]}" for x in arguments[:3]) + ", …" * bool(
                    arguments[3:]
                )
                chains.ops.append(self._node(last or owner, spelled, (), values))
            self._add_all(owner, entries)
            results = tuple(taken[n] or map(value_for, operands))
            if last:
                branch = self._node(last, name_of(last), chains.read(operands), results)
                label = control_flow.branch_label([f"^bb{x}" for x in targets[n]])
                chains.ops.append(replace(branch, kwargs={"label": label}))
                returns += [] if taken[n] else [results]
            for head in chains.ops[start : start + bool(n)]:
                chains.ops[start] = replace(head, args=(*head.args, *arriving[n]), kind=Kind.EFFECT)
            blocks.append(self._block(start, (f"^bb{n}",)))
            ends[n] = chains.memory
            for value in _defined(block, entries) if is_large else ():
                chains.held.pop(value, None)
        chains.memory = _merged([ends[n] for n in ends if not targets[n]] or [chains.memory])
        return blocks, list(zip(*returns, strict=False))

    # The pieces of a region

    def _fresh(self, argument: Any) -> Value:
        self._chains.held[argument] = (value := value_for(argument),)
        return value

    def _enter(
        self, carried: Sequence[Any], initial: Iterable[Any], given: Sequence[Any]
    ) -> dict[Any, Any]:
        """Returns the initial value of each loop-carried value that the body changes."""
        starts = {}
        for index, (argument, operand) in enumerate(zip(carried, initial, strict=False)):
            is_unchanged = index < len(given) and given[index] == argument
            if is_unchanged or not self._chains.is_shown(argument):
                self._chains.bind(argument, operand)
            else:
                starts[argument] = operand
                self._fresh(argument)
        return starts

    def _carried(
        self,
        loop: Entry,
        names: Mapping[Any, str],
        starts: Mapping[Any, Any],
        given: Mapping[Any, Any],
    ) -> list[Op]:
        chains, found = self._chains, []
        for argument, first in starts.items():
            name = " = ".join(filter(None, (names[argument], chains.numbers.get(first))))
            sources = chains.read([first, given.get(argument, first)])
            found.append(self._argument(loop, chains.held[argument][0], name, sources))
        return found

    def _argument(self, owner: Entry, value: Value, name: str, sources: Values) -> Op:
        return self._node(owner, f"%{name}", sources, (value,))

    def _node(self, entry: Entry, name: str, args: Values, results: Values) -> Op:
        op = self._chains.linked.entries.get(entry) or Op("", (), ())
        return replace(op, name=name, args=args, results=results, kind=Kind.EFFECT)

    def _block(
        self,
        start: int,
        titles: tuple[str, ...],
        entry: Sequence[Op] = (),
        outputs: Values = (),
        gives: tuple[Values, ...] | None = None,
    ) -> Block:
        """Moves the ops from `start` on into a new block."""
        ops = tuple(self._chains.ops[start:])
        del self._chains.ops[start:]
        made = {x for op in ops for x in op.results}
        read = _union([*(op.results for op in entry), *(op.operands for op in ops), outputs])
        inputs = tuple(x for x in read if x not in made)
        return Block(inputs, ops, outputs, titles=titles, entry=tuple(entry), gives=gives)

    def _finish(
        self,
        entry: Entry,
        before: Memory,
        blocks: list[Block],
        returned: Sequence[Values] | None,
        own: Values = (),
    ) -> None:
        """Adds an op with regions. Its results are `returned`, or else join its blocks' outputs
        with its `own` operands."""
        chains, last = self._chains, blocks[-1]
        written = [x for x, values in chains.memory.items() if values != before.get(x)]
        stored = [chains.memory[x] for x in written]
        if returned is not None:
            last = replace(last, outputs=_union(returned), gives=(*returned, *stored))
        elif not (last.outputs or stored):
            read = {x for op in last.ops for x in op.operands}
            last = replace(
                last, outputs=tuple(x for op in last.ops for x in op.results if x not in read)
            )
        blocks[-1] = replace(last, outputs=_union([last.outputs, *stored]))
        results = chains.define(entry, written)
        if any(block.ops for block in blocks) or any(map(chains.is_shown, entry.operation.results)):
            self._append(entry, own, blocks, results)
        else:
            chains.held.update(dict.fromkeys(entry.operation.results, own))

    def _append(self, entry: Entry, own: Values, blocks: Sequence[Block], results: Values) -> None:
        inside = [op for block in blocks for op in (*block.entry, *block.ops)]
        made = {x for op in inside for x in op.results}
        ends = (values for x in blocks for values in (x.outputs, *(x.gives or ())))
        read = tuple(x for x in _union([*(op.operands for op in inside), *ends]) if x not in made)
        op = self._node(entry, name_of(entry), (), results)
        self._chains.ops.append(replace(op, args=(own, read), regions=tuple(blocks)))


def _inside(terminator: Entry | None) -> list[Entry]:
    """Returns the ops in a terminator such as `scf.forall.in_parallel`, or a reducing one
    itself."""
    if terminator and terminator.children:
        return [terminator] if terminator.operation.operands else terminator.children
    return []


def _defined(block: Any, entries: Iterable[Entry]) -> list[Any]:
    return [*block.arguments, *(x for entry in entries for x in entry.operation.results)]


def _union(groups: Iterable[Iterable[Value]]) -> Values:
    return tuple(dict.fromkeys(value for values in groups for value in values))


def _merged(memories: Sequence[Memory]) -> Memory:
    buffers = dict.fromkeys(buffer for memory in memories for buffer in memory)
    return {x: _union(memory.get(x, ()) for memory in memories) for x in buffers}
