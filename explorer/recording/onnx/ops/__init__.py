"""Converters: each ONNX op as a plain PyTorch function."""

from explorer.recording.onnx.ops import (  # noqa: F401 (each registers its converters)
    elementwise,
    layers,
    movement,
    quantization,
    recurrent,
    reductions,
    resizing,
    windows,
)
