"""GPUs through their vendors' own APIs. IREE compiles for them with no driver or SDK."""

import torch

from explorer.target.faults import Culprit, Fault
from explorer.target.gpus import Gpu
from explorer.target.model import ALL_DTYPES, LLVM_GPU, SPIRV, Target


def _limits(shared_kilobytes: int) -> Gpu:
    sizes, shared = (1024, 1024, 64), shared_kilobytes * 1024
    return Gpu("", max_workgroup_sizes=sizes, max_threads=1024, max_shared_bytes=shared)


TARGETS = [
    Target(
        "cuda",
        "NVIDIA GPUs from the A100 on, as PTX",
        flags=("--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80"),
        code_stages=("ptx",),
        gpu_limits=_limits(48),
        kernel_dialect=LLVM_GPU,
        aliases=("nvidia", "ptx", "nvptx"),
    ),
    Target(
        "hip",
        "AMD's RDNA 3 GPUs, as their own machine code",
        flags=("--iree-hal-target-device=hip", "--iree-rocm-target=gfx1100"),
        code_stages=("amdgpu",),
        gpu_limits=_limits(64),
        kernel_dialect=LLVM_GPU,
        aliases=("amd", "rocm", "amdgpu"),
    ),
    Target(
        "metal",
        "Apple's GPUs, as the Metal Shading Language",
        flags=("--iree-hal-target-device=metal", "--iree-metal-compile-to-metallib=false"),
        code_stages=("metal",),
        gpu_limits=_limits(32),
        kernel_dialect=SPIRV,
        aliases=("apple", "metal-spirv"),
        dtypes=ALL_DTYPES - {torch.float64},
        faults=Culprit.IREE.faults - {Fault.FORGOTTEN_SLABS}
        | {Fault.WIDENED_OPERANDS, Fault.DEPTHWISE_RACE},
        max_buffers=16,
    ),
]
