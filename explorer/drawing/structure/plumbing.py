"""Tells the ops that a reader wants to see from those that only carry data to them."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from explorer.graph import Graph, Kind, Op, Value

ALIAS = "<alias>"  # hands on what a region gives, and is never shown


def _names_like(pattern: str) -> Callable[[str], bool]:
    return functools.cache(lambda name: bool(re.fullmatch(pattern, base_name(name), re.X | re.I)))


moves = _names_like(
    r"""
    (unsafe_)?(view|reshape|split|chunk)(_as|_with_sizes|_as_real|_as_complex|_alias)?(_copy)?
    | (t|transpose|permute|movedim|expand|(un)?squeeze|(un)?flatten|alias|detach)(_copy)?
    | (slice|select|narrow|unbind|as_strided|lift_fresh)(_copy)? | (slice|select)_backward
    | clone | contiguous | copy | to | to_copy | type_as | convert_element_type
    | (expand|collapse)_shape | extract_slice | broadcast(_to|_in_dim)?
    | identity | <alias> | (bit|index_)?cast
    | import | export | barrier | subview | (to|from)_builtin_tensor | List(Construct|Unpack)
    | encode | (un)?set_encoding | dim | size | sizeof | await | transfer | optimization_barrier
    """
)
_takes_only_a_shape = _names_like(r"(ones|zeros|empty|full)_like|new_(ones|zeros|empty|full)")
_is_always_shown = _names_like(r"dispatch|execute|call|embedding|.*mm|.*matmul|conv.*")
_INTEGER_TYPE = re.compile(r"\b(?:\S*x)?(?:s?i(?:1|32|64)|index)>?$")
_LAYER_LIKE = re.compile(r"Norm(\dd)?$|Activation$|ELU|Conv1D$|Embedding$|Linear$|Depth$|DropPath")
_is_arithmetic = _names_like(r"add|r?sub|mul|div")
_makes_a_choice = _names_like(r"arg(max|min|sort)")
_LARGE = 30  # ops, from which a graph's arithmetic with numbers is beside the point
_CONSTANT = re.compile(r"constant(_\d+)?")


@functools.cache
def base_name(name: str) -> str:
    """Such as "add" for "torch.aten.add_.Tensor", and "dispatch" for "flow.dispatch"."""
    parts = name.removeprefix("torch.").split(".")
    return (parts[1] if parts[0] in ("aten", "prims") and parts[1:] else parts[-1]).strip("_")


@functools.cache
def is_layer(kind: str) -> bool:
    """Whether a module with no submodules is one that a paper would draw as a single box."""
    return hasattr(torch.nn, kind) or bool(_LAYER_LIKE.search(kind))


def is_constant(graph: Graph, value: Value) -> bool:
    """Whether an input is a tensor that the model's code made, and that nobody has named."""
    return bool(_CONSTANT.fullmatch(graph.names.get(value, "")))


def _holds_indices(type: Any) -> bool:
    if isinstance(type, str):
        return bool(_INTEGER_TYPE.search(type))
    return type.dtype in (torch.bool, torch.int32, torch.int64)


def find_plumbing(graph: Graph, operands: Sequence[tuple[Value, ...]]) -> list[bool]:
    """For each op, whether it is a view, a cast, a check, a constant or part of building a mask.
    In a large graph, so is arithmetic with a Python number, and the working out of indices.

    A mask is whatever is computed from constants and integer inputs alone, unless it is returned.
    """
    masks = {x for x in graph.inputs if is_constant(graph, x) or _holds_indices(x.type)}
    carries, builds = [], []
    for op, used in zip(graph.ops, operands, strict=True):
        carries.append(op.kind is Kind.ASSERTION or (op.kind is not Kind.EFFECT and moves(op.name)))
        builds.append(_builds_mask(op, masks.issuperset(used)))
        if builds[-1]:
            masks.update(op.results)
    if sum(not (move or build) for move, build in zip(carries, builds, strict=True)) > _LARGE:
        carries = [move or _is_minor(op) for move, op in zip(carries, graph.ops, strict=True)]
    effects = (used for op, used in zip(graph.ops, operands, strict=True) if op.kind is Kind.EFFECT)
    returned = set(graph.outputs).union(*effects)
    for position in reversed(range(len(graph.ops))):
        is_hidden = carries[position] or builds[position]
        if is_hidden and not returned.isdisjoint(graph.ops[position].results):
            builds[position] = False
            returned.update(operands[position])
    hidden = [move or build for move, build in zip(carries, builds, strict=True)]
    return [False] * len(hidden) if all(hidden) else hidden


def _is_minor(op: Op) -> bool:
    if op.target is None or op.source.phase == "optimizer" or _makes_a_choice(op.name):
        return False
    is_scaling = _is_arithmetic(op.name) and len(op.operands) == 1
    return is_scaling or (bool(op.results) and all(_holds_indices(x.type) for x in op.results))


def _builds_mask(op: Op, has_only_masks: bool) -> bool:
    needs_no_data = has_only_masks or _takes_only_a_shape(op.name)
    return needs_no_data and op.kind is Kind.PURE and not _is_always_shown(op.name)
