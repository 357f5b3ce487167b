"""Lowers the call of a kernel in Python to a launch of its executable."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from explorer.errors import InvalidValueError, OutOfRangeError
from explorer.graph import Frame, Op, TensorType
from explorer.language.calls import CALLED_AT, argument_types
from explorer.language.codegen.body import STATUS_WORDS
from explorer.language.codegen.executable import KernelExecutable
from explorer.language.frontend.specialization import sizes_of
from explorer.language.ir import KernelIr
from explorer.lowering import expansion, syntax
from explorer.lowering.operands import Operands
from explorer.lowering.primitives import BuiltinCall


@dataclass(frozen=True)
class KernelLaunch:
    """The target of a lowered op. It has the arguments and the results of the kernel's call, and
    a last result for the status if the kernel has checks."""

    name: str
    executable: KernelExecutable
    sizes: tuple[int, ...]  # as in `KernelIr`
    zeroes_results: bool
    kernel: KernelIr | None = field(default=None, compare=False)  # if it is a user's

    @property
    def stacks(self) -> tuple[tuple[Frame, ...], ...]:
        return self.kernel.stacks if self.kernel else ()

    def print_call(self, op: Op, operands: Operands) -> list[str]:
        call, types = BuiltinCall(op, operands), [x.type for x in op.results]
        every = sizes_of(argument_types(op), types)
        sizes = [call.index(every[position]) for position in self.sizes]
        ids = [*(id for id, _ in call.tensors), *sizes]
        takes = [*(call.sized(x.type) for x in op.operands), *["index"] * len(sizes)]
        if self.executable.takes_start:
            zero = operands.constant("start", "arith.constant 0 : index")
            ids.append(call.define(f"util.optimization_barrier {zero} : index"))
            takes.append("index")
        gives = [call.sized(type) for type in types]
        for n, type in enumerate(types if self.zeroes_results else ()):
            ids.append(_zeros(call, type))
            takes.append(gives[n])
            gives[n] = f"{ids[-1]} as {gives[n]}"
        symbol, workload = self.executable.symbol, f"[{', '.join(sizes)}]" if sizes else ""
        launch = f"flow.dispatch @{symbol}::@{symbol}{workload}({', '.join(ids)})"
        results = operands.define(
            f"{launch} : ({', '.join(takes)}) -> ({', '.join(gives)})", len(types)
        )
        return [operands.from_builtin(id, type) for id, type in zip(results, types, strict=True)]


def _zeros(call: BuiltinCall, type: TensorType) -> str:
    """Unless each zero is opaque, IREE gives two results of one type the same memory."""
    is_float = type.dtype.is_floating_point
    bits = (
        type._replace(dtype=getattr(torch, f"int{8 * type.dtype.itemsize}")) if is_float else type
    )
    element = syntax.signless(bits.dtype)
    zero = call.operands.constant(f"zero_{element}", f"arith.constant 0 : {element}")
    zero = call.define(f"util.optimization_barrier {zero} : {element}")
    zeros = call.define(f"flow.tensor.splat {zero} : {call.sized(bits)}")
    bitcast = f"flow.tensor.bitcast {zeros} : {call.sized(bits)} -> {call.sized(type)}"
    return call.define(bitcast) if is_float else zeros


@dataclass(frozen=True)
class KernelStatus:
    """Raises the error of the first check that failed in a kernel."""

    faults: tuple[tuple[bool, str], ...]  # whether each is about an index, and its message

    name = "explorer.kernel_status"

    def __call__(self, status: torch.Tensor) -> None:
        for (is_index, message), (failed, *details) in zip(
            self.faults, status.tolist(), strict=True
        ):
            if failed:
                raise (OutOfRangeError if is_index else InvalidValueError)(message.format(*details))


def launch(name: str, kernel: KernelIr, code: KernelExecutable, args: Sequence[Any]) -> list[Any]:
    """Records the launch inside an expansion, with a look at the status after it."""
    types, checks = expansion.result_types(), kernel.checks
    status = [TensorType((len(checks), STATUS_WORDS), torch.int32)] if checks else []
    target = KernelLaunch(name, code, kernel.sizes, kernel.is_checked, kernel)
    results = expansion.opaque(target, tuple(args), [*types, *status])
    if checks:
        expansion.assertion(KernelStatus(tuple(map(_fault_of, checks))), results[-1])
    return results[: len(types)]


def _fault_of(check: Any) -> tuple[bool, str]:
    error, message = check.attributes["fault"]
    lines = (f"\n  {x.place}, in {x.function}\n    {x.code}" for x in dict.fromkeys(check.stack))
    where = "".join(lines).replace("{", "{{").replace("}", "}}")
    return error is OutOfRangeError, f"{message}{where}{CALLED_AT}"
