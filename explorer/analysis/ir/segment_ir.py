"""One compiled segment, opened up: its IR at each phase, and the kernels that it launches."""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from explorer import forks
from explorer.analysis.kernels import cost, fusion
from explorer.analysis.kernels.cost import Cost
from explorer.compiler import listing
from explorer.compiler.iree.dumps import SPIRV
from explorer.compiler.listing import Entry, Listing, Mark, marks_of, positions_in
from explorer.compiler.phases import Compilation
from explorer.compiler.signatures import type_of
from explorer.compiler.upstream.client import ask
from explorer.execution.plan import HostSegment
from explorer.graph import Frame, Graph, Value
from explorer.lowering.printer import ENTRY_POINT

Size3 = tuple[int, ...]
_LAUNCH = "flow.dispatch"
_GENERALIZE = "linalg-generalize-named-ops"


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: str
    marks: frozenset[Mark]
    positions: frozenset[int]  # of the lowered ops in it
    cost: Cost
    steps: tuple[set[int], ...] = ()  # as in `fusion.Region`


@dataclass(frozen=True, eq=False)
class Build:
    """All the parts of a program, in order, and the recorded graph that handles index."""

    graph: Graph
    parts: Sequence[Unit | HostSegment]
    names: Mapping[Value, str] = field(default_factory=dict)  # of the values that parts take
    weights: frozenset[Value] = frozenset()
    outputs: tuple[Value, ...] = ()
    argument_names: Mapping[int, str] = field(default_factory=dict)  # in MLIR that was opened
    callers: tuple[Frame, ...] = ()  # the line that asked for the trace

    @property
    def units(self) -> list[Unit]:
        return [part for part in self.parts if isinstance(part, Unit)]

    def prefix_of(self, unit: Unit) -> str:
        """Each segment numbers its kernels from 0."""
        return f"segment{self.units.index(unit)}/" if len(self.units) > 1 else ""


