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
from explorer.target import Fault

aten: Any = torch.ops.aten
Tensor = Any
Rule = Callable[..., Any]

RULES: dict[Any, Callable[..., Any]] = {}
WORKAROUNDS: dict[Any, dict[Fault, Callable[..., Any]]] = collections.defaultdict(dict)


def rule(*ops: Any, fault: Fault | None = None) -> Callable[[Rule], Rule]:
    """Registers a rule. One for a `fault` is tried first, on targets that have the fault."""

    def register(function: Rule) -> Rule:
        for op in ops:
            if fault:
                WORKAROUNDS[op][fault] = function
            else:
                RULES[op] = function
        return function

    return register


def fence(x: Tensor) -> Tensor:
    """Keeps the compiler from fusing `x` into its uses, or recomputing it at each."""
    return native(FENCE, x)


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """Reshapes a vector to lie along `dim`, so that it broadcasts over the other dimensions."""
    return vector.reshape([-1 if d == dim % rank else 1 for d in range(rank)])


def positions(size: Any, dim: int, rank: int) -> Tensor:
    """Returns `arange(size)` along `dim`, like an iota."""
    return along(torch.arange(size), dim, rank)


def take_along(x: Tensor, dim: int, indices: Tensor) -> Tensor:
    """Does `index_select` for indices that are known to be in range."""
    return aten._unsafe_index(x, [None] * (dim % x.dim()) + [indices])
