"""Fuses the elementwise ops after one of our kernels into it: a bias, a residual, an activation."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from explorer.graph import Graph, Op, Value
from explorer.kernels import epilogue
from explorer.kernels.epilogue import Operand, Step
from explorer.lowering.library.call import LibraryCall
from explorer.lowering.passes.rewriter import Rewriter, aten, is_reshape
from explorer.target import Target

_LONGEST = 16  # ops
_MOST_EXTRAS = 10  # Vulkan promises few bindings
_ON_TENSORS = "add sub mul div"
_ACTIVATIONS = "neg relu clamp hardtanh hardsigmoid hardswish leaky_relu sigmoid tanh silu gelu"
_WITH_DEFAULTS = "elu softplus mish"  # whose formulas lack further options
FORMULAS = {
    getattr(getattr(aten, name), overload): getattr(epilogue, name.upper())
    for names, overload in (
        (_ON_TENSORS, "Tensor"),
        (f"{_ACTIVATIONS} {_WITH_DEFAULTS} threshold_backward", "default"),
        ("pow", "Tensor_Scalar"),
    )
    for name in names.split()
}


def fuse_epilogues(graph: Graph, target: Target) -> Graph:
    """The fused kernel takes the place of the last op, by which all its operands are there."""
    new, places = Rewriter(graph), {op: n for n, op in enumerate(graph.ops)}
    chains: dict[Op, list[Op]] = {}
    taken: set[Op] = set()
    # Where two kernels meet in a sum, the later one takes it.
    for op in reversed(graph.ops):
        if isinstance(op.target, LibraryCall) and op.target.columns:
            chain = _closed(new, list(_followers(new, op, places, taken)))
            taken.update(chain)
            if len(chain) > 1:
                chains[chain[-1]] = chain
    return new.run(lambda op: _fused(new, chains[op]) if op in chains else None)


def _followers(new: Rewriter, kernel: Op, places: Mapping[Op, int], taken: set[Op]) -> Iterator[Op]:
    """The kernel, and in order the ops that it could compute, up to the first that it cannot."""
    inside: set[Value] = set()
    waiting, ops, extras = [places[kernel]], new.graph.ops, set[Value]()
    while waiting and len(inside) < _LONGEST:
        if (op := ops[heapq.heappop(waiting)]).results and op.results[0] in inside:
            continue
        if op is not kernel and (op in taken or not _is_fusible(op, kernel, inside)):
            return
        extras.update(x for x in op.operands if op is not kernel and x not in inside)
        if len(extras) > _MOST_EXTRAS:
            return
        yield op
        inside.add(op.results[0])
        for user in filter(None, new.users[op.results[0]]):
            heapq.heappush(waiting, places[user])


def _is_fusible(op: Op, kernel: Op, inside: set[Value]) -> bool:
    if not op.is_rewritable or not (op.target in FORMULAS or is_reshape(op)):
        return False
    result, columns = op.results[0].type, kernel.target.columns
    if is_reshape(op):
        return True
    if op.kwargs.keys() - {"approximate"} or result.numel != kernel.results[0].type.numel:
        return False
    if op.name.split(".")[1] in _WITH_DEFAULTS.split() and len(op.args) > 1:
        return False
    if op.target is aten.pow.Tensor_Scalar and op.args[1] not in (2, 3):
        return False

    def suits(x: Any) -> bool:
        if type(x) is not Value:
            return x is None or (type(x) in (int, float) and not math.isnan(x))
        is_row = x.type.numel == columns and x.type.shape[-1:] == result.shape[-1:] == (columns,)
        is_whole = x.type.numel == result.numel
        return x.type.dtype == torch.float32 and (is_whole or (is_row and x not in inside))

    return type(op.args[0]) is Value and all(map(suits, op.args))


def _closed(new: Rewriter, chain: Sequence[Op]) -> list[Op]:
    """As much of the chain as needs no result stored but its last. It ends in real work."""
    for end in range(len(chain), 1, -1):
        kept = chain[:end]
        users = (user for op in kept[:-1] for user in new.users[op.results[0]])
        if not is_reshape(kept[-1]) and set(kept).issuperset(users):
            return list(kept)
    return list(chain[:1])


def _fused(new: Rewriter, chain: Sequence[Op]) -> Value:
    kernel, *followers = new.origins = chain
    known, call = {kernel.results[0]: Operand("step", 0)}, kernel.target
    steps: list[Step] = []
    extras: list[Value] = []
    for op in followers:
        for x in (x for x in op.operands if x not in known):
            known[x] = Operand("row" if x.type.numel == call.columns else "whole", len(extras))
            extras.append(x)
        if is_reshape(op):
            known[op.results[0]] = known[op.args[0]]
        else:
            args = (known[x] if type(x) is Value else x for x in (*op.args, *op.kwargs.values()))
            steps.append(Step(FORMULAS[op.target], tuple(args)))
            known[op.results[0]] = Operand("step", len(steps))
    result = chain[-1].results[0].type
    flops = call.flops[0] + len(steps) * result.numel, call.flops[1]
    fused = replace(call, parameters={**call.parameters, "epilogue": tuple(steps)}, flops=flops)
    return new.emit(fused, *kernel.args[:-1], tuple(extras), shape=result.shape, gives=result.dtype)
