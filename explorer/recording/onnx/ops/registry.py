"""How a converter is declared, and how it is given a node's inputs and attributes.

A converter takes inputs by position and attributes by name, so one parameter serves an operand
that later opsets turned from an attribute into an input. Its annotation says what it gets.
A converter raises NotImplementedError for a case that it leaves to the op's function body or to
ONNX's evaluator. So does a node with an attribute that the converter does not name.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from explorer.recording.onnx import values
from explorer.recording.onnx.nodes import OnnxNode

Tensor = Any  # a torch.Tensor, or None for an input that is left out
Operand = Any  # a tensor, or a Python number if it is a constant scalar
Numbers = Any  # a list of the elements, which must be known while recording
Number = Any  # the only element, likewise
Value = Any  # whatever the interpreter holds: a tensor, a known value, a sequence or None

_Function = TypeVar("_Function", bound=Callable[..., Any])
CONVERTERS: dict[str, Callable[..., Any]] = {}


def converts(*ops: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        CONVERTERS.update(dict.fromkeys(ops, function))
        return function

    return register


def convert(node: OnnxNode, inputs: Sequence[Any]) -> list[Any]:
    """Calls the node's converter. A parameter named `node` is given the node itself."""
    function = CONVERTERS[node.op]
    parameters = _parameters(function)
    if unknown := node.attributes.keys() - parameters.keys():
        raise NotImplementedError(f"its attribute {min(unknown)} is not converted")
    arguments = {"node": node} if "node" in parameters else {}
    listed = list(parameters.values())
    if listed and listed[0].kind is inspect.Parameter.VAR_POSITIONAL:
        positional = [_taken_as(listed[0].annotation, x) for x in inputs]
    else:
        positional, listed = [], [x for x in listed if x.kind is not x.KEYWORD_ONLY]
        if any(x is not None for x in inputs[len(listed) :]):
            raise NotImplementedError(f"only its first {len(listed)} inputs are converted")
        given = ((p, x) for p, x in zip(listed, inputs, strict=False) if x is not None)
        arguments |= {p.name: _taken_as(p.annotation, x) for p, x in given}
    results = function(*positional, **arguments, **node.attributes)
    return list(results) if isinstance(results, tuple) else [results]


@functools.cache
def _parameters(function: Callable[..., Any]) -> Any:
    return inspect.signature(function).parameters


def _taken_as(annotation: str, value: Any) -> Any:
    if annotation == "Value":
        return value
    if annotation in ("Numbers", "Number"):
        numbers = values.numbers_in(value)
        return numbers if annotation == "Numbers" else numbers[0]
    if annotation == "Operand" and isinstance(value, values.Constant) and value.shape == ():
        return value.elements[0]
    return values.as_tensor(value)


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis} in a tensor of rank {rank}")
    return axis % rank


def widened(x: Tensor) -> Tensor:
    """Returns 16-bit floats as float32, where steps could overflow or accumulate errors."""
    return x.float() if x is not None and x.dtype in (torch.float16, torch.bfloat16) else x


def along(vector: torch.Tensor, axis: int, rank: int) -> torch.Tensor:
    """Shapes a vector to broadcast along one axis of a tensor of this rank."""
    return vector.reshape(-1, *[1] * (rank - 1 - axis_of(axis, rank)))
