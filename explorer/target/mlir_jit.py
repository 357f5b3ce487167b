import torch

from explorer.target.model import ALL_DTYPES, Target

TARGET = Target(
    "mlir-jit",
    "Upstream MLIR's JIT, on the CPU",
    flags=(),
    tuning=("--fuse",),
    toolchain="upstream",
    code_stages=("llvm-ir", "asm"),
    has_kernels=False,
    dtypes=ALL_DTYPES - {torch.float16, torch.bfloat16},
)
