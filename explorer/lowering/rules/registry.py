"""The table of rules. A rule is called as its op was, and may decline with NotImplemented.

Where a rule calls its own op, that call goes to the compiler as it is.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import torch

from explorer.lowering.expansion import native
from explorer.lowering.primitives import FENCE
from explorer.recording import torch_private
from explorer.target import Fault

aten: Any = torch.ops.aten
Tensor = Any
Rule = Callable[..., Any]

RULES: dict[Any, Callable[..., Any]] = {}
WORKAROUNDS: dict[Any, dict[Fault, Callable[..., Any]]] = collections.defaultdict(dict)


def rule(*ops: Any, fault: Fault | None = None) -> Callable[[Rule], Rule]:
    """One for a `fault` is used where the target has it, and is tried before the general one."""

    def register(function: Rule) -> Rule:
        for op in ops:
            if fault:
                WORKAROUNDS[op][fault] = function
            else:
                RULES[op] = function
        return function

    return register


def prefer_decomposition(*ops: Any) -> None:
    """For core ops that the torch dialect gets wrong, or fails on, where PyTorch's recipe works."""
    for op in ops:
        function = torch_private.decomposition(op)
        assert function is not None, op
        RULES[op] = function


def fence(x: Tensor) -> Tensor:
    """Keeps the compiler from fusing `x` into its uses, or computing it anew at each."""
    return native(FENCE, x, shape=x.shape, dtype=x.dtype)


def positions(size: Any, dim: int, rank: int) -> Tensor:
    """0, 1, 2, ... along one dimension, ready to broadcast."""
    return torch.arange(size).view([-1 if d == dim % rank else 1 for d in range(rank)])
