"""Why a kernel ends where it does, read from what becomes of its results at the flow stage."""

from __future__ import annotations

import collections
import functools
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from explorer.analysis.ir.program_ir import ProgramIr, SegmentIr
from explorer.analysis.kernels import cost, kernel_cost
from explorer.analysis.kernels.evaluator import inner_type
from explorer.analysis.kernels.kernel_cost import LOAD, STORE
from explorer.analysis.kernels.launches import Launch
from explorer.analysis.tables import op_names
from explorer.compiler import listing
from explorer.compiler.listing import marks_of, positions_in
from explorer.compiler.loop_nests import is_linalg
from explorer.compiler.signatures import type_of
from explorer.execution.plan import HostSegment
from explorer.graph import Op, Source, Tier, Value

_REASONS = {
    "result": "The result of {this} is returned, and no op after it is left to fuse.",
    "host": "{next} runs on the host, so the result of {this} must be in memory.",
    "check": "It gives a flag, which the host reads to check {this}.",
    "own kernel": "{own} runs in a handwritten kernel, which the compiler cannot fuse with others.",
    "barrier": "A barrier follows {this}. We put it there, to avoid wrong or slow code.",
    "several users": "The result of {this} has several users ({all}). Each would compute it again.",
    "gather": "{next} reads the result of {this} at places that it computes as it runs.",
    "product": "{next} reads each element many times, so {this} would be computed again for each.",
    "two reductions": "{this} and {next} each have a reduction, and a kernel is built round one.",
    "reduction": "{next} needs the whole of a reduction in {this} before it can start.",
    "slice": "{next} reads only a part of the result of {this}.",
    "update": "The result of {this} goes into a part of a larger tensor, such as a padded one.",
    "reshape": "A reshape lies between {this} and {next}, so their loops do not line up.",
}
_PLAIN_REMEDY = "With optimize=False the compiler makes this kernel, and fuses what follows."
_PASSING = {
    "flow.tensor.reshape": "reshape",
    "flow.tensor.bitcast": "reshape",
    "flow.tensor.slice": "slice",
    "flow.tensor.update": "update",
    "flow.tensor.clone": "",
    "util.optimization_barrier": "barrier",
}


class Boundary(str):
    """A sentence. `kind` is its reason in a word or two, and `source` the line that it is about."""

    kind: str
    source: Source
    remedy: str | None

    def __repr__(self) -> str:
        return f"{self}\n{self.source.excerpt()}"


class _Use(NamedTuple):
    user: Any  # a launch, or the op that takes the value out of the segment
    operand: int
    passes: frozenset[str]  # what the value goes through on its way


class _Reason(NamedTuple):
    kind: str
    this: Op  # in the kernel that ends
    next: Op  # after it


