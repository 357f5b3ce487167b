"""The description of a target. Code asks it what it can do, and never compares its name."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch

from explorer.target.faults import Culprit, Fault
from explorer.target.gpus import Gpu

ALL_DTYPES = frozenset(
    (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    + (torch.float16, torch.bfloat16, torch.float32, torch.float64)
)
_COMMON_FLAGS = (
    "--iree-input-type=torch",
    "--iree-input-demote-f64-to-f32=false",  # by default IREE demotes silently
    "--iree-opt-const-eval=false",  # weights are arguments, so it would only cost time
    "--iree-opt-const-expr-hoisting=false",  # it gives even a scalar a kernel of its own
    "--iree-opt-strip-assertions",
)
# Flags that avoid a fault. They apply at every optimization level, a user's own included.
_WORKAROUND_FLAGS = {Fault.REPEATED_SUMS: "--iree-dispatch-creation-enable-aggressive-fusion=false"}


class KernelDialect(NamedTuple):
    """How a hand-written kernel asks one of IREE's GPU backends for what it needs."""

    pipeline: str = ""
    local_space: str = ""  # the memory space of a thread's own arrays


SPIRV = KernelDialect("#iree_gpu.spirv_pipeline<BaseLowering>", "#spirv.storage_class<Function>")
LLVM_GPU = KernelDialect("#iree_gpu.pipeline<BaseLowering>", "#gpu.address_space<private>")


class Registers(NamedTuple):
    number: int  # of vector registers
    lanes: int  # of f32


@dataclass(frozen=True)
class Target:
    """What code is compiled for. It need not be on this machine."""

    name: str
    description: str
    flags: tuple[str, ...]
    tuning: tuple[str, ...] = ()  # flags that optimize=True adds
    module_attributes: str = ""  # settings that the compiler has no flag for
    unaligned: str = ""  # those for code whose inputs may lie at any address
    toolchain: str = "iree"
    code_stages: tuple[str, ...] = ()  # the stages of machine code that it ends in
    aliases: tuple[str, ...] = ()
    dtypes: frozenset[torch.dtype] = ALL_DTYPES
    faults: frozenset[Fault] = Culprit.IREE.faults
    # The limits on one kernel's arguments. The defaults are those of IREE's runtime.
    max_buffers: int = 32
    max_constants: int = 64
    registers: Registers | None = None  # of a CPU that our kernels have tiles for
    dot_dtypes: frozenset[torch.dtype] = frozenset()  # that it has dot-product instructions for
    cache_bytes: int = 2**19  # of one core's L2 cache, which a GEMM's blocks should fit
    gpu: Gpu | None = None
    # For kernels in Python: whether it runs them, and for a GPU its limits and its dialect.
    has_kernels: bool = True
    has_library: bool = True  # False keeps ops away from our own kernels
    gpu_limits: Gpu | None = None
    kernel_dialect: KernelDialect = KernelDialect()  # noqa: RUF009
    host: str = ""  # the processor that "host" in the flags stands for
    user_flags: tuple[str, ...] = ()  # each replaces any earlier one of its name

    @property
    def uses_library(self) -> bool:
        return self.has_library and bool(self.registers or self.gpu)

    def flags_for(self, optimize: bool) -> tuple[str, ...]:
        added = {flag_name(flag): flag for flag in self.user_flags}
        own = (*_COMMON_FLAGS, *self._workarounds, *self.flags, *(self.tuning if optimize else ()))
        return (*(flag for flag in own if flag_name(flag) not in added), *added.values())

    @property
    def _workarounds(self) -> list[str]:
        return [flag for fault, flag in _WORKAROUND_FLAGS.items() if fault in self.faults]

    def could_miscompile(self, flags: Collection[str]) -> bool:
        """Whether these flags optimize without the workarounds for this target's faults."""
        is_optimized = any(flag.endswith(("opt-level=O2", "opt-level=O3")) for flag in flags)
        return is_optimized and not {*map(flag_name, flags)} >= {*map(flag_name, self._workarounds)}

    def setting(self, name: str) -> str:
        """Returns the value of the flag with this name, or an empty string."""
        found = (x.partition("=")[2] for x in self.flags_for(True) if flag_name(x) == name)
        return next(found, "")


def flag_name(flag: str) -> str:
    return flag.lstrip("-").partition("=")[0]


def local_flags(backend: str) -> tuple[str, ...]:
    """Returns the flags for a backend that runs on IREE's `local` device."""
    return "--iree-hal-target-device=local", f"--iree-hal-local-target-device-backends={backend}"
