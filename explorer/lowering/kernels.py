"""Kernels that take the place of an op: MLIR functions on tensors, or Python functions."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from explorer.errors import ExplorerError
from explorer.graph import Op
from explorer.lowering.kernel_function import KernelFunction, functions_in
from explorer.lowering.mlir_files import plain, read_mlir
from explorer.recording import torch_private
from explorer.recording.shapes import schemas

Kernel = tuple[KernelFunction, ...] | Callable[..., Any]


class Kernels:
    """The kernels given for one target, by op."""

    def __init__(self, given: Mapping[Any, Any] | None = None, target: str = "") -> None:
        if not isinstance(given, Mapping | None):
            raise ExplorerError('kernels= takes a dict, such as {"aten.mm": "matmul.mlir"}.')
        self.given = dict(given or {})  # for every device
        self._by_op: dict[Any, Kernel] = {}
        for key, kernel in sorted(self.given.items(), key=lambda item: isinstance(item[0], tuple)):
            op, only_on = key if isinstance(key, tuple) else (key, target)
            ops = list(_ops_named(op))
            if only_on == target:
                loaded = kernel if callable(kernel) else functions_in(*_text_of(kernel))
                self._by_op.update(dict.fromkeys(ops, loaded))
        self._key = frozenset((op, id(x) if callable(x) else x) for op, x in self._by_op.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernels) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def for_op(self, op: Op) -> Kernel | None:
        return self._by_op.get(op.target)


def _ops_named(key: Any) -> Iterator[Any]:
    """`aten.add.Tensor` is one overload; `aten.add`, `aten::add` and `add` are all of them."""
    if isinstance(key, torch_private.OpOverload):
        yield key
        return
    name = getattr(key, "__name__", "") if _is_function(key) else str(key)
    parts = name.replace("::", ".").removeprefix("torch.").removeprefix("ops.").split(".")
    namespace, packet, *overload = parts if len(parts) > 1 else ("aten", *parts)
    found = [
        op
        for prefix in ("", "_", "native_")  # softmax is recorded as _softmax
        for op in torch_private.overloads(namespace, prefix + packet)
        if not torch_private.is_composite(op) and overload in ([], [str(op).split(".")[-1]])
    ]
    if not any(schemas.role(op) is not schemas.Role.WRITE for op in found):
        raise ExplorerError(
            f"kernels= names {key!r}, which is not an op that is ever recorded. Use a name from "
            'computation.debug_string(), such as "aten.addmm".'
        )
    yield from found


def _is_function(key: Any) -> bool:
    return callable(key) and not hasattr(key, "overloads")


def _text_of(kernel: Any) -> tuple[str, str]:
    """The MLIR, and what to call it in messages."""
    if isinstance(kernel, str) and "func" in kernel and "(" in kernel and "{" in kernel:
        return plain(kernel), "the kernel"
    if not isinstance(kernel, str | os.PathLike):
        raise ExplorerError(f"A kernel is MLIR text, a .mlir file or a function, not {kernel!r}.")
    text, path = read_mlir(kernel)
    return text, path.name