class Boundaries:
    """Explains the kernels of one compiled segment."""

    def __init__(self, program: ProgramIr, segment: SegmentIr) -> None:
        self._program, self._segment = program, segment
        flow = segment.compilation.listing(segment.compilation.toolchain.launch_stage)
        self._launches = {x.operation: launch for x, launch in segment.launches_in(flow).items()}
        hosts = (part for part in program.parts if isinstance(part, HostSegment))
        self._on_host = {op.handle for part in hosts for op in part.ops}
        self._calls = {launch: call for call, launch in self._launches.items()}
        self._kernels: Mapping[str, Any] = {x: y.operation for x, y in flow.functions.items()}

    def after(self, launch: Launch) -> Boundary | None:
        if (call := self._calls.get(launch)) is None or launch.kernel not in self._kernels:
            return None
        by_result = [list(_uses(result, frozenset())) for result in call.results]
        if not self._ops(launch) or not any(by_result):
            return None
        # The reason is that of one result: the one with most readers among the kernels.
        inner = ([use for use in uses if use.user in self._launches] for uses in by_result)
        uses = max(inner, key=lambda uses: len({use.user for use in uses}))
        later = list(dict.fromkeys(self._launches[use.user] for use in uses))
        leaving = next(use for uses in by_result for use in uses)
        reason = self._between(launch, later, uses) if later else self._at_end(launch, leaving)
        if reason is None:
            return None
        kind, this, following = reason
        is_ours = self._is_handwritten(launch)
        is_split = following is this and "{next}" in _REASONS[kind]
        readers = (self._edge(launch, x)[1] for x in later)
        users = collections.Counter("the rest of it" if x is this else _named(x) for x in readers)
        sentence = _REASONS[kind].format(
            this="this part" if is_split else _named(this),
            next="the next part" if is_split else _named(following),
            own=_named(self._main_op(launch if is_ours or not later else later[0]) or following),
            all=", ".join(x if n == 1 else f"{x} in {n} kernels" for x, n in users.items()),
        )
        if is_split:
            sentence = f"{_named(this)} takes several kernels. {sentence.capitalize()}"
        is_pointwise = cost.is_pointwise(following)
        is_optional = is_ours and all(x.tier is not Tier.KERNEL for x in self._ops(launch))
        remedy = _PLAIN_REMEDY if is_optional and is_pointwise and len(later) == 1 else None
        found = Boundary(f"{sentence} {remedy or ''}".strip())
        found.kind, found.source, found.remedy = kind, following.source, remedy
        return found

    def _at_end(self, launch: Launch, use: _Use) -> _Reason | None:
        """Returns the reason for a kernel whose results no other kernel reads."""
        ops, results = self._ops(launch), self._calls[launch].results
        is_flag = all(type_of(x).dtype in (torch.bool, torch.int8) for x in results)
        if is_flag and (checked := [op for op in ops if op.handle in self._on_host]):
            return _Reason("check", checked[-1], checked[-1])
        if edge := self._first_edge(ops, self._on_host):
            return _Reason("host", *edge)
        outputs = set(self._program.graph.outputs)
        returned = [op for op in ops if not outputs.isdisjoint(self._aliases(op))]
        if self._program.opened and use.user.name.startswith("hal."):
            returned = ops
        return _Reason("result", returned[-1], returned[-1]) if returned else None

    def _between(
        self, launch: Launch, later: Sequence[Launch], uses: Sequence[_Use]
    ) -> _Reason | None:
        passes, reader = frozenset().union(*(use.passes for use in uses)), later[0]
        this, following = self._edge(launch, reader)
        if self._is_handwritten(launch) or self._is_handwritten(reader):
            return _Reason("own kernel", this, following)
        if "barrier" in passes:
            return _Reason("barrier", this, following)
        if len(later) > 1:
            return _Reason("several users", this, following)
        ours, theirs = self._kernels[launch.kernel], self._kernels.get(reader.kernel)
        loads = [x for use in uses for x in _loads(theirs, use)] if theirs else []
        users = [use.owner.operation for x in loads for use in x.result.uses]
        if gathers := [x for x in users if x.name == "tensor.extract"]:
            op = self._op_behind(reader, gathers[0])
            if op is None or cost.is_view(op):  # the compiler made the gather out of other ops
                op = next((x for x in self._ops(reader) if cost.flops(x) == 0), following)
            return _Reason("gather", this, op)
        if "update" in passes or _writes_a_part(ours) or any(x.name == STORE for x in users):
            return _Reason("update", this, following)
        for user in (x for x in users if _reduces(x) and len(x.operands) > 2):
            op = self._op_behind(reader, user) or following
            if cost.is_product(op) or "pool" in op.name or kernel_cost.is_contraction(user):
                return _Reason("product", this, op)
        if (reductions := [x for x in listing.children(ours) if _reduces(x)]) and theirs:
            reducing = self._op_behind(launch, reductions[-1]) or this
            if others := [x for x in listing.children(theirs) if _reduces(x)]:
                second = self._op_behind(reader, others[0]) or following
                return _Reason("two reductions", reducing, second)
            sizes = [type_of(x.results[0]).numel or 0 for x in users if x.results]
            if loads and max(sizes, default=0) > (type_of(loads[0].result).numel or 2**62):
                later_ops = (op for op in self._ops(reader) if op.handle >= following.handle)
                return _Reason(
                    "reduction", reducing, next(filter(_broadcasts, later_ops), following)
                )
        if "slice" in passes or any(_is_part(x.result, x.operands[0]) for x in loads):
            return _Reason("slice", this, following)
        return _Reason("reshape", this, following) if "reshape" in passes else None

    def _is_handwritten(self, launch: Launch) -> bool:
        kernel = self._kernels.get(launch.kernel)
        return kernel is not None and kernel_cost.is_handwritten(kernel)

    def _ops(self, launch: Launch) -> list[Op]:
        return self._recorded(launch.positions)

    def _recorded(self, positions: Any) -> list[Op]:
        ops = [self._program.graph.all_ops[h] for h in self._segment.handles(positions)]
        return list(cost.without_views(ops))

    def _main_op(self, launch: Launch) -> Op | None:
        ops = self._ops(launch)
        return cost.main_op(ops, any(map(cost.is_product, ops)))

    def _op_behind(self, launch: Launch, operation: Any) -> Op | None:
        """Returns the recorded op that an op in a kernel's IR stands for. A fused reduction
        stands for the op that updates its accumulator, and not for the elementwise ones in it."""
        if operation.name == "linalg.generic":
            accumulator = listing.body_of(operation).arguments[-1]
            updates = (use.owner.operation for use in accumulator.uses)
            operation = next((x for x in updates if positions_in(marks_of(x.location))), operation)
        named = self._segment.in_kernel(launch.kernel, positions_in(marks_of(operation.location)))
        ops = self._recorded(named & launch.positions)
        return cost.main_op(ops, any(map(cost.is_product, ops)))

    def _edge(self, launch: Launch, reader: Launch) -> tuple[Op, Op]:
        """Returns the op whose result goes from one kernel to the other, and the op that reads it.
        They are the same if both kernels compute parts of one op."""
        ours, theirs = self._ops(launch), self._ops(reader)
        if shared := [op for op in ours if op in theirs and self._is_last(op, ours)]:
            return shared[-1], shared[-1]
        edge = self._first_edge(ours, {op.handle for op in theirs if op not in ours})
        return edge or (ours[-1], next((op for op in theirs if op not in ours), ours[-1]))

    def _is_last(self, op: Op, ops: Sequence[Op]) -> bool:
        return self._first_edge([op], {x.handle for x in ops}) is None

    def _first_edge(self, ops: Sequence[Op], readers: Container[int]) -> tuple[Op, Op] | None:
        """Returns the last of `ops` that one of the `readers` reads, perhaps through views."""
        edges = ((op, x) for op in ops[::-1] for y in self._aliases(op) for x in self._users[y])
        return next((edge for edge in edges if edge[1].handle in readers), None)

    def _aliases(self, op: Op) -> list[Value]:
        """Returns an op's results, and what views and ops that need no kernel make of them."""
        values = list(op.results)
        for value in values:
            free = (x for x in self._users[value] if cost.is_view(x) or x.handle not in self._run)
            values += (result for user in free for result in user.results if result not in values)
        return values

    @functools.cached_property
    def _run(self) -> set[int]:
        """The handles of the ops that a kernel or the host computes."""
        launched = (
            part.handles(x.positions) for part in self._program.segments for x in part.launches
        )
        return self._on_host.union(*launched)

    @functools.cached_property
    def _users(self) -> dict[Value, list[Op]]:
        found = collections.defaultdict(list)
        for op in self._program.graph.all_ops:
            for operand in op.operands:
                found[operand].append(op)
        return found


