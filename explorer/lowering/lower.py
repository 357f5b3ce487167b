"""Chooses, for each recorded op, the ops that the compiler is given in its place.

In order: a rule of ours; the op itself, if it is a core ATen op that the torch dialect has;
PyTorch's decomposition. An op that the compiler has rejected counts as missing from the dialect.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from explorer.graph import Graph, Kind, Op, Value, dtype_name, is_symbolic, leaves, signature
from explorer.language.calls import KernelCall
from explorer.language.codegen.executable import executable
from explorer.language.frontend.specialization import refusal
from explorer.language.kernel import Kernel
from explorer.lowering import dtypes, launches, printer, real_sizes, rules
from explorer.lowering.expansion import CannotLower, expand
from explorer.lowering.library.call import LibraryCall
from explorer.lowering.operands import is_printable_size
from explorer.lowering.python_kernels import call_in_place_of
from explorer.lowering.regions import lower_with_regions
from explorer.recording import torch_private
from explorer.recording.onnx.host_node import HostNode
from explorer.recording.ops import recurrent
from explorer.recording.shapes.symbols import Symbols, fixed_symbol
from explorer.target import Target

_MAX_EXPANSION_DEPTH = 40
_MAX_EXPANSION_OPS = 3000


@dataclass(frozen=True)
class Missing:
    """The target of an op that cannot be compiled. It does no harm if nothing needs its result."""

    reason: str


class Lowering:
    """Lowers ops for one target, and caches the result by op signature."""

    def __init__(
        self, target: Target, rejected: Mapping[Any, str], symbols: Symbols | None = None
    ) -> None:
        """`rejected` holds the compiler's error for each op signature that it refused."""
        self._target, self._rejected, self._symbols = target, rejected, symbols
        self._lowered: dict[Any, Graph] = {}

    def lower(
        self,
        op: Op,
        needed: Collection[Value],
        function: Callable[..., Any] | None = None,
        extra: Sequence[Value] = (),
    ) -> tuple[list[Op], dict[Value, Value]]:
        """Returns the ops that compute the `needed` results, and the value that each became.

        A `function` is expanded in the op's place, as `expand` does it.
        """
        if op.regions:
            self._require_supported(op)
            return lower_with_regions(op, self.lower), {x: x for x in op.results}
        if function is None:
            graph = self._graph_for(op, ())
        else:
            expansion = expand(op, function, self._target, self._symbols, extra)
            assert expansion is not None
            graph = self._lower_all(expansion, ())
        ops, results = _inlined(graph, (*extra, *op.operands), op)
        became = {old: new for old, new in zip(op.results, results, strict=True) if old in needed}
        ops = _without_dead_ops(ops, became.values())
        for lowered in ops:
            if isinstance(lowered.target, Missing):
                raise CannotLower(lowered.target.reason)
        return ops, became

    def lower_as_kernel(
        self, op: Op, needed: Collection[Value], kernel: Kernel
    ) -> tuple[list[Op], dict[Value, Value]]:
        """Lowers a call of the Python kernel in the op's place."""
        is_static = all(x.type.is_static for x in op.operands)
        symbols = None if is_static else self._symbols
        return self.lower(call_in_place_of(kernel, op, needed, symbols), needed)

    def lower_some(self, graph: Graph, is_wanted: Callable[[Op], bool]) -> Graph:
        """Lowers only the wanted ops. Checks are dropped, as there is no host to run them."""
        values, ops = {x: x for x in graph.values()}, list[Op]()
        needed = graph.used_values()
        with torch_private.plain_eager():
            for op in (x.with_operands(values.__getitem__) for x in graph.ops):
                parts, became = self.lower(op, needed) if is_wanted(op) else ([op], {})
                ops += (part for part in parts if part.kind is Kind.PURE)
                values.update(became)
        return replace(graph, ops=tuple(ops), outputs=tuple(values[x] for x in graph.outputs))

    def _graph_for(self, op: Op, tried: tuple[Any, ...]) -> Graph:
        """Returns the op's lowered graph. `tried` has the enclosing expansions, to stop cycles."""
        key = (signature(op), tried[-1:] if tried and tried[-1][0] is op.target else ())
        if key not in self._lowered:
            self._lowered[key] = self._choose(op, tried)
        return self._lowered[key]

    def _choose(self, op: Op, tried: tuple[Any, ...]) -> Graph:
        if op.kind is Kind.ASSERTION and not isinstance(op.target, torch_private.OpOverload):
            return _single_op_graph(op)
        if op.results and all(0 in result.type.shape for result in op.results):
            return replace(_single_op_graph(op), ops=())  # the runtime makes empty tensors itself
        try:
            self._require_supported(op)
            if isinstance(op.target, KernelCall):
                return self._users_kernel(op, tried)
            if isinstance(op.target, LibraryCall):
                return self._own_kernel(op, tried)
            if isinstance(op.target, printer.SelfPrinting):
                return self._unchanged(op)
            if isinstance(op.target, HostNode):
                raise CannotLower(op.target.reason)
            if not isinstance(op.target, torch_private.OpOverload):
                raise CannotLower("it has no functional form")
            return self._first_that_works(op, tried)
        except CannotLower as cannot:
            return _single_op_graph(replace(op, target=Missing(str(cannot))))

    def _users_kernel(self, op: Op, tried: tuple[Any, ...]) -> Graph:
        call = op.target
        code = executable(call.ir, self._target, is_users=True)
        for (target, *_), complaint in self._rejected.items():
            if getattr(target, "executable", None) == code:
                reason = f"IREE rejects it for {self._target.name}: {complaint}"
                raise refusal(call.ir.name, reason, [call.ir.frame])
        launch = functools.partial(launches.launch, call.name, call.ir, code)
        graph = self._expanded(op, "launch", lambda *args: launch(args), tried)
        assert graph
        return graph

    def _own_kernel(self, op: Op, tried: tuple[Any, ...]) -> Graph:
        if self._target.uses_library and signature(op) not in self._rejected:
            return self._unchanged(op)
        definition = self._expanded(op, "definition", op.target, tried)
        assert definition
        return definition

    def _first_that_works(self, op: Op, tried: tuple[Any, ...]) -> Graph:
        is_own_part = bool(tried) and tried[-1] == (op.target, "rule", tried[-1][2])
        ours = [("empty", rules.for_empty_operands(op)), ("size", real_sizes.as_tensor(op))]
        ours += [("dtypes", dtypes.normalizer(op))]
        ours += [] if is_own_part else [("rule", rules.rule_for(op, self._target))]
        for step, function in ours:
            if function and (graph := self._expanded(op, step, function, tried)):
                return graph
        try:
            return self._unchanged(op)
        except CannotLower as cannot:
            try:
                return self._decomposed(op, tried)
            except CannotLower as other:
                raise (other if str(cannot) == _NO_LOWERING else cannot) from None

    def _decomposed(self, op: Op, tried: tuple[Any, ...]) -> Graph:
        function = torch_private.DECOMPOSITIONS.get(op.target)
        graph = function and self._expanded(op, "decomposition", function, tried)
        if not graph:
            raise CannotLower(_NO_LOWERING)
        for part in graph.ops:
            if isinstance(part.target, Missing):
                raise CannotLower(part.target.reason)
        return graph

    def _expanded(
        self, op: Op, step: str, function: Callable[..., Any], tried: tuple[Any, ...]
    ) -> Graph | None:
        attempt = (op.target, step, signature(op))
        if attempt in tried or len(tried) > _MAX_EXPANSION_DEPTH:
            raise CannotLower(_NO_LOWERING)
        conditions = dict(self._symbols.conditions) if self._symbols else {}
        try:
            expansion = expand(op, function, self._target, self._symbols)
            new = self._symbols.conditions.items() - conditions.items() if self._symbols else ()
            if any(fixed_symbol(condition) is not None for _, condition in new):
                raise CannotLower("it can be compiled only for a fixed size")
        except Exception as error:  # a decomposition may refuse any case that it was not made for
            if self._symbols:
                self._symbols.conditions = conditions
            raise CannotLower(
                str(error) if isinstance(error, CannotLower) else f"{_NO_LOWERING} ({error!r})"
            ) from error
        is_loop = step == "definition" or op.target in recurrent.OPS.values()
        if expansion and len(expansion.ops) > _MAX_EXPANSION_OPS and not is_loop:
            raise CannotLower("its decomposition is too large")
        return expansion and self._lower_all(expansion, (*tried, attempt))

    def _lower_all(self, graph: Graph, tried: tuple[Any, ...]) -> Graph:
        values = {value: value for value in graph.inputs}
        ops: list[Op] = []
        for op in graph.ops:
            operands = [values[operand] for operand in op.operands]
            parts, results = _inlined(self._graph_for(op, tried), operands, op)
            ops += parts
            values.update(zip(op.results, results, strict=True))
        outputs = tuple(values[output] for output in graph.outputs)
        return Graph(graph.inputs, tuple(_without_dead_ops(ops, outputs)), outputs)

    def _unchanged(self, op: Op) -> Graph:
        if complaint := self._rejected.get(signature(op)):
            raise CannotLower(f"the compiler rejects it ({complaint})")
        if any(0 in value.type.shape for value in (*op.operands, *op.results)):
            raise CannotLower("one of its tensors is empty")
        if not all(is_printable_size(x) for x in _constants(op) if is_symbolic(x)):
            raise CannotLower("it takes a number that is computed from a dynamic size")
        if not isinstance(op.target, printer.SelfPrinting):
            if not rules.is_trusted(op) or not printer.is_in_dialect(op):
                raise CannotLower(_NO_LOWERING)
            rules.require_precise(op, self._target)
        return _single_op_graph(op)

    def _require_supported(self, op: Op) -> None:
        for value in (*op.operands, *op.results):
            if value.type.dtype not in self._target.dtypes:
                raise CannotLower(f"the device has no {dtype_name(value.type.dtype)}")
        if any(isinstance(constant, complex) for constant in _constants(op)):
            raise CannotLower("the device has no complex numbers")


_NO_LOWERING = "it has no lowering"


def _constants(op: Op) -> Iterator[Any]:
    return (x for x in leaves((op.args, *op.kwargs.values())) if type(x) is not Value)


def _single_op_graph(op: Op) -> Graph:
    """Returns a graph of just this op, with one input for each use of an operand."""
    own = op.with_operands(lambda value: Value(value.type))
    return Graph(own.operands, (own,), own.results)


def _inlined(graph: Graph, operands: Sequence[Value], origin: Op) -> tuple[list[Op], list[Value]]:
    values = dict(zip(graph.inputs, operands, strict=True))

    @functools.cache
    def named(value: Value) -> Value:
        return values.get(value) or Value(value.type)

    own = {"handles": origin.handles, "sources": origin.sources, "tier": None}
    ops = [x.with_operands(named, results=tuple(map(named, x.results)), **own) for x in graph.ops]
    return ops, [named(output) for output in graph.outputs]


def _without_dead_ops(ops: Sequence[Op], outputs: Collection[Value]) -> list[Op]:
    needed, kept = set(outputs), []
    for op in reversed(ops):
        if op.kind is Kind.ASSERTION or not needed.isdisjoint(op.results):
            kept.append(op)
            needed.update(op.operands)
    return kept[::-1]
