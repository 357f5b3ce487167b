"""A graph as compact text, in the style of TorchScript's IR."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from explorer.graph.model import Graph, Kind, Op, Tier, Value


def printable(text: str) -> str:
    """The text on one line: what would break or hide part of a line is written as an escape."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def graph_text(graph: Graph) -> tuple[str, dict[Op, int]]:
    """The text, and the line of each op in it."""
    ids = {value: f"%p{index}" for index, value in enumerate(graph.inputs)}
    lines = ["graph("]
    for value in graph.inputs:
        name = graph.names.get(value, ids[value][1:])
        comment = "" if name == ids[value][1:] else f"  # {printable(name)}"
        lines.append(f"    {ids[value]} : {value.type},{comment}")
    lines.append("):")
    places = {}
    for op in graph.ops:
        for result in op.results:
            ids[result] = f"%{len(ids) - len(graph.inputs)}"
        results = ", ".join(f"{ids[result]} : {result.type}" for result in op.results)
        arguments = [_argument(argument, ids) for argument in op.args]
        arguments += [f"{key}={_argument(value, ids)}" for key, value in op.kwargs.items()]
        call = f"{op.name.replace('.', '::', 1)}({', '.join(arguments)})"
        lines.append(printable(f"  {results}{' = ' * bool(results)}{call}  # {_remarks(op)}"))
        places[op] = len(lines)
    lines.append(f"  return ({', '.join(ids[value] for value in graph.outputs)})")
    return "\n".join(lines), places


def _argument(argument: Any, ids: Mapping[Value, str]) -> str:
    if type(argument) is tuple:
        return f"[{', '.join(_argument(item, ids) for item in argument)}]"
    return ids[argument] if type(argument) is Value else repr(argument)


def _remarks(op: Op) -> str:
    remarks = [str(op.source)]
    if op.source.phase != "forward":
        remarks.append(op.source.phase)
    if op.tier in (Tier.KERNEL, Tier.HOST):
        remarks.append(f"tier: {op.tier}")
    elif op.kind is not Kind.PURE:
        remarks.append(f"tier: {Tier.HOST}")
    return ", ".join(remarks)
