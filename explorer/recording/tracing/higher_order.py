"""Records PyTorch's higher-order ops, which take functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from explorer.errors import ExplorerError
from explorer.graph import Kind
from explorer.recording import torch_private
from explorer.recording.host import as_nested
from explorer.recording.ops.control_flow import COND, WHILE_LOOP
from explorer.recording.ops.pending import Pending
from explorer.recording.structure import Slot, by_path, unflatten
from explorer.recording.tracing.regions import TracedRegion, record_with_regions
from explorer.recording.tracing.rng_state import GET_STATE, SET_STATE
from explorer.recording.tracing.tracer import NotARegion, Tracer

_CHECK_LINALG = torch_private.find_op("aten._linalg_check_errors")


def record_higher_order(tracer: Tracer, op: Any, *args: Any, **kwargs: Any) -> Any:
    if op.name() in _PLAIN_PYTORCH:
        return torch_private.run_higher_order(op, *args, **kwargs)
    if op.name() == "with_effects" and args[1] is _CHECK_LINALG:  # checks keep their order anyway
        token, check, *operands = args
        return token, check(*operands, **kwargs)
    if op.name() not in _RECORDERS:
        subject = f"PyTorch's higher-order op {op.name()}"
        raise NotARegion(tracer, "cannot be recorded. Write it in plain Python", subject)
    return _RECORDERS[op.name()](tracer, *args, **kwargs)


def _cond(tracer: Tracer, predicate: Any, then: Any, otherwise: Any, operands: Any) -> Any:
    if not isinstance(predicate, torch.Tensor):  # it is about sizes, and becomes a condition
        return (then if predicate else otherwise)(*operands)
    truth, closure = _as_predicate(predicate), _Closure()
    given = as_nested(operands, closure.leaf_for)
    with closure:
        branches = [
            TracedRegion.of(tracer, functools.partial(x, *given)) for x in (then, otherwise)
        ]
    _require_same_types(tracer, *(_outline(x.structure, x.outputs) for x in branches))
    results = record_with_regions(tracer, COND, truth, branches)

    def backward(*gradients: torch.Tensor) -> Sequence[torch.Tensor]:
        regions = [
            TracedRegion.of(tracer, functools.partial(closure.gradients, x.tensors, gradients), x)
            for x in branches
        ]
        return record_with_regions(tracer, COND, truth, regions)

    return unflatten(branches[0].structure, closure.attach(tracer, results, branches, backward))


def _while_loop(
    tracer: Tracer, condition: Any, body: Any, start: Any, others: Any, **options: Any
) -> Any:
    if not all(map(torch.is_tensor, start)):
        raise NotARegion(tracer, "carries a Python number. Start it as a tensor: torch.tensor(0)")
    with tracer.recording():
        carried = {Pending(x.type): x for x in map(tracer.value, start)}
        with torch_private.without_dispatch_modes():
            given = [tracer.wrap(x) for x in carried]
    closure = _Closure()
    for tensor, initial in zip(given, start, strict=True):
        closure.leaf_for(initial)
        tensor.requires_grad_(initial.requires_grad)
    with closure:
        test = TracedRegion.of(tracer, lambda: _as_predicate(condition(*given, *others)))
        iteration = TracedRegion.of(tracer, lambda: body(*given, *others))
    _require_same_types(
        tracer, *(", ".join(str(x.type) for x in y) for y in (carried, iteration.outputs))
    )
    results = record_with_regions(tracer, WHILE_LOOP, len(carried), [test, iteration], carried)

    def backward(*gradients: torch.Tensor) -> Sequence[torch.Tensor]:
        raise ExplorerError(
            "torch.while_loop has no backward pass in a trace. Use a Python loop, or "
            'torch.compile(backend="explorer").'
        )

    return tuple(closure.attach(tracer, results, [iteration], backward))


def _generator_state(tracer: Tracer, op: Any, *args: Any) -> Any:
    with tracer.recording(), torch_private.without_dispatch_modes():
        return tracer.call_now(op, (None, *args), {}, Kind.RANDOM)


def _save_rng_state(tracer: Tracer, op: Any, *args: Any, **kwargs: Any) -> Any:
    """Saves the generator's state before a checkpointed draw, so that backward can repeat it."""
    return _generator_state(tracer, GET_STATE), op(*args, **kwargs)


