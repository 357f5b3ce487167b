"""Values and ops as JSON.

An op that may be run is saved under its ATen name or one of our few own. A lowered op is only
ever looked at, so it keeps just its name and its edges, and the format outlives any lowering.
"""

from __future__ import annotations

import base64
import builtins
import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from explorer import errors
from explorer.api.saved import constants, kernels
from explorer.api.saved.constants import Unsavable
from explorer.api.saved.paths import each_string, without_folders
from explorer.errors import ExplorerError
from explorer.graph import Graph, Kind, Op, Source, TensorType, Tier, Value
from explorer.graph.types import dtype_label
from explorer.language.calls import KernelCall
from explorer.language.codegen.executable import KernelExecutable
from explorer.language.frontend.specialization import Definition
from explorer.language.ir import KernelIr, fingerprint
from explorer.lowering.expansion import Check
from explorer.lowering.launches import KernelLaunch, KernelStatus
from explorer.recording import torch_private
from explorer.recording.geometry import Geometry
from explorer.recording.host import Blank, GeneratorRef
from explorer.recording.onnx.host_node import HostNode
from explorer.recording.ops.control_flow import COND, WHILE_LOOP
from explorer.recording.ops.guards import GUARD
from explorer.recording.shapes.schemas import OnCopies
from explorer.recording.tracing.rng_state import GET_STATE, SET_STATE
from explorer.runtime.stored import dtype_named

_BUILTINS = {builtin.name: builtin for builtin in (GUARD, GET_STATE, SET_STATE, COND, WHILE_LOOP)}


class OpWriter:
    """Numbers values, generators, kernels and their stacks as it meets them."""

    def __init__(self, reference_of: Callable[[Op], Graph | None]) -> None:
        """`reference_of` records the reference of a kernel's call."""
        self._reference_of = reference_of
        self._kernels: dict[KernelIr, int] = {}
        self.stacks: dict[kernels.Stack, int] = {}
        self._values: dict[Value, int] = {}
        self.generators: dict[torch.Generator, int] = {}

    def numbers(self, values: Iterable[Value]) -> list[int]:
        return [self._values.setdefault(value, len(self._values)) for value in values]

    def types(self) -> list[dict[str, Any]]:
        return [
            {"shape": constants.encode(value.type.shape), "dtype": dtype_label(value.type.dtype)}
            for value in self._values
        ]

    def encoded_kernels(self) -> list[dict[str, Any]]:
        def number_of(stack: kernels.Stack) -> int:
            return self.stacks.setdefault(stack, len(self.stacks))

        return [kernels.encode(kernel, number_of) for kernel in self._kernels]

    def _kernel_number(self, kernel: KernelIr) -> int:
        return self._kernels.setdefault(kernel, len(self._kernels))

    def _kernel_fields(self, op: Op) -> dict[str, Any]:
        reference = None
        if graph := self._reference_of(op):
            ops = tuple(replace(x, handles=op.handles) for x in graph.ops)
            with contextlib.suppress(ExplorerError):  # the program runs without its reference
                reference = self.graph(replace(graph, ops=ops), self.runnable)
        return {"kernel": self._kernel_number(op.target.ir), "reference": reference}

    def runnable(self, op: Op) -> dict[str, Any]:
        is_kernel = isinstance(op.target, KernelCall)
        try:
            return {
                **self._common(op, self.runnable),
                "kind": op.kind.value,
                "args": self.argument(op.args),
                "kwargs": {name: self.argument(value) for name, value in op.kwargs.items()},
                "absent": op.absent,
                **(self._kernel_fields(op) if is_kernel else _target_fields(op)),
            }
        except Unsavable as kind:
            raise ExplorerError(
                f"The program cannot be saved: {op.name} needs {kind}, and a saved program holds "
                f"no Python code or objects.\n{op.source.excerpt()}\nWrite it with PyTorch's own "
                "ops or a kernel, or run it outside the program."
            ) from None

    def lowered(self, op: Op) -> dict[str, Any]:
        data = {**self._common(op, self.lowered), "operands": self.numbers(op.operands)}
        if isinstance(launch := op.target, KernelLaunch) and launch.kernel:
            data |= {
                "kernel": self._kernel_number(launch.kernel),
                "symbol": launch.executable.symbol,
            }
        return data

    def graph(self, graph: Graph, write: Callable[[Op], Any]) -> dict[str, Any]:
        inputs, ops = self.numbers(graph.inputs), list(map(write, graph.ops))
        return {"inputs": inputs, "ops": ops, "outputs": self.numbers(graph.outputs)}

    def _common(self, op: Op, write: Callable[[Op], Any]) -> dict[str, Any]:
        rare: dict[str, Any] = {"handles": op.handles} if len(op.handles) > 1 else {}
        rare |= {"regions": [self.graph(x, write) for x in op.regions]} if op.regions else {}
        return {"name": op.name, "handle": op.handle, "results": self.numbers(op.results), **rare}

    def argument(self, argument: Any) -> Any:
        if type(argument) is tuple:
            return [self.argument(item) for item in argument]
        if type(argument) is Value:
            return {"value": self.numbers([argument])[0]}
        if type(argument) is Blank:
            layout = argument.geometry
            return {"blank": constants.encode((layout.shape, layout.strides, layout.dtype))}
        if type(argument) is GeneratorRef:
            return {"generator": self.generators.setdefault(argument.find(), len(self.generators))}
        return constants.encode(argument)


