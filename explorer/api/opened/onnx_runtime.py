"""The optional packages for ONNX, and ONNX Runtime as the reference for an opened file."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from explorer.errors import ExplorerError


def require(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError:
        raise ExplorerError(
            f'This needs the package {package}: pip install {package}, or "lazy-explorer[onnx]".'
        ) from None


def session(model: bytes, weights: Sequence[torch.Tensor]) -> Callable[..., Any]:
    """The model takes its weights as its last inputs."""
    runtime = require("onnxruntime")

    def run(*args: Any) -> Any:
        options = runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        try:
            loaded = runtime.InferenceSession(model, options, ["CPUExecutionProvider"])
            arrays = (torch.as_tensor(x).detach().numpy() for x in (*args, *weights))
            names = (each.name for each in loaded.get_inputs())
            return loaded.run(None, dict(zip(names, arrays, strict=True)))
        except Exception as error:  # its errors share no class
            raise ExplorerError(f"ONNX Runtime cannot run this model: {error}") from None

    return run
