"""Changes to a whole lowered graph that keep IREE, or a driver, from compiling it wrongly."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from explorer.graph import Graph, Op, TensorType, Value
from explorer.lowering.crossed_reads import crossed_reads
from explorer.lowering.kernel_function import KernelFunction
from explorer.lowering.primitives import DEPTHWISE, FENCE, HIDDEN, REDUCE, SCATTER_ROWS
from explorer.recording.shapes import schemas

aten: Any = torch.ops.aten

_TILED = {
    aten.mm.default,
    aten.bmm.default,
    aten.convolution.default,
    aten.max_pool2d.default,
    DEPTHWISE,
}
_REDUCING = {*_TILED, REDUCE, aten.cumsum.default, aten.argmax.default, aten.argmin.default}
_CANCELLING = {aten.sub.Tensor, aten.div.Tensor}

Use = tuple[Op, int]  # an op, and the place of one of its operands
# The ops that compute a stand-in for a value, on behalf of the op that takes it.
Disguise = Callable[[Value, Op], list[Op]]


def with_workarounds(graph: Graph, device: str) -> Graph:
    graph = _disguised(graph, _constant_terms(graph), _plus_hidden_zero)
    graph = _disguised(graph, _constant_slices(graph), _copied)
    graph = _disguised(graph, crossed_reads(graph, _REDUCING), _fenced)
    graph = _disguised(graph, _strided_slices(graph), _fenced)
    graph = _disguised(graph, _shared_destinations(graph), _copied)
    graph = _disguised(graph, _copies_beside_sources(graph), _fenced)
    graph = _disguised(graph, _shared_beginnings(graph), _copied)
    if device == "vulkan":
        graph = _disguised(graph, _cancelling_operands(graph), _plus_hidden_zero)
        graph = _disguised(graph, _broadcast_reductions(graph), _fenced)
        graph = _disguised(graph, _widened_operands(graph), _fenced)
    return graph


def _constant_terms(graph: Graph) -> Iterator[Use]:
    """MLIR's vectorizer adds a constant once where a reduction should add it n times."""
    varying = _varying(graph)
    for op in graph.ops:
        if op.target is REDUCE and op.args[1] in ("sum", "prod") and op.args[0] not in varying:
            yield op, 0


def _constant_slices(graph: Graph) -> Iterator[Use]:
    """IREE merges the fills of two neighbouring slices, and fails if the later one lies first."""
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
    """Floats are never folded away, as integers are in `x * 0` or `x == x`."""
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
        elif op.target is SCATTER_ROWS:
            yield op, 0
        elif op.target is aten.slice_scatter.default:
            span = _Span(*op.args[2:5])
            before = spans.get(op.args[0]) if uses[op.args[0]] == 1 else None
            if before and span.lies_beside(before):
                span = _Span(span.dim, min(span.start, before.start), max(span.end, before.end))
            else:
                yield op, 0
            spans[op.results[0]] = span


class _Span(NamedTuple):
    dim: int
    start: Any
    end: Any

    def lies_beside(self, other: _Span) -> bool:
        is_fixed = all(type(n) is int and n >= 0 for n in (*self, *other))
        is_along = is_fixed and self.dim == other.dim
        return is_along and (self.start >= other.end or self.end <= other.start)


def _copies_beside_sources(graph: Graph) -> Iterator[Use]:
    """If one kernel made both that copy and the slice to go into it, it would write them to the
    same memory, in any order."""
    producers = graph.producers()
    for op in graph.ops:
        if op.target is aten.slice_scatter.default:
            made_by = producers[op.args[0]]
            if made_by.target is aten.where.self:
                yield made_by, 1


def _shared_beginnings(graph: Graph) -> Iterator[Use]:
    """A concatenation is a run of writes too. IREE merges the equal beginnings of two that have one
    size, as in a GRU's gradients, and then lets both write their ends into the one."""
    sizes = set()
    for op in graph.ops:
        if op.target is aten.cat.default:
            if op.results[0].type.numel in sizes:
                yield op, 0
            sizes.add(op.results[0].type.numel)


def _cancelling_operands(graph: Graph) -> Iterator[Use]:
    """Vulkan drivers fold `x * 0`, `x - x` and `x / x`, which loses a NaN."""
    zeros: set[Value] = set()
    for op in graph.ops:
        if op.target is aten.mul.Tensor and op.results[0].type.dtype.is_floating_point:
            yield from ((op, place) for place, x in enumerate(op.operands) if x in zeros)
        if op.target in _CANCELLING and op.args[0] is op.args[1]:
            yield op, 1
        is_literal_zero = op.target is aten.scalar_tensor.default and op.args[0] == 0
        if is_literal_zero or (op.operands and zeros.issuperset(op.operands)):
            zeros.update(op.results)


