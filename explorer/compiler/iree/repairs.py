"""Repairs to generated kernels, each for a fault of the target, between IREE's own phases."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from explorer.compiler import process
from explorer.compiler.iree import driver
from explorer.compiler.iree.spirv import (
    float_controls,
    kernels,
    limits,
    races,
    scalars,
    sign_extensions,
)
from explorer.compiler.mlir_tools import IREE, MlirModule, bindings
from explorer.compiler.toolchain import Dumps, Job
from explorer.target import Fault, Target
from explorer.target.gpus import Gpu

PHASE = "executable-targets"
REVISION = "7"  # of what the repairs do, for the cache

_KERNEL_REPAIRS: dict[Fault, Callable[[kernels.SpirvKernel, Gpu], None]] = {
    Fault.LOOP_LIMIT: limits.require_short_loops,
    Fault.TWIN_THREADS: races.drop_twin_threads,
    Fault.MISSING_BARRIERS: races.add_barriers,
    Fault.SIGN_EXTENSION: sign_extensions.hide,
    Fault.WORKGROUP_LIMIT: limits.fold_workgroups,
    Fault.ZERO_DIVISOR: float_controls.avoid_zero_divisors,
    Fault.NO_FLOAT_CONTROLS: float_controls.request,
}
# A kernel that was written by hand keeps its threads and barriers as they were written.
_OF_GENERATED_CODE = Fault.TWIN_THREADS, Fault.MISSING_BARRIERS
# WebAssembly's own maximum passes a NaN on, as PyTorch's does.
_WITHOUT_FMAXF = {
    "llvm.intr.maxnum": "llvm.intr.maximum",
    "llvm.intr.minnum": "llvm.intr.minimum",
    "llvm.intr.vector.reduce.fmax": "llvm.intr.vector.reduce.fmaximum",
    "llvm.intr.vector.reduce.fmin": "llvm.intr.vector.reduce.fminimum",
}


def faults_of(target: Target) -> list[Fault]:
    repairable = Fault.I64_VECTORS, Fault.MISSING_FMAXF, *_KERNEL_REPAIRS
    return [fault for fault in repairable if fault in target.faults]


def repaired(job: Job) -> tuple[Job, Dumps | None]:
    """Returns the job that is left once the kernels are generated and repaired, and the dumps."""
    try:
        output, dumps = driver.run(job, driver.PHASES, PHASE)
    except process.Failed:
        if Fault.I64_VECTORS not in job.target.faults:
            raise
        configured, dumps = driver.run(job, driver.PHASES, scalars.PHASE)
        with (module := IREE.parse(configured.decode())).context:
            if not scalars.unvectorize(module):
                raise
        resumed = replace(job, module=printed(module), first=scalars.PHASE)
        output, _ = driver.run(resumed, driver.PHASES, PHASE)
    return replace(job, module=with_repairs(output.decode(), job.target), first=PHASE), dumps


def with_repairs(mlir: str, target: Target) -> MlirModule:
    """Applies the target's repairs to the IR of the phase `executable-targets`."""
    with (module := IREE.parse(mlir)).context:
        if Fault.MISSING_FMAXF in target.faults:
            _avoid_fmaxf(module)
        for kernel in kernels.kernels_of(module) if target.gpu else ():
            for fault, repair in _KERNEL_REPAIRS.items():
                is_affected = fault not in _OF_GENERATED_CODE or "_dispatch_" in kernel.name
                if target.gpu and fault in target.faults and is_affected:
                    repair(kernel, target.gpu)
    return printed(module)


def _avoid_fmaxf(module: Any) -> None:
    for op in kernels.within(module.operation, *_WITHOUT_FMAXF):
        with bindings().InsertionPoint(op), op.location:
            new = kernels.build(_WITHOUT_FMAXF[op.name], op.result.type, *op.operands)
            kernels.replace(op, new)


def printed(module: Any) -> MlirModule:
    module.operation.verify()
    return MlirModule(module.operation.get_asm(enable_debug_info=True, assume_verified=True))