def _target_fields(op: Op) -> dict[str, Any]:
    target = op.target
    if isinstance(target, Check):
        return {"error": target.error.__name__, "message": target.message}
    if isinstance(target, HostNode):
        return {"onnx": [base64.b64encode(target.model).decode(), target.reason, target.runner]}
    if isinstance(target, KernelStatus):
        return {"failures": each_string(without_folders, target.faults)}
    if isinstance(target, OnCopies):
        return {"on_copies": True}
    if isinstance(target, torch_private.OpOverload | Unregistered) or op.name in _BUILTINS:
        return {}
    raise Unsavable("a Python function")


class OpReader:
    def __init__(
        self, types: Sequence[Any], sources: Sequence[Source], generators: Sequence[torch.Tensor],
        kernels: Sequence[KernelIr],
    ) -> None:  # fmt: skip
        self._kernels = kernels
        self._values = [
            Value(TensorType(constants.decode(type["shape"]), dtype_named(type["dtype"])))
            for type in types
        ]
        self._sources = sources
        self._streams = [_stream(state) for state in generators]

    def values(self, numbers: Iterable[int]) -> tuple[Value, ...]:
        return tuple(self._values[number] for number in numbers)

    def runnable(self, data: dict[str, Any], tier: Tier | None = None) -> Op:
        return self._op(
            data,
            self.argument(data["args"]),
            kwargs={name: self.argument(value) for name, value in data["kwargs"].items()},
            target=self._kernel_call(data) if "kernel" in data else _target(data),
            kind=Kind(data["kind"]),
            absent=tuple(data["absent"]),
            tier=tier,
        )

    def lowered(self, data: dict[str, Any]) -> Op:
        launch = None
        if "kernel" in data:  # its code is in the segment's MLIR
            kernel = self._kernels[data["kernel"]]
            code = KernelExecutable(data["symbol"], "", takes_start=True)
            launch = KernelLaunch(data["name"], code, kernel.sizes, kernel.is_checked, kernel)
        return self._op(data, self.values(data["operands"]), target=launch)

    def _kernel_call(self, data: dict[str, Any]) -> KernelCall:
        kernel = self._kernels[data["kernel"]]
        graph = data["reference"] and self.graph(data["reference"], self.runnable)
        reference = kernels.SavedReference(kernel.name, graph)
        definition = Definition(None, reference, None, kernel.workgroup, kernel.is_checked)
        results = tuple(value.type for value in self.values(data["results"]))
        return KernelCall(definition, {}, kernel, results, True, fingerprint(kernel))

    def graph(self, data: Mapping[str, Any], read: Callable[[Any], Op]) -> Graph:
        inputs, outputs = self.values(data["inputs"]), self.values(data["outputs"])
        return Graph(inputs, tuple(map(read, data["ops"])), outputs)

    def _op(self, data: dict[str, Any], args: tuple[Any, ...], **rest: Any) -> Op:
        handles = tuple(data.get("handles", [data["handle"]]))
        results = self.values(data["results"])
        sources = tuple(dict.fromkeys(self._sources[handle] for handle in handles))
        read = self.runnable if "args" in data else self.lowered
        rest["regions"] = tuple(self.graph(region, read) for region in data.get("regions", ()))
        return Op(data["name"], args, results, handles=handles, sources=sources, **rest)

    def argument(self, data: Any) -> Any:
        match data:
            case [*items]:
                return tuple(self.argument(item) for item in items)
            case {"value": number}:
                return self._values[number]
            case {"blank": layout}:
                shape, strides, dtype = constants.decode(layout)
                return Blank(Geometry(shape, strides, 0, dtype))
            case {"generator": number}:
                return self._streams[number]
        return constants.decode(data)


@dataclass(frozen=True)
class Unregistered:
    """An op of a library that this process has not imported. No matter, if it was compiled."""

    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise ExplorerError(
            f"The program uses {self.name}, which PyTorch does not know in this process. Import "
            "the library that defines it, then load the program."
        )


def _target(data: dict[str, Any]) -> Any:
    name = data["name"]
    if name == Check.name:
        error = (vars(builtins) | vars(errors))[data["error"]]
        if not issubclass(error, Exception):
            raise ValueError(f"{data['error']} is not an exception")
        return Check(error, data["message"])
    if "onnx" in data:
        model, reason, runner = data["onnx"]
        return HostNode(name, base64.b64decode(model), reason, runner)
    if name == KernelStatus.name:
        return KernelStatus(tuple(map(tuple, data["failures"])))
    if name in _BUILTINS:
        return _BUILTINS[name]
    op = torch_private.find_op(name)
    if not isinstance(op, torch_private.OpOverload):
        return Unregistered(name)
    return OnCopies(op) if data.get("on_copies") else op


def _stream(state: torch.Tensor) -> GeneratorRef:
    generator = torch.Generator()
    generator.set_state(state)
    stream = GeneratorRef(generator)
    stream.keep(generator)
    return stream
