"""A stage's text, with the recorded ops behind each line."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from explorer.analysis.ir.control_flow import name_of
from explorer.analysis.ir.program_ir import ProgramIr, SegmentIr
from explorer.compiler import listing
from explorer.compiler.listing import Entry, Listing, positions_in
from explorer.execution.plan import HostSegment
from explorer.graph import Graph, LinkedText, Op, Tier
from explorer.graph.names import few, unique
from explorer.graph.text import graph_text, printable
from explorer.language.codegen.executable import LINE_FILE
from explorer.lowering import syntax
from explorer.recording.tracing.trace import ModelFile

_EXECUTABLES = ("flow.executable", "stream.executable", "spirv.module")
# Made once for all who need them, so their location is only that of the first.
_SHARED = ("tensor.empty", "vm.const", "llvm.mlir.", "torch.constant.", "torch.prim.List")
_AT_LOAD = ("util.initializer", "util.global", "vm.global", "vm.rodata", "hal.executable")
_BOOKKEEPING = ("stream.", "hal.", "vm.", "util.", "builtin.", "func.", "llvm.func")


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class StageOp(Op):
    """An op of a stage. It may stand for several recorded ops, or for none."""

    line: int = 0  # from 1
    end_line: int = 0
    kernel: str = ""  # that it is part of, or launches
    parameters: tuple[str, ...] = ()  # the inputs that it takes directly

    def __repr__(self) -> str:
        origins = f" from {few(map(str, self.sources), 3)}" if self.sources else ""
        return f"<Op {self.name} on line {self.line}{origins}>"


@dataclass
class StageText(LinkedText):
    ops: list[StageOp] = field(default_factory=list)  # an op comes before those inside it
    kernels: dict[str, tuple[int, int]] = field(default_factory=dict)
    entries: dict[Entry | Op, StageOp] = field(default_factory=dict)  # by MLIR op, or host op

    def add_op(
        self, graph: Graph, name: str, first: int, last: int, handles: Sequence[int], **more: Any
    ) -> StageOp:
        """Records an op whose lines are in the text. A line links to its innermost op with
        handles."""
        ops = [graph.linked_ops[handle] for handle in handles]
        more.setdefault(
            "tier", Tier.KERNEL if Tier.KERNEL in (x.tier for x in ops) else Tier.COMPILED
        )
        sources = graph.sources_of(handles)
        op = StageOp(
            name, (), (), handles=tuple(handles), sources=sources, line=first, end_line=last, **more
        )
        self.ops.append(op)
        if handles:
            self.handles[first - 1 : last] = [op.handles] * (last - first + 1)
        if op.parameters:
            self.parameters[first - 1] = op.parameters
        return op


def of_graph(graph: Graph) -> StageText:
    text = graph_text(graph)
    lines = {own: index + 1 for index, own in reversed(list(enumerate(text.handles)))}

    def located(op: Op) -> StageOp:
        fields = {name: getattr(op, name) for name in Op.__dataclass_fields__}
        fields["regions"] = tuple(replace(x, ops=tuple(map(located, x.ops))) for x in op.regions)
        return StageOp(
            **fields,
            line=lines[op.handles],
            end_line=lines[op.handles],
            parameters=tuple(graph.names[x] for x in op.operands if x in graph.names),
        )

    ops: Any = replace(graph, ops=tuple(map(located, graph.ops))).all_ops
    return StageText(text.lines, text.handles, text.parameters, list(ops))


def of_file(file: ModelFile, graph: Graph) -> StageText:
    """Links each ONNX node to the ops that were recorded for it. Arithmetic on shapes has none."""
    text, handles = StageText(), collections.defaultdict(list)
    text.add(*file.lines)
    for op in graph.all_ops:
        for line in {x.line for x in op.source.stack if x.file == file.name}:
            handles[line].append(op.handle)
    for position, line in file.declarations.items():
        name = graph.names[graph.inputs[position]]
        text.parameters[line - 1] = (*text.parameters.get(line - 1, ()), name)
    for line, name in file.nodes.items():
        operands = (x for handle in handles[line] for x in graph.all_ops[handle].operands)
        taken = tuple(dict.fromkeys(graph.names[x] for x in operands if x in graph.names))
        text.add_op(graph, name, line, line, handles[line], parameters=taken)
    return text


def add_folded_ops(linked: StageText, program: ProgramIr, comment: str) -> None:
    """Adds a comment for each op that runs only at load, so that its Python line has a link."""
    for op in map(program.graph.all_ops.__getitem__, program.folded):
        linked.add(f"{comment} once, at load: {printable(op.name)}")
        line, names = len(linked.lines), program.graph.names
        taken = tuple(names[x] for x in op.operands if x in names)
        linked.add_op(program.graph, op.name, line, line, op.handles, parameters=taken)


def add_host_ops(linked: StageText, program: ProgramIr, segment: HostSegment, comment: str) -> None:
    for op in segment.ops:
        linked.add(f"{comment} on the host: {printable(op.name)}")
        line = len(linked.lines)
        linked.entries[op] = linked.add_op(
            program.graph, op.name, line, line, op.handles, tier=Tier.HOST
        )


def add_text(linked: StageText, program: ProgramIr, segment: SegmentIr, text: Listing) -> None:
    names = [program.names.get(value, "") for value in segment.graph.inputs]
    linked.add(*_with_names(text, text.function(segment.function), names))


def add_mlir(
    linked: StageText,
    program: ProgramIr,
    segment: SegmentIr,
    text: Listing,
    is_compiled: bool = True,
) -> None:
    """Adds a module's text and ops. In IR that was not compiled, locations are taken as they
    are."""
    offset, function, prefix = (
        len(linked.lines),
        text.function(segment.function),
        program.prefix_of(segment),
    )
    add_text(linked, program, segment, text)
    arguments = dict(zip(_arguments(function), segment.graph.inputs, strict=False))
    as_located = ((entry, "", positions_in(entry.marks)) for entry in text.entries[1:])
    for entry, kernel, positions in _attributed(segment, text) if is_compiled else as_located:
        taken = [segment.parameter_marks.get(mark) for mark in entry.marks]
        if entry is function:
            taken = list(arguments.values())
        elif function and entry.parent is function:
            taken += [arguments.get(operand) for operand in entry.operation.operands]
        first, last = entry.line + offset, entry.end_line + offset
        names = tuple(dict.fromkeys(y for x in taken if x for y in program.parameters_behind(x)))
        handles = segment.handles(positions) if is_compiled else sorted(positions)
        if kernel and program.graph.kernel_lines:
            numbers = [mark.line for mark in entry.marks if mark.file == LINE_FILE]
            handles = (*handles, *segment.line_handles(program.graph, positions, numbers))
        kernel = kernel and prefix + kernel
        name = entry.name if is_compiled else name_of(entry)
        op = linked.entries[entry] = linked.add_op(
            program.graph, name, first, last, handles, kernel=kernel, parameters=names
        )
        if entry.name in _EXECUTABLES and kernel:
            linked.kernels[op.kernel] = (first, last)


def repointed(ops: Sequence[Op], linked: StageText) -> tuple[Op, ...]:
    """Returns an earlier stage's ops, each with the lines that stand for it in `linked`."""
    places: dict[Any, tuple[int, int]] = {}
    for own in reversed(linked.ops):
        for key in (*own.handles, (own.kernel, own.handles)):
            places[key] = (own.line, own.end_line)

    def moved(op: Any) -> Op:
        launch = places.get((op.kernel, op.handles))
        line, end_line = launch or linked.kernels.get(op.kernel) or places.get(op.handle, (0, 0))
        return replace(op, line=line, end_line=end_line)

    return tuple(map(moved, ops))


