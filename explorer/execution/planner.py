"""Plans a graph for a device, moving whatever the compiler rejects down a tier."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any

from explorer.compiler.binaries import Binary, Rejected, compile_mlir
from explorer.compiler.iree.bindings import fits_bindings
from explorer.errors import CompileError, FallbackWarning
from explorer.execution import blame, tiers
from explorer.execution.partition import partition
from explorer.execution.plan import CompiledSegment, HostSegment, Options, Plan
from explorer.execution.tiers import Assignment, LiftedNumbers
from explorer.graph import Graph, Kind, Op, Sizes, Tier, signature
from explorer.lowering import printer
from explorer.lowering.fan_in import with_fan_in_of
from explorer.lowering.lower import Lowering
from explorer.lowering.workarounds import with_workarounds
from explorer.recording import memory, torch_private
from explorer.recording.shapes.symbols import Symbols
from explorer.runtime import loading
from explorer.runtime.devices import Device
from explorer.target import Target

# The compiler's complaint about each op signature that it has refused, for each target.
_rejected: dict[Target, dict[Any, str]] = collections.defaultdict(dict)
# How many tensors may be fused, tried in turn while a kernel has more than the runtime can bind.
_FAN_INS = (12, 4, 1)


class _Replan(Exception):
    """An op has been moved down a tier."""


def make_plan(
    graph: Graph,
    device: Device,
    options: Options,
    examples: Sizes | None = None,
    lifted: LiftedNumbers | None = None,
) -> Plan:
    """`examples` has a size for each of the graph's symbols."""
    lifted = lifted or LiftedNumbers()
    inputs = (*graph.inputs, *lifted.vectors.values())
    hardware = device.target if options.optimize else replace(device.target, registers=None)
    refused: dict[int, str] = {}
    with torch_private.plain_eager():
        while True:
            symbols = _symbols(graph, examples) if examples else None
            known = dict(_rejected[device.target])  # a copy, since other threads add to it
            lowering = Lowering(hardware, known, symbols)
            assigned = tiers.assign(graph, lowering, options.kernels, lifted, refused)
            if options.strict:
                _refuse_fallbacks(graph, assigned, device)
            kept = {assigned.values[output] for output in graph.outputs}
            try:
                segments = [
                    part
                    if isinstance(part, HostSegment)
                    else _segment(part, device, options, refused, known.keys())
                    for part in partition(inputs, assigned.ops, kept)
                ]
            except _Replan:
                continue
            conditions = (*graph.conditions, *(symbols.conditions.values() if symbols else ()))
            return Plan(
                device,
                options,
                graph,
                inputs,
                tuple(segments),
                assigned.values,
                assigned.tiers,
                assigned.fallbacks,
                conditions,
            )


def host_plan(graph: Graph, device: Device, options: Options, why: str) -> Plan:
    """Nothing is compiled. Draws and checks were the host's anyway, so they are no fallbacks."""
    tier_of = {op.handle: Tier.HOST for op in graph.ops}
    fallbacks = {op.handle: why for op in graph.ops if op.kind is Kind.PURE}
    values = {x: x for x in (*graph.inputs, *(r for op in graph.ops for r in op.results))}
    segments = (HostSegment(graph.ops),)
    return Plan(device, options, graph, graph.inputs, segments, values, tier_of, fallbacks, ())


def warn_of_fallbacks(plan: Plan, graph: Graph, warned: set[Any]) -> None:
    """Once for each op and line. `warned` remembers which."""
    for op in _unasked_fallbacks(graph, plan.fallbacks, plan.tiers):
        if (op.name, op.source.file, op.source.line) not in warned:
            warned.add((op.name, op.source.file, op.source.line))
            message = (
                f"{op.name} at {op.source} runs in eager PyTorch on the host, not on "
                f"{plan.device.name}: {plan.fallbacks[op.handle]}."
            )
            warnings.warn_explicit(message, FallbackWarning, op.source.file, op.source.line)


