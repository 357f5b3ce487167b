"""This processor, through IREE's LLVM backend."""

import torch

from explorer.target.model import Registers, Target, local_flags

_FEATURES = torch.cpu.get_capabilities()
_MAX_PRIVATE_CACHE = 2**21  # bytes; a larger L2 cache is shared between cores
PROCESSOR: str = _FEATURES.get("cpu_name") or _FEATURES["architecture"]


def _registers() -> Registers | None:
    if _FEATURES.get("avx512_f"):
        return Registers(32, 16)
    if _FEATURES.get("avx2") and _FEATURES.get("fma3"):
        return Registers(16, 8)
    return Registers(32, 4) if _FEATURES.get("neon") else None


def _affects_codegen(feature: str) -> bool:
    """Whether a feature affects generated code. Core counts and cache sizes do not."""
    return not feature.startswith("num_") and not feature.endswith("_cache_size")


TARGET = Target(
    "cpu",
    "This processor, through IREE's LLVM backend",
    flags=(
        *local_flags("llvm-cpu"),
        "--iree-llvmcpu-target-cpu=host",
        "--iree-llvmcpu-stack-allocation-limit=131072",
    ),
    tuning=("--iree-opt-level=O3",),
    # No lower, since temporaries of 64-bit types are placed by the same alignment.
    unaligned=("--iree-stream-resource-min-offset-alignment=8",),
    code_stages=("llvm", "asm"),
    aliases=("llvm-cpu", "local-task", "local-sync", "dylib", "dylib-llvm-aot"),  # IREE's names
    registers=_registers(),
    cache_bytes=min(_FEATURES.get("l2_cache_size") or Target.cache_bytes, _MAX_PRIVATE_CACHE),
    host=" ".join(f"{x}={_FEATURES[x]}" for x in sorted(_FEATURES) if _affects_codegen(x)),
)
