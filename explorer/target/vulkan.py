"""Vulkan devices, through IREE's SPIR-V backend."""

from explorer.target.faults import Culprit, Fault
from explorer.target.gpus import Gpu
from explorer.target.model import SPIRV, Target


def target_for(gpu: Gpu) -> Target:
    faults = Culprit.IREE.faults | Culprit.SPIRV.faults | Culprit.VULKAN.faults
    faults -= {Fault.FORGOTTEN_SLABS}  # the workaround is no help: its allocator has the same pool
    if "shaderSignedZeroInfNanPreserveFloat32" in gpu.features:
        faults -= {Fault.NAN_FOLDING}
    if gpu.max_loop_turns:
        faults |= {Fault.LOOP_LIMIT}
    if gpu.miscompares_sign_extensions:
        faults |= {Fault.SIGN_EXTENSION}
    return Target(
        "vulkan",
        f"{gpu.name}, through IREE's SPIR-V backend",
        flags=(f"--iree-hal-target-device=__device_0={gpu.attribute()}",),  # IREE's usual name
        code_stages=("spirv",),
        aliases=("vulkan-spirv",),
        dtypes=gpu.dtypes,
        faults=faults,
        max_buffers=16,  # drivers bind this many or more
        max_constants=32,  # Vulkan promises 128 bytes of them
        gpu=gpu,
        gpu_limits=gpu,
        kernel_dialect=SPIRV,
    )


TARGET = target_for(Gpu("Any Vulkan 1.3 device with 8-bit storage"))
