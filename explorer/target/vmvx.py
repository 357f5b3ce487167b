import torch

from explorer.target.model import Target, local_flags

TARGET = Target(
    "vmvx",
    "IREE's reference interpreter, on the CPU",
    flags=local_flags("vmvx"),
    has_kernels=False,
    dtypes=frozenset({torch.bool, torch.int32, torch.int64, torch.float32}),
)
