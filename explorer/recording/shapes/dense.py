"""Rejects sparse, nested and quantized tensors."""

from __future__ import annotations

import re
from typing import Any

import torch

from explorer.errors import ExplorerError

# PyTorch's shape functions describe the results of these as dense tensors, or fail on them.
_MAKERS = {
    "quantized": re.compile(r"_?quantized::|aten::(quantize_per|_make_per|_empty_\w*quantized)"),
    "nested": re.compile(r"aten::_nested_(tensor|view)_from_(?!mask_left)"),
}
_REMEDIES = {"nested": ".to_padded_tensor(0)"}


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def require_dense(tensor: torch.Tensor) -> torch.Tensor:
    if is_dense(tensor):
        return tensor
    kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else tensor.layout
    raise not_dense(kind)


def require_dense_layout(layout: torch.layout | None) -> None:
    if layout not in (None, torch.strided):
        raise not_dense(layout)


def kind_made_by(op: Any) -> str | None:
    return next((kind for kind, names in _MAKERS.items() if names.match(op.name())), None)


def not_dense(kind: object) -> ExplorerError:
    if kind == "quantized":
        return ExplorerError(
            "Only dense tensors can be recorded, and this one is quantized in PyTorch's older way, "
            "as quantize_dynamic does it. Quantize the float model with torchao instead: "
            "quantize_(model, Int8DynamicActivationInt8WeightConfig()). For one tensor, use "
            ".dequantize(), or keep it inside a function marked @explorer.python_op."
        )
    return ExplorerError(
        f"Only dense tensors can be recorded, and this one is {kind}. Convert it with "
        f"{_REMEDIES.get(str(kind), '.to_dense()')}, or keep it inside a function marked "
        "@explorer.python_op."
    )
