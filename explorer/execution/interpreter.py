"""Runs a graph's ops in eager PyTorch."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch

from explorer.errors import GuardError, Mismatch
from explorer.graph import Condition, Graph, Kind, Op, Value, is_symbolic, leaves, resolve
from explorer.recording import host, torch_private

Tensors = dict[Value, torch.Tensor]
Sizes = dict[Any, int]


def interpreter(
    ops: Sequence[Op],
    kept: Collection[Value] | None = None,
    note_seconds: Callable[[Op, float], None] | None = None,
) -> Callable[[Tensors, Sizes], None]:
    """Returns a function that runs the ops, adding their results and sizes to its arguments.

    Given `kept`, it frees all other values after their last use. Given `note_seconds`, it leaves
    views uncopied to match eager's speed, which suits only timing: a graph's views assume
    contiguous operands.
    """
    keeps_views = note_seconds is not None
    dying = Graph((), tuple(ops), ()).last_uses() if kept is not None else {}
    steps = [
        (op, keeps_views and _is_plain(op), [x for x in dying.get(op, ()) if x not in (kept or ())])
        for op in ops
    ]

    def run(tensors: Tensors, sizes: Sizes) -> None:
        def fetch(leaf: Any) -> Any:
            return host.as_contiguous(tensors[leaf]) if type(leaf) is Value else leaf

        with torch_private.plain_eager():
            for op, is_direct, dead in steps:
                started = time.perf_counter()
                if not (results := is_direct and _call_on_views(op, tensors)):
                    bind_sizes(op, results := host.run(op, fetch, sizes), sizes)
                tensors.update(zip(op.results, results, strict=False))
                for value in dead:
                    del tensors[value]
                if note_seconds:
                    note_seconds(op, time.perf_counter() - started)

    return run


def evaluate(ops: Sequence[Op], tensors: Tensors, sizes: Sizes) -> None:
    interpreter(ops)(tensors, sizes)


def bind_sizes(op: Op, results: Sequence[torch.Tensor], sizes: Sizes) -> None:
    if op.kind is Kind.DATA_DEPENDENT:
        for value, result in zip(op.results, results, strict=False):
            for dim, size in zip(value.type.shape, result.shape, strict=False):
                if is_symbolic(dim):
                    sizes.setdefault(dim, size)


def require_conditions(conditions: Iterable[Condition], sizes: Sizes) -> None:
    """Raises `GuardError` for a false condition. Those with an unknown size are skipped."""
    for condition in conditions:
        symbols = condition.holds.free_symbols
        if symbols <= sizes.keys() and not resolve(condition.holds, sizes):
            actual = {str(symbol): sizes[symbol] for symbol in symbols}
            raise GuardError(
                f"The program was traced for sizes with {condition.holds}, and this call has "
                f"{', '.join(f'{name} = {size}' for name, size in actual.items())}:\n"
                f"{condition.source.excerpt()}\nTrace again with these inputs.",
                [Mismatch("size", "", condition.holds, actual)],
                condition.source,
            )


def located(error: Exception, op: Op, prefix: str = "") -> Exception:
    """Returns a guard's or a check's error, with the source line of its op added."""
    message = f"{prefix}{error}\n{op.source.excerpt()}"
    if isinstance(error, GuardError):
        return GuardError(message, error.mismatches, op.source)
    return type(error)(message)


def _is_plain(op: Op) -> bool:
    nested = leaves([*(x for x in op.args if type(x) is not Value), *op.kwargs.values()])
    special = Value | host.Blank | host.GeneratorRef
    is_static = all(result.type.is_static for result in op.results)
    is_simple = op.kind is Kind.PURE and is_static and not (op.absent or op.regions)
    return is_simple and not any(isinstance(x, special) or is_symbolic(x) for x in nested)


def _call_on_views(op: Op, tensors: Tensors) -> Any:
    """Calls the op on its operands as they are, or returns None if it needs them contiguous."""
    try:
        result = op.target(*[tensors[x] if type(x) is Value else x for x in op.args], **op.kwargs)
    except RuntimeError:
        return None
    return result if isinstance(result, tuple | list) else (result,)
