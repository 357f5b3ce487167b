"""The weights' file, which is written and read with no second copy of them in memory."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from explorer import files
from explorer.runtime import stored

_MAX_HEADER_BYTES = 10**8  # bytes, by the format's own rule


def write(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """Fills the empty file at `path`, which keeps its permissions."""
    draft = path.with_suffix(".draft")
    try:
        safetensors.torch.save_file(stored.as_real(tensors), draft)
    except safetensors.SafetensorError as error:
        raise OSError(None, str(error)) from None
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    files.copy_permissions(path, draft)
    draft.replace(path)


def read(path: Path) -> dict[str, torch.Tensor]:
    """Reads each tensor straight into PyTorch's memory. The library's own tensors are mapped or
    misaligned, so each would be copied again for the CPU's kernels."""
    with path.open("rb") as file:
        header = json.loads(
            file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES))
        )
        start, tensors = file.tell(), {}
        header.pop("__metadata__", None)
        for name, entry in header.items():
            tensors[name] = tensor = torch.empty(entry["shape"], dtype=_dtype(entry["dtype"]))
            file.seek(start + entry["data_offsets"][0])
            if file.readinto(tensor.view(-1).view(torch.uint8).numpy().data) != tensor.nbytes:
                raise ValueError(f"{name} is cut short")
    return tensors


@functools.cache
def _dtype(code: str) -> torch.dtype:
    """Returns the dtype for a code such as "BF16". Safetensors tells that only by loading."""
    header = json.dumps({"x": {"dtype": code, "shape": [0], "data_offsets": [0, 0]}}).encode()
    return stored.tensors_from_bytes(len(header).to_bytes(8, "little") + header)["x"].dtype
