"""A user's kernel as JSON: its IR, from which code for any device can be made again."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from explorer.api.saved import constants
from explorer.api.saved.paths import without_folders
from explorer.errors import ExplorerError, InvalidValueError, OutOfRangeError
from explorer.execution.interpreter import evaluate
from explorer.graph import Frame, Graph, Op, is_symbolic, leaves
from explorer.language import ir
from explorer.language.codegen.executable import executable
from explorer.language.ir import KernelBlock, KernelBuffer, KernelIr, KernelOp, KernelValue
from explorer.target import Target

Stack = tuple[Frame, ...]


def encode(kernel: KernelIr, number_of: Callable[[Stack], int]) -> dict[str, Any]:
    """`number_of` gives a stack's position in the source map."""
    values: dict[KernelValue, int] = {}

    def numbers(each: Sequence[KernelValue]) -> list[int]:
        return [values.setdefault(value, len(values)) for value in each]

    def attribute(x: Any) -> Any:
        if isinstance(x, KernelBuffer):
            return {"buffer": kernel.buffers.index(x)}
        if isinstance(x, ir.CheckFailure):
            return {"failure": [x.error is OutOfRangeError, without_folders(x.message)]}
        return {"array": x.tolist()} if isinstance(x, numpy.ndarray) else constants.encode(x)

    def op(x: KernelOp) -> dict[str, Any]:
        return {
            **{"name": x.name, "operands": numbers(x.operands), "results": numbers(x.results)},
            "attributes": {name: attribute(each) for name, each in x.attributes.items()},
            **{"blocks": list(map(block, x.blocks)), "stack": number_of(x.stack)},
        }

    def block(x: KernelBlock) -> list[Any]:
        return [numbers(x.arguments), list(map(op, x.ops)), numbers(x.yields)]

    return {
        **{"name": kernel.name, "stack": number_of((kernel.frame,)), "sizes": kernel.sizes},
        **{"workgroup": kernel.workgroup, "checked": kernel.is_checked},
        "buffers": [
            [x.name, x.space, attribute(x.dtype), numbers(x.shape)] for x in kernel.buffers
        ],
        **{"launch": block(kernel.launch), "body": block(kernel.body)},
        "values": [
            constants.encode((x.dtype, x.shape, x.bounds, _flat(x.constant))) for x in values
        ],
    }


def _flat(array: numpy.ndarray | None) -> Any:
    return None if array is None else tuple(array.ravel().tolist())


def decode(data: dict[str, Any], stacks: Sequence[Stack]) -> KernelIr:
    table = [
        KernelValue(
            dtype, shape, bounds, flat and numpy.array(flat, ir.NUMPY_DTYPES[dtype]).reshape(shape)
        )
        for dtype, shape, bounds, flat in map(constants.decode, data["values"])
    ]

    def values(numbers: Sequence[int]) -> list[KernelValue]:
        return [table[number] for number in numbers]

    buffers = tuple(
        KernelBuffer(name, space, constants.decode(dtype), tuple(values(shape)))
        for name, space, dtype, shape in data["buffers"]
    )

    def attribute(x: Any) -> Any:
        match x:
            case {"buffer": number}:
                return buffers[number]
            case {"failure": [is_index, message]}:
                return ir.CheckFailure(OutOfRangeError if is_index else InvalidValueError, message)
            case {"array": items}:
                return numpy.array(items)
        return constants.decode(x)

    def op(x: dict[str, Any]) -> KernelOp:
        attributes = {name: attribute(each) for name, each in x["attributes"].items()}
        edges, blocks = (values(x["operands"]), values(x["results"])), list(map(block, x["blocks"]))
        return KernelOp(x["name"], *edges, attributes, blocks, stacks[x["stack"]])

    def block(x: list[Any]) -> KernelBlock:
        return KernelBlock(values(x[0]), list(map(op, x[1])), values(x[2]))

    (frame,), launch, body = stacks[data["stack"]], block(data["launch"]), block(data["body"])
    sizes, workgroup = tuple(data["sizes"]), tuple(data["workgroup"])
    return KernelIr(data["name"], frame, buffers, sizes, launch, workgroup, body, data["checked"])


@dataclass(frozen=True, eq=False)
class SavedReference:
    """A kernel's reference, as the ops that it ran when the program was saved."""

    name: str
    graph: Graph | None  # None if it could not be recorded

    def __call__(self, *args: Any) -> Any:
        if self.graph is None:
            raise ExplorerError(
                f"The reference of {self.name} could not be saved as PyTorch's ops, so a loaded "
                "program cannot run it. Compare with a function: program.compare(model, x)."
            )
        given = (x for x in leaves(args) if hasattr(x, "shape"))
        tensors = dict(zip(self.graph.inputs, given, strict=True))
        pairs = (zip(value.type.shape, x.shape, strict=True) for value, x in tensors.items())
        sizes = {size: n for each in pairs for size, n in each if is_symbolic(size)}
        evaluate(self.graph.ops, tensors, sizes)
        return tuple(tensors[value] for value in self.graph.outputs)


def with_kernels_for(target: Target, mlir: str, launches: Sequence[Op]) -> str:
    """Returns a segment's MLIR with the code of each user's kernel made again for the target."""
    for symbol, kernel in {x.target.executable.symbol: x.target.kernel for x in launches}.items():
        code = executable(kernel, target, is_users=True)
        pattern = rf"^stream\.executable private @{re.escape(symbol)} .*?^}}$"
        before, after = re.split(pattern, mlir, maxsplit=1, flags=re.M | re.S)
        mlir = before + code.text.replace(f"@{code.symbol}", f"@{symbol}") + after
    return mlir