def _named(op: Op) -> str:
    return f"{op_names([op])} at {op.source.place}"


def _broadcasts(op: Op) -> bool:
    return cost.is_pointwise(op) and any(
        x.type.shape and x.type.numel != op.results[0].type.numel for x in op.operands
    )


def _uses(value: Any, passes: frozenset[str]) -> Iterator[_Use]:
    for use in value.uses:
        if (user := use.owner.operation).name in _PASSING:
            for result in user.results:
                yield from _uses(result, passes | {_PASSING[user.name]})
        elif user.name != "tensor.dim":
            yield _Use(user, use.operand_number, passes)


def _loads(kernel: Any, use: _Use) -> list[Any]:
    """Returns the kernel's loads from the binding that a launch's operand becomes."""
    number = use.operand - use.user.attributes["operandSegmentSizes"][0]  # after the workload
    found, queue = [], [listing.body_of(kernel).arguments[number]]
    for binding in queue:
        for user in (x.owner.operation for x in binding.uses):
            found += [user] * (user.name == LOAD)
            queue += user.results if user.name.endswith("tie_shape") else ()
    return found


def _reduces(op: Any) -> bool:
    if op.name == "linalg.generic":
        return "reduction" in str(op.attributes["iterator_types"])
    return is_linalg(op.name) and op.name not in ("linalg.fill", "linalg.transpose", "linalg.copy")


def _writes_a_part(kernel: Any) -> bool:
    return any(_is_part(*x.operands[:2]) for x in listing.children(kernel) if x.name == STORE)


def _is_part(tensor: Any, binding: Any) -> bool:
    return (type_of(tensor).numel or 2**62) < (inner_type(binding).numel or 0)
