"""A module's linalg ops: their loops, those that a schedule picks, and tags to find them by."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from explorer.compiler import listing
from explorer.compiler.listing import marks_of, positions_in
from explorer.compiler.loop_nests import generalized, is_linalg
from explorer.compiler.mlir_tools import MlirModule, bindings
from explorer.compiler.signatures import type_of
from explorer.lowering.schedules.model import LoopNest, NestOperand
from explorer.lowering.schedules.schedule import Placed

TAG = "explorer.tag"  # what all tags begin with


class Payload:
    """The linalg ops that a transform works on, numbered in the order of the text."""

    def __init__(self, module: MlirModule) -> None:
        self.module, self._parsed = module, module.parse()
        self._ops = linalg_ops(self._parsed.operation)
        general = generalized(module).parse()
        generics = linalg_ops(general.operation)
        self.nests = [nest_of(x.name, y) for x, y in zip(self._ops, generics, strict=True)]
        self.positions = [positions_in(marks_of(x.location)) for x in self._ops]

    def picked(self, placed: Placed) -> list[int]:
        """Reiterations the linalg op that does most of the work of each picked recorded op."""
        if (pick := placed.schedule.pick) is None:
            return []
        by_position: dict[int, set[int]] = {}
        for number, positions in enumerate(self.positions):
            for position in positions if self.nests[number].extents else ():
                by_position.setdefault(position, set()).add(number)
        groups = [{n for x in group for n in by_position.get(x, ())} for group in placed.groups]
        if pick.names_linalg_op:
            return sorted({n for group in groups for n in group if self.nests[n].name == pick.op})
        found = {max(group, key=self._weight) for group in groups if group}
        most = max((len(self.nests[n].extents) for n in found), default=0)
        return sorted(n for n in found if pick.op or len(self.nests[n].extents) == most)

    def _weight(self, number: int) -> tuple[Any, ...]:
        nest = self.nests[number]
        work = math.prod(extent or 2**20 for extent in nest.extents)
        is_check = nest.operands[-1].element == "i1" and bool(nest.reductions)
        return nest.name != "linalg.fill", work, not is_check, bool(nest.reductions), number

    def consumers(self, number: int) -> list[int]:
        """Rework the chain of elementwise ops in which each is the only user of the one before."""
        users = {use.owner.operation for x in self._ops[number].results for use in x.uses}
        if len(users) != 1 or (user := users.pop()) not in self._ops:
            return []
        own, nest = self._ops[number], self.nests[following := self._ops.index(user)]
        reads = (x for x, y in zip(nest.operands, user.operands, strict=False) if y in own.results)
        is_alike = all(x.indices == nest.operands[-1].indices for x in reads)
        is_whole = nest.operands[-1].shape == self.nests[number].operands[-1].shape
        in_order = nest.result_loops == list(range(len(nest.extents)))
        if not (is_alike and is_whole and in_order and len(user.results) == 1):
            return []
        return [following, *self.consumers(following)]

    def initializer(self, number: int) -> list[int]:
        """Reiterations the fill that a reduction starts from, if there is one."""
        owner = getattr(self._ops[number].operands[-1].owner, "operation", None)
        return [self._ops.index(owner)] if owner and owner.name == "linalg.fill" else []

    def tagged(self, tags: Mapping[str, Iterable[int]]) -> str:
        """Reiterations the text, with each of these unit attributes on its ops."""
        for name, numbers in tags.items():
            for number in numbers:
                self._ops[number].attributes[name] = bindings().UnitAttr.get(self._parsed.context)
        return self._parsed.operation.get_asm(enable_debug_info=True)


def linalg_ops(root: Any) -> list[Any]:
    return [x for x in listing.descendants(root) if is_linalg(x.name)]


def nest_of(name: str, generic: Any) -> LoopNest:
    """Reiterations an op's loop nest. One with no generic form, such as a softmax, has no loops."""
    if generic.name != "linalg.generic":
        return LoopNest(name, (), frozenset(), ())
    maps: Sequence[Any] = [x.value for x in generic.attributes["indexing_maps"]]
    operands = tuple(
        NestOperand(type.shape or (), type.element, tuple(map(str, each.results)))
        for type, each in zip(map(type_of, generic.operands), maps, strict=True)
    )
    sizes = {i: n for x in operands for i, n in zip(x.indices, x.shape, strict=True) if n}
    kinds = re.findall(r"parallel|reduction", str(generic.attributes["iterator_types"]))
    reductions = frozenset(n for n, kind in enumerate(kinds) if kind == "reduction")
    return LoopNest(
        name, tuple(sizes.get(f"d{n}") for n in range(len(kinds))), reductions, operands
    )
