"""Plans a graph for a target, moving whatever the compiler rejects down a tier."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from explorer.compiler.compilation import Binary, CompilerOutOfMemory, Rejected, compile_mlir
from explorer.compiler.scheduling.pipeline import matches_nothing
from explorer.errors import CompileError, FallbackWarning, ScheduleError
from explorer.execution import blame, tiers
from explorer.execution.donation import in_place_ops
from explorer.execution.partition import partition
from explorer.execution.plan import CompiledSegment, HostSegment, Options, Plan, Segment
from explorer.graph import Graph, Kind, Op, Sizes, Tier, Value, signature
from explorer.lowering import printer
from explorer.lowering.kernels import Kernels
from explorer.lowering.library.call import LibraryCall
from explorer.lowering.lifting import LiftedNumbers
from explorer.lowering.lower import Lowering
from explorer.lowering.passes import pipeline
from explorer.lowering.passes.fusion_limits import limit_fan_in, unfuse
from explorer.lowering.passes.pipeline import GraphPass, PassResult
from explorer.lowering.portable import portable_mlir
from explorer.lowering.user_passes import running
from explorer.recording import memory, torch_private
from explorer.recording.onnx.host_node import HostNode
from explorer.recording.shapes.symbols import Symbols
from explorer.target import Target

# How many tensors may be fused, tried in turn while a kernel has more than the runtime can bind.
_FAN_INS = (12, 4, 1)


class _Replan(Exception):
    """An op has been moved down a tier."""


def make_plan(
    graph: Graph,
    target: Target,
    options: Options,
    examples: Sizes | None = None,
    lifted: LiftedNumbers | None = None,
    exposes_values: bool = False,
    start: Graph | None = None,
) -> Plan:
    """Rewrites, lowers, partitions and compiles a graph.

    With `exposes_values`, the plan outputs each recorded value that the graph passes leave. The
    passes begin at `start`, if that is given: a graph that earlier passes made of `graph`.
    """
    lifted = lifted or LiftedNumbers()
    passes = pipeline.passes_for(target, options.optimize, options.disabled)
    compiler = _SegmentCompiler(target, options, [x for x in passes if x.on_segments])

    def after_user_passes() -> running.PassOutcome:
        """Runs the user's passes first, so that kernels and schedules apply to their ops."""
        if not options.passes:
            return running.PassOutcome(start or graph)
        settled = tiers.with_settled_tiers(graph, Kernels(), lifted, ())
        return running.run(options.passes, settled, examples)

    def rewritten(own: Graph) -> tuple[Graph, list[PassResult]]:
        kept = compiler.picked | compiler.refused.keys()
        settled = tiers.with_settled_tiers(own, options.kernels, lifted, kept)
        return pipeline.run((x for x in passes if not x.on_segments), settled, target)

    with torch_private.plain_eager():
        if exposes_values:
            optimized, _ = rewritten(after_user_passes().graph)
            graph = replace(graph, outputs=_survivors(graph, optimized))
        own = after_user_passes()
        while True:
            optimized, rewrites = rewritten(own.graph)
            symbols = symbols_for(graph, examples) if examples else None
            lowering = Lowering(target, compiler.rejected, symbols)
            assigned = tiers.assign(optimized, lowering, options.kernels, lifted, compiler.refused)
            outputs = [assigned.values[output] for output in optimized.outputs]
            plan = Plan(
                target,
                options,
                graph,
                (),
                assigned.values | dict(zip(graph.outputs, outputs, strict=True)),
                {op.handle: Tier.COMPILED for op in graph.ops} | assigned.tiers,
                _with_replacements_named(assigned, graph),
                (*graph.conditions, *(symbols.conditions.values() if symbols else ())),
                lifted,
                (*own.results, *rewrites),
                assigned.unfit_kernels,
                tuple(own.edits),
                own.misses,
            )
            if options.strict:
                _refuse_fallbacks(plan)
            donated = {x: plan.values[y] for x, y in graph.donated.items() if y in plan.values}
            in_place = in_place_ops(assigned.ops, outputs, donated)
            try:
                parts = partition(plan.inputs, assigned.ops, set(outputs), in_place)
                segments = compiler.segments(list(parts), symbols)
            except _Replan:
                continue
            early = [HostSegment(tuple(assigned.at_load), True)] if assigned.at_load else []
            plan = replace(plan, segments=(*early, *segments))
            _require_applied(plan)
            return plan


