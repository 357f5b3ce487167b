"""Gives each recorded op to the first tier that can take it: a kernel, the compiler, the host."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from explorer.graph import Graph, Kind, Op, TensorType, Tier, Value, leaves
from explorer.language.calls import KernelCall
from explorer.language.kernel import Kernel
from explorer.lowering import kernel_function, lifting
from explorer.lowering.expansion import CannotLower, opaque, torch_shape
from explorer.lowering.kernel_function import KernelFunction
from explorer.lowering.kernels import Kernels
from explorer.lowering.lifting import LiftedNumbers
from explorer.lowering.lower import Lowering
from explorer.recording import host
from explorer.recording.host import Builtin
from explorer.recording.onnx.host_node import HostNode
from explorer.recording.ops.guards import GUARD


@dataclass
class Assignment:
    """The ops to run, in order. Those whose tier is HOST are recorded ops, or checks."""

    at_load: list[Op] = field(default_factory=list)  # eager PyTorch runs these once
    ops: list[Op] = field(default_factory=list)
    values: dict[Value, Value] = field(default_factory=dict)
    tiers: dict[int, Tier] = field(default_factory=dict)
    fallbacks: dict[int, str] = field(default_factory=dict)

    unfit_kernels: dict[int, str] = field(default_factory=dict)


def with_settled_tiers(
    graph: Graph, given: Kernels, lifted: LiftedNumbers, kept: Collection[int]
) -> Graph:
    """Sets the tier of each op that has a kernel, has lifted numbers or is `kept`, so that no pass
    rewrites it."""

    def settled(op: Op) -> Op:
        is_given = op.handle not in lifted.offsets and given.for_op(op) is not None
        if is_given or isinstance(op.target, KernelCall):
            return replace(op, tier=Tier.KERNEL)
        is_kept = op.handle in lifted.offsets or op.handle in kept
        return replace(op, tier=Tier.COMPILED) if is_kept else op

    return replace(graph, ops=tuple(map(settled, graph.ops)))


def assign(
    graph: Graph,
    lowering: Lowering,
    given: Kernels,
    lifted: LiftedNumbers,
    refused: Mapping[int, str],
) -> Assignment:
    """Lowers each op in the first tier that takes it. `refused` ops go straight to the host."""
    needed, early = graph.used_values(), set(graph.ancestors(graph.at_load))
    done = Assignment(values={value: value for value in graph.inputs})
    for recorded in graph.ops:
        op = recorded.with_operands(done.values.__getitem__)
        if recorded in early or (op.target is GUARD and graph.at_load.issuperset(op.operands)):
            done.at_load.append(replace(op, tier=Tier.HOST))
            done.values.update((x, x) for x in op.results)
            continue
        kernel: Any = given.for_op(op) if op.tier is Tier.KERNEL else None
        runs_in_python = callable(kernel) and not isinstance(kernel, Kernel)
        try:
            if runs_in_python:
                raise CannotLower("its kernel is a Python function")
            if isinstance(op.target, HostNode):
                raise CannotLower(op.target.reason)
            if op.kind is Kind.DATA_DEPENDENT:
                raise CannotLower(_why_it_ran_at_once(op))
            is_hosts = isinstance(op.target, Builtin) and not op.regions
            if op.kind in (Kind.RANDOM, Kind.PYTHON) or is_hosts:
                raise CannotLower()
            if op.handle in refused:
                raise CannotLower(refused[op.handle])
            tier, parts, became = _lowered(op, needed, lowering, kernel, lifted, done)
        except CannotLower as refusal:
            tier = Tier.KERNEL if runs_in_python else Tier.HOST
            target = _on_copies(kernel) if runs_in_python else op.target
            parts, became = [replace(op, target=target, tier=Tier.HOST)], {v: v for v in op.results}
            if refusal.args or op.kind is Kind.PYTHON:
                done.fallbacks[op.handle] = str(refusal)
        done.ops += [p if p.kind is Kind.PURE else replace(p, tier=Tier.HOST) for p in parts]
        done.values.update(became)
        # Ops that a pass made share their handles, and one on the host must not be hidden.
        done.tiers |= {
            x: tier for x in op.handles if done.tiers.get(x, Tier.COMPILED) is Tier.COMPILED
        }
        if kernel is not None and tier is Tier.HOST:
            done.unfit_kernels.setdefault(
                op.handle, "a compiled kernel cannot take a host op's place"
            )
    for op in graph.all_ops[len(graph.ops) :]:
        if given.for_op(op) is not None:
            done.unfit_kernels[op.handle] = "it is inside a branch or a loop"
    return done


def _why_it_ran_at_once(op: Op) -> str:
    tags = getattr(op.target, "tags", ())
    if torch.Tag.dynamic_output_shape in tags or not all(x.type.is_static for x in op.results):
        return "the shape of its result depends on the data"
    return "PyTorch cannot tell the shape of its result without running it"


def _lowered(
    op: Op,
    needed: Collection[Value],
    lowering: Lowering,
    kernel: tuple[KernelFunction, ...] | Kernel | None,
    lifted: LiftedNumbers,
    done: Assignment,
) -> tuple[Tier, list[Op], dict[Value, Value]]:
    if op.handle in lifted.offsets:
        form = lifting.lifted_form(op, lifted.offsets[op.handle])
        vector = lifted.vectors[lifting.number_dtype(op)]
        return Tier.COMPILED, *lowering.lower(op, needed, form, [vector])
    reasons = []
    if isinstance(kernel, Kernel):
        try:
            return Tier.KERNEL, *lowering.lower_as_kernel(op, needed, kernel)
        except CannotLower as refusal:
            reasons.append(f"{kernel.__name__}: {refusal}")
    for function in kernel if isinstance(kernel, tuple) else ():
        fit = kernel_function.fit(function, op)
        if any(result in needed for result in op.results[len(function.results) :]):
            fit = "it lacks a result that is used"
        if not isinstance(fit, str):
            try:
                return Tier.KERNEL, *lowering.lower(op, needed, _calling(function, op, *fit))
            except CannotLower as refusal:
                fit = str(refusal)
        reasons.append(f"{function.name}: {fit}")
    if reasons:
        done.unfit_kernels[op.handle] = "; ".join(reasons)
    tier = Tier.KERNEL if isinstance(op.target, KernelCall) else Tier.COMPILED
    return tier, *lowering.lower(op, needed)


def _calling(
    function: KernelFunction, op: Op, arguments: list[Any], types: list[TensorType]
) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        given = filter(torch.is_tensor, leaves((args, *kwargs.values())))
        tensors = dict(zip(op.operands, given, strict=True))
        operands = tuple(
            tensors[x].reshape(torch_shape(kernel_function.merged(x.type, parameter, function)))
            if type(x) is Value
            else x
            for x, parameter in zip(arguments, function.parameters, strict=True)
        )
        return opaque(function, operands, types) + [None] * (len(op.results) - len(types))

    return call


def _on_copies(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        copies = host.as_nested(args, lambda x: x.clone() if torch.is_tensor(x) else x)
        return host.as_nested(kernel(*copies, **kwargs), lambda x: torch.as_tensor(x).detach())

    return call
