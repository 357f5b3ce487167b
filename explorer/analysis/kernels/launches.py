"""The kernel launches of one compile, read from its IR."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from explorer.analysis.kernels import cost, fusion
from explorer.analysis.kernels.cost import Cost
from explorer.compiler import listing, loop_nests
from explorer.compiler.compilation import Compilation
from explorer.compiler.listing import Entry, Listing, Mark, marks_of, positions_in
from explorer.compiler.mlir_tools import MlirModule
from explorer.compiler.signatures import type_of
from explorer.compiler.toolchain import START
from explorer.graph import Graph

Size3 = tuple[int, ...]
_LAUNCH = "flow.dispatch"


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: str
    marks: frozenset[Mark]
    positions: frozenset[int]  # of the lowered ops in it
    cost: Cost
    steps: tuple[set[int], ...] = ()  # as in `fusion.Region`


def launches(compilation: Compilation, graph: Graph) -> list[Launch]:
    """Where no kernel is compiled apart, each nest of loops counts as one."""
    if compilation.toolchain.codegen:
        return list(_dispatches(compilation, graph))
    return list(_loop_nests(compilation))


def calls_in(text: Listing) -> list[tuple[Entry, str]]:
    """Each launch, with as much of its kernel's name as the stage tells."""
    found = []
    is_on_buffers = "memref<" in text.module.text and ".executable " not in text.module.text
    nests = set(loop_nests.outermost(text.root)) if is_on_buffers else ()
    for entry in text.entries:
        line = text.lines[entry.line - 1]
        if entry.name in (_LAUNCH, "stream.cmd.dispatch"):
            found.append((entry, entry.operation.attributes["entry_points"][0].value[-1]))
        elif (
            entry.name.endswith(".dispatch")
            or (entry.name.startswith("vm.call") and ".dispatch(" in line)
            or entry in nests
        ):
            found.append((entry, ""))
    return found


def keys(calls: Sequence[tuple[Entry, str]]) -> list[tuple[frozenset[Mark], str]]:
    return [(entry.marks, kernel) for entry, kernel in calls]


def geometries(compilation: Compilation) -> dict[str, tuple[Size3 | None, Size3 | None]]:
    """For each kernel, how many workgroups there are and how large each is."""
    if not compilation.toolchain.codegen:
        return {}
    module = compilation.module(compilation.toolchain.codegen[1]).parse()
    variants = [x for y in _named(module.operation, "hal.executable") for x in listing.children(y)]
    exports = [x for variant in variants for x in _named(variant, "hal.executable.export")]
    return {listing.symbol_of(export): _geometry(export) for export in exports}


def peak_bytes(compilation: Compilation) -> int | None:
    """The most that is allocated at once for values that are not results."""
    held: dict[Any, int | None] = {}
    peaks = []
    for entry in compilation.listing(compilation.toolchain.buffer_phase).entries:
        op = entry.operation
        if entry.name == "stream.resource.alloca" and "transient" in str(op.results[0].type):
            held[op.results[0]] = _constant(op.operands[0])
        elif entry.name == "memref.alloc" and _is_freed(op.result):
            held[op.result] = type_of(op.result).bytes
        elif entry.name in ("stream.resource.dealloca", "memref.dealloc"):
            peaks.append(cost.total(held.values()))
            held.pop(op.operands[0], None)
    return cost.most(peaks)


