"""Tells the ops that a reader wants to see from those that only carry data to them."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from explorer.graph import Graph, Kind, Op, Value

ALIAS = "<alias>"  # passes on a region's result, and is never shown


def _names_like(pattern: str) -> Callable[[str], bool]:
    return functools.cache(lambda name: bool(re.fullmatch(pattern, base_name(name), re.X | re.I)))


is_data_movement = _names_like(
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
reads_only_a_shape = _names_like(r"(ones|zeros|empty|full)_like|new_(ones|zeros|empty|full)")
_is_always_shown = _names_like(r"dispatch|execute|call|embedding|sin|cos|.*mm|.*matmul|conv.*")
_INTEGER_TYPE = re.compile(r"\b(?:\S*x)?(?:s?i(?:1|32|64)|index)>?$")
_LAYER_LIKE = re.compile(r"Norm(\dd)?$|Activation$|ELU|Conv1D$|Embedding$|Linear$|Depth$|DropPath")
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}
_makes_a_choice = _names_like(r"arg(max|min|sort)")
_LARGE = 30  # ops, above which index arithmetic counts as plumbing
_CONSTANT = re.compile(r"constant(_\d+)?")


@functools.cache
def base_name(name: str) -> str:
    """Returns "add" for "torch.aten.add_.Tensor", and "dispatch" for "flow.dispatch"."""
    parts = name.removeprefix("torch.").split(".")
    return (parts[1] if parts[0] in ("aten", "prims") and parts[1:] else parts[-1]).strip("_")


@functools.cache
def is_standard(kind: str) -> bool:
    return hasattr(torch.nn, kind)


@functools.cache
def is_layer(kind: str) -> bool:
    """Whether a module with no submodules is one that a paper would draw as a single box."""
    return is_standard(kind) or bool(_LAYER_LIKE.search(kind))


def is_in_linear(op: Op, *names: str) -> bool:
    """Whether it is one of these ops of an `nn.Linear`. The layer is one `addmm`, or an `mm` and
    an `add` if its input is not contiguous, and a figure does not tell the two apart."""
    scopes, is_recorded = op.source.scopes, op.target is not None
    is_linear = bool(scopes) and scopes[-1].kind == "Linear" and op.source.phase == "forward"
    return is_recorded and is_linear and base_name(op.name) in names


def scales_by_a_number(op: Op) -> bool:
    return base_name(op.name) in ("mul", "div") and len(op.operands) == 1


def is_constant(graph: Graph, value: Value) -> bool:
    """Whether an input is a tensor that the model's code made, and that nobody has named."""
    return bool(_CONSTANT.fullmatch(graph.names.get(value, "")))


def _holds_indices(type: Any) -> bool:
    if isinstance(type, str):
        return bool(_INTEGER_TYPE.search(type))
    return type.dtype in (torch.bool, torch.int32, torch.int64)


def find_plumbing(graph: Graph, operands: Sequence[tuple[Value, ...]]) -> list[bool]:
    """Returns, for each op, whether it is a view, cast, check, constant or part of a mask.

    In a large graph, index arithmetic and no-op arithmetic are plumbing too. A mask is whatever is
    computed from constants and integer inputs alone, unless it is returned.
    """
    masks = {x for x in graph.inputs if is_constant(graph, x) or _holds_indices(x.type)}
    carries, builds, read = [], [], set(graph.outputs).union(*operands)
    for op, used in zip(graph.ops, operands, strict=True):
        is_move = is_data_movement(op.name) or _only_broadcasts(op) or is_in_linear(op, "add")
        is_move |= op.kind is Kind.RANDOM and read.isdisjoint(op.results)  # as for LayerDrop
        carries.append(op.kind is Kind.ASSERTION or (op.kind is not Kind.EFFECT and is_move))
        builds.append(_builds_mask(op, masks.issuperset(used)))
        if builds[-1]:
            masks.update(op.results)
    if sum(not (move or build) for move, build in zip(carries, builds, strict=True)) > _LARGE:
        carries = [
            move or _is_index_math_or_no_op(op) for move, op in zip(carries, graph.ops, strict=True)
        ]
    effects = (used for op, used in zip(graph.ops, operands, strict=True) if op.kind is Kind.EFFECT)
    returned = set(graph.outputs).union(*effects)
    for position in reversed(range(len(graph.ops))):
        is_hidden = carries[position] or builds[position]
        if is_hidden and not returned.isdisjoint(graph.ops[position].results):
            builds[position] = False
            returned.update(operands[position])
    _show_angles(graph, operands, builds)
    hidden = [move or build for move, build in zip(carries, builds, strict=True)]
    return [False] * len(hidden) if all(hidden) else hidden


def _show_angles(graph: Graph, operands: Sequence[tuple[Value, ...]], builds: list[bool]) -> None:
    """Unhides the ops that scale an input for a sine or cosine, as in a timestep's embedding."""
    varying = {x for x in graph.inputs if not is_constant(graph, x)}
    for op, used in zip(graph.ops, operands, strict=True):
        varying.update(() if varying.isdisjoint(used) else op.results)
    angles: set[Value] = set()
    for position, op in reversed(list(enumerate(graph.ops))):
        is_angle = builds[position] and any(x in angles and x in varying for x in op.results)
        if is_angle or base_name(op.name) in ("sin", "cos"):
            builds[position] = False
            angles.update(x for x in operands[position] if not _holds_indices(x.type))


def _only_broadcasts(op: Op) -> bool:
    """Whether it repeats nothing but axes of size 1, or pads by nothing."""
    name = base_name(op.name) if op.target is not None else ""
    if name == "repeat":
        pairs = zip(op.operands[0].type.shape[::-1], op.args[1][::-1], strict=False)
        return all(1 in pair for pair in pairs)
    return name == "constant_pad_nd" and all(x == 0 for x in op.args[1])


def _is_index_math_or_no_op(op: Op) -> bool:
    if op.target is None or op.source.phase == "optimizer" or _makes_a_choice(op.name):
        return False
    neutral = _NEUTRAL.get(base_name(op.name))
    is_idle = len(op.operands) == 1 and neutral is not None and op.args[1:] == (neutral,)
    return is_idle or (bool(op.results) and all(_holds_indices(x.type) for x in op.results))


def _builds_mask(op: Op, has_only_masks: bool) -> bool:
    needs_no_data = has_only_masks or reads_only_a_shape(op.name)
    return needs_no_data and op.kind is Kind.PURE and not _is_always_shown(op.name)
