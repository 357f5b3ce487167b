"""Repairs to generated kernels, each for a fault of the target, between IREE's own phases."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from explorer.compiler import process
from explorer.compiler.iree import (
    driver,
    spirv_limits,
    spirv_races,
    spirv_scalars,
    spirv_sign_extensions,
)
from explorer.compiler.mlir_tools import MlirModule
from explorer.compiler.toolchain import Dumps, Job
from explorer.target import Fault, Target

PHASE = "executable-targets"
REVISION = "5"  # of what the repairs do, for the cache


def _without_fmaxf(text: str) -> str:
    """WebAssembly's own maximum passes a NaN on, as PyTorch's does."""
    return re.sub(r"(llvm\.intr\.(?:vector\.reduce\.f)?)(max|min)(?:num)?\(", r"\1\2imum(", text)


_REPAIRS: dict[Fault, Callable[[str], str]] = {
    Fault.MISSING_FMAXF: _without_fmaxf,
    Fault.LOOP_LIMIT: spirv_limits.within_loop_limit,
    Fault.TWIN_THREADS: spirv_races.without_twin_threads,
    Fault.MISSING_BARRIERS: spirv_races.with_barriers,
    Fault.SIGN_EXTENSION: spirv_sign_extensions.hidden,
    Fault.WORKGROUP_LIMIT: spirv_limits.within_workgroup_limit,
}


def faults_of(target: Target) -> list[Fault]:
    return [fault for fault in (Fault.I64_VECTORS, *_REPAIRS) if fault in target.faults]


def repaired(job: Job) -> tuple[Job, Dumps | None]:
    """The job that is left once the kernels are generated and repaired, and the dumps so far."""
    try:
        output, dumps = driver.run(job, driver.PHASES, PHASE)
    except process.Failed:
        if Fault.I64_VECTORS not in job.target.faults:
            raise
        configured, dumps = driver.run(job, driver.PHASES, spirv_scalars.PHASE)
        if (scalar := spirv_scalars.unvectorized(configured.decode())) == configured.decode():
            raise
        resumed = replace(job, module=MlirModule(scalar), first=spirv_scalars.PHASE)
        output, _ = driver.run(resumed, driver.PHASES, PHASE)
    text = output.decode()
    for fault, repair in _REPAIRS.items():
        text = repair(text) if fault in job.target.faults else text
    return replace(job, module=MlirModule(text), first=PHASE), dumps
