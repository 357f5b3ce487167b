"""Collects the ops of the kernel that this thread is compiling."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from explorer.errors import KernelError
from explorer.graph import Frame
from explorer.language.ir import KernelBlock, KernelBuffer, KernelOp, KernelValue

MAX_OPS = 100_000  # vector or scalar instructions, after unrolling

_current: contextvars.ContextVar[Builder] = contextvars.ContextVar("kernel builder")


class Refusal(Exception):
    """Code that the language does not have. The interpreter adds the line."""


class NeedsConstant(Refusal):
    """A run-time value was used where a compile-time one is needed. Unrolling a loop may help."""

    def __init__(self, message: str, value: KernelValue | None = None) -> None:
        super().__init__(message)
        self.value = value


class Builder:
    def __init__(self, is_checked: bool, default_float: torch.dtype) -> None:
        self.is_checked, self.default_float = is_checked, default_float
        self.block, self.buffers = KernelBlock(), list[KernelBuffer]()
        self.stack: tuple[Frame, ...] = ()
        self.grid: Sequence[Any] = ()
        self.workgroup: Sequence[int] = ()
        self.producers: dict[KernelValue, KernelOp] = {}
        self.cost = 0

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextlib.contextmanager
    def inside(self, block: KernelBlock) -> Iterator[KernelBlock]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    def emit(
        self, name: str, operands: Sequence[KernelValue] = (), results: Sequence[KernelValue] = (),
        blocks: Sequence[KernelBlock] = (), **attributes: Any,
    ) -> None:  # fmt: skip
        self.cost += 1 + sum(x.size for x in results) // 16
        if self.cost > MAX_OPS:
            raise Refusal(
                f"the kernel unrolls to more than {MAX_OPS:,} instructions. Use smaller tiles, or "
                "loop over a range, which is not unrolled"
            )
        self.block.ops.append(
            op := KernelOp(name, operands, results, attributes, blocks, self.stack)
        )
        self.producers.update(dict.fromkeys(results, op))

    def depends_on(self, value: KernelValue, others: Sequence[KernelValue]) -> bool:
        """Returns whether a value is computed from any of the others, and not read from memory."""
        seen, waiting = {value}, [value]
        while waiting:
            if op := self.producers.get(waiting.pop()):
                if op.name == "load":
                    return False
                new = {*op.operands, *(x for block in op.blocks for x in block.yields)} - seen
                seen |= new
                waiting += new
        return not seen.isdisjoint(others)


def builder() -> Builder:
    try:
        return _current.get()
    except LookupError:
        raise KernelError(
            "The functions of explorer.language work only inside a function that is marked "
            "@explorer.kernel, and in the helper functions that it calls."
        ) from None
