"""Passes that keep IREE, or a driver, from compiling a segment wrongly. Each finds the operands
that one fault would spoil, and puts a barrier before them."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from explorer.graph import Graph, Op, Value
from explorer.lowering.kernel_function import KernelFunction
from explorer.lowering.library.alignment import check_alignment
from explorer.lowering.passes.barriers import Barrier, Use, copy, fence, inserted, plus_hidden_zero
from explorer.lowering.passes.crossed_reads import crossed_reads
from explorer.lowering.passes.pipeline import GraphPass
from explorer.lowering.passes.region_offsets import hide_offsets
from explorer.lowering.primitives import DEPTHWISE, FENCE, INTEGER_MATMUL, REDUCE, SCATTER_ROWS
from explorer.recording.shapes import schemas
from explorer.target import Fault

aten: Any = torch.ops.aten

_TILED = {
    aten.mm.default,
    aten.bmm.default,
    aten.convolution.default,
    aten.max_pool2d.default,
    DEPTHWISE,
    INTEGER_MATMUL,
}
_REDUCING = {*_TILED, REDUCE, aten.cumsum.default, aten.argmax.default, aten.argmin.default}
OVERWRITING = (SCATTER_ROWS, aten.slice_scatter.default)  # these write their first operand in place
_CANCELLING = {aten.sub.Tensor, aten.div.Tensor}


def _constant_terms(graph: Graph) -> Iterator[Use]:
    varying = _varying(graph)
    for op in graph.ops:
        is_sum = op.target is REDUCE and op.args[1] in ("sum", "prod")
        is_matmul = op.target in (aten.mm.default, aten.bmm.default)
        if (is_sum or is_matmul) and varying.isdisjoint(op.operands):
            yield op, 0


def _constants_for_regions(graph: Graph) -> Iterator[Use]:
    """Yields the constants that enter a region, whose inputs the other passes assume to vary."""
    varying = _varying(graph)
    for op in (op for op in graph.ops if op.regions):
        yield from ((op, n) for n, x in enumerate(op.operands) if x not in varying and x.type.shape)


def _constant_slices(graph: Graph) -> Iterator[Use]:
    varying, producers = _varying(graph), graph.producers()
    for op in graph.ops:
        if op.target is aten.slice_scatter.default and op.args[1] not in varying:
            earlier = producers.get(op.args[0])
            if earlier and earlier.target is op.target and earlier.args[1] not in varying:
                yield op, 1


def _varying(graph: Graph) -> set[Value]:
    varying = set(graph.inputs)
    for op in graph.ops:
        if _surely_varies(op, varying):
            varying.update(op.results)
    return varying


def _surely_varies(op: Op, varying: set[Value]) -> bool:
    """Returns whether the compiler cannot fold the op to a constant. It folds integer expressions
    such as `x * 0` and `x == x`, and never those of floats."""
    operands = op.operands
    if op.target is aten.where.self:
        return operands[0] in varying or varying.issuperset(operands[1:])
    if len(operands) == 1:
        return operands[0] in varying
    return any(x in varying and x.type.dtype.is_floating_point for x in operands)


def _strided_slices(graph: Graph) -> Iterator[Use]:
    """IREE copies cheap ops, such as a widening, into each kernel that uses them. If that reads a
    slice with a step, only as many elements are computed as the slice has."""
    cheap: set[Value] = set()
    for op in graph.ops:
        if op.target is aten.slice.Tensor and op.args[4:] not in ((), (1,)) and op.args[0] in cheap:
            yield op, 0
        elif op.target not in (*_REDUCING, FENCE, aten.constant_pad_nd.default, aten.cat.default):
            sizes = [x.type.dtype.itemsize for x in op.operands if x.type.numel != 1]
            for result in op.results:
                is_wider = result.type.dtype.itemsize > min(sizes, default=0)
                if result.type.numel != 1 and (is_wider or not cheap.isdisjoint(op.operands)):
                    cheap.add(result)


def _shared_destinations(graph: Graph) -> Iterator[Use]:
    """IREE writes in place, even into an argument (https://github.com/iree-org/iree/issues/16168),
    and may do so before another op has read the old values.

    It may simplify nearly any two values to one, so every write gets a copy of its own. Only
    slices that are written side by side, and read by nothing in between, share one.
    """
    uses = collections.Counter((*graph.outputs, *(x for op in graph.ops for x in op.operands)))
    spans: dict[Value, _Span] = {}  # of all that was written since the copy
    for op in graph.ops:
        if isinstance(op.target, KernelFunction) and op.target.may_overwrite:
            yield from ((op, place) for place in range(len(op.operands)))
        elif op.target in OVERWRITING and op.args[0] in graph.donated:
            continue
        elif op.target is SCATTER_ROWS:
            yield op, 0
        elif op.target is aten.slice_scatter.default:
            span = _Span(*op.args[2:5])
            before = spans.get(op.args[0]) if uses[op.args[0]] == 1 else None
            if before and span.is_disjoint_from(before):
                span = _Span(span.dim, min(span.start, before.start), max(span.end, before.end))
            else:
                yield op, 0
            spans[op.results[0]] = span


class _Span(NamedTuple):
    dim: int
    start: Any
    end: Any

    def is_disjoint_from(self, other: _Span) -> bool:
        is_fixed = all(type(n) is int and n >= 0 for n in (*self, *other))
        is_along = is_fixed and self.dim == other.dim
        return is_along and (self.start >= other.end or self.end <= other.start)


def _copies_beside_sources(graph: Graph) -> Iterator[Use]:
    """If one kernel computed both the copy of a write's destination and the slice to go into it, it
    would write them to the same memory, in any order."""
    producers = graph.producers()
    for op in graph.ops:
        if op.target is aten.slice_scatter.default:
            made_by = producers.get(op.args[0])
            if made_by and made_by.target is aten.where.self:
                yield made_by, 1


def _shared_prefixes(graph: Graph) -> Iterator[Use]:
    """IREE lowers a concatenation to a series of writes. It merges the common prefix of two of
    equal size, as in a GRU's gradients, and then lets both write the rest into that one buffer."""
    sizes = set()
    for op in graph.ops:
        if op.target is aten.cat.default:
            if op.results[0].type.numel in sizes:
                yield op, 0
            sizes.add(op.results[0].type.numel)


def _cancelling_operands(graph: Graph) -> Iterator[Use]:
    zeros: set[Value] = set()
    for op in graph.ops:
        if op.target is aten.mul.Tensor and op.results[0].type.dtype.is_floating_point:
            yield from ((op, place) for place, x in enumerate(op.operands) if x in zeros)
        if op.target in _CANCELLING and op.args[0] is op.args[1]:
            yield op, 1
        is_literal_zero = op.target is aten.scalar_tensor.default and op.args[0] == 0
        if is_literal_zero or (op.operands and zeros.issuperset(op.operands)):
            zeros.update(op.results)


def _widened_operands(graph: Graph) -> Iterator[Use]:
    """Yields tiled ops' operands that are widened from a narrower type: `ints.float() @ w`."""
    read = {value: _bits(value) for value in graph.inputs}  # the widest tensor that it is made of
    for op in graph.ops:
        if op.target in _TILED:
            yield from ((op, place) for place, x in enumerate(op.operands) if read[x] < _bits(x))
        for result in op.results:
            if op.target in _REDUCING or op.target is FENCE:
                read[result] = _bits(result)
            else:
                whole = (read[x] for x in op.operands if not _is_broadcast(x, result, op))
                read[result] = max(whole, default=0)


def _bits(value: Value) -> int:
    return 1 if value.type.dtype == torch.bool else 8 * value.type.dtype.itemsize


def _is_broadcast(operand: Value, result: Value, op: Op) -> bool:
    """Returns whether the op broadcasts the operand."""
    is_elementwise = op.target is aten.broadcast_to.default or schemas.is_pointwise(op.target)
    return is_elementwise and operand.type.numel != result.type.numel


def _avoiding(fault: Fault, find: Callable[[Graph], Iterable[Use]], barrier: Barrier) -> GraphPass:
    name = f"avoid-{fault.name.lower().replace('_', '-')}"
    return GraphPass(name, lambda graph, _: inserted(graph, find(graph), barrier), fault, True)


PASSES = [
    _avoiding(Fault.CONSTANT_REDUCTION, _constant_terms, plus_hidden_zero),
    _avoiding(Fault.CONSTANT_REDUCTION, _constants_for_regions, copy),
    _avoiding(Fault.MERGED_FILLS, _constant_slices, copy),
    _avoiding(Fault.CROSSED_READS, lambda graph: crossed_reads(graph, _REDUCING), fence),
    _avoiding(Fault.STRIDED_SLICE_FUSION, _strided_slices, fence),
    _avoiding(Fault.IN_PLACE_WRITES, _shared_destinations, copy),
    _avoiding(Fault.OVERLAPPING_RESULTS, _copies_beside_sources, fence),
    _avoiding(Fault.MERGED_CONCATENATIONS, _shared_prefixes, copy),
    _avoiding(Fault.NAN_FOLDING, _cancelling_operands, plus_hidden_zero),
    _avoiding(Fault.WIDENED_OPERANDS, _widened_operands, fence),
    GraphPass("check-alignment", check_alignment, Fault.UNALIGNED_VIEWS, on_segments=True),
    GraphPass("avoid-lost-offsets", hide_offsets, Fault.LOST_OFFSETS, on_segments=True),
]
