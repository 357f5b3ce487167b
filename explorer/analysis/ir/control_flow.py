"""What an MLIR op's regions and blocks mean, told from their structure and not from a list."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from explorer.compiler import listing
from explorer.compiler.listing import Entry
from explorer.compiler.signatures import type_of
from explorer.graph import Value
from explorer.graph.names import few
from explorer.graph.types import EdgeLabel

Key = TypeVar("Key", bound=Hashable)

# Upstream's ops are read without their dialects, and so without their traits.
_TERMINATOR = re.compile(r"(?i)yield|return|condition|terminator|in_parallel|reduce$|output|_end$")
_HEADER_END = re.compile(r" (?:iter_args|shared_outs|init|->|:|\{)(?!\w)")
_RESULTS = re.compile(r"^ *(?:%[^=]+ = )?")
_LONGEST_TITLE = 60


class BlockOps(NamedTuple):
    block: Any
    entries: list[Entry]  # without the terminator
    terminator: Entry | None  # if it is printed
    yielded: list[Any]


def blocks_in(entry: Entry) -> list[list[BlockOps]]:
    """Returns the blocks of each of an op's regions that is not empty."""
    inside: dict[Any, list[Entry]] = {}
    for child in entry.children:
        inside.setdefault(child.operation.block, []).append(child)

    def split(block: Any) -> BlockOps:
        entries = inside.get(block, [])
        last = entries[-1] if entries else None
        if last and not last.operation.results and _ends_a_block(last):
            return BlockOps(block, entries[:-1], last, list(last.operation.operands))
        return BlockOps(block, entries, None, [])

    regions = ([split(block) for block in region.blocks] for region in entry.operation.regions)
    return [blocks for blocks in regions if blocks]


def _ends_a_block(entry: Entry) -> bool:
    return bool(entry.operation.successors or _TERMINATOR.search(entry.name.rpartition(".")[2]))


def rank_class(value: Any) -> int:
    """Returns 0 for a scalar, 1 for a tensor of rank 0, and 2 for any other tensor."""
    shape = type_of(value).shape
    return 0 if shape is None else 1 + bool(shape)


def has_elementwise_body(entry: Entry) -> bool:
    """Whether an op's region only computes one element, as in `linalg.generic`."""
    operation = entry.operation
    arguments = [x for block in listing.blocks_of(operation) for x in block.arguments]
    outside = max(map(rank_class, [*operation.operands, *operation.results]), default=0)
    if not arguments or max(map(rank_class, arguments)) >= outside:
        return False
    inner = (x for child in entry.children for x in child.operation.results)
    yielded = (x for child in entry.children[-1:] for x in child.operation.operands)
    is_elementwise = all(rank_class(x) < outside for x in (*inner, *yielded))
    return is_elementwise and all(type_of(x).dtype for x in arguments)


def types(values: Iterable[Any]) -> list[str]:
    return [str(value.type) for value in values]


def ends_with(values: Sequence[Any], tail: Sequence[Any]) -> bool:
    return len(tail) <= len(values) and types(values[len(values) - len(tail) :]) == types(tail)


def header(entry: Entry, spellings: Mapping[str, str]) -> str:
    """Returns the start of a loop as it is printed, such as "scf.for i = 0 to 512 step 64"."""
    line = _HEADER_END.split(_RESULTS.sub("", entry.lines[entry.line - 1]))[0]
    words = re.sub(r"%([\w.$#-]+)", lambda use: spellings.get(use[1], use[1]), line)
    return words if len(words) <= _LONGEST_TITLE and words[:1] != '"' else name_of(entry)


def name_of(entry: Entry) -> str:
    """`torch.operator` stands for the op that it names."""
    is_named = entry.name == "torch.operator"
    return entry.operation.attributes["name"].value if is_named else entry.name


def branch_titles(name: str, count: int) -> list[str]:
    if name.lower().endswith(".if"):
        return ["else", "then"] if name.startswith("onnx.") else ["then", "else"]
    if name.endswith("switch"):
        return ["default", *(f"case {n}" for n in range(1, count))]
    word = "case" if name.endswith(".case") else "region"
    return [f"{word} {n}" for n in range(count)] if count > 1 else [name]


def branch_label(targets: Sequence[str]) -> str:
    if len(targets) == 2:
        return "then {}, else {}".format(*targets)
    return f"default {targets[0]}, cases {few(targets[1:])}" if targets[1:] else ""


def named_value(words: str) -> Value:
    """Returns a value for a control-flow edge, labelled with these words."""
    return Value(EdgeLabel(words))  # type: ignore[arg-type]


def in_reverse_postorder(successors: Mapping[Key, Sequence[Key]]) -> list[Key]:
    """Orders blocks so that only a loop's edges lead back. Unreachable blocks come last."""
    first = next(iter(successors))
    seen, finished = {first}, []
    stack = [(first, list(successors[first]))]
    while stack:
        waiting = stack[-1][1]
        if not waiting:
            finished.append(stack.pop()[0])
        elif (target := waiting.pop()) not in seen:
            seen.add(target)
            stack.append((target, list(successors[target])))
    return [*finished[::-1], *(block for block in successors if block not in seen)]
