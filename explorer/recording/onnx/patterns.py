"""Finds the layers that exporters spell out in small nodes, and records each as PyTorch's one op,
so that it gets the same kernel and the same box in a figure as in a traced model.

A pattern is tried at its last node. The earlier nodes have been recorded by then, and their ops
drop out of the graph unless something else uses them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import functional

from explorer.recording.onnx import sizes
from explorer.recording.onnx.nodes import Body, OnnxNode
from explorer.recording.onnx.ops.layers import linear
from explorer.recording.onnx.ops.reductions import log_softmax, softmax_axis
from explorer.recording.onnx.ops.registry import widened
from explorer.recording.onnx.values import Constant, as_tensor

Record = Callable[[], torch.Tensor]
_MASK_DEPTH = 64  # nodes that are searched for an infinity


class _NoMatch(Exception):
    pass


def _require(holds: Any) -> None:
    if not holds:
        raise _NoMatch


class Matcher:
    """Looks back from a node. `nodes` collects those that the match has passed through."""

    def __init__(self, body: Body, values: Mapping[str, Any]) -> None:
        self.producers, self.values, self.nodes = body.producers, values, list[OnnxNode]()

    def match(self, node: OnnxNode) -> Record | None:
        for pattern in _PATTERNS.get(node.op, ()):
            self.nodes = []
            try:
                return pattern(self, node.outputs[0])
            except _NoMatch:
                continue
        return None

    def maker(self, name: str) -> OnnxNode | None:
        """Returns the node that computes a value, behind any that only hand it on."""
        node = self.producers.get(name)
        while (
            node and node.inputs and self.values.get(name, self) is self.values.get(node.inputs[0])
        ):
            node = self.producers.get(name := node.inputs[0])
        return node

    def is_op(self, name: str, *ops: str) -> bool:
        return (node := self.maker(name)) is not None and node.op in ops

    def node(self, name: str, op: str) -> OnnxNode:
        _require(self.is_op(name, op))
        self.nodes.append(node := self.maker(name))  # type: ignore[arg-type]
        return node  # type: ignore[return-value]

    def inputs(self, name: str, op: str) -> list[str]:
        return self.node(name, op).inputs

    def either_order(self, name: str, op: str, is_first: Callable[[str], Any]) -> tuple[str, str]:
        a, b = self.inputs(name, op)
        _require(is_first(a) or is_first(b))
        return (a, b) if is_first(a) else (b, a)

    def number(self, name: str) -> float | None:
        value = self.values.get(name)
        is_single = isinstance(value, Constant) and value.shape in ((), (1,))
        return value.elements[0] if is_single else None  # type: ignore[union-attr]

    def plus_number(self, name: str) -> tuple[str, Any]:
        constant, other = self.either_order(name, "Add", lambda x: self.number(x) is not None)
        return other, self.number(constant)

    def factors(self, name: str, most: int = 1) -> tuple[list[str], float]:
        """Returns at most so many tensors, and a number, whose product the value is."""
        if (node := self.maker(name)) and node.op in ("Mul", "Div"):
            a, b = (
                node.inputs
                if node.op == "Div" or not self.number(node.inputs[0])
                else node.inputs[::-1]
            )
            if (number := self.number(b)) and math.isfinite(number):
                self.nodes.append(node)
                names, scale = self.factors(a, most)
                return names, scale * number if node.op == "Mul" else scale / number
            if node.op == "Mul" and most > 1:
                self.nodes.append(node)
                (left, p), (right, q) = self.factors(a), self.factors(b)
                return left + right, p * q
        return [name], 1.0

    def is_scaled(self, name: str, x: str, scale: float) -> bool:
        (base,), own = self.factors(name)
        return self.are_same(base, x) and math.isclose(own, scale, rel_tol=1e-6)

    def are_same(self, a: str, b: str) -> bool:
        return self.values[a] is self.values[b]

    def tensor(self, name: str) -> torch.Tensor:
        return as_tensor(self.values[name])

    def shape(self, name: str) -> tuple[Any, ...]:
        return tuple(self.values[name].shape)

    def is_float(self, name: str) -> bool:
        return self.values[name].dtype.is_floating_point


def _linear(m: Matcher, name: str) -> Record:
    product, bias = m.either_order(name, "Add", lambda x: m.is_op(x, "MatMul"))
    x, matrix = m.inputs(product, "MatMul")
    _require(isinstance(m.values[matrix], Constant) and isinstance(m.values[bias], Constant))
    _require(len(m.shape(matrix)) == 2 and m.shape(bias) == m.shape(matrix)[1:] and m.is_float(x))
    return lambda: linear(m.tensor(x), m.tensor(matrix), m.tensor(bias))


def _reduced(m: Matcher, name: str, op: str) -> tuple[str, Any]:
    """Returns the operand and the only axis of a reduction that keeps its dimensions."""
    node = m.node(name, op)
    axes = node.attributes.get("axes") or [m.number(x) for x in node.inputs[1:]]
    _require(len(axes) == 1 and axes[0] is not None and node.attributes.get("keepdims", 1))
    return node.inputs[0], axes[0]


def _mean_of_rows(m: Matcher, name: str) -> str:
    x, axis = _reduced(m, name, "ReduceMean")
    _require(axis in (-1, len(m.shape(x)) - 1))
    return x


def _log_softmax(m: Matcher, name: str) -> Record:
    x, normalizer = m.inputs(name, "Sub")
    powers, axis = _reduced(m, m.inputs(normalizer, "Log")[0], "ReduceSum")
    _require(m.are_same(m.inputs(powers, "Exp")[0], x))
    return lambda: log_softmax(m.tensor(x), axis)


def _centred(m: Matcher, name: str) -> str:
    x, mean = m.inputs(name, "Sub")
    _require(m.are_same(_mean_of_rows(m, mean), x))
    return x


def _layer_norm(m: Matcher, name: str) -> Record:
    """Matches (x - mean) / sqrt(variance + epsilon), perhaps times a weight and plus a bias."""
    weight = bias = None
    if m.is_op(name, "Add"):
        name, bias = m.either_order(name, "Add", lambda x: m.is_op(x, "Mul"))
    if m.is_op(name, "Mul"):
        name, weight = m.either_order(name, "Mul", lambda x: m.is_op(x, "Div"))
    centred, deviation = m.inputs(name, "Div")
    variance, epsilon = m.plus_number(m.inputs(deviation, "Sqrt")[0])
    squares = _mean_of_rows(m, variance)
    base, other = m.inputs(squares, "Pow" if m.is_op(squares, "Pow") else "Mul")
    _require(m.number(other) == 2 if m.is_op(squares, "Pow") else m.are_same(base, other))
    x = _centred(m, centred)
    _require(m.are_same(_centred(m, base), x) and m.is_float(x))
    row = m.shape(x)[-1:]
    _require(isinstance(row[0], int))
    _require(all(sizes.are_same(m.shape(each), row) for each in (weight, bias) if each))
    affine = [m.tensor(each) if each else None for each in (weight, bias)]
    return lambda: functional.layer_norm(m.tensor(x), row, affine[0], affine[1], epsilon)


def _gelu(m: Matcher, name: str) -> Record:
    """Matches x / 2 * (1 + erf(x / sqrt(2))), or its approximation by tanh."""
    factors, scale = m.factors(name, most=2)
    _require(len(factors) == 2 and scale == 0.5)

    def is_gate(each: str) -> bool:
        node = m.maker(each)
        return bool(
            node and node.op == "Add" and any(m.is_op(x, "Erf", "Tanh") for x in node.inputs)
        )

    x, gate = factors if is_gate(factors[1]) else factors[::-1]
    curve, one = m.plus_number(gate)
    _require(one == 1)
    if m.is_op(curve, "Erf"):
        _require(m.is_scaled(m.inputs(curve, "Erf")[0], x, math.sqrt(0.5)))
        return lambda: functional.gelu(m.tensor(x))
    (inner,), scale = m.factors(m.inputs(curve, "Tanh")[0])
    _, cubic = m.either_order(inner, "Add", lambda each: m.are_same(each, x))
    (cube,), coefficient = m.factors(cubic)
    base, exponent = m.inputs(cube, "Pow")
    _require(m.are_same(base, x) and m.number(exponent) == 3)
    _require(math.isclose(scale, math.sqrt(2 / math.pi), rel_tol=1e-6))
    _require(math.isclose(coefficient, 0.044715, rel_tol=1e-6))
    return lambda: functional.gelu(m.tensor(x), approximate="tanh")


def _silu(m: Matcher, name: str) -> Record:
    gate, x = m.either_order(name, "Mul", lambda each: m.is_op(each, "Sigmoid"))
    _require(m.are_same(m.inputs(gate, "Sigmoid")[0], x))
    return lambda: functional.silu(m.tensor(x))


def _attention(m: Matcher, name: str) -> Record:
    """Matches softmax(query @ key.mT * scale + mask) @ value, each split into heads."""
    weights, value = m.inputs(name, "MatMul")
    is_cleared = None
    if m.is_op(weights, "Where"):
        is_cleared, zero, weights = m.inputs(weights, "Where")
        _require(m.number(zero) == 0)
    softmax, mask = m.node(weights, "Softmax"), None
    _require(softmax_axis(softmax) in (-1, 3))
    if m.is_op(scores := softmax.inputs[0], "Add"):
        scores, mask = m.either_order(
            scores, "Add", lambda x: m.is_op(m.factors(x)[0][0], "MatMul")
        )
    _require(not is_cleared or _marks_masked_rows(m, is_cleared, weights, mask))
    (product,), scale = m.factors(scores)
    ((query,), query_scale), ((keys,), key_scale) = map(m.factors, m.inputs(product, "MatMul"))
    shapes = [m.shape(x) for x in (query, keys, value)]
    _require(all(len(x) == 4 and sizes.are_same(x[:2], shapes[0][:2]) for x in shapes))
    _require(sizes.are_same([shapes[0][3], shapes[1][3]], [shapes[1][2], shapes[2][2]]))
    _require(sizes.are_same([shapes[0][3]], [shapes[2][3]]) and isinstance(shapes[0][3], int))
    _require(m.is_float(query) and sizes.are_same(m.shape(weights), m.shape(product)))
    pairs = zip(m.shape(mask)[::-1], m.shape(product)[::-1], strict=False) if mask else ()
    _require(all(sizes.is_one(a) or sizes.are_same([a], [b]) for a, b in pairs))
    may_give_nan = mask and not is_cleared and any(_infinities_behind(m, mask))
    key = _transposed(m, keys)

    def record() -> torch.Tensor:
        bias = sizes.reshaped(m.tensor(mask), [1, 1, 1, 1, *m.shape(mask)][-4:]) if mask else None
        q, k, v, wide_bias = map(widened, (m.tensor(query), key(), m.tensor(value), bias))
        y = functional.scaled_dot_product_attention(
            q, k, v, wide_bias, scale=scale * query_scale * key_scale
        ).to(m.values[query].dtype)
        # PyTorch gives zeros for a row that is masked by -inf throughout, and a softmax NaN.
        return y + bias.amax(-1, keepdim=True) * 0 if may_give_nan else y  # type: ignore[union-attr]

    return record


def _marks_masked_rows(m: Matcher, name: str, weights: str, mask: str | None) -> bool:
    """PyTorch's exporter finds a wholly masked row by its NaNs, and ONNX by the mask's maximum."""
    if m.is_op(name, "IsNaN"):
        return m.are_same(m.inputs(name, "IsNaN")[0], weights)
    largest, limit = m.inputs(name, "Equal")
    rows, axis = _reduced(m, largest, "ReduceMax")
    return bool(mask and m.are_same(rows, mask) and axis == -1 and m.number(limit) == -math.inf)


def _transposed(m: Matcher, name: str) -> Record:
    """Undoes the swap of a key's last two axes, which PyTorch's exporter makes in three nodes."""
    if m.is_op(name, "Reshape") and m.is_op(inner := m.inputs(name, "Reshape")[0], "Transpose"):
        swap = m.node(inner, "Transpose")
        if swap.attributes.get("perm") == [0, 2, 1] and m.is_op(swap.inputs[0], "Reshape"):
            key, (batch, heads, depth, count) = (
                m.inputs(swap.inputs[0], "Reshape")[0],
                m.shape(name),
            )
            fits = sizes.are_same(m.shape(swap.inputs[0])[1:], [count, depth])
            if fits and sizes.are_same(m.shape(key), [batch, heads, count, depth]):
                return lambda: m.tensor(key)
    if m.is_op(name, "Transpose") and (
        order := (swap := m.node(name, "Transpose")).attributes.get("perm")
    ):
        return lambda: m.tensor(swap.inputs[0]).permute(*order[:2], order[3], order[2])
    return lambda: m.tensor(name).mT.contiguous()


def _infinities_behind(m: Matcher, name: str) -> Iterator[str]:
    """Yields the values of floats behind a mask that are infinite, or that a caller provides."""
    queue = [name]
    for each in queue:
        value, node = m.values.get(each), m.producers.get(each)
        if value is None or not getattr(value, "dtype", torch.float32).is_floating_point:
            continue
        if isinstance(value, Constant):
            yield from [each] * (not value.is_finite)
        elif node is None or len(queue) > _MASK_DEPTH or node.op in ("Log", "ConstantOfShape"):
            yield each
        else:
            queue += (x for x in node.reads if x not in queue)


_PATTERNS: dict[str, tuple[Callable[[Matcher, str], Record], ...]] = {
    "Add": (_linear, _layer_norm),
    "Mul": (_layer_norm, _gelu, _silu),
    "Div": (_layer_norm, _gelu),
    "Sub": (_log_softmax,),
    "MatMul": (_attention,),
}