def _with_replacements_named(assigned: tiers.Assignment, graph: Graph) -> dict[int, str]:
    """Returns why each recorded op falls back, which may be the fault of an op that a pass made."""
    reasons = dict(assigned.fallbacks)
    on_host = {op.handle: op for op in assigned.ops if op.tier is Tier.HOST and op.results}
    for handle in reasons.keys() & on_host.keys():
        if (name := on_host[handle].name) != graph.all_ops[handle].name:
            reasons[handle] = f"a pass replaced it with {name}, and {reasons[handle]}"
    return reasons


def _survivors(graph: Graph, optimized: Graph) -> tuple[Value, ...]:
    """Returns the recorded values that can be had without undoing a fusion, in any layout."""
    used, left = graph.used_values(), optimized.used_values()
    inner = {handle for op in optimized.ops for handle in op.handles[:-1]}
    ends = {op.handles[-1] for op in optimized.ops} - inner
    left.update(op.results[0] for op in graph.ops if op.handle in ends and op.results)
    return tuple(x for op in graph.ops for x in op.results if x in left and x in used)


def _require_applied(plan: Plan) -> None:
    """Raises `ScheduleError` if a required schedule applied in no segment."""
    for number, placed in enumerate(plan.options.schedules):
        steps = (step for x in plan.compiled for step in x.binary.compilation.steps())
        if placed.is_required and all(own != number for own, _ in steps):
            raise matches_nothing(placed)


def host_plan(graph: Graph, target: Target, options: Options, why: str = "") -> Plan:
    """Returns a plan that compiles nothing. Given a reason, pure ops count as fallbacks."""
    tier_of = {op.handle: Tier.HOST for op in graph.ops}
    fallbacks = {op.handle: why for op in graph.ops if why and op.kind is Kind.PURE}
    values = {x: x for x in graph.outputs}
    return Plan(target, options, graph, (HostSegment(graph.ops),), values, tier_of, fallbacks)


def warn_of_fallbacks(plan: Plan, graph: Graph, warned: set[Any]) -> None:
    """Warns of host fallbacks and unused kernels, once for each op and line in `warned`."""

    def warn(op: Op, message: str, category: type[Warning]) -> None:
        if (key := (op.name, op.source.file, op.source.line, category)) not in warned:
            warned.add(key)
            op.source.warn(message, category)

    for handle, reasons in plan.unfit_kernels.items():
        op = graph.all_ops[handle]
        message = f"No given kernel fits {op.name} at {op.source}, so it runs as usual"
        warn(op, f"{message} ({reasons}).", UserWarning)
    for op in _unasked_fallbacks(plan, graph):
        runner = op.target.runner if isinstance(op.target, HostNode) else "eager PyTorch"
        message = f"{op.name} at {op.source} runs in {runner} on the host"
        why = plan.fallbacks[op.handle]
        warn(op, f"{message}, not on {plan.target.name}: {why}.", FallbackWarning)


def _unasked_fallbacks(plan: Plan, graph: Graph) -> list[Op]:
    """Returns the ops that fell back to the host, other than the user's own Python ones."""
    ops = (graph.ops[handle] for handle in plan.fallbacks if plan.tiers[handle] is Tier.HOST)
    return [op for op in ops if op.kind is not Kind.PYTHON]


def _refuse_fallbacks(plan: Plan) -> None:
    for handle, reasons in plan.unfit_kernels.items():
        op = plan.graph.all_ops[handle]
        raise CompileError(
            f"No given kernel fits {op.name} ({reasons}).\n{op.source.excerpt()}\n"
            "Give it one that fits, or leave out strict=True to run the op as usual."
        )
    for op in _unasked_fallbacks(plan, plan.graph):
        raise CompileError(
            f"{op.name} cannot be compiled for {plan.target.name}: {plan.fallbacks[op.handle]}.\n"
            f"{op.source.excerpt()}\n"
            "Give it a kernel with kernels=, or leave out strict=True to run it on the host."
        )


def symbols_for(graph: Graph, examples: Sizes) -> Symbols:
    symbols = Symbols(lambda: graph.ops[0].source)
    symbols.inside_torch = True
    for symbol, example in examples.items():
        symbols.declare(symbol, example)
    return symbols


