"""Reads an ONNX file, or a `ModelProto`, and its external data."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from explorer.errors import ExplorerError, first_line
from explorer.files import kind_of_file

_OLDEST_OPSET = 7  # Older ones broadcast by attributes, so ONNX converts them first.


def read(given: Any) -> tuple[Any, str]:
    """Returns a private `ModelProto` that holds all of its data, and the file's name."""
    model, path = _parsed(given)
    try:
        external_data_helper.load_external_data_for_model(model, str(path.parent))
    except Exception as error:  # ONNX raises errors of many classes
        raise ExplorerError(
            f"{path.name} cannot be imported: {first_line(error)}\nKeep the file of its external "
            "data beside it."
        ) from None
    if opsets_of(model).get("", _OLDEST_OPSET) < _OLDEST_OPSET:
        with contextlib.suppress(RuntimeError):  # most ops mean the same, and the rest fall back
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    return model, path.name


def opsets_of(model: Any) -> dict[str, int]:
    """Returns the version of each domain that a model or a function imports."""
    return {"" if x.domain == "ai.onnx" else x.domain: x.version for x in model.opset_import}


def _parsed(given: Any) -> tuple[Any, Path]:
    model = onnx.ModelProto()
    if isinstance(given, onnx.ModelProto):
        model.CopyFrom(given)
        return model, Path("model.onnx")
    if not isinstance(given, str | os.PathLike):
        raise ExplorerError(
            f"open_onnx takes a path or a ModelProto, not a {type(given).__name__}."
        )
    path = Path(given).expanduser()
    try:
        if (kind := kind_of_file(path)) not in (None, "an ONNX model"):
            raise ExplorerError(f"{path.name} is {kind}, not an ONNX model.")
        with contextlib.suppress(DecodeError):
            model.ParseFromString(path.read_bytes())
            if model.graph.output and model.opset_import:
                return model, path
    except OSError as error:
        raise ExplorerError(f"{os.fspath(given)!r} cannot be read: {error.strerror}.") from None
    problem = "is truncated or damaged. Copy or export it again" if kind else "is not an ONNX model"
    raise ExplorerError(f"{path.name} {problem}.")
