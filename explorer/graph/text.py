"""A graph as compact text, in the style of TorchScript's IR."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from explorer.graph.linked_text import LinkedText
from explorer.graph.model import Graph, Kind, Op, Tier, Value


def printable(text: str) -> str:
    """Escapes newlines and other unprintable characters, so that the text stays on one line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def graph_text(graph: Graph) -> LinkedText:
    ids = {value: f"%p{index}" for index, value in enumerate(graph.inputs)}
    text = LinkedText()

    def defined(values: Sequence[Value]) -> str:
        for value in values:
            ids[value] = f"%{len(ids) - len(graph.inputs)}"
        return ", ".join(f"{ids[value]} : {value.type}" for value in values)

    def add_body(body: Graph, indent: str) -> None:
        for op in body.ops:
            arguments = [_argument(argument, ids) for argument in op.args]
            arguments += [f"{key}={_argument(value, ids)}" for key, value in op.kwargs.items()]
            call = f"{op.name.replace('.', '::', 1)}({', '.join(arguments)})"
            call = f"{defined(op.results)} = {call}" if op.results else call
            text.add(printable(f"{indent}{call}  # {_remarks(op)}"), handles=op.handles)
            for region in op.regions:
                text.add(f"{indent}  block({defined(region.inputs)}):", handles=op.handles)
                add_body(region, indent + "    ")
        text.add(f"{indent}return ({', '.join(ids[value] for value in body.outputs)})")

    text.add("graph(")
    for value in graph.inputs:
        name = graph.names.get(value, ids[value][1:])
        comment = "" if name == ids[value][1:] else f"  # {printable(name)}"
        text.add(f"    {ids[value]} : {value.type},{comment}", parameter=name)
    text.add("):")
    add_body(graph, "  ")
    return text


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
