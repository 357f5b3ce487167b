"""A call of one of the library's kernels, as an op's target."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from explorer.graph import Graph, Op, TensorType, Value, is_symbolic, leaves
from explorer.language import ir
from explorer.language.calls import argument_types, call_reference
from explorer.language.codegen.executable import executable
from explorer.language.frontend.specialization import MAX_DYNAMIC_SIZE, specialize
from explorer.language.kernel import Kernel
from explorer.lowering.launches import KernelLaunch
from explorer.lowering.operands import Operands
from explorer.lowering.passes.rewriter import Results, Rewriter, aten, typical
from explorer.target import Target

_BACKWARD = aten.convolution_backward.default


@dataclass(frozen=True)
class LibraryCall:
    """The kernel is compiled for the op's types, so its sizes may be dynamic, and without checks.
    The op's result may have any shape with as many elements as the reference gives."""

    label: str
    kernel: Kernel
    parameters: Mapping[str, Any] = field(compare=False)
    target: Target = field(repr=False)
    flops: tuple[Any, Any]  # all of them, and those of matmuls, with no padding counted
    columns: int | None = None  # the length of the result's rows, if it takes an epilogue
    is_aligned: bool = True  # whether all its tensors start at a multiple of 16 bytes
    _spelled: str = field(init=False, repr=False)  # since Python takes 0.0 for -0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "_spelled", repr(self.parameters))

    @property
    def name(self) -> str:
        return f"explorer.{self.label}"

    def __call__(self, *args: Any) -> Any:
        """Computes the same in PyTorch. That is also what other devices compile in its place."""
        return call_reference(self.kernel.definition, args, self.parameters)

    def launch(self, op: Op) -> KernelLaunch:
        return _launch(self, argument_types(op), tuple(x.type for x in op.results))

    def print_call(self, op: Op, operands: Operands) -> list[str]:
        return self.launch(op).print_call(op, operands)

    def specialized(
        self, args: tuple[Any, ...], results: tuple[TensorType, ...], is_checked: bool = False
    ) -> ir.KernelIr:
        definition = replace(self.kernel.definition, is_checked=is_checked)
        return replace(specialize(definition, args, results, self.parameters).ir, name=self.label)


@functools.lru_cache(maxsize=1024)
def _launch(
    call: LibraryCall, args: tuple[Any, ...], results: tuple[TensorType, ...]
) -> KernelLaunch:
    kernel = call.specialized(args, results)
    for buffer in () if call.is_aligned else kernel.buffers:
        buffer.alignment = 1
    if call.target.gpu:
        _narrow_indices(kernel)
    counts = [x if type(x) is int else '"dynamic"' for x in call.flops]
    stated = dict(zip(("explorer.flops", "explorer.matmul_flops"), counts, strict=True))
    shape = "x".join("D" if is_symbolic(size) else str(size) for size in results[0].shape)
    code = executable(kernel, call.target, shape, stated)
    return KernelLaunch(call.name, code, kernel.sizes, False)


def _narrow_indices(kernel: ir.KernelIr) -> None:
    """Every int in these kernels is an index, and Vulkan's indices have 32 bits."""
    for op in (*kernel.launch.walk(), *kernel.body.walk()):
        for value in (*op.results, *(x for block in op.blocks for x in block.arguments)):
            low, high = value.bounds
            value.bounds = max(low, -MAX_DYNAMIC_SIZE), min(high, MAX_DYNAMIC_SIZE)


class Chooser(Rewriter):
    """The rewriter of a pass that replaces ops with the library's kernels."""

    def __init__(self, graph: Graph, target: Target) -> None:
        super().__init__(graph)
        self.target = target

    @functools.cached_property
    def has_convolution_kernel(self) -> bool:
        calls = (op.target for op in self.graph.ops if isinstance(op.target, LibraryCall))
        return any(x.label.endswith(("convolution", "winograd_output")) for x in calls)

    @functools.cached_property
    def largest_convolution(self) -> int:
        """The multiply-adds of the graph's largest convolution, forward or backward."""
        ops = self.graph.ops
        pairs = [(x.results[0], x.args[1]) for x in ops if x.target is aten.convolution.default]
        pairs += [(x.args[0], x.args[2]) for x in ops if x.target is _BACKWARD]
        counts = (y.type.numel * math.prod(weight.type.shape[1:]) for y, weight in pairs)
        return max(map(typical, counts), default=0)

    def run(self, rewrite: Callable[[Op], Value | Results | None]) -> Graph:
        def if_supported(op: Op) -> Value | Results | None:
            dtypes = {x.type.dtype for x in (*op.operands, *op.results)}
            return rewrite(op) if dtypes <= self.target.dtypes else None

        return super().run(if_supported) if self.target.uses_library else self.graph

    def call(
        self, label: str, kernel: Kernel, args: tuple[Any, ...], shape: tuple[Any, ...],
        flops: tuple[Any, Any], **parameters: Any,
    ) -> Value:  # fmt: skip
        """Emits a kernel, which sums in 32 bits. If it takes an epilogue, its last argument is the
        empty extras."""
        parameters = kernel.bind((), parameters)[1]
        columns = shape[-1] if "epilogue" in parameters and type(shape[-1]) is int else None
        call = LibraryCall(label, kernel, parameters, self.target, flops, columns)
        is_float = next(iter(leaves(args))).type.dtype.is_floating_point
        return self.emit(call, *args, shape=shape, gives=torch.float32 if is_float else torch.int32)

    def call_for(
        self, label: str, kernel: Kernel, args: tuple[Any, ...], types: Iterable[TensorType],
        flops: tuple[Any, Any], **parameters: Any,
    ) -> tuple[Value, ...]:  # fmt: skip
        """Emits a kernel that has several results, of these types."""
        call = LibraryCall(label, kernel, kernel.bind((), parameters)[1], self.target, flops)
        self.add(op := Op(call.name, args, tuple(map(Value, types)), {}, call))
        return op.results

    def is_f32_on_cpu(self, *values: Value) -> bool:
        return bool(self.target.registers) and {x.type.dtype for x in values} == {torch.float32}