def _broadcast_reductions(graph: Graph) -> Iterator[Use]:
    """For SPIR-V, a reduction fused with a consumer that broadcasts it is wrong at some sizes.

    So is one that reads a broadcast tensor of a narrow type.
    """
    reduced: set[Value] = set()
    for op in graph.ops:
        if op.target in _REDUCING or _widens(op):
            reduced.update(op.results)
        elif op.target is not FENCE:
            for place, x in enumerate(op.operands):
                if x in reduced and all(y.type.numel == x.type.numel for y in op.results):
                    reduced.update(op.results)
                elif x in reduced:
                    yield op, place


def _widens(op: Op) -> bool:
    is_cast = op.target is aten.to.dtype
    return is_cast and op.args[0].type.dtype.itemsize < 4 <= op.results[0].type.dtype.itemsize


def _widened_operands(graph: Graph) -> Iterator[Use]:
    """IREE fuses what widens a tensor into a matmul, a convolution or a pool, as in
    `ints.float() @ w`. For SPIR-V the result is wrong at some sizes."""
    read = {value: _bits(value) for value in graph.inputs}  # the widest tensor that it is made of
    for op in graph.ops:
        if op.target in _TILED:
            yield from ((op, place) for place, x in enumerate(op.operands) if read[x] < _bits(x))
        for result in op.results:
            if op.target in _REDUCING or op.target is FENCE:
                read[result] = _bits(result)
            else:
                whole = (read[x] for x in op.operands if not _is_spread(x, result, op))
                read[result] = max(whole, default=0)


def _bits(value: Value) -> int:
    return 1 if value.type.dtype == torch.bool else 8 * value.type.dtype.itemsize


def _is_spread(operand: Value, result: Value, op: Op) -> bool:
    """Whether the op repeats the operand's elements."""
    is_elementwise = op.target is aten.broadcast_to.default or schemas.is_pointwise(op.target)
    return is_elementwise and operand.type.numel != result.type.numel


def _disguised(graph: Graph, uses: Iterable[Use], disguise: Disguise) -> Graph:
    places: dict[Op, list[int]] = collections.defaultdict(list)
    for op, place in uses:
        places[op].append(place)
    ops: list[Op] = []
    for op in graph.ops:
        operands = list(op.operands) if op in places else []
        for place in sorted(places.get(op, ())):
            ops += disguise(operands[place], op)
            (operands[place],) = ops[-1].results
        ops.append(op.taking(operands) if operands else op)
    return replace(graph, ops=tuple(ops))


def _part(origin: Op, name: str, target: Any, args: tuple[Any, ...], type: TensorType) -> Op:
    results = (Value(type),)
    return replace(origin, name=name, target=target, args=args, kwargs={}, results=results)


def _fenced(value: Value, origin: Op) -> list[Op]:
    return [_part(origin, FENCE.name, FENCE, (value,), value.type)]


def _hidden_zero(dtype: torch.dtype, origin: Op) -> list[Op]:
    scalar = TensorType((), dtype)
    if dtype == torch.uint8:  # the torch dialect would fold it to a signed literal, and refuse that
        wide = _hidden_zero(torch.int32, origin)
        arguments = (*wide[-1].results, dtype, False, False, None)
        return [*wide, _part(origin, "aten.to.dtype", aten.to.dtype, arguments, scalar)]
    zero = _part(origin, "aten.scalar_tensor", aten.scalar_tensor.default, (0,), scalar)
    return [zero, _part(origin, HIDDEN.name, HIDDEN, zero.results, scalar)]


def _plus_hidden_zero(value: Value, origin: Op) -> list[Op]:
    """The compiler cannot see the zero, so the sum is not a constant to it."""
    zero = _hidden_zero(value.type.dtype, origin)
    terms = (value, *zero[-1].results)
    return [*zero, _part(origin, "aten.add.Tensor", aten.add.Tensor, terms, value.type)]


def _copied(value: Value, origin: Op) -> list[Op]:
    """A choice that always falls on the value: a copy that the compiler cannot leave out."""
    zero, hidden = _hidden_zero(torch.int32, origin)
    truth = TensorType((), torch.bool)
    holds = _part(origin, "aten.eq.Tensor", aten.eq.Tensor, zero.results + hidden.results, truth)
    other = _hidden_zero(value.type.dtype, origin)
    choices = (*holds.results, value, *other[-1].results)
    choice = _part(origin, "aten.where.self", aten.where.self, choices, value.type)
    return [zero, hidden, holds, *other, choice]
