"""What saved programs and call logs share: a versioned header, MLIR, and safetensors."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from explorer.compiler.compilation import Binary, Rejected, compile_mlir
from explorer.compiler.iree import tiled_product
from explorer.errors import ExplorerError
from explorer.lowering.schedules.schedule import Placed
from explorer.target import Target


def require_format(header: Any, format: str, version: int, path: Path) -> None:
    found = header.get("version") if isinstance(header, dict) else None
    if type(found) is not int or found < 1 or header.get("format") != format:
        raise ExplorerError(f"{path} is not a file of the format {format!r}.")
    if found > version:
        raise ExplorerError(
            f"{path} has format version {found}, which is newer than this explorer reads "
            f"(up to {version}). Upgrade explorer."
        )


def compile_again(
    mlir: str, target: Target, optimize: bool, schedules: tuple[Placed, ...] = ()
) -> Binary:
    """Compiles stored MLIR; without optimizations if it is rejected with them, as at first."""
    if not target.registers:
        mlir = tiled_product.as_linalg(mlir)
    if optimize:
        with contextlib.suppress(Rejected):
            return compile_mlir(mlir, target, True, schedules)
    return compile_mlir(mlir, target, False, schedules)


def digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def dtype_named(label: str) -> torch.dtype:
    dtype = vars(torch).get(label)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"PyTorch has no dtype {label!r}")
    return dtype


def as_real(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Views complex tensors as pairs of reals, since safetensors lacks some complex types."""
    return {name: torch.view_as_real(x) if x.is_complex() else x for name, x in tensors.items()}


def tensors_to_bytes(tensors: Mapping[str, torch.Tensor]) -> bytes:
    return safetensors.torch.save(as_real(tensors))


def tensors_from_bytes(data: bytes) -> dict[str, torch.Tensor]:
    return safetensors.torch.load(data)


def restored(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Undoes `as_real` for one tensor."""
    return torch.view_as_complex(tensor) if dtype.is_complex else tensor
