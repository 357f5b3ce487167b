"""Kernels that take the place of an op: MLIR functions on tensors, or Python functions."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from explorer.errors import ExplorerError
from explorer.graph import Graph, Op
from explorer.graph.names import closest, did_you_mean
from explorer.lowering.kernel_function import KernelFunction, functions_in
from explorer.lowering.mlir_files import normalize_text, read_mlir
from explorer.recording import torch_private
from explorer.recording.shapes import schemas
from explorer.target import registry

Kernel = tuple[KernelFunction, ...] | Callable[..., Any]

# The recorder turns ops with these roles into other ops, so no graph holds one.
_NEVER_RECORDED = (
    *(schemas.Role.COMPOSITE, schemas.Role.FOREACH, schemas.Role.READ),
    *(schemas.Role.WRITE, schemas.Role.VIEW_IN_PLACE),
)


class Kernels:
    """The kernels given for one target, by op."""

    def __init__(self, given: Mapping[Any, Any] | None = None, target: str = "") -> None:
        if not isinstance(given, Mapping | None):
            raise ExplorerError('kernels= takes a dict, such as {"aten.mm": "matmul.mlir"}.')
        self.given = dict(given or {})  # for every device
        self._by_op: dict[Any, Kernel] = {}
        self._ops_by_key: dict[Any, list[Any]] = {}
        for key, kernel in sorted(self.given.items(), key=lambda item: isinstance(item[0], tuple)):
            op, only_on = _op_and_target(key, target)
            ops = _ops_named(op)
            if only_on == target:
                loaded = kernel if callable(kernel) else functions_in(*_text_of(kernel))
                self._by_op.update(dict.fromkeys(ops, loaded))
                self._ops_by_key[key] = ops
        self._key = frozenset((op, id(x) if callable(x) else x) for op, x in self._by_op.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernels) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def for_op(self, op: Op) -> Kernel | None:
        return self._by_op.get(op.target)

    def unused_in(self, graph: Graph) -> list[str]:
        """Returns a sentence for each key that names none of the graph's ops."""
        targets = {op.target for op in graph.all_ops}
        return [
            f"kernels= names {key!r}, but the graph has no such op. "
            + closest(ops[0], {op.name for op in graph.all_ops})
            for key, ops in self._ops_by_key.items()
            if targets.isdisjoint(ops)
        ]


def _op_and_target(key: Any, present: str) -> tuple[Any, str]:
    """Returns the op that a key names, and the name of the target that it holds for."""
    if not isinstance(key, tuple):
        return key, present
    if len(key) != 2:
        raise ExplorerError(
            f'A key of kernels= is an op, or a pair such as ("aten.mm", "vulkan"), not {key!r}.'
        )
    op, device = key
    name = str(getattr(getattr(device, "target", device), "name", device))
    if name == present:
        return op, present
    if target := registry.named(name):
        return op, target.name
    names = [target.name for target in registry.targets()]
    raise ExplorerError(
        f"kernels= has the key {key!r}, and {name!r} is no kind of device. Choose from "
        f"{', '.join(names)}.{did_you_mean(name.lower(), names)}"
    )


def _ops_named(key: Any) -> list[Any]:
    found = [key] if isinstance(key, torch_private.OpOverload) else _overloads_named(key)
    if recorded := [op for op in found if schemas.role(op) not in _NEVER_RECORDED]:
        return recorded
    raise ExplorerError(
        f"kernels= names {key!r}, which is not an op that is ever recorded. Use a name from "
        'computation.debug_string(), such as "aten.addmm".'
    )


def _overloads_named(key: Any) -> list[Any]:
    """`aten.add.Tensor` is one overload; `aten.add`, `aten::add` and `add` are all of them."""
    name = getattr(key, "__name__", "") if _is_function(key) else str(key).strip()
    parts = name.replace("::", ".").removeprefix("torch.").removeprefix("ops.").split(".")
    namespace, packet, *overload = parts if len(parts) > 1 else ("aten", *parts)
    return [
        op
        for prefix in ("", "_", "native_")  # softmax is recorded as _softmax
        for op in torch_private.overloads(namespace, prefix + packet)
        if overload in ([], [str(op).split(".")[-1]])
    ]


def _is_function(key: Any) -> bool:
    return callable(key) and not hasattr(key, "overloads")


def _text_of(kernel: Any) -> tuple[str, str]:
    """The MLIR, and what to call it in messages."""
    if isinstance(kernel, str) and "func" in kernel and "(" in kernel and "{" in kernel:
        return normalize_text(kernel), "the kernel"
    if not isinstance(kernel, str | os.PathLike):
        raise ExplorerError(f"A kernel is MLIR text, a .mlir file or a function, not {kernel!r}.")
    text, path = read_mlir(kernel)
    return text, path.name