def _unasked_fallbacks(
    graph: Graph, fallbacks: Mapping[int, str], tier_of: Mapping[int, Tier]
) -> list[Op]:
    """Python ops and Python kernels are on the host by the user's own choice."""
    ops = (graph.ops[handle] for handle in fallbacks if tier_of[handle] is Tier.HOST)
    return [op for op in ops if op.kind is not Kind.PYTHON]


def _refuse_fallbacks(graph: Graph, assigned: Assignment, device: Device) -> None:
    for op in _unasked_fallbacks(graph, assigned.fallbacks, assigned.tiers):
        raise CompileError(
            f"{op.name} cannot be compiled for {device.name}: {assigned.fallbacks[op.handle]}.\n"
            f"{op.source.excerpt()}\n"
            "Give it a kernel with kernels=, or leave out strict=True to run it on the host."
        )


def _symbols(graph: Graph, examples: Sizes) -> Symbols:
    symbols = Symbols(lambda: graph.ops[0].source)
    symbols.inside_torch = True
    for symbol, example in examples.items():
        symbols.declare(symbol, example)
    return symbols


def _segment(
    graph: Graph, device: Device, options: Options, refused: dict[int, str], known: Set[Any]
) -> CompiledSegment:
    graph = with_workarounds(graph, device.target.name)
    try:
        binary = _compile(graph, device.target, options.optimize, refused, known)
        for most in _FAN_INS:
            if fits_bindings(binary, device.target):
                break
            graph = with_fan_in_of(graph, most)
            binary = _compile(graph, device.target, options.optimize, refused, known)
    except CompileError as error:
        raise CompileError(
            f"{error}\nIt was compiling the ops from:\n{graph.ops[0].source.excerpt()}"
            f"{_size_of(graph) if 'memory' in str(error) else ''}"
        ) from None
    return CompiledSegment(graph, binary, loading.load(binary, device))


def _size_of(graph: Graph) -> str:
    count = f"\nThey are {len(graph.ops):,} ops"
    fixed = [op for op in graph.ops if op.results and all(x.type.is_static for x in op.results)]
    if not fixed:
        return f"{count}."
    type, op = memory.largest_result(fixed, {})
    return f"{count}, and their largest tensor is {memory.described(type)}:\n{op.source.excerpt()}"


def _compile(
    graph: Graph, target: Target, optimize: bool, refused: dict[int, str], known: Set[Any]
) -> Binary:
    """`known` are the rejected signatures that the lowering avoided. If a workaround brings one
    back, its op goes to the host, or planning would never end."""
    text = printer.for_compiler(graph).text
    for level in dict.fromkeys((optimize, False)):
        try:
            return compile_mlir(text, target, level)
        except Rejected as error:
            rejection = error
    if guilty := blame.guilty_ops(graph, rejection, target):
        _rejected[target].update(guilty)
        for op in graph.ops:
            if (key := signature(op)) in guilty and key in known:
                refused[op.handle] = f"the compiler rejects it ({guilty[key]})"
        raise _Replan
    # Each op compiles alone, so forbid fusion: first where the compiler complains, then anywhere.
    named = {op.handle for op in blame.named_ops(graph, rejection)}
    feeding = {value for op in graph.ops if op.handle in named for value in op.operands}
    near = named | {op.handle for op in graph.ops if not feeding.isdisjoint(op.results)}
    for fenced in (near, {op.handle for op in graph.ops}):
        try:
            return compile_mlir(printer.for_compiler(graph, fenced).text, target, optimize=False)
        except Rejected as error:
            rejection = error
    suspects = blame.named_ops(graph, rejection)
    if not suspects:
        raise CompileError(
            f"The compiler rejects this graph, though no single op in it: {rejection}"
        )
    refused[suspects[0].handle] = f"the compiler rejects it ({rejection})"
    raise _Replan
