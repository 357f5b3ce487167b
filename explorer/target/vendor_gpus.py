"""GPUs through their vendors' own APIs. IREE compiles for them with no driver or SDK."""

import torch

from explorer.target.faults import Culprit, Fault
from explorer.target.model import ALL_DTYPES, Target

TARGETS = [
    Target(
        "cuda",
        "NVIDIA GPUs from the A100 on, as PTX",
        flags=("--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80"),
        code_stages=("ptx",),
        aliases=("nvidia", "ptx", "nvptx"),
    ),
    Target(
        "hip",
        "AMD's RDNA 3 GPUs, as their own machine code",
        flags=("--iree-hal-target-device=hip", "--iree-rocm-target=gfx1100"),
        code_stages=("amdgpu",),
        aliases=("amd", "rocm", "amdgpu"),
    ),
    Target(
        "metal",
        "Apple's GPUs, as the Metal Shading Language",
        flags=("--iree-hal-target-device=metal", "--iree-metal-compile-to-metallib=false"),
        code_stages=("metal",),
        aliases=("apple", "metal-spirv"),
        dtypes=ALL_DTYPES - {torch.float64},
        faults=Culprit.IREE.faults | {Fault.WIDENED_OPERANDS, Fault.DEPTHWISE_RACE},
        max_buffers=16,
    ),
]
