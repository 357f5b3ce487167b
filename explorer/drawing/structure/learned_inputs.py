"""Turns weights that flow through a model as data, such as object queries, into inputs."""

from collections.abc import Sequence

from explorer.drawing.structure.plumbing import base_name, is_layer
from explorer.graph import Op, Scope, Value

_JOINS = ("cat", "stack", "scaled_dot_product")
_DATA_OPERANDS = {"addmm": 1, "mm": 0, "convolution": 0, "native_layer_norm": 0}


def is_taken_as_data(op: Op, operand: Value, weight: Value, name: str) -> bool:
    """Whether an op reads a view of this weight as data, as opposed to being configured by it."""
    kind = base_name(op.name)
    if op.target is None or op.source.phase != "forward" or not weight.type.dtype.is_floating_point:
        return False
    if len(weight.type.shape) < 2 and kind not in _JOINS:
        return False
    if scopes := op.source.scopes:
        owner = name.rpartition(".")[0]
        is_own = owner == scopes[-1].path
        if is_own and is_layer(scopes[-1].kind) and not scopes[-1].kind.endswith("Embedding"):
            return False
        if kind in _DATA_OPERANDS:
            is_data = op.args[_DATA_OPERANDS[kind]] is operand
            return is_data and not is_own and is_layer(scopes[-1].kind)
    if kind == "add":  # a bias has one axis, however it is broadcast
        axes = (sum(size != 1 for size in x.type.shape) for x in (operand, weight))
        return len(op.operands) > 1 and min(axes) > 1
    return any(word in kind for word in _JOINS)


def owner_scopes(name: str, scopes: Sequence[Scope]) -> tuple[Scope, ...]:
    """Returns those of a reader's scopes that hold the weight of this name."""
    held = [n + 1 for n, x in enumerate(scopes) if not x.path or name.startswith(f"{x.path}.")]
    return tuple(scopes[: max(held, default=0)])