class Unit:
    """It knows ops only by handle, so it outlives renames and serves every graph of its plan."""

    def __init__(self, compilation: Compilation, graph: Graph, function: str = ENTRY_POINT) -> None:
        self.compilation, self.graph, self.function = compilation, graph, function
        self._listings: dict[str, Listing] = {}
        self._launches: list[Launch] | None = None
        self._lock = forks.released_in_child(threading.Lock())

    def listing(self, phase: str) -> Listing:
        if phase not in self._listings:
            if phase == "spirv":
                text = "\n".join(self.compilation.machine_code(SPIRV))
            else:
                text = self.compilation.text(phase)
            is_upstream = self.compilation.is_upstream and phase != "start"
            self._listings.setdefault(phase, Listing(text, is_upstream))  # threads agree on one
        return self._listings[phase]

    def adopt(self, phase: str, text: Listing) -> None:
        self._listings[phase] = text

    def handles(self, positions: Collection[int]) -> tuple[int, ...]:
        ops = self.graph.ops
        return tuple(
            sorted({ops[position].handle for position in positions if position < len(ops)})
        )

    @functools.cached_property
    def duplicates(self) -> list[set[int]]:
        return fusion.duplicates(self.graph)

    @functools.cached_property
    def parameter_marks(self) -> dict[Mark, Value]:
        """An op that only takes in an argument has the argument's place as its location."""
        function = self.listing("start").function(self.function) if self.graph.inputs else None
        arguments = listing.body_of(function.operation).arguments if function else ()
        pairs = zip(arguments, self.graph.inputs, strict=False)
        return {mark: value for argument, value in pairs for mark in marks_of(argument.location)}

    @property
    def launches(self) -> list[Launch]:
        with self._lock:
            if self._launches is None:
                found = self._loop_nests() if self.compilation.is_upstream else self._dispatches()
                self._launches = list(found)
            return self._launches

    def launches_in(self, text: Listing) -> dict[Entry, Launch]:
        """The ops of a stage that launch a kernel."""
        calls = list(self._calls(text))
        if not calls:
            return {}
        offered = [(launch.marks, launch.kernel) for launch in self.launches]
        found = fusion.pair([(entry.marks, kernel) for entry, kernel in calls], offered)
        pairs = zip(calls, found, strict=True)
        return {entry: self.launches[index] for (entry, _), index in pairs if index is not None}

    def in_kernel(self, kernel: str, named: Collection[int]) -> set[int]:
        """The ops behind a piece of a kernel's code whose location names these positions.

        Code that several launches share has the first one's locations. A piece that names none
        of the kernel's own ops serves them all.
        """
        owned, twins = self._kernels.get(kernel, (set(named), {}))
        stood_for = set(named).union(*(twins.get(position, ()) for position in named))
        known = (position for position in stood_for if position < len(self.duplicates))
        return owned & set().union(*(self.duplicates[position] for position in known)) or owned

    @functools.cached_property
    def geometries(self) -> dict[str, tuple[Size3 | None, Size3 | None]]:
        """For each kernel, how many workgroups there are and how large each is."""
        if self.compilation.is_upstream:
            return {}
        module = listing.parse(self.compilation.text("executable-targets"))
        variants = [
            x for top in _named(module.operation, "hal.executable") for x in listing.children(top)
        ]
        exports = [x for variant in variants for x in _named(variant, "hal.executable.export")]
        return {listing.symbol_of(export): _geometry(export) for export in exports}

    @functools.cached_property
    def peak_bytes(self) -> int | None:
        """The most that is allocated at once for values that are not results."""
        held: dict[Any, int | None] = {}
        peaks = []
        phase = "bufferized" if self.compilation.is_upstream else "stream"
        for entry in self.listing(phase).entries:
            operation = entry.operation
            if entry.name == "stream.resource.alloca" and "transient" in str(
                operation.results[0].type
            ):
                held[operation.results[0]] = _constant(operation.operands[0])
            elif entry.name == "memref.alloc" and _is_freed(operation.result):
                held[operation.result] = type_of(operation.result).bytes
            elif entry.name in ("stream.resource.dealloca", "memref.dealloc"):
                peaks.append(cost.total(held.values()))
                held.pop(operation.operands[0], None)
        return cost.most(peaks)

    @functools.cached_property
    def _kernels(self) -> dict[str, tuple[set[int], dict[int, set[int]]]]:
        found: dict[str, tuple[set[int], dict[int, set[int]]]] = {}
        first: dict[str, Launch] = {}
        for launch in self.launches:
            owned, twins = found.setdefault(launch.kernel, (set(), collections.defaultdict(set)))
            owned |= launch.positions
            original = first.setdefault(launch.kernel, launch)
            for theirs, ours in zip(original.steps, launch.steps, strict=False):
                for position in theirs:
                    twins[position] |= ours
        return found

    def _calls(self, text: Listing) -> Iterator[tuple[Entry, str]]:
        """Each launch, with as much of its kernel's name as the stage tells."""
        for entry in text.entries:
            line = text.lines[entry.line - 1]
            if entry.name in (_LAUNCH, "stream.cmd.dispatch"):
                yield entry, entry.operation.attributes["entry_points"][0].value[-1]
            elif (
                entry.name.endswith(".dispatch")
                or (entry.name.startswith("vm.call") and ".dispatch(" in line)
                or (self.compilation.is_upstream and _is_loop_nest(entry) and "memref<" in line)
            ):
                yield entry, ""

    def _dispatches(self) -> Iterator[Launch]:
        module = listing.parse(self.compilation.text("dispatch-creation"))
        outside = list(_outside_dispatches(module.operation))
        regions = [fusion.Region.of(x) for x in outside if x.name == "flow.dispatch.workgroups"]
        # Copies, and launches of kernels that came ready made.
        others = (x for x in outside if x.name.startswith("flow.tensor.") or x.name == _LAUNCH)
        elsewhere = {position for x in others for position in positions_in(marks_of(x.location))}
        members = fusion.members(self.graph, regions, elsewhere)
        # The flow stage has the regions' order, and the stream stage has the true one.
        flow, stream = (list(self._calls(self.listing(phase))) for phase in ("flow", "stream"))
        region_of = fusion.pair(_keys(flow), [(region.marks, "") for region in regions])
        functions = (x for x in self.listing("stream").entries if x.name == "func.func")
        costs = {function.symbol: cost.of_kernel(function.operation) for function in functions}
        origins = fusion.pair(_keys(stream), _keys(flow))
        for (entry, kernel), origin in zip(stream, origins, strict=True):
            region = None if origin is None else region_of[origin]
            fused, steps = ((), ()) if region is None else (members[region], regions[region].steps)
            positions = frozenset(fused or positions_in(entry.marks))
            work = costs.get(kernel, Cost(None, None, None))
            yield Launch(kernel, entry.marks, positions, work, steps)

    def _loop_nests(self) -> Iterator[Launch]:
        """mlir-jit has one function, in which each linalg op becomes a nest of loops."""
        text = self.listing("bufferized")
        # Only a generic op states its loops.
        (spelled_out,) = ask("run_passes", text.located_text, [_GENERALIZE])
        general = Listing(spelled_out, upstream=True)
        generics = filter(_is_loop_nest, general.entries)
        for index, nest in enumerate(filter(_is_loop_nest, text.entries)):
            positions = positions_in([mark for entry in nest.walk() for mark in entry.marks])
            name = f"loops_{index}_{nest.name.removeprefix('linalg.')}"
            work = cost.of_loop_nest(next(generics).operation)
            yield Launch(name, nest.marks, frozenset(positions), work)


def _keys(calls: Sequence[tuple[Entry, str]]) -> list[tuple[frozenset[Mark], str]]:
    return [(entry.marks, kernel) for entry, kernel in calls]


def _is_loop_nest(entry: Entry) -> bool:
    return entry.name.startswith("linalg.") and entry.name not in ("linalg.yield", "linalg.index")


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
