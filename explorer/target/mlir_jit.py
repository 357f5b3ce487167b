import torch

from explorer.target.model import ALL_DTYPES, Target

TARGET = Target(
    "mlir-jit",
    "Upstream MLIR's JIT, on one core of the CPU",
    flags=(),
    tuning=("--fuse",),
    toolchain="upstream",
    dtypes=ALL_DTYPES - {torch.float16, torch.bfloat16},
)