def _with_rng_state(tracer: Tracer, state: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    current = _generator_state(tracer, GET_STATE)
    _generator_state(tracer, SET_STATE, state)
    results = op(*args, **kwargs)
    _generator_state(tracer, SET_STATE, current)
    return results


_RECORDERS: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "run_and_save_rng_state": _save_rng_state,
    "run_with_rng_state": _with_rng_state,
    "invoke_subgraph": lambda tracer, function, name, *operands: function(*operands),
}
# These are recorded through their Python definitions, like any other code.
_PLAIN_PYTORCH = (
    *("auto_functionalized", "auto_functionalized_v2"),  # a custom op that writes to its arguments
    *("flex_attention", "flex_attention_backward", "hints_wrapper", "out_dtype"),
)


def _as_predicate(predicate: Any) -> torch.Tensor:
    return torch.as_tensor(predicate).detach().reshape(()).bool()


def _outline(structure: Any, outputs: Sequence[Pending]) -> str:
    parts = (x for _, x in by_path(structure, "") if not hasattr(x, "children"))
    return ", ".join(str(outputs[x.index].type if isinstance(x, Slot) else x) for x in parts)


def _require_same_types(tracer: Tracer, one: str, other: str) -> None:
    if one != other:
        raise NotARegion(tracer, f"returns ({other}) and not ({one}). Make the types match")


class _Closure(TorchFunctionMode):
    """Gives a region an autograd leaf for each captured tensor that needs a gradient, so that the
    region can be differentiated on its own."""

    def __init__(self) -> None:
        super().__init__()
        self._start = torch_private.newest_autograd_node()
        self._pairs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by the id of either

    def leaf_for(self, x: Any) -> Any:
        if not (isinstance(x, torch.Tensor) and x.requires_grad and torch.is_grad_enabled()):
            return x
        if x.grad_fn and torch_private.autograd_number(x.grad_fn) > self._start:
            return x
        if id(x) not in self._pairs:
            leaf = x.detach().requires_grad_()
            self._pairs[id(x)] = self._pairs[id(leaf)] = x, leaf
        return self._pairs[id(x)][1]

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = torch_private.map_tensors(self.leaf_for, (args, kwargs or {}))
        return function(*args, **kwargs)

    @property
    def _sides(self) -> tuple[tuple[torch.Tensor, ...], ...]:
        """The captured tensors, and their autograd leaves."""
        return tuple(zip(*(x for key, x in self._pairs.items() if key == id(x[0])), strict=True))

    def attach(
        self, tracer: Tracer, results: list[Any], regions: Sequence[TracedRegion], backward: Any
    ) -> Sequence[torch.Tensor]:
        """Returns the results, with `backward` attached as their gradient function."""
        if not self._pairs or not any(x.requires_grad for y in regions for x in y.tensors):
            return results
        attached = _Attached.apply(results, backward, *self._sides[0])
        tracer.locate()  # the gradient gets this line too
        return attached

    def gradients(self, outputs: Sequence[Any], given: Sequence[Any]) -> Sequence[torch.Tensor]:
        leaves = self._sides[1]
        pairs = [(x, y) for x, y in zip(outputs, given, strict=True) if x.requires_grad]
        if not pairs:
            return [torch.zeros_like(x) for x in leaves]
        ends, weights = zip(*pairs, strict=True)
        self._require_closed(ends)
        return torch.autograd.grad(ends, leaves, weights, True, materialize_grads=True)

    def _require_closed(self, ends: Sequence[torch.Tensor]) -> None:
        """Rejects a capture by an `autograd.Function`, which we cannot see or differentiate."""
        stack, seen = [x.grad_fn for x in ends], set()
        while stack:
            if (node := stack.pop()) is None or node in seen:
                continue
            seen.add(node)
            if hasattr(node, "variable"):
                is_ours = self._pairs.get(id(node.variable), (None, None))[1] is node.variable
            else:
                is_ours = torch_private.autograd_number(node) > self._start
            if not is_ours:
                raise ExplorerError(
                    "A branch of torch.cond gives an autograd.Function a tensor from outside it. "
                    "Pass that tensor to torch.cond, among its operands."
                )
            stack += (earlier for earlier, _ in node.next_functions)


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[Any], backward: Any, *inputs: torch.Tensor) -> Any:
        ctx.gradients = backward
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return None, None, *ctx.gradients(*gradients)
