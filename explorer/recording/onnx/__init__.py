"""ONNX models, recorded as PyTorch ops. The `onnx` package is optional, so the files that need it
are imported only when a model is opened."""

from __future__ import annotations

import importlib
import os
from typing import Any

from explorer.errors import ExplorerError


def is_onnx(thing: object) -> bool:
    if not isinstance(thing, str | os.PathLike):
        return type(thing).__name__ == "ModelProto"
    return str(thing).lower().endswith(".onnx") and "\n" not in str(thing)


def require(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError:
        raise ExplorerError(
            f'This needs the package {package}: pip install {package}, or "lazy-explorer[onnx]".'
        ) from None