def _attributed(segment: SegmentIr, text: Listing) -> Iterator[tuple[Entry, str, set[int]]]:
    """Yields each op, its kernel, and the positions of the lowered ops behind it."""
    launches = segment.launches_in(text)
    present = positions_in([mark for entry in text.entries for mark in entry.marks])

    def with_dropped_twins(positions: set[int]) -> set[int]:
        known = (segment.duplicates[x] for x in positions if x < len(segment.duplicates))
        return positions.union(*(twins - present for twins in known))

    for top in text.root.children:
        exports = [x.symbol for x in top.children if x.name.endswith((".export", "spirv.func"))]
        kernel = exports[0] if top.name in _EXECUTABLES and exports else ""
        for entry in top.walk():
            if kernel:
                named = _named_by(entry)
                if not named and entry.parent and entry.parent.name.startswith("linalg."):
                    named = _named_by(entry.parent)  # a named op's body is made with no location
                yield entry, kernel, segment.in_kernel(kernel, named)
            elif entry in launches:
                yield entry, launches[entry].kernel, set(launches[entry].positions)
            elif _runs_at_load(entry):
                yield entry, "", set()
            else:
                yield entry, "", with_dropped_twins(_named_by(entry))


def _runs_at_load(entry: Entry | None) -> bool:
    """Whether an op runs at load. Such code serves all kernels, and has any one's location."""
    if entry is None:
        return False
    is_initializer = entry.name == "vm.func" and entry.symbol == "__init"
    return is_initializer or entry.name.startswith(_AT_LOAD) or _runs_at_load(entry.parent)


