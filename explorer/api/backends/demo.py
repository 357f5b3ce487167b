"""backend_with_compiler_demo: the worked example, which knows constants, add and sub.

`x + h` becomes `prim::Constant#1<debug_handle>0,aten::add<debug_handle>1`. The inputs, and then
each instruction's result, fill registers 0, 1, ... An op takes the running result (at first,
input 0), the last input and the newest constant, unless it lists its registers: `aten::sub#2 0 3`.
The last register is returned, unless a `prim::Return` lists others.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from explorer.api.backends.nodes import MethodGraph, MethodNode
from explorer.graph.types import dtype_label

_OPS = {"aten::add": torch.add, "aten::sub": torch.sub}
# These come just before the op that the user wrote, which is the one to name in a refusal.
_OPERAND_MAKERS = ("prim::ListConstruct", "aten::size", "aten::empty_strided")


def preprocess(
    graphs: Mapping[str, MethodGraph],
    generate_debug_handles: Callable[..., Mapping[MethodNode, int]],
) -> dict[str, str]:
    return {name: _compile(graph, generate_debug_handles(graph)) for name, graph in graphs.items()}


def _compile(graph: MethodGraph, handles: Mapping[MethodNode, int]) -> str:
    if refused := [node for node in graph if node.kind not in (*_OPS, "prim::Constant")]:
        culprit = min(refused, key=lambda node: node.kind in _OPERAND_MAKERS)
        raise NotImplementedError(culprit, "only constants, add and sub are supported")
    registers = {node: index for index, node in enumerate((*graph.inputs, *graph))}
    instructions, running = [], 0
    for node in graph:
        if node.kind == "prim::Constant":
            text = f"{node.kind}#{_spell(node.value)}"
        else:
            operands = [registers[operand] for operand in node.inputs]
            is_usual = operands == [running, len(graph.inputs) - 1, registers[node] - 1]
            text = node.kind if is_usual else f"{node.kind}#{' '.join(map(str, operands))}"
            running = registers[node]
        instructions.append(f"{text}<debug_handle>{handles[node]}")
    returned = [registers[output] for output in graph.outputs]
    if returned != [len(registers) - 1]:
        instructions.append(f"prim::Return#{' '.join(map(str, returned))}")
    return ",".join(instructions)


def execute(blob: str, inputs: list[torch.Tensor]) -> list[Any]:
    registers: list[Any] = list(inputs)
    running = 0
    for instruction in filter(None, blob.split(",")):
        kind, _, text = instruction.partition("<debug_handle>")[0].partition("#")
        try:
            if kind == "prim::Constant":
                registers.append(_read(text))
            elif kind == "prim::Return":
                return [registers[int(index)] for index in text.split()]
            else:
                places = map(int, text.split()) if text else (running, len(inputs) - 1, -1)
                x, y, alpha = (registers[place] for place in places)
                running = len(registers)
                registers.append(_OPS[kind](x, y, alpha=alpha))
        except Exception as error:
            error.add_note(instruction)  # its debug handle leads to the user's line
            raise
    return registers[-1:]


def _spell(value: Any) -> str:
    """Formats a number as Python does, or a tensor as `float32[2 1]0.5 1.0`."""
    if not isinstance(value, torch.Tensor):
        return repr(value)
    shape, numbers = (" ".join(map(repr, x)) for x in (value.shape, value.flatten().tolist()))
    return f"{dtype_label(value.dtype)}[{shape}]{numbers}"


def _read(text: str) -> Any:
    if "[" in text:
        dtype, shape, numbers = text.replace("]", "[").split("[")
        tensor = torch.tensor(list(map(_read, numbers.split())), dtype=getattr(torch, dtype))
        return tensor.view(list(map(int, shape.split())))
    if text in ("True", "False"):
        return text == "True"
    return (int if text.lstrip("-").isdigit() else complex if "j" in text else float)(text)