class _SegmentCompiler:
    """Compiles a plan's segments, and remembers across replans what the compiler rejected."""

    def __init__(self, target: Target, options: Options, passes: Sequence[GraphPass]) -> None:
        self._target, self._optimize, self._passes = target, options.optimize, passes
        self._schedules = options.schedules
        # An op that is scheduled must stay a linalg op, and not go to one of our own kernels.
        self.picked = {h for placed in options.schedules for x in placed.groups for h in x}
        self._symbols: Symbols | None = None
        self.rejected: dict[Any, str] = {}  # its error, by the signature of a lowered op
        self.refused: dict[int, str] = {}  # why a recorded op goes to the host, by handle

    def segments(
        self, parts: Sequence[Graph | HostSegment], symbols: Symbols | None
    ) -> list[Segment]:
        self._symbols = symbols
        if sum(isinstance(part, Graph) for part in parts) > 1:
            self._schedules = tuple(replace(x, is_required=False) for x in self._schedules)
        return [x if isinstance(x, HostSegment) else self._segment(x) for x in parts]

    def _segment(self, graph: Graph) -> CompiledSegment:
        passes = list(self._passes)
        try:
            segment = self._compiled(graph, passes)
            for most in _FAN_INS:
                if segment.binary.compilation.fits_bindings():
                    break
                passes.append(limit_fan_in(most))
                segment = self._compiled(graph, passes)
        except ScheduleError:
            raise
        except CompileError as error:
            size = _size_of(graph) if isinstance(error, CompilerOutOfMemory) else ""
            origin = graph.ops[0].source.excerpt()
            raise CompileError(f"{error}\nIt was compiling the ops from:\n{origin}{size}") from None
        if not any(isinstance(op.target, LibraryCall) for op in segment.graph.all_ops):
            return segment
        portable = functools.partial(portable_mlir, graph, passes, self._target, self._symbols)
        return replace(segment, binary=replace(segment.binary, portable=functools.cache(portable)))

    def _compiled(self, lowered: Graph, passes: Sequence[GraphPass]) -> CompiledSegment:
        is_scheduled = any(not self.picked.isdisjoint(op.handles) for op in lowered.all_ops)
        was_rejected = any(isinstance(key[0], LibraryCall) for key in self.rejected)
        target = replace(self._target, has_library=not (is_scheduled or was_rejected))
        graph, rewrites = pipeline.run(passes, lowered, target)
        for level in dict.fromkeys((self._optimize, False)):
            try:
                return CompiledSegment(graph, self._binary(graph, level), rewrites=tuple(rewrites))
            except Rejected as error:
                rejection = error
        if guilty := blame.guilty_ops(graph, rejection, self._target):
            self._learn(graph, guilty)
            raise _Replan
        # Each op compiles alone, so forbid fusion: where the compiler complains, then anywhere.
        named = {op.handle for op in blame.named_ops(graph, rejection)}
        feeding = {value for op in graph.ops if op.handle in named for value in op.operands}
        near = named | {op.handle for op in graph.ops if not feeding.isdisjoint(op.results)}
        for handles in (near, {op.handle for op in graph.ops}):
            unfused, more = pipeline.run([unfuse(handles)], graph, self._target)
            try:
                binary = self._binary(unfused, optimize=False)
                return CompiledSegment(unfused, binary, rewrites=(*rewrites, *more))
            except Rejected as error:
                rejection = error
        for op in blame.named_ops(unfused, rejection) or [x for x in graph.ops if x.regions]:
            self.refused[op.handle] = f"the compiler rejects it ({rejection})"
            raise _Replan
        raise CompileError(
            f"The compiler rejects this graph, though no single op in it: {rejection}"
        )

    def _binary(self, graph: Graph, optimize: bool) -> Binary:
        schedules = tuple(placed.in_segment(graph) for placed in self._schedules)
        mlir = printer.for_compiler(graph, self._target.module_attributes)
        return compile_mlir(mlir, self._target, optimize, schedules)

    def _learn(self, graph: Graph, guilty: Mapping[Any, str]) -> None:
        """Notes rejected ops for the lowering to avoid. If a pass brings one back, its op goes to
        the host, or planning would never end."""
        for op in graph.ops:
            if (key := signature(op)) in guilty and key in self.rejected:
                self.refused[op.handle] = f"the compiler rejects it ({guilty[key]})"
        self.rejected.update(guilty)


def _size_of(graph: Graph) -> str:
    count = f"\nThey are {len(graph.ops):,} ops"
    fixed = [op for op in graph.ops if op.results and all(x.type.is_static for x in op.results)]
    if not fixed:
        return f"{count}."
    type, op = memory.largest_result(fixed, {})
    return f"{count}, and their largest tensor is {memory.described(type)}:\n{op.source.excerpt()}"
