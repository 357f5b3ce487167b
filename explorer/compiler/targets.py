"""What to compile for, and the flags that say so."""

from __future__ import annotations

import functools
import platform
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from explorer.compiler.gpus import Gpu
from explorer.errors import ExplorerError
from explorer.lowering.tiled_product import Registers

_32_BIT = frozenset({torch.bool, torch.int32, torch.float32})
_ALL_WIDTHS = _32_BIT | {
    *(torch.uint8, torch.int8, torch.int16, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float64),
}

_COMMON_FLAGS = (
    "--iree-input-type=torch",
    "--iree-input-demote-f64-to-f32=false",  # by default IREE swaps the type without a word
    "--iree-opt-const-eval=false",  # weights are arguments, so it would only cost time
    "--iree-opt-const-expr-hoisting=false",  # it gives even a scalar a kernel of its own
    "--iree-opt-strip-assertions",
)


@dataclass(frozen=True)
class Target:
    device: str
    flags: tuple[str, ...]
    tuning: tuple[str, ...]  # added by optimize=True
    dtypes: frozenset[torch.dtype]
    hardware: str = ""  # what "host" in the flags stands for
    registers: Registers | None = None  # if our own kernels can be written for it
    gpu: Gpu | None = None

    def flags_for(self, optimize: bool) -> tuple[str, ...]:
        return (*_COMMON_FLAGS, *self.flags, *(self.tuning if optimize else ()))


def as_optimize(optimize: object) -> bool:
    if optimize not in (True, False):
        raise ExplorerError(
            f"optimize= is True (fast code) or False (IR that is easy to read), not {optimize!r}."
        )
    return bool(optimize)


def _local(backend: str) -> tuple[str, ...]:
    return "--iree-hal-target-device=local", f"--iree-hal-local-target-device-backends={backend}"


@functools.cache
def cpu() -> Target:
    return Target(
        "cpu",
        (
            *_local("llvm-cpu"),
            "--iree-llvmcpu-target-cpu=host",
            "--iree-llvmcpu-stack-allocation-limit=131072",
        ),
        ("--iree-opt-level=O3",),
        _ALL_WIDTHS,
        _processor(),
        _registers(_processor()),
    )


def _registers(processor: str) -> Registers | None:
    features = processor.split()
    if "avx512f" in features:
        return Registers(32, 16)
    if "avx2" in features and "fma" in features:
        return Registers(16, 8)
    return Registers(32, 4) if platform.machine() in ("aarch64", "arm64") else None


def vmvx() -> Target:
    return Target("vmvx", _local("vmvx"), (), _32_BIT | {torch.int64})


def vulkan(gpu: Gpu) -> Target:
    flags = (f"--iree-hal-target-device=__device_0={gpu.attribute()}",)  # IREE's usual name
    return Target("vulkan", flags, (), gpu.dtypes, gpu=gpu)


def _processor() -> str:
    try:
        text = Path("/proc/cpuinfo").read_text()
    except OSError:
        return f"{platform.machine()} {platform.processor()}"
    return " ".join(
        dict.fromkeys(re.findall(r"^(?:model name|flags|Features)\s*: (.*)$", text, re.M))
    )


def processor_name() -> str:
    try:
        found = re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.M)
    except OSError:
        found = None
    return found[1] if found else platform.processor() or platform.machine()
