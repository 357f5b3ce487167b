"""This processor, through IREE's LLVM backend."""

import torch

from explorer.target.model import Registers, Target, local_flags

_FEATURES = torch.cpu.get_capabilities()
_MAX_PRIVATE_CACHE = 2**21  # bytes; a larger L2 cache is shared between cores
# The flag for the first alignment sets the second too, and would misplace temporaries.
_UNALIGNED = (
    f"stream.resources = #stream.resource_config<{{max_allocation_size = {2**63 - 1}, "
    f"min_buffer_offset_alignment = 1, max_buffer_range = {2**63 - 1}, "
    "min_buffer_range_alignment = 64, index_bits = 64}>"
)
PROCESSOR: str = _FEATURES.get("cpu_name") or _FEATURES["architecture"]


def _registers() -> Registers | None:
    if _FEATURES.get("avx512_f"):
        return Registers(32, 16)
    if _FEATURES.get("avx2") and _FEATURES.get("fma3"):
        return Registers(16, 8)
    return Registers(32, 4) if _FEATURES.get("neon") else None


def _dot_dtypes() -> frozenset[torch.dtype]:
    features = {torch.bfloat16: "avx512_bf16", torch.int8: "avx512_vnni"}
    return frozenset(dtype for dtype, feature in features.items() if _FEATURES.get(feature))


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
    unaligned=_UNALIGNED,
    code_stages=("llvm", "asm"),
    aliases=("llvm-cpu", "local-task", "local-sync", "dylib", "dylib-llvm-aot"),  # IREE's names
    registers=_registers(),
    dot_dtypes=_dot_dtypes(),
    cache_bytes=min(_FEATURES.get("l2_cache_size") or Target.cache_bytes, _MAX_PRIVATE_CACHE),
    host=" ".join(f"{x}={_FEATURES[x]}" for x in sorted(_FEATURES) if _affects_codegen(x)),
)