def short_name(kernel: str) -> str:
    """Returns a kernel's name without its function's name, which all kernels share."""
    short = re.sub(r"[\w$]*?(?:\$async)?_(?=dispatch_\d)", "", kernel, count=1)
    return short.replace("graph$async_", "").removesuffix("_dispatch_tensor_store").lstrip("_")


def initialized_by(entry: Entry) -> list[Any]:
    """Returns the reductions that a fill initializes, if it does nothing else."""
    results = entry.operation.results if entry.name == "linalg.fill" else ()
    uses = [(use.owner.operation, use.operand_number) for result in results for use in result.uses]
    is_start = all(x.name.startswith("linalg.") and n == len(x.operands) - 1 for x, n in uses)
    return [user for user, _ in uses] if is_start else []


def _named_by(entry: Entry) -> set[int]:
    operation, own = entry.operation, positions_in(entry.marks)
    is_scalar = entry.name == "arith.constant" and not hasattr(operation.result.type, "shape")
    if (
        is_scalar
        or entry.name.startswith(_SHARED)
        or entry.name.endswith(("executable", "module", "func"))
    ):
        return set()
    if entry.name.startswith(_BOOKKEEPING):
        return own if len(own) == 1 and not entry.children else set()
    if started := initialized_by(entry):
        return own.union(*(positions_in(listing.marks_of(x.location)) for x in started))
    return own.union(*map(_named_by, entry.children))


def _takes_inputs(function: Entry) -> bool:
    """Whether a function still takes one argument for each of the graph's inputs."""
    return function.name in ("func.func", "util.func") and function.has_body


def _arguments(function: Entry | None) -> list[Any]:
    if function is None or not _takes_inputs(function):
        return []
    return list(listing.body_of(function.operation).arguments)


def _with_names(text: Listing, function: Entry | None, names: Sequence[str]) -> list[str]:
    lines = list(text.lines)
    if function and _takes_inputs(function) and any(names):
        body = "\n".join(lines[function.line - 1 : function.end_line])
        taken = dict.fromkeys(re.findall(r"%([\w.$]+)", body))
        ids = {}
        for index, name in enumerate(names):
            if name:
                taken[spelled := unique(syntax.identifier(name), taken)] = None
                ids[f"%arg{index}"] = f"%{spelled}"
        body = re.sub(r"%arg\d+", lambda use: ids.get(use[0], use[0]), body)
        lines[function.line - 1 : function.end_line] = body.split("\n")
    return lines
