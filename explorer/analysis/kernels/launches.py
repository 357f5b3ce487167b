"""The kernel launches of one compile, read from its IR."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from explorer.analysis.kernels import cost, fusion, kernel_cost
from explorer.analysis.kernels.cost import Work
from explorer.analysis.kernels.evaluator import Evaluator, multiply, operand_groups
from explorer.compiler import listing, loop_nests
from explorer.compiler.compilation import Compilation
from explorer.compiler.listing import Entry, Listing, Mark, marks_of, positions_in
from explorer.compiler.mlir_tools import MlirModule
from explorer.compiler.signatures import type_of
from explorer.graph import Graph

Size3 = tuple[int, ...]
_LAUNCH = "flow.dispatch"


class Call:
    """Evaluates a module's host code for one call. Without arguments, dynamic sizes are unknown."""

    def __init__(
        self, compilation: Compilation, function: str = "", arguments: Sequence[Any] = ()
    ) -> None:
        """Each argument is a tensor's shape or an integer."""
        self.compilation, self._function, self._arguments = compilation, function, arguments
        self._evaluators: dict[Listing, Evaluator] = {}

    def values_in(self, text: Listing) -> Evaluator:
        if text not in self._evaluators:
            entry = text.function(self._function) if self._arguments else None
            self._evaluators[text] = Evaluator(entry and entry.operation, self._arguments)
        return self._evaluators[text]


class Counts(NamedTuple):
    """What one place in the host code launches during a call."""

    each: Work  # of one launch
    runs: int | None = 1  # more in a loop
    workload: tuple[int | None, ...] = ()  # from which the number of workgroups is computed


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: str
    marks: frozenset[Mark]
    positions: frozenset[int]  # of the lowered ops in it
    counts: Callable[[Call], Counts]
    steps: tuple[set[int], ...] = ()  # as in `fusion.Region`


class Allocations(NamedTuple):
    """The bytes that a module allocates during a call."""

    temporaries: int | None  # the most at once
    results: int | None


def launches(compilation: Compilation, graph: Graph) -> list[Launch]:
    """Returns the kernel launches: dispatches, or outermost loop nests if none are outlined."""
    if compilation.toolchain.outlines_kernels:
        return list(_dispatches(compilation, graph))
    return list(_loop_nests(compilation))


def calls_in(text: Listing) -> list[tuple[Entry, str]]:
    """Returns each launch, with as much of its kernel's name as the stage tells."""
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


class Geometries:
    """The workgroup count and workgroup size of each kernel in a compile."""

    def __init__(self, compilation: Compilation) -> None:
        toolchain = compilation.toolchain
        phase = toolchain.outlines_kernels and toolchain.codegen_phase
        # The module must be kept for as long as its ops are used.
        self._module = compilation.module(phase).parse() if phase else None
        executables = _named(self._module.operation, "hal.executable") if self._module else []
        variants = (x for executable in executables for x in listing.children(executable))
        exports = (x for variant in variants for x in _named(variant, "hal.executable.export"))
        self._exports = {listing.symbol_of(export): export for export in exports}

    def of(self, kernel: str, workload: Sequence[int | None]) -> tuple[Size3 | None, Size3 | None]:
        if (export := self._exports.get(kernel)) is None:
            return None, None
        counts = _workgroups(export, (None, *workload))  # the device comes first
        has_size = "workgroup_size" in export.attributes
        size = tuple(x.value for x in export.attributes["workgroup_size"]) if has_size else None
        return (None if None in counts else counts), size


def allocations(call: Call) -> Allocations:
    text = call.compilation.listing(call.compilation.toolchain.buffer_phase)
    values, peaks, results = call.values_in(text), [], []
    held: dict[Any, int | None] = {}
    for entry in text.entries:
        op = entry.operation
        if entry.name in ("stream.resource.alloca", "stream.resource.alloc"):
            size, is_temporary = (
                values.integer(op.operands[0]),
                "transient" in str(op.results[0].type),
            )
        elif entry.name == "memref.alloc":
            dtype, is_temporary = type_of(op.result).dtype, _is_freed(op.result)
            size = multiply(values.numel(op.result), dtype and dtype.itemsize)
        else:
            if entry.name in ("stream.resource.dealloca", "memref.dealloc"):
                held.pop(op.operands[0], None)
            continue
        size = size if type(size) is int else None
        if is_temporary:
            held[op.results[0]] = size
            peaks.append(cost.total(held.values()))
        else:
            results.append(size)
    return Allocations(cost.most(peaks), cost.total(results))


