"""Why a kernel ends where it does, read from what becomes of its results at the flow stage."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from explorer.analysis.ir.program_ir import ProgramIr, SegmentIr
from explorer.analysis.kernels import cost
from explorer.analysis.kernels.launches import Launch
from explorer.analysis.tables import op_names
from explorer.compiler import listing
from explorer.compiler.loop_nests import is_linalg
from explorer.compiler.signatures import type_of
from explorer.execution.plan import HostSegment
from explorer.graph import Op, Source
from explorer.lowering.syntax import MlirType

_REASONS = {
    "result": "The result of {this} is returned, and no op after it is left to fuse.",
    "host": "{next} runs on the host, so the result of {this} must be in memory.",
    "check": "It gives a flag, which the host reads to check {this}.",
    "own kernel": "{own} runs in one of our own kernels, which the compiler cannot look into.",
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
_LOAD, _STORE = "iree_tensor_ext.dispatch.tensor.load", "iree_tensor_ext.dispatch.tensor.store"


class Boundary(str):
    """A sentence. `kind` is its reason in a word or two, and `source` the line that it is about."""

    kind: str
    source: Source
    remedy: str | None

    def __repr__(self) -> str:
        return f"{self}\n{self.source.excerpt()}"


class _Use(NamedTuple):
    user: Any  # a launch, or what takes the value out of the segment
    operand: int
    passes: frozenset[str]  # what it goes through on its way


class Boundaries:
    """Of one compiled segment."""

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
        uses = [use for result in call.results for use in _uses(result, frozenset())]
        inner = [use for use in uses if use.user in self._launches]
        later = [self._launches[use.user] for use in inner]
        ops, theirs = self._ops(launch), [self._ops(x) for x in later]
        if not ops or not uses:
            return None
        on_host = self._host_reader(ops)
        kind = self._kind(launch, inner) if inner else "host" if on_host else "result"
        is_flag = all(type_of(x).dtype in (torch.bool, torch.int8) for x in call.results)
        if not inner and is_flag and not self._on_host.isdisjoint(op.handle for op in ops):
            kind = "check"
        if kind is None or (kind == "result" and not uses[0].user.name.startswith("hal.")):
            return None
        last, readers = (
            ops[-1],
            [self._reader(x, y, ops) for x, y in zip(later, theirs, strict=True)],
        )
        following = readers[0] if readers else on_host or last
        is_ours = self._is_own(launch)
        sentence = _REASONS[kind].format(
            this=_named(last),
            next="the rest of it" if following is last else _named(following),
            own=_named(last if is_ours else following),
            all=", ".join(dict.fromkeys(map(_named, readers))),
        )
        is_pointwise = torch.Tag.pointwise in getattr(following.target, "tags", ())
        remedy = _PLAIN_REMEDY if is_ours and is_pointwise and len(later) == 1 else None
        sentence = sentence.replace("the rest", "The rest", sentence.startswith("the rest"))
        found = Boundary(f"{sentence} {remedy or ''}".strip())
        found.kind, found.source, found.remedy = kind, following.source, remedy
        return found

    def _kind(self, launch: Launch, uses: Sequence[_Use]) -> str | None:
        later = list(dict.fromkeys(self._launches[use.user] for use in uses))
        passes = frozenset().union(*(use.passes for use in uses))
        if self._is_own(launch) or self._is_own(later[0]):
            return "own kernel"
        if "barrier" in passes:
            return "barrier"
        if len(later) > 1:
            return "several users"
        ours, theirs = self._kernels[launch.kernel], self._kernels.get(later[0].kernel)
        loads = [x for use in uses for x in _loads(theirs, use)] if theirs else []
        readers = [use.owner.operation for x in loads for use in x.result.uses]
        if any(x.name == "tensor.extract" for x in readers):
            return "gather"
        if "update" in passes or _writes_a_part(ours) or any(x.name == _STORE for x in readers):
            return "update"
        if any(_reduces(x) and len(x.operands) > 2 for x in readers) and (
            later[0].cost.matmul_flops or "pool" in op_names(self._ops(later[0]), 99)
        ):
            return "product"
        if any(map(_reduces, listing.children(ours))) and theirs:
            sizes = [type_of(x.results[0]).numel or 0 for x in readers if x.results]
            if any(map(_reduces, listing.children(theirs))):
                return "two reductions"
            if loads and max(sizes, default=0) > (type_of(loads[0].result).numel or 2**62):
                return "reduction"
        if "slice" in passes or any(_is_part(x.result, x.operands[0]) for x in loads):
            return "slice"
        return "reshape" if "reshape" in passes else None

    def _is_own(self, launch: Launch) -> bool:
        kernel = self._kernels.get(launch.kernel)
        return kernel is not None and cost.is_own_kernel(kernel)

    def _ops(self, launch: Launch) -> list[Op]:
        ops = [self._program.graph.all_ops[h] for h in self._segment.handles(launch.positions)]
        return [op for op in ops if not cost.is_view(op)] or ops

    def _reader(self, launch: Launch, theirs: Sequence[Op], ours: Sequence[Op]) -> Op:
        """A product's own kernel stands for the product; any other for the first op that is new."""
        main = cost.main_op(theirs, True) if launch.cost.matmul_flops else None
        return main or next((op for op in theirs if op not in ours), ours[-1])

    def _host_reader(self, ours: Sequence[Op]) -> Op | None:
        graph, made = self._program.graph, {x for op in ours for x in op.results}
        for op in graph.ops:
            if not made.isdisjoint(op.operands):
                if op.handle in self._on_host:
                    return op
                made.update(op.results if cost.is_view(op) else ())
        return None


def _named(op: Op) -> str:
    return f"{op_names([op])} at {op.source.place}"


def _uses(value: Any, passes: frozenset[str]) -> Iterator[_Use]:
    for use in value.uses:
        if (user := use.owner.operation).name in _PASSING:
            for result in user.results:
                yield from _uses(result, passes | {_PASSING[user.name]})
        elif user.name != "tensor.dim":
            yield _Use(user, use.operand_number, passes)


def _loads(kernel: Any, use: _Use) -> list[Any]:
    """Of the binding that a launch's operand becomes. Its workload comes before the arguments."""
    number = use.operand - use.user.attributes["operandSegmentSizes"][0]
    found, queue = [], [listing.body_of(kernel).arguments[number]]
    for binding in queue:
        for user in (x.owner.operation for x in binding.uses):
            found += [user] * (user.name == _LOAD)
            queue += user.results if user.name.endswith("tie_shape") else ()
    return found


def _reduces(op: Any) -> bool:
    if op.name == "linalg.generic":
        return "reduction" in str(op.attributes["iterator_types"])
    return is_linalg(op.name) and op.name not in ("linalg.fill", "linalg.transpose", "linalg.copy")


def _writes_a_part(kernel: Any) -> bool:
    return any(_is_part(*x.operands[:2]) for x in listing.children(kernel) if x.name == _STORE)


def _is_part(tensor: Any, binding: Any) -> bool:
    whole = MlirType.parse(str(binding.type).partition(":")[2].removesuffix(">"))
    return (type_of(tensor).numel or 0) < (whole.numel or 0)
