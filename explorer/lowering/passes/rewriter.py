"""The builder that our own passes use: it copies a graph op by op, and emits replacements."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from explorer.graph import Dim, Graph, Op, TensorType, Value, exact, map_leaves
from explorer.graph.sizes import symbols_of
from explorer.recording.shapes import schemas
from explorer.recording.torch_private import OpOverload, op_name

aten: Any = torch.ops.aten

RESHAPES = {
    *(aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.clone.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.alias.default),
}

Results = tuple[Value | None, ...]  # replacements for an op's results; None keeps one


def arguments(op: Op) -> dict[str, Any]:
    """Returns the op's arguments by name, with defaults filled in."""
    return schemas.bind(op.target, op.args, op.kwargs)


def permutation(op: Op) -> tuple[int, ...] | None:
    """Returns the permutation of a transpose or a permute, and None for any other op."""
    if op.target not in (aten.permute.default, aten.t.default, aten.transpose.int):
        return None
    if not (rank := len(op.results[0].type.shape)):
        return ()
    if op.target is aten.permute.default:
        return tuple(d % rank for d in op.args[1])
    a, b = (d % rank for d in op.args[1:] or (0, 1))
    return tuple({a: b, b: a}.get(d, d) for d in range(rank))


def is_reshape(op: Op) -> bool:
    """Returns whether the op's result has its operand's elements in the same order."""
    if order := permutation(op):
        moved = [d for d in order if op.args[0].type.shape[d] != 1]
        return moved == sorted(moved)
    return op.target in RESHAPES


def typical(size: Dim) -> int:
    """Returns the size that heuristics assume: a dynamic dimension counts as 192."""
    return size if isinstance(size, int) else int(size.subs(dict.fromkeys(size.free_symbols, 192)))


class Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.ops = graph, list[Op]()
        self.origins: Sequence[Op] = ()  # the ops whose handles and sources new ops get
        self._makers = graph.producers()
        self._made: dict[Any, Value] = {}

    def run(self, rewrite: Callable[[Op], Value | Results | None]) -> Graph:
        """Calls `rewrite` on each op, and replaces the op's results with the values that it
        returns, if any; a single value is for the first. Constant ops are left for
        `fold-constants`. Returns the original graph if nothing was replaced."""
        is_changed = False
        for op in self.graph.ops:
            self.origins = (op,)
            is_open = op.is_rewritable and _is_nonempty(op) and not self.is_constant(op.results[0])
            if is_open and (values := rewrite(op)) is not None:
                self._replace(op, values if isinstance(values, tuple) else (values,))
                is_changed = True
            else:
                self.ops.append(op)
        return pruned(replace(self.graph, ops=tuple(self.ops))) if is_changed else self.graph

    @functools.cached_property
    def users(self) -> dict[Value, list[Op | None]]:
        """The ops that take each value. None marks a use as an output of the graph."""
        found: dict[Value, list[Op | None]] = collections.defaultdict(list)
        for op in self.graph.ops:
            for operand in op.operands:
                found[operand].append(op)
        for output in self.graph.outputs:
            found[output].append(None)
        return found

    def gives_only_first(self, op: Op) -> bool:
        return not any(self.users[x] for x in op.results[1:])

    @functools.cached_property
    def _constants(self) -> set[Value]:
        return constant_values(self.graph)

    def is_constant(self, *values: Value | None) -> bool:
        return all(x is None or x in self._constants for x in values)

    def maker(self, value: Value) -> Op | None:
        """Returns the op that produces the value, if a pass may rewrite that op."""
        op = self._makers.get(value)
        return op if op and op.is_rewritable else None

    def only_maker(self, value: Value) -> Op | None:
        """Returns the value's maker, if the value has just one use."""
        return self.maker(value) if len(self.users[value]) == 1 else None

    def emit(
        self,
        target: Any,
        *args: Any,
        shape: Iterable[Dim],
        gives: torch.dtype | None = None,
        **kwargs: Any,
    ) -> Value:
        """Adds an op and returns its result, whose dtype is `gives`, or else the first operand's.
        An identical op that was emitted before is reused."""
        name = op_name(target) if isinstance(target, OpOverload) else target.name
        op = Op(name, args, (), kwargs, target)
        type = TensorType(tuple(shape), gives or op.operands[0].type.dtype)
        if (key := (target, map_leaves(exact, (args, *kwargs.items())), type)) not in self._made:
            self._made[key] = self.add(replace(op, results=(Value(type),)))
        return self._made[key]

    def add(self, op: Op) -> Value:
        handles = tuple(sorted({handle for x in self.origins for handle in x.handles}))
        sources = tuple(dict.fromkeys(source for x in self.origins for source in x.sources))
        self.ops.append(replace(op, handles=handles, sources=sources))
        self._makers.update(dict.fromkeys(op.results, self.ops[-1]))
        return op.results[0]

    def reshape(self, x: Value, *shape: Dim) -> Value:
        if shape == x.type.shape:
            return x
        return self.emit(aten.view.default, x, shape, shape=shape)

    def with_rank(self, x: Value, rank: int) -> Value:
        """Adds leading dimensions of size 1, as broadcasting does."""
        return self.reshape(x, *[1] * (rank - len(x.type.shape)), *x.type.shape)

    def permute(self, x: Value, *dims: int) -> Value:
        """Emits a permute, merged with the one that produces `x` if there is one."""
        if (maker := self.maker(x)) and (earlier := permutation(maker)):
            return self.permute(maker.args[0], *(earlier[d] for d in dims))
        if list(dims) == sorted(dims):
            return x
        return self.emit(aten.permute.default, x, dims, shape=(x.type.shape[d] for d in dims))

    def channels_last(self, x: Value) -> Value:
        return self.permute(x, 0, *range(2, len(x.type.shape)), 1)

    def channels_first(self, x: Value) -> Value:
        last = len(x.type.shape) - 1
        return self.permute(x, 0, last, *range(1, last))

    def narrow(self, x: Value, dim: int, start: int, length: Dim) -> Value:
        if start == 0 and length == x.type.shape[dim]:
            return x
        shape = (length if d == dim else n for d, n in enumerate(x.type.shape))
        return self.emit(aten.slice.Tensor, x, dim, start, start + length, shape=shape)

    def pad(self, x: Value, *shape: Dim) -> Value:
        """Pads the end of each dimension with zeros, up to this shape."""
        if shape == x.type.shape:
            return x
        more = [n - have for n, have in zip(shape, x.type.shape, strict=True)]
        amounts = tuple(int(n) for after in reversed(more) for n in (0, after))
        return self.emit(aten.constant_pad_nd.default, x, amounts, shape=shape)

    def cat(self, parts: Sequence[Value], dim: int) -> Value:
        shape = list(parts[0].type.shape)
        shape[dim] = sum(x.type.shape[dim] for x in parts)
        return self.emit(aten.cat.default, tuple(parts), dim, shape=shape)

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        if x.type.dtype == dtype:
            return x
        return self.emit(aten._to_copy.default, x, shape=x.type.shape, gives=dtype, dtype=dtype)

    def pointwise(self, target: Any, x: Value, *others: Any) -> Value:
        """Emits an elementwise op whose other operands broadcast to the shape of `x`."""
        return self.emit(target, x, *others, shape=x.type.shape)

    def _replace(self, op: Op, values: Results) -> None:
        """Keeps the op for the results that are not replaced, unless nothing uses those."""
        present = (x for n, x in enumerate(values) if n not in op.absent)
        pairs = zip(op.results, present, strict=False)
        replaced = {old: new for old, new in pairs if new is not None}
        for result, value in replaced.items():
            self._define(result, value)
        if any(self.users[x] for x in op.results if x not in replaced):
            left = (Value(x.type) if x in replaced else x for x in op.results)
            self.ops.append(replace(op, results=tuple(left)))

    def _define(self, result: Value, value: Value) -> None:
        """Makes `result` hold the value, by cloning its producer, which is pruned if unused."""
        value = self.reshape(value, *result.type.shape)
        if not (self.ops and self.ops[-1].results == (value,)):
            value = self.emit(aten.alias.default, value, shape=value.type.shape)
        self.ops.append(replace(self._makers[value], results=(result,)))
        self._makers[result] = self.ops[-1]


def _is_nonempty(op: Op) -> bool:
    """Returns whether the op has results and no empty tensor. Lowering has rules for those."""
    return bool(op.results) and not any(0 in x.type.shape for x in (*op.operands, op.results[0]))


def constant_values(graph: Graph) -> set[Value]:
    """Returns the values that are the same in every call. Custom ops may keep state, so their
    results never count."""
    found = set(graph.constants)
    for op in graph.ops:
        is_own = op.is_rewritable and op.name.startswith(("aten.", "quantized_decomposed."))
        if is_own and found.issuperset(op.operands) and not symbols_of(op):
            found.update(op.results)
    return found


def pruned(graph: Graph) -> Graph:
    """Returns the graph without dead ops."""
    needed, kept = set(graph.outputs), []
    for op in reversed(graph.ops):
        if not op.is_rewritable or not needed.isdisjoint(op.results):
            kept.append(op)
            needed.update(op.operands)
    return replace(graph, ops=tuple(reversed(kept)))