def _dispatches(compilation: Compilation, graph: Graph) -> Iterator[Launch]:
    module = compilation.module("dispatch-creation").parse()
    outside = list(_outside_dispatches(module.operation))
    regions = [fusion.Region.of(x) for x in outside if x.name == "flow.dispatch.workgroups"]
    copies = [x for x in outside if x.name.startswith("flow.tensor.")]
    launched = [x for x in outside if x.name == _LAUNCH]  # kernels that came ready made
    members = fusion.members(graph, regions, _positions(copies), _positions(launched))
    # The flow stage has the regions' order, and the stream stage has the true one.
    flow, stream = (calls_in(compilation.listing(phase)) for phase in ("flow", "stream"))
    ready_made = {x.attributes["entry_points"][0].value[-1] for x in launched}
    formed = [n for n, (_, kernel) in enumerate(flow) if kernel not in ready_made]
    paired = fusion.pair(keys([flow[n] for n in formed]), [(x.marks, "") for x in regions])
    region_of = dict(zip(formed, paired, strict=True))
    counter = _Counter(compilation)
    for (entry, kernel), origin in zip(stream, fusion.pair(keys(stream), keys(flow)), strict=True):
        region = None if origin is None else region_of.get(origin)
        fused, steps = ((), ()) if region is None else (members[region], regions[region].steps)
        positions = frozenset(fused or positions_in(entry.marks))
        in_flow = None if origin is None else flow[origin][0].operation
        counts = functools.partial(counter.counts, kernel, entry.operation, in_flow)
        yield Launch(kernel, entry.marks, positions, counts, steps)


def _positions(operations: Sequence[Any]) -> set[int]:
    return {position for x in operations for position in positions_in(marks_of(x.location))}


class _Counter:
    """Counts the work of the launches in a module that IREE compiled."""

    def __init__(self, compilation: Compilation) -> None:
        self._flow, self._stream = map(compilation.listing, ("flow", "stream"))
        self._functions, self._exports = (
            {x.symbol: x.operation for x in self._stream.entries if x.name == name}
            for name in ("func.func", "stream.executable.export")
        )
        self._work = functools.lru_cache(maxsize=4096)(self._count)

    def counts(self, kernel: str, launch: Any, in_flow: Any, call: Call) -> Counts:
        """Host loops are read at the flow stage, since the stream stage has only branches."""
        values = call.values_in(self._stream)
        workload, arguments = (tuple(map(values.integer, x)) for x in operand_groups(launch)[:2])
        runs = 1 if in_flow is None else kernel_cost.runs_of(call.values_in(self._flow), in_flow)
        each = self._work(kernel, (), ())  # most kernels do the same whatever they are given
        if None in each:
            each = self._work(kernel, arguments, workload)
        return Counts(each, runs, workload)

    def _count(self, kernel: str, arguments: tuple[Any, ...], workload: tuple[Any, ...]) -> Work:
        if kernel not in self._functions:
            return Work(None, None, None)
        workgroups = _workgroups(self._exports[kernel], workload)
        return kernel_cost.of_kernel(self._functions[kernel], arguments, workgroups)


def _workgroups(export: Any, arguments: Sequence[int | None]) -> tuple[Any, ...]:
    if not (body := listing.children(export)):
        return (None,) * 3
    return tuple(map(Evaluator(export, arguments).integer, body[-1].operands))


def _loop_nests(compilation: Compilation) -> Iterator[Launch]:
    toolchain = compilation.toolchain
    text = compilation.listing(toolchain.buffer_phase)
    general = _general(text.module)
    # A schedule may pad or mask its tiles, so the ops before it tell the useful work.
    unscheduled = (
        _general(compilation.module(toolchain.linalg_phase)) if compilation.steps() else None
    )

    nests = list(zip(*(loop_nests.outermost(x.root) for x in (text, general)), strict=True))
    marks = {
        id(nest): {y for x in nest.walk() if x.name != "linalg.fill" for y in x.marks}
        for nest, _ in nests
    }

    def share(nest: Entry, flops: int | None, values: Any) -> int | None:
        """Divides an op's FLOPs among the nests that peeling made of it, by their own counts."""
        parts = [(x, same) for x, same in nests if marks[id(x)] & marks[id(nest)]]
        if flops is None or len(parts) < 2:
            return flops
        counted = (kernel_cost.of_loop_nest(values, same.operation).flops for _, same in parts)
        ends = list(itertools.accumulate((x or 1 for x in counted), initial=0))
        n = [id(x) for x, _ in parts].index(id(nest))
        return flops * ends[n + 1] // ends[-1] - flops * ends[n] // ends[-1]

    def counts(nest: Entry, same: Entry, call: Call) -> Counts:
        values = call.values_in(general)
        work = kernel_cost.of_loop_nest(values, same.operation)
        if unscheduled and (work.flops is None or any("vector." in x.name for x in nest.walk())):
            own = (x for x in loop_nests.outermost(unscheduled.root) if x.marks & marks[id(nest)])
            before = [
                kernel_cost.of_loop_nest(call.values_in(unscheduled), x.operation) for x in own
            ]
            flops = cost.total(x.flops for x in before), cost.total(x.matmul_flops for x in before)
            work = Work(share(nest, flops[0], values), share(nest, flops[1], values), work.bytes)
        return Counts(work, kernel_cost.runs_of(values, same.operation))

    for index, (nest, same) in enumerate(nests):
        positions = positions_in([mark for entry in nest.walk() for mark in entry.marks])
        name = f"loops_{index}_{nest.name.partition('.')[2]}"
        yield Launch(name, nest.marks, frozenset(positions), functools.partial(counts, nest, same))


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
