"""The ops that one graph adds to another, removes from it, and changes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from explorer.compiler.text_diff import hunks, matched
from explorer.graph import Graph, Op, Value, map_leaves
from explorer.recording.shapes import schemas
from explorer.recording.torch_private import OpOverload


class Change(NamedTuple):
    before: Op
    after: Op
    description: str  # "alpha 1 → 2"


@dataclass(frozen=True)
class GraphDiff:
    added: list[Op]
    removed: list[Op]
    changed: list[Change]


def diff_graphs(a: Graph, b: Graph) -> GraphDiff:
    pairs = list(_paired(a.ops, b.ops))
    twins = {x: y for old, new in pairs for x, y in zip(old.results, new.results, strict=False)}
    by_name = {name: value for value, name in b.names.items()}
    twins |= {x: by_name[name] for x, name in a.names.items() if name in by_name}
    returned = {y: x for x, y in twins.items()}
    changes = []
    for old, new in pairs:
        differences = list(_differences(old, new))
        if any(
            x in twins and y in returned and twins[x] is not y
            for x, y in zip(old.operands, new.operands, strict=False)
        ):
            differences.append("other operands")
        if differences:
            changes.append(Change(old, new, ", ".join(differences)))
    kept = {op for pair in pairs for op in pair}
    return GraphDiff(
        [x for x in b.ops if x not in kept], [x for x in a.ops if x not in kept], changes
    )


def _paired(old: Any, new: Any, level: int = 0) -> Iterator[tuple[Op, Op]]:
    """Pairs ops by the strictest key, and the ops left between those by looser and looser keys."""
    keys = [[_KEYS[level](op) for op in ops] for ops in (old, new)]
    for left, right in hunks(matched(*keys)):
        if (
            left
            and right
            and keys[0][left[0]] == keys[1][right[0]]
            and len(left) == len(right) == 1
        ):
            yield old[left[0]], new[right[0]]
        elif left and right and level + 1 < len(_KEYS):
            yield from _paired([old[i] for i in left], [new[j] for j in right], level + 1)


def _arguments(op: Op) -> dict[str, Any]:
    if isinstance(op.target, OpOverload):
        bound = schemas.bind(op.target, op.args, op.kwargs)
    else:
        bound = {f"argument {i}": x for i, x in enumerate(op.args)} | dict(op.kwargs)
    return {name: map_leaves(_shown, argument) for name, argument in bound.items()}


def _shown(leaf: Any) -> str:
    return str(leaf.type) if type(leaf) is Value else repr(leaf)


def _spelled(argument: Any) -> str:
    return f"[{', '.join(map(_spelled, argument))}]" if type(argument) is tuple else str(argument)


def _differences(old: Op, new: Op) -> Iterator[str]:
    before, after = _arguments(old), _arguments(new)
    for name in before | after:
        if before.get(name) != after.get(name):
            yield f"{name} {_spelled(before.get(name))} → {_spelled(after.get(name))}"
    if old.tier and new.tier and old.tier is not new.tier:
        yield f"tier {old.tier} → {new.tier}"


_KEYS = (
    lambda op: (op.name, op.source.module, op.source.code, *_arguments(op).values()),
    lambda op: (op.name, *_arguments(op).values()),
    lambda op: (op.name, op.source.module),
    lambda op: op.name,
)