def _dispatches(compilation: Compilation, graph: Graph) -> Iterator[Launch]:
    module = compilation.module("dispatch-creation").parse()
    outside = list(_outside_dispatches(module.operation))
    regions = [fusion.Region.of(x) for x in outside if x.name == "flow.dispatch.workgroups"]
    # Copies, and launches of kernels that came ready made.
    others = (x for x in outside if x.name.startswith("flow.tensor.") or x.name == _LAUNCH)
    elsewhere = {position for x in others for position in positions_in(marks_of(x.location))}
    members = fusion.members(graph, regions, elsewhere)
    # The flow stage has the regions' order, and the stream stage has the true one.
    flow, stream = (calls_in(compilation.listing(phase)) for phase in ("flow", "stream"))
    region_of = fusion.pair(keys(flow), [(region.marks, "") for region in regions])
    functions = (x for x in compilation.listing("stream").entries if x.name == "func.func")
    costs = {function.symbol: cost.of_kernel(function.operation) for function in functions}
    turns = _turns_on_host(compilation)
    for (entry, kernel), origin in zip(stream, fusion.pair(keys(stream), keys(flow)), strict=True):
        region = None if origin is None else region_of[origin]
        fused, steps = ((), ()) if region is None else (members[region], regions[region].steps)
        positions = frozenset(fused or positions_in(entry.marks))
        each, own = costs.get(kernel, Cost(None, None, None)), (turns.get(x, 1) for x in positions)
        yield Launch(kernel, entry.marks, positions, each.times(cost.most([1, *own])), steps)


def _turns_on_host(compilation: Compilation) -> dict[int, int | None]:
    """Of the ops that a loop launches, by position. At the stream stage a loop is branches."""
    if "cf.br" not in compilation.module("stream").text:
        return {}
    start = compilation.listing(START)
    inner = (x for x in start.entries if loop_nests.is_linalg(x.name) and x.name != "linalg.fill")
    return {n: cost.turns_around(x.operation) for x in inner for n in positions_in(x.marks)}


def _loop_nests(compilation: Compilation) -> Iterator[Launch]:
    toolchain = compilation.toolchain
    text = compilation.listing(toolchain.buffer_phase)
    # Where a schedule's tiles are ragged or are vectors, the ops before it tell the work.
    unscheduled = (
        _general(compilation.module(toolchain.linalg_phase)) if compilation.steps() else None
    )
    nests = zip(*(loop_nests.outermost(x.root) for x in (text, _general(text.module))), strict=True)
    for index, (nest, general) in enumerate(nests):
        positions = positions_in([mark for entry in nest.walk() for mark in entry.marks])
        work = cost.of_loop_nest(general.operation)
        if unscheduled and work.flops is None:
            marks = {mark for x in nest.walk() if x.name != "linalg.fill" for mark in x.marks}
            own = (x for x in loop_nests.outermost(unscheduled.root) if x.marks & marks)
            parts = [cost.of_loop_nest(x.operation) for x in own]
            counts = (cost.total(x.flops for x in parts), cost.total(x.matmul_flops for x in parts))
            work = Cost(*counts, work.bytes)
        name = f"loops_{index}_{nest.name.partition('.')[2]}"
        yield Launch(name, nest.marks, frozenset(positions), work)


def _general(module: MlirModule) -> Listing:
    return Listing(loop_nests.generalized(module))


def _outside_dispatches(operation: Any) -> Iterator[Any]:
    for child in listing.children(operation):
        yield child
        if child.name != "flow.dispatch.workgroups":
            yield from _outside_dispatches(child)


def _named(parent: Any, name: str) -> list[Any]:
    return [child for child in listing.children(parent) if child.name == name]


def _is_freed(buffer: Any) -> bool:
    return any(use.owner.operation.name == "memref.dealloc" for use in buffer.uses)


def _constant(value: Any) -> int | None:
    owner = getattr(value.owner, "operation", None)
    return owner.attributes["value"].value if owner and owner.name == "arith.constant" else None


def _geometry(export: Any) -> tuple[Size3 | None, Size3 | None]:
    counts = [_constant(x) for last in listing.children(export)[-1:] for x in last.operands]
    known = tuple(count for count in counts if count is not None)
    has_size = "workgroup_size" in export.attributes
    size = tuple(x.value for x in export.attributes["workgroup_size"]) if has_size else None
    return (known if counts and len(known) == len(counts) else None), size
