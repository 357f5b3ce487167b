"""Made-up inputs, for a program that is checked or timed with none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from explorer.graph import TensorType
from explorer.lowering.syntax import MlirType

_DYNAMIC_SIZE = 8


def random_inputs(types: Sequence[MlirType | TensorType]) -> list[Any]:
    """Returns the same random values each time. Integers are 0 or 1, so are safe as indices."""
    generator = torch.Generator().manual_seed(0)

    def example(type: MlirType | TensorType) -> Any:
        dtype = type.dtype or torch.float32
        shape = [_DYNAMIC_SIZE if size is None else size for size in type.shape or ()]
        values = torch.randn(shape, generator=generator, device="cpu")
        tensor = (values if dtype.is_floating_point else values > 0).to(dtype)
        return tensor if type.shape is not None else abs(tensor.item())

    return list(map(example, types))
