"""A program's compiled segments, opened up: which recorded ops are behind each piece of IR."""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from explorer import forks
from explorer.analysis.kernels import fusion, launches
from explorer.analysis.kernels.launches import Call, Launch
from explorer.compiler import listing
from explorer.compiler.compilation import Compilation
from explorer.compiler.listing import Entry, Listing, Mark, marks_of
from explorer.compiler.toolchain import START
from explorer.errors import MlirError
from explorer.execution.plan import HostSegment
from explorer.graph import Frame, Graph, Sizes, Value
from explorer.graph.model import kernel_stacks
from explorer.graph.sizes import Resizer
from explorer.lowering.passes.pipeline import PassResult
from explorer.lowering.printer import ENTRY_POINT
from explorer.recording.tracing.trace import ModelFile
from explorer.target import Target


@dataclass(frozen=True)
class OpenedFile:
    """What is known of MLIR that was opened, besides its IR."""

    file: str
    text: str = ""  # whose lines are the ops' own: as it was written, or else as it is printed
    errors: tuple[MlirError, ...] = ()  # of the parts that did not open
    # Of each op's blocks, by its handle, as they were written.
    argument_names: Mapping[int, Sequence[str]] = field(default_factory=dict)
    # Only a saved program has these, if its MLIR is an ONNX file as IREE imports it.
    output_names: tuple[str, ...] = ()
    weights: tuple[torch.Tensor, ...] = ()  # the last arguments of the function
    onnx_model: bytes = b""  # that takes the weights as inputs


@dataclass(frozen=True, eq=False)
class ProgramIr:
    """All the parts of a program, in order, and the recorded graph that handles index."""

    graph: Graph
    target: Target
    parts: Sequence[SegmentIr | HostSegment]
    names: Mapping[Value, str] = field(default_factory=dict)  # of the values that parts take
    weights: frozenset[Value] = frozenset()
    outputs: tuple[Value, ...] = ()
    rewrites: Sequence[PassResult] = ()  # of the recorded graph
    opened: OpenedFile | None = None
    callers: tuple[Frame, ...] = ()  # the line that asked for the trace
    made_from: Mapping[Value, tuple[str, ...]] = field(default_factory=dict)  # weights, at load
    folded: Sequence[int] = ()  # the handles of ops that run only at load
    misses: Mapping[str, str] = field(default_factory=dict)  # why a user's pass did nothing
    file: ModelFile | None = None  # that the graph was recorded from

    def parameters_behind(self, value: Value) -> tuple[str, ...]:
        return self.made_from.get(value, (self.names[value],) if value in self.names else ())

    @property
    def segments(self) -> list[SegmentIr]:
        return [part for part in self.parts if isinstance(part, SegmentIr)]

    def prefix_of(self, segment: SegmentIr) -> str:
        """Returns the prefix that tells segments' kernels apart, since each numbers its own from
        0."""
        return f"segment{self.segments.index(segment)}/" if len(self.segments) > 1 else ""


@dataclass(eq=False)
class SegmentIr:
    """One compiled segment's IR. It knows ops only by handle, so it outlives renames."""

    compilation: Compilation
    graph: Graph
    rewrites: Sequence[PassResult] = ()  # that led to the graph
    function: str = ENTRY_POINT

    def __post_init__(self) -> None:
        self._launches: list[Launch] | None = None
        self._lock = forks.released_in_child(threading.Lock())

    def handles(self, positions: Collection[int]) -> tuple[int, ...]:
        """Returns the handles behind these lowered ops, leaving out an opened function's own."""
        known = (self.graph.all_ops[n] for n in positions if n < len(self.graph.all_ops))
        return tuple(
            sorted({h for op in known if not op.name.endswith(".func") for h in op.handles})
        )

    def line_handles(
        self, recorded: Graph, positions: Collection[int], numbers: Collection[int]
    ) -> list[int]:
        """Returns the handles of the lines, counted from 1, of these ops' kernels."""
        ops = (self.graph.all_ops[n] for n in positions if n < len(self.graph.all_ops))
        keys = (
            (op.handle, stacks[n - 1])
            for op in ops
            for n in numbers
            if 0 < n <= len(stacks := kernel_stacks(op))
        )
        return sorted({recorded.kernel_lines[key].handle for key in keys})

    @functools.cached_property
    def duplicates(self) -> list[set[int]]:
        return fusion.duplicates(self.graph)

    @functools.cached_property
    def parameter_marks(self) -> dict[Mark, Value]:
        """The input behind each argument's location, which the ops that import it share."""
        function = self.graph.inputs and self.compilation.listing(START).function(self.function)
        arguments = listing.body_of(function.operation).arguments if function else ()
        pairs = zip(arguments, self.graph.inputs, strict=False)
        return {mark: value for argument, value in pairs for mark in marks_of(argument.location)}

    @property
    def launches(self) -> list[Launch]:
        with self._lock:
            if self._launches is None:
                self._launches = launches.launches(self.compilation, self.graph)
            return self._launches

    def call(self, sizes: Sizes) -> Call:
        """Returns the evaluator of a call whose dynamic sizes have these values."""
        types = map(Resizer.to(sizes).type, (x.type for x in self.graph.inputs)) if sizes else ()
        shapes = [tuple(n if type(n) is int else None for n in x.shape) for x in types]
        return Call(self.compilation, self.function, shapes)

    def launches_in(self, text: Listing) -> dict[Entry, Launch]:
        """Returns the ops of a stage that launch a kernel, each with its launch."""
        if not (calls := launches.calls_in(text)):
            return {}
        found = fusion.pair(launches.keys(calls), [(x.marks, x.kernel) for x in self.launches])
        pairs = zip(calls, found, strict=True)
        return {entry: self.launches[index] for (entry, _), index in pairs if index is not None}

    def in_kernel(self, kernel: str, named: Collection[int]) -> set[int]:
        """Returns the ops behind a piece of a kernel's code whose location names these positions.

        Code that several launches share has the first one's locations. A piece that names none of
        the kernel's own ops serves them all.
        """
        owned, twins = self._kernels.get(kernel, (set(named), {}))
        stood_for = set(named).union(*(twins.get(position, ()) for position in named))
        known = (position for position in stood_for if position < len(self.duplicates))
        return owned & set().union(*(self.duplicates[position] for position in known)) or owned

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
