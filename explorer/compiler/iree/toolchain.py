"""IREE's stages, and its compile."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from explorer.compiler import process
from explorer.compiler.iree import (
    allocations,
    driver,
    flags,
    pass_dumps,
    repairs,
    reproducers,
    schedules,
)
from explorer.compiler.mlir_tools import MlirModule
from explorer.compiler.passes import Pass
from explorer.compiler.toolchain import (
    LINALG_PURPOSE,
    SCHEDULED,
    START,
    AppliedStep,
    BinaryFormat,
    Dumps,
    Job,
    StageSpec,
    Toolchain,
)
from explorer.errors import CompileError
from explorer.lowering.schedules.schedule import Placed
from explorer.target import Fault, Target

_LAYOUT = re.compile(r"#hal\.pipeline\.layout<(?:constants = (\d+), )?bindings = \[([^\]]*)\]")
_ALL_PHASES = (
    *(START, "input", SCHEDULED.phase, "abi", "preprocessing", "global-optimization"),
    *("dispatch-creation", "flow", "stream", "executable-sources", "executable-configurations"),
    *("executable-targets", "hal", "vm"),
)


class Iree(Toolchain):
    package = "iree-base-compiler"
    linalg_phase, launch_stage, buffer_phase = driver.LINALG_PHASE, "flow", "stream"
    outlining_phase, codegen_phase = "executable-sources", "executable-targets"
    binary_format, outlines_kernels = BinaryFormat.VMFB, True
    stages = (
        StageSpec("linalg", "torch", "input", LINALG_PURPOSE),
        StageSpec(
            "flow", "linalg", "flow",
            "Ops fused into kernels, and the host code that passes tensors between them.",
        ),
        StageSpec(
            "stream", "flow", "stream",
            "Kernel launches scheduled into waves, with a place in a buffer for each tensor.",
            has_dataflow=False,
        ),
        StageSpec(
            "hal", "stream", "hal",
            "Kernels compiled to binaries, and the command buffers that launch them on the device.",
            has_dataflow=False, pass_languages=("mlir",),
        ),
        StageSpec(
            "vm", "hal", "vm", "The host code as instructions for IREE's virtual machine.",
            has_dataflow=False,
        ),
        StageSpec(
            "llvm", "stream", "hal",
            "The kernels as LLVM's instructions, from which machine code is made.",
            "llvm", has_dataflow=False, suffix=".optimized.ll", pass_languages=("mlir", "llvm"),
        ),
        StageSpec(
            "asm", "llvm", "hal", "The machine code that the processor runs.",
            "asm", has_dataflow=False, suffix=".s", pass_languages=("machine",),
        ),
        StageSpec(
            "ptx", "stream", "hal",
            "The kernels as PTX, which NVIDIA's driver turns into the GPU's own code.",
            "ptx", has_dataflow=False, suffix=".ptx", pass_languages=("mlir",),
        ),
        StageSpec(
            "amdgpu", "stream", "hal", "The machine code that an AMD GPU runs.",
            "amdgpu", has_dataflow=False, suffix=".rocmasm", pass_languages=("mlir",),
        ),
        StageSpec(
            "metal", "stream", "hal",
            "The kernels in the Metal Shading Language, which Apple's driver compiles.",
            "metal", has_dataflow=False, suffix=".metal", pass_languages=("mlir",),
        ),
        StageSpec(
            "spirv", "stream", "hal",
            "The kernels as SPIR-V, which the Vulkan driver turns into the device's own code.",
            has_dataflow=False, suffix=".spirv.mlir", pass_languages=("mlir",),
        ),
    )  # fmt: skip

    def __init__(self) -> None:
        kept = {
            START,
            SCHEDULED.phase,
            "dispatch-creation",
            self.outlining_phase,
            self.codegen_phase,
        }
        kept.update(stage.phase for stage in self.stages)
        self.phases = [phase for phase in _ALL_PHASES if phase in kept]

    def identity(self, job: Job) -> Sequence[str]:
        faults = [x.name + repairs.REVISION for x in repairs.faults_of(job.target)]
        faults += [x.name for x in job.target.faults & {Fault.FORGOTTEN_SLABS}]
        faults += map(str, job.target.gpu.float_controls) if job.target.gpu else ()
        return process.iree_version(), job.target.host, *driver.flags_of(job), *faults

    def compile(self, job: Job) -> tuple[bytes, Dumps | None]:
        binary, dumps = self._compiled(job)
        if dumps and job.first == SCHEDULED.phase:
            schedules.require_obeyed(job.module.text, dumps[self.outlining_phase].decode())
        return binary, dumps

    def to_linalg(self, job: Job) -> MlirModule:
        return MlirModule(driver.run(job, driver.PHASES, self.linalg_phase)[0].decode())

    def schedule(self, placed: Placed, module: MlirModule, target: Target) -> list[AppliedStep]:
        return schedules.applied(placed, module, target)

    def known_flags(self) -> Mapping[str, str]:
        return flags.known()

    def _compiled(self, job: Job) -> tuple[bytes, Dumps | None]:
        """Compiles, with any repairs. Phase dumps cost little, so every compile makes them."""
        phases = self._after(job)
        if repairs.faults_of(job.target) and repairs.PHASE in phases:
            rest, files = repairs.repaired(job)
        elif Fault.FORGOTTEN_SLABS in job.target.faults and allocations.PHASE in phases:
            output, files = driver.run(job, driver.PHASES, allocations.PHASE)
            module = allocations.from_allocator(output.decode())
            rest = replace(job, module=module, first=allocations.PHASE)
        else:
            binary, files = driver.run(job, driver.PHASES)
            return binary, files and self._by_phase(job, files)
        binary, later = self._compiled(rest)
        edited = {rest.first: rest.module.text.encode()}
        return binary, files and later and {**self._by_phase(job, files), **edited, **later}

    def machine_code(self, job: Job) -> Dumps | None:
        """Dumps the kernels' code on demand, since IREE generates it twice to dump assembly."""
        suffixes = tuple(stage.suffix for stage in self.stages if stage.suffix)
        files = driver.run(job, driver.machine_code_flag(job))[1]
        return files and {name: files[name] for name in files if name.endswith(suffixes)}

    def fits_bindings(self, job: Job, ir_after: Callable[[str], MlirModule]) -> bool:
        """Checks each kernel's bindings. IREE's compiler does not, and its runtime would crash."""
        try:
            kernels = ir_after(self.outlining_phase).text
        except CompileError:  # the disk has no room for dumps, but a compile can do without them
            kernels = driver.run(job, driver.PHASES, self.outlining_phase)[0].decode()
        return all(
            buffers.count("#hal.pipeline.binding") <= job.target.max_buffers
            and int(constants or 0) <= job.target.max_constants
            for constants, buffers in _LAYOUT.findall(kernels)
        )

    def passes(self, job: Job, last: str) -> list[Pass]:
        return pass_dumps.in_module([*driver.command(job), f"--compile-to={last}"], job.module.text)

    def kernel_passes(self, job: Job, kernel: str) -> Mapping[str, list[Pass]]:
        return pass_dumps.in_kernel(driver.command(job), job.module.text, kernel)

    def kernel_reproducer(self, job: Job, kernel: str, file: str) -> str:
        return reproducers.of_kernel(job, kernel, file)

    def command(self, job: Job, file: str, stage: StageSpec | None) -> str:
        ending = ["-o", f"{Path(file).stem}.vmfb"]
        if stage:
            code = [f"{driver.machine_code_flag(job)}.", *ending]
            ending = code if stage.suffix else [f"--compile-to={stage.phase}"]
        return shlex.join(["iree-compile", file, *driver.flags_of(job), *ending])

    def _after(self, job: Job) -> Sequence[str]:
        return self.phases[self.phases.index(job.first) + 1 :]

    def _by_phase(self, job: Job, files: Dumps) -> dict[str, bytes]:
        found = {Path(name).stem.rpartition(".")[2]: text for name, text in files.items()}
        return {phase: found[phase] for phase in self._after(job) if phase in found}


TOOLCHAIN = Iree()
