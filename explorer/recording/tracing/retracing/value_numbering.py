"""Value numbering: two values get one number only if they are computed alike from the same data."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import torch

from explorer.graph import (
    Kind,
    TensorType,
    exact,
    fingerprint,
    is_symbolic,
    map_arguments,
    map_leaves,
)
from explorer.graph.sizes import Resizer
from explorer.recording import host, torch_private
from explorer.recording.ops.pending import IrNode, Pending, nodes_behind
from explorer.recording.structure import by_path, description

aten: Any = torch.ops.aten

# These keep the elements and their order, if they keep their count. Whether a call needs one can
# depend on a tensor's strides, which change no value.
_RESHAPES = {
    *(aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.clone, aten.alias),
    *(aten.detach, aten.select, aten.slice, aten.expand),
}


class Numbering:
    """Numbers the values of consecutive calls. Numberings that share a `table` are comparable."""

    def __init__(self, table: dict[Any, int]) -> None:
        self.table = table
        self.given: dict[Pending, int] = {}  # any other data is known by its contents
        self.renamed: dict[Any, Any] = {}  # symbolic sizes
        self._nodes: dict[IrNode, int] = {}

    def name(self, *key: Any) -> int:
        return self.table.setdefault(key, len(self.table))

    def run(self, call: int, values: Iterable[Pending], effects: list[IrNode]) -> None:
        """Numbers one call's nodes. Random and Python ops are keyed by their position too."""
        ordered = [node for node in effects if node.kind in (Kind.RANDOM, Kind.PYTHON)]
        places = {node: (call, place) for place, node in enumerate(ordered)}
        for node in nodes_behind(values, effects):
            if node not in self._nodes:
                self._nodes[node] = self._number(node, places.get(node))

    def of(self, thing: Any) -> Any:
        if type(thing) is IrNode:
            return self._nodes[thing]
        if type(thing) is not Pending:
            return self._constant(thing)
        if thing.node is None:
            if thing not in self.given:
                self.given[thing] = self.name("data", thing.type, _digest(thing.data))
            return self.given[thing]
        if _passed_through(thing.node):
            return self._nodes[thing.node]
        return self.name("result", self._nodes[thing.node], thing.index)

    def typed(self, thing: Any) -> Any:
        if type(thing) is not Pending:
            return self._constant(thing)
        return self.of(thing), self._type(thing.type)

    def _number(self, node: IrNode, place: Any) -> int:
        if operand := _passed_through(node):
            return self.of(operand)
        args, kwargs = map_arguments(self.typed, node.args, node.kwargs)
        target = node.target
        if node.kind is Kind.PYTHON:
            target = target.name, repr([description(x) for _, x in by_path(target.structure, "")])
        types = tuple(map(self._type, node.types))
        regions = (fingerprint(Resizer(self._constant).graph(x)) for x in node.regions)
        return self.name(target, args, tuple(kwargs.items()), types, place, *regions)

    def _type(self, type: TensorType) -> Any:
        return map_leaves(self._constant, type.shape), type.dtype

    def _constant(self, constant: Any) -> Any:
        if is_symbolic(constant):
            return constant.xreplace(self.renamed)
        if type(constant) is host.Blank:
            return self._type(constant.geometry.type)
        return "generator" if type(constant) is host.GeneratorRef else exact(constant)


def _passed_through(node: IrNode) -> Pending | None:
    """Returns the operand whose elements the node passes on unchanged, or None."""
    if getattr(node.target, "overloadpacket", None) in _RESHAPES:
        before, after = node.args[0].type, node.types[0]
        return node.args[0] if (before.dtype, before.numel) == (after.dtype, after.numel) else None
    if node.target is aten.add.Tensor and not node.kwargs:  # to a gradient that was zeroed
        first, second = node.args
        fill = getattr(first, "node", None)
        is_zero = fill and fill.target is aten.full.default and fill.args[1] == 0
        return second if is_zero and getattr(second, "type", None) == node.types[0] else None
    return None


def _digest(tensor: torch.Tensor) -> bytes:
    if tensor.is_meta:
        return b""
    with torch_private.plain_eager():
        data = host.as_contiguous(tensor).reshape(-1).view(torch.uint8).numpy()
    return hashlib.sha256(data).digest()
